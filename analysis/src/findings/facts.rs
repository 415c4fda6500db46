//! What the rules look at, and how they word what they find.

use crate::attempt::Attempt;
use crate::hardware::{AtWork, BUSY_PCT, GpuState};
use crate::holdings;
use crate::progress::{Progress, ProgressSummary, median};
use crate::ranks::{Compared, Places, RankTable};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use trainmeter_model::text::tidy;
use trainmeter_model::{Cost, Finding, GpuFigure, GpuResult, RankPlace, RunResult};

const LEAST_STRETCHES: usize = 4;
const IDLE_PCT: f64 = 2.0;
const SHORTEST_SPAN_S: f64 = 5.0;

/// All that findings are made from.
pub struct Facts<'a> {
    /// Complete except for its findings.
    pub result: &'a RunResult,
    pub progress: &'a ProgressSummary<'a>,
    /// What the log said, from which the summary was made.
    pub log: &'a Progress,
    /// The node and the index of each GPU that had fallen off the bus before the job began.
    pub lost_before: &'a BTreeSet<(String, u32)>,
    pub attempts: &'a [Attempt],
    pub gpus: Vec<GpuFacts<'a>>,
    /// How many GPUs the job had in the end.
    pub gpu_count: usize,
    pub rank_table: &'a RankTable,
    pub places: &'a Places<'a>,
    pub ranks: &'a Compared<'a>,
    /// How long a step takes.
    pub step_s: f64,
    /// From the first steady step to the last, in Unix seconds.
    pub span: (f64, f64),
}

pub struct GpuFacts<'a> {
    pub result: &'a GpuResult,
    pub state: &'a GpuState,
    pub at_work: AtWork,
}

impl Facts<'_> {
    pub fn span_s(&self) -> f64 {
        self.span.1 - self.span.0
    }

    /// The run's GPUs, except those of nodes that the job has moved away from.
    pub fn gpus_together(&self) -> impl Iterator<Item = &GpuResult> {
        let nodes = holdings::last_nodes(self.attempts);
        self.result.gpus.iter().filter(move |gpu| nodes.contains(&gpu.node))
    }

    /// What it costs if all the run's GPUs lose this many seconds.
    pub fn cost(&self, seconds: f64) -> Option<Cost> {
        let share = (seconds / self.result.duration_s?).clamp(0.0, 1.0);
        let gpu_hours = (self.gpu_count > 0).then(|| tidy(seconds * self.gpu_count as f64 / 3600.0));
        share.is_finite().then(|| Cost { share: tidy(share), gpu_hours })
    }

    /// The same, for a share of the training.
    pub fn cost_of_share(&self, share: f64) -> Option<Cost> {
        let share = share.clamp(0.0, 1.0);
        let in_time = self.result.goodput.as_ref().and_then(|goodput| self.cost(share * goodput.training_s));
        in_time.or(Some(Cost { share: tidy(share), gpu_hours: None }))
    }

    /// The GPUs that did no work, and the median utilisation of the rest. `None` if the job did too little to tell.
    pub fn idle_gpus(&self) -> Option<(Vec<&GpuFacts<'_>>, Option<f64>)> {
        let is_idle = |gpu: &&GpuFacts<'_>| gpu.at_work.utilization_pct().is_some_and(|pct| pct < IDLE_PCT);
        let (mut idle, working): (Vec<_>, Vec<_>) = self.gpus.iter().partition(is_idle);
        // A card of another model, such as one for the display, was not meant to work.
        let models = BTreeSet::from_iter(working.iter().map(|gpu| &gpu.result.name));
        idle.retain(|gpu| models.is_empty() || models.contains(&gpu.result.name));
        let usual_pct = median(working.iter().filter_map(|gpu| gpu.at_work.utilization_pct()).collect());
        let has_worked = !self.progress.windows.is_empty() || usual_pct >= Some(BUSY_PCT);
        (has_worked && self.span_s() >= SHORTEST_SPAN_S).then_some((idle, usual_pct))
    }
}

impl GpuFacts<'_> {
    pub fn figure(&self, key: GpuFigure) -> Option<f64> {
        self.result.figures.number(key)
    }

    pub fn finding(&self, what: &str, evidence: serde_json::Value) -> Finding {
        let (uuid, node) = (&self.result.uuid, &self.result.node);
        Finding {
            node: Some(node.clone()),
            ..finding(uuid, format!("{} {what}", self.result.title()), evidence)
        }
    }

    pub fn busy_clock_mhz(&self) -> Option<f64> {
        self.at_work.clock_mhz().filter(|_| self.at_work.clocks_mhz.len() >= LEAST_STRETCHES)
    }
}

/// Its kind and its usual next step come from the rule that returns it.
pub fn finding(subject: &str, message: String, evidence: Value) -> Finding {
    let mut evidence = evidence.as_object().cloned().unwrap_or_default();
    for value in evidence.values_mut().filter(|value| value.is_f64()) {
        *value = value.as_f64().map(tidy).into();
    }
    Finding { subject: subject.into(), message, evidence, ..Finding::default() }
}

/// A finding about one rank, which says in its evidence where that ran.
pub fn of_rank(place: &RankPlace, message: String, evidence: Value) -> Finding {
    let subject = place.rank.map_or(place.member.to_string(), |rank| format!("rank {rank}"));
    let mut found = finding(&subject, message, json!(place));
    found.evidence.extend(finding("", String::new(), evidence).evidence);
    Finding { node: place.node.clone(), ..found }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
