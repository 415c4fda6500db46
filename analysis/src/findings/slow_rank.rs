//! A rank that keeps taking longer over its own work than its peers do.

use super::rule::*;
use super::stragglers::{self, Straggler};

pub const RULE: Rule = Rule {
    kind: FindingKind::new("slow_rank"),
    next_step: "Run again without its node. If the same rank is slow elsewhere, it has more to do than the others.",
    find,
};

fn find(facts: &Facts<'_>) -> Vec<Finding> {
    let step_s = facts.step_s;
    let describe = |Straggler { rank, work_s, usual_s, steps, span }: Straggler<'_>| {
        let (result, excess) = (&rank.result, work_s / usual_s - 1.0);
        let when = match span {
            None => String::new(),
            Some((first, None)) => format!(" since about step {first}"),
            Some((first, Some(end))) => format!(" from about step {first} to {end}"),
        };
        let message = format!(
            "{} is {} slower than its peers{when}: it computes for {} a step, and they for {}",
            result.place.title(),
            percent(excess),
            duration(work_s),
            duration(usual_s)
        );
        let evidence = json!({"group": result.group, "compute_s": work_s, "peers_compute_s": usual_s, "excess": excess, "steps": steps as u64, "first_step": span.map(|(first, _)| first)});
        let cost = facts.cost_of_share((work_s - usual_s) / step_s.max(work_s) * steps / result.steps as f64);
        Finding { cost, ..of_rank(&result.place, message, evidence) }
    };
    facts.ranks.0.values().flat_map(|group| stragglers::among(group, step_s)).map(describe).collect()
}
