//! What we ask of the API server.

mod jobs;
mod tokens;

pub use tokens::TokenReview;

use crate::Json;
use crate::cache::Cache;
use crate::kinds::Kind;
use anyhow::{Context, Result};
use axum::http::Request;
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Short, since a job can be scaled.
const OWNER_LIFETIME: Duration = Duration::from_secs(5);
/// A worker of a LeaderWorkerSet has four above it.
const MOST_OWNERS: usize = 6;

pub struct Cluster {
    client: kube::Client,
    owners: Cache<Option<Arc<Value>>>,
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

impl Cluster {
    /// As the pod's service account, or by the user's kubeconfig.
    pub async fn connect() -> Result<Arc<Self>> {
        let client =
            kube::Client::try_default().await.context("cannot find a Kubernetes cluster; set KUBECONFIG")?;
        Ok(Arc::new(Self { client, owners: Cache::new(OWNER_LIFETIME) }))
    }

    async fn send(&self, request: Request<Vec<u8>>) -> Result<Result<Value, kube::Error>> {
        tokio::time::timeout(REQUEST_TIMEOUT, self.client.request(request))
            .await
            .context("the API server does not answer")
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
        let request = Request::post(path)
            .header("content-type", "application/json")
            .body(object.to_string().into_bytes())?;
        Ok(self.send(request).await??)
    }

    /// The highest owner of the kind that the pod's labels tell. A bare pod has none.
    pub async fn top_owner(&self, pod: &Value, namespace: &str) -> Result<Option<TopOwner>> {
        let (kind, _) = Kind::of_pod(pod);
        let (mut top, mut current) = (None, Some(Arc::new(pod.clone())).filter(|_| kind != Kind::Pod));
        for _ in 0..MOST_OWNERS {
            let owners =
                current.as_ref().map_or(&[][..], |object| object["metadata"]["ownerReferences"].items());
            let Some(reference) = owners.iter().find(|owner| owner["controller"] == true).cloned() else {
                break;
            };
            let is_its_kind = Kind::of(&reference) == Some(kind);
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
