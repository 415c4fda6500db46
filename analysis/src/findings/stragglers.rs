//! Decides whether a rank is slower than its peers by more than chance.

use crate::progress::median;
use crate::ranks::{ComparedRank, Stretch};

/// Healthy ranks differ by a few percent.
const LEAST_EXCESS: f64 = 0.07;
const LEAST_EXCESS_S: f64 = 0.002;
const LEAST_SHARE_OF_THE_STEP: f64 = 0.03;
pub const LEAST_STEPS: f64 = 10.0;
const LEAST_STRETCHES: usize = 3;
/// The share of its stretches in which a slow rank must be slow.
const PERSISTENCE: f64 = 0.75;
/// A rank that is slow for only a part of the run must be so for a third of it, and by this much.
const LEAST_PASSING_EXCESS: f64 = 0.15;
const LEAST_PEERS_FOR_A_SPREAD: usize = 8;
/// From the median of absolute deviations to a standard deviation.
const TO_DEVIATION: f64 = 1.4826;

pub struct Straggler<'a> {
    pub rank: &'a ComparedRank<'a>,
    pub work_s: f64,
    pub usual_s: f64,
    pub steps: f64,
    /// Its first slow step and the first after those, unless it was slow all along.
    pub span: Option<(i64, Option<i64>)>,
}

fn excess(stretch: &Stretch) -> f64 {
    if stretch.usual_work_s > 0.0 { stretch.work_s / stretch.usual_work_s - 1.0 } else { 0.0 }
}

fn middle(stretches: &[Stretch], figure: impl Fn(&Stretch) -> f64) -> f64 {
    median(stretches.iter().map(figure).collect()).unwrap_or(0.0)
}

/// How much a rank's excess varies from one stretch to the next.
fn noise(stretches: &[Stretch]) -> f64 {
    let usual = middle(stretches, excess);
    TO_DEVIATION * middle(stretches, |stretch| (excess(stretch) - usual).abs())
}

fn steps(stretches: &[Stretch]) -> f64 {
    stretches.iter().map(|stretch| stretch.steps).sum()
}

/// The consecutive stretches in which it lags most clearly.
fn slowest_part(stretches: &[Stretch]) -> std::ops::Range<usize> {
    let (mut best, mut start, mut sum) = ((0.0, 0..0), 0, 0.0);
    for (index, stretch) in stretches.iter().enumerate() {
        // One hiccup must not outweigh the rest.
        sum += stretch.steps * (excess(stretch).min(LEAST_PASSING_EXCESS) - LEAST_PASSING_EXCESS / 2.0);
        if sum <= 0.0 {
            (start, sum) = (index + 1, 0.0);
        } else if sum > best.0 {
            best = (sum, start..index + 1);
        }
    }
    best.1
}

pub fn among<'a>(group: &'a [ComparedRank<'a>], step_s: f64) -> Vec<Straggler<'a>> {
    let of_all = |figure: &dyn Fn(&[Stretch]) -> f64| {
        median(group.iter().map(|rank| figure(&rank.stretches())).collect()).unwrap_or(0.0)
    };
    let usual_noise = of_all(&noise);
    let spread = TO_DEVIATION * of_all(&|stretches| middle(stretches, excess).abs());
    // The more ranks there are, the further the slowest lies by chance.
    let deviations = 1.5 + (2.0 * (group.len() as f64).ln()).sqrt();
    let by_spread = if group.len() >= LEAST_PEERS_FOR_A_SPREAD {
        (deviations * spread).min(LEAST_PASSING_EXCESS)
    } else {
        0.0
    };
    let is_slow = |part: &[Stretch], least: f64| {
        let (typical, count) = (middle(part, excess), part.len() as f64);
        // The error of a median, widened where few stretches tell the noise.
        let error = 1.25 * usual_noise.max(noise(part)) / count.sqrt() * (1.0 + 4.0 / count);
        let lag_s = middle(part, |stretch| stretch.work_s - stretch.usual_work_s);
        // A wait that cannot be seen passes for compute. The rank that is waited for is then no later than this one.
        let late_s = middle(part, |stretch| {
            stretch.work_s + stretch.data_s - stretch.usual_work_s - stretch.usual_data_s
        });
        let has_starved_peer = group.len() == 2
            && group
                .iter()
                .any(|rank| rank.usually(|stretch| stretch.data_s - stretch.usual_data_s) > lag_s / 2.0)
            && late_s < 1.5 * lag_s;
        part.len() >= LEAST_STRETCHES
            && steps(part) >= LEAST_STEPS
            && typical > least.max(by_spread).max(deviations * error)
            && part.iter().filter(|stretch| excess(stretch) > typical / 2.0).count() as f64
                >= PERSISTENCE * count
            && lag_s > LEAST_EXCESS_S.max(LEAST_SHARE_OF_THE_STEP * step_s)
            && !has_starved_peer
    };
    let judge = |rank: &'a ComparedRank<'a>| {
        let all = &rank.stretches()[..];
        let range = slowest_part(all);
        let part = &all[range.clone()];
        let is_passing = steps(part) < 0.9 * steps(all)
            && 3.0 * steps(part) >= steps(all)
            && is_slow(part, LEAST_PASSING_EXCESS);
        let (part, span) = match is_passing {
            true => (part, Some((part[0].first_step, all.get(range.end).map(|next| next.first_step)))),
            false => (Some(all).filter(|all| is_slow(all, LEAST_EXCESS))?, None),
        };
        let usual_s = middle(part, |stretch| stretch.usual_work_s);
        Some(Straggler {
            rank,
            work_s: usual_s * (1.0 + middle(part, excess)),
            usual_s,
            steps: steps(part),
            span,
        })
    };
    group.iter().filter_map(judge).collect()
}
