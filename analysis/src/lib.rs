//! Folds a run's records into its result. No I/O and no clock: the same
//! records always give the same result.
//!
//! Feed stored batches to a [`Fold`]. It passes each table row to a sink as it
//! goes, keeps a state of bounded size, and at the end gives a [`Run`]. It can be saved with serde at any
//! point, and goes on from there as if it had never stopped.

pub mod accept;
mod advice;
mod attachments;
mod attempt;
mod buckets;
pub mod clocks;
pub mod compare;
mod details;
mod edits;
mod efficiency;
mod ending;
pub mod events;
mod findings;
pub mod fleet;
mod fold;
mod hardware;
mod holdings;
mod host;
mod output;
mod own_steps;
mod phases;
mod progress;
mod provenance;
mod ranks;
mod run;
mod sequence;
mod setup;
pub mod table;
mod tally;
mod traces;
mod troubles;

pub use findings::finding_kinds;
pub use fold::Fold;
pub use output::{Printed, shown_line};
pub use own_steps::{headline, stopping_rule};
pub use progress::{LinesRead, median};
pub use run::{Now, Outline, Run};
