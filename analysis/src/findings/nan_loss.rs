//! Training whose loss is no longer a number.

use super::rule::*;
use crate::progress::Divergence;
use serde_json::Value;
use trainmeter_proto::json;
use trainmeter_proto::metrics::{is_training_loss, is_validation_loss};

pub const RULE: Rule = Rule {
    kind: FindingKind::NAN_LOSS,
    next_step: "Do not trust the speed, since GPUs draw less power on NaNs; check the learning rate and the precision.",
    find: |facts| Vec::from_iter(in_the_log(facts).or_else(|| nan_in_files(facts))),
};

fn in_the_log(facts: &Facts<'_>) -> Option<Finding> {
    let Divergence { since_step, sign, .. } = facts.progress.divergence.as_ref()?;
    let steps = &facts.result.steps;
    let wasted_steps = steps.last.zip(*since_step).map(|(last, since)| last.saturating_sub(since) as f64);
    let wasted_s = wasted_steps.zip(steps.time_s.as_ref()).map(|(steps, times)| steps * times.p50);
    let since = since_step.map_or("up to its last report".into(), |step| format!("since step {step}"));
    let finding = finding("job", format!("{sign} {since}"), json!({"first_step": since_step}));
    Some(Finding { cost: wasted_s.and_then(|seconds| facts.cost(seconds)), ..finding })
}

/// A result file's `NaN` is kept as text.
fn nan_in_files(facts: &Facts<'_>) -> Option<Finding> {
    let is_nan = |value: &Value| {
        let latest = value.as_array().and_then(|history| history.last()).unwrap_or(value);
        json::scalar(latest).is_some_and(|number| !number.is_finite())
    };
    let leaves = json::leaves(&facts.result.metrics);
    let losses = |is_of_kind: fn(&str) -> bool| leaves.iter().filter(move |(name, _)| is_of_kind(name));
    let (name, _) = match losses(is_training_loss).next() {
        Some(_) => losses(is_training_loss).find(|(_, value)| is_nan(value))?,
        None => losses(is_validation_loss)
            .next()
            .filter(|_| losses(is_validation_loss).all(|(_, value)| is_nan(value)))?,
    };
    let message = format!("the {name} in the job's result is not a finite number");
    Some(finding("job", message, json!({"first_step": null})))
}
