//! trainmeter on Kubernetes.
//!
//! [`inject`] is the pure function from a pod to its patch, given the pod's
//! place in one of the job [`kinds`]. The [`webhook`] and [`manifests`] are its
//! two callers, and may ask a [`registry`] for an image's entry point. The
//! [`cluster`] tells a collector who is calling and which job a pod is of.
//!
//! A [`file`](mod@file) is read into a [`plan`], [`submit`] runs its jobs, and [`state`] tells how they stand.

mod cache;
pub mod cluster;
pub mod doctor;
pub mod file;
pub mod inject;
pub mod kinds;
pub mod manifests;
pub mod plan;
mod redacted;
pub mod registry;
pub mod state;
pub mod submit;
pub mod webhook;
pub mod yaml;

pub use redacted::redacted;
use serde_json::Value;

/// The label that asks for injection, with the value `"true"`: of a pod, or of a namespace's pods with GPUs.
pub const INJECT_LABEL: &str = "trainmeter.dev/inject";
/// Of a pod that has an agent, so that the others can be listed.
const INJECTED_LABEL: &str = "trainmeter.dev/injected";
/// The audience of the service-account tokens that a collector accepts.
pub const AUDIENCE: &str = "trainmeter";

/// Manifests are read as plain JSON, so that fields we do not know pass through.
trait Json {
    /// Empty if it is absent.
    fn text(&self) -> &str;
    fn items(&self) -> &[Value];
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or("")
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }
}
