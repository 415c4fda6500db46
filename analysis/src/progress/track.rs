//! One counter of one rank in one attempt.

use super::StepRow;
use super::counter::{Begins, CountedStep, Counter, Trouble};
use super::divergence::LossWatcher;
use super::interval::{Interval, STEPS, Slot};
use super::timeline::{SHORTEST_ARRIVAL_SPAN_S, Timeline};
use super::timer::{ClockTimer, PrintedTimer, Timed};
use crate::attempt::Attempt;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use trainmeter_proto::Scope;
use trainmeter_proto::metrics::has_room_for;
use trainmeter_proto::{Averaging, Step, Unit};

/// How far arrival times may differ from a bar's own figures and still refine them.
const AGREEMENT: f64 = 0.15;
// No job goes beyond these, and no sum of such numbers overflows.
const STEP_NUMBERS: Range<i64> = -1..1 << 44;
const SPEEDS: Range<f64> = 1e-12..1e18;
const AMOUNTS: Range<f64> = 0.0..1e18;

static NO_TIMELINE: Timeline = Timeline::new(0, [None; 2]);

type EmitRow<'e> = dyn FnMut(&StepRow, Option<f64>) + 'e;

#[derive(Clone, Serialize, Deserialize)]
pub struct Track {
    pub source: String,
    pub series: String,
    pub attempt: usize,
    /// Under which its metrics are charted. Unlike `source`, it never changes.
    pub curves_key: Arc<str>,
    /// It turned out to be an evaluation.
    pub is_evaluation: bool,
    /// Each of its passes began right after the job said that it would evaluate.
    pub is_announced_as_evaluation: bool,
    /// Its last line's place among the lines of all tracks.
    pub last_arrival: u64,
    /// How often a sign of trouble has come after its steps.
    pub troubles: usize,
    has_stepped_since_trouble: bool,
    counter: Counter,
    pub summary: TrackSummary,
}

/// What the counter has passed on.
#[derive(Clone, Serialize, Deserialize)]
pub struct TrackSummary {
    /// When the attempt began; `None` for a saved log.
    started_s: Option<f64>,
    /// What a step of the counter is a unit of.
    pub slot: Slot,
    pub first_step: Option<(i64, Option<f64>)>,
    pub last: Option<Step>,
    pub last_count: i64,
    last_at_s: Option<f64>,
    /// Its last line was not the first of a segment.
    has_moved: bool,
    pub stride: i64,
    pub lines: u64,
    pub interrupted_lines: u64,
    /// Lines whose step is lower than the previous line's.
    pub lines_behind: u64,
    last_position: i64,
    pub has_epochs: bool,
    pub metrics: BTreeMap<String, f64>,
    /// The first metric that there was no room for.
    pub first_left_out: Option<String>,
    pub watcher: LossWatcher,
    /// The last digit of the printed speed, as a share of it.
    rounding: f64,
    is_timed_by_arrival: bool,
    /// Whether the lines' own timing is exact enough to need no second opinion.
    is_exact: bool,
    /// Some timestamp has had a fraction, so one without is not cut to whole seconds.
    has_fine_stamps: bool,
    /// Lines whose timestamp is earlier than the previous line's.
    backward_stamps: u64,
    printed: (PrintedTimer, Timeline),
    /// Timestamps count as printed.
    stamps: ClockTimer,
    /// For lines whose own timing is too coarse to be the best there is.
    arrival: (ClockTimer, Timeline),
}

impl Track {
    pub fn name(&self) -> String {
        crate::phases::counter_name(&self.source, &self.series)
    }

    pub fn is_a_bar(&self) -> bool {
        self.summary.last.as_ref().is_some_and(|step| step.elapsed_s.is_some())
    }

    /// Whether its label or its values show it to be about learning.
    pub fn says_it_trains(&self) -> bool {
        let label = self.series.to_lowercase();
        ["train", "epoch", "episode"].iter().any(|word| label.contains(word))
            || !self.summary.metrics.is_empty()
    }

    /// The time that its own lines account for.
    pub fn seconds(&self) -> f64 {
        self.summary.timeline().0.intervals.iter().map(|interval| interval.own_s).sum()
    }

    pub fn new(step: &Step, index: usize, attempt: &Attempt, capacity: usize) -> Self {
        let declared = attempt.start.declared.clone().unwrap_or_default();
        let timeline = || Timeline::new(capacity, [declared.first_step, declared.last_step]);
        Self {
            source: step.source.clone(),
            series: step.series.clone(),
            attempt: index,
            curves_key: format!("{} {}", step.source, step.series).into(),
            is_evaluation: false,
            is_announced_as_evaluation: false,
            last_arrival: 0,
            troubles: 0,
            has_stepped_since_trouble: false,
            counter: Counter::default(),
            summary: TrackSummary {
                started_s: (!attempt.start.saved_log).then_some(attempt.started_s),
                slot: STEPS,
                first_step: None,
                last: None,
                last_count: 0,
                last_at_s: None,
                has_moved: false,
                stride: 1,
                lines: 0,
                interrupted_lines: 0,
                lines_behind: 0,
                last_position: 0,
                has_epochs: false,
                metrics: BTreeMap::new(),
                first_left_out: None,
                watcher: LossWatcher::default(),
                rounding: 0.0,
                is_timed_by_arrival: false,
                is_exact: false,
                has_fine_stamps: false,
                backward_stamps: 0,
                printed: (PrintedTimer::default(), timeline()),
                stamps: ClockTimer::default(),
                arrival: (ClockTimer::default(), timeline()),
            },
        }
    }

    pub fn push(&mut self, mut step: Step, arrived_s: f64, emit: &mut EmitRow<'_>) {
        if !STEP_NUMBERS.contains(&step.step) {
            return;
        }
        step.mean_steps.take_if(|steps| !STEP_NUMBERS.contains(steps));
        step.figures.retain(|figure| SPEEDS.contains(&figure.value) && AMOUNTS.contains(&figure.resolution));
        for amount in [&mut step.unix_time_s, &mut step.elapsed_s, &mut step.samples, &mut step.tokens] {
            amount.take_if(|amount| !AMOUNTS.contains(amount));
        }
        self.summary.lines_behind +=
            u64::from(step.step < std::mem::replace(&mut self.summary.last_position, step.step));
        self.has_stepped_since_trouble = true;
        let arrived_s = self.summary.started_s.map(|_| arrived_s);
        self.counter.push(step, arrived_s, &mut |line| self.summary.take(line, emit));
    }

    pub fn newest_count(&self) -> Option<i64> {
        self.counter.newest_count()
    }

    pub fn begin_again(&mut self) {
        self.counter.begins_again = true;
    }

    pub fn note(&mut self, trouble: Trouble) {
        self.troubles += usize::from(std::mem::take(&mut self.has_stepped_since_trouble));
        self.counter.note(trouble);
    }

    pub fn flush(&mut self, emit: &mut EmitRow<'_>) {
        self.counter.flush(&mut |line| self.summary.take(line, emit));
        let (timer, timeline) = &mut self.summary.printed;
        timer.flush(&mut |timed| keep(timeline, timed));
        timeline.mark();
        self.summary.arrival.1.mark();
    }
}

fn keep(timeline: &mut Timeline, timed: Timed) {
    match timed {
        Timed::New(mut interval) => {
            if interval.begins_attempt {
                interval.wall_s = interval.at_s.map(|_| interval.own_s);
            }
            timeline.push(interval);
        }
        Timed::Remainder(interval) => timeline.extend_last(interval),
    }
}

/// Steps with no time between them belong to one burst.
fn clocked(interval: Interval, line: &CountedStep, has_clock: bool) -> Timed {
    match has_clock && line.begins == Begins::Nothing && !interval.is_measured() && !interval.has_clock_jumped
    {
        true => Timed::Remainder(interval),
        false => Timed::New(interval),
    }
}

impl TrackSummary {
    /// When the line was written, on the run's clock.
    fn place_in_time(&self, line: &CountedStep) -> Option<f64> {
        let (Some(started_s), Some(arrived_s)) = (self.started_s, line.arrived_s) else {
            return line.step.unix_time_s;
        };
        // A timestamp in another zone, or from a clock that is off, falls outside.
        let is_plausible = |own_s: &f64| self.has_fine_stamps && (started_s..=arrived_s).contains(own_s);
        line.step.unix_time_s.filter(is_plausible).or(Some(arrived_s))
    }

    fn take(&mut self, mut line: CountedStep, emit: &mut EmitRow<'_>) {
        self.has_fine_stamps |= line.step.unix_time_s.is_some_and(|own_s| own_s.fract() != 0.0);
        let at_s = self.place_in_time(&line);
        let begins_attempt = matches!(line.begins, Begins::Attempt | Begins::Phase);
        let step = &line.step;
        let is_empty_bar = step.elapsed_s.is_some() && step.step == 0;
        if let Some(figure) = step.figures.first() {
            // `%g` drops zeros, so the line with the most digits tells how many there are.
            let rounding = figure.resolution / figure.value;
            self.rounding = if self.rounding > 0.0 { self.rounding.min(rounding) } else { rounding };
            if step.counts_work {
                self.slot = (figure.unit(), figure.scope());
            }
        }
        if step.counts_work
            && step.figures.is_empty()
            && step.elapsed_s.is_none()
            && step.averaging() == Averaging::Recent
        {
            // A line of one rank counts that rank's samples. MLPerf's counts are the job's.
            self.slot =
                (Unit::SamplesPerS, if step.source == "general" { Scope::Device } else { Scope::Job });
        }
        self.interrupted_lines += u64::from(step.after_pause);
        // A bar's closing draw shows another mean, and may come long after the last step.
        let is_closing =
            step.averaging() == Averaging::Smoothed && Some(step.step) == step.total && self.lines >= 3;
        line.step.after_pause |= is_closing;
        let step = &line.step;

        let covered = step.mean_steps.filter(|_| step.averaging() == Averaging::Running);
        let first_steps = if is_empty_bar { 0 } else { covered.unwrap_or(1).max(1) };
        let interval = Interval {
            from_count: if begins_attempt { line.count.saturating_sub(first_steps) } else { self.last_count },
            to_count: line.count,
            lines: u32::from(!is_empty_bar),
            begins_attempt,
            begins_phase: line.begins == Begins::Phase,
            at_s,
            wall_s: at_s
                .zip(if begins_attempt { at_s } else { self.last_at_s })
                .map(|(now, then)| (now - then).max(0.0)),
            is_within_a_bar: step.elapsed_s.is_some() && self.has_moved,
            is_first_move: step.elapsed_s.is_some() && !self.has_moved && !begins_attempt,
            after_pause: step.after_pause,
            ..Interval::default()
        };

        let has_own_speed =
            !step.figures.is_empty() || step.elapsed_s.is_some() || step.averaging() == Averaging::Running;
        let mut step_time_s = None;
        let mut note_and_keep = |timeline: &mut Timeline, timed: Timed| {
            if let Timed::New(interval) = &timed {
                step_time_s = interval.step_s.or(step_time_s);
            }
            keep(timeline, timed);
        };
        let (timer, timeline) = &mut self.printed;
        if has_own_speed {
            timer.time(interval, &line, self.slot, &mut |timed| note_and_keep(timeline, timed));
        } else {
            let clock_s = step.unix_time_s.or(line.arrived_s);
            self.is_timed_by_arrival = step.unix_time_s.is_none();
            let timed = self.stamps.time(interval, &line, clock_s, self.slot);
            note_and_keep(timeline, clocked(timed, &line, clock_s.is_some()));
        }
        let is_running_step_time = step.averaging() == Averaging::Running
            && step.figures.first().is_none_or(|figure| figure.unit() == Unit::SecondsPerStep);
        let stamp_s = step.unix_time_s.filter(|_| !has_own_speed);
        self.is_exact |= stamp_s.is_some_and(|stamp_s| stamp_s.fract() != 0.0 || step.source == "events");
        let previous_s = self.last.as_ref().and_then(|last| last.unix_time_s).filter(|_| !begins_attempt);
        self.backward_stamps += u64::from(stamp_s.is_some() && stamp_s < previous_s);
        if line.arrived_s.is_some() && (step.elapsed_s.is_some() || is_running_step_time || stamp_s.is_some())
        {
            let (timer, timeline) = &mut self.arrival;
            let timed = clocked(timer.time(interval, &line, line.arrived_s, self.slot), &line, true);
            if self.is_exact { keep(timeline, timed) } else { note_and_keep(timeline, timed) }
        }

        if !begins_attempt {
            self.stride = line.count.saturating_sub(self.last_count).max(1);
        }
        (self.last_count, self.last_at_s, self.has_moved) = (line.count, at_s, !begins_attempt);
        self.has_epochs |= step.epoch.is_some() && step.source != "events"
            || matches!(line.begins, Begins::Epoch | Begins::Phase);
        self.keep_metrics(step, line.count);
        let row = StepRow { step: line.step, number: line.count, step_time_s };
        if !is_empty_bar {
            self.lines += 1;
            self.first_step.get_or_insert((line.count, at_s));
            emit(&row, at_s);
        }
        self.last = Some(row.step);
    }

    fn keep_metrics(&mut self, step: &Step, count: i64) {
        for (name, &value) in &step.metrics {
            if let Some(known) = self.metrics.get_mut(name) {
                *known = value;
            } else if has_room_for(name, self.metrics.len()) {
                self.metrics.insert(name.clone(), value);
            } else {
                self.first_left_out.get_or_insert_with(|| name.clone());
            }
        }
        let numbers = step.metrics.iter().map(|(name, value)| (name, Some(*value)));
        for (name, value) in numbers.chain(step.null_metrics.iter().map(|name| (name, None))) {
            self.watcher.push(name, value, Some(count), false);
        }
    }

    /// The best timing there is, and how far rounding alone may put its rate out.
    pub fn timeline(&self) -> (&Timeline, f64) {
        // Pauses count here, since a printed mean may smear one over the steps after it.
        let pace = |timeline: &Timeline| {
            let timed = timeline.intervals.iter().filter(|interval| interval.own_s > 0.0);
            let (steps, seconds) =
                timed.fold((0.0, 0.0), |sum, interval| (sum.0 + interval.steps(), sum.1 + interval.own_s));
            (seconds / steps, seconds)
        };
        let ((printed, printed_s), (arrived, span_s)) = (pace(&self.printed.1), pace(&self.arrival.1));
        if self.backward_stamps * 5 > self.lines {
            // The stamps are no clock: they are durations, or come from clocks that differ.
            return (if span_s >= SHORTEST_ARRIVAL_SPAN_S { &self.arrival.1 } else { &NO_TIMELINE }, 0.0);
        }
        let refines = !self.is_exact && (arrived / printed - 1.0).abs() <= AGREEMENT + self.rounding;
        // After a resumed bar has jumped to its saved step, tqdm's rate is wrong for a while, and only its clock is right.
        let has_jumped = |timeline: &Timeline| {
            timeline.intervals.iter().any(|interval| interval.is_first_move && interval.begins_attempt)
        };
        let fits_the_clock = (span_s - printed_s).abs() <= 2.0 && has_jumped(&self.arrival.1);
        let agrees = printed.is_nan() || refines || fits_the_clock;
        match agrees && span_s >= SHORTEST_ARRIVAL_SPAN_S {
            true => (&self.arrival.1, 0.0),
            false => (&self.printed.1, self.rounding / 2.0),
        }
    }

    /// Whether its steps came too close together for their arrival to time them.
    pub fn is_one_burst(&self) -> bool {
        let span_s: f64 = self.printed.1.intervals.iter().map(|interval| interval.own_s).sum();
        self.is_timed_by_arrival && span_s < SHORTEST_ARRIVAL_SPAN_S
    }
}
