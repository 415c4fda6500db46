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

/// How many times the job has been started. A job that fails again after a retry has a new event.
fn starts(result: &RunResult) -> usize {
    let mut starts = BTreeMap::<_, usize>::new();
    for attempt in result.attempts.iter().filter(|attempt| attempt.end_reason != Some(EndReason::Restarted)) {
        *starts.entry(&attempt.member).or_default() += 1;
    }
    starts.into_values().max().unwrap_or(1)
}

/// The gravest first.
pub fn events(result: &RunResult) -> Vec<Event> {
    let (starts, has_ended) = (starts(result), result.status != Status::Running);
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
    let failure = failure.map(|(what, cause)| Event { key: format!("failed {starts}"), what, cause });
    let hang = found(FindingKind::HANG).map(|found| Event {
        key: format!("hang {starts} {:?}", result.steps.last),
        what: "hangs",
        cause: found.message.clone(),
    });
    let nan = found(FindingKind::NAN_LOSS).map(|found| Event {
        key: format!("nan {starts}"),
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
