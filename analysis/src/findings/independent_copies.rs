//! Ranks that each ran the benchmark alone.

use super::rule::*;
use trainmeter_proto::FactKind;

pub const RULE: Rule = Rule {
    kind: FindingKind::new("independent_copies"),
    next_step: "Build the benchmark with MPI, so that the ranks work together.",
    find: |facts| Vec::from_iter(copies(facts)),
};

fn copies(facts: &Facts<'_>) -> Option<Finding> {
    let (source, steps) = facts.progress.leader()?;
    let ranks = steps.ranks;
    let message = format!("{ranks} ranks each ran the benchmark by itself; the figures are one copy's");
    (ranks > 1 && facts.log.number_of(source, FactKind::Processes) == Some(1.0))
        .then(|| finding(source, message, json!({"ranks": ranks})))
}
