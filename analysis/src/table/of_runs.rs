//! The table of runs that are already in a store.

use super::{Table, TableRow, Trial};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use trainmeter_model::matrix::{CASE_LABEL, REPEAT_LABEL, SERIES_LABEL};
use trainmeter_model::{RunResult, RunSummary, key_of_label, natural_order, plain_text};

/// Of a series' case that was run again, only the latest counts. `runs` are oldest first.
pub fn keep_latest_of_each_case(runs: &mut Vec<RunSummary>) {
    let case =
        |run: &RunSummary| Some((run.labels.get(SERIES_LABEL)?.clone(), run.labels.get(CASE_LABEL)?.clone()));
    let latest = HashMap::<_, _>::from_iter(runs.iter().filter_map(|run| Some((case(run)?, run.id.clone()))));
    runs.retain(|run| case(run).is_none_or(|case| latest[&case] == run.id));
}

/// The labels that differ among these runs, other than those which only count them.
fn varying<'a>(runs: impl Iterator<Item = &'a RunSummary> + Clone) -> BTreeSet<&'a String> {
    let keys = BTreeSet::from_iter(runs.clone().flat_map(|run| run.labels.keys()));
    let varies = |key: &&String| BTreeSet::from_iter(runs.clone().map(|run| run.labels.get(*key))).len() > 1;
    keys.into_iter()
        .filter(|key| ![CASE_LABEL, REPEAT_LABEL, SERIES_LABEL].contains(&key.as_str()))
        .filter(varies)
        .collect()
}

/// `by` has the keys that make a row. With none, those are the labels that vary.
pub fn of_runs(results: &[RunResult], by: &[String], unit: Option<&str>) -> Table {
    let runs = Vec::from_iter(results.iter().map(RunSummary::of));
    let keys = if by.is_empty() {
        varying(runs.iter()).into_iter().map(|label| key_of_label(label)).collect()
    } else {
        by.to_vec()
    };
    let values = |run: &RunSummary| Vec::from_iter(keys.iter().map(|key| plain_text(&run.value(key))));
    // Where each setting has a name of its own, the names do not keep the rows from being compared.
    let mut by_setting = BTreeMap::<_, Vec<_>>::new();
    runs.iter().for_each(|run| by_setting.entry(values(run)).or_default().push(run));
    let has_names = by_setting.values().any(|own| own.iter().any(|run| run.name != own[0].name));
    let trials = runs.iter().zip(results).map(|(run, result)| Trial {
        name: if has_names { run.name.clone() } else { String::new() },
        parameters: keys.iter().cloned().zip(values(run)).collect(),
        nodes: Vec::new(),
        has_succeeded: run.is_good(),
        gpus: None,
        result: Some(result),
    });
    let mut trials = Vec::from_iter(trials);
    trials.sort_by(|a, b| {
        let values = a.parameters.iter().zip(&b.parameters).map(|((_, a), (_, b))| natural_order(a, b));
        values.fold(a.name.cmp(&b.name), std::cmp::Ordering::then)
    });
    let mut table = super::table(&trials, unit);
    let mixed = BTreeSet::from_iter(by_setting.values().flat_map(|own| varying(own.iter().copied())));
    table.notes.extend(
        mixed
            .iter()
            .map(|key| format!("a row has runs that differ in `{key}`; add it to --by to tell them apart")),
    );
    let commands = |row: &TableRow| {
        BTreeSet::from_iter(results.iter().filter(|run| row.runs.contains(&run.id)).map(|run| &run.command))
            .len()
    };
    let are_trials = runs.iter().all(|run| run.labels.contains_key(CASE_LABEL));
    if mixed.is_empty() && !are_trials && table.rows.iter().any(|row| commands(row) > 1) {
        table
            .notes
            .push("a row has runs of different commands; `trainmeter edit --label` tells them apart".into());
    }
    table
}
