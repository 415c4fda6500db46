//! When a run held how many GPUs.

use crate::attempt::{Attempt, latest_of_each_member};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use trainmeter_model::{AttemptResult, GapKind, GpuResult, Holding, RunResult, unix_ms};

/// Changes that are closer than this are one, so that a thousand nodes' starts are not a thousand holdings.
const GRAIN_SHARE: f64 = 1e-3;

fn unix_s(timestamp: &Option<String>) -> Option<f64> {
    Some(unix_ms(timestamp.as_ref()?)? as f64 / 1e3)
}

pub fn started_unix_s(result: &RunResult) -> Option<f64> {
    result.started_unix_ms.map(|ms| ms as f64 / 1e3).or(unix_s(&result.started_at))
}

fn span(attempt: &AttemptResult, result: &RunResult) -> Option<[f64; 2]> {
    let started_s = started_unix_s(result)?;
    if let Some(span_s) = attempt.span_s {
        return Some(span_s.map(|since_s| started_s + since_s));
    }
    // A result of an earlier release has whole seconds, and tells of an agent that died by a gap.
    let silence = result.completeness.gaps.iter().find(|gap| {
        (&gap.member, &gap.kind) == (&attempt.member, &GapKind::Records)
            && gap.reason.contains("silent")
            && gap.from >= attempt.started_at
    });
    let ended_at = attempt.ended_at.clone().or_else(|| silence?.from.clone());
    let from_s =
        if attempt.started_at == result.started_at { started_s } else { unix_s(&attempt.started_at)? };
    let to_s = unix_s(&ended_at).filter(|_| ended_at != result.ended_at);
    Some([from_s, to_s.or(result.duration_s.map(|seconds| started_s + seconds))?])
}

pub fn of(result: &RunResult) -> Vec<Holding> {
    let spans = result.attempts.iter().filter_map(|attempt| Some((attempt, span(attempt, result)?)));
    let (mut held, grain_s) = (Vec::<Holding>::new(), GRAIN_SHARE * result.duration_s.unwrap_or(0.0));
    for pair in result.gpu_counts(spans).windows(2) {
        let [(from_unix_s, gpus), (to_unix_s, _)] = *pair else { continue };
        let next = Holding { from_unix_s, to_unix_s, gpus: gpus as f64 };
        match held.last_mut().filter(|last| last.to_unix_s == from_unix_s) {
            _ if gpus == 0 || to_unix_s == from_unix_s => {}
            Some(last) if last.gpus == next.gpus || to_unix_s - last.from_unix_s < grain_s => {
                let gpu_s = 3600.0 * gpu_hours(&[*last, next], f64::MIN..f64::MAX);
                let mean =
                    if last.gpus == next.gpus { last.gpus } else { gpu_s / (to_unix_s - last.from_unix_s) };
                (last.to_unix_s, last.gpus) = (to_unix_s, mean);
            }
            _ => held.push(next),
        }
    }
    held
}

/// Without those that the job has moved away from.
pub fn last_nodes(attempts: &[Attempt]) -> BTreeSet<&String> {
    latest_of_each_member(attempts).into_iter().map(|last| &last.source.node).collect()
}

pub fn last_gpu_count(result: &RunResult, attempts: &[Attempt]) -> usize {
    let nodes = last_nodes(attempts);
    result.gpus.iter().filter(|gpu| nodes.contains(&gpu.node)).count().min(result.gpus_at_once())
}

/// In a job that was restarted, notes which attempts had each GPU.
pub fn name_attempts(gpus: &mut [GpuResult], in_order: &[&Attempt]) {
    if BTreeSet::from_iter(in_order.iter().map(|attempt| &attempt.member)).len() == in_order.len() {
        return;
    }
    let mut places = BTreeMap::<&str, Vec<usize>>::new();
    for (place, attempt) in in_order.iter().enumerate() {
        attempt.gpu_uuids.iter().for_each(|uuid| places.entry(uuid).or_default().push(place));
    }
    gpus.iter_mut().for_each(|gpu| gpu.attempts = places.remove(&*gpu.uuid).unwrap_or_default());
}

/// How long any of these spans lasted. They may overlap.
fn hours_within(mut spans: Vec<[f64; 2]>) -> f64 {
    spans.sort_by(|a, b| a[0].total_cmp(&b[0]));
    let add = |(seconds, until_s): (f64, f64), [from_s, to_s]: [f64; 2]| {
        (seconds + (to_s - from_s.max(until_s)).max(0.0), to_s.max(until_s))
    };
    spans.into_iter().fold((0.0, f64::MIN), add).0 / 3600.0
}

/// By UUID, for how long the run held each GPU. Time in a queue or on other GPUs does not count.
pub fn hours_of_gpus(result: &RunResult) -> BTreeMap<&str, f64> {
    let mut of_nodes = BTreeMap::<&str, Vec<usize>>::new();
    for (place, attempt) in result.attempts.iter().enumerate().filter(|(_, attempt)| attempt.gpus != Some(0))
    {
        of_nodes.entry(&attempt.node).or_default().push(place);
    }
    let hours = |gpu: &GpuResult| {
        let places = if gpu.attempts.is_empty() { of_nodes.get(&*gpu.node)? } else { &gpu.attempts };
        let spans =
            Vec::from_iter(places.iter().filter_map(|place| span(result.attempts.get(*place)?, result)));
        (!spans.is_empty()).then(|| hours_within(spans))
    };
    result.gpus.iter().filter_map(|gpu| Some((&*gpu.uuid, hours(gpu)?))).collect()
}

pub fn gpu_hours(held: &[Holding], period: Range<f64>) -> f64 {
    let within_s =
        |one: &Holding| (one.to_unix_s.min(period.end) - one.from_unix_s.max(period.start)).max(0.0);
    held.iter().fold(0.0, |hours, one| hours + one.gpus * within_s(one) / 3600.0)
}
