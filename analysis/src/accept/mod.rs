//! Turns runs on single nodes, pairs or groups into a verdict for each node.

mod hardware;
mod speed;
mod workloads;

use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::{GpuFigure, RunResult};

pub struct Criteria {
    /// How much slower than its peers a node may always be.
    pub tolerance: f64,
    /// The least rate that passes.
    pub min: Option<f64>,
    pub unit: Option<String>,
    /// Nodes that get a row even if they have no run.
    pub expected: Vec<String>,
}

impl Default for Criteria {
    fn default() -> Self {
        Self { tolerance: crate::compare::DEFAULT_TOLERANCE, min: None, unit: None, expected: Vec::new() }
    }
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Fitness {
    Pass,
    Unchecked,
    Fail,
}

#[derive(Serialize)]
pub struct ClusterVerdict {
    pub verdict: Fitness,
    /// The worst first.
    pub nodes: Vec<NodeVerdict>,
    /// The nodes that fail, as Slurm's `--exclude` takes them.
    pub exclude: String,
    pub tolerance: f64,
    pub min: Option<f64>,
    pub workloads: Vec<WorkloadLevel>,
    /// Why each of some runs has no part in the verdicts.
    pub left_out: Vec<String>,
    /// What has failed, though no node can be blamed for it.
    pub faults: Vec<String>,
    /// What keeps the cluster from passing, though each node may have.
    pub doubts: Vec<String>,
}

impl ClusterVerdict {
    /// That of the worst node. A run that is left out may be the only one of a node.
    pub fn worst(&self) -> Fitness {
        let least = match () {
            () if !self.faults.is_empty() => Fitness::Fail,
            () if self.left_out.is_empty() && self.doubts.is_empty() => Fitness::Pass,
            () => Fitness::Unchecked,
        };
        self.nodes.iter().map(|node| node.verdict).fold(least, Fitness::max)
    }
}

#[derive(Serialize)]
pub struct NodeVerdict {
    pub node: String,
    pub verdict: Fitness,
    /// Why it has not passed.
    pub reasons: Vec<String>,
    /// What could not be looked for on it.
    pub not_checked: BTreeSet<String>,
    /// For each workload, that of the best group that it was in.
    pub rates: Vec<NodeRate>,
    pub runs: Vec<String>,
    pub gpus: Vec<FittedGpu>,
}

#[derive(Serialize)]
pub struct NodeRate {
    pub workload: String,
    pub unit: String,
    pub rate: f64,
    /// The rate over its peers', less 1.
    pub against_peers: Option<f64>,
}

/// What is usual for like runs.
#[derive(Serialize)]
pub struct WorkloadLevel {
    pub workload: String,
    pub command: Vec<String>,
    pub runs: usize,
    pub unit: Option<String>,
    pub usual: Option<f64>,
    /// Below this, a node or a group is slower than its peers.
    pub limit: Option<f64>,
}

#[derive(Serialize)]
pub struct FittedGpu {
    pub index: Option<u32>,
    pub name: Option<String>,
    pub uuid: String,
    pub serial: Option<String>,
    pub pci_address: Option<String>,
    pub driver_version: Option<String>,
}

/// What has been found of one node.
#[derive(Default)]
struct Evidence {
    faults: Vec<String>,
    doubts: Vec<String>,
    /// Its speed has been held against something, and will do.
    is_cleared: bool,
    not_checked: BTreeSet<String>,
    rates: Vec<NodeRate>,
    runs: Vec<String>,
    /// By UUID.
    gpus: BTreeMap<String, FittedGpu>,
}

#[derive(Default)]
struct Dossier {
    nodes: BTreeMap<String, Evidence>,
    faults: Vec<String>,
    doubts: Vec<String>,
}

impl Dossier {
    fn of(&mut self, node: &str) -> &mut Evidence {
        self.nodes.entry(node.into()).or_default()
    }

    fn take_stock(&mut self, run: &RunResult, nodes: &[String]) {
        nodes.iter().for_each(|node| self.of(node).runs.push(run.id.clone()));
        for gpu in &run.gpus {
            let Some(node) = nodes.iter().find(|node| workloads::as_seen(run, nodes, node) == gpu.node)
            else {
                continue;
            };
            let text = |key| gpu.figures.get(key).as_str().map(str::to_owned);
            let fitted = FittedGpu {
                index: gpu.figures.number(GpuFigure::Index).map(|index| index as u32),
                name: gpu.name.clone(),
                uuid: gpu.uuid.clone(),
                serial: text(GpuFigure::Serial),
                pci_address: text(GpuFigure::PciAddress),
                driver_version: text(GpuFigure::DriverVersion),
            };
            self.of(node).gpus.insert(gpu.uuid.clone(), fitted);
        }
    }
}

impl Evidence {
    fn into_verdict(mut self, node: String) -> NodeVerdict {
        let verdict = match () {
            () if !self.faults.is_empty() => Fitness::Fail,
            () if self.is_cleared && self.doubts.is_empty() => Fitness::Pass,
            () => Fitness::Unchecked,
        };
        if verdict == Fitness::Unchecked && self.doubts.is_empty() {
            let lack = if self.runs.is_empty() {
                "it has no run"
            } else {
                "it has no peer on like work; give --min"
            };
            self.doubts.push(lack.into());
        }
        let (mut reasons, mut seen) = ([self.faults, self.doubts].concat(), BTreeSet::new());
        reasons.retain(|reason| seen.insert(reason.clone()));
        let mut gpus = Vec::from_iter(self.gpus.into_values());
        gpus.sort_by_key(|gpu| gpu.index);
        NodeVerdict {
            node,
            verdict,
            reasons,
            not_checked: self.not_checked,
            rates: self.rates,
            runs: self.runs,
            gpus,
        }
    }
}

/// `runs` are oldest first. An error says why they cannot be judged at all.
pub fn accept(runs: &[&RunResult], criteria: &Criteria) -> Result<ClusterVerdict, String> {
    let mut dossier = Dossier::default();
    criteria.expected.iter().for_each(|node| _ = dossier.of(node));
    let (workloads, left_out) = workloads::of(runs);
    let mut levels = Vec::new();
    for workload in &workloads {
        for (nodes, runs) in &workload.groups {
            runs.iter().for_each(|run| dossier.take_stock(run, nodes));
        }
        levels.push(speed::judge(workload, criteria, &mut dossier));
        hardware::judge(workload, &mut dossier);
    }
    let units = BTreeSet::from_iter(levels.iter().filter_map(|level| level.unit.clone()));
    if criteria.min.is_some() && units.len() > 1 {
        return Err(format!("--min could be in {}; --unit chooses", Vec::from_iter(units).join(" or ")));
    }
    let mut nodes =
        Vec::from_iter(dossier.nodes.into_iter().map(|(node, evidence)| evidence.into_verdict(node)));
    nodes.sort_by_key(|node| std::cmp::Reverse(node.verdict));
    if nodes.is_empty() {
        return Err(format!(
            "no run says which nodes it was on: {}",
            left_out.first().map_or("there is none", String::as_str)
        ));
    }
    let failed = nodes.iter().filter(|node| node.verdict == Fitness::Fail).map(|node| node.node.as_str());
    let cluster = ClusterVerdict {
        verdict: Fitness::Unchecked,
        exclude: Vec::from_iter(failed).join(","),
        nodes,
        tolerance: criteria.tolerance,
        min: criteria.min,
        workloads: levels,
        left_out,
        faults: dossier.faults,
        doubts: dossier.doubts,
    };
    Ok(ClusterVerdict { verdict: cluster.worst(), ..cluster })
}
