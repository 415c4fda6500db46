//! The fixed words of a result, as types.

use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use strum::{Display, EnumString, VariantNames};
use trainmeter_proto::{Gap, Kind};

/// From best to worst.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Succeeded,
    Running,
    #[default]
    Unknown,
    Lost,
    Preempted,
    Failed,
}

/// An enum that is stored as a word. It keeps a word that only a later version knows.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident $(= $word:literal)?),* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum $name {
            $($(#[$note])* $(#[serde(rename = $word)] #[strum(to_string = $word)])? $variant,)*
            #[serde(untagged)]
            #[strum(default)]
            Other(String),
        }

        impl Default for $name {
            fn default() -> Self {
                Self::Other(String::new())
            }
        }
    };
}

words! {
    RateUnit {
        Tokens = "tokens/s", Samples = "samples/s", Steps = "steps/s", Tflop = "TFLOP/s", Gigabytes = "GB/s"
    }
}

words! {
    /// Whether a rate is that of all devices together, or of one.
    RateScope { Job, Device }
}

words! {
    EndReason {
        Exited, Signal, Killed, OomKilled, NotStarted, Restarted,
        /// The job was told to stop from outside. It may still have exited with 0.
        Terminated,
        /// The agent ended the job, once it had been measured for as long as was asked.
        Stopped,
        /// The agent ended it at a sweep's `--timeout`.
        TimedOut,
        Evicted, Preempted, Suspended, WentSilent, AgentsMissing, LogEnded
    }
}

words! {
    /// What was not recorded.
    GapKind {
        Output, Gpu, Events, Files, Records,
        /// Output that was recorded, and could not be written where the job had sent it.
        Relay
    }
}

/// The record which says that something happened between two monotonic times, and was not recorded.
pub fn gap(kind: GapKind, from_monotonic_ns: i64, to_monotonic_ns: i64, reason: &str) -> Kind {
    let (kind, reason) = (kind.to_string(), reason.into());
    Kind::Gap(Gap { kind, from_monotonic_ns, to_monotonic_ns, reason, follows_a_death: false })
}

/// The gap that a recorder leaves when it dies. Only the store knows how much of its work got there.
pub fn gap_of_a_death(from_monotonic_ns: i64, to_monotonic_ns: i64, reason: &str) -> Kind {
    let (kind, reason) = (GapKind::Records.to_string(), reason.into());
    Kind::Gap(Gap { kind, from_monotonic_ns, to_monotonic_ns, reason, follows_a_death: true })
}

/// Each rule in `analysis/src/findings/` names its own kind. Those that other code acts on are here.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FindingKind(Cow<'static, str>);

impl FindingKind {
    pub const CRASH: Self = Self::new("crash");
    pub const ENDED_EARLY: Self = Self::new("ended_early");
    pub const HANG: Self = Self::new("hang");
    pub const IDLE_GPU: Self = Self::new("idle_gpu");
    pub const NAN_LOSS: Self = Self::new("nan_loss");
    pub const SLOW_GPU: Self = Self::new("slow_gpu");
    pub const WRONG_VALUES: Self = Self::new("wrong_values");

    pub const fn new(name: &'static str) -> Self {
        Self(Cow::Borrowed(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// With such a finding a run has not done its work, whatever its exit code.
    pub fn spoils_the_run(&self) -> bool {
        [Self::CRASH, Self::ENDED_EARLY, Self::NAN_LOSS, Self::WRONG_VALUES].contains(self)
    }
}

/// A role and a rank, such as `worker-3`. The default stands for no member in particular.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Member(String);

impl Member {
    pub fn new(role: &str, rank: u32) -> Self {
        Self(format!("{}-{rank}", trainmeter_proto::names::stem(role, "worker")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_launcher(&self) -> bool {
        self.0.starts_with("launcher-")
    }
}

impl std::fmt::Display for Member {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_written_as_it_was_read_even_if_it_is_new() {
        let text = r#"["TFLOP/s","frames/s"]"#;
        let units: [RateUnit; 2] = serde_json::from_str(text).unwrap();
        assert_eq!(units, [RateUnit::Tflop, RateUnit::Other("frames/s".into())]);
        assert_eq!(serde_json::to_string(&units).unwrap(), text);
        assert_eq!(units.map(|unit| unit.to_string()), ["TFLOP/s", "frames/s"]);
    }
}
