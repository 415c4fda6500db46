//! The lines of `show` that say what a run was and where it ran.

use crate::list::some_names;
use trainmeter_model::HostFigure::{self, *};
use trainmeter_model::RunResult;

const MOST_NODES: usize = 16;

fn joined(parts: impl IntoIterator<Item = Option<String>>) -> String {
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

/// Of the agent whose job used the most.
fn host(result: &RunResult) -> String {
    let most =
        |key: HostFigure| result.hosts.iter().filter_map(|host| host.figures.number(key)).reduce(f64::max);
    let gib = |bytes: f64| format!("{:.2} GiB", bytes / f64::from(1 << 30));
    let of = |limit: Option<String>| limit.map_or(String::new(), |limit| format!(" of {limit}"));
    let cpu = most(CpuCoresMean).map(|cores| {
        format!("{cores:.2}{} CPU cores", of(most(CpuLimitCores).map(|limit| limit.to_string())))
    });
    let memory = most(RssBytesMax)
        .map(|bytes| format!("up to {}{} of memory", gib(bytes), of(most(MemoryLimitBytes).map(gib))));
    let whose = (result.hosts.len() > 1).then(|| format!("the most of {} agents", result.hosts.len()));
    if cpu.is_none() && memory.is_none() { String::new() } else { joined([cpu, memory, whose]) }
}

/// Each with its title. A line may be empty.
pub fn of(result: &RunResult) -> Vec<(&'static str, String)> {
    let command = result.command.iter().map(|word| shlex::try_quote(word).unwrap_or(word.into()));
    let (origin, labels) =
        (&result.provenance, result.labels.iter().map(|(key, value)| Some(format!("{key}={value}"))));
    let tree = if origin.git_dirty == Some(true) { " with changes" } else { "" };
    let source = [
        origin.user.as_ref().map(|user| format!("user {user}")),
        origin.slurm_job.as_ref().map(|job| format!("Slurm job {job}")),
        origin.kubernetes_job.clone(),
        origin.git_commit.as_ref().map(|commit| format!("git commit {commit:.12}{tree}")),
    ];
    vec![
        ("host", host(result)),
        ("name", result.name.clone()),
        ("labels", joined(labels)),
        ("note", result.note.clone().unwrap_or_default()),
        ("baselines", if result.excluded { "it is kept out of them" } else { "" }.into()),
        ("command", format!("{:.2000}", Vec::from_iter(command).join(" "))),
        ("nodes", some_names(&Vec::from_iter(result.nodes()), MOST_NODES)),
        ("from", joined(source)),
        ("versions", joined(origin.versions.iter().map(|(name, version)| Some(format!("{name} {version}"))))),
    ]
}
