//! How the speed went over the run, for its chart and for what recurs in it.

use super::interval::{Interval, STEPS};
use super::measurement::Measurement;
use crate::buckets::{Buckets, Spread};
use trainmeter_model::text::tidy;
use trainmeter_model::{Mark, MarkKind, Series, Throughput};

const MOST_MARKS: usize = 300;
const STEPS_PLACED: usize = 512;
/// The rate of the moment is that of the last so many seconds.
const RECENT_S: f64 = 30.0;

#[derive(Default)]
pub struct RateHistory {
    /// Over seconds from the start if the steps can be placed in time, else over steps.
    pub rate: Option<Series>,
    pub marks: Vec<Mark>,
    pub steps_at: Vec<Vec<[f64; 2]>>,
    pub recent_rate: Option<f64>,
    pub stalls: Vec<Stall>,
    /// From the first third of the steady window to the last, as a share.
    pub drift: Option<f64>,
    pub total_steps: Option<i64>,
}

#[derive(Clone)]
pub struct Stall {
    pub step: i64,
    /// The stall came at one of this many steps, the last of which is `step`.
    pub among_steps: f64,
    pub seconds: f64,
}

/// `started_s` is given if the steps can be placed in time.
pub fn of(
    measurement: &Measurement<'_>,
    headline: Option<&Throughput>,
    started_s: Option<f64>,
) -> RateHistory {
    let span = |interval: &Interval| match started_s {
        Some(started_s) => Some((interval.at_s? - interval.wall_s? - started_s, interval.at_s? - started_s)),
        None => Some((interval.from_count as f64, interval.to_count as f64)),
    };
    let summary = measurement.tracks.last().map(|track| &track.summary);
    let stalled = measurement.steady.iter().filter(|interval| interval.stall_s > 0.0);
    let mut rate_history = RateHistory {
        marks: marks(measurement, &span),
        steps_at: match started_s.is_some() && summary.is_some_and(|summary| summary.slot == STEPS) {
            true => steps_at(measurement, &span),
            false => Vec::new(),
        },
        stalls: stalled
            .map(|interval| Stall {
                step: interval.to_count,
                among_steps: interval.steps(),
                seconds: interval.stall_s,
            })
            .collect(),
        drift: measurement.drift,
        total_steps: summary
            .filter(|summary| !summary.has_epochs)
            .and_then(|summary| summary.last.as_ref()?.total),
        ..RateHistory::default()
    };
    // The headline is a multiple of what the lines give.
    let scaled = || {
        let (slot, headline) = (measurement.lead_slot()?, headline?);
        Some((slot, headline, headline.steady? / measurement.estimate(slot)?.rate))
    };
    let Some((slot, headline, scale)) = scaled() else {
        return rate_history;
    };
    let intervals = || measurement.segments.iter().flat_map(|segment| segment.intervals);
    let mut buckets = Buckets::<Spread, 512>::default();
    for interval in intervals() {
        if let Some((amount, (from, to))) = interval.amounts.get(slot).zip(span(interval)) {
            let rate = scale * amount.work / amount.seconds;
            let mut spread = Spread::of(rate, amount.seconds);
            let (dip, peak) = interval.swing();
            (spread.least, spread.most) = (rate as f32 * dip, rate as f32 * peak);
            buckets.add(if started_s.is_some() { (from + to) / 2.0 } else { to }, &spread);
        }
    }

    rate_history.rate = Some(crate::buckets::series(
        format!("Throughput, {}", headline.scoped_unit()),
        buckets.iter().map(|(at, spread)| (at, *spread)),
    ));

    let (mut work, mut seconds) = (0.0, 0.0);
    for amount in intervals().rev().filter_map(|interval| interval.amounts.get(slot)) {
        (work, seconds) = (work + amount.work, seconds + amount.seconds);
        if seconds >= RECENT_S {
            break;
        }
    }
    rate_history.recent_rate = Some(tidy(scale * work / seconds)).filter(|rate| rate.is_finite());
    rate_history
}

fn steps_at(
    measurement: &Measurement<'_>,
    span: &impl Fn(&Interval) -> Option<(f64, f64)>,
) -> Vec<Vec<[f64; 2]>> {
    let count: usize = measurement.segments.iter().map(|segment| segment.intervals.len()).sum();
    let place = |at_s: f64, step: i64| [tidy(at_s), step as f64];
    let of_each = measurement.segments.iter().take(STEPS_PLACED).map(|segment| {
        let first = &segment.intervals[0];
        let ends = segment.intervals.chunks(count.div_ceil(STEPS_PLACED)).filter_map(<[_]>::last);
        let ends = ends.filter_map(|interval| Some(place(span(interval)?.1, interval.to_count)));
        span(first).map(|(from_s, _)| place(from_s, first.from_count)).into_iter().chain(ends).collect()
    });
    of_each.filter(|stretch: &Vec<_>| !stretch.is_empty()).collect()
}

fn marks(measurement: &Measurement<'_>, span: &impl Fn(&Interval) -> Option<(f64, f64)>) -> Vec<Mark> {
    let (mut marks, mut ended) = (Vec::new(), None);
    for segment in &measurement.segments {
        let began = span(&segment.intervals[0]).map(|(from, _)| from);
        let warm = segment.intervals[..segment.warmup].last().and_then(span).map(|(_, to)| to);
        marks.extend(ended.zip(began).map(|(from, to)| Mark::new(MarkKind::Restart, from, to)));
        marks.extend(
            began
                .zip(warm)
                .filter(|(from, to)| from < to)
                .map(|(from, to)| Mark::new(MarkKind::Warmup, from, to)),
        );
        for interval in &segment.intervals[segment.warmup..] {
            let lost = [(MarkKind::Stall, interval.stall_s), (MarkKind::Pause, interval.pause_s)];
            let kind =
                lost.into_iter().find(|(_, seconds)| *seconds > 0.0 && *seconds > interval.spent_s() / 100.0);
            marks.extend(kind.zip(span(interval)).map(|((kind, _), (from, to))| Mark::new(kind, from, to)));
        }
        ended = span(segment.last()).map(|(_, to)| to);
    }
    // Restarts and warm-ups first, and then the longest.
    marks.sort_by(|a, b| a.kind.cmp(&b.kind).then((b.to - b.from).total_cmp(&(a.to - a.from))));
    marks.truncate(MOST_MARKS);
    marks
}
