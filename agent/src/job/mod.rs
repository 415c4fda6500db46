//! What is known of a job before it starts: its flags, and which run and member it is.

mod identity;
pub(crate) mod launchers;
pub mod options;
pub mod sshd;

pub(crate) use identity::Identity;
pub use identity::script_name;
pub use options::{Description, OnHang, RunOptions};

/// The static program in front of an injected agent moves these out of our loader's sight.
pub(crate) const KEPT_FOR_THE_JOB: [(&str, &str); 3] = [
    ("LD_PRELOAD", "TRAINMETER_JOB_LD_PRELOAD"),
    ("LD_AUDIT", "TRAINMETER_JOB_LD_AUDIT"),
    ("LD_DEBUG", "TRAINMETER_JOB_LD_DEBUG"),
];
