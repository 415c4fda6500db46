//! Puts the times of all of a run's nodes on one clock.
//!
//! That is their collector's. Where each agent has a collector of its own, it is the clock that most of them
//! have, and the store's is what they are compared by. Until that is known, it is the first one's.

use trainmeter_proto::StoredBatch;

/// A smaller difference may be the network's delay.
const LEAST_SKEW_NS: i64 = 500_000_000;
/// A bucket tells its time in whole seconds, and somewhere within a write.
const LEAST_SKEW_BY_THE_STORE_NS: i64 = 3_000_000_000;

fn difference_ns(times_ns: Option<(i64, i64)>, least_ns: i64) -> i64 {
    let difference_ns = times_ns.map_or(0, |(own_ns, other_ns)| own_ns.saturating_sub(other_ns));
    if difference_ns.saturating_abs() >= least_ns { difference_ns } else { 0 }
}

/// What to add to one collector's clock to get the chosen one's. Each says how far the store's is ahead of its own.
pub fn skew_by_the_store_ns(own_ns: Option<i64>, chosen_ns: Option<i64>) -> i64 {
    difference_ns(own_ns.zip(chosen_ns), LEAST_SKEW_BY_THE_STORE_NS)
}

/// The middle one of how far the store's clock is ahead of each collector's. Of two, the store sides with one.
pub(crate) fn usual_ns(mut aheads_ns: Vec<i64>) -> Option<i64> {
    aheads_ns.sort_unstable();
    let middles = [aheads_ns.len().checked_sub(1)? / 2, aheads_ns.len() / 2];
    middles.into_iter().map(|place| aheads_ns[place]).min_by_key(|ahead_ns| ahead_ns.unsigned_abs())
}

/// What to add to the clock of the node that sent this batch.
pub(crate) fn skew_ns(stored: &StoredBatch, chosen_ns: Option<i64>) -> i64 {
    let sent_ns = stored.batch.as_ref().map(|batch| batch.sent_unix_ns).filter(|sent_ns| *sent_ns != 0);
    let own_ns = stored.observed.as_ref().and_then(|observed| observed.store_clock_ahead_ns);
    difference_ns(Some(stored.received_unix_ns).zip(sent_ns), LEAST_SKEW_NS)
        .saturating_add(skew_by_the_store_ns(own_ns, chosen_ns))
}
