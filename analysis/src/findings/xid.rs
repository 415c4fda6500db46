//! Errors that the driver has reported.

use super::rule::*;

pub const RULE: Rule = Rule {
    kind: FindingKind::new("xid"),
    next_step: "Read the node's kernel log; unless the job is the cause, drain the node and run dcgmi diag -r 3.",
    find: |facts| facts.gpus.iter().filter_map(xids).collect(),
};

fn xids(gpu: &GpuFacts<'_>) -> Option<Finding> {
    let codes = std::collections::BTreeSet::from_iter(gpu.result.xids.as_ref()?);
    let told = codes.iter().map(|code| {
        format!("Xid {}: {}", code.map_or("unknown".into(), |code| code.to_string()), meaning(**code))
    });
    (!codes.is_empty()).then(|| {
        gpu.finding(
            &format!("reported {}", Vec::from_iter(told).join("; ")),
            json!({"xids": gpu.result.xids, "time": gpu.state.first_xid_s().and_then(trainmeter_model::text::timestamp)}),
        )
    })
}

/// Whether a code comes from the job's own fault or its end, and so says nothing against the GPU.
pub fn is_the_jobs_own(code: Option<u64>) -> bool {
    matches!(code, Some(13 | 31 | 43 | 45))
}

/// What a code means, after NVIDIA's catalogue.
fn meaning(code: Option<u64>) -> &'static str {
    match code {
        Some(13) => "a fault in a kernel, usually the job's own",
        Some(31) => "a bad memory access, usually the job's own",
        Some(32) => "a corrupted command stream, often from PCIe",
        Some(43) => "the GPU stopped the job after a fault of the job's",
        Some(45) => "a clean-up after an earlier error, or after the job was killed",
        Some(48) => "an uncorrectable memory error",
        Some(61 | 62) => "an internal microcontroller has halted",
        Some(63) => "a faulty memory row is to be remapped at the next reset",
        Some(64) => "a faulty memory row could not be remapped",
        Some(74 | 144..=150) => "an NVLink error",
        Some(79) => "the GPU has fallen off the bus",
        Some(92) => "a high rate of corrected memory errors",
        Some(94) => "an uncorrectable memory error that harmed only this job",
        Some(95) => "an uncorrectable memory error that may have harmed every job on the GPU",
        Some(109) => "a context switch timed out",
        Some(119 | 120) => "the GPU's system processor failed or does not answer",
        Some(140) => "an uncorrectable memory error that the driver could not handle",
        Some(154) => "the GPU needs a reset or a reboot",
        _ => "see NVIDIA's Xid catalogue",
    }
}
