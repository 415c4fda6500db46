//! What the job's own steps and output show.

use super::{Facts, percent};
use crate::progress::median;
use crate::result::Finding;
use crate::summary::duration;
use serde_json::json;
use std::collections::BTreeSet;

const LEAST_STALLS: usize = 3;
const LEAST_STALLED_SHARE: f64 = 0.02;
/// So many of the distances between stalls must be so near the usual one.
const REGULAR_SHARE: f64 = 0.75;
const REGULAR_WITHIN: f64 = 0.1;

pub fn find(facts: &Facts<'_>) -> Vec<Finding> {
    [nan_loss(facts), periodic_stalls(facts), drift(facts), sockets(facts)].into_iter().flatten().collect()
}

fn nan_loss(facts: &Facts<'_>) -> Option<Finding> {
    let (since, steps) = (facts.report.course.nan_since?, &facts.result.steps);
    let wasted_s = steps
        .last
        .zip(steps.time_s.as_ref())
        .map(|(last, times)| last.saturating_sub(since) as f64 * times.p50);
    let finding = Finding::new(
        "nan_loss",
        "job",
        format!("the loss has not been a finite number since step {since}"),
        json!({"first_step": since}),
    );
    Some(Finding { cost: wasted_s.and_then(|seconds| facts.cost(seconds)), ..finding })
}

fn periodic_stalls(facts: &Facts<'_>) -> Option<Finding> {
    // A hiccup between the long ones must not hide their rhythm.
    let all = &facts.report.course.stalls;
    let mut lengths = Vec::from_iter(all.iter().map(|stall| stall.seconds));
    lengths.sort_by(|a, b| b.total_cmp(a));
    let least_s = lengths.get(LEAST_STALLS - 1)? / 3.0;
    let stalls = Vec::from_iter(all.iter().filter(|stall| stall.seconds >= least_s));
    let distances =
        Vec::from_iter(stalls.windows(2).map(|pair| pair[1].step.saturating_sub(pair[0].step) as f64));
    let (period, lost_s) =
        (median(distances.clone())?, stalls.iter().map(|stall| stall.seconds).sum::<f64>());
    let regular =
        distances.iter().filter(|distance| (*distance / period - 1.0).abs() <= REGULAR_WITHIN).count();
    let goodput = facts.result.goodput.as_ref()?;
    if (regular as f64) < REGULAR_SHARE * distances.len() as f64
        || lost_s < LEAST_STALLED_SHARE * (goodput.training_s + goodput.stalls_s)
    {
        return None;
    }
    let each_s = lost_s / stalls.len() as f64;
    let message = format!(
        "the job stalls for about {} every {period} steps, first at step {}",
        duration(each_s),
        stalls[0].step
    );
    let evidence = json!({"stalls": stalls.len(), "period_steps": period, "each_s": each_s, "first_step": stalls[0].step});
    Some(Finding { cost: facts.cost(lost_s), ..Finding::new("periodic_stalls", "job", message, evidence) })
}

fn drift(facts: &Facts<'_>) -> Option<Finding> {
    // In a job that still runs, a rise is its warm-up.
    let change = facts.report.course.drift.filter(|&change| change < 0.0 || facts.result.live.is_none())?;
    let message = format!(
        "the speed {} by {} after the warm-up, so the figure is only a mean",
        if change > 0.0 { "rose" } else { "fell" },
        percent(change.abs())
    );
    let source = facts.result.throughput.first().map_or("job", |entry| &entry.source);
    // Against its early speed, for a decline that is even.
    let cost = facts.cost(-change / 2.0 * facts.span_s()).filter(|_| change < 0.0);
    Some(Finding { cost, ..Finding::new("not_steady", source, message, json!({"change": change})) })
}

/// On one node NCCL names a network, and does not use it.
fn sockets(facts: &Facts<'_>) -> Option<Finding> {
    let (uses, gpus) = (&facts.report.nccl_sockets, &facts.result.gpus);
    let nodes = BTreeSet::from_iter(gpus.iter().map(|gpu| &gpu.node));
    let line = uses.get("channel").or(uses.get("network").filter(|_| nodes.len() > 1))?;
    let message =
        "NCCL connects the nodes by TCP sockets and not by RDMA, which is usually several times slower"
            .into();
    Some(Finding::new("nccl_sockets", "job", message, json!({"line": line})))
}
