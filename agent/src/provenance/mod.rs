//! Finds out where a job came from, beside the job and without running any of its code.

mod git;
mod versions;

use crate::delivery::Spool;
use crate::host::{JobProcesses, Supervisor, is_time_to_look};
use crate::stop::{Stop, Woken};
use nix::unistd::{User, geteuid};
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use trainmeter_proto::{Kind, Provenance};
use trainmeter_supervisor::monotonic_ns;
use versions::Places;

const TICK: Duration = Duration::from_secs(1);
/// A job that has loaded a framework has loaded CUDA and NCCL too within so many ticks.
const TICKS_TO_LOAD: usize = 120;
/// A job's ranks and data loaders all have the same libraries.
const MOST_PROCESSES: usize = 8;

pub struct Search {
    command: Vec<String>,
    user: Option<String>,
    is_in_a_pod: bool,
    /// Thousands of agents must not all go through one checkout on a shared file system.
    asks_git: bool,
    supervisor: Supervisor,
}

impl Search {
    pub fn new(
        command: &[String],
        environment: &BTreeMap<String, String>,
        rank: u32,
        supervisor: Supervisor,
    ) -> Self {
        let mut names =
            ["SLURM_JOB_USER", "USER", "LOGNAME"].into_iter().filter_map(|name| environment.get(name));
        Self {
            command: command.into(),
            user: names.find(|name| !name.is_empty()).cloned(),
            is_in_a_pod: environment.contains_key("TRAINMETER_POD_UID"),
            asks_git: rank == 0,
            supervisor,
        }
    }

    pub fn run(self, spool: &Spool, stop: &Stop) {
        let record = |news: Provenance| {
            if news != Provenance::default() {
                spool.record(monotonic_ns(), Kind::Provenance(news));
            }
        };
        // A pod's user is its image's, and not whoever started it.
        let user = || self.user.clone().or_else(|| Some(User::from_uid(geteuid()).ok()??.name));
        let mut places = Places::of_command(&self.command);
        let mut known = places.versions();
        record(Provenance {
            user: (!self.is_in_a_pod).then(user).flatten(),
            versions: known.clone(),
            ..Provenance::default()
        });
        if self.asks_git {
            git::describe(&self.command, stop, record);
        }
        let (mut job, mut loaded_at) =
            (JobProcesses::new(Path::new("/"), self.supervisor, std::process::id()), None);
        for round in 1.. {
            if loaded_at.is_some_and(|at| round > at + TICKS_TO_LOAD) || stop.wait(None, TICK) == Woken::Stop
            {
                return;
            }
            if !is_time_to_look(round) {
                continue;
            }
            // The newest, since a launcher may have another Python than its ranks.
            let pids = Vec::from_iter(job.pids().into_iter().rev().take(MOST_PROCESSES));
            if places.add_mapped(pids.iter().filter_map(|&pid| job.file(pid, "maps"))) {
                loaded_at.get_or_insert(round);
                let versions = places.versions();
                if versions != std::mem::replace(&mut known, versions.clone()) {
                    record(Provenance { versions, ..Provenance::default() });
                }
            }
        }
    }
}
