//! A group of ranks, such as a pipeline's last stage, that has more work than the other groups.

use super::rule::*;
use super::stragglers::LEAST_STEPS;
use crate::progress::median;

pub const RULE: Rule = Rule {
    kind: FindingKind::new("uneven_stages"),
    next_step: "Move layers from that stage to the others. The last stage also computes the loss, so it needs fewer.",
    find: |facts| Vec::from_iter(heaviest(facts)),
};

const LEAST_EXCESS: f64 = 0.15;
const LEAST_SHARE_OF_THE_STEP: f64 = 0.05;

fn heaviest(facts: &Facts<'_>) -> Option<Finding> {
    let mut groups = Vec::from_iter(facts.ranks.0.iter().filter(|(name, _)| !name.is_empty()).filter_map(
        |(name, ranks)| {
            let timed = ranks.iter().filter(|rank| rank.result.steps as f64 >= LEAST_STEPS);
            let work_s = median(timed.map(|rank| rank.usually(|stretch| stretch.work_s)).collect())?;
            (work_s > 0.0).then_some((name, ranks, work_s))
        },
    ));
    groups.sort_by(|a, b| a.2.total_cmp(&b.2));
    let mean_s = groups.iter().map(|(.., work_s)| work_s).sum::<f64>() / groups.len() as f64;
    let ((name, ranks, work_s), others) = groups.split_last()?;
    let usual_s = median(others.iter().map(|(.., work_s)| *work_s).collect())?;
    let (excess, share) = (work_s / usual_s - 1.0, (work_s - mean_s) / facts.step_s);
    let first_rank = ranks.iter().filter_map(|rank| rank.result.place.rank).min();
    let message = format!(
        "the ranks of group {name} compute for {} a step, {} longer than the other groups, which wait for them",
        duration(*work_s),
        percent(excess)
    );
    let evidence = json!({"group": name, "ranks": ranks.len(), "first_rank": first_rank, "compute_s": work_s, "others_compute_s": usual_s});
    (excess > LEAST_EXCESS && share > LEAST_SHARE_OF_THE_STEP).then(|| Finding {
        cost: facts.cost_of_share(share),
        ..finding(&format!("group {name}"), message, evidence)
    })
}
