//! MLflow's REST API, reached with the variables that its own client reads.

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Certificate, Method, StatusCode};
use serde_json::Value;
use std::time::Duration;
use trainmeter_model::errors::cause;
use url::Url;

pub const URI_VARIABLE: &str = "MLFLOW_TRACKING_URI";
const CA_VARIABLE: &str = "MLFLOW_TRACKING_SERVER_CERT_PATH";
const TIMEOUT: Duration = Duration::from_secs(30);

/// The server is busy, broken or out of reach, and our settings may well be right.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Outage(String);

pub struct Client {
    /// It may have a user and a password, which reqwest takes out and sends.
    base: Url,
    http: reqwest::Client,
    login: Option<(String, String)>,
    token: Option<String>,
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Client {
    pub fn from_environment() -> Result<Self> {
        let example = "an MLflow server's address, such as http://mlflow:5000";
        let base = variable(URI_VARIABLE).with_context(|| format!("set {URI_VARIABLE} to {example}"))?;
        let base = trainmeter_store::http_url(&base).with_context(|| {
            format!(
                "{URI_VARIABLE} must be {example}; `mlflow server` puts one before a folder or a database"
            )
        })?;
        // A redirect would take the credentials along.
        let mut http = reqwest::Client::builder()
            .timeout(TIMEOUT)
            .connect_timeout(TIMEOUT / 3)
            .redirect(reqwest::redirect::Policy::none());
        if let Some(path) = variable(CA_VARIABLE) {
            let pem = trainmeter_proto::text::read_settings(&path)
                .with_context(|| format!("cannot read {path}, which {CA_VARIABLE} names"))?;
            let found = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|found| !found.is_empty());
            http =
                http.tls_certs_only(found.with_context(|| {
                    format!("{path}, which {CA_VARIABLE} names, holds no PEM certificate")
                })?);
        }
        let login = match (variable("MLFLOW_TRACKING_USERNAME"), variable("MLFLOW_TRACKING_PASSWORD")) {
            (Some(user), Some(password)) => Some((user, password)),
            (None, None) => None,
            _ => bail!("set both MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or neither"),
        };
        let token = variable("MLFLOW_TRACKING_TOKEN");
        let is_one_word = |token: &String| token.chars().all(|character| character.is_ascii_graphic());
        ensure!(token.iter().all(is_one_word), "MLFLOW_TRACKING_TOKEN must be only the token, on one line");
        Ok(Self { base, http: http.build()?, login, token })
    }

    /// With nothing secret in it.
    pub fn address(&self) -> String {
        format!("{}{}", self.base.origin().ascii_serialization(), self.base.path().trim_end_matches('/'))
    }

    /// `None` if MLflow says that there is no such thing.
    async fn send(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        content: (&str, Vec<u8>),
    ) -> Result<Option<Value>> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/api/2.0/{path}", self.base.path().trim_end_matches('/')));
        url.query_pairs_mut().clear().extend_pairs(query);
        let request = self.http.request(method, url).header(CONTENT_TYPE, content.0).body(content.1);
        let request = match (&self.login, &self.token) {
            _ if self.base.password().is_some() => request,
            (Some((user, password)), _) => request.basic_auth(user, Some(password)),
            (_, Some(token)) => request.bearer_auth(token),
            _ => request,
        };
        let exchange = async {
            let response = request.send().await?;
            reqwest::Result::Ok((response.status(), response.bytes().await?))
        };
        let (status, body) = exchange.await.map_err(|error| {
            let is_untrusted = matches!(cause(&error), Some(rustls::Error::InvalidCertificate(_)));
            let said = format!(
                "{self} cannot be reached: {}",
                anyhow::Error::from(error.without_url()).root_cause()
            );
            if is_untrusted {
                anyhow!("{said}; {CA_VARIABLE} names a private authority")
            } else {
                Outage(said).into()
            }
        })?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        match (status, answer["error_code"].as_str()) {
            _ if status.is_success() && answer.is_object() => Ok(Some(answer)),
            (_, Some("RESOURCE_DOES_NOT_EXIST")) => Ok(None),
            _ if status.is_server_error() || status == 429 => {
                Err(Outage(format!("{self} answered {status}")).into())
            }
            _ if body.starts_with(b"Invalid Host header") => {
                bail!("{self} refuses that name; add it to the server's --allowed-hosts")
            }
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => bail!(
                "{self} answered {status}; check MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
            ),
            (_, Some(code)) => {
                bail!("{self} answered {code}: {:.300}", answer["message"].as_str().unwrap_or(""))
            }
            _ => bail!("{self} answered {status}, and not as MLflow does; check {URI_VARIABLE}"),
        }
    }

    pub async fn get(&self, path: &str, query: &[(&str, &str)]) -> Result<Option<Value>> {
        self.send(Method::GET, &format!("mlflow/{path}"), query, ("application/json", Vec::new())).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<Value> {
        let (path, content) = (format!("mlflow/{path}"), ("application/json", body.to_string().into()));
        let answer = self.send(Method::POST, &path, &[], content).await?;
        answer.with_context(|| format!("{self} no longer has the run or its experiment"))
    }

    pub async fn put_artifact(&self, path: &str, content: String) -> Result<()> {
        let (path, content) =
            (format!("mlflow-artifacts/artifacts/{path}"), ("application/octet-stream", content.into()));
        self.send(Method::PUT, &path, &[], content)
            .await?
            .map(drop)
            .with_context(|| format!("{self} takes no files"))
    }
}

impl std::fmt::Display for Client {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "MLflow at {}", self.address())
    }
}
