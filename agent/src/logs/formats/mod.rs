//! The log formats. Each is a file with a [`Format`]; `horovod.rs` is a short one to copy.

mod progress_bar;

use super::found::Observer;
use super::hints::Hints;
use std::sync::LazyLock;

/// Reads one rank's lines, in order.
pub trait Parser: Send {
    fn read(&mut self, line: &str, found: &mut Observer<'_>);

    /// Whether it must see the next line even if that has none of its hints.
    fn wants_next_line(&self) -> bool {
        false
    }
}

/// A format that needs no memory is just a function.
impl<F: FnMut(&str, &mut Observer<'_>) + Send> Parser for F {
    fn read(&mut self, line: &str, found: &mut Observer<'_>) {
        self(line, found);
    }
}

pub struct Format {
    /// The result's `source`.
    pub name: &'static str,
    /// The format sees only the lines that contain one of these, each of three bytes or more.
    hints: &'static [&'static str],
    pub new: fn() -> Box<dyn Parser>,
}

trainmeter_model::registry! {
    /// tqdm comes first, because a message that is glued to a bar was printed after it. The last two see only
    /// the lines that no other format has read.
    pub static FORMATS: [Format] = FORMAT of [
        tqdm,
        automodel,
        composer,
        crash,
        deepspeed,
        detectron2,
        dllogger,
        espnet,
        fairseq,
        hf_trainer,
        horovod,
        keras,
        launcher,
        litgpt,
        llm_c,
        maxtext,
        megatron,
        megatron_bridge,
        metric_logger,
        mllog,
        mmengine,
        nanogpt,
        nanotron,
        nccl,
        nccl_tests,
        nemo,
        olmo,
        paddle,
        rank_reports,
        ray_job,
        stable_baselines,
        tf_cnn_benchmarks,
        timm,
        torchtitan,
        torchtune,
        verl,
        general,
        markers,
    ];
}

/// The index of the first format that sees only what the others have left.
pub const FIRST_FALLBACK: usize = FORMATS.len() - 2;

const _: () = assert!(FORMATS.len() <= u64::BITS as usize, "each format has a bit");

/// A bit for each of [`FORMATS`] that wants to see this line.
pub fn hinted_formats(line: &str) -> u64 {
    static HINTS: LazyLock<Hints> = LazyLock::new(|| {
        let with_bit =
            |(index, format): (usize, &Format)| format.hints.iter().map(move |hint| (*hint, 1 << index));
        Hints::new(FORMATS.iter().enumerate().flat_map(with_bit))
    });
    HINTS.find(line)
}

/// What every format uses.
mod prelude {
    pub use super::super::found::{Observer, step};
    pub use super::super::scan::*;
    pub use super::{Format, Parser};
    pub use trainmeter_proto::MarkerKind::*;
    pub use trainmeter_proto::Scope::{Device, Job};
    pub use trainmeter_proto::Unit::*;
    pub use trainmeter_proto::{Averaging, DrawStyle, FactKind, Step};

    /// A ratio of two printed figures, if it is a whole number but for their rounding.
    pub fn whole(ratio: Option<f64>) -> Option<f64> {
        ratio
            .filter(|ratio| {
                (ratio / ratio.round() - 1.0).abs() < 0.02 && (ratio - ratio.round()).abs() < 0.25
            })
            .map(f64::round)
    }

    pub fn value(number: Option<Number>) -> Option<f64> {
        number.map(|number| number.value)
    }
}
