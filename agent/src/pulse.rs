//! When the job last showed that it gets on, and how far we have kept up with it.

use trainmeter_model::hangs::HangLimit;
use trainmeter_proto::{Heartbeat, Kind};

#[derive(Clone, Copy, Default)]
pub struct Pulse {
    /// Of a step, or of a counter that may be one.
    pub last_step_ns: Option<i64>,
    /// Some were certainly the training's.
    pub has_trained: bool,
    pub last_output_ns: i64,
    longest_wait_ns: i64,
    /// Until when all that the job wrote to the events file, and to the files of `--follow`, has been recorded.
    pub events_read_ns: Option<i64>,
    pub files_read_ns: Option<i64>,
}

impl Pulse {
    pub fn note(&mut self, at_ns: i64, kind: &Kind) {
        match kind {
            Kind::Step(_) | Kind::Draw(_) => {
                let last_ns = self.last_step_ns.unwrap_or(at_ns);
                self.longest_wait_ns = self.longest_wait_ns.max(at_ns - last_ns);
                self.last_step_ns = Some(at_ns.max(last_ns));
                self.has_trained |= matches!(kind, Kind::Step(_));
            }
            // The steps have stopped because the meter has.
            Kind::Inside(inside) if !inside.fault.is_empty() => {
                (self.last_step_ns, self.has_trained) = (None, false)
            }
            _ => {}
        }
    }

    pub fn heartbeat(&self, now_ns: i64, output_read_ns: i64) -> (i64, Kind) {
        let read_ns =
            self.events_read_ns.into_iter().chain(self.files_read_ns).fold(output_read_ns, i64::min);
        let behind_ms = ((now_ns - read_ns).max(0) as u64).div_ceil(1_000_000).try_into().unwrap_or(u32::MAX);
        (now_ns, Kind::Heartbeat(Heartbeat { behind_ms }))
    }

    /// How long the next step may take.
    pub fn patience_s(&self, limit: HangLimit) -> f64 {
        limit.after_a_step_s(self.longest_wait_ns as f64 / 1e9, false)
    }
}
