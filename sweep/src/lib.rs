//! Runs a command for each cell of a matrix, on this machine or on the nodes of a Slurm allocation.
//!
//! The [`Options`] and a benchmark file make a [`Plan`], and each of its trials is one `trainmeter run`.

mod options;
mod plan;
mod process;
mod run_flags;
mod series;
mod slurm;

pub use options::Options;
pub use plan::{Plan, PlannedTrial};
pub use series::{Outcome, Series};
