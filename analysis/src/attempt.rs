//! What is known of one start of one member's command.

use crate::host::HostState;
use crate::output::OutputLog;
use crate::troubles::{Failures, LastStandstill};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use trainmeter_model::{EndReason, Member, Row, RowData, Status};
use trainmeter_proto::{Exit, Fate, Machine, Observed, Record, Source, Start, StoredBatch};

/// An agent that says nothing for this long may have been replaced.
const SILENCE_S: f64 = 15.0;
const SIGKILL: i32 = 9;
/// How long a large process may take to die.
const OOM_AFTERMATH_S: f64 = 30.0;

/// When an attempt's steps and output arrived.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Activity {
    pub last_step_s: Option<f64>,
    pub last_output_s: f64,
    pub longest_wait_s: f64,
    pub steps: u64,
}

impl Activity {
    fn step(&mut self, at_s: f64) {
        let last_s = self.last_step_s.unwrap_or(at_s);
        (self.longest_wait_s, self.last_step_s) =
            (self.longest_wait_s.max(at_s - last_s), Some(at_s.max(last_s)));
        self.steps += 1;
    }
}

/// All times are Unix seconds on the collector's clock.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    /// Its place among the fold's attempts.
    pub index: usize,
    pub member: Member,
    pub source: Source,
    pub start: Start,
    /// What to add to this node's monotonic clock to get the collector's time.
    offset_ns: i64,
    pub started_s: f64,
    pub heard_s: f64,
    /// By instance: until when its heartbeats say that all has been recorded.
    pub recorded_until_s: BTreeMap<u64, f64>,
    /// The gap of a hole in its records, until a heartbeat shows where that ends.
    pub open_gap: Option<usize>,
    /// When the collector last received anything of it.
    pub received_s: f64,
    pub exit: Option<(f64, Exit)>,
    /// What the cluster said of it.
    pub observed: Observed,
    /// Its command is Ray's client, which has said that the job failed.
    has_failed_in_ray: bool,
    /// When an agent of the run ended its job, for having measured enough or because its time was up.
    pub stopped_s: Option<f64>,
    pub is_timed_out: bool,
    pub provenance: trainmeter_proto::Provenance,
    pub machine: Option<Machine>,
    /// Its agent has said which GPUs there are, if any.
    pub has_inventory: bool,
    /// In CUDA's order.
    pub gpu_uuids: Vec<String>,
    pub failures: Failures,
    pub standstill: Option<LastStandstill>,
    pub host: HostState,
    pub output: Arc<OutputLog>,
    pub activity: Activity,
}

impl Attempt {
    pub fn new(source: &Source, first: &Record, stored: &StoredBatch, chosen_clock_ns: Option<i64>) -> Self {
        let skew_ns = crate::clocks::skew_ns(stored, chosen_clock_ns);
        let mut attempt = Self {
            index: 0,
            member: Member::default(),
            source: source.clone(),
            start: Start::default(),
            offset_ns: first.unix_ns.saturating_sub(first.monotonic_ns).saturating_add(skew_ns),
            started_s: 0.0,
            heard_s: 0.0,
            open_gap: None,
            recorded_until_s: BTreeMap::new(),
            received_s: 0.0,
            exit: None,
            observed: Observed::default(),
            has_failed_in_ray: false,
            stopped_s: None,
            is_timed_out: false,
            provenance: Default::default(),
            machine: None,
            has_inventory: false,
            gpu_uuids: Vec::new(),
            failures: Failures::default(),
            standstill: None,
            host: HostState::default(),
            output: Arc::default(),
            activity: Activity::default(),
        };
        attempt.started_s = attempt.time_s(first.monotonic_ns);
        attempt.heard_s = attempt.started_s;
        attempt
    }

    /// A step of the wall clock in mid-run changes nothing here.
    pub fn time_s(&self, monotonic_ns: i64) -> f64 {
        monotonic_ns.saturating_add(self.offset_ns) as f64 / 1e9
    }

    pub fn row<'a>(&'a self, unix_s: Option<f64>, data: RowData<'a>) -> Row<'a> {
        Row { attempt: self.index, member: &self.member, node: &self.source.node, unix_s, data }
    }

    /// The job may print the same words and mean no such thing, but Ray's client has the last word.
    pub fn note_end_in_ray(&mut self, has_failed: bool) {
        self.has_failed_in_ray = has_failed && self.start.command.join(" ").contains("ray job logs");
    }

    pub fn note_step(&mut self, at_s: f64) {
        self.activity.step(at_s);
        self.failures.count_a_step();
    }

    /// Where a loss that shows at `noticed_s` may have begun, since a recorder can lag behind its job.
    /// `None` if no heartbeat says.
    pub fn loss_began_s(&self, noticed_s: f64) -> Option<f64> {
        let earlier = self.recorded_until_s.values().copied().filter(|&at_s| at_s <= noticed_s);
        earlier.reduce(f64::max).map(|at_s| at_s.max(self.started_s))
    }

    /// When the attempt ended, or else when it was last heard.
    pub fn last_s(&self) -> f64 {
        self.exit.as_ref().map_or(self.heard_s, |(at_s, _)| *at_s)
    }

    pub fn interval_s(&self) -> f64 {
        if self.start.sample_interval_s > 0.0 { self.start.sample_interval_s } else { 1.0 }
    }

    /// How many agents its launcher or its user said that the job has.
    pub fn job_size(&self) -> Option<u32> {
        self.start.agents.or(self
            .source
            .launch
            .as_ref()
            .map(|launch| launch.size)
            .filter(|_| !self.start.nested))
    }

    pub fn exit_code(&self) -> Option<i32> {
        self.exit.as_ref()?.1.code.or(self.observed.exit_code)
    }

    pub fn outcome_of_a_stop(&self) -> (Status, EndReason) {
        if self.is_timed_out {
            (Status::Failed, EndReason::TimedOut)
        } else {
            (Status::Succeeded, EndReason::Stopped)
        }
    }

    /// How it ended, if it has.
    pub fn outcome(&self) -> Option<(Status, EndReason)> {
        let (ended_s, exit) = self.exit.as_ref()?;
        // Ranks fail when one of them is gone, and their nodes' clocks may differ a little.
        if self.stopped_s.is_some_and(|at_s| self.started_s < at_s && *ended_s > at_s - 1.0) {
            return Some(self.outcome_of_a_stop());
        }
        // The cgroup may hold other processes too, so the job must have died of KILL.
        let died_of_kill = exit.code.is_none_or(|code| code == 128 + SIGKILL);
        let just_before = |at_s: f64| at_s > ended_s - OOM_AFTERMATH_S;
        let killed_for_memory = died_of_kill && self.host.last_oom_kill_s.is_some_and(just_before);
        match self.observed.fate() {
            Fate::Unspecified => {}
            Fate::OomKilled => return Some((Status::Failed, EndReason::OomKilled)),
            Fate::Evicted => return Some((Status::Preempted, EndReason::Evicted)),
            Fate::Preempted => return Some((Status::Preempted, EndReason::Preempted)),
            Fate::Suspended => return Some((Status::Preempted, EndReason::Suspended)),
        }
        Some(match exit.code {
            None if self.start.saved_log => (Status::Unknown, EndReason::LogEnded),
            None if exit.unseen => (Status::Lost, EndReason::WentSilent),
            Some(0) if self.has_failed_in_ray => (Status::Failed, EndReason::Exited),
            Some(0) if exit.stop_signal.is_some() => (Status::Succeeded, EndReason::Terminated),
            Some(0) => (Status::Succeeded, EndReason::Exited),
            _ if !exit.start_error.is_empty() => (Status::Failed, EndReason::NotStarted),
            _ if exit.stop_signal.is_some() => (Status::Failed, EndReason::Terminated),
            _ if killed_for_memory => (Status::Failed, EndReason::OomKilled),
            None => (Status::Failed, EndReason::Killed),
            _ if exit.signal.is_some() => (Status::Failed, EndReason::Signal),
            _ => (Status::Failed, EndReason::Exited),
        })
    }

    /// The member that this new attempt belongs to.
    ///
    /// With no rank, it takes over from a member that has ended, preferably on
    /// its own node, unless the run still waits for more agents.
    pub fn choose_member(&self, earlier: &[Attempt]) -> Member {
        let named = |rank| Member::new(&self.source.role, rank);
        if let Some(rank) = self.source.rank {
            return named(rank);
        }
        let latest = latest_of_each_member(earlier);
        let expected =
            earlier.iter().chain([self]).filter_map(|attempt| attempt.start.agents).max().unwrap_or(0);
        // A job that is requeued with one agent goes on as its first member.
        let is_requeued_alone =
            self.source.launch.as_ref().is_some_and(|launch| launch.requeues > 0 && launch.size == 1);
        if is_requeued_alone && !self.start.nested {
            return named(0);
        }
        let is_free = |other: &&&Attempt| {
            let silence_s = if other.exit.is_some() { 0.0 } else { SILENCE_S };
            other.source.role == self.source.role && other.last_s() + silence_s <= self.started_s
        };
        // A launcher fails for as long as its workers are not up, and is then tried again.
        let is_retried = |other: &Attempt| {
            self.start.lead
                && other.start.lead
                && other.outcome().is_some_and(|(status, _)| status != Status::Succeeded)
        };
        let free = latest
            .iter()
            .filter(is_free)
            .filter(|other| latest.len() as u32 >= expected || is_retried(other));
        // A member on the same node comes first, and of those one that has not succeeded.
        let wanted = |other: &&&Attempt| {
            let succeeded = other.outcome().is_some_and(|(status, _)| status == Status::Succeeded);
            (other.source.node != self.source.node, succeeded)
        };
        match free.min_by_key(wanted) {
            Some(predecessor) => predecessor.member.clone(),
            None => {
                let taken: std::collections::BTreeSet<_> = latest.iter().map(|other| &other.member).collect();
                (0..).map(named).find(|name| !taken.contains(name)).unwrap_or_default()
            }
        }
    }
}

/// In the order of the members' names. The newest attempt says how large the job is,
/// so a member that a job of another size has left behind is not among them.
pub fn latest_of_each_member(attempts: &[Attempt]) -> Vec<&Attempt> {
    let mut latest = BTreeMap::new();
    for attempt in attempts {
        let known: &mut &Attempt = latest.entry(&attempt.member).or_insert(attempt);
        if attempt.started_s > known.started_s {
            *known = attempt;
        }
    }
    let newest = [false, true].map(|nested| {
        let sized =
            latest.values().filter(|attempt| attempt.start.nested == nested && attempt.job_size().is_some());
        sized.copied().max_by(|a, b| a.started_s.total_cmp(&b.started_s))
    });
    let is_left_behind = |attempt: &Attempt| {
        newest[usize::from(attempt.start.nested)].is_some_and(|newest| {
            attempt.job_size().is_some_and(|size| Some(size) != newest.job_size())
                && attempt.last_s() <= newest.started_s
        })
    };
    latest.values().copied().filter(|attempt| !is_left_behind(attempt)).collect()
}
