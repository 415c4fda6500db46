//! Many runs together: who used the GPUs and what was lost, and which machines are at fault.
//!
//! [`usage_of`] takes from one result the little that both need.

pub(crate) mod faults;
pub mod nodes;
pub mod usage;

use crate::holdings;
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
    let costs = costs(result, gpu_hours);
    RunUsage {
        has_unseen_gpus: completeness.agents_seen < completeness.agents_expected.unwrap_or(0)
            || result.nodes().len() > result.nodes_of_agents().len(),
        models: if models.len() > 1 { models } else { BTreeMap::new() },
        started_up_unix_s: goodput
            .and_then(|goodput| Some(holdings::started_unix_s(result)? + goodput.startup_s?)),
        stalls_share: goodput.and_then(|goodput| share(goodput.stalls_s)),
        restarts_share: goodput.and_then(|goodput| share(goodput.restarts_s? - queued_s + goodput.redone_s)),
        idle_share: idle_share(result, &costs, gpu_hours),
        energy_j: energies.iter().copied().reduce(|a, b| a + b).map(tidy),
        has_all_energy: energies.len() == result.gpus.len(),
        costs: costs.iter().take(MOST_COSTS).cloned().collect(),
        faults: faults::of(result),
        node_speeds: node_speeds(result),
        command_checksum: crc32fast::hash(result.command.join("\0").as_bytes()),
        held,
    }
}

fn idle_share(result: &RunResult, costs: &[FindingCost], held_gpu_hours: f64) -> Option<f64> {
    let idle = costs.iter().filter(|cost| cost.kind == FindingKind::IDLE_GPU).map(|cost| cost.gpu_hours);
    let was_checked = !result.not_checked.contains_key(&FindingKind::IDLE_GPU);
    let hours = idle.reduce(|a, b| a + b).or(was_checked.then_some(0.0))?;
    (held_gpu_hours > 0.0).then(|| tidy((hours / held_gpu_hours).min(1.0)))
}

/// One for each kind and node, the costliest first.
fn costs(result: &RunResult, held_gpu_hours: f64) -> Vec<FindingCost> {
    let gpus = holdings::hours_of_gpus(result);
    let idle_hours =
        |subject: &str| if subject == "all" { Some(held_gpu_hours) } else { gpus.get(subject).copied() };
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    result
        .findings
        .iter()
        .for_each(|finding| alike.entry((&finding.kind, &finding.node)).or_default().push(finding));
    let costs = alike.into_iter().filter_map(|((kind, _), found)| {
        // Idle GPUs add up. Several slow ones hold up the same steps.
        let gpu_hours = match *kind == FindingKind::IDLE_GPU {
            true => found.iter().flat_map(|finding| faults::subjects(finding)).filter_map(idle_hours).sum(),
            false => found.iter().filter_map(|finding| finding.cost.as_ref()?.gpu_hours).reduce(f64::max)?,
        };
        let more =
            if found.len() > 1 { format!("; and {} more like it", found.len() - 1) } else { String::new() };
        let message = faults::brief(&found[0].message) + &more;
        Some(FindingCost { kind: kind.clone(), message, gpu_hours: tidy(gpu_hours.min(held_gpu_hours)) })
    });
    let mut costs = Vec::from_iter(costs.filter(|cost| cost.gpu_hours > 0.0));
    costs.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours));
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
