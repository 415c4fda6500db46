//! What a report shows beyond the result, as `result/report.json` keeps it. It is small for any run.

use crate::text::tidy;
use crate::{Member, RankMap, Stacks};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// How many of the GPU series have their mean kept for each GPU.
pub const OF_EACH: usize = 4;

/// Raise it when `rebuild` would add charts to an older run.
pub const DETAILS_VERSION: u32 = 1;

/// For each setting, such as the driver or the image, the values that it had among the run's members.
pub type Setup = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    /// [`DETAILS_VERSION`] when it was made.
    pub version: u32,
    pub rate: Option<Series>,
    /// Whether `rate` and `marks` are over steps. Otherwise they are over seconds, like the other series.
    pub is_by_step: bool,
    pub marks: Vec<Mark>,
    /// For each stretch between restarts, some seconds and the step that had been reached by then.
    pub steps_at: Vec<Vec<[f64; 2]>>,
    /// The loss and other metrics, over the same as `rate`.
    pub metric_series: Vec<Series>,
    /// Whether more metrics changed over the run than there are series.
    pub has_more_metrics: bool,
    /// Over all agents.
    pub host_series: Vec<Series>,
    /// Over all ranks, by the steps that those count.
    pub rank_series: Option<Series>,
    /// Some ranks' part in `rank_series`.
    pub rank_traces: Vec<Trace>,
    /// Some GPUs' parts in the first few of `gpu_series`.
    pub gpu_traces: Vec<Trace>,
    /// Over all GPUs.
    pub gpu_series: Vec<Series>,
    /// For each of the result's GPUs: its means of the first few of those series, while the job worked.
    pub gpu_means: Vec<[Option<f32>; OF_EACH]>,
    pub rank_map: Option<RankMap>,
    /// The latest that the agents have read.
    pub stacks: Option<Stacks>,
    pub setup: Setup,
    /// Members, and the ends of their output.
    pub outputs: Vec<(Member, String)>,
}

/// A figure over time, thinned for a chart.
#[derive(Clone, Serialize, Deserialize)]
pub struct Series {
    pub title: String,
    /// Each point is a position, and the least, the mean and the most there.
    pub points: Vec<[f64; 4]>,
}

/// One GPU or rank by itself, to be picked out from its peers.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trace {
    /// A GPU's place among the result's, or a rank.
    pub index: usize,
    pub positions: Vec<f64>,
    /// For each series, its mean at each position.
    pub means: Vec<Vec<Option<f32>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MarkKind {
    Restart,
    Warmup,
    Stall,
    /// A pause for evaluation or saving.
    Pause,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Mark {
    pub kind: MarkKind,
    pub from: f64,
    pub to: f64,
}

impl Mark {
    pub fn new(kind: MarkKind, from: f64, to: f64) -> Self {
        Self { kind, from: tidy(from.min(to)), to: tidy(from.max(to)) }
    }
}
