//! One small unit for each log format.
//!
//! To add one: write its file, list it below, give it a rank among the sources
//! in the analysis crate, and add a log to `tests/fixtures/logs`.

mod composer;
mod crash;
mod deepspeed;
mod dllogger;
mod fairseq;
mod hf_trainer;
mod horovod;
mod keras;
mod launcher;
mod llm_c;
mod maxtext;
mod megatron;
mod mllog;
mod mmengine;
mod nanogpt;
mod nccl;
mod nccl_tests;
mod nemo;
mod paddle;
mod progress_bar;
mod tf_cnn_benchmarks;
mod timm;
mod torchtitan;
mod tqdm;

use super::found::Found;
use super::hints::Hints;
use std::sync::LazyLock;

/// Reads one rank's lines, in order.
pub trait Format: Send {
    fn read(&mut self, line: &str, found: &mut Found<'_>);

    /// Whether it must see the next line even if that has none of its hints.
    fn wants_next_line(&self) -> bool {
        false
    }
}

/// A format that needs no memory is just a function.
impl<F: FnMut(&str, &mut Found<'_>) + Send> Format for F {
    fn read(&mut self, line: &str, found: &mut Found<'_>) {
        self(line, found);
    }
}

pub struct Entry {
    /// The result's `source`.
    pub name: &'static str,
    /// The format sees only the lines that contain one of these, each of three bytes or more.
    hints: &'static [&'static str],
    pub new: fn() -> Box<dyn Format>,
}

/// Bars come first, because the message that is glued to a bar came after it.
pub const FORMATS: [Entry; 23] = [
    tqdm::ENTRY,
    composer::ENTRY,
    crash::ENTRY,
    deepspeed::ENTRY,
    dllogger::ENTRY,
    fairseq::ENTRY,
    hf_trainer::ENTRY,
    horovod::ENTRY,
    keras::ENTRY,
    launcher::ENTRY,
    llm_c::ENTRY,
    maxtext::ENTRY,
    megatron::ENTRY,
    mllog::ENTRY,
    mmengine::ENTRY,
    nanogpt::ENTRY,
    nccl::ENTRY,
    nccl_tests::ENTRY,
    nemo::ENTRY,
    paddle::ENTRY,
    tf_cnn_benchmarks::ENTRY,
    timm::ENTRY,
    torchtitan::ENTRY,
];

/// A bit for each of [`FORMATS`] that wants to see this line.
pub fn hinted_formats(line: &str) -> u64 {
    static HINTS: LazyLock<Hints> = LazyLock::new(|| {
        let with_bit =
            |(index, format): (usize, &Entry)| format.hints.iter().map(move |hint| (*hint, 1 << index));
        Hints::new(FORMATS.iter().enumerate().flat_map(with_bit))
    });
    HINTS.find(line)
}

/// What every format uses.
mod prelude {
    pub use super::super::found::{Found, step};
    pub use super::super::scan::*;
    pub use super::{Entry, Format};
    pub use trainmeter_proto::Scope::{Device, Job};
    pub use trainmeter_proto::Unit::*;
    pub use trainmeter_proto::{Averaging, FactKind, Step};

    pub fn value(number: Option<Number>) -> Option<f64> {
        number.map(|number| number.value)
    }
}
