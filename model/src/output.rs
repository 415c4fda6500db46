//! What a run's jobs have printed, as `logs` asks for it.

use crate::Member;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunOutput {
    pub is_running: bool,
    /// In the order of their starts.
    pub attempts: Vec<AttemptOutput>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct AttemptOutput {
    pub member: Member,
    /// Which start of the member's command it is, from 1.
    pub attempt: usize,
    pub node: String,
    /// Those that are known to run under it.
    pub ranks: Vec<u32>,
    /// False under `--no-output`.
    pub is_kept: bool,
    /// How many bytes the job is known to have printed.
    pub end: u64,
}

/// A stretch of one attempt's output, which goes up to `end`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OutputText {
    pub text: String,
    pub end: u64,
}
