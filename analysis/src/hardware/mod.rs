//! Digests of GPU and host samples.

mod energy;
mod gpus;
mod host;
mod tally;

pub use gpus::{Gpu, Gpus};
pub use host::Host;
