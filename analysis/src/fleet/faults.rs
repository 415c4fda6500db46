//! Which findings point at a node. Many more name one: a job that crashes or hangs does so somewhere.

use crate::findings::is_the_jobs_own;
use serde_json::Value;
use std::collections::{HashMap, HashSet};
use trainmeter_model::{CrashCause, Finding, GpuFigure, GpuResult, NodeFault, RunResult, Status};

const LONGEST_MESSAGE: usize = 300;

pub fn brief(message: &str) -> String {
    format!(
        "{message:.LONGEST_MESSAGE$}{}",
        if message.chars().nth(LONGEST_MESSAGE).is_some() { "…" } else { "" }
    )
}

/// A finding that stands for the rest of its kind has several.
pub fn subjects(finding: &Finding) -> Vec<&str> {
    match finding.evidence.get("subjects").and_then(Value::as_array) {
        Some(all) => all.iter().filter_map(Value::as_str).collect(),
        None => vec![&finding.subject],
    }
}

/// If it points at the machine: whether it is of a kind that ends jobs.
fn is_fatal(finding: &Finding, gpu: Option<&GpuResult>) -> Option<bool> {
    let figure = |key| gpu.and_then(|gpu| gpu.figures.number(key)).unwrap_or(0.0);
    let evidence = |key| finding.evidence.get(key).unwrap_or(&Value::Null);
    let told_by_the_driver = || evidence("xids").as_array().into_iter().flatten().map(Value::as_u64);
    match finding.kind.as_str() {
        "gpu_lost" => Some(gpu.is_some()),
        "ecc" => Some(figure(GpuFigure::EccUncorrected) > 0.0),
        "xid" => {
            let codes = Vec::from_iter(gpu?.xids.iter().flatten().filter(|code| !is_the_jobs_own(**code)));
            // A row that waits to be remapped, and errors that were corrected, let the job go on.
            (!codes.is_empty()).then(|| codes.iter().any(|code| !matches!(code, Some(63 | 92))))
        }
        "crash" if *evidence("cause") == CrashCause::Xid.to_string() => {
            let is_own = told_by_the_driver().next().is_some() && told_by_the_driver().all(is_the_jobs_own);
            (!is_own).then_some(true)
        }
        "slow_gpu" | "slow_rank" | "nvlink_down" | "fewer_gpus" | "gpu_busy_before" | "network_errors" => {
            Some(false)
        }
        _ => None,
    }
}

/// Those on which the job failed: at its end, or in an attempt that was then replaced.
fn nodes_of_failures(result: &RunResult) -> HashSet<&str> {
    let (has_failed, mut members) = (matches!(result.status, Status::Failed | Status::Lost), HashSet::new());
    let failed =
        result.attempts.iter().rev().filter(|attempt| match members.insert(attempt.member.as_str()) {
            true => has_failed,
            false => attempt.exit_code != Some(0),
        });
    failed.map(|attempt| attempt.node.as_str()).collect()
}

pub fn of(result: &RunResult) -> Vec<NodeFault> {
    let failed = nodes_of_failures(result);
    let gpus = HashMap::<_, _>::from_iter(result.gpus.iter().map(|gpu| (gpu.uuid.as_str(), gpu)));
    let fault = |finding: &Finding, subject: &str| {
        let uuid = finding.evidence.get("gpu").and_then(Value::as_str).unwrap_or(subject);
        let gpu = gpus.get(uuid).copied();
        let is_fatal = is_fatal(finding, gpu)?;
        let rank = || {
            let number = subject.strip_prefix("rank ")?.parse().ok();
            result.ranks.iter().find(|rank| rank.place.rank == number)?.place.node.clone()
        };
        let host = || Some(result.hosts.iter().find(|host| host.member.as_str() == subject)?.node.clone());
        let node = finding.node.clone().or(gpu.map(|gpu| gpu.node.clone())).or_else(rank).or_else(host)?;
        Some(NodeFault {
            kind: finding.kind.clone(),
            message: match subject == finding.subject {
                true => brief(&finding.message),
                false => format!("{subject} is one of many with this finding"),
            },
            gpu_uuid: gpu.map(|gpu| gpu.uuid.clone()),
            gpu_serial: gpu.and_then(|gpu| gpu.figures.get(GpuFigure::Serial).as_str().map(Into::into)),
            is_failure: is_fatal && failed.contains(&*node),
            node,
        })
    };
    let all = result
        .findings
        .iter()
        .flat_map(|finding| subjects(finding).into_iter().map(move |one| (finding, one)));
    all.filter_map(|(finding, subject)| fault(finding, subject)).collect()
}
