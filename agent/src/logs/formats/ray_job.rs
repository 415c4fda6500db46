//! The last words of `ray job logs --follow`, which exits with 0 however the job ended: `Job 'raysubmit_1' failed`.

use super::prelude::*;

pub const FORMAT: Format = Format { name: "ray_job", hints: &["Job '"], new: || Box::new(read) };

fn read(line: &str, found: &mut Observer<'_>) {
    let ending = line.split_once("Job '").and_then(|(_, rest)| rest.split_once("' "));
    match ending.map(|(_, words)| words.trim_end()) {
        Some("failed" | "was stopped") => found.mark(RayJobFailed, "Job", None),
        Some("succeeded") => found.mark(RayJobSucceeded, "Job", None),
        _ => {}
    }
}
