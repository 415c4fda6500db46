//! The content of `result.json`. Keys are only ever added.

use crate::hostlist;
use crate::matrix::NODES_LABEL;
use crate::{
    EndReason, Figures, FindingKind, GapKind, GpuFigure, HostFigure, Member, Provenance, RankResult,
    RateScope, RateUnit, Status, StepParts,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet};

pub const SCHEMA_VERSION: u32 = 1;

/// The `source` of a bus bandwidth.
pub const NCCL_TESTS: &str = "nccl_tests";

/// Why each absent figure is absent, by its path in the result.
pub type Missing = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunResult {
    pub schema_version: u32,
    pub id: String,
    pub name: String,
    /// The only Kubernetes namespace whose tokens may write and read the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub status: Status,
    pub end_reason: Option<EndReason>,
    pub exit_code: Option<i32>,
    pub started_at: Option<String>,
    pub ended_at: Option<String>,
    pub duration_s: Option<f64>,
    /// When a saved log, which has no start of its own, was put in the store.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored_at: Option<String>,
    /// Orders runs that started within one second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_unix_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted: Option<Acceptance>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// `edit` keeps it out of baselines.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub excluded: bool,
    /// That of the member which names the run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    #[serde(skip_serializing_if = "Provenance::is_empty")]
    pub provenance: Provenance,
    /// The hosts that the job's output names as those of its ranks.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub logged_nodes: BTreeSet<String>,
    /// How many ranks there were.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub world_size: Option<u32>,
    pub attempts: Vec<AttemptResult>,
    pub steps: Steps,
    pub throughput: Vec<Throughput>,
    pub goodput: Option<Goodput>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarts: Option<Restarts>,
    /// The mean over all ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub breakdown: Option<StepParts>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<RankResult>,
    pub efficiency: Efficiency,
    pub gpus: Vec<GpuResult>,
    pub hosts: Vec<HostResult>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub collectives: Vec<CollectiveResult>,
    pub metrics: Map<String, Value>,
    pub findings: Vec<Finding>,
    /// The kinds of finding that could not be looked for, and why.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub not_checked: BTreeMap<FindingKind, String>,
    pub missing: Missing,
    pub completeness: Completeness,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<Live>,
    /// kubebench's flat keys, and whatever a later version has added.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl RunResult {
    /// Where the job's agents ran. A launcher's node counts only if it has GPUs of the job, or there is no other.
    pub fn nodes_of_agents(&self) -> BTreeSet<&str> {
        let of = |of_launchers: bool| {
            let attempts =
                self.attempts.iter().filter(move |attempt| attempt.member.is_launcher() == of_launchers);
            attempts.map(|attempt| attempt.node.as_str()).filter(|node| !node.is_empty())
        };
        let mut nodes = BTreeSet::from_iter(of(false));
        let is_alone = nodes.is_empty();
        nodes.extend(of(true).filter(|node| is_alone || self.gpus.iter().any(|gpu| gpu.node == *node)));
        nodes
    }

    /// Those that a label names. In a matrix, `nodes` may be how many there are.
    pub fn labelled_nodes(&self) -> BTreeSet<String> {
        let lists = [NODES_LABEL, "node"].into_iter().filter_map(|key| self.labels.get(key));
        lists.filter(|list| list.parse::<u32>().is_err()).flat_map(|list| hostlist::expand(list)).collect()
    }

    /// Whether it is a saved log, or its only agent was around a launcher.
    fn has_no_agent_at_its_ranks(&self) -> bool {
        self.attempts.iter().all(|attempt| attempt.member.is_launcher() || attempt.started_at.is_none())
    }

    /// Where no agent was at its ranks, a label or its output may know better.
    pub fn nodes(&self) -> BTreeSet<String> {
        let (seen, labelled) = (self.nodes_of_agents(), self.labelled_nodes());
        let logs_others = self.logged_nodes.len() > usize::from(!self.gpus.is_empty());
        match self.has_no_agent_at_its_ranks() || seen.is_empty() {
            true if !labelled.is_empty() => labelled,
            true if logs_others => self.logged_nodes.clone(),
            _ => seen.into_iter().map(Into::into).collect(),
        }
    }

    /// The most GPUs that it had at one time. `gpus` also has those that a restarted job has left.
    pub fn gpus_at_once(&self) -> usize {
        let members = BTreeSet::from_iter(self.attempts.iter().map(|attempt| &attempt.member));
        if members.len() == self.attempts.len() {
            return self.gpus.len();
        }
        let mut next_starts_s = BTreeMap::new();
        let spans = self.attempts.iter().enumerate().rev().map(|(place, attempt)| {
            // A result of an earlier release has only the attempts' order.
            let [from_s, to_s] = attempt.span_s.unwrap_or([place as f64, f64::MAX]);
            let to_s = next_starts_s.insert(&attempt.member, from_s).map_or(to_s, |next_s| to_s.min(next_s));
            (attempt, [from_s, to_s])
        });
        let most = self.gpu_counts(spans).into_iter().map(|(_, count)| count).max();
        most.filter(|most| *most > 0).unwrap_or(self.gpus.len())
    }

    /// How many GPUs it has from each time on, if its attempts have these spans.
    pub fn gpu_counts<'a>(
        &self,
        spans: impl Iterator<Item = (&'a AttemptResult, [f64; 2])>,
    ) -> Vec<(f64, usize)> {
        // For each node: how many GPUs it has, and how many its live attempts see. Several may see the same.
        let mut nodes = BTreeMap::<&str, (i64, i64)>::new();
        self.gpus.iter().for_each(|gpu| nodes.entry(&gpu.node).or_default().0 += 1);
        let mut changes = Vec::new();
        for (attempt, [from_s, to_s]) in spans {
            if let Some((all, _)) = nodes.get(&*attempt.node).filter(|_| from_s < to_s) {
                let gpus = attempt.gpus.map_or(*all, |gpus| gpus as i64);
                changes.extend([(from_s, gpus, &*attempt.node), (to_s, -gpus, &*attempt.node)]);
            }
        }
        changes.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let counts = changes.into_iter().scan(0, |count, (at_s, change, node)| {
            let (all, seen) = nodes.entry(node).or_default();
            *count += (*seen + change).min(*all) - (*seen).min(*all);
            *seen += change;
            Some((at_s, *count as usize))
        });
        counts.collect()
    }

    pub fn crash(&self) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.kind == FindingKind::CRASH)
    }
}

/// `gate --accept` has made the run's speed the baseline.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Acceptance {
    pub at: String,
    pub reason: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AttemptResult {
    pub member: Member,
    pub node: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    pub started_at: Option<String>,
    pub ended_at: Option<String>,
    /// From when and until when it was heard, in seconds since the run began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub span_s: Option<[f64; 2]>,
    /// How many of the run's GPUs it had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<usize>,
    pub exit_code: Option<i32>,
    pub end_reason: Option<EndReason>,
    /// What the job printed, and how much of that the member's output file has.
    pub output_bytes: Option<u64>,
    pub output_bytes_kept: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Steps {
    pub first: Option<i64>,
    pub last: Option<i64>,
    /// How many steps the job has said it will take.
    pub total: Option<i64>,
    pub observed: u64,
    pub warmup: Option<i64>,
    /// False when the speed still drifts after the warm-up.
    pub is_steady: Option<bool>,
    pub time_to_first_step_s: Option<f64>,
    pub time_s: Option<Percentiles>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Throughput {
    pub unit: RateUnit,
    pub scope: RateScope,
    pub steady: Option<f64>,
    pub ci95: Option<[f64; 2]>,
    pub end_to_end: Option<f64>,
    pub reported: Option<f64>,
    pub source: String,
    /// Where `reported` comes from, when that is not `source`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reported_source: Option<String>,
}

impl Throughput {
    /// The steady rate if there is one, else the rate that the job reported.
    pub fn rate(&self) -> Option<f64> {
        self.steady.or(self.reported)
    }

    /// Whether `steady` is the best bus bandwidth of a sweep over message sizes, and `reported` the average.
    pub fn is_of_a_sweep(&self) -> bool {
        self.source == NCCL_TESTS
    }

    /// Such as `tokens/s per device`.
    pub fn scoped_unit(&self) -> String {
        format!("{}{}", self.unit, if self.scope == RateScope::Device { " per device" } else { "" })
    }
}

/// What the job's restarts have cost, beyond the times in its goodput.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Restarts {
    /// The part of `goodput.restarts_s` in which no attempt ran, as while the job waited in a queue.
    pub queued_s: Option<f64>,
    /// For each restart, how many steps the job had done beyond the one that it went back to.
    pub lost_steps: Vec<i64>,
}

/// Where the time went. The parts add up to the run's duration.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Goodput {
    /// Training over the whole duration.
    pub fraction: Option<f64>,
    pub startup_s: Option<f64>,
    pub warmup_s: f64,
    pub training_s: f64,
    pub evaluation_s: f64,
    pub stalls_s: f64,
    pub restarts_s: Option<f64>,
    pub redone_s: f64,
    pub shutdown_s: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Efficiency {
    /// From 0 to 1.
    pub mfu: Option<f64>,
    pub joules_per_token: Option<f64>,
    pub joules_per_sample: Option<f64>,
    /// What `mfu` is a share of, for one GPU.
    pub peak_tflops: Option<f64>,
    pub precision: Option<String>,
    /// Where the count of operations comes from.
    pub flops_source: Option<String>,
    /// How many GPUs did the work.
    pub gpus: Option<u32>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuResult {
    pub uuid: String,
    pub name: Option<String>,
    pub node: String,
    /// `None` where they cannot be seen.
    pub xids: Option<Vec<Option<u64>>>,
    /// Only in a job that was restarted: the places of the attempts that had it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<usize>,
    /// The rest of the inventory, and the run's means, peaks and totals.
    #[serde(flatten)]
    pub figures: Figures<GpuFigure>,
}

impl GpuResult {
    /// Such as `GPU 1`, by nvidia-smi's number. A result of an older agent has only the UUID.
    pub fn short_name(&self) -> String {
        match (self.figures.number(GpuFigure::Index), self.figures.get(GpuFigure::MigParentUuid).is_null()) {
            (Some(index), true) => format!("GPU {index}"),
            (Some(index), false) => format!("{} of GPU {index}", self.uuid),
            (None, _) => self.uuid.clone(),
        }
    }

    /// Such as `GPU 1 on node-a`.
    pub fn title(&self) -> String {
        format!("{} on {}", self.short_name(), self.node)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HostResult {
    pub member: Member,
    pub node: String,
    #[serde(flatten)]
    pub figures: Figures<HostFigure>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CollectiveResult {
    pub size_bytes: u64,
    pub data_type: String,
    pub operation: String,
    pub out_of_place: Option<CollectiveTiming>,
    pub in_place: Option<CollectiveTiming>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CollectiveTiming {
    pub time_us: f64,
    pub algbw_gb_per_s: f64,
    pub busbw_gb_per_s: f64,
    pub wrong: Option<f64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Finding {
    pub kind: FindingKind,
    pub subject: String,
    pub message: String,
    pub node: Option<String>,
    /// The figures that it rests on.
    pub evidence: Map<String, Value>,
    pub cost: Option<Cost>,
    pub next_step: String,
}

/// An estimate of the time that a finding has cost. For a slow GPU it is an upper bound.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Cost {
    /// The share of the run's time, or of its GPUs' time.
    pub share: f64,
    pub gpu_hours: Option<f64>,
}

/// How a run that has not ended stands at the moment.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Live {
    /// When an agent was last heard.
    pub heard_at: Option<String>,
    /// From the last step until `heard_at`.
    pub last_step_age_s: Option<f64>,
    /// The headline rate over the last half minute of steps.
    pub recent_rate: Option<f64>,
    /// In the order of the result's `gpus`.
    pub gpus: Vec<GpuNow>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuNow {
    pub member: Member,
    pub utilization_pct: Option<f64>,
    pub sm_clock_mhz: Option<f64>,
    pub power_w: Option<f64>,
    pub temperature_c: Option<f64>,
    pub memory_used_bytes: Option<f64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Completeness {
    pub complete: bool,
    pub agents_seen: u32,
    pub agents_expected: Option<u32>,
    pub gaps: Vec<GapResult>,
    /// How many distinct records this result covers.
    pub records: u64,
    /// Which those are, so that nobody replaces this result unawares by one that lacks some.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sequences: Sequences,
}

/// By instance, in hexadecimal, sequence numbers such as `1-500,502-600`.
pub type Sequences = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GapResult {
    pub member: Member,
    pub kind: GapKind,
    pub from: Option<String>,
    pub to: Option<String>,
    pub reason: String,
}
