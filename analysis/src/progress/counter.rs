//! Turns one track's lines into a rising count of steps.
//!
//! A step that is repeated counts once. A lower step is a rank that lags or a
//! restart, and only what follows tells which: after a restart the lower steps
//! go on while the higher ones stop. A job that resumes at or near its last step
//! is known by the trouble and the silence before.

use serde::{Deserialize, Serialize};
use trainmeter_proto::Step;

const LINES_THAT_PROVE_A_RESTART: usize = 4;
/// No rank lags so far by the lines' own timestamps.
const SILENCE_THAT_PROVES_A_RESTART_S: f64 = 120.0;
const MOST_LAGGERS: usize = 64;
const SHORTEST_RESTART_S: f64 = 1.0;
/// The last lines of ranks that have died may come after the news of it.
const LINES_THAT_OUTLIVE_TROUBLE: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Trouble {
    /// The job may have survived it, as it may an error or a change of its processes.
    Sign,
    RanksFailed,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Begins {
    Nothing,
    /// The printed counter starts again, and ours goes on.
    Epoch,
    /// The job has started, or started again.
    Attempt,
    /// The job has reached the end that it announced, and counts from the start again.
    Phase,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CountedStep {
    pub step: Step,
    /// Absent in a saved log.
    pub arrived_s: Option<f64>,
    /// Counted through the epochs.
    pub count: i64,
    pub begins: Begins,
}

impl CountedStep {
    fn place(&self) -> (Option<i64>, i64) {
        (self.step.epoch, self.step.step)
    }

    fn seconds_after(&self, other: &Self) -> Option<f64> {
        let (own_s, others_s) =
            self.step.unix_time_s.zip(other.step.unix_time_s).or(self.arrived_s.zip(other.arrived_s))?;
        Some(own_s - others_s)
    }

    fn is_later_than(&self, other: &Self) -> bool {
        match (self.step.unix_time_s, other.step.unix_time_s) {
            (Some(own), Some(others)) => own > others,
            // A line with its own speed needs no time, and may arrive in a burst.
            _ => {
                !self.step.figures.is_empty() || self.arrived_s.is_none() || self.arrived_s > other.arrived_s
            }
        }
    }

    /// Adds what another report of the same step says besides.
    fn absorb(&mut self, other: Step) {
        let step = &mut self.step;
        step.samples = step.samples.or(other.samples);
        step.tokens = step.tokens.or(other.tokens);
        // One rank's NaN must not be covered by another rank's number.
        for (name, value) in other.metrics {
            step.metrics
                .entry(name)
                .and_modify(|known| *known = if known.is_finite() { value } else { *known })
                .or_insert(value);
        }
        step.null_metrics.extend(other.null_metrics);
        step.null_metrics.sort();
        step.null_metrics.dedup();
        step.null_metrics.retain(|name| !step.metrics.contains_key(name));
        for figure in other.figures {
            // A bar that is drawn again shows the same step later, perhaps in another unit.
            let is_known =
                step.figures.iter().any(|known| (known.unit, known.scope) == (figure.unit, figure.scope));
            if !is_known && step.elapsed_s.is_none() {
                step.figures.push(figure);
            }
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counter {
    /// The job has said so, and its next line is the first.
    pub begins_again: bool,
    /// The highest step so far, held back for what its repeats may add.
    newest: Option<CountedStep>,
    /// Steps in earlier epochs.
    offset: i64,
    /// Steps in earlier phases.
    phase_offset: i64,
    begins_phase: bool,
    /// The last distance between two lines.
    stride: i64,
    stride_s: f64,
    /// With the number of steps' lines that have come since.
    trouble: Option<(Trouble, u32)>,
    /// Rising steps below `newest` that have come since it did.
    rewound: Vec<CountedStep>,
    /// Where ranks that are known to lag have got to.
    laggers: Vec<i64>,
}

impl Counter {
    pub fn newest_count(&self) -> Option<i64> {
        self.newest.as_ref().map(|newest| newest.count)
    }

    pub fn note(&mut self, trouble: Trouble) {
        self.trouble = Some((self.trouble.map_or(trouble, |(known, _)| known.max(trouble)), 0));
    }

    /// Whether the line is the first of a restart. If that is not sure, the wait for it counts as a pause.
    fn ends_trouble(&mut self, line: &mut CountedStep) -> bool {
        // A bar has a clock of its own, which a restart sets back.
        let newest = self.newest.as_ref().filter(|_| line.step.elapsed_s.is_none());
        let Some((newest, (trouble, lines))) = newest.zip(self.trouble) else { return false };
        if line.seconds_after(newest) <= Some(SHORTEST_RESTART_S.max(2.0 * self.stride_s)) {
            // Where lines are rare, a restart may hide in the usual wait for one.
            line.step.after_pause |= trouble == Trouble::RanksFailed && lines == 0;
            let lines = lines + u32::from(line.place() > newest.place());
            self.trouble = (lines <= LINES_THAT_OUTLIVE_TROUBLE).then_some((trouble, lines));
            return false;
        }
        let is_restart = trouble == Trouble::RanksFailed || line.place() < newest.place();
        line.step.after_pause |= !is_restart;
        self.trouble.take_if(|_| line.place() != newest.place());
        is_restart
    }

    pub fn push(&mut self, step: Step, arrived_s: Option<f64>, emit: &mut impl FnMut(CountedStep)) {
        let mut line = CountedStep { count: step.step, step, arrived_s, begins: Begins::Attempt };
        if std::mem::take(&mut self.begins_again) || self.ends_trouble(&mut line) {
            self.restart(&line.step, emit);
        }
        let Some(newest) = &mut self.newest else {
            line.count = line.count.saturating_add(self.offset);
            if std::mem::take(&mut self.begins_phase) {
                line.begins = Begins::Phase;
            }
            self.newest = Some(line);
            return;
        };
        let (now, before) = (&line.step, &newest.step);
        let new_epoch = now.epoch > before.epoch && now.epoch.is_some();
        let counts_per_epoch = now.total.is_some() || !now.figures.is_empty();
        let starts_over =
            new_epoch && (now.step < before.step || (now.step == before.step && counts_per_epoch));
        let old_epoch = now.epoch.is_some() && now.epoch < before.epoch;
        if !starts_over && !old_epoch && now.step == before.step {
            return newest.absorb(line.step);
        }
        if !starts_over && (old_epoch || now.step < before.step) {
            return self.fall_behind(line, emit);
        }

        if starts_over {
            // An epoch's last few steps often have no line.
            let nearly_reached =
                |total: &i64| (0..=2 * self.stride).contains(&total.saturating_sub(before.step));
            let counts_from_zero = now.step == 0 && now.elapsed_s.is_none();
            let length = before
                .total
                .filter(nearly_reached)
                .unwrap_or(before.step.saturating_add(counts_from_zero.into()));
            self.offset = self.offset.saturating_add(length);
        } else {
            self.stride = now.step.saturating_sub(before.step).min(1 << 40);
        }
        self.stride_s = line.seconds_after(newest).unwrap_or(0.0);
        line.count = self.offset.saturating_add(now.step);
        line.begins = if starts_over { Begins::Epoch } else { Begins::Nothing };
        if let Some(lagger) = self.rewound.pop() {
            self.laggers.truncate(MOST_LAGGERS);
            self.laggers.insert(0, lagger.step.step);
            self.rewound.clear();
        }
        emit(std::mem::replace(newest, line));
    }

    fn fall_behind(&mut self, line: CountedStep, emit: &mut impl FnMut(CountedStep)) {
        let follows =
            |lagger: &&mut i64| (0..=3 * self.stride).contains(&line.step.step.saturating_sub(**lagger));
        if let Some(lagger) = self.laggers.iter_mut().filter(follows).max() {
            *lagger = line.step.step;
            return;
        }
        let previous = self.rewound.last().or(self.newest.as_ref());
        if !previous.is_some_and(|previous| line.is_later_than(previous)) {
            return;
        }
        match self.rewound.last().map(CountedStep::place) {
            Some(place) if place == line.place() => return,
            Some(place) if place > line.place() => self.rewound.clear(),
            _ => {}
        }
        let newest_s = self.newest.as_ref().and_then(|newest| newest.step.unix_time_s);
        let silence_s = line.step.unix_time_s.zip(newest_s).map_or(0.0, |(now_s, then_s)| now_s - then_s);
        self.rewound.push(line);
        if self.rewound.len() >= LINES_THAT_PROVE_A_RESTART || silence_s > SILENCE_THAT_PROVES_A_RESTART_S {
            let restarted = std::mem::take(&mut self.rewound);
            self.restart(&restarted[0].step, emit);
            for line in restarted {
                self.push(line.step, line.arrived_s, emit);
            }
        }
    }

    fn restart(&mut self, first: &Step, emit: &mut impl FnMut(CountedStep)) {
        // A counter that starts at 0 ends one short of its total.
        let from_zero = i64::from(first.step == 0 && first.elapsed_s.is_none());
        let has_finished = |last: &&CountedStep| {
            last.step.epoch.is_none()
                && last.step.total.is_some_and(|total| last.step.step + 1 >= total)
                && first.step * 2 < last.step.step
        };
        let finished = self.newest.as_ref().filter(has_finished).map(|last| last.count + from_zero);
        let offset = finished.unwrap_or(self.phase_offset);
        self.flush(emit);
        (self.offset, self.phase_offset, self.begins_phase) = (offset, offset, finished.is_some());
    }

    pub fn flush(&mut self, emit: &mut impl FnMut(CountedStep)) {
        std::mem::take(self).newest.into_iter().for_each(emit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line's count, negated where it begins a segment.
    fn counts(lines: &[(Option<i64>, i64)]) -> Vec<i64> {
        let (mut counter, mut counts) = (Counter::default(), Vec::new());
        let mut emit = |line: CountedStep| {
            counts.push(if line.begins == Begins::Attempt { -line.count } else { line.count })
        };
        for (second, &(epoch, step)) in lines.iter().enumerate() {
            counter.push(Step { epoch, step, ..Step::default() }, Some(second as f64), &mut emit);
        }
        counter.flush(&mut emit);
        counts
    }

    fn plain(steps: &[i64]) -> Vec<i64> {
        counts(&Vec::from_iter(steps.iter().map(|&step| (None, step))))
    }

    #[test]
    fn ranks_that_repeat_or_lag_count_once() {
        assert_eq!(plain(&[1, 1, 2, 1, 3, 2, 2, 3]), [-1, 2, 3]);
        assert_eq!(plain(&[1, 2, 3, 4, 5, 6, 7, 1, 8, 2, 3, 4, 5, 6, 7, 8]), [-1, 2, 3, 4, 5, 6, 7, 8]);
    }

    #[test]
    fn steps_that_go_back_and_go_on_are_a_restart() {
        assert_eq!(plain(&[7, 8, 9, 3, 3, 4, 5, 6, 7]), [-7, 8, 9, -3, 4, 5, 6, 7]);
    }

    #[test]
    fn a_silence_after_trouble_is_a_restart_or_at_least_a_pause() {
        // After step 9, the job goes on from a step, so many seconds later.
        let next = |trouble, step, silence_s| {
            let (mut counter, mut lines) = (Counter::default(), Vec::new());
            for (step, at_s) in [(8, 8.0), (9, 9.0), (step, 9.0 + silence_s), (step + 1, 10.0 + silence_s)] {
                counter.push(Step { step, ..Step::default() }, Some(at_s), &mut |line| lines.push(line));
                if at_s == 9.0 {
                    counter.note(trouble);
                }
            }
            (lines[2].count, lines[2].begins == Begins::Attempt, lines[2].step.after_pause)
        };
        assert_eq!(next(Trouble::RanksFailed, 10, 30.0), (10, true, false));
        assert_eq!(next(Trouble::Sign, 8, 30.0), (8, true, false));
        assert_eq!(next(Trouble::Sign, 10, 30.0), (10, false, true));
        assert_eq!(next(Trouble::RanksFailed, 10, 1.0), (10, false, true));
        assert_eq!(next(Trouble::Sign, 10, 1.0), (10, false, false));
    }

    #[test]
    fn epochs_add_up() {
        let epoch = |epoch, step| (Some(epoch), step);
        assert_eq!(
            counts(&[epoch(0, 1), epoch(0, 2), epoch(1, 1), epoch(1, 2), epoch(2, 3)]),
            [-1, 2, 3, 4, 5]
        );
    }
}
