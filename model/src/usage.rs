//! What `usage` and `nodes` need of one run. The index keeps it, so they read no results.

use crate::FindingKind;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// An absent figure was not measured.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunUsage {
    /// In order, and empty if no GPU was seen.
    pub held: Vec<Holding>,
    /// Some agent never came, or the ranks ran where no agent was.
    pub has_unseen_gpus: bool,
    /// How many GPUs of each model it had, if it had several models.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub models: BTreeMap<String, usize>,
    /// When the start-up ended.
    pub started_up_unix_s: Option<f64>,
    /// Shares of the time in which it held GPUs.
    pub stalls_share: Option<f64>,
    pub restarts_share: Option<f64>,
    /// The share of its GPUs' time that idle ones had.
    pub idle_share: Option<f64>,
    /// Of the GPUs that told theirs, and whether all did.
    pub energy_j: Option<f64>,
    pub has_all_energy: bool,
    /// Its costliest findings.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub costs: Vec<FindingCost>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<NodeFault>,
    /// Where ranks were timed on several nodes: each node's speed over the usual one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_speeds: BTreeMap<String, f64>,
    /// Runs of one name may still do different work.
    pub command_checksum: u32,
}

/// A time in which a run held so many GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub from_unix_s: f64,
    pub to_unix_s: f64,
    /// A mean, where the number changed in quick succession.
    pub gpus: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FindingCost {
    pub kind: FindingKind,
    pub message: String,
    pub gpu_hours: f64,
}

/// A finding that points at a node, and not at the job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeFault {
    pub node: String,
    pub kind: FindingKind,
    pub message: String,
    pub gpu_uuid: Option<String>,
    pub gpu_serial: Option<String>,
    /// It is of a kind that ends jobs, and the job failed on this node.
    pub is_failure: bool,
}
