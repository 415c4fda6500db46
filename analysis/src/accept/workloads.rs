//! Sorts runs into those that did like work, and those by the nodes that they were on.

use indexmap::IndexMap;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::RunResult;
use trainmeter_model::matrix::{CASE_LABEL, REPEAT_LABEL, SERIES_LABEL, sets_the_work};
use trainmeter_model::text::plural;

/// With one of these, mpirun and its like start ranks on other machines.
const HOST_FLAGS: [&str; 8] =
    ["-H", "-host", "--host", "-hosts", "-hostfile", "--hostfile", "-machinefile", "-f"];

pub struct Workload<'a> {
    /// Such as `allreduce size=8G on pairs`.
    pub title: String,
    /// By their nodes, and oldest first.
    pub groups: BTreeMap<Vec<String>, Vec<&'a RunResult>>,
}

/// Whether its only agent was around a launcher whose ranks may have been elsewhere.
fn may_have_run_elsewhere(run: &RunResult) -> bool {
    let names_hosts =
        run.command.iter().any(|word| HOST_FLAGS.contains(&word.split('=').next().unwrap_or("")));
    run.attempts.iter().all(|attempt| attempt.member.is_launcher())
        && (names_hosts || run.provenance.slurm_job.is_some())
}

/// A label may rename the only node, or add nodes that had no agent, but it never hides one that had.
fn nodes_of(run: &RunResult) -> Result<Vec<String>, String> {
    let (seen, labelled) = (run.nodes(), run.labelled_nodes());
    let is_renamed = seen.len() == 1 && labelled.len() == 1;
    let is_unsure = may_have_run_elsewhere(run) && labelled.is_empty() && run.logged_nodes.is_empty();
    if seen.is_empty() || is_unsure {
        return Err(format!(
            "{0} is left out, since its nodes are not known; `trainmeter edit {0} --label nodes=A,B` names them",
            run.id
        ));
    }
    Ok(Vec::from_iter(if is_renamed || seen.is_subset(&labelled) { labelled } else { seen }))
}

/// The name under which the run's agent knew one of its `nodes`.
pub fn as_seen<'a>(run: &'a RunResult, nodes: &[String], node: &'a str) -> &'a str {
    match Vec::from_iter(run.nodes_of_agents())[..] {
        [only] if nodes.len() == 1 && !may_have_run_elsewhere(run) => only,
        _ => node,
    }
}

type Placed<'a> = (Vec<String>, &'a RunResult);

/// The labels that say what work was done, and not where or when. One node has had several values of such a label,
/// and several nodes the same one.
fn settings<'a>(runs: &[Placed<'a>]) -> BTreeSet<&'a String> {
    let mut groups = BTreeMap::<&String, BTreeMap<&String, BTreeSet<&Vec<String>>>>::new();
    for (nodes, run) in runs {
        run.labels.iter().for_each(|(key, value)| {
            _ = groups.entry(key).or_default().entry(value).or_default().insert(nodes)
        });
    }
    let is_a_setting = |(key, by_value): &(&String, BTreeMap<_, BTreeSet<_>>)| {
        let all = Vec::from_iter(by_value.values().flatten());
        let has_had_several =
            BTreeSet::from_iter(&all).len() < all.len() || (by_value.len() > 1 && sets_the_work(key));
        ![CASE_LABEL, REPEAT_LABEL, SERIES_LABEL].contains(&key.as_str())
            && has_had_several
            && all.len() > by_value.len()
    };
    groups.into_iter().filter(is_a_setting).map(|(key, _)| key).collect()
}

/// Also returns why any run is left out.
pub fn of<'a>(runs: &[&'a RunResult]) -> (Vec<Workload<'a>>, Vec<String>) {
    let (mut names, mut left_out) = (IndexMap::<_, Vec<Placed<'a>>>::new(), Vec::new());
    for run in runs {
        match nodes_of(run) {
            Ok(nodes) => names.entry((&run.name, nodes.len())).or_default().push((nodes, run)),
            Err(reason) => left_out.push(reason),
        }
    }
    let mut workloads = IndexMap::<String, BTreeMap<_, Vec<_>>>::new();
    for ((name, size), runs) in names {
        let keys = settings(&runs);
        for (nodes, run) in runs {
            let values = String::from_iter(
                keys.iter().filter_map(|key| Some(format!(" {key}={}", run.labels.get(*key)?))),
            );
            let title = format!("{name}{values} on {}", plural(size, "node"));
            workloads.entry(title).or_default().entry(nodes).or_default().push(run);
        }
    }
    (workloads.into_iter().map(|(title, groups)| Workload { title, groups }).collect(), left_out)
}
