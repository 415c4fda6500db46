//! Which of a pod's containers is the job's.

use super::Annotations;
use crate::Json;
use crate::kinds::Kind;
use anyhow::{Context, Result};
use serde_json::Value;

/// Containers that other injectors put beside the job's, some of them in front.
const ADDED_BY_OTHERS: [&str; 8] = [
    "linkerd-proxy",
    "istio-proxy",
    "kuma-sidecar",
    "consul-dataplane",
    "daprd",
    "vault-agent",
    "otc-container",
    "gke-gcsfuse-sidecar",
];

/// Whole, as MIG instances or by a claim. The kind of a claim's device is not in the pod.
fn has_gpus(container: &Value) -> bool {
    gpus_of(container).is_some_and(|amount| trainmeter_proto::json::number(amount) != Some(0.0))
        || !container["resources"]["claims"].items().is_empty()
}

pub fn wants_gpus(pod: &Value) -> bool {
    pod["spec"]["containers"].items().iter().any(has_gpus)
}

pub fn gpus_of(container: &Value) -> Option<&Value> {
    let amounts = ["limits", "requests"]
        .into_iter()
        .filter_map(|key| container["resources"][key].as_object())
        .flatten();
    amounts.into_iter().find(|(name, _)| name.starts_with("nvidia.com/")).map(|(_, amount)| amount)
}

/// The training container, and its index.
pub fn target(pod: &Value, kind: Kind) -> Result<(usize, &Value)> {
    let all = || pod["spec"]["containers"].items().iter().enumerate();
    let named = |name: &str| all().find(|(_, container)| container["name"] == name);
    if let Some(name) = Annotations::of(pod)?.container {
        return named(&name).with_context(|| {
            format!("the annotation trainmeter.dev/container names {name}, and the pod has no such container")
        });
    }
    let is_argos = pod["metadata"]["labels"]["workflows.argoproj.io/workflow"].is_string();
    let is_added = |name: &str| ADDED_BY_OTHERS.contains(&name) || (is_argos && name == "wait");
    let own = || all().filter(|(_, container)| !is_added(container["name"].text()));
    let default = named(pod["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"].text());
    let found =
        kind.main_container.and_then(named).or_else(|| all().find(|(_, container)| has_gpus(container)));
    found.or(default).or(own().next()).context("it has no container of its own")
}
