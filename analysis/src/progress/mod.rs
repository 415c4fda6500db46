//! From the steps that a job reports to its throughput.
//!
//! [`crate::phases`] says which lines may be steps. Each rank's lines of one format are then a [`track`]: its [`counter`] puts them in
//! order, its [`timer`] makes them [`interval`]s of work and time, and its
//! [`timeline`] keeps those few. At the end one [`measurement`] is chosen for each
//! source and measured with the [`statistics`], and the best of the [`sources`]
//! leads the [`report`], if it passes the [`checks`].

mod checks;
mod collectives;
mod counter;
mod crash;
mod curves;
mod divergence;
mod explain;
mod goodput;
mod interval;
mod lines_read;
mod measurement;
mod rate_history;
mod rates;
mod report;
mod sources;
mod statistics;
mod timeline;
mod timer;
mod track;

pub use crash::Crash;
pub use divergence::Divergence;
pub use lines_read::LinesRead;
pub use rate_history::Stall;
pub use report::ProgressSummary;
pub use sources::{ENTRIES, RateSource};
pub use statistics::median;

use crate::attempt::Attempt;
use crate::phases::{Phases, TakenFor};
use counter::Trouble;
use curves::Curves;
use divergence::LossWatcher;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use track::Track;
use trainmeter_model::{RowData, RowSink, StepRow};
use trainmeter_proto::fact::Value;
use trainmeter_proto::{Collective, Declared, Fact, FactKind, Reported, Scope, Step, Unit};
use trainmeter_proto::{Draw, Marker, MarkerKind};

/// Ranks repeat each other, so only the first few tracks of a source need detail.
const DETAILED_TRACKS: usize = 8;
const DETAILED_INTERVALS: usize = 8192;
const COARSE_INTERVALS: usize = 256;
const MOST_FACTS: usize = 4096;
const MOST_COLLECTIVES: usize = 4096;

/// The facts by which one rate is turned into another.
const SHAPE: [FactKind; 5] = [
    FactKind::SamplesPerStep,
    FactKind::TokensPerStep,
    FactKind::SequenceLength,
    FactKind::WorldSize,
    FactKind::Processes,
];

/// What the users of all agents have said, the latest winning.
pub struct Declarations {
    declared: Declared,
    /// `WORLD_SIZE`, from the environment of a rank that an agent wraps.
    world_size: Option<f64>,
    /// By rank, what the samples and the tokens that it counts from inside are multiplied by to give the job's.
    pub scales: BTreeMap<u32, [f64; 2]>,
}

impl Deref for Declarations {
    type Target = Declared;

    fn deref(&self) -> &Declared {
        &self.declared
    }
}

impl Declarations {
    pub fn of(attempts: &[&Attempt]) -> Self {
        use prost::Message;
        // Decoding several messages as one merges them.
        let messages = attempts.iter().filter_map(|attempt| attempt.start.declared.as_ref());
        let merged: Vec<u8> = messages.flat_map(Message::encode_to_vec).collect();
        let of_rank = |attempt: &&Attempt| {
            let environment = &attempt.start.environment;
            environment.get("LOCAL_RANK").and(environment.get("WORLD_SIZE"))?.parse().ok()
        };
        Self {
            declared: Declared::decode(&merged[..]).unwrap_or_default(),
            world_size: attempts.iter().rev().find_map(of_rank),
            scales: BTreeMap::new(),
        }
    }

    /// Adds what was said after the job, which outranks the rest.
    pub fn amend(&mut self, later: &Declared) {
        use prost::Message;
        // Otherwise an earlier count of operations would outrank the parameters.
        self.declared.flops_per_token.take_if(|_| later.parameters.is_some());
        let _ = self.declared.merge(&later.encode_to_vec()[..]);
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    phases: Phases,
    /// How many steps have come, of all tracks.
    steps: u64,
    tracks: Vec<Track>,
    curves: Curves,
    /// By attempt, source, origin and series.
    indexes: BTreeMap<(usize, String, String, String), usize>,
    pub facts: BTreeMap<(String, FactKind, String), Value>,
    /// Facts that changed in mid-run, and so hold for only some of the steps.
    pub changed: BTreeSet<(String, FactKind)>,
    pub reported: BTreeMap<(String, Unit, Scope), f64>,
    pub collectives: Vec<Collective>,
    /// By attempt, its latest crash.
    pub crashes: BTreeMap<usize, Crash>,
    /// By attempt, for losses that come apart from any step, as the Trainer's do.
    fact_watchers: BTreeMap<usize, LossWatcher>,
    /// By attempt.
    last_steps: BTreeMap<usize, i64>,
    /// By attempt, the step after that one, which its counter still holds back.
    newest_steps: BTreeMap<usize, i64>,
    /// By attempt, the rank that was heard of first, and its latest process.
    first_ranks: BTreeMap<usize, (u32, u32)>,
}

fn emit(row: &StepRow, at_s: Option<f64>, attempt: &Attempt, sink: &mut RowSink<'_>) {
    // A line with no date has only a time of day.
    sink(attempt.row(at_s.filter(|at_s| *at_s >= 86_400.0), RowData::Step(row)));
}

impl Progress {
    pub fn step(
        &mut self,
        mut step: Step,
        arrived_s: f64,
        index: usize,
        attempt: &Attempt,
        sink: &mut RowSink<'_>,
    ) {
        self.phases.step(index, &mut step);
        self.count(step, arrived_s, index, attempt, sink);
    }

    /// Returns whether it may be a step of the training.
    pub fn draw(
        &mut self,
        draw: Draw,
        arrived_s: f64,
        index: usize,
        attempt: &Attempt,
        sink: &mut RowSink<'_>,
    ) -> bool {
        let chosen = attempt.start.declared.as_ref().map_or("", |declared| &declared.counter);
        let step = self.phases.draw(index, draw, chosen, !attempt.start.saved_log);
        step.map(|step| self.count(step, arrived_s, index, attempt, sink)).is_some()
    }

    pub fn marker(&mut self, marker: Marker, attempt: usize) {
        match marker.kind() {
            MarkerKind::RanksFailed => self.note(Trouble::RanksFailed, attempt),
            // They may yet save, and report a last step.
            MarkerKind::RanksStopping => self.note(Trouble::Sign, attempt),
            _ => {}
        }
        if let Some((kind, series)) = self.phases.marker(attempt, &marker) {
            self.fact(
                Fact {
                    source: marker.source,
                    kind: kind.into(),
                    name: String::new(),
                    value: Some(Value::Text(series)),
                },
                attempt,
            );
        }
    }

    fn count(&mut self, step: Step, arrived_s: f64, index: usize, attempt: &Attempt, sink: &mut RowSink<'_>) {
        let key = (index, step.source.clone(), step.origin.clone(), step.series.clone());
        let position = *self.indexes.entry(key).or_insert_with(|| {
            let mut rivals =
                self.tracks.iter().filter(|track| track.source == step.source && track.series == step.series);
            let capacity =
                if rivals.nth(DETAILED_TRACKS).is_none() { DETAILED_INTERVALS } else { COARSE_INTERVALS };
            self.tracks.push(Track::new(&step, index, attempt, capacity));
            self.tracks.len() - 1
        });
        self.steps += 1;
        self.tracks[position].last_arrival = self.steps;
        let (counter, mut has_moved) = (self.tracks[position].curves_key.clone(), false);
        self.tracks[position].push(step, arrived_s, &mut |row, at_s| {
            self.curves.add_step(&counter, row, at_s);
            self.crashes.entry(index).and_modify(Crash::count_a_step);
            self.last_steps.insert(index, row.number);
            has_moved = true;
            emit(row, at_s, attempt, sink);
        });
        let is_news = has_moved || !self.last_steps.contains_key(&index);
        self.newest_steps
            .extend(self.tracks[position].newest_count().filter(|_| is_news).map(|count| (index, count)));
    }

    /// A metric that comes apart from any step, as the Trainer's do, is charted at the last one.
    pub fn chart(&mut self, fact: &Fact, at_s: f64, attempt: usize) {
        if let (FactKind::Metric, Some(Value::Number(value))) = (fact.kind(), &fact.value) {
            self.curves.add(
                &fact.source,
                &fact.name,
                *value,
                Some(at_s),
                self.newest_steps.get(&attempt).copied(),
            );
        }
    }

    pub fn fact(&mut self, fact: Fact, attempt: usize) {
        let kind = fact.kind();
        let of_attempt = self.tracks.iter_mut().filter(|track| track.attempt == attempt);
        match (kind, fact.value) {
            (FactKind::Restart, _) => {
                let is_meant =
                    |track: &&mut Track| fact.source == "launcher" || track.source.starts_with(&fact.source);
                of_attempt.filter(is_meant).for_each(Track::begin_again);
            }
            (FactKind::EvaluationBar, Some(Value::Text(series))) => {
                of_attempt
                    .filter(|track| track.series == series)
                    .for_each(|track| track.is_evaluation = true);
                self.indexes.retain(|_, position| !self.tracks[*position].is_evaluation);
            }
            (FactKind::Crash, Some(Value::Text(text))) => self.crash(&text, attempt),
            (kind, Some(value)) => {
                if let (FactKind::Metric, Value::Number(number)) = (kind, &value) {
                    let (watcher, step) =
                        (self.fact_watchers.entry(attempt).or_default(), self.last_steps.get(&attempt));
                    watcher.push(&fact.name, Some(*number), step.copied(), fact.source == "hf_trainer");
                }
                let key = (fact.source.clone(), kind, fact.name);
                if kind == FactKind::Metric
                    && self.facts.len() >= MOST_FACTS
                    && key.2 != "loss"
                    && !self.facts.contains_key(&key)
                {
                    let left_out = (key.0, FactKind::MetricsLeftOut, String::new());
                    self.facts.entry(left_out).or_insert(Value::Text(format!("{} and later ones", key.2)));
                    return;
                }
                if self.facts.len() >= 2 * MOST_FACTS && !self.facts.contains_key(&key) {
                    return;
                }
                let known = self.facts.insert(key, value.clone());
                let has_trained = || {
                    self.tracks.iter().any(|track| {
                        track.summary.lines > 0
                            && (track.source == fact.source
                                || self.fact_of(&fact.source, FactKind::TrainingBar).is_some()
                                || fact.source == "launcher")
                    })
                };
                if SHAPE.contains(&kind) && known.is_some_and(|known| known != value) && has_trained() {
                    self.changed.insert((fact.source, kind));
                }
            }
            _ => {}
        }
    }

    fn note(&mut self, trouble: Trouble, attempt: usize) {
        self.tracks.iter_mut().filter(|track| track.attempt == attempt).for_each(|track| track.note(trouble));
    }

    /// A pod whose sshd starts the ranks sees nothing else of its launcher's restart.
    pub fn rank_ended(&mut self, attempt: usize) {
        self.note(Trouble::Sign, attempt);
    }

    /// A new process for a known rank is a sign of a restart too.
    pub fn rank(&mut self, rank: u32, pid: u32, attempt: usize) {
        let first = self.first_ranks.entry(attempt).or_insert((rank, pid));
        if first.0 == rank && std::mem::replace(&mut first.1, pid) != pid {
            self.note(Trouble::Sign, attempt);
        }
    }

    pub fn crash(&mut self, text: &str, attempt: usize) {
        self.phases.crash(attempt);
        self.note(Trouble::Sign, attempt);
        self.crashes
            .entry(attempt)
            .and_modify(|known| known.follow_with(text))
            .or_insert_with(|| Crash::new(text));
    }

    pub fn reported(&mut self, reported: Reported) {
        if let Some(figure) = reported.figure.filter(|figure| figure.value.is_finite()) {
            self.reported.insert((reported.source, figure.unit(), figure.scope()), figure.value);
        }
    }

    pub fn collective(&mut self, collective: Collective) {
        if self.collectives.len() < MOST_COLLECTIVES {
            self.collectives.push(collective);
        }
    }

    /// No more steps will come.
    pub fn flush(&mut self, attempts: &[Attempt], sink: &mut RowSink<'_>) {
        for track in &mut self.tracks {
            let attempt = &attempts[track.attempt];
            let counter = track.curves_key.clone();
            track.flush(&mut |row, at_s| {
                self.curves.add_step(&counter, row, at_s);
                emit(row, at_s, attempt, sink);
            });
            let mut rows =
                self.phases.census.0.iter().filter(|row| matches!(row.taken_for, TakenFor::Counter(_)));
            track.is_announced_as_evaluation =
                rows.any(|row| row.series == track.series && row.is_always_announced());
        }
        self.tracks.retain(|track| !track.is_evaluation);
        // A framework can say which plain bar is its training only after that
        // has begun. Its other bars evaluate and predict.
        let claim = self.facts.iter().find(|((_, kind, _), _)| *kind == FactKind::TrainingBar);
        if let Some(((source, ..), Value::Text(series))) = claim {
            self.tracks.retain(|track| track.source != "tqdm" || track.series == *series);
            let claimed = self.tracks.iter_mut().filter(|track| track.source == "tqdm");
            claimed.for_each(|track| track.source.clone_from(source));
        }
    }

    fn fact_of(&self, source: &str, kind: FactKind) -> Option<&Value> {
        self.facts.get(&(source.to_owned(), kind, String::new()))
    }

    pub fn number_of(&self, source: &str, kind: FactKind) -> Option<f64> {
        match self.fact_of(source, kind).filter(|_| !self.changed.contains(&(source.to_owned(), kind)))? {
            Value::Number(number) => Some(*number).filter(|number| number.is_finite() && *number > 0.0),
            Value::Text(_) => None,
        }
    }
}
