//! A fabric on which nccl-tests got wrong sums.

use super::rule::*;
use trainmeter_model::NCCL_TESTS;
use trainmeter_proto::fact::Value;
use trainmeter_proto::{Collective, FactKind};

pub const RULE: Rule = Rule {
    kind: FindingKind::WRONG_VALUES,
    next_step: "Do not train on these nodes: test them in pairs to find the faulty GPU or link.",
    find: |facts| Vec::from_iter(wrong_values(facts)),
};

fn wrong_values(facts: &Facts<'_>) -> Option<Finding> {
    // The closing line counts wrong values too.
    let closing = facts.log.facts.get(&(NCCL_TESTS.into(), FactKind::Metric, "out_of_bounds_values".into()));
    let out_of_bounds = matches!(closing, Some(Value::Number(count)) if *count > 0.0);
    let is_wrong = |row: &&Collective| {
        [row.out_of_place, row.in_place].iter().flatten().any(|timing| timing.wrong > Some(0.0))
    };
    let sizes = Vec::from_iter(
        facts.log.collectives.iter().filter(is_wrong).take(8).map(|row| row.size_bytes.to_string()),
    );
    let place = match &sizes[..] {
        [] if out_of_bounds => String::new(),
        [] => return None,
        _ => format!(" for messages of {} bytes", sizes.join(", ")),
    };
    let message = format!("nccl-tests got wrong values{place}: the fabric corrupts data, whatever its speed");
    Some(finding(NCCL_TESTS, message, json!({"sizes_bytes": sizes})))
}
