//! A job that crashed or stopped short, though its exit code does not say so.

use super::rule::*;
use crate::attempt::Attempt;
use crate::progress::Crash;
use trainmeter_model::{EndReason, INSIDE, Status};

pub const RULE: Rule =
    Rule { kind: FindingKind::ENDED_EARLY, next_step: "Read the end of the output.", find };

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];

/// Whether the log shows a crash that the exit code does not.
pub(super) fn hides_a_crash(facts: &Facts<'_>) -> bool {
    find(facts).iter().any(|finding| !finding.evidence["crash"].is_null())
}

fn find(facts: &Facts<'_>) -> Vec<Finding> {
    let claims_success = matches!(facts.result.status, Status::Succeeded | Status::Unknown)
        && facts.result.end_reason != Some(EndReason::Stopped);
    Vec::from_iter(ended_early(facts).filter(|_| claims_success))
}

/// Whether exit code 0 is the Python program's own, and so cannot follow an uncaught exception of its own.
fn runs_python_itself(attempt: &Attempt) -> bool {
    let command = &attempt.start.command;
    let name = |word: &'_ String| word.rsplit('/').next().unwrap_or("").to_owned();
    let is_script = |word: &String| SHELLS.contains(&&*name(word)) || word.ends_with(".sh");
    command.iter().map(name).any(|name| name.starts_with("python") || name.ends_with(".py"))
        && !command.iter().any(is_script)
}

fn ended_early(facts: &Facts<'_>) -> Option<Finding> {
    // Only the job's own lines say how many steps it meant to take.
    let printed = facts.progress.sources.iter().find(|source| source.name != INSIDE);
    let (attempts, measurement) = (facts.attempts, printed.and_then(|source| source.measurement.as_ref()));
    let latest = crate::attempt::latest_of_each_member(attempts);
    let is_latest = |index: usize| latest.iter().any(|attempt| std::ptr::eq(*attempt, &attempts[index]));
    let track = measurement.and_then(|measurement| measurement.tracks.last());
    let last = track.and_then(|track| Some((track, track.summary.last.as_ref()?)));
    // A framework that prints its final figure has stopped by choice.
    let stopped_by_choice =
        track.is_some_and(|track| facts.log.reported.keys().any(|(source, ..)| *source == track.source));
    // An epoch's total is not the run's, and the last few steps may have no line.
    let shortfall =
        last.filter(|(_, step)| step.epoch.is_none() && !stopped_by_choice).and_then(|(track, step)| {
            let slack = track.summary.stride.saturating_mul(if step.elapsed_s.is_some() { 2 } else { 1 });
            Some((
                track.attempt,
                step.step,
                step.total.filter(|total| total.saturating_sub(step.step) > slack)?,
            ))
        });
    let reached_total = |step: &trainmeter_proto::Step| step.total.is_some_and(|total| step.step >= total);
    let finished = last.map(|(_, step)| step).filter(|step| reached_total(step));
    let is_fatal = |(index, crash): &(&usize, &Crash)| {
        let has_done_all = stopped_by_choice || finished.is_some_and(|step| step.epoch.is_none());
        let is_harmless = (finished.is_some() && crash.was_survived)
            || (has_done_all && runs_python_itself(&attempts[**index]));
        crash.is_last() && is_latest(**index) && !is_harmless
    };
    let crash = facts.log.crashes.iter().find(is_fatal);
    let stopped = shortfall.map(|(_, step, total)| format!("stopped at step {step} of {total}"));
    let crashed = crash.map(|(_, crash)| format!("crashed with \"{}\"", crash.text));
    let index = crash.map(|(index, _)| *index).or(shortfall.map(|(index, ..)| index))?;
    let what = Vec::from_iter(stopped.into_iter().chain(crashed)).join(" and ");
    let hint = if attempts[index].start.saved_log {
        ""
    } else if runs_python_itself(&attempts[index]) {
        ", yet it exited with 0"
    } else {
        ", yet its command exited with 0; in a pipeline, `set -o pipefail` keeps the job's own code"
    };
    let evidence = json!({"step": shortfall.map(|(_, step, _)| step), "total": shortfall.map(|(.., total)| total), "crash": crash.map(|(_, crash)| &crash.text)});
    Some(finding(attempts[index].member.as_str(), format!("the job {what}{hint}"), evidence))
}
