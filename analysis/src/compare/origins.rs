//! How runs differ in their labels and in where they came from.

use super::Difference;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::RunResult;
use trainmeter_model::matrix::{CASE_LABEL, REPEAT_LABEL};

type Values = BTreeMap<String, BTreeSet<String>>;

fn gather(runs: &[&RunResult], read: impl Fn(&RunResult) -> Vec<(String, String)>) -> Values {
    let mut values = Values::new();
    runs.iter()
        .flat_map(|run| read(run))
        .for_each(|(what, value)| _ = values.entry(what).or_default().insert(value));
    values
}

fn labels(run: &RunResult) -> Vec<(String, String)> {
    let own = run.labels.iter().filter(|(key, _)| ![CASE_LABEL, REPEAT_LABEL].contains(&key.as_str()));
    own.map(|(key, value)| (format!("label {key}"), value.clone())).collect()
}

fn provenance(run: &RunResult) -> Vec<(String, String)> {
    let nodes = run.nodes().into_iter().map(|node| ("node names".into(), node));
    nodes.chain(run.provenance.named()).collect()
}

pub fn differences(baseline: &[&RunResult], candidate: &[&RunResult]) -> Vec<Difference> {
    let between = |read: fn(&RunResult) -> Vec<(String, String)>| {
        let (before, after) = (gather(baseline, read), gather(candidate, read));
        let side = |values: &Values, what: &String| values.get(what).cloned().unwrap_or_default();
        let all = BTreeSet::from_iter(before.keys().chain(after.keys())).into_iter();
        let all = all.map(|what| Difference {
            what: what.clone(),
            baseline: side(&before, what),
            candidate: side(&after, what),
        });
        Vec::from_iter(all.filter(|one| !baseline.is_empty() && one.baseline != one.candidate))
    };
    // What one side has not recorded has not changed for that.
    let known =
        between(provenance).into_iter().filter(|one| !one.baseline.is_empty() && !one.candidate.is_empty());
    between(labels).into_iter().chain(known).collect()
}
