//! Holds each node or group against its peers on one workload, and finds the node at fault in a slow group.

use super::workloads::Workload;
use super::{Criteria, Dossier, NodeRate, WorkloadLevel};
use crate::median;
use crate::table::{common_rate, rate_like, why_it_failed};
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::text::{number, tidy};
use trainmeter_model::{EndReason, FindingKind, RunResult, RunSummary, Status, unix_ms};

/// The more nodes there are, the further the last healthy one lies from the rest.
const DEVIATIONS: f64 = 4.0;
const LEAST_PEERS_FOR_A_SPREAD: usize = 5;
/// However much peers vary, so many tolerances below them is slow.
const MOST_TOLERANCES: f64 = 3.0;
/// Among fewer groups than this, those of one slow node may be most.
const FEW_GROUPS: usize = 8;
/// Ranks that wait for each other end within these seconds, or this share of their run.
const IN_STEP: (f64, f64) = (5.0, 0.25);

enum Standing {
    Good,
    /// It is slower than its peers.
    Slow(String),
    /// It fails whatever its peers do.
    Unfit(String),
    Unsure(String),
    /// There is nothing to hold it against.
    Alone,
}

/// The usual rate, and the least that is not slow.
fn level(mut rates: Vec<f64>, group_size: usize, tolerance: f64) -> Option<(f64, f64)> {
    rates.sort_by(f64::total_cmp);
    // One slow node slows every group that it is in, which in a small cluster is most of them.
    let healthy = *rates
        .get(if group_size == 1 { rates.len() / 2 } else { rates.len() * 3 / 4 })
        .filter(|_| rates.len() > 1)?;
    rates.retain(|rate| *rate >= healthy * (1.0 - MOST_TOLERANCES * tolerance));
    let usual = if group_size > 1 && rates.len() < FEW_GROUPS { healthy } else { rates[rates.len() / 2] };
    let deviations = rates.iter().map(|rate| (rate / usual - 1.0).abs());
    let spread = median(deviations.collect())
        .filter(|_| rates.len() >= LEAST_PEERS_FOR_A_SPREAD)
        .map_or(0.0, |median| 1.4826 * median);
    Some((usual, usual * (1.0 - (DEVIATIONS * spread).clamp(tolerance, MOST_TOLERANCES * tolerance))))
}

/// The rate is that of one node if the others did not wait for it, and then says nothing of them.
fn ran_apart(run: &RunResult) -> bool {
    let finished =
        run.attempts.iter().filter(|attempt| !attempt.member.is_launcher() && attempt.exit_code == Some(0));
    let ends_s =
        || finished.clone().filter_map(|attempt| Some(unix_ms(attempt.ended_at.as_ref()?)? as f64 / 1e3));
    let apart_s = ends_s().fold(f64::MIN, f64::max) - ends_s().fold(f64::MAX, f64::min);
    run.end_reason == Some(EndReason::Exited)
        && run.nodes_of_agents().len() > 1
        && apart_s > IN_STEP.0.max(IN_STEP.1 * run.duration_s.unwrap_or(0.0))
}

/// Of the good runs of one group.
#[derive(Clone, Copy)]
struct Rates {
    median: f64,
    /// A standard error, as a share of the median.
    error: f64,
    least: f64,
}

fn standing(
    runs: &[&RunResult],
    rates: Option<Rates>,
    level: Option<(f64, f64)>,
    min: Option<f64>,
    unit: &str,
) -> Standing {
    let mut findings = runs.iter().flat_map(|run| &run.findings);
    if let Some(wrong) = findings.find(|finding| finding.kind == FindingKind::WRONG_VALUES) {
        return Standing::Unfit(wrong.message.clone());
    }
    let latest = runs[runs.len() - 1];
    let failure = match () {
        () if latest.status == Status::Running => Some(format!("{} is still running", latest.id)),
        () if !RunSummary::of(latest).is_good() => {
            Some(format!("{} did not do its work: {}", latest.id, why_it_failed(latest)))
        }
        () => ran_apart(latest).then(|| format!("the nodes of {} did not work in step", latest.id)),
    };
    let Some(Rates { median: rate, error, least }) = rates else {
        return Standing::Unsure(failure.unwrap_or(format!("{} has no {unit}", latest.id)));
    };
    let shown = format!("{} {unit}", number(rate));
    let below = |usual: f64| {
        format!("{shown} is {:.1}% below the peers' {}", 100.0 * (1.0 - rate / usual), number(usual))
    };
    match (min, level, failure) {
        (Some(min), ..) if least < min => {
            Standing::Unfit(format!("{} {unit} is below the minimum of {min}", number(least)))
        }
        (_, Some((usual, limit)), _) if rate * (1.0 + 1.96 * error) < limit => Standing::Slow(below(usual)),
        (_, Some((usual, limit)), _) if rate < limit => {
            Standing::Unsure(below(usual) + ", but its runs were too uneven to be sure")
        }
        (.., Some(failure)) => Standing::Unsure(failure),
        (None, None, _) => Standing::Alone,
        _ => Standing::Good,
    }
}

pub fn judge(workload: &Workload<'_>, criteria: &Criteria, dossier: &mut Dossier) -> WorkloadLevel {
    let good = BTreeMap::from_iter(workload.groups.iter().map(|(nodes, runs)| {
        (nodes, Vec::from_iter(runs.iter().copied().filter(|run| RunSummary::of(run).is_good())))
    }));
    let like = common_rate(&Vec::from_iter(good.values().flatten().copied()), criteria.unit.as_deref());
    let unit = like.map(|like| like.scoped_unit());
    let rates = BTreeMap::from_iter(good.iter().filter_map(|(nodes, runs)| {
        let (rates, errors): (Vec<_>, _) = runs.iter().filter_map(|run| rate_like(run, like?)).unzip();
        let least = rates.iter().copied().reduce(f64::min)?;
        Some((*nodes, Rates { median: median(rates)?, error: median(errors)?, least }))
    }));
    let size = workload.groups.keys().next().map_or(1, Vec::len);
    let level = level(rates.values().map(|rates| rates.median).collect(), size, criteria.tolerance);
    let shown_unit = unit.as_ref().or(criteria.unit.as_ref()).map_or("throughput", String::as_str);
    let standings = Vec::from_iter(workload.groups.iter().map(|(nodes, runs)| {
        (nodes, standing(runs, rates.get(nodes).copied(), level, criteria.min, shown_unit))
    }));
    blame(&workload.title, &standings, dossier);

    let mut best = BTreeMap::<&String, f64>::new();
    for (nodes, Rates { median: rate, .. }) in &rates {
        nodes.iter().for_each(|node| {
            _ = best.entry(node).and_modify(|best| *best = best.max(*rate)).or_insert(*rate)
        });
    }
    for (node, rate) in best {
        let against_peers = level.map(|(usual, _)| tidy(rate / usual - 1.0));
        dossier.of(node).rates.push(NodeRate {
            workload: workload.title.clone(),
            unit: shown_unit.into(),
            rate,
            against_peers,
        });
    }
    let runs = || workload.groups.values().flatten();
    WorkloadLevel {
        workload: workload.title.clone(),
        command: runs().next().map_or(Vec::new(), |run| run.command.clone()),
        runs: runs().count(),
        unit,
        usual: level.map(|(usual, _)| usual),
        limit: level.map(|(_, limit)| tidy(limit)),
    }
}

/// A group is as slow as its slowest node, so a good one clears all of its nodes.
fn blame(title: &str, standings: &[(&Vec<String>, Standing)], dossier: &mut Dossier) {
    let mut by_node = BTreeMap::<&String, Vec<&(&Vec<String>, Standing)>>::new();
    standings
        .iter()
        .for_each(|group| group.0.iter().for_each(|node| by_node.entry(node).or_default().push(group)));
    let is_cleared =
        |node: &String| by_node[node].iter().any(|(_, standing)| matches!(standing, Standing::Good));
    let mut blamed = BTreeSet::new();
    for (&node, groups) in &by_node {
        let evidence = dossier.of(node);
        if is_cleared(node) {
            evidence.is_cleared = true;
            continue;
        }
        let bad = Vec::from_iter(
            groups.iter().filter(|(_, standing)| matches!(standing, Standing::Slow(_) | Standing::Unfit(_))),
        );
        // One slow pair may be the fault of the path between them.
        let is_the_only_suspect =
            |nodes: &Vec<String>| nodes.iter().all(|other| other == node || is_cleared(other));
        let is_singled_out =
            bad.iter().any(|(nodes, _)| nodes.len() == 1 || (bad.len() > 1 && is_the_only_suspect(nodes)));
        blamed.extend(is_singled_out.then_some(node));
        for (nodes, standing) in groups {
            let others = Vec::from_iter(nodes.iter().filter(|other| *other != node).map(String::as_str));
            let place = if others.is_empty() {
                title.into()
            } else {
                format!("{title}, with {}", others.join(" and "))
            };
            match standing {
                Standing::Slow(what) | Standing::Unfit(what) if is_singled_out => {
                    evidence.faults.push(format!("in {place}, {what}"))
                }
                Standing::Slow(what) | Standing::Unfit(what) => evidence
                    .doubts
                    .push(format!("in {place}, {what}, and no other pairing singles out a node")),
                Standing::Unsure(what) => evidence.doubts.push(format!("in {place}, {what}")),
                Standing::Alone => {
                    _ = evidence.not_checked.insert(format!("speed in {title}: it has no peer"))
                }
                Standing::Good => {}
            }
        }
    }
    for (nodes, standing) in
        standings.iter().filter(|(nodes, _)| nodes.iter().all(|node| !blamed.contains(node)))
    {
        let are_cleared = nodes.iter().all(is_cleared);
        let (reasons, what) = match standing {
            Standing::Unfit(what) => (&mut dossier.faults, what),
            Standing::Slow(what) | Standing::Unsure(what) if are_cleared => (&mut dossier.doubts, what),
            _ => continue,
        };
        let advice =
            if are_cleared { "; each is good with others, so check the path between them" } else { "" };
        reasons.push(format!("in {title}, on {}, {what}{advice}", nodes.join(" and ")));
    }
}
