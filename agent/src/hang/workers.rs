//! Picks out, among a job's processes, those that train: its ranks, and not their launcher or their helpers.

use crate::host::JobProcesses;
use std::collections::BTreeMap;
use trainmeter_proto::Rank;

/// A rank's variable, that of its place on the node, and that of the node's count. Inner launchers come first.
const RANK_VARIABLES: [[&str; 3]; 5] = [
    ["RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    ["LOCAL_RANK", "LOCAL_RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"],
];
/// Programs and modules that start ranks or serve them.
const NO_RANKS: [&str; 10] = [
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "deepspeed",
    "deepspeed.launcher.launch",
    "horovodrun",
    "tensorboard",
    "trainmeter",
    "trainmeter-agent",
];
const HELPERS: [&str; 3] =
    ["multiprocessing.resource_tracker", "multiprocessing.forkserver", "compile_worker"];
/// The starts of the titles that Ray's own processes take.
const RAYS_TITLES: [&str; 5] =
    ["ray::IDLE", "ray::JobSupervisor", "ray::DashboardAgent", "ray::RuntimeEnvAgent", "ray-dashboard"];

#[derive(Clone, Default)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub command: Vec<String>,
    pub is_python: bool,
    pub rank: Option<Rank>,
}

impl Process {
    pub fn read(job: &JobProcesses, pid: u32) -> Option<Self> {
        let command = Vec::from_iter(job.file(pid, "cmdline")?.split_terminator('\0').map(str::to_owned));
        let environment = job.file(pid, "environ").unwrap_or_default();
        let number = |name: &str| -> Option<u32> {
            environment
                .split('\0')
                .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))?
                .parse()
                .ok()
        };
        let rank = RANK_VARIABLES.iter().find_map(|&[name, local, count]| {
            let rank = number(name).filter(|_| match name {
                // A batch script is task 0, and so is all that it starts.
                "SLURM_PROCID" => number("SLURM_STEP_NUM_TASKS") > Some(1),
                // Lightning sets no other, and on the first node it is the rank.
                "LOCAL_RANK" => number("NODE_RANK") == Some(0) && number("OMPI_COMM_WORLD_RANK").is_none(),
                _ => true,
            })?;
            Some(Rank {
                rank,
                pid: Some(pid),
                local_rank: number(local),
                local_ranks: number(count),
                ..Rank::default()
            })
        });
        // A zombie has no command.
        let program = job.program(pid).unwrap_or(command.first()?.clone());
        Some(Self {
            pid,
            parent: job.stat(pid)?.parent,
            is_python: file_name(&program).starts_with("python"),
            command,
            rank,
        })
    }

    fn is_rays_own(&self) -> bool {
        let mut opening = self.command.iter().take(3);
        opening.any(|word| {
            word.contains("-packages/ray/")
                || word.ends_with("/bin/ray")
                || RAYS_TITLES.iter().any(|title| word.starts_with(title))
        })
    }

    fn is_launcher_or_helper(&self) -> bool {
        let mut opening = self.command.iter().take(4).take_while(|word| !word.starts_with("--"));
        self.is_rays_own()
            || opening.any(|word| {
                NO_RANKS.contains(&file_name(word)) || HELPERS.iter().any(|helper| word.contains(helper))
            })
    }

    pub fn rank_number(&self) -> Option<u32> {
        self.rank.as_ref().map(|rank| rank.rank)
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Where no process is Python, those that have no children.
pub fn workers(
    all: &BTreeMap<u32, Process>,
    has_framework: impl Fn(u32) -> bool,
    has_collectives: impl Fn(u32) -> bool,
) -> Vec<Process> {
    let has_collectives = &has_collectives;
    let ancestors = |process: &Process| {
        std::iter::successors(all.get(&process.parent), |above| all.get(&above.parent)).take(all.len())
    };
    let is_python_worker = |process: &Process| process.is_python && !process.is_launcher_or_helper();
    // A data loader's worker is a fork of its rank, or else was started by a rank that has the framework.
    let serves = |process: &Process, above: &Process| {
        let is_alike = is_python_worker(above) && above.rank_number() == process.rank_number();
        is_alike
            && (above.command == process.command
                || (above.rank.is_some() && has_framework(above.pid))
                || has_collectives(above.pid))
    };
    let is_helper = |process: &Process| {
        ancestors(process).any(|above| serves(process, above)) && !has_collectives(process.pid)
    };
    let mut found = Vec::from_iter(
        all.values().filter(|process| is_python_worker(process) && !is_helper(process)).cloned(),
    );
    // What is left above a worker of the same rank is a script that starts it, as with `mp.spawn`.
    let starters = Vec::from_iter(found.iter().flat_map(|process| {
        let starts = move |above: &&Process| {
            above.rank_number() == process.rank_number()
                && !has_collectives(above.pid)
                && (above.rank.is_some() || has_collectives(process.pid))
        };
        ancestors(process).filter(starts).map(|above| above.pid)
    }));
    found.retain(|process| !starters.contains(&process.pid));
    // Lightning's rank 0 is the script that starts the others.
    let second = found.iter().find(|process| {
        process.rank_number() == Some(1) && found.iter().all(|other| other.rank_number() != Some(0))
    });
    if let Some((parent, rank)) = second.and_then(|second| Some((second.parent, second.rank.clone()?)))
        && let Some(first) = found.iter_mut().find(|process| process.pid == parent && process.rank.is_none())
    {
        first.rank = Some(Rank { rank: 0, pid: Some(parent), local_rank: Some(0), ..rank });
    }
    if found.is_empty() {
        let is_leaf = |process: &&Process| {
            !process.is_launcher_or_helper() && all.values().all(|other| other.parent != process.pid)
        };
        found.extend(all.values().filter(is_leaf).cloned());
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each worker's pid and rank. A process is its parent, its rank and its command; pids count from 1.
    fn found(table: &[(u32, Option<u32>, &str)], in_groups: &[u32]) -> Vec<(u32, Option<u32>)> {
        let process = |(&(parent, rank, command), pid): (&(u32, Option<u32>, &str), u32)| {
            let (is_python, rank) =
                (command.starts_with("python"), rank.map(|rank| Rank { rank, ..Rank::default() }));
            (
                pid,
                Process {
                    pid,
                    parent,
                    command: command.split(' ').map(str::to_owned).collect(),
                    is_python,
                    rank,
                },
            )
        };
        let all: BTreeMap<_, _> = table.iter().zip(1..).map(process).collect();
        let found = workers(&all, |pid| all[&pid].command[1] != "wrap.py", |pid| in_groups.contains(&pid));
        found.iter().map(|worker| (worker.pid, worker.rank_number())).collect()
    }

    #[test]
    fn a_pods_launcher_wrappers_and_loaders_are_no_ranks() {
        let table = [
            (0, Some(0), "python /bin/torchrun wrap.py"),
            (1, Some(0), "python wrap.py"),
            (2, Some(0), "python train.py"),
            (3, Some(0), "python train.py"),
            (3, Some(0), "python -c spawn_main"),
            (1, Some(1), "python train.py --strategy deepspeed"),
            (6, Some(1), "cc1plus kernel.cpp"),
        ];
        assert_eq!(found(&table, &[]), [(3, Some(0)), (6, Some(1))]);
    }

    #[test]
    fn rays_services_are_no_ranks() {
        let table = [
            (0, None, "python /env/bin/ray start --block"),
            (1, None, "python -u /env/lib/python3.12/site-packages/ray/_private/log_monitor.py"),
            (1, None, "python ray::IDLE"),
            (1, None, "python ray::RayTrainWorker"),
        ];
        assert_eq!(found(&table, &[]), [(4, None)]);
    }

    #[test]
    fn ranks_that_a_script_starts_itself_are_found() {
        let forked = [
            (0, None, "python a.py"),
            (1, None, "python a.py"),
            (1, None, "python a.py"),
            (3, None, "python a.py"),
        ];
        assert_eq!(found(&forked, &[2, 3]), [(2, None), (3, None)]);
        let lightning = [(0, None, "python a.py"), (1, Some(1), "python a.py"), (1, None, "python a.py")];
        assert_eq!(found(&lightning, &[1, 2]), [(1, Some(0)), (2, Some(1))]);
    }
}
