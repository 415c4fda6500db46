//! What we ask of the API server.

mod chart;
mod jobs;
mod nodes;
mod objects;
mod relay;
mod tokens;
mod unmeasured;

pub use chart::Chart;
pub use objects::{Handle, Rejection};
pub use relay::ApiServerRelay;
pub use tokens::TokenReview;

use crate::cache::Cache;
use crate::{Json, kinds};
use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::http::{Request, Response, request};
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Creating an object can wait for several webhooks.
const USER_TIMEOUT: Duration = Duration::from_secs(60);
/// Short, since a job can be scaled.
const OWNER_LIFETIME: Duration = Duration::from_secs(5);
/// Less than a new node takes to start its first pod.
const NODES_LIFETIME: Duration = Duration::from_secs(15);
const KINDS_LIFETIME: Duration = Duration::from_secs(3600);
/// Half of what a cluster keeps an Event for.
const EVENT_LIFETIME: Duration = Duration::from_secs(1800);
/// A worker of a LeaderWorkerSet has four above it.
const MOST_OWNERS: usize = 6;

pub struct Cluster {
    client: kube::Client,
    timeout: Duration,
    owners: Cache<Option<Arc<Value>>>,
    /// By label selector, the nodes of other architectures.
    nodes: Cache<Arc<[Value]>>,
    /// What each API group serves.
    kinds: Cache<Value>,
    /// The Events that have lately been raised.
    events: Cache<()>,
}

/// The object at the top of a pod's job.
pub struct TopOwner {
    /// The `ownerReference` to it.
    pub reference: Value,
    /// Absent if it is gone or closed to us.
    pub object: Option<Arc<Value>>,
}

/// Anything else in a name could lead to another path.
fn is_plain(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
}

fn with_json(request: request::Builder, body: &Value) -> Result<Request<Vec<u8>>> {
    Ok(request.header("content-type", "application/json").body(body.to_string().into_bytes())?)
}

/// kube's own errors print the whole of a status.
fn plainly(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::anyhow!(status.message),
        other => other.into(),
    }
}

impl Cluster {
    /// Connects as the pod's service account, or by the user's kubeconfig.
    pub async fn connect() -> Result<Arc<Self>> {
        Self::connect_with(REQUEST_TIMEOUT).await
    }

    pub async fn connect_as_user() -> Result<Arc<Self>> {
        Self::connect_with(USER_TIMEOUT).await
    }

    async fn connect_with(timeout: Duration) -> Result<Arc<Self>> {
        let mut config = kube::Config::infer()
            .await
            .map_err(|_| anyhow::anyhow!("cannot find a Kubernetes cluster; set KUBECONFIG"))?;
        // The client's own retries would hide an error's cause behind our timeout.
        config.default_retry = false;
        let client = config.try_into().context("cannot use the kubeconfig")?;
        Ok(Arc::new(Self {
            client,
            timeout,
            owners: Cache::new(OWNER_LIFETIME),
            nodes: Cache::new(NODES_LIFETIME),
            kinds: Cache::new(KINDS_LIFETIME),
            events: Cache::new(EVENT_LIFETIME),
        }))
    }

    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    async fn in_time<T>(
        &self,
        request: impl Future<Output = Result<T, kube::Error>>,
    ) -> Result<Result<T, kube::Error>> {
        match tokio::time::timeout(self.timeout, request).await.context("the API server does not answer")? {
            Err(error @ kube::Error::Service(_)) => {
                anyhow::bail!("cannot reach the API server: {}", anyhow::Error::from(error).root_cause())
            }
            answer => Ok(answer),
        }
    }

    async fn send(&self, request: Request<Vec<u8>>) -> Result<Result<Value, kube::Error>> {
        self.in_time(self.client.request(request)).await
    }

    /// Sends a request whose answer need not be JSON.
    async fn exchange(&self, request: Request<Vec<u8>>) -> Result<Response<Bytes>> {
        let (head, body) = self.in_time(self.client.send(request.map(Into::into))).await??.into_parts();
        Ok(Response::from_parts(head, self.in_time(body.collect_bytes()).await??))
    }

    /// `None` if there is no such object.
    async fn read(&self, path: &str) -> Result<Option<Value>> {
        match self.send(Request::get(path).body(Vec::new())?).await? {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            found => found.map(Some).map_err(plainly),
        }
    }

    /// `None` if there is no such object, or we may not see it.
    pub async fn get(
        &self,
        api_version: &str,
        kind: &str,
        namespace: &str,
        name: &str,
    ) -> Result<Option<Value>> {
        if !api_version.split('/').chain([kind, namespace, name]).all(is_plain) {
            return Ok(None);
        }
        let root = if api_version.contains('/') { "apis" } else { "api" };
        let path = format!("/{root}/{api_version}/namespaces/{namespace}/{}s/{name}", kind.to_lowercase());
        match self.send(Request::get(path).body(Vec::new())?).await? {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            Err(kube::Error::Api(status)) if status.code == 403 => {
                tracing::warn!("{}", status.message);
                Ok(None)
            }
            found => Ok(Some(found?)),
        }
    }

    pub async fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.send(with_json(Request::post(path), object)?).await?.map_err(plainly)
    }

    /// The highest owner of the kind that the pod's labels tell. A bare pod has none.
    pub async fn top_owner(&self, pod: &Value, namespace: &str) -> Result<Option<TopOwner>> {
        let (mut kind, _) = kinds::of_pod(pod);
        let (mut top, mut current) = (None, Some(Arc::new(pod.clone())).filter(|_| kind != kinds::POD));
        for _ in 0..MOST_OWNERS {
            let owners =
                current.as_ref().map_or(&[][..], |object| object["metadata"]["ownerReferences"].items());
            let Some(reference) = owners.iter().find(|owner| owner["controller"] == true).cloned() else {
                break;
            };
            // Older KubeRay labels its submitter's Job, and not the pod.
            if kind == kinds::JOB && kinds::of_manifest(&reference) == Some(kinds::RAY_JOB) {
                kind = kinds::RAY_JOB;
            }
            let is_its_kind = kinds::of_manifest(&reference) == Some(kind);
            // What has made the job, such as a CronJob, makes many.
            if top.is_some() && !is_its_kind {
                break;
            }
            let [api_version, kind, name, uid] =
                ["apiVersion", "kind", "name", "uid"].map(|key| reference[key].text());
            let ask = async {
                let object = self.get(api_version, kind, namespace, name).await?;
                Ok(object.filter(|object| object["metadata"]["uid"] == uid).map(Arc::new))
            };
            current = self.owners.get(format!("{namespace}/{uid}"), ask).await?;
            if is_its_kind {
                top = Some(TopOwner { reference, object: current.clone() });
            }
        }
        Ok(top)
    }
}
