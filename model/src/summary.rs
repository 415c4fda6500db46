//! The part of a result that lists need. Of it, only the nodes' names grow with the job's size.

use crate::{
    Acceptance, Completeness, Efficiency, EndReason, FindingKind, Provenance, RunResult, RunUsage, Status,
    Steps, Throughput,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_proto::names::IMPORTED_LABEL;

/// A field means the same as the field of that name in [`RunResult`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunSummary {
    pub id: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub status: Status,
    pub end_reason: Option<EndReason>,
    pub exit_code: Option<i32>,
    pub started_at: Option<String>,
    pub ended_at: Option<String>,
    pub duration_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_unix_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted: Option<Acceptance>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub excluded: bool,
    pub nodes: Vec<String>,
    #[serde(skip_serializing_if = "Provenance::is_empty")]
    pub provenance: Provenance,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub world_size: Option<u32>,
    pub steps: Steps,
    pub throughput: Vec<Throughput>,
    pub efficiency: Efficiency,
    pub gpu_count: usize,
    pub gpu_names: BTreeSet<String>,
    pub metrics: Map<String, Value>,
    pub finding_kinds: BTreeSet<FindingKind>,
    /// The message of its `crash` finding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crash: Option<String>,
    pub complete: bool,
    pub records: u64,
    /// kubebench's flat keys.
    pub kubebench: BTreeMap<String, String>,
    /// Only for those who ask for it. It must stay last, since the index cuts it off for the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Box<RunUsage>>,
}

impl RunSummary {
    pub fn of(result: &RunResult) -> Self {
        Self {
            id: result.id.clone(),
            name: result.name.clone(),
            namespace: result.namespace.clone(),
            labels: result.labels.clone(),
            status: result.status,
            end_reason: result.end_reason.clone(),
            exit_code: result.exit_code,
            started_at: result.started_at.clone(),
            ended_at: result.ended_at.clone(),
            duration_s: result.duration_s,
            stored_at: result.stored_at.clone(),
            started_unix_ms: result.started_unix_ms,
            accepted: result.accepted.clone(),
            note: result.note.clone(),
            excluded: result.excluded,
            nodes: result.nodes().into_iter().collect(),
            provenance: result.provenance.clone(),
            world_size: result.world_size,
            steps: result.steps.clone(),
            throughput: result.throughput.clone(),
            efficiency: result.efficiency.clone(),
            gpu_count: result.gpus_at_once(),
            gpu_names: result.gpus.iter().filter_map(|gpu| gpu.name.clone()).collect(),
            metrics: result.metrics.clone(),
            finding_kinds: result.findings.iter().map(|finding| finding.kind.clone()).collect(),
            crash: result.crash().map(|crash| crash.message.clone()),
            complete: result.completeness.complete,
            records: result.completeness.records,
            kubebench: result
                .other
                .iter()
                .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into())))
                .collect(),
            usage: None,
        }
    }

    /// The summary as a result, for a run of which nothing else is left.
    pub fn to_result(&self) -> RunResult {
        let Self { id, name, labels, status, throughput, metrics, complete, provenance, .. } = self.clone();
        let completeness = Completeness { complete, ..Completeness::default() };
        RunResult {
            id,
            name,
            labels,
            status,
            throughput,
            metrics,
            completeness,
            provenance,
            ..RunResult::default()
        }
    }

    /// Whether the job ran to its end. A saved log counts as having done so, unless a finding says otherwise.
    pub fn is_good(&self) -> bool {
        matches!(self.status, Status::Succeeded | Status::Unknown)
            && self.end_reason != Some(EndReason::Terminated)
            && !self.finding_kinds.iter().any(FindingKind::spoils_the_run)
    }

    pub fn fits_a_baseline(&self) -> bool {
        self.is_good() && !self.excluded
    }

    /// A key that sorts runs from the oldest. Imported runs come first, by their ids, which hold their dates.
    pub fn order(&self) -> (Option<i64>, &String) {
        let written = || unix_ms(self.started_at.as_ref().or(self.stored_at_unless_imported())?);
        (self.started_unix_ms.or_else(written), &self.id)
    }

    /// When it ended, or for a saved log, when it was stored.
    pub fn ended_unix_s(&self) -> Option<f64> {
        Some(unix_ms(self.ended_at.as_ref().or(self.stored_at_unless_imported())?)? as f64 / 1e3)
    }

    fn stored_at_unless_imported(&self) -> Option<&String> {
        self.stored_at.as_ref().filter(|_| !self.labels.contains_key(IMPORTED_LABEL))
    }
}

pub fn unix_ms(timestamp: &str) -> Option<i64> {
    Some(timestamp.parse::<jiff::Timestamp>().ok()?.as_millisecond())
}
