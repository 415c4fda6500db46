//! The recorder's thread that follows the job's processes while no step comes.

use super::pace::Counters;
use super::quiet::{Quiet, Usage};
use super::stacks;
use super::workers::{Process, workers};
use crate::delivery::Spool;
use crate::host::{JobProcesses, Supervisor, is_time_to_look};
use crate::pulse::Pulse;
use crate::stop::{Stop, Woken};
use crate::terminate::terminate;
use crate::user;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use trainmeter_model::hangs::{HangLimit, SHORTEST_HANG_S};
use trainmeter_proto::{Kind, ProcessStack, Rank, Standstill};
use trainmeter_supervisor::monotonic_ns;

const TICK: Duration = Duration::from_secs(1);
/// Stacks are read at this share of the limit, so that the finding has them from its start.
const EARLY_SHARE: f64 = 0.6;
/// Counters are read this many times within the limit.
const READINGS_IN_A_LIMIT: f64 = 8.0;
const LONGEST_BETWEEN_LOOKS_S: f64 = 300.0;
/// Other agents find the hang at about the same time, and their ranks' stacks say nothing once ours is gone.
const TIME_FOR_PEERS: Duration = Duration::from_secs(4);
const MOST_STACKS: usize = 64;
const FRAMEWORKS: [&str; 4] = ["libtorch", "jaxlib", "tensorflow", "libpaddle"];
/// In the names of the threads that a process group has.
const COLLECTIVES: [&str; 2] = ["gloo", "nccl"];

pub struct Watch {
    helper: Vec<OsString>,
    limit: HangLimit,
    terminates: bool,
    /// A member of a larger run may be idle until its launcher gives it work.
    has_peers: bool,
    supervisor: Supervisor,
    job: JobProcesses,
    processes: BTreeMap<u32, Process>,
    workers: Vec<Process>,
    has_framework: bool,
    /// The ranks that have been recorded, with their processes.
    told: BTreeSet<(u32, u32)>,
    first_rank: FirstRank,
    quiet: Quiet,
    last_look: Option<Look>,
}

#[derive(Clone, Copy)]
enum FirstRank {
    Unknown,
    Running {
        rank: u32,
        pid: u32,
    },
    /// The job steps, and has no ranks on this machine.
    Absent,
}

/// A reading of the stacks.
struct Look {
    at_s: f64,
    held_up: Vec<u32>,
    was_hung: bool,
}

fn now_s() -> f64 {
    monotonic_ns() as f64 / 1e9
}

impl Watch {
    pub fn new(
        helper: Vec<OsString>,
        limit: HangLimit,
        terminates: bool,
        has_peers: bool,
        supervisor: Supervisor,
    ) -> Self {
        let job = JobProcesses::new(Path::new("/"), supervisor, std::process::id());
        let (processes, workers, has_framework, told, quiet, last_look) = Default::default();
        Self {
            helper,
            limit,
            terminates,
            has_peers,
            supervisor,
            job,
            processes,
            workers,
            has_framework,
            told,
            first_rank: FirstRank::Unknown,
            quiet,
            last_look,
        }
    }

    pub fn run(mut self, spool: &Spool, stop: &Stop) {
        let (started_ns, mut last_step_ns) = (monotonic_ns(), None);
        let shortest_s = self.limit.0.unwrap_or(f64::MAX).min(SHORTEST_HANG_S);
        for round in 1.. {
            if stop.wait(None, TICK) == Woken::Stop {
                return;
            }
            let pulse = *spool.pulse();
            let has_stepped = pulse.last_step_ns != std::mem::replace(&mut last_step_ns, pulse.last_step_ns);
            if has_stepped {
                (self.quiet, self.last_look) = Default::default();
            }
            self.follow_first_rank(has_stepped, spool);
            let quiet_s = now_s() - pulse.last_step_ns.unwrap_or(started_ns) as f64 / 1e9;
            let is_due = quiet_s.min(now_s() - self.quiet.read_s) >= shortest_s / READINGS_IN_A_LIMIT;
            if spool.is_paused() || !(is_due || is_time_to_look(round)) {
                continue;
            }
            self.find_workers(spool);
            if is_due {
                let usages: Option<Vec<_>> = self.processes.keys().map(|&pid| self.usage(pid)).collect();
                // Where a process has just ended, the job is not idle.
                self.quiet.add(&usages.unwrap_or_default(), now_s());
                if self.look(&pulse, quiet_s, EARLY_SHARE * shortest_s, spool, stop) {
                    user::say("the job hangs, so --on-hang ends it");
                    if !self.has_peers || stop.wait(None, TIME_FOR_PEERS) != Woken::Stop {
                        terminate(self.supervisor, stop);
                    }
                    return;
                }
            }
        }
    }

    /// A pod whose sshd starts the ranks sees nothing else of its launcher's retry, and would time the wait as a step.
    fn follow_first_rank(&mut self, has_stepped: bool, spool: &Spool) {
        match self.first_rank {
            FirstRank::Unknown if has_stepped => {
                self.find_workers(spool);
                let running = |worker: &Process| {
                    Some(FirstRank::Running { rank: worker.rank_number()?, pid: worker.pid })
                };
                self.first_rank = self.workers.iter().find_map(running).unwrap_or(FirstRank::Absent);
            }
            FirstRank::Running { rank, pid } if self.job.stat(pid).is_none() => {
                spool.record(monotonic_ns(), Kind::Rank(Rank { rank, has_ended: true, ..Rank::default() }));
                self.first_rank = FirstRank::Unknown;
            }
            _ => {}
        }
    }

    fn find_workers(&mut self, spool: &Spool) {
        let pids = self.job.pids();
        self.processes =
            pids.into_iter().filter_map(|pid| Some((pid, Process::read(&self.job, pid)?))).collect();
        let (has_framework, has_collectives) =
            (|pid| self.job.maps_any(pid, &FRAMEWORKS), |pid| self.job.has_thread_named(pid, &COLLECTIVES));
        self.workers = workers(&self.processes, has_framework, has_collectives);
        let ranks = self.workers.iter().filter_map(|worker| worker.rank.clone());
        let new = ranks.filter(|rank| self.told.insert((rank.rank, rank.pid())));
        spool.record_all(new.map(|rank| (monotonic_ns(), Kind::Rank(rank))));
    }

    fn usage(&self, pid: u32) -> Option<Usage> {
        let number = |text: &str, key| {
            text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse::<i64>().ok())
        };
        let (stat, io) = (self.job.stat(pid)?, self.job.file(pid, "io").unwrap_or_default());
        let cpu_ns: f64 = self.job.file(pid, "schedstat")?.split(' ').next()?.parse().ok()?;
        let wakeups = number(&self.job.file(pid, "status")?, "voluntary_ctxt_switches:")?;
        let bytes: i64 = ["rchar:", "wchar:"].into_iter().filter_map(|key| number(&io, key)).sum();
        Some(Usage {
            pid,
            is_worker: self.workers.iter().any(|worker| worker.pid == pid),
            main_thread: Counters { cpu_s: cpu_ns / 1e9, wakeups },
            totals: [bytes as f64, stat.faults as f64, stat.cpu_s()],
        })
    }

    /// Reads and records stacks if it is time to. Returns whether to end the job.
    fn look(&mut self, pulse: &Pulse, quiet_s: f64, early_s: f64, spool: &Spool, stop: &Stop) -> bool {
        let held_up = self.quiet.held_up(early_s);
        let is_late = pulse.last_step_ns.is_some() && quiet_s >= EARLY_SHARE * pulse.patience_s(self.limit);
        let record_its_end = || {
            spool.record(
                monotonic_ns(),
                Kind::Standstill(Standstill { is_over: true, ..Standstill::default() }),
            )
        };
        if held_up.is_empty() && !is_late {
            self.last_look.take().inspect(|_| record_its_end());
            return false;
        }
        let (known, is_hung) = self.standstill(pulse);
        // It may move only to die, and its stacks then say nothing of the hang.
        if let Some(last) = self.last_look.as_mut().filter(|last| last.was_hung && !is_hung) {
            *last = Look { at_s: now_s(), held_up: Vec::new(), was_hung: false };
            record_its_end();
            return false;
        }
        // A job that still prints or computes may be in its last evaluation.
        let unheard_s = quiet_s.min(now_s() - pulse.last_output_ns as f64 / 1e9);
        let is_overdue = self.terminates
            && pulse.has_trained
            && self.limit.0.is_some_and(|limit_s| unheard_s >= limit_s)
            && !known.is_working;
        let is_due = self.last_look.as_ref().is_none_or(|last| {
            let pause_s =
                if last.held_up == held_up { (quiet_s / 3.0).min(LONGEST_BETWEEN_LOOKS_S) } else { 0.0 };
            let still_works = held_up.is_empty() && last.held_up.is_empty();
            (now_s() - last.at_s >= pause_s.max(early_s / 2.0) && !still_works) || last.was_hung != is_hung
        });
        if !is_due && !is_overdue {
            return false;
        }
        self.read_stacks(stop);
        // Reading takes a while.
        if spool.pulse().last_step_ns != pulse.last_step_ns || stop.wait(None, Duration::ZERO) == Woken::Stop
        {
            return false;
        }
        let (standstill, is_hung) = self.standstill(pulse);
        self.last_look = Some(Look { at_s: now_s(), held_up, was_hung: is_hung });
        let may_be_waiting_for_work = self.has_peers && !self.has_framework && pulse.last_step_ns.is_none();
        let is_terminating = (is_overdue && !standstill.is_working)
            || (self.terminates && is_hung && !may_be_waiting_for_work);
        spool.record(monotonic_ns(), Kind::Standstill(Standstill { is_terminating, ..standstill }));
        is_terminating
    }

    /// From the latest counters and stacks, and with whether it has lasted too long.
    fn standstill(&self, pulse: &Pulse) -> (Standstill, bool) {
        let standstill = Standstill {
            has_framework: self.has_framework,
            ..self.quiet.standstill(pulse.last_output_ns as f64 / 1e9)
        };
        let is_hung = self.limit.is_idle(&standstill)
            || standstill.processes.iter().any(|process| self.limit.has_waited_too_long(process));
        (standstill, is_hung)
    }

    fn read_stacks(&mut self, stop: &Stop) {
        let uses = |files: &[&str]| self.workers.iter().any(|worker| self.job.maps_any(worker.pid, files));
        (self.has_framework, self.quiet.has_gpu) = (uses(&FRAMEWORKS), uses(&["/dev/nvidia"]));
        for worker in self
            .workers
            .iter()
            .take(MOST_STACKS)
            .take_while(|_| stop.wait(None, Duration::ZERO) != Woken::Stop)
        {
            let stack = match worker.is_python {
                true => stacks::read(&self.helper, worker.pid),
                false => ProcessStack { pid: worker.pid, ..ProcessStack::default() },
            };
            let is_stopped = self.job.stat(worker.pid).is_some_and(|stat| stat.is_stopped);
            self.quiet.add_stack(ProcessStack { rank: worker.rank_number(), is_stopped, ..stack }, now_s());
        }
    }
}
