//! Each node's record over many runs.

use crate::progress::median;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::matrix::{CASE_LABEL, NODES_LABEL, REPEAT_LABEL};
use trainmeter_model::text::{self, tidy};
use trainmeter_model::{
    FindingKind, GpuFigure, NodeFault, RateScope, RateUnit, RunResult, RunSummary, Status,
};

/// Nodes whose speeds differ by less are in the order of their names.
const SPEED_GRAIN: f64 = 0.001;

#[derive(Default, Serialize)]
pub struct NodeRow {
    pub node: String,
    pub runs: usize,
    /// Only findings that point at this node count.
    pub runs_with_findings: usize,
    /// The runs that failed with a fault of its hardware.
    pub failures: usize,
    /// Over that of its peers on like work: 0.9 is a tenth slower.
    pub speed: Option<f64>,
    pub runs_compared: usize,
    /// In how many runs it had each kind.
    pub findings: BTreeMap<FindingKind, usize>,
    pub last_run_at: Option<String>,
}

#[derive(Serialize)]
pub struct NodeHistory {
    #[serde(flatten)]
    pub row: NodeRow,
    pub gpus: Vec<NodeGpu>,
    /// The newest first.
    pub history: Vec<NodeRun>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct NodeRun {
    pub id: String,
    pub started_at: Option<String>,
    pub status: Status,
    pub nodes: usize,
    pub throughput: Option<String>,
    pub speed: Option<f64>,
    pub findings: Vec<NodeFault>,
}

/// As the newest run that had it saw it.
#[derive(Default, Serialize)]
pub struct NodeGpu {
    pub index: Option<u64>,
    pub name: Option<String>,
    pub uuid: String,
    pub serial: Option<String>,
    pub pci_address: Option<String>,
    pub driver_version: Option<String>,
    pub last_run: String,
    pub runs_with_findings: usize,
}

/// Each node's median over the median of those medians. Of two nodes, the faster is taken for the healthy one.
pub(super) fn against_peers<Node: Ord>(rates: BTreeMap<Node, Vec<f64>>) -> Vec<(Node, f64)> {
    let own = Vec::from_iter(rates.into_iter().filter_map(|(node, rates)| Some((node, median(rates)?))));
    let usual = median(own.iter().map(|(_, rate)| -rate).collect()).filter(|_| own.len() > 1);
    own.into_iter().filter_map(|(node, rate)| Some((node, rate / -usual?))).collect()
}

/// What runs must share for their rates to be held against each other.
fn work(run: &RunSummary) -> Option<(String, f64)> {
    let headline = run.throughput.first()?;
    let steady = |unit: &RateUnit| {
        run.throughput.iter().find(|entry| entry.unit == *unit && entry.scope == RateScope::Job)?.steady
    };
    let step_size = [RateUnit::Tokens, RateUnit::Samples].map(|unit| {
        steady(&unit).zip(steady(&RateUnit::Steps)).map(|(work, steps)| format!("{:.1e}", work / steps))
    });
    let is_about_the_work = |key: &str| ![CASE_LABEL, NODES_LABEL, REPEAT_LABEL, "node"].contains(&key);
    let labels = Vec::from_iter(run.labels.iter().filter(|(key, _)| is_about_the_work(key)));
    let code = (&run.provenance.git_commit, run.usage.as_ref()?.command_checksum);
    let size = (&run.gpu_names, run.gpu_count, run.world_size, step_size);
    let key = format!("{:?}", (&run.namespace, &run.name, labels, code, size, headline.scoped_unit()));
    Some((key, headline.rate().filter(|rate| *rate > 0.0)?))
}

/// By run and node. A run on several nodes is as slow as the slowest, so only its ranks' own times can tell them apart.
fn speeds(runs: &[RunSummary]) -> BTreeMap<(&str, &str), f64> {
    let (mut speeds, mut alike) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for run in runs.iter().filter(|run| run.fits_a_baseline()) {
        let Some(usage) = &run.usage else { continue };
        speeds.extend(usage.node_speeds.iter().map(|(node, speed)| ((&*run.id, &**node), *speed)));
        if let ([node], Some((key, rate)), false) = (&run.nodes[..], work(run), usage.has_unseen_gpus) {
            alike.entry(key).or_default().push((&*run.id, &**node, rate));
        }
    }
    for group in alike.into_values() {
        let mut rates = BTreeMap::<_, Vec<_>>::new();
        group.iter().for_each(|(_, node, rate)| rates.entry(*node).or_default().push(*rate));
        if let Some((node, speed)) = against_peers(rates.clone()).first() {
            let usual = median(rates[node].clone()).unwrap_or(0.0) / speed;
            speeds.extend(group.iter().map(|(id, node, rate)| ((*id, *node), rate / usual)));
        }
    }
    speeds
}

fn faults(run: &RunSummary) -> &[NodeFault] {
    run.usage.as_ref().map_or(&[], |usage| &usage.faults)
}

fn nodes_of(run: &RunSummary) -> BTreeSet<&String> {
    run.nodes.iter().chain(faults(run).iter().map(|fault| &fault.node)).collect()
}

/// `runs` are oldest first. The worst node comes first.
pub fn nodes(runs: &[RunSummary]) -> Vec<NodeRow> {
    rows(runs, &speeds(runs))
}

fn rows(runs: &[RunSummary], speeds: &BTreeMap<(&str, &str), f64>) -> Vec<NodeRow> {
    let mut rows = BTreeMap::<&str, (NodeRow, Vec<f64>, Option<&String>)>::new();
    for run in runs {
        for node in nodes_of(run) {
            let (row, _, last_at) = rows.entry(node).or_default();
            let own = || faults(run).iter().filter(|fault| fault.node == *node);
            row.runs += 1;
            row.runs_with_findings += usize::from(own().next().is_some());
            row.failures += usize::from(own().any(|fault| fault.is_failure));
            for kind in BTreeSet::from_iter(own().map(|fault| &fault.kind)) {
                *row.findings.entry(kind.clone()).or_default() += 1;
            }
            *last_at = run.started_at.as_ref().or(run.stored_at.as_ref());
        }
    }
    for (&(_, node), &speed) in speeds {
        rows.entry(node).and_modify(|(_, speeds, _)| speeds.push(speed));
    }
    let mut rows = Vec::from_iter(rows.into_iter().map(|(node, (row, speeds, last_at))| NodeRow {
        node: node.into(),
        runs_compared: speeds.len(),
        speed: median(speeds).map(|speed| tidy((speed / SPEED_GRAIN).round() * SPEED_GRAIN)),
        last_run_at: last_at.cloned(),
        ..row
    }));
    rows.sort_by(|a, b| {
        let [first, second] = [a, b].map(|row| row.speed.unwrap_or(1.0).min(1.0));
        (b.failures, b.runs_with_findings)
            .cmp(&(a.failures, a.runs_with_findings))
            .then(first.total_cmp(&second))
    });
    rows
}

impl NodeHistory {
    /// Its GPUs are those that findings name, until [`Self::add_gpus`] is given results.
    pub fn of(node: &str, runs: &[RunSummary]) -> Option<Self> {
        let speeds = speeds(runs);
        let row = rows(runs, &speeds).into_iter().find(|row| row.node == node)?;
        let own = runs.iter().rev().filter(|run| nodes_of(run).iter().any(|own| *own == node));
        let history = Vec::from_iter(own.map(|run| NodeRun {
            id: run.id.clone(),
            started_at: run.started_at.clone().or(run.stored_at.clone()),
            status: run.status,
            nodes: run.nodes.len(),
            throughput: run.throughput.first().and_then(text::rate),
            speed: speeds.get(&(&run.id, node)).copied().map(tidy),
            findings: faults(run).iter().filter(|fault| fault.node == node).cloned().collect(),
        }));
        let mut gpus = BTreeMap::<&String, NodeGpu>::new();
        for run in &history {
            let named =
                run.findings.iter().filter_map(|fault| Some((fault.gpu_uuid.as_ref()?, &fault.gpu_serial)));
            for (uuid, serial) in BTreeSet::from_iter(named) {
                let (serial, last_run) = (serial.clone(), run.id.clone());
                let new = NodeGpu { uuid: uuid.clone(), serial, last_run, ..NodeGpu::default() };
                gpus.entry(uuid).or_insert(new).runs_with_findings += 1;
            }
        }
        Some(Self { row, gpus: gpus.into_values().collect(), history, notes: Vec::new() })
    }

    /// Give it the newest result first.
    pub fn add_gpus(&mut self, result: &RunResult) {
        for gpu in result.gpus.iter().filter(|gpu| gpu.node == self.row.node) {
            let known = self.gpus.iter().position(|known| known.uuid == gpu.uuid);
            if known.is_some_and(|known| self.gpus[known].name.is_some()) {
                continue;
            }
            let text = |key| gpu.figures.get(key).as_str().map(Into::into);
            let runs_with_findings = known.map_or(0, |known| self.gpus.remove(known).runs_with_findings);
            self.gpus.push(NodeGpu {
                index: gpu.figures.get(GpuFigure::Index).as_u64(),
                name: gpu.name.clone(),
                uuid: gpu.uuid.clone(),
                serial: text(GpuFigure::Serial),
                pci_address: text(GpuFigure::PciAddress),
                driver_version: text(GpuFigure::DriverVersion),
                last_run: result.id.clone(),
                runs_with_findings,
            });
        }
        self.gpus.sort_by_key(|gpu| gpu.index);
    }
}
