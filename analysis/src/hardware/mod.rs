//! Digests of GPU and host samples.

mod energy;
mod gpus;
mod history;
mod host;
mod tally;

pub use gpus::{Gpu, Gpus};
pub use history::{AtWork, BUSY_PCT, CHARTED, Fleet, OF_EACH};
pub use host::Host;
