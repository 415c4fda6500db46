//! What the sources together say of the run's progress.

use super::interval::STEPS;
use super::measurement::Measurement;
use super::rate_history::{self, RateHistory};
use super::sources::LAST_RESORTS;
use super::sources::{ENTRIES, RateSource, rank};
use super::track::Track;
use super::{Declarations, Divergence, Progress, collectives, goodput, statistics};
use super::{checks, explain};
use crate::attempt::Attempt;
use serde_json::Map;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::text::tidy;
use trainmeter_model::*;
use trainmeter_proto::fact::Value;
use trainmeter_proto::{FactKind, Scope};

#[derive(Default)]
pub struct ProgressSummary<'a> {
    /// The best first.
    pub sources: Vec<RateSource<'a>>,
    pub steps: Steps,
    pub throughput: Vec<Throughput>,
    pub goodput: Option<Goodput>,
    pub lost_steps: Vec<i64>,
    /// Steps come several times, and it is not known whether the job or only its log repeats them.
    pub has_doubtful_restarts: bool,
    pub collectives: Vec<CollectiveResult>,
    pub metrics: Map<String, serde_json::Value>,
    pub kubebench: Map<String, serde_json::Value>,
    pub divergence: Option<Divergence>,
    pub restarts: Vec<Restart>,
    pub rate_history: RateHistory,
    /// What NCCL has said of sockets, by what it uses them for.
    pub nccl_sockets: BTreeMap<String, String>,
    pub logged_nodes: std::collections::BTreeSet<String>,
    /// The steady window on the run's clock.
    pub windows: Vec<(f64, f64)>,
    pub world_size: Option<f64>,
    pub parameters: Option<f64>,
    pub precision: Option<String>,
    /// The units whose `device` figure is the log's own, and not a share of the job's.
    pub printed_per_device: Vec<RateUnit>,
}

/// The job began again within one attempt of its command.
pub struct Restart {
    pub attempt: usize,
    pub after_s: Option<f64>,
}

impl ProgressSummary<'_> {
    /// The name of the source that gives the headline, and its steps.
    pub fn leader(&self) -> Option<(&str, &Measurement<'_>)> {
        self.sources.first().and_then(|source| Some((source.name, source.measurement.as_ref()?)))
    }

    pub fn steady(&self, unit: &RateUnit, scope: RateScope) -> Option<f64> {
        self.throughput.iter().find(|entry| entry.unit == *unit && entry.scope == scope)?.steady
    }
}

impl Progress {
    pub fn report(
        &self,
        attempts: &[Attempt],
        declared: &Declarations,
        span: Option<(f64, f64)>,
        missing: &mut Missing,
    ) -> ProgressSummary<'_> {
        let names = self
            .tracks
            .iter()
            .map(|track| &track.source)
            .chain(self.reported.keys().map(|(source, ..)| source));
        let mut names = Vec::from_iter(names.map(String::as_str).collect::<BTreeSet<_>>());
        names.sort_by_key(|name| rank(name));
        // Words such as `world_size` turn up in any log, so only a source with figures is believed.
        let believed = || names.iter().copied().chain(["launcher"]);
        let world_size =
            believed().find_map(|name| self.number_of(name, FactKind::WorldSize)).or(declared.world_size);
        let mut report = ProgressSummary {
            world_size,
            parameters: believed().find_map(|name| self.number_of(name, FactKind::Parameters)),
            precision: believed().find_map(|name| match self.fact_of(name, FactKind::Precision)? {
                Value::Text(precision) => Some(precision.clone()),
                Value::Number(_) => None,
            }),
            collectives: collectives::table(&self.collectives),
            ..ProgressSummary::default()
        };

        let (last_resorts, known): (Vec<_>, Vec<_>) =
            names.iter().partition(|name| LAST_RESORTS.contains(name));
        let mut sources = self.sources(&known, attempts, declared, world_size);
        let leading = sources
            .first()
            .filter(|source| !source.rates.is_empty())
            .and_then(|source| source.measurement.as_ref());
        if leading.is_none_or(|leading| checks::outlasting(leading, &self.tracks).is_some()) {
            let mut others = self.sources(&last_resorts, attempts, declared, world_size);
            others.truncate(1);
            if others.iter().any(|other| !other.rates.is_empty())
                || sources.iter().all(|source| source.measurement.is_none())
            {
                sources.iter_mut().for_each(RateSource::withdraw);
                sources.splice(..0, others);
            }
        }
        let doubt = sources
            .first()
            .filter(|_| declared.counter.is_empty())
            .and_then(|leader| checks::doubt(leader, &self.tracks));
        if doubt.is_some() {
            sources.iter_mut().for_each(RateSource::withdraw);
        }
        report.throughput = self.throughput(&sources);
        report.divergence = self.divergence(attempts);
        self.add_metrics(&sources, &mut report, missing);
        let leader = sources.first().and_then(|source| Some((source, source.measurement.as_ref()?)));
        if let Some((source, measurement)) = leader {
            describe_steps(source, measurement, span, &mut report);
            // The meter does not know the total, and a bar that has counted the same steps does.
            let bars = sources
                .iter()
                .filter_map(|bar| bar.measurement.as_ref()?.tracks.last()?.summary.last.as_ref());
            let mut alike = bars.filter(|bar| {
                source.name == INSIDE && report.steps.last.is_some_and(|last| last.abs_diff(bar.step) <= 1)
            });
            report.steps.total =
                report.steps.total.or(alike.find_map(|bar| bar.total.filter(|_| bar.epoch.is_none())));
        }
        let refusal =
            doubt.or_else(|| explain::no_counter(&self.passed_over(), declared).filter(|_| leader.is_none()));
        explain::explain(&report, leader.map(|(_, measurement)| measurement), declared, refusal, missing);
        ProgressSummary { sources, ..report }
    }

    /// The metrics of the sources that count, and whether some are left out.
    pub fn metric_series(&self, report: &ProgressSummary<'_>, started_s: Option<f64>) -> (Vec<Series>, bool) {
        let counters = report.sources.iter().flat_map(|source| {
            let tracks = source.measurement.iter().flat_map(|measurement| &measurement.tracks);
            tracks.map(|track| &*track.curves_key).chain([source.name])
        });
        self.curves.series(counters.chain(["hf_trainer"]), started_s)
    }

    /// Any rank of any source may show a NaN. An attempt that was replaced no longer counts.
    fn divergence(&self, attempts: &[Attempt]) -> Option<Divergence> {
        let latest = BTreeSet::from_iter(
            crate::attempt::latest_of_each_member(attempts).into_iter().map(|attempt| attempt.source.attempt),
        );
        // An unknown line's `loss` counts only if that line is the best that there is.
        let is_believed = |track: &&Track| {
            track.source != "general"
                || self
                    .tracks
                    .iter()
                    .all(|other| other.source == "general" || other.summary.metrics.is_empty())
        };
        let of_tracks =
            self.tracks.iter().filter(is_believed).map(|track| (&track.attempt, &track.summary.watcher));
        let watchers = of_tracks
            .chain(&self.fact_watchers)
            .filter(|(index, _)| latest.contains(&attempts[**index].source.attempt));
        // Beside a sound training loss, a validation loss that is NaN says more of its data than of the training.
        let has_a_training_loss = watchers.clone().any(|(_, watcher)| watcher.has_a_training_loss());
        watchers
            .filter_map(|(_, watcher)| {
                watcher
                    .divergence()
                    .or_else(|| watcher.divergence_in_validation().filter(|_| !has_a_training_loss))
            })
            .min_by_key(|found| found.since_step.unwrap_or(i64::MAX))
    }

    fn add_metrics(
        &self,
        sources: &[RateSource<'_>],
        report: &mut ProgressSummary<'_>,
        missing: &mut Missing,
    ) {
        // The Trainer's lines have a loss even where nothing times them, as in a checkpoint's state.
        let mut metrics =
            BTreeMap::from_iter(self.facts.iter().filter_map(|((source, kind, name), value)| {
                match (kind, value) {
                    (FactKind::Metric, Value::Number(value)) if source == "hf_trainer" => {
                        Some((name, *value))
                    }
                    _ => None,
                }
            }));
        for source in sources.iter().rev() {
            let tracks = source.measurement.iter().flat_map(|measurement| &measurement.tracks);
            metrics
                .extend(tracks.flat_map(|track| &track.summary.metrics).map(|(name, value)| (name, *value)));
            for ((_, kind, name), value) in self.facts.iter().filter(|((name, ..), _)| name == source.name) {
                match (kind, value) {
                    (FactKind::Metric, Value::Number(value)) => drop(metrics.insert(name, *value)),
                    (FactKind::Kubebench, Value::Text(text)) if is_kubebench_key(name) => {
                        report.kubebench.insert(name.clone(), text.clone().into());
                    }
                    _ => {}
                }
            }
        }
        let first_left_out = self.tracks.iter().find_map(|track| track.summary.first_left_out.as_ref());
        let mut left_out = first_left_out.map(|name| format!("{name} and later ones"));
        for ((source, kind, name), value) in &self.facts {
            match (kind, value) {
                (FactKind::NcclSockets, Value::Text(text)) => {
                    drop(report.nccl_sockets.insert(name.clone(), text.clone()))
                }
                (FactKind::Host, _) => drop(report.logged_nodes.insert(name.clone())),
                (FactKind::MetricsLeftOut, Value::Text(names)) => left_out = Some(names.clone()),
                // An imported result's keys outrank what its logs give now.
                (FactKind::Kubebench, Value::Text(text)) if source == "import" && is_kubebench_key(name) => {
                    report.kubebench.insert(name.clone(), text.clone().into());
                }
                _ => {}
            }
        }
        for (name, value) in metrics {
            if !value.is_finite() {
                missing.insert(format!("metrics.{name}"), format!("its last value was {value}"));
            }
            report.metrics.insert(name.clone(), value.into());
        }
        // The last number that was logged is no longer the loss.
        if let Some(Divergence { loss, sign, .. }) = &report.divergence
            && let Some(value) = report.metrics.get_mut(loss).filter(|value| !value.is_null())
        {
            *value = serde_json::Value::Null;
            missing.insert(format!("metrics.{loss}"), format!("{} since its last value", sign));
        }
        missing.extend(left_out.map(|names| {
            ("metrics".into(), format!("there are too many to keep, so these are left out: {names}"))
        }));
    }
}

/// kubebench's keys stand beside the result's own, and must not replace one.
fn is_kubebench_key(name: &str) -> bool {
    let own = serde_json::to_value(RunResult::default()).unwrap_or_default();
    own.get(name).is_none()
        && ![
            "accepted",
            "breakdown",
            "collectives",
            "live",
            "namespace",
            "not_checked",
            "ranks",
            "restarts",
            "started_unix_ms",
            "stored_at",
        ]
        .contains(&name)
}

fn describe_steps(
    source: &RateSource<'_>,
    measurement: &Measurement<'_>,
    span: Option<(f64, f64)>,
    report: &mut ProgressSummary<'_>,
) {
    let is_lone = measurement.is_one_report();
    let mut account = goodput::account(measurement, span.filter(|_| !is_lone));
    // The share of the run that the kept steps would take at the steady speed. Far above 1, the log was replayed.
    let share = source.rates.get(&STEPS).zip(span);
    let share =
        share.map(|(steps, (started_s, ended_s))| account.kept_steps / steps.rate / (ended_s - started_s));
    account.goodput.take_if(|goodput| is_lone || (goodput.fraction.is_some() && share > Some(2.0)));
    // The meter counts from 1 in each process, so it cannot tell which steps were done again.
    account.goodput.take_if(|_| source.name == INSIDE && measurement.segments.len() > 1);
    let is_doubtful = |goodput: &mut Goodput| goodput::may_be_ranks_buffers(measurement, goodput, span);
    report.has_doubtful_restarts = account.goodput.take_if(is_doubtful).is_some();
    let is_placed = account.goodput.as_ref().is_some_and(|goodput| goodput.fraction.is_some());
    let is_measured = !measurement.steady.is_empty();
    let counts_steps = measurement.tracks.iter().all(|track| track.summary.slot == STEPS);
    let first_step = measurement.tracks.iter().find_map(|track| track.summary.first_step);
    let times = measurement.steady.iter().filter_map(|interval| Some((interval.step_s?, interval.steps())));

    let first_step_s = first_step.and_then(|(_, at_s)| at_s).zip(span).filter(|_| is_placed);
    report.steps = Steps {
        first: first_step.map(|(count, _)| count).filter(|_| counts_steps),
        last: measurement.segments.last().map(|segment| segment.last().to_count).filter(|_| counts_steps),
        total: None,
        observed: account.observed,
        warmup: (is_measured && counts_steps && !is_lone).then_some(account.warmup_steps),
        is_steady: (is_measured && !is_lone).then_some(measurement.drift.is_none()),
        time_to_first_step_s: first_step_s
            .map(|(at_s, (started_s, _))| ((at_s - started_s) * 1e3).round() / 1e3),
        time_s: statistics::percentiles(times.collect(), [0.5, 0.9, 0.99]).map(|times| {
            let [p50, p90, p99] = times.map(tidy);
            Percentiles { p50, p90, p99 }
        }),
    };
    if let Some(share) = share.filter(|_| is_placed) {
        for entry in report.throughput.iter_mut().filter(|entry| entry.source == source.name) {
            entry.end_to_end =
                entry.steady.map(|steady| tidy(steady * share)).filter(|rate| rate.is_finite());
        }
    }
    (report.goodput, report.lost_steps) = (account.goodput, account.lost_steps);
    report.windows = if is_placed { measurement.windows() } else { Vec::new() };
    let started_s = span.filter(|_| !report.windows.is_empty()).map(|(started_s, _)| started_s);
    report.rate_history = rate_history::of(
        measurement,
        report.throughput.first().filter(|entry| entry.source == source.name),
        started_s,
    );
    report.steps.total = report.rate_history.total_steps.filter(|_| counts_steps);
    let printed =
        ENTRIES.iter().filter(|(slot, ..)| slot.1 == Scope::Device && measurement.estimate(*slot).is_some());
    report.printed_per_device = printed.map(|(_, unit, _)| unit.clone()).collect();
    let restarted = measurement
        .segments
        .windows(2)
        .filter(|pair| pair[0].attempt == pair[1].attempt && !pair[1].intervals[0].begins_phase);
    let restarted = restarted.filter(|_| !report.has_doubtful_restarts);
    report.restarts = Vec::from_iter(
        restarted.map(|pair| Restart { attempt: pair[0].attempt, after_s: pair[0].last().at_s }),
    );
}
