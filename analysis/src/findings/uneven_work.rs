//! Steps that wait for a different rank each time, as they do when sequences differ in length.

use super::rule::*;
use super::stragglers::{self, LEAST_STEPS};
use crate::progress::median;
use crate::ranks::ComparedRank;

pub const RULE: Rule = Rule {
    kind: FindingKind::new("uneven_work"),
    next_step: "Give the ranks batches of like cost: group or pack sequences by length. No machine is at fault.",
    find: |facts| {
        let uneven = facts.ranks.0.iter().filter_map(|(name, group)| uneven(name, group, facts));
        Vec::from_iter(uneven.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, finding)| finding))
    },
};

const LEAST_EXCESS: f64 = 0.15;
const LEAST_EXCESS_S: f64 = 0.005;
const LEAST_SHARE_OF_THE_STEP: f64 = 0.08;

/// With the seconds that it costs in a step.
fn uneven(name: &str, group: &[ComparedRank<'_>], facts: &Facts<'_>) -> Option<(f64, Finding)> {
    let whole = facts
        .rank_table
        .together
        .iter()
        .filter(|((_, group_name), step)| group_name == name && step.ranks == group.len());
    let steps = Vec::from_iter(whole.map(|(_, step)| (step.sum_s / step.ranks as f64, step.most_s)));
    let mean_s = median(steps.iter().map(|(mean_s, _)| *mean_s).collect())
        .filter(|_| steps.len() as f64 >= LEAST_STEPS)?;
    let lag_s = median(steps.iter().map(|(mean_s, most_s)| most_s - mean_s).collect())?;
    let step_s = facts.step_s;
    let is_uneven = lag_s > (LEAST_EXCESS * mean_s).max(LEAST_EXCESS_S).max(LEAST_SHARE_OF_THE_STEP * step_s);
    // A rank that is always the last has a finding of its own.
    let explained_s =
        stragglers::among(group, step_s).iter().map(|slow| slow.work_s - slow.usual_s).fold(0.0, f64::max);
    let message = format!(
        "in each step the slowest rank computes {} longer than the mean, and it is a different rank each time, as with sequences of uneven length",
        percent(lag_s / mean_s)
    );
    let evidence = json!({"group": Some(name).filter(|name| !name.is_empty()), "compute_s": mean_s, "slowest_compute_s": mean_s + lag_s, "steps": steps.len()});
    let cost = facts.cost_of_share(lag_s / step_s.max(mean_s + lag_s));
    (is_uneven && explained_s < lag_s / 2.0)
        .then(|| (lag_s, Finding { cost, ..finding("job", message, evidence) }))
}
