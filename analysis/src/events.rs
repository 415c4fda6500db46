//! What somebody should be told of a run: that it failed, hangs, went NaN or has faulty hardware.

use crate::fleet::faults;
use crate::table::why_it_failed;
use std::collections::BTreeMap;
use trainmeter_model::{EndReason, FindingKind, RunResult, Status, text};

const MOST_FAULTS: usize = 50;
const OF_HARDWARE: [&str; 7] =
    ["gpu_lost", "xid", "ecc", "slow_gpu", "nvlink_down", "network_errors", "fewer_gpus"];

pub struct Event {
    /// It stays the same in every later result that shows this event.
    pub key: String,
    /// Such as `has failed`.
    pub what: &'static str,
    pub cause: String,
}

/// For each member: how many times it has been started, and whether its last attempt exited with 0.
fn starts(result: &RunResult) -> Vec<(usize, bool)> {
    let mut starts = BTreeMap::<_, (usize, bool)>::new();
    for attempt in result.attempts.iter().filter(|attempt| attempt.end_reason != Some(EndReason::Restarted)) {
        let (count, has_succeeded) = starts.entry(&attempt.member).or_default();
        (*count, *has_succeeded) = (*count + 1, attempt.exit_code == Some(0));
    }
    starts.into_values().collect()
}

/// The gravest first.
pub fn events(result: &RunResult) -> Vec<Event> {
    let (starts, has_ended) = (starts(result), result.status != Status::Running);
    // Members start again one by one, and those that have not yet done so still show the old event.
    let whole_starts = starts.iter().map(|(count, _)| *count).min().unwrap_or(1);
    let failed_start =
        starts.iter().filter(|(_, has_succeeded)| !has_succeeded).map(|(count, _)| *count).max();
    let found = |kind: FindingKind| result.findings.iter().find(|finding| finding.kind == kind);
    let hidden =
        [FindingKind::CRASH, FindingKind::ENDED_EARLY, FindingKind::WRONG_VALUES].into_iter().find_map(found);
    let failure = match result.status {
        Status::Lost => Some(("is lost", text::ending(result).unwrap_or("went silent".into()))),
        Status::Failed => {
            let memory = found(FindingKind::new("oom_kill")).or(found(FindingKind::HANG));
            Some((
                "has failed",
                hidden.or(memory).map_or_else(|| why_it_failed(result), |found| found.message.clone()),
            ))
        }
        _ => hidden.filter(|_| has_ended).map(|found| ("has failed", found.message.clone())),
    };
    let failure = failure.map(|(what, cause)| Event {
        key: format!("failed {}", failed_start.unwrap_or(whole_starts)),
        what,
        cause,
    });
    let hang = found(FindingKind::HANG).map(|found| Event {
        key: format!("hang {whole_starts} {:?}", result.steps.last),
        what: "hangs",
        cause: found.message.clone(),
    });
    let nan = found(FindingKind::NAN_LOSS).map(|found| Event {
        key: format!("nan {whole_starts}"),
        what: "has gone NaN",
        cause: found.message.clone(),
    });
    let mut faults = faults::of(result);
    // Until the end, a node may only be slow to tell of its GPUs.
    faults.retain(|fault| {
        OF_HARDWARE.contains(&fault.kind.as_str()) && (has_ended || fault.kind.as_str() != "fewer_gpus")
    });
    let faults = faults.into_iter().take(MOST_FAULTS).map(|fault| Event {
        key: format!("{} {} {:?}", fault.kind.as_str(), fault.node, fault.gpu_uuid),
        what: "has faulty hardware",
        cause: fault.message,
    });
    [failure, hang, nan].into_iter().flatten().chain(faults).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn keys(result: Value) -> Vec<String> {
        events(&serde_json::from_value(result).unwrap()).into_iter().map(|event| event.key).collect()
    }

    #[test]
    fn a_late_agent_is_no_new_failure_and_a_retry_that_fails_is_one() {
        let failed = |members: &[&str]| {
            keys(
                json!({"status": "failed", "attempts": Vec::from_iter(members.iter().map(|member| json!({"member": member})))}),
            )
        };
        assert_eq!(failed(&["worker-0"]), failed(&["worker-0", "worker-1"]));
        assert_ne!(failed(&["worker-0"]), failed(&["worker-0", "worker-0"]));
    }

    #[test]
    fn a_requeue_that_is_half_done_repeats_nothing() {
        let after = |codes: &[(&str, i32)]| {
            let attempts = Vec::from_iter(
                codes.iter().map(|(member, code)| json!({"member": member, "exit_code": code})),
            );
            keys(json!({"status": "failed", "attempts": attempts, "findings": [{"kind": "nan_loss"}]}))
        };
        let tries = [("worker-0", 1), ("worker-1", 1), ("worker-0", 0), ("worker-1", 1)];
        assert_eq!(after(&tries[..2]), after(&tries[..3]));
        assert_eq!(after(&tries), ["failed 2", "nan 2"]);
    }

    #[test]
    fn only_grave_things_are_told() {
        let with = |status: &str, kind: &str| {
            keys(json!({"status": status, "findings": [{"kind": kind, "node": "a"}]})).len()
        };
        assert_eq!(
            [with("succeeded", "input_bound"), with("preempted", "idle_gpu"), with("running", "fewer_gpus")],
            [0; 3]
        );
        assert_eq!(
            [with("succeeded", "ended_early"), with("succeeded", "nan_loss"), with("running", "slow_gpu")],
            [1; 3]
        );
    }
}
