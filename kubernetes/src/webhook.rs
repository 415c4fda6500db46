//! The mutating admission webhook. It admits every pod: injected, or with the reason why not.

use crate::cache::Cache;
use crate::cluster::Cluster;
use crate::inject::{self, Entrypoint, InjectSettings, Patch, architecture};
use crate::kinds::{self, Lead, Place, Template};
use crate::registry::{self, Registries};
use crate::{INJECT_LABEL, Json};
use anyhow::{Context, Result};
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;
use trainmeter_collector::access::{Authenticator, TokenFile};

// Together well within the API server's ten seconds.
const OWNER_DEADLINE: Duration = Duration::from_secs(2);
const IMAGE_DEADLINE: Duration = Duration::from_secs(4);
/// Short, since a tag can move.
const IMAGE_LIFETIME: Duration = Duration::from_secs(60);
const LARGEST_REVIEW_BYTES: usize = 8 << 20;

pub struct Webhook {
    /// Asked for each pod, since the CA's file may be renewed.
    settings: Box<dyn Fn() -> Result<InjectSettings> + Send + Sync>,
    /// Without a cluster to ask, the webhook works from the pod alone.
    cluster: Option<Arc<Cluster>>,
    registries: Registries,
    /// Pull secrets are used only for a caller whose path ends in one of these tokens.
    caller_tokens: Option<TokenFile>,
    /// Failures too, so that a dead registry does not delay every pod of a job.
    images: Cache<Result<Entrypoint, String>>,
}

impl Webhook {
    pub fn new(
        settings: impl Fn() -> Result<InjectSettings> + Send + Sync + 'static,
        cluster: Option<Arc<Cluster>>,
        registries: Registries,
        caller_tokens: Option<TokenFile>,
    ) -> Self {
        Self {
            settings: Box::new(settings),
            cluster,
            registries,
            caller_tokens,
            images: Cache::new(IMAGE_LIFETIME),
        }
    }

    pub async fn serve(
        self,
        listener: trainmeter_collector::listener::Listener,
        stop: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        let routes = Router::new()
            .route("/healthz", get("ok\n"))
            .route("/mutate", post(review::<false>))
            .route("/mutate/{token}", post(review::<false>))
            .route("/mutate-by-namespace", post(review::<true>))
            .route("/mutate-by-namespace/{token}", post(review::<true>));
        let routes = routes.layer(DefaultBodyLimit::max(LARGEST_REVIEW_BYTES)).with_state(Arc::new(self));
        Ok(axum::serve(listener, routes).with_graceful_shutdown(stop).await?)
    }

    /// `None` for a pod that is not to be measured.
    async fn place(&self, pod: &Value, namespace: &str, by_namespace: bool) -> Option<Place> {
        let top = match &self.cluster {
            Some(cluster) => timeout(OWNER_DEADLINE, cluster.top_owner(pod, namespace))
                .await
                .ok()
                .and_then(Result::ok)
                .flatten(),
            None => None,
        };
        let job = top.as_ref().and_then(|top| top.object.as_deref()).unwrap_or(&Value::Null);
        let (kind, role) = match (kinds::of_pod(pod), kinds::of_manifest(job)) {
            ((own, _), Some(owners)) if own != owners => (owners, "submitter".into()),
            (own, _) => own,
        };
        let mut templates = if job.is_null() { Vec::new() } else { kind.templates(job) };
        let template = |found: &Template| job.pointer(&found.pointer).unwrap_or(&Value::Null);
        let has_gpus = templates.iter().map(template).any(inject::wants_gpus);
        // A launcher has no GPU, but prints the steps and ends the job of those that do.
        let is_wanted = |pod: &Value, lead: Lead| match label(pod) {
            Some(value) => value == "true",
            None => by_namespace && (inject::wants_gpus(pod) || (has_gpus && lead != Lead::None)),
        };
        if kinds::is_a_chore(pod) || !is_wanted(pod, Place::new(kind, &role, &templates).lead) {
            return None;
        }
        templates.retain(|found| is_wanted(template(found), found.lead));
        let logs = kinds::driver_logs(job, &role);
        let job =
            top.as_ref().map(|top| (top.reference["name"].text().into(), top.reference["uid"].text().into()));
        let job = job.or_else(|| kinds::gang(pod).filter(|_| kind == kinds::POD));
        Some(Place { job, logs, ..Place::new(kind, &role, &templates) })
    }

    async fn entrypoint(
        &self,
        pod: &Value,
        namespace: &str,
        image: &str,
        reads_pull_secrets: bool,
    ) -> Result<Entrypoint> {
        let secrets = pod["spec"]["imagePullSecrets"].items();
        let ask = async {
            let mut logins = Vec::new();
            if let Some(cluster) = self.cluster.as_ref().filter(|_| reads_pull_secrets) {
                for name in secrets.iter().map(|secret| secret["name"].text()) {
                    let secret = cluster.get("v1", "Secret", namespace, name).await?.unwrap_or_default();
                    logins.extend(registry::logins_in(&secret, image));
                }
            }
            self.registries.entrypoint(image, &logins, IMAGE_DEADLINE).await
        };
        let remembered = async {
            let found =
                timeout(IMAGE_DEADLINE + OWNER_DEADLINE, ask).await.context("the API server does not answer");
            Ok(found.flatten().map_err(|error| format!("{error:#}")))
        };
        // One namespace's login must not answer another's question.
        let found = self
            .images
            .get(format!("{reads_pull_secrets} {namespace} {secrets:?} {image}"), remembered)
            .await?;
        let chart = if secrets.is_empty() || reads_pull_secrets {
            ""
        } else {
            ", or let the webhook read pull secrets"
        };
        found.map_err(|error| {
            anyhow::anyhow!("its container has no command, and we {error}; set command or the annotation trainmeter.dev/entrypoint{chart}")
        })
    }

    async fn patch(&self, pod: &Value, namespace: &str, place: &Place, token: Option<&str>) -> Result<Patch> {
        // Anybody in the cluster can reach us, and claim to ask for any namespace.
        let is_api_server = match self.caller_tokens.as_ref().zip(token) {
            Some((known, token)) => known.identify(token).await?.is_some(),
            None => false,
        };
        let image = async {
            match inject::image_to_look_up(pod, place.kind)? {
                Some(image) => self.entrypoint(pod, namespace, image, is_api_server).await.map(Some),
                None => Ok(None),
            }
        };
        let settings = (self.settings)()?;
        let pinned = async {
            match &self.cluster {
                Some(cluster) => cluster.architecture_for(pod, &settings.architectures).await,
                None => Ok(architecture::check_wishes(pod, &settings.architectures).map(|()| None)?),
            }
        };
        let (image, pinned) = tokio::try_join!(image, pinned)?;
        let mut patch = inject::patch(pod, place, &settings, image.as_ref())?;
        architecture::pin(&mut patch, pinned.as_deref());
        Ok(patch)
    }

    /// On the pod's owner, since the pod itself has no UID yet and often no name.
    async fn tell(&self, pod: &Value, namespace: &str, message: &str) -> Result<()> {
        let Some(cluster) = &self.cluster else {
            return Ok(());
        };
        let metadata = &pod["metadata"];
        let name = metadata["name"].as_str().unwrap_or(metadata["generateName"].text().trim_end_matches('-'));
        let top = cluster.top_owner(pod, namespace).await.ok().flatten().map(|top| top.reference);
        let about = top
            .or(metadata["ownerReferences"].get(0).cloned())
            .unwrap_or(json!({"apiVersion": "v1", "kind": "Pod", "name": name}));
        cluster.say_not_measured(namespace, &about, message, "trainmeter-webhook").await
    }
}

fn label(pod: &Value) -> Option<&str> {
    pod["metadata"]["labels"][INJECT_LABEL].as_str()
}

/// With `BY_NAMESPACE`, the pod's namespace has the label.
async fn review<const BY_NAMESPACE: bool>(
    State(webhook): State<Arc<Webhook>>,
    token: Option<Path<String>>,
    body: Bytes,
) -> Response {
    let review: Value = serde_json::from_slice(&body).unwrap_or_default();
    let (request, pod) = (&review["request"], &review["request"]["object"]);
    if !request["uid"].is_string() {
        return (StatusCode::BAD_REQUEST, "expected an AdmissionReview\n").into_response();
    }
    let mut response = json!({"uid": request["uid"], "allowed": true});
    if request["operation"] == "CREATE"
        && request["kind"]["kind"] == "Pod"
        && !inject::is_injected(pod)
        && let namespace = request["namespace"].text()
        && let Some(place) = webhook.place(pod, namespace, BY_NAMESPACE).await
    {
        let patch = webhook
            .patch(pod, namespace, &place, token.as_ref().map(|token| token.as_str()))
            .await
            .unwrap_or_else(|error| {
                let (message, mut patch) = (format!("{error:#}"), Patch::of(pod));
                tracing::warn!("left a pod in {namespace} alone: {message}");
                patch.annotate(inject::STATUS, &format!("not injected: {message}"));
                response["warnings"] = json!([format!(
                    "trainmeter leaves this pod unmeasured: {}",
                    message.replace(char::is_control, " ")
                )]);
                if request["dryRun"] != true {
                    let (webhook, pod, namespace) = (webhook.clone(), pod.clone(), namespace.to_owned());
                    tokio::spawn(async move {
                        webhook
                            .tell(&pod, &namespace, &message)
                            .await
                            .inspect_err(|error| tracing::warn!("cannot make an Event: {error:#}"))
                    });
                }
                patch
            });
        response["patchType"] = "JSONPatch".into();
        response["patch"] = BASE64_STANDARD.encode(Value::from(patch.operations).to_string()).into();
    }
    let answer =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    ([(header::CONTENT_TYPE, "application/json")], answer.to_string()).into_response()
}
