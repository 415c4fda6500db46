//! Finds the chart's collector, and reaches it through the API server.

use super::Cluster;
use crate::inject::{InjectSettings, Token};
use crate::{AUDIENCE, Json};
use anyhow::{Context, Result, anyhow, ensure};
use axum::body::Bytes;
use axum::http::{Request, Response};
use serde::Deserialize;
use serde_json::json;

/// The chart publishes it for all who can log in to the cluster.
const CONFIG_MAP: &str = "trainmeter-settings";
const USUAL_NAMESPACE: &str = "trainmeter";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Published {
    service: String,
    agent_image: String,
    collector_image: String,
    #[serde(default)]
    architectures: Vec<String>,
    pull_policy: String,
    pull_secrets: Vec<String>,
    needs_token: bool,
    token_secret: Option<String>,
    has_webhook: bool,
    sidecar: bool,
    cpu: String,
    memory: String,
}

pub struct Chart {
    pub settings: InjectSettings,
    pub collector_image: String,
    /// The collector's HTTP side, as pods reach it.
    pub server: String,
    pub has_webhook: bool,
    needs_token: bool,
    proxy: String,
}

impl Cluster {
    /// Unless it is named, the release is looked for in the job's namespace, in the usual one, and then in all.
    pub async fn chart(&self, namespace: &str, named: Option<&str>) -> Result<Chart> {
        let mut found = None;
        for namespace in named.map_or(vec![namespace, USUAL_NAMESPACE], |named| vec![named]) {
            if found.is_none() {
                found = self.get("v1", "ConfigMap", namespace, CONFIG_MAP).await?;
            }
        }
        if found.is_none() && named.is_none() {
            let all = self
                .list("/api/v1/configmaps", "fieldSelector", &format!("metadata.name={CONFIG_MAP}"))
                .await;
            found = all.unwrap_or_default().into_iter().find(|one| one["data"]["clusterScoped"] == "true");
        }
        let found = found.context("cannot find trainmeter's chart in the cluster; install it, or name its namespace with --collector-namespace")?;
        let published: Published = serde_json::from_str(found["data"]["settings.json"].text())
            .with_context(|| format!("cannot read the ConfigMap {CONFIG_MAP}"))?;

        let (service, home) = (published.service, found["metadata"]["namespace"].text());
        let host = format!("https://{service}.{home}.svc");
        let settings = InjectSettings {
            image: published.agent_image,
            architectures: published.architectures,
            pull_policy: published.pull_policy,
            pull_secrets: published.pull_secrets,
            collector: format!("{host}:7447").parse().map_err(|reason: String| anyhow!(reason))?,
            ca: None,
            token: published.token_secret.map_or(Token::ServiceAccount, Token::Secret),
            sidecar: published.sidecar,
            cpu: published.cpu,
            memory: published.memory,
        };
        let mut chart = Chart {
            settings,
            collector_image: published.collector_image,
            server: format!("{host}:7448"),
            has_webhook: published.has_webhook,
            needs_token: published.needs_token,
            proxy: format!("/api/v1/namespaces/{home}/services/https:{service}:https/proxy"),
        };
        let ca = self.relay(&chart, Request::get("/ca.crt").body(Vec::new())?).await;
        let ca = ca.and_then(|ca| {
            let text = String::from_utf8_lossy(ca.body()).into_owned();
            ensure!(
                ca.status().is_success(),
                "{}",
                text.parse::<serde_json::Value>().unwrap_or_default()["message"].as_str().unwrap_or(&text)
            );
            Ok(text)
        });
        chart.settings.ca =
            Some(ca.with_context(|| format!("cannot reach the collector {service} in {home}"))?);
        Ok(chart)
    }

    /// A token that gives access to this namespace's runs, like the one that its pods have.
    pub async fn token(&self, chart: &Chart, namespace: &str) -> Result<Option<String>> {
        let token = match &chart.settings.token {
            _ if !chart.needs_token => return Ok(None),
            Token::Secret(name) => self.secret(namespace, name, "token").await.and_then(|token| {
                token.with_context(|| format!("there is no Secret {name} with a key `token`"))
            }),
            Token::ServiceAccount => {
                let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {"audiences": [AUDIENCE]}});
                let made = self
                    .create(
                        &format!("/api/v1/namespaces/{namespace}/serviceaccounts/default/token"),
                        &request,
                    )
                    .await;
                made.map(|made| made["status"]["token"].text().to_owned())
            }
        };
        token
            .map(Some)
            .with_context(|| format!("cannot get a token for the runs of the namespace {namespace}"))
    }

    /// The request's address is a path of the collector's.
    pub async fn relay(&self, chart: &Chart, mut request: Request<Vec<u8>>) -> Result<Response<Bytes>> {
        *request.uri_mut() = format!("{}{}", chart.proxy, request.uri()).parse()?;
        self.exchange(request).await
    }
}
