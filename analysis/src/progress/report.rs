//! Ranks the sources, and says what the best of them shows.

use super::interval::{SLOTS, STEPS, Slot};
use super::rates::{self, Rates, Shape};
use super::voice::Voice;
use super::{Declarations, Progress, collectives, goodput, statistics};
use crate::attempt::Attempt;
use crate::result::*;
use crate::summary::number;
use serde_json::Map;
use std::collections::BTreeSet;
use trainmeter_proto::fact::Value;
use trainmeter_proto::{FactKind, Scope, Unit};

/// Best first: the job's own word, then lines that time whole steps, then
/// bars. A source that is not listed comes just before plain bars.
const SOURCES: [&str; 22] = [
    "events",
    "pattern",
    "megatron",
    "nemo",
    "torchtitan",
    "maxtext",
    "tf_cnn_benchmarks",
    "horovod",
    "composer",
    "fairseq",
    "timm",
    "llm.c",
    "nanogpt",
    "paddle",
    "mmengine",
    "dllogger",
    "mllog",
    "keras",
    "hf_trainer",
    "lightning",
    "deepspeed",
    "deepspeed_timer",
];

/// Every entry that `throughput` can have, the likeliest headline first.
const ENTRIES: [(Slot, &str, &str); 8] = [
    ((Unit::TokensPerS, Scope::Job), "tokens/s", "job"),
    ((Unit::SamplesPerS, Scope::Job), "samples/s", "job"),
    ((Unit::TokensPerS, Scope::Device), "tokens/s", "device"),
    ((Unit::SamplesPerS, Scope::Device), "samples/s", "device"),
    (STEPS, "steps/s", "job"),
    ((Unit::TflopPerS, Scope::Device), "TFLOP/s", "device"),
    ((Unit::TflopPerS, Scope::Job), "TFLOP/s", "job"),
    ((Unit::GbPerS, Scope::Job), "GB/s", "job"),
];

const DISAGREEMENT: f64 = 0.1;
/// Each track passes on its last step, and a bar its closing draw, after a crash has been read.
pub const STEPS_THAT_OUTLIVE_A_CRASH: u32 = 3;

const NOTHING_RECOGNISED: &str = r#"nothing was recognised in the job's output: describe its lines with --pattern, or have it append {"step": 7, "samples": 512} to $TRAINMETER_EVENTS"#;

#[derive(Default)]
pub struct Report {
    pub steps: Steps,
    pub throughput: Vec<Throughput>,
    pub goodput: Option<Goodput>,
    pub collectives: Vec<CollectiveResult>,
    pub metrics: Map<String, serde_json::Value>,
    pub kubebench: Map<String, serde_json::Value>,
    pub findings: Vec<Finding>,
    /// Worth saying only of a job that claims to have succeeded.
    pub ended_early: Option<Finding>,
    pub restarts: Vec<Restart>,
    /// The steady window on the run's clock.
    pub windows: Vec<(f64, f64)>,
    pub world_size: Option<f64>,
    pub parameters: Option<f64>,
    pub precision: Option<String>,
    /// The units whose `device` figure is the log's own, and not a share of the job's.
    pub printed_per_device: Vec<&'static str>,
}

/// The job began again within one attempt of its command.
pub struct Restart {
    pub attempt: usize,
    pub after_s: Option<f64>,
}

struct Source<'a> {
    name: &'a str,
    voice: Option<Voice<'a>>,
    rates: Rates,
}

impl Report {
    pub fn steady(&self, unit: &str, scope: &str) -> Option<f64> {
        self.throughput.iter().find(|entry| entry.unit == unit && entry.scope == scope)?.steady
    }
}

fn rank(source: &str) -> usize {
    let unlisted = SOURCES.len() + usize::from(source == "tqdm");
    SOURCES.iter().position(|&known| known == source).unwrap_or(unlisted)
}

impl Progress {
    pub fn report(
        &self,
        attempts: &[Attempt],
        declared: &Declarations,
        span: Option<(f64, f64)>,
        missing: &mut Missing,
    ) -> Report {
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
        let mut report = Report {
            world_size,
            parameters: believed().find_map(|name| self.number_of(name, FactKind::Parameters)),
            precision: believed().find_map(|name| match self.fact_of(name, FactKind::Precision)? {
                Value::Text(precision) => Some(precision.clone()),
                Value::Number(_) => None,
            }),
            collectives: collectives::table(&self.collectives),
            ..Report::default()
        };

        let mut sources: Vec<Source<'_>> = Vec::new();
        for &name in &names {
            let tracks = self.tracks.iter().filter(|track| track.source == name).collect();
            let voice = Voice::choose(tracks, attempts, declared);
            let leader = sources.iter().find(|source| !source.rates.is_empty());
            let leader = leader.and_then(|source| source.voice.as_ref());
            let trains = |voice: &&Voice<'_>| leader.is_none_or(|leader| voice.runs_beside(leader));
            let rates = |voice| self.rates(name, voice, declared, world_size, leader.is_none());
            let rates = voice.as_ref().filter(trains).map(rates).unwrap_or_default();
            sources.push(Source { name, voice, rates });
        }
        sources.sort_by_key(|source| (source.rates.is_empty(), source.voice.is_none()));

        report.throughput = self.throughput(&sources);
        self.add_metrics(&sources, &mut report, missing);
        let out_of_bounds = report.metrics.get("out_of_bounds_values").and_then(serde_json::Value::as_f64);
        report.findings.extend(collectives::wrong_values(&self.collectives, out_of_bounds));
        report.findings.extend(disagreements(&sources));
        let leader = sources.first().and_then(|source| Some((source, source.voice.as_ref()?)));
        if let Some((source, voice)) = leader {
            describe_steps(source, voice, span, &mut report);
        }
        report.ended_early = self.ended_early(attempts, leader.map(|(_, voice)| voice));
        explain(&report, leader.map(|(_, voice)| voice), declared, missing);
        report
    }

    /// The user's flags describe the steps of the source that leads.
    fn rates(
        &self,
        name: &str,
        voice: &Voice<'_>,
        declared: &Declarations,
        world_size: Option<f64>,
        leads: bool,
    ) -> Rates {
        let mut rates: Rates =
            SLOTS.into_iter().filter_map(|slot| Some((slot, voice.estimate(slot)?))).collect();
        let world_size = declared.gpus.map(f64::from).or(world_size);
        let rivals =
            self.tracks.iter().filter(|track| track.source == name && track.series == voice.tracks[0].series);
        let is_alone = rivals.count() == voice.tracks.len() && world_size.is_none_or(|size| size == 1.0);
        let mut shape = Shape {
            samples_per_step: self.number_of(name, FactKind::SamplesPerStep),
            tokens_per_step: self.number_of(name, FactKind::TokensPerStep),
            sequence_length: self.number_of(name, FactKind::SequenceLength),
            world_size,
            processes: self.number_of(name, FactKind::Processes).or(is_alone.then_some(1.0)),
        };
        let flags = [
            (Unit::SamplesPerS, declared.samples_per_step, &mut shape.samples_per_step),
            (Unit::TokensPerS, declared.tokens_per_step, &mut shape.tokens_per_step),
        ];
        for (unit, flag, per_step) in flags.into_iter().filter(|(_, flag, _)| leads && flag.is_some()) {
            *per_step = flag;
            if name != "events" && rates.contains_key(&STEPS) {
                rates.remove(&(unit, Scope::Job));
            }
        }
        if let (Some(per_step), Some(steps)) =
            (declared.tokens_per_step.filter(|_| leads), rates.get(&STEPS).copied())
        {
            rates.entry((Unit::TokensPerS, Scope::Job)).or_insert(steps.times(per_step));
        }
        rates::complete(rates, &shape)
    }

    fn throughput(&self, sources: &[Source<'_>]) -> Vec<Throughput> {
        let mut entries = Vec::new();
        for (slot, unit, scope) in ENTRIES {
            // One unit comes from one source, so that its scopes agree.
            let giver = sources.iter().find(|source| source.rates.keys().any(|(unit, _)| *unit == slot.0));
            let estimate = giver.and_then(|source| Some((source.name, *source.rates.get(&slot)?)));
            let peak = collectives::peak_gb_per_s(&self.collectives).filter(|_| slot.0 == Unit::GbPerS);
            let steady = estimate
                .map(|(name, estimate)| (name, estimate.rate))
                .or(peak.map(|peak| (collectives::SOURCE, peak)));
            let reported_by =
                |name: &str| Some((name.to_owned(), *self.reported.get(&(name.to_owned(), slot.0, slot.1))?));
            let names =
                steady.map(|(name, _)| name).into_iter().chain(sources.iter().map(|source| source.name));
            let (reporter, reported) = names.into_iter().find_map(reported_by).unzip();
            if let Some(source) = steady.map(|(name, _)| name.to_owned()).or(reporter.clone()) {
                entries.push(Throughput {
                    unit: unit.into(),
                    scope: scope.into(),
                    steady: steady.map(|(_, rate)| tidy(rate)),
                    ci95: estimate.and_then(|(_, estimate)| estimate.ci95()).map(|ends| ends.map(tidy)),
                    end_to_end: None,
                    reported,
                    reported_source: reporter.filter(|reporter| *reporter != source),
                    source,
                });
            }
        }
        let leader = sources.first().map(|source| source.name);
        entries.sort_by_key(|entry| (entry.steady.is_none(), Some(entry.source.as_str()) != leader));
        entries
    }

    fn add_metrics(&self, sources: &[Source<'_>], report: &mut Report, missing: &mut Missing) {
        let mut metrics = std::collections::BTreeMap::new();
        for source in sources.iter().rev() {
            let tracks = source.voice.iter().flat_map(|voice| &voice.tracks);
            metrics.extend(tracks.flat_map(|track| &track.seen.metrics).map(|(name, value)| (name, *value)));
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
        for (name, value) in metrics {
            if !value.is_finite() {
                missing.insert(format!("metrics.{name}"), format!("its last value was {value}"));
            }
            report.metrics.insert(name.clone(), value.into());
        }
    }

    fn ended_early(&self, attempts: &[Attempt], voice: Option<&Voice<'_>>) -> Option<Finding> {
        let latest = crate::attempt::latest_of_each_member(attempts);
        let is_latest = |index: usize| latest.iter().any(|attempt| std::ptr::eq(*attempt, &attempts[index]));
        let track = voice.and_then(|voice| voice.tracks.last());
        let last = track.and_then(|track| Some((track, track.seen.last.as_ref()?)));
        // An epoch's total is not the run's, and the last few steps may have no line.
        let shortfall = last.filter(|(_, step)| step.epoch.is_none()).and_then(|(track, step)| {
            let slack = track.seen.stride.saturating_mul(if step.elapsed_s.is_some() { 2 } else { 1 });
            Some((
                track.attempt,
                step.step,
                step.total.filter(|total| total.saturating_sub(step.step) > slack)?,
            ))
        });
        let fatal = |(index, (_, steps_since)): &(&usize, &(String, u32))| {
            *steps_since <= STEPS_THAT_OUTLIVE_A_CRASH && is_latest(**index)
        };
        let crash = self.crashes.iter().find(fatal);
        let stopped = shortfall.map(|(_, step, total)| format!("stopped at step {step} of {total}"));
        let crashed = crash.map(|(_, (text, _))| format!("crashed with \"{text}\""));
        let index = crash.map(|(index, _)| *index).or(shortfall.map(|(index, ..)| index))?;
        let what = Vec::from_iter(stopped.into_iter().chain(crashed)).join(" and ");
        let hint = if attempts[index].start.saved_log {
            ""
        } else {
            ", yet its command exited with 0; in a pipeline, `set -o pipefail` keeps the job's own code"
        };
        Some(Finding::new("ended_early", &attempts[index].member, format!("the job {what}{hint}")))
    }
}

/// They stand beside the result's own keys, and must not replace one.
fn is_kubebench_key(name: &str) -> bool {
    let own = serde_json::to_value(RunResult::default()).unwrap_or_default();
    own.get(name).is_none() && name != "collectives"
}

fn describe_steps(source: &Source<'_>, voice: &Voice<'_>, span: Option<(f64, f64)>, report: &mut Report) {
    // A lone report does not say what came before the steps that it covers.
    let is_lone = voice.tracks.iter().map(|track| track.seen.lines).sum::<u64>() == 1;
    let mut account = goodput::account(voice, span.filter(|_| !is_lone));
    // The share of the run that the kept steps would take at the steady speed. Far above 1, the log was replayed.
    let share = source.rates.get(&STEPS).zip(span);
    let share =
        share.map(|(steps, (started_s, ended_s))| account.kept_steps / steps.rate / (ended_s - started_s));
    account.goodput.take_if(|goodput| is_lone || (goodput.fraction.is_some() && share > Some(2.0)));
    let is_placed = account.goodput.as_ref().is_some_and(|goodput| goodput.fraction.is_some());
    let is_measured = !voice.steady.is_empty();
    let counts_steps = voice.tracks.iter().all(|track| track.seen.slot == STEPS);
    let first_step = voice.tracks.iter().find_map(|track| track.seen.first_step);
    let times = voice.steady.iter().filter_map(|interval| Some((interval.step_s?, interval.steps())));

    let first_step_s = first_step.and_then(|(_, at_s)| at_s).zip(span).filter(|_| is_placed);
    report.steps = Steps {
        first: first_step.map(|(count, _)| count).filter(|_| counts_steps),
        last: voice.segments.last().map(|segment| segment.last().to_count).filter(|_| counts_steps),
        observed: account.observed,
        warmup: (is_measured && counts_steps && !is_lone).then_some(account.warmup_steps),
        is_steady: (is_measured && !is_lone).then_some(voice.drift.is_none()),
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
    report.goodput = account.goodput;
    report.windows = if is_placed { voice.windows() } else { Vec::new() };
    let printed =
        ENTRIES.iter().filter(|(slot, ..)| slot.1 == Scope::Device && voice.estimate(*slot).is_some());
    report.printed_per_device = printed.map(|(_, unit, _)| *unit).collect();
    let restarted = voice.segments.windows(2).filter(|pair| pair[0].attempt == pair[1].attempt);
    report.restarts = Vec::from_iter(
        restarted.map(|pair| Restart { attempt: pair[0].attempt, after_s: pair[0].last().at_s }),
    );

    if let Some(change) = voice.drift {
        let direction = if change > 0.0 { "rose" } else { "fell" };
        let message = format!(
            "the speed {direction} by {:.0}% after the warm-up, so the figure is only a mean; run longer, or choose a window with --steps",
            change.abs() * 100.0
        );
        report.findings.push(Finding::new("not_steady", source.name, message));
    }
    if is_lone && is_measured {
        let message = "the figure rests on a single report, which may include warm-up or evaluation".into();
        report.findings.push(Finding::new("one_report", source.name, message));
    } else if voice.includes_pauses && is_measured {
        let message = "evaluation or saving came between nearly all reports, so the figure may include it; report more often".into();
        report.findings.push(Finding::new("includes_evaluation", source.name, message));
    }
}

fn disagreements(sources: &[Source<'_>]) -> Vec<Finding> {
    let Some((leader, others)) = sources.split_first() else {
        return Vec::new();
    };
    let disagreement = |other: &Source<'_>| {
        let both = |(slot, unit, _): &(Slot, &'static str, &str)| {
            Some((*unit, leader.rates.get(slot)?.rate, other.rates.get(slot)?.rate))
        };
        let (unit, led, said) = ENTRIES.iter().find_map(both)?;
        let message = format!(
            "{} gives {} {unit} and {} gives {}; the first is used",
            leader.name,
            number(led),
            other.name,
            number(said)
        );
        ((said / led - 1.0).abs() > DISAGREEMENT)
            .then(|| Finding::new("sources_disagree", other.name, message))
    };
    others.iter().filter_map(disagreement).collect()
}

/// Gives the reason for each figure that the report lacks.
fn explain(report: &Report, voice: Option<&Voice<'_>>, declared: &Declarations, missing: &mut Missing) {
    let mut add = |key: &str, is_missing: bool, reason: &str| {
        if is_missing {
            missing.insert(key.into(), reason.into());
        }
    };
    let has_window = declared.first_step.is_some() || declared.last_step.is_some();
    let no_rate = match voice {
        None if report.throughput.is_empty() => NOTHING_RECOGNISED,
        None => "the job reported no steps",
        Some(_) if report.steps.observed < 2 => "one step is too few for a rate",
        Some(voice) if voice.tracks.iter().any(|track| track.seen.is_one_burst()) => {
            r#"the steps carry no time and did not arrive apart: flush after each, or add "time" to them"#
        }
        Some(_) if has_window => "no whole interval between two reports lies within --steps",
        Some(_) => "the steps carry no time",
    };
    let has_rate = voice.is_some_and(|voice| !voice.steady.is_empty());
    let unless_no_rate = |reason| if has_rate { reason } else { "there is no steady throughput" };
    add("throughput", report.throughput.is_empty(), no_rate);
    let entries = || report.throughput.iter();
    add(
        "throughput.steady",
        entries().any(|entry| entry.steady.is_none()),
        if has_rate { "only a final figure was printed in that unit" } else { no_rate },
    );
    add(
        "throughput.reported",
        entries().any(|entry| entry.reported.is_none()),
        "the job printed no final figure in that unit",
    );
    let no_interval = if report.steps.is_steady == Some(false) {
        "the speed is not steady"
    } else {
        "the steady window has too few reports, or they vary too much"
    };
    add("throughput.ci95", entries().any(|entry| entry.ci95.is_none()), unless_no_rate(no_interval));
    let unplaced = "the steps cannot be placed between the job's start and end";
    add("throughput.end_to_end", entries().any(|entry| entry.end_to_end.is_none()), unless_no_rate(unplaced));
    let lacks_job = |entry: &Throughput| {
        entry.scope == "device" && !entries().any(|other| other.unit == entry.unit && other.scope == "job")
    };
    add(
        "throughput.job",
        entries().any(lacks_job),
        "the job printed one device's figure and not its world size: pass --gpus",
    );
    add(
        "steps.time_s",
        report.steps.time_s.is_none(),
        unless_no_rate("the job printed rates and no step times"),
    );
    add("steps.time_to_first_step_s", report.steps.time_to_first_step_s.is_none(), unless_no_rate(unplaced));
    add("goodput", report.goodput.is_none(), unless_no_rate("the job's reports do not account for its time"));
    add(
        "goodput.fraction",
        report.goodput.as_ref().is_some_and(|goodput| goodput.fraction.is_none()),
        unplaced,
    );
}
