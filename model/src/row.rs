//! The rows of a run's tables, as a fold passes them on.

use crate::Member;
use trainmeter_proto::samples::Readings;
use trainmeter_proto::{RankTimes, Step};

/// One row of one of the run's tables.
pub struct Row<'a> {
    /// The same in all rows of a fold that are of one attempt, and so of one member and node.
    pub attempt: usize,
    pub member: &'a Member,
    pub node: &'a str,
    /// Absent for a saved log without timestamps.
    pub unix_s: Option<f64>,
    pub data: RowData<'a>,
}

pub enum RowData<'a> {
    /// A GPU has the same `number` in all rows of a fold.
    Gpu {
        number: usize,
        uuid: &'a str,
        readings: &'a Readings,
    },
    Host(&'a Readings),
    Step(&'a StepRow),
    Rank(&'a RankTimes),
}

/// A row of the steps table.
pub struct StepRow {
    pub step: Step,
    /// Counted through the epochs.
    pub number: i64,
    /// The mean since the previous row, where that can be told.
    pub step_time_s: Option<f64>,
}

pub type RowSink<'s> = dyn FnMut(Row<'_>) + 's;
