//! Decides what each counter in a job's output counts: the training, an evaluation, or other work. It also finds
//! where an epoch begins, where the training paused, and where the job started again.
//!
//! The agent only records what was printed, so `rebuild` can correct a decision that is made here.

mod bars;
mod census;
mod keras;
mod label;

pub use census::{Census, TakenFor, counter_name};
pub use label::Role;

use bars::{Advance, Bars};
use keras::KerasBars;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use trainmeter_proto::{Draw, DrawStyle, FactKind, Marker, MarkerKind, Step, Unit};

const MOST_PAUSES: usize = 16;
const MOST_REMEMBERED: usize = 256;
const MOST_RANKS: usize = 8192;
/// How far a framework's own timing may be from the clock of the bar that it drew.
const CLOCK_SLACK_S: f64 = 1.5;

/// What a marker shows about a source's steps: the kind of fact, and the series that it is about.
pub type Decision = (FactKind, String);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Phases {
    /// By attempt, and by the prefix on the rank's lines.
    ranks: BTreeMap<usize, BTreeMap<String, Rank>>,
    pub census: Census,
}

/// What one rank has printed so far.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Rank {
    bars: Bars,
    keras: KerasBars,
    /// Where the latest lines of other work began.
    pauses: VecDeque<u64>,
    counters: Vec<CounterState>,
    headers: BTreeSet<String>,
    /// The job has said that it will evaluate, and no bar has begun since.
    announcement: Option<MarkerKind>,
    /// The bar that a framework has said is its evaluation.
    evaluation_bar: Option<String>,
    training_bar: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct CounterState {
    source: String,
    series: String,
    position: i64,
    /// Where the first line with that position began.
    offset: u64,
    /// How often a plain line's counter has started over.
    passes: i64,
}

impl Rank {
    fn pause(&mut self, offset: u64) {
        if self.pauses.len() >= MOST_PAUSES {
            self.pauses.pop_front();
        }
        self.pauses.push_back(offset);
        self.bars.note_other_work();
    }

    fn counter(&mut self, step: &Step) -> &mut CounterState {
        let known = self
            .counters
            .iter()
            .position(|counter| counter.source == step.source && counter.series == step.series);
        if known.is_none() {
            self.counters.drain(..usize::from(self.counters.len() >= MOST_REMEMBERED));
            let (source, series) = (step.source.clone(), step.series.clone());
            self.counters.push(CounterState {
                source,
                series,
                position: step.step,
                offset: step.offset(),
                passes: 0,
            });
        }
        let index = known.unwrap_or(self.counters.len() - 1);
        &mut self.counters[index]
    }

    /// Whether the job did other work since this counter last moved.
    fn has_paused_before(&mut self, step: &Step) -> bool {
        let counter = self.counter(step);
        if std::mem::replace(&mut counter.position, step.step) == step.step {
            return false;
        }
        // A bar's draw is read only when the next begins, so a pause on the other stream may have been read first.
        let since = std::mem::replace(&mut counter.offset, step.offset())..step.offset();
        self.pauses.iter().any(|pause| since.contains(pause))
    }

    fn line(&mut self, mut step: Step, unit: Unit, is_live: bool) -> Step {
        let counter = self.counter(&step);
        // With no epoch on the line, a counter that falls to near its start has begun one.
        let starts_over = step.step * 4 < counter.position && step.epoch.is_none();
        counter.passes += i64::from(starts_over);
        step.epoch = step.epoch.or(Some(counter.passes).filter(|passes| *passes > 0));
        let has_fallen = step.step < counter.position;
        step.after_pause = self.has_paused_before(&step) || has_fallen;
        step.counts_work = unit != Unit::StepsPerS;
        // We do not know what an unknown format's own timing covers, so any clock is better.
        if step.source == "general" && (is_live || step.unix_time_s.is_some() || step.counts_work) {
            step.figures.clear();
        }
        step
    }
}

impl Phases {
    fn rank<'a>(
        ranks: &'a mut BTreeMap<usize, BTreeMap<String, Rank>>,
        attempt: usize,
        origin: &str,
    ) -> &'a mut Rank {
        let ranks = ranks.entry(attempt).or_default();
        let origin = if ranks.len() < MOST_RANKS || ranks.contains_key(origin) { origin } else { "" };
        if !ranks.contains_key(origin) {
            ranks.insert(origin.into(), Rank::default());
        }
        ranks.get_mut(origin).expect("it was just added")
    }

    /// A line that a format knows to be a step.
    pub fn step(&mut self, attempt: usize, step: &mut Step) {
        self.census.count(
            &step.source,
            &step.series,
            TakenFor::Counter(Role::Counts(Unit::StepsPerS)),
            step.offset(),
        );
        // Events, and the steps of older agents, have no place in the output.
        if step.offset.is_some() {
            step.after_pause |= Self::rank(&mut self.ranks, attempt, &step.origin).has_paused_before(step);
        }
    }

    /// The draw as a step, if it may be one of the training. `chosen` is the user's `--counter`.
    pub fn draw(&mut self, attempt: usize, mut draw: Draw, chosen: &str, is_live: bool) -> Option<Step> {
        let mut step = draw.step.take().filter(|step| (0..1 << 44).contains(&step.step))?;
        let rank = Self::rank(&mut self.ranks, attempt, &step.origin);
        let mut role = match draw.style() {
            DrawStyle::Keras => {
                step.epoch = rank.keras.epoch_of(&step);
                step.epoch.map_or(Role::OtherWork, |_| Role::Counts(Unit::StepsPerS))
            }
            DrawStyle::Line => {
                step.series = format!("{}/{}", draw.unit, step.total.unwrap_or(0));
                label::of_line(&draw, &step)
            }
            _ => {
                step.series = label::series(&draw.label, step.total);
                if rank
                    .announcement
                    .take_if(|kind| {
                        *kind == MarkerKind::EvaluationBar
                            && !rank.bars.is_open(&step.series)
                            && rank.training_bar.as_ref() != Some(&step.series)
                    })
                    .is_some()
                {
                    rank.evaluation_bar = Some(step.series.clone());
                }
                let is_evaluation =
                    rank.evaluation_bar.as_ref() == Some(&step.series) && step.metrics.is_empty();
                if is_evaluation { Role::OtherWork } else { label::of_bar(&draw) }
            }
        };
        let is_chosen = !chosen.is_empty() && counter_name(&step.source, &step.series).contains(chosen);
        // A plain line of an evaluation has the same name as one of the training.
        if is_chosen
            && !matches!(
                (role, draw.style()),
                (Role::Counts(_), _) | (Role::OtherWork, DrawStyle::Line | DrawStyle::Keras)
            )
        {
            role = Role::Counts(Unit::StepsPerS);
        }
        let (offset, row) = (
            step.offset(),
            self.census.count(&step.source, &step.series, TakenFor::Counter(role), step.offset()),
        );
        match (role, draw.style()) {
            (Role::Counts(_), DrawStyle::Keras) => {
                step.after_pause |= rank.has_paused_before(&step);
                return Some(step);
            }
            (Role::Counts(unit), DrawStyle::Line) => return Some(rank.line(step, unit, is_live)),
            (Role::Counts(unit), _) => match rank.bars.advance(&draw, step, unit) {
                Advance::Step(mut step, begins_pass) => {
                    // A new pass has a new clock, which leaves out what came before it.
                    step.after_pause |= rank.has_paused_before(&step) && !begins_pass;
                    if let Some(row) = row.filter(|_| begins_pass) {
                        row.passes[usize::from(rank.announcement.take().is_none())] += 1;
                    }
                    return Some(*step);
                }
                Advance::Twin => rank.pause(offset),
                Advance::Behind => {}
            },
            (Role::OtherWork, DrawStyle::Keras) => {}
            (Role::OtherWork, _) => {
                rank.announcement = None;
                rank.pause(offset);
            }
            _ => {}
        }
        None
    }

    pub fn marker(&mut self, attempt: usize, marker: &Marker) -> Option<Decision> {
        use MarkerKind::*;
        self.census.count(&marker.source, &marker.words, TakenFor::Marker(marker.kind()), marker.offset);
        let rank = Self::rank(&mut self.ranks, attempt, &marker.origin);
        if matches!(marker.kind(), Evaluation | EvaluationStart | EvaluationBar | EvaluationEnd | Checkpoint)
        {
            rank.pause(marker.offset);
        }
        match marker.kind() {
            EvaluationStart if rank.announcement == Some(EvaluationBar) => {}
            EvaluationStart | EvaluationBar => rank.announcement = Some(marker.kind()),
            Evaluation => rank.announcement = None,
            EvaluationEnd => {
                (rank.announcement, rank.evaluation_bar) = (None, None);
                let bar =
                    rank.bars.outermost().filter(|bar| bar.is_finished && rank.training_bar.is_none())?;
                let is_its_bar = (marker.seconds? - bar.elapsed_s).abs() < CLOCK_SLACK_S;
                return is_its_bar.then(|| (FactKind::EvaluationBar, bar.series.clone()));
            }
            Epoch | LastEpoch => {
                (rank.announcement, rank.evaluation_bar) = (None, None);
                rank.keras.begin_epoch(marker.kind() == LastEpoch);
            }
            Loss | TrainingEnd => {
                let successor = rank.bars.successor_of(rank.training_bar.as_deref());
                rank.training_bar.take_if(|_| successor.is_some());
                let series = successor.or(rank.bars.outermost().map(|bar| bar.series.clone()))?;
                // The Trainer has one unlabelled bar for the whole run.
                rank.bars.expects_restart |= marker.kind() == Loss && series.starts_with('/');
                if rank.training_bar.is_none() {
                    return Some((FactKind::TrainingBar, rank.training_bar.insert(series).clone()));
                }
            }
            // A rank that has printed these words before, or has already made steps, is starting again.
            Header => {
                let has_stepped = rank.counters.iter().any(|counter| counter.source == marker.source);
                let is_repeated =
                    rank.headers.len() < MOST_REMEMBERED && !rank.headers.insert(marker.words.clone());
                return (is_repeated || has_stepped).then(|| (FactKind::Restart, String::new()));
            }
            Lightning => rank.bars.is_lightning = true,
            Checkpoint | RanksFailed | RanksStopping | RayJobFailed | RayJobSucceeded | Unspecified => {}
        }
        None
    }

    pub fn crash(&mut self, attempt: usize) {
        self.ranks.entry(attempt).or_default().values_mut().for_each(|rank| rank.bars.expects_restart = true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The position, the epoch and the pause of each draw that may be a step. A position of 0 stands for a marker.
    fn steps(lines: &[(&str, i64)]) -> Vec<(i64, Option<i64>, bool)> {
        let (mut phases, mut steps) = (Phases::default(), Vec::new());
        for (&(label, position), offset) in lines.iter().zip(0..) {
            if position == 0 {
                phases.marker(
                    0,
                    &Marker { kind: MarkerKind::EvaluationBar.into(), offset, ..Marker::default() },
                );
                continue;
            }
            let figures =
                vec![trainmeter_proto::Figure::new(Unit::StepsPerS, trainmeter_proto::Scope::Job, 1.0, 0.01)];
            let step = Step {
                step: position,
                total: Some(9),
                elapsed_s: Some(position as f64),
                offset: Some(offset),
                figures,
                ..Step::default()
            };
            steps.extend(phases.draw(
                0,
                Draw { step: Some(step), label: label.into(), ..Draw::default() },
                "",
                false,
            ));
        }
        steps.iter().map(|step| (step.step, step.epoch, step.after_pause)).collect()
    }

    #[test]
    fn a_bar_that_starts_over_is_a_new_epoch_and_a_redraw_is_no_step() {
        assert_eq!(
            steps(&[("", 8), ("", 8), ("", 9), ("", 9), ("", 1)]),
            [(8, None, false), (9, None, false), (1, Some(1), false)]
        );
    }

    #[test]
    fn the_first_telling_word_of_a_label_says_whether_it_trains() {
        assert_eq!(
            steps(&[("Training generator", 1), ("Generating train split", 5), ("Training generator", 2)]),
            [(1, None, false), (2, None, true)]
        );
        assert_eq!(steps(&[("val loss 0.3", 1)]).len(), 1);
    }

    #[test]
    fn an_announced_evaluation_is_the_next_new_bar_and_not_the_open_one() {
        assert_eq!(
            steps(&[("a", 1), ("", 0), ("a", 2), ("b", 5), ("a", 3)]),
            [(1, None, false), (2, None, true), (3, None, true)]
        );
    }
}
