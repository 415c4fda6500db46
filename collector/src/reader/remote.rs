//! The runs behind another collector's HTTP API.

use super::{Contents, FileStream, Listed, RunReader, View, Wanted, no_run};
use crate::access::{Caller, Refusal, TOKEN_HEADER};
use anyhow::{Context, Result, bail, ensure};
use axum::http::{Method, Request, StatusCode};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use std::time::Duration;
use tokio::sync::RwLock;
use trainmeter_model::{OutputText, RunOutput, RunResult, RunSummary};
use trainmeter_store::catalog::Catalog;
use url::{Position, Url};

const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// A way to reach a collector. It displays as the collector's name in messages.
#[tonic::async_trait]
pub trait Transport: std::fmt::Display + Send + Sync {
    /// The request's URI is only a path.
    async fn send(&self, request: Request<Vec<u8>>) -> Result<(StatusCode, Bytes)>;

    /// Asked again when the collector refuses the last one.
    async fn token(&self) -> Result<Option<String>>;

    /// The flags with which a command reaches the same collector.
    fn flags(&self) -> String;
}

/// Reads the token that the user has given, if any.
pub type GivenToken = Box<dyn Fn() -> Result<Option<String>> + Send + Sync>;

pub struct Direct {
    url: Url,
    client: reqwest::Client,
    token: GivenToken,
}

impl Direct {
    pub fn new(url: Url, ca_pem: Option<String>, token: GivenToken) -> Result<Self> {
        let mut client =
            reqwest::Client::builder().read_timeout(SILENCE_TIMEOUT).connect_timeout(SILENCE_TIMEOUT / 6);
        if let Some(ca) = ca_pem {
            client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(ca.as_bytes())?);
        }
        // A redirect would take the token along.
        Ok(Self { url, client: client.redirect(reqwest::redirect::Policy::none()).build()?, token })
    }
}

#[tonic::async_trait]
impl Transport for Direct {
    async fn send(&self, mut request: Request<Vec<u8>>) -> Result<(StatusCode, Bytes)> {
        ensure!(!self.url.cannot_be_a_base(), "expected an http:// or https:// address");
        let base = self.url[..Position::AfterPath].trim_end_matches('/');
        *request.uri_mut() = format!("{base}{}", request.uri()).parse()?;
        let response = self.client.execute(request.try_into()?).await;
        let response =
            response.map_err(|error| anyhow::anyhow!("{}", anyhow::Error::from(error).root_cause()))?;
        Ok((response.status(), response.bytes().await?))
    }

    async fn token(&self) -> Result<Option<String>> {
        (self.token)()
    }

    fn flags(&self) -> String {
        format!("--server {}", self.url)
    }
}

impl std::fmt::Display for Direct {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the collector at {}", self.url)
    }
}

pub struct Remote {
    transport: Box<dyn Transport>,
    token: RwLock<Option<String>>,
}

impl Remote {
    pub async fn open(transport: impl Transport + 'static) -> Result<Self> {
        Ok(Self { token: RwLock::new(transport.token().await?), transport: Box::new(transport) })
    }

    async fn exchange(&self, method: Method, path: &str, body: Vec<u8>) -> Result<(StatusCode, Bytes)> {
        let mut url = Url::parse("https://collector/api/v1")?;
        url.path_segments_mut().ok().context("no base")?.extend(path.split('/'));
        let mut request = Request::builder().method(method).uri(url.path());
        if let Some(token) = self.token.read().await.as_ref() {
            request = request.header(TOKEN_HEADER, format!("Bearer {token}"));
        }
        self.transport.send(request.body(body)?).await
    }

    /// `None` if there is no such thing.
    async fn ask(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Option<Bytes>> {
        let asked = async {
            let mut answer = self.exchange(method.clone(), path, body.clone()).await?;
            // A job outlasts a token.
            if answer.0 == StatusCode::UNAUTHORIZED {
                *self.token.write().await = self.transport.token().await?;
                answer = self.exchange(method, path, body).await?;
            }
            match answer {
                (StatusCode::NOT_FOUND, _) => Ok(None),
                (status, body) if status.is_success() => Ok(Some(body)),
                (status, body) => {
                    let said: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
                    bail!(
                        "{}",
                        said["error"].as_str().or(said["message"].as_str()).unwrap_or(status.as_str())
                    )
                }
            }
        };
        asked.await.with_context(|| format!("cannot ask {self}"))
    }

    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.ask(Method::GET, path, Vec::new()).await
    }

    fn parsed<T: DeserializeOwned>(&self, body: Option<Bytes>) -> Result<Option<T>> {
        body.map(|body| serde_json::from_slice(&body))
            .transpose()
            .with_context(|| format!("{self} does not answer as a collector's --http side"))
    }

    async fn json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        self.parsed(self.get(path).await?)
    }
}

#[tonic::async_trait]
impl RunReader for Remote {
    async fn list_wanted(&self, wanted: Wanted<'_>) -> Result<Catalog> {
        let Contents { runs, unreadable } =
            self.json(if wanted.usage { "catalog/usage" } else { "catalog" }).await?.with_context(|| {
                format!("{self} has no runs to list; is it the --http address, and of this version?")
            })?;
        let unreadable =
            unreadable.into_iter().map(|(id, reason)| (id, anyhow::Error::msg(reason))).collect();
        Ok(Catalog { runs, unreadable, ..Catalog::default() })
    }

    async fn history(&self, series_key: &str) -> Result<Vec<RunSummary>> {
        Ok(self.json(&format!("history/{series_key}")).await?.unwrap_or_default())
    }

    async fn look_up(&self, id: &str) -> Result<Option<RunResult>> {
        self.json(&format!("runs/{id}")).await
    }

    async fn view(&self, id: &str) -> Result<Option<View>> {
        self.json(&format!("runs/{id}/report")).await
    }

    async fn output(&self, id: &str) -> Result<Option<RunOutput>> {
        self.json(&format!("runs/{id}/output")).await
    }

    async fn output_text(
        &self,
        id: &str,
        member: &str,
        attempt: usize,
        from: u64,
    ) -> Result<Option<OutputText>> {
        self.json(&format!("runs/{id}/output/{member}/{attempt}/{from}")).await
    }

    async fn files(&self, id: &str) -> Result<Option<Vec<Listed>>> {
        self.json(&format!("runs/{id}/files")).await
    }

    async fn file(&self, id: &str, path: &str) -> Result<Option<FileStream>> {
        let content = self.get(&format!("runs/{id}/files/{path}")).await?;
        Ok(content.map(|content| FileStream {
            size_bytes: content.len() as u64,
            pieces: Box::pin(futures::stream::iter([Ok(content)])),
        }))
    }

    async fn attach(&self, id: &str, name: &str, content: Vec<u8>, _: &Caller) -> Result<RunResult, Refusal> {
        let answer = self.ask(Method::PUT, &format!("runs/{id}/attachments/{name}"), content).await?;
        self.parsed(answer)?.ok_or_else(|| Refusal::NotFound(no_run(self, id)))
    }

    async fn check_reader(&self, id: &str, caller: &Caller) -> Result<(), Refusal> {
        trainmeter_proto::names::check_run_id(id).map_err(Refusal::Invalid)?;
        let is_theirs = caller.namespace.is_none()
            || self.look_up(id).await?.is_some_and(|run| caller.may_use(run.namespace.as_deref()));
        if is_theirs { Ok(()) } else { Err(Refusal::NotFound(format!("there is no run {id}"))) }
    }

    fn locate(&self, id: &str) -> String {
        format!("trainmeter download {id} {}", self.transport.flags())
    }
}

impl std::fmt::Display for Remote {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.transport.fmt(formatter)
    }
}
