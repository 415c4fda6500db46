//! Sums up GPU samples.

mod bounds;
mod energy;
mod gpus;
mod history;
mod owners;

pub use gpus::{GpuState, Gpus, NOT_LOOKED_FOR};
pub use history::{AtWork, BUSY_PCT, CHARTED, Fleet};
