//! What kind of collector this is, and the intervals that follow from its lease.

use std::time::Duration;
use trainmeter_proto::limits;

/// In a bucket, a live run costs three requests in this time. Agents wait a minute for an answer.
const LONGEST_TICK: Duration = Duration::from_secs(15);
const LONGEST_SHORT_TICK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Settings {
    pub lease: Duration,
    pub most_agents: usize,
    /// An embedded collector lives as long as one job, and looks after only that job's run.
    pub is_embedded: bool,
    /// Embedded collectors each have their node's clock, and only the store's in common.
    pub store_clock_ahead_ns: Option<i64>,
}

impl Settings {
    pub const EMBEDDED: Self = Self {
        lease: trainmeter_store::DEFAULT_LEASE,
        most_agents: limits::AGENTS_OF_A_RUN,
        is_embedded: true,
        store_clock_ahead_ns: None,
    };

    /// How often batches are stored and a run is looked at: well within the lease.
    pub(crate) fn tick(&self) -> Duration {
        LONGEST_TICK.min(self.lease / 4)
    }

    /// The tick in a directory, where requests are free, and also after an error and while somebody watches the run.
    pub(crate) fn short_tick(&self) -> Duration {
        LONGEST_SHORT_TICK.min(self.tick())
    }

    /// How often a service looks in a bucket for runs that no replica tends.
    pub(crate) fn sweep_interval(&self) -> Duration {
        if self.lease >= 8 * self.tick() { 8 * self.tick() } else { self.tick() }
    }
}
