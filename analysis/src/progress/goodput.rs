//! Where a run's time went, and how many of its steps were kept.

use super::interval::{Interval, STEPS};
use super::measurement::Measurement;
use trainmeter_model::Goodput;
use trainmeter_model::text::tidy;

/// A rank that was killed has not written its last buffer.
const LEAST_REPEATED_SHARE: f64 = 0.75;

pub struct TimeBreakdown {
    pub goodput: Option<Goodput>,
    pub lost_steps: Vec<i64>,
    pub observed: u64,
    pub warmup_steps: i64,
    /// The work that was kept, in steps of the steady window's size.
    pub kept_steps: f64,
}

/// `span` is the run's, where that is known.
pub fn account(measurement: &Measurement<'_>, span: Option<(f64, f64)>) -> TimeBreakdown {
    let (mut goodput, mut lost_steps) = (Goodput::default(), Vec::new());
    let (mut observed, mut warmup_steps, mut kept_steps) = (0, 0, 0.0);
    // A count that adds up epochs starts anew in each attempt, wherever that resumes.
    let counts_compare = measurement.tracks.iter().all(|track| !track.summary.has_epochs);
    let steady_steps = work_in_steady_steps(measurement);
    let (mut reached, mut last_count) = (i64::MIN, None);
    for segment in &measurement.segments {
        let start = segment.start_count();
        lost_steps
            .extend(last_count.filter(|_| counts_compare).map(|last: i64| last.saturating_sub(start).max(0)));
        last_count = Some(segment.last().to_count);
        kept_steps += (segment.intervals[0].from_count
            - start.max(reached).min(segment.intervals[0].from_count)) as f64;
        if let Some(last) = segment.intervals[..segment.warmup].last() {
            warmup_steps = last.to_count.saturating_sub(start).saturating_add(warmup_steps);
        }
        for (index, interval) in segment.intervals.iter().enumerate() {
            if interval.to_count <= reached {
                goodput.redone_s += interval.spent_s();
                continue;
            }
            observed += u64::from(interval.lines);
            kept_steps += steady_steps(interval);
            goodput.evaluation_s += interval.pause_s;
            let rest_s = interval.spent_s() - interval.pause_s;
            if index < segment.warmup {
                goodput.warmup_s += rest_s;
            } else {
                goodput.stalls_s += interval.stall_s;
                goodput.training_s += rest_s - interval.stall_s;
            }
        }
        if counts_compare {
            reached = reached.max(segment.last().to_count);
        }
    }
    if let Some(span) = span {
        place_in_run(&mut goodput, measurement, span);
    }
    for seconds in [
        &mut goodput.warmup_s,
        &mut goodput.training_s,
        &mut goodput.evaluation_s,
        &mut goodput.stalls_s,
        &mut goodput.redone_s,
    ] {
        *seconds = milliseconds(*seconds);
    }
    TimeBreakdown {
        lost_steps,
        goodput: Some(goodput).filter(|goodput| goodput.training_s > 0.0 && !measurement.steady.is_empty()),
        observed,
        warmup_steps,
        kept_steps,
    }
}

/// Whether what looks like restarts may be ranks that write whole buffers to one file, each with the same steps.
///
/// Nearly every step then comes again, the last ones too, with no error between and no clock that has room for it.
pub fn may_be_ranks_buffers(
    measurement: &Measurement<'_>,
    goodput: &Goodput,
    span: Option<(f64, f64)>,
) -> bool {
    let ([track], [earlier @ .., last]) = (&measurement.tracks[..], &measurement.segments[..]) else {
        return false;
    };
    let (end, length) = (last.last().to_count, last.last().to_count - last.start_count());
    let has_ended_twice = earlier.iter().any(|segment| 10 * (segment.last().to_count - end).abs() <= length);
    let kept_s = goodput.warmup_s + goodput.training_s + goodput.stalls_s;
    let has_room = span.is_some_and(|(started_s, ended_s)| kept_s + goodput.redone_s <= ended_s - started_s);
    let has_timestamps = track.summary.last.as_ref().is_some_and(|step| step.unix_time_s.is_some());
    has_ended_twice
        && goodput.redone_s >= LEAST_REPEATED_SHARE * kept_s
        && track.troubles < earlier.len()
        && !has_room
        && !has_timestamps
}

fn milliseconds(seconds: f64) -> f64 {
    (seconds.max(0.0) * 1e3).round().abs() / 1e3
}

/// While a batch is ramped up, a step is less than a step of the steady window.
fn work_in_steady_steps(measurement: &Measurement<'_>) -> impl Fn(&Interval) -> f64 + use<> {
    let slot = measurement.lead_slot().unwrap_or(STEPS);
    let size = move |interval: &Interval| {
        Some((interval.amounts.get(slot)?.work, interval.amounts.get(STEPS)?.work))
    };
    let (work, steps) = measurement
        .steady
        .iter()
        .filter_map(|interval| size(interval))
        .fold((0.0, 0.0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
    move |interval| {
        let share = size(interval).map(|(own_work, own_steps)| own_work / own_steps / (work / steps));
        interval.steps() * share.filter(|share| share.is_finite()).unwrap_or(1.0)
    }
}

/// Adds the time before, between and after the segments, if they can be placed on the run's clock.
fn place_in_run(
    goodput: &mut Goodput,
    measurement: &Measurement<'_>,
    (started_s, ended_s): (f64, f64),
) -> Option<()> {
    let (mut idle_s, mut cursor_s) = (Vec::new(), started_s);
    for segment in &measurement.segments {
        let first = &segment.intervals[0];
        let before_s = first.at_s? - first.wall_s? - cursor_s;
        // A first step's own time may reach back past the start; it cannot have.
        let first_part = if segment.warmup > 0 { &mut goodput.warmup_s } else { &mut goodput.training_s };
        *first_part += before_s.min(0.0);
        idle_s.push(before_s.max(0.0));
        cursor_s = segment.last().at_s?;
    }
    goodput.startup_s = Some(milliseconds(*idle_s.first()?));
    goodput.restarts_s = Some(milliseconds(idle_s[1..].iter().sum()));
    goodput.shutdown_s = Some(milliseconds(ended_s - cursor_s));
    goodput.fraction = Some(tidy((goodput.training_s / (ended_s - started_s)).clamp(0.0, 1.0)));
    Some(())
}
