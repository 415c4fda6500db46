//! Garbage collections that the ranks do in different steps, so that all wait for each.

use super::rule::*;

pub const RULE: Rule = Rule {
    kind: FindingKind::new("unsynced_gc"),
    next_step: "Call gc.disable(), and gc.collect() in the same step on every rank.",
    find: |facts| Vec::from_iter(unsynced(facts)),
};

const LEAST_COLLECTIONS: u32 = 5;
const LEAST_SHARE: f64 = 0.03;

fn unsynced(facts: &Facts<'_>) -> Option<Finding> {
    let (ranks, waited_s) = (facts.ranks.all(), facts.rank_table.collecting_s());
    let worst = ranks.clone().max_by(|a, b| a.state.collections.1.total_cmp(&b.state.collections.1))?;
    let (count, sum_s) = ranks.clone().fold((0u32, 0.0), |(count, sum_s), rank| {
        (count.saturating_add(rank.state.collections.0), sum_s + rank.state.collections.1)
    });
    // If all collected in the same steps, the job would lose what one rank does.
    let own_s = sum_s / ranks.count() as f64;
    let steps = worst.state.steps as f64;
    let share = (waited_s - own_s) / (facts.step_s * steps).max(worst.state.parts_s.iter().flatten().sum());
    let message = format!(
        "the ranks collect garbage in different steps, so the job has waited {} for what takes each rank {}; {} collects most",
        duration(waited_s),
        duration(own_s),
        worst.result.place.title()
    );
    let evidence = json!({"collections": count, "waited_s": waited_s, "each_rank_s": own_s});
    (count >= LEAST_COLLECTIONS && share > LEAST_SHARE && waited_s > 1.5 * own_s).then(|| Finding {
        cost: facts.cost_of_share(share),
        subject: "job".into(),
        ..of_rank(&worst.result.place, message, evidence)
    })
}
