//! Creates, watches and removes objects of any kind, as a user.

use super::Cluster;
use crate::Json;
use anyhow::{Context, Result, ensure};
use axum::http::Request;
use serde_json::{Value, json};

const LOG_TAIL_LINES: usize = 20;

/// Names one particular object. A later object of the same name does not match it.
#[derive(Clone)]
pub struct Handle {
    path: String,
    uid: String,
}

/// Why the API server will not create an object.
pub enum Rejection {
    Exists,
    /// Each reason comes with the JSON pointer to its field, or with an empty one.
    Invalid(Vec<(String, String)>),
}

pub(super) fn escaped(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

/// Turns a path such as `spec.containers[0].name` into a JSON pointer.
fn pointer_to(field: &str) -> String {
    format!("/{}", field.replace(['.', '['], "/").replace(']', ""))
}

fn rejection(status: &kube::core::Status) -> Rejection {
    let unknown = status.message.split("unknown field \"").skip(1).filter_map(|rest| rest.split('"').next());
    let mut reasons =
        Vec::from_iter(unknown.map(|field| (pointer_to(field), format!("the cluster knows no `{field}`"))));
    let causes =
        status.details.iter().flat_map(|details| &details.causes).filter(|cause| !cause.field.is_empty());
    reasons.extend(
        causes.map(|cause| (pointer_to(&cause.field), format!("{}: {}", cause.field, cause.message))),
    );
    match status.reason.as_str() {
        "AlreadyExists" => Rejection::Exists,
        _ if reasons.is_empty() => Rejection::Invalid(vec![(String::new(), status.message.clone())]),
        _ => Rejection::Invalid(reasons),
    }
}

impl Cluster {
    /// The path of its API group, and what that says of its kind, if the cluster has the kind.
    async fn resource(&self, manifest: &Value) -> Result<(String, Option<Value>)> {
        let (version, kind) = (manifest["apiVersion"].text(), manifest["kind"].text());
        let root = format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" });
        let served =
            self.kinds.get(root.clone(), async { Ok(self.read(&root).await?.unwrap_or_default()) }).await?;
        let is_it = |resource: &&Value| resource["kind"] == kind && !resource["name"].text().contains('/');
        Ok((root, served["resources"].items().iter().find(is_it).cloned()))
    }

    pub async fn has_kind_of(&self, manifest: &Value) -> Result<bool> {
        Ok(self.resource(manifest).await?.1.is_some())
    }

    /// The path under which objects like this one are kept.
    async fn collection(&self, manifest: &Value) -> Result<String> {
        let (version, kind) = (manifest["apiVersion"].text(), manifest["kind"].text());
        let (root, resource) = self.resource(manifest).await?;
        let resource = resource
            .with_context(|| format!("the cluster has no {kind} of {version}; is its operator installed?"))?;
        ensure!(
            resource["namespaced"] == true,
            "a {kind} belongs to the whole cluster; create it yourself, and take it out of the file"
        );
        Ok(format!(
            "{root}/namespaces/{}/{}",
            escaped(manifest["metadata"]["namespace"].text()),
            resource["name"].text()
        ))
    }

    /// With `is_trial`, nothing is created.
    pub async fn make(&self, manifest: &Value, is_trial: bool) -> Result<Result<(Handle, Value), Rejection>> {
        let collection = self.collection(manifest).await?;
        let path =
            format!("{collection}?fieldValidation=Strict{}", if is_trial { "&dryRun=All" } else { "" });
        Ok(match self.send(super::with_json(Request::post(path), manifest)?).await? {
            Ok(made) => Ok((Handle::of(&collection, &made), made)),
            Err(kube::Error::Api(status)) if status.code < 500 => Err(rejection(&status)),
            Err(error) => return Err(super::plainly(error)),
        })
    }

    /// The object that has this manifest's name.
    pub async fn find(&self, manifest: &Value) -> Result<Option<(Handle, Value)>> {
        let (collection, name) = (self.collection(manifest).await?, manifest["metadata"]["name"].text());
        let found = if name.is_empty() {
            None
        } else {
            self.read(&format!("{collection}/{}", escaped(name))).await?
        };
        Ok(found.map(|found| (Handle::of(&collection, &found), found)))
    }

    pub async fn refresh(&self, handle: &Handle) -> Result<Option<Value>> {
        Ok(self.read(&handle.path).await?.filter(|found| found["metadata"]["uid"] == handle.uid))
    }

    /// Removes the object and all that it owns. It is no error if it is gone already.
    pub async fn remove(&self, handle: &Handle) -> Result<()> {
        let options = json!({"propagationPolicy": "Background", "preconditions": {"uid": handle.uid}});
        match self.send(super::with_json(Request::delete(&handle.path), &options)?).await? {
            Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => Ok(()),
            removed => removed.map(drop).map_err(super::plainly),
        }
    }

    pub(super) async fn list(&self, path: &str, key: &str, selector: &str) -> Result<Vec<Value>> {
        Ok(self.read(&format!("{path}?{key}={}", escaped(selector))).await?.unwrap_or_default()["items"]
            .items()
            .to_vec())
    }

    pub async fn pods(&self, namespace: &str, selector: &str) -> Result<Vec<Value>> {
        self.list(&format!("/api/v1/namespaces/{}/pods", escaped(namespace)), "labelSelector", selector).await
    }

    pub async fn warnings(&self, namespace: &str) -> Result<Vec<Value>> {
        self.list(
            &format!("/api/v1/namespaces/{}/events", escaped(namespace)),
            "fieldSelector",
            "type=Warning",
        )
        .await
    }

    pub async fn nodes(&self) -> Result<Vec<Value>> {
        self.list("/api/v1/nodes", "labelSelector", "").await
    }

    pub async fn log_tail(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        is_previous: bool,
    ) -> Result<String> {
        let query = format!("container={container}&previous={is_previous}&tailLines={LOG_TAIL_LINES}");
        let response = self
            .exchange(
                Request::get(format!("/api/v1/namespaces/{namespace}/pods/{pod}/log?{query}"))
                    .body(Vec::new())?,
            )
            .await?;
        ensure!(response.status().is_success(), "the log is gone");
        Ok(String::from_utf8_lossy(response.body()).into_owned())
    }

    /// One key of a Secret, if both are there.
    pub async fn secret(&self, namespace: &str, name: &str, key: &str) -> Result<Option<String>> {
        use base64::prelude::{BASE64_STANDARD, Engine};
        let secret = self
            .read(&format!("/api/v1/namespaces/{}/secrets/{}", escaped(namespace), escaped(name)))
            .await?;
        let value = secret.and_then(|secret| BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok());
        Ok(value.map(|value| String::from_utf8_lossy(&value).trim().into()))
    }
}

impl Handle {
    fn of(collection: &str, object: &Value) -> Self {
        let metadata = &object["metadata"];
        Self { path: format!("{collection}/{}", metadata["name"].text()), uid: metadata["uid"].text().into() }
    }
}

/// Displays as kubectl takes it: `jobs.batch/NAME`.
impl std::fmt::Display for Handle {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match Vec::from_iter(self.path.split('/'))[..] {
            ["", "apis", group, .., kind, name] => write!(formatter, "{kind}.{group}/{name}"),
            [.., kind, name] => write!(formatter, "{kind}/{name}"),
            _ => Ok(()),
        }
    }
}
