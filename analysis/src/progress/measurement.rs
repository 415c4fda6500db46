//! Chooses which of a source's ranks and bars gives the job's rate, and finds its steady window.

use super::interval::STEPS;
use super::interval::{Interval, SLOTS, Slot};
use super::statistics::{self, Estimate};
use super::track::Track;
use crate::attempt::Attempt;
use trainmeter_proto::Declared;

/// A bar that says it trains is taken over one that ran up to this many times as long.
const SELF_DESCRIBED_WEIGHT: f64 = 20.0;

const SHORTEST_SLOWDOWN_S: f64 = 5.0;

/// The steps between one start of the job and the next.
pub struct AttemptSteps<'a> {
    pub attempt: usize,
    pub intervals: &'a [Interval],
    /// How many of the intervals come before the steady window.
    pub warmup: usize,
}

pub struct Measurement<'a> {
    /// One for each attempt, oldest first.
    pub tracks: Vec<&'a Track>,
    /// How many ranks report the same steps, the measured one included.
    pub ranks: usize,
    pub segments: Vec<AttemptSteps<'a>>,
    pub steady: Vec<&'a Interval>,
    /// The change in speed over the steady window, if it is not steady.
    pub drift: Option<f64>,
    /// The index in `steady` from which the job was slower to its end.
    pub slowdown: Option<usize>,
    pub includes_pauses: bool,
    /// How far the last printed digit may put the rate out, as a share of it.
    pub rounding: f64,
}

/// The higher, the likelier a track is the training loop, and the more it has seen of it.
fn merit(track: &Track) -> (bool, f64) {
    let summary = &track.summary;
    let intervals = &summary.timeline().0.intervals;
    let Some(last) = summary.last.as_ref().filter(|step| step.elapsed_s.is_some() || step.source == "keras")
    else {
        // Of ranks that took the same steps, one that has loaded the batches says more.
        let counts = summary.last.as_ref().is_some_and(|step| step.rank.is_some() && step.samples.is_some());
        return (true, intervals.iter().map(Interval::steps).sum::<f64>() * if counts { 1.1 } else { 1.0 });
    };
    // A bar that another interrupts at every step is the loop over epochs. In reinforcement learning it is the step.
    let is_episodes = track.series.to_lowercase().starts_with("episode");
    let is_inner = last.elapsed_s.is_none() || summary.interrupted_lines * 2 < summary.lines || is_episodes;
    let (says_so, seconds) = (track.says_it_trains(), track.seconds());
    let seconds =
        if track.is_announced_as_evaluation && !says_so { seconds / SELF_DESCRIBED_WEIGHT } else { seconds };
    // mpirun tags a bar's draws as one rank's, and the closing draw of each other rank as its own.
    let seconds = if summary.lines == 1 { seconds / 2.0 } else { seconds };
    (is_inner, if says_so { SELF_DESCRIBED_WEIGHT * seconds } else { seconds })
}

fn pace(interval: &Interval, slot: Slot) -> Option<f64> {
    let amount = interval.amounts.get(slot).filter(|amount| amount.work > 0.0)?;
    Some(amount.seconds / amount.work)
}

impl AttemptSteps<'_> {
    /// The count before its first step. The first line may stand for as many steps as the second.
    pub fn start_count(&self) -> i64 {
        let first = &self.intervals[0];
        let stride = self.intervals.get(1).map_or(1, |second| second.steps() as i64);
        first.from_count.min(first.to_count.saturating_sub(stride).max(0))
    }

    pub fn last(&self) -> &Interval {
        &self.intervals[self.intervals.len() - 1]
    }
}

impl<'a> Measurement<'a> {
    pub fn choose(mut all: Vec<&'a Track>, attempts: &[Attempt], declared: &Declared) -> Option<Self> {
        // Ray's submitter only repeats the driver's log, and late.
        let is_first_hand = |track: &&Track| attempts[track.attempt].source.role != "submitter";
        if all.iter().any(is_first_hand) {
            all.retain(is_first_hand);
        }
        let mut ranked: Vec<_> = all
            .iter()
            .copied()
            .filter(|track| track.summary.lines > 0 && track.name().contains(&declared.counter))
            .map(|track| (merit(track), track))
            .collect();
        ranked.sort_by(|a, b| b.0.partial_cmp(&a.0).unwrap_or(std::cmp::Ordering::Equal));
        let best = ranked.first()?.1;
        let mut tracks: Vec<&Track> = Vec::new();
        for (_, track) in ranked {
            let is_alike = attempts[track.attempt].member == attempts[best.attempt].member
                && track.series == best.series;
            if is_alike && tracks.iter().all(|chosen| chosen.attempt != track.attempt) {
                tracks.push(track);
            }
        }
        tracks.sort_by(|a, b| attempts[a.attempt].started_s.total_cmp(&attempts[b.attempt].started_s));

        let mut measurement = Self {
            ranks: all.iter().filter(|track| track.series == best.series).count().div_ceil(tracks.len()),
            tracks: tracks.clone(),
            segments: Vec::new(),
            steady: Vec::new(),
            drift: None,
            slowdown: None,
            includes_pauses: false,
            rounding: 0.0,
        };
        for track in tracks {
            let (timeline, rounding) = track.summary.timeline();
            measurement.includes_pauses |= timeline.includes_pauses;
            measurement.rounding = measurement.rounding.max(rounding);
            for intervals in timeline.intervals.chunk_by(|_, next| !next.begins_attempt) {
                if intervals.iter().any(|interval| interval.lines > 0) {
                    measurement.add_segment(track, intervals, declared);
                }
            }
        }
        measurement.keep_longest_phase();
        if let Some(slot) = measurement.lead_slot() {
            let paces = Vec::from_iter(measurement.steady.iter().filter_map(|interval| pace(interval, slot)));
            let seconds =
                |intervals: &[&Interval]| intervals.iter().map(|interval| interval.spent_s()).sum::<f64>();
            // A moment's slowness at the very end is not a level.
            let least_s = (seconds(&measurement.steady) / 20.0).max(SHORTEST_SLOWDOWN_S);
            let split = statistics::slowdown(&paces).filter(|_| paces.len() == measurement.steady.len());
            measurement.slowdown = split.filter(|split| seconds(&measurement.steady[*split..]) >= least_s);
            let fall = |split: usize| {
                Some(
                    statistics::median(paces[..split].to_vec())?
                        / statistics::median(paces[split..].to_vec())?
                        - 1.0,
                )
            };
            measurement.drift = statistics::drift(&paces).or(measurement.slowdown.and_then(fall));
        }
        Some(measurement)
    }

    /// Phases such as pretraining and fine-tuning do different work, so their mean would be the speed of neither.
    fn keep_longest_phase(&mut self) {
        let phases = self.segments.chunk_by(|_, next| !next.intervals[0].begins_phase);
        let seconds = |phase: &[AttemptSteps<'_>]| {
            phase.iter().flat_map(|steps| steps.intervals).map(Interval::spent_s).sum::<f64>()
        };
        if let Some(longest) = phases.max_by(|a, b| seconds(a).total_cmp(&seconds(b))) {
            self.steady.retain(|interval| {
                longest
                    .iter()
                    .any(|steps| steps.intervals.as_ptr_range().contains(&std::ptr::from_ref(*interval)))
            });
        }
    }

    fn add_segment(&mut self, track: &Track, intervals: &'a [Interval], declared: &Declared) {
        let is_one_burst = track.summary.is_one_burst();
        let is_measured = |(_, interval): &(usize, &Interval)| interval.is_measured() && !is_one_burst;
        let mut steady: Vec<(usize, &Interval)> = intervals.iter().enumerate().filter(is_measured).collect();
        if declared.first_step.is_some() || declared.last_step.is_some() {
            let (first, last) =
                (declared.first_step.unwrap_or(i64::MIN), declared.last_step.unwrap_or(i64::MAX));
            // A quoted speed is that of the line's own step, whatever came before it.
            let first_of = |interval: &Interval| {
                if interval.is_quoted && interval.lines == 1 {
                    interval.to_count
                } else {
                    interval.from_count.saturating_add(1)
                }
            };
            steady.retain(|(_, interval)| first_of(interval) >= first && interval.to_count <= last);
        } else if let Some(slot) = most_common_slot(steady.iter().map(|(_, interval)| *interval)) {
            // The meter counts a batch when it is fetched, so a step with none is a step like any other.
            let slot = if track.source == trainmeter_model::INSIDE { STEPS } else { slot };
            steady.retain(|(_, interval)| pace(interval, slot).is_some());
            let paces: Vec<f64> = steady.iter().filter_map(|(_, interval)| pace(interval, slot)).collect();
            // The very last step often saves the model or has a short batch.
            let usual = statistics::median(paces.clone()).unwrap_or(0.0);
            let cools_down = paces.len() >= 10 && paces[paces.len() - 1] > 3.0 * usual;
            steady.truncate(paces.len() - usize::from(cools_down));
            // Steps that start small, as while a batch is ramped up, can have the steady rate of tokens and not of steps.
            let step_paces = Vec::from_iter(steady.iter().map_while(|(_, interval)| pace(interval, STEPS)));
            let is_printed = track.summary.last.as_ref().is_some_and(|step| step.offset.is_some());
            let ramp = if slot != STEPS && is_printed { statistics::ramp(&step_paces) } else { 0 };
            steady.drain(..statistics::warmup(&paces[..steady.len()]).max(ramp));
        }
        self.segments.push(AttemptSteps {
            attempt: track.attempt,
            intervals,
            warmup: steady.first().map_or(0, |(index, _)| *index),
        });
        self.steady.extend(steady.into_iter().map(|(_, interval)| interval));
    }

    /// False for a few stray lines, or the bar of some short chore, in the log of a longer job.
    pub fn runs_beside(&self, leader: &Self) -> bool {
        let spent_s = |measurement: &Self| -> f64 {
            measurement.segments.iter().flat_map(|segment| segment.intervals).map(Interval::spent_s).sum()
        };
        let lines: u64 = self.tracks.iter().map(|track| track.summary.lines).sum();
        lines >= 2 && (!self.tracks[0].is_a_bar() || spent_s(self) >= spent_s(leader) / 2.0)
    }

    /// A lone report does not say what came before the steps that it covers.
    pub fn is_one_report(&self) -> bool {
        self.tracks.iter().map(|track| track.summary.lines).sum::<u64>() == 1
    }

    pub fn lead_slot(&self) -> Option<Slot> {
        most_common_slot(self.steady.iter().copied())
    }

    pub fn estimate(&self, slot: Slot) -> Option<Estimate> {
        let amounts: Vec<_> = self.steady.iter().filter_map(|interval| interval.amounts.get(slot)).collect();
        let estimate = statistics::estimate(&amounts)?;
        // Speeds that are all rounded the same way show no spread, and are no more exact for it.
        let margin = estimate.margin.filter(|_| self.drift.is_none()).map(|margin| margin.max(self.rounding));
        Some(Estimate { margin, ..estimate })
    }

    /// The steady intervals as spans of the run's clock, if they can be placed on it.
    pub fn windows(&self) -> Vec<(f64, f64)> {
        let span = |interval: &&Interval| Some((interval.at_s? - interval.wall_s?, interval.at_s?));
        let mut spans: Vec<(f64, f64)> =
            self.steady.iter().map(span).collect::<Option<_>>().unwrap_or_default();
        spans.dedup_by(|next, kept| {
            let touches = next.0 - kept.1 < 1e-3;
            kept.1 = if touches { next.1 } else { kept.1 };
            touches
        });
        spans
    }
}

/// The first slot that nearly all of these intervals have.
fn most_common_slot<'a>(intervals: impl Iterator<Item = &'a Interval> + Clone) -> Option<Slot> {
    let counts =
        SLOTS.map(|slot| intervals.clone().filter(|interval| pace(interval, slot).is_some()).count());
    let most = counts.into_iter().max().filter(|&most| most > 0)?;
    SLOTS.into_iter().zip(counts).find(|(_, count)| count * 20 >= most * 19).map(|(slot, _)| slot)
}
