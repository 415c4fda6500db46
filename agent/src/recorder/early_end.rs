//! Ends a job that has been measured for as long as `--until` or `--max-steps` asks, or whose time is up.

use crate::delivery::Spool;
use crate::host::Supervisor;
use crate::stop::{Stop, Woken};
use crate::terminate::terminate;
use std::time::{Duration, Instant, UNIX_EPOCH};
use trainmeter_proto::{Kind, Record};
use trainmeter_supervisor::monotonic_ns;

/// Makes a function that takes the next records, and says whether they are enough.
pub type StoppingRule = fn() -> Box<dyn FnMut(&[Record]) -> bool>;

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// The rule takes at most one part in so many of a core.
const DUTY: u32 = 100;
/// A launcher kills its ranks at once, and the agents around them need a moment to end them and deliver.
const TIME_FOR_OTHER_AGENTS: Duration = Duration::from_secs(2);

pub fn watch(
    rule: StoppingRule,
    deadline_unix_s: Option<f64>,
    supervisor: Supervisor,
    wraps_agents: bool,
    spool: &Spool,
    stop: &Stop,
) {
    let (mut is_enough, mut pause) = (rule(), SHORTEST_PAUSE);
    while stop.wait(None, pause) != Woken::Stop {
        let (records, began) = (spool.take_tapped(), Instant::now());
        let now_s = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let is_timed_out = deadline_unix_s.is_some_and(|deadline_s| now_s >= deadline_s);
        if is_timed_out || (!records.is_empty() && is_enough(&records)) {
            spool.record(monotonic_ns(), Kind::Stop(trainmeter_proto::Stop { is_timed_out }));
            stop.wait(None, if wraps_agents { TIME_FOR_OTHER_AGENTS } else { Duration::ZERO });
            return terminate(supervisor, stop);
        }
        pause = (DUTY * began.elapsed()).clamp(SHORTEST_PAUSE, 10 * SHORTEST_PAUSE);
    }
}
