//! Many runs together: who used the GPUs and what was lost, and which machines are at fault.
//!
//! [`usage_of`] takes from one result the little that both need.

mod faults;
mod holdings;
pub mod nodes;
pub mod usage;

use crate::progress::median;
use std::collections::BTreeMap;
use trainmeter_model::text::tidy;
use trainmeter_model::{FindingCost, FindingKind, GpuFigure, RunResult, RunSummary, RunUsage};

const MOST_COSTS: usize = 10;

pub fn summary_with_usage(result: &RunResult) -> RunSummary {
    RunSummary { usage: Some(usage_of(result).into()), ..RunSummary::of(result) }
}

fn usage_of(result: &RunResult) -> RunUsage {
    let held = holdings::of(result);
    let held_s: f64 = held.iter().map(|one| one.to_unix_s - one.from_unix_s).sum();
    let gpu_hours = holdings::gpu_hours(&held, f64::MIN..f64::MAX);
    let share = |seconds: f64| (held_s > 0.0).then(|| tidy((seconds / held_s).clamp(0.0, 1.0)));
    let (goodput, completeness) = (result.goodput.as_ref(), &result.completeness);
    let queued_s = result.restarts.as_ref().and_then(|restarts| restarts.queued_s).unwrap_or(0.0);
    let energies =
        Vec::from_iter(result.gpus.iter().filter_map(|gpu| gpu.figures.number(GpuFigure::EnergyJ)));
    let mut models = BTreeMap::<String, usize>::new();
    result
        .gpus
        .iter()
        .filter_map(|gpu| gpu.name.clone())
        .for_each(|name| *models.entry(name).or_default() += 1);
    let is_named_after_it = result.command.iter().any(|word| {
        let file = word.rsplit('/').next().unwrap_or(word);
        file == result.name || file.rsplit_once('.').is_some_and(|(stem, _)| stem == result.name)
    });
    RunUsage {
        has_unseen_gpus: completeness.agents_seen < completeness.agents_expected.unwrap_or(0)
            || result.nodes().len() > result.nodes_of_agents().len(),
        models: if models.len() > 1 { models } else { BTreeMap::new() },
        started_up_unix_s: goodput
            .and_then(|goodput| Some(holdings::started_unix_s(result)? + goodput.startup_s?)),
        stalls_share: goodput.and_then(|goodput| share(goodput.stalls_s)),
        restarts_share: goodput.and_then(|goodput| share(goodput.restarts_s? - queued_s + goodput.redone_s)),
        idle_share: idle_share(result),
        energy_j: energies.iter().copied().reduce(|a, b| a + b).map(tidy),
        has_all_energy: energies.len() == result.gpus.len(),
        costs: costs(result, gpu_hours),
        faults: faults::of(result),
        node_speeds: node_speeds(result),
        command_checksum: is_named_after_it.then(|| crc32fast::hash(result.command.join("\0").as_bytes())),
        held,
    }
}

fn idle_share(result: &RunResult) -> Option<f64> {
    let idle = result.findings.iter().filter(|finding| finding.kind == FindingKind::IDLE_GPU);
    let count: usize = idle
        .map(
            |finding| {
                if finding.subject == "all" { result.gpus.len() } else { faults::subjects(finding).len() }
            },
        )
        .sum();
    let was_checked = !result.gpus.is_empty() && !result.not_checked.contains_key(&FindingKind::IDLE_GPU);
    (was_checked || count > 0).then(|| tidy(count as f64 / result.gpus.len().max(count) as f64))
}

fn costs(result: &RunResult, held_gpu_hours: f64) -> Vec<FindingCost> {
    let costs = result.findings.iter().filter_map(|finding| {
        let cost = finding.cost.as_ref()?;
        // A GPU is idle only while the job has it, and not while the job waits in a queue.
        let gpu_hours =
            if finding.kind == FindingKind::IDLE_GPU { cost.share * held_gpu_hours } else { cost.gpu_hours? };
        let (kind, message) = (finding.kind.clone(), faults::brief(&finding.message));
        Some(FindingCost { kind, message, gpu_hours: tidy(gpu_hours.min(held_gpu_hours)) })
    });
    let mut costs = Vec::from_iter(costs.filter(|cost| cost.gpu_hours > 0.0));
    costs.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours));
    costs.truncate(MOST_COSTS);
    costs
}

/// By the time that ranks of one group compute. Waits for data and for other ranks say nothing of a node.
fn node_speeds(result: &RunResult) -> BTreeMap<String, f64> {
    let mut groups = BTreeMap::<_, BTreeMap<_, Vec<f64>>>::new();
    for rank in result.ranks.iter().filter(|rank| rank.parts.wait_s.is_some()) {
        if let Some((node, seconds)) = rank.place.node.as_ref().zip(rank.parts.compute_s.filter(|s| *s > 0.0))
        {
            groups.entry(&rank.group).or_default().entry(node).or_default().push(1.0 / seconds);
        }
    }
    let mut speeds = BTreeMap::<String, Vec<f64>>::new();
    for (node, speed) in groups.into_values().flat_map(nodes::against_peers) {
        speeds.entry(node.clone()).or_default().push(speed);
    }
    speeds.into_iter().filter_map(|(node, own)| Some((node, (1e3 * median(own)?).round() / 1e3))).collect()
}

#[cfg(test)]
mod tests;
