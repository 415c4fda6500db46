//! The run's GPUs, each once by UUID, however many agents saw it.

use super::bounds;
use super::energy::Curve;
use super::history::{Fleet, History};
use super::owners::Users;
use crate::attempt::Attempt;
use crate::tally::GpuTallies;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use trainmeter_model::text::tidy;
use trainmeter_model::{Figures, GpuFigure, GpuNow, GpuResult, Member, Missing};
use trainmeter_proto::Metric::*;
use trainmeter_proto::samples::{Readings, places};
use trainmeter_proto::{GpuInventory, GpuUse, Metric, Unavailable, Xid};

/// How long one agent's silence is put down to its batches being on their way.
const PATIENCE_S: f64 = 30.0;
/// NVML may take this long to start, while the job too is only loading.
const LONGEST_START_S: f64 = 15.0;
/// The energy curves of a run's GPUs share this many points, so those of a large run are coarser.
const POINTS_OF_A_RUN: usize = 1 << 19;
const FEWEST_POINTS: usize = 62;
const MOST_POINTS: usize = 510;
const MOST_XIDS: usize = 64;
pub const NOT_LOOKED_FOR: &str = "no agent looked for any";
const TOO_SHORT: &str = "the job ended before a second sample";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Gpus {
    /// Shared, so that a live result does not copy them.
    gpus: Vec<Arc<GpuState>>,
    indexes: HashMap<String, usize>,
    last_index: usize,
    /// For each, the one that was named after it last time. An agent samples its GPUs in turn.
    successors: Vec<usize>,
    absence: Option<String>,
    pub fleet: Fleet,
    /// The node and the index of each GPU that had fallen off the bus before the job began.
    pub lost_before: BTreeSet<(String, u32)>,
    /// The indexes of those that turned out to be other jobs'.
    neighbours: BTreeSet<usize>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct GpuState {
    pub described: trainmeter_proto::Gpu,
    pub node: String,
    users: Users,
    /// Another job computed on it too.
    pub is_shared: bool,
    /// When it fell off the bus.
    pub lost_s: Option<f64>,
    /// How many readings of each metric were impossible.
    impossible: BTreeMap<Metric, u32>,
    tallies: GpuTallies,
    pub history: History,
    watches: Vec<GpuObserver>,
    reasons: BTreeMap<Metric, String>,
    /// When, through which attempt, and which.
    xids: Vec<(f64, usize, Option<u64>)>,
}

/// A time in which the GPU was the job's, and was watched by one agent after another.
#[derive(Clone, Serialize, Deserialize)]
struct GpuObserver {
    first_attempt: usize,
    /// The one whose samples count now.
    attempt: usize,
    curve: Curve,
}

/// A GPU in `config/hardware.json`.
#[derive(Serialize)]
pub struct Described<'a> {
    uuid: &'a str,
    name: &'a Option<String>,
    node: &'a str,
    #[serde(flatten)]
    figures: Figures<GpuFigure>,
}

impl Gpus {
    fn index(&mut self, uuid: &str) -> usize {
        let is_it = |&index: &usize| self.gpus.get(index).is_some_and(|gpu| gpu.described.uuid == uuid);
        let guess = self
            .successors
            .get(self.last_index)
            .copied()
            .into_iter()
            .chain([self.last_index + 1])
            .find(is_it);
        let index = guess.or_else(|| self.indexes.get(uuid).copied()).unwrap_or_else(|| {
            self.successors.push(0);
            self.indexes.insert(uuid.to_owned(), self.gpus.len());
            self.gpus.push(Arc::new(GpuState {
                described: trainmeter_proto::Gpu { uuid: uuid.into(), ..Default::default() },
                ..GpuState::default()
            }));
            self.gpus.len() - 1
        });
        self.successors[std::mem::replace(&mut self.last_index, index)] = index;
        index
    }

    fn named(&mut self, uuid: &str) -> &mut GpuState {
        let index = self.index(uuid);
        Arc::make_mut(&mut self.gpus[index])
    }

    pub fn get(&self, uuid: &str) -> Option<&GpuState> {
        self.indexes.get(uuid).map(|index| &*self.gpus[*index])
    }

    pub fn count(&self) -> usize {
        self.gpus.len()
    }

    pub fn all(&self) -> Vec<&GpuState> {
        let own = self.gpus.iter().enumerate().filter(|(index, _)| !self.neighbours.contains(index));
        own.map(|(_, gpu)| &**gpu).collect()
    }

    /// A pod has its GPUs to itself, and one that it leaves idle is still its own.
    pub fn note_use(&mut self, signs: &GpuUse, attempt: &Attempt) {
        let is_reachable = signs.is_reachable || attempt.source.pod.is_some();
        self.named(&signs.uuid).users.add(&GpuUse { is_reachable, ..signs.clone() });
    }

    /// Leaves out other jobs' GPUs, unless fewer would be left than the job is known to use.
    pub fn settle_owners(&mut self, least_count: Option<f64>, missing: &mut Missing) {
        let mut pids = BTreeMap::<String, BTreeSet<u32>>::new();
        self.gpus
            .iter()
            .for_each(|gpu| pids.entry(gpu.node.clone()).or_default().extend(&gpu.users.own_pids));
        for (index, gpu) in self.gpus.iter_mut().enumerate() {
            let job = &pids[&gpu.node];
            self.neighbours.extend(gpu.users.is_a_neighbours(job).then_some(index));
            if gpu.users.is_shared(job) {
                Arc::make_mut(gpu).is_shared = true;
            }
        }
        if ((self.gpus.len() - self.neighbours.len()) as f64) < least_count.unwrap_or(1.0) {
            self.neighbours.clear();
        }
        if !self.neighbours.is_empty() {
            let count = trainmeter_model::text::plural(self.neighbours.len(), "more GPU");
            missing.insert("gpus.others".into(), format!("{count} could be seen, which the job did not use"));
        }
    }

    pub fn absence(&self) -> &str {
        self.absence.as_deref().unwrap_or(NOT_LOOKED_FOR)
    }

    pub fn describe(&mut self, inventory: GpuInventory, attempt: &Attempt) {
        if !inventory.absence.is_empty() {
            self.absence.get_or_insert(inventory.absence);
        }
        self.lost_before
            .extend(inventory.lost_indexes.iter().map(|&index| (attempt.source.node.clone(), index)));
        for described in inventory.gpus {
            let gpu = self.named(&described.uuid);
            // A probe that starts again may get less out of a failing GPU.
            if gpu.described.name.is_none() {
                (gpu.described, gpu.node) = (described, attempt.source.node.clone());
            } else {
                gpu.described.has_xids = gpu.described.has_xids.max(described.has_xids);
            }
        }
    }

    pub fn explain(&mut self, unavailable: Unavailable, at_s: f64) {
        let gpu = self.named(&unavailable.subject);
        gpu.lost_s = gpu.lost_s.or(unavailable.is_lost.then_some(at_s));
        for metric in unavailable.metrics() {
            gpu.reasons.insert(metric, unavailable.reason.clone());
        }
    }

    pub fn xid(&mut self, xid: Xid, at_s: f64, attempt: usize) {
        const FALLEN_OFF_THE_BUS: u64 = 79;
        let GpuState { xids, lost_s, .. } = self.named(&xid.uuid);
        *lost_s = lost_s.or((xid.code == Some(FALLEN_OFF_THE_BUS)).then_some(at_s));
        let is_echo = |&(then_s, other, code): &(f64, usize, _)| {
            other != attempt && code == xid.code && (at_s - then_s).abs() < PATIENCE_S
        };
        if xids.len() < MOST_XIDS && !xids.iter().any(is_echo) {
            xids.push((at_s, attempt, xid.code));
        }
    }

    /// Returns the GPU's number if the sample counts, which it does not while another agent watches that GPU.
    pub fn sample(
        &mut self,
        uuid: &str,
        readings: &Readings,
        at_s: f64,
        index: usize,
        attempts: &[Attempt],
    ) -> Option<usize> {
        let gpu_index = self.index(uuid);
        let most_points = (POINTS_OF_A_RUN / self.gpus.len()).clamp(FEWEST_POINTS, MOST_POINTS);
        let (gpu, attempt) = (Arc::make_mut(&mut self.gpus[gpu_index]), &attempts[index]);
        let concurrent = |watch: &GpuObserver| {
            let owner = &attempts[watch.attempt];
            let slack_s = if owner.exit.is_some() { 0.0 } else { 2.0 * owner.interval_s() };
            let began_s = attempts[watch.first_attempt].started_s;
            watch.attempt == index || (attempt.started_s < owner.last_s() + slack_s && at_s >= began_s)
        };
        let position = gpu.watches.iter().rposition(concurrent).unwrap_or_else(|| {
            gpu.tallies.unchain();
            gpu.watches.reserve_exact(1);
            gpu.watches.push(GpuObserver { first_attempt: index, attempt: index, curve: Curve::default() });
            gpu.watches.len() - 1
        });
        let watch = &mut gpu.watches[position];
        let is_first = watch.curve.last_s() == 0.0;
        let elapsed_s = if is_first { 0.0 } else { at_s - watch.curve.last_s() };
        let owner = &attempts[watch.attempt];
        let owner_is_gone = owner.exit.is_some() || elapsed_s > PATIENCE_S + owner.interval_s();
        if (!is_first && elapsed_s <= 0.0) || (watch.attempt != index && !owner_is_gone) {
            return None;
        }
        watch.attempt = index;
        let longest_step_s = 3.0 * attempt.interval_s();
        let impossible = bounds::impossible(readings, &gpu.described);
        let sample = if impossible == 0 {
            readings
        } else {
            let metrics = places(impossible).filter_map(|place| Metric::try_from(place as i32).ok());
            metrics.for_each(|metric| *gpu.impossible.entry(metric).or_default() += 1);
            &Readings { present: readings.present & !impossible, ..*readings }
        };
        watch.curve.add(
            sample,
            at_s,
            longest_step_s,
            most_points,
            bounds::most_power_mw(&gpu.described) as f64 / 1e3,
        );
        gpu.tallies.add(sample, elapsed_s.min(longest_step_s));
        self.fleet.widen_to(attempt.interval_s());
        let fleet = Some(&mut self.fleet).filter(|_| !gpu.users.is_hidden());
        gpu.history.add(sample, at_s, elapsed_s.min(longest_step_s), fleet);
        Some(gpu_index)
    }

    /// By node, and there in the job's order.
    pub fn in_order(&self) -> Vec<&GpuState> {
        let mut gpus = self.all();
        gpus.sort_by_key(|gpu| &gpu.node);
        gpus
    }

    pub fn inventory(&self) -> Vec<Described<'_>> {
        let gpus = self.in_order().into_iter();
        gpus.map(|gpu| Described {
            uuid: &gpu.described.uuid,
            name: &gpu.described.name,
            node: &gpu.node,
            figures: gpu.inventory().collect(),
        })
        .collect()
    }

    pub fn results(&self, attempts: &[Attempt], run_last_s: f64, missing: &mut Missing) -> Vec<GpuResult> {
        if self.gpus.is_empty() {
            missing.insert("gpus".into(), self.absence().into());
        }
        let (gpus, mut reasons) = (self.in_order().into_iter(), BTreeMap::new());
        let results = gpus.map(|gpu| gpu.result(attempts, run_last_s, &mut reasons)).collect();
        missing.extend(reasons.into_iter().map(|(key, reason)| (format!("gpus.{key}"), reason.into())));
        results
    }
}

impl GpuState {
    pub fn is_used_by(&self, pid: u32) -> bool {
        self.users.own_pids.contains(&pid)
    }

    pub fn xids_within(&self, span: std::ops::Range<f64>) -> impl Iterator<Item = u64> {
        self.xids.iter().filter(move |(at_s, ..)| span.contains(at_s)).filter_map(|(.., code)| *code)
    }

    pub fn first_xid_s(&self) -> Option<f64> {
        self.xids.iter().map(|(at_s, ..)| *at_s).reduce(f64::min)
    }

    pub fn is_slice(&self) -> bool {
        self.described.mig_parent_uuid.is_some()
    }

    /// The attempts that have watched it.
    pub fn attempts(&self) -> impl Iterator<Item = usize> {
        self.watches.iter().flat_map(|watch| [watch.first_attempt, watch.attempt])
    }

    pub fn has(&self, metric: Metric) -> bool {
        self.tallies.has(metric)
    }

    pub fn now(&self, attempts: &[Attempt]) -> GpuNow {
        let [utilization_pct, sm_clock_mhz, power_w, temperature_c, _, memory_gib] = self.history.latest;
        let member =
            self.watches.last().map_or(Member::default(), |watch| attempts[watch.attempt].member.clone());
        let memory_used_bytes = memory_gib.map(|gib| gib * f64::from(1 << 30));
        GpuNow { member, utilization_pct, sm_clock_mhz, power_w, temperature_c, memory_used_bytes }
    }

    /// Mean power in watts over these windows, if its energy is known for nearly all of them.
    pub fn power_w_within(&self, windows: &[(f64, f64)]) -> Option<f64> {
        let known = self.watches.iter().all(|watch| watch.curve.is_known_throughout());
        self.mean_within(windows, 1).filter(|_| known && !self.is_slice())
    }

    /// The share of these windows in which a kernel ran.
    pub fn busy_within(&self, windows: &[(f64, f64)]) -> Option<f64> {
        self.mean_within(windows, 2).filter(|_| self.tallies.has(GpuUtilizationPct))
    }

    fn mean_within(&self, windows: &[(f64, f64)], quantity: usize) -> Option<f64> {
        const LEAST_COVERAGE: f64 = 0.7;
        let parts =
            self.watches.iter().flat_map(|watch| windows.iter().map(|&window| watch.curve.within(window)));
        let (covered_s, sum) =
            parts.fold((0.0, 0.0), |(seconds, sum), part| (seconds + part[0], sum + part[quantity]));
        let wanted_s: f64 = windows.iter().map(|(from_s, to_s)| to_s - from_s).sum();
        (covered_s > 0.0 && covered_s >= LEAST_COVERAGE * wanted_s).then(|| sum / covered_s)
    }

    fn inventory(&self) -> impl Iterator<Item = (GpuFigure, Value)> {
        let gpu = &self.described;
        let inventory = [
            (GpuFigure::PciAddress, json!(gpu.pci_address)),
            (GpuFigure::Serial, json!(gpu.serial)),
            (GpuFigure::DriverVersion, json!(gpu.driver_version)),
            (GpuFigure::CudaVersion, json!(gpu.cuda_version)),
            (GpuFigure::MemoryTotalBytes, json!(gpu.memory_total_bytes)),
            (GpuFigure::PowerLimitW, json!(gpu.power_limit_mw.map(|mw| f64::from(mw) / 1e3))),
            (GpuFigure::SmClockMaxMhz, json!(gpu.sm_clock_max_mhz)),
            (GpuFigure::PcieGenerationMax, json!(gpu.pcie_generation_max)),
            (GpuFigure::PcieWidthMax, json!(gpu.pcie_width_max)),
            (GpuFigure::Nvlinks, json!(gpu.nvlink_count)),
        ];
        gpu.index
            .map(|index| (GpuFigure::Index, json!(index)))
            .into_iter()
            .chain(inventory)
            .chain(gpu.mig_parent_uuid.as_ref().map(|parent| (GpuFigure::MigParentUuid, json!(parent))))
    }

    fn why_no(&self, metric: Metric) -> &str {
        match self.reasons.get(&metric) {
            _ if self.tallies.has(metric) => TOO_SHORT,
            _ if self.impossible.contains_key(&metric) => "its readings were impossible",
            Some(reason) => reason,
            None => "the job ended before it was read",
        }
    }

    /// The whole run's energy, and where it comes from.
    fn energy_j(&self, attempts: &[Attempt], run_last_s: f64) -> Result<(f64, &'static str), &str> {
        if !self.tallies.has(GpuEnergyMj) && !self.tallies.has(GpuPowerMw) {
            return Err(self.why_no(GpuEnergyMj));
        }
        let (mut joules, mut seconds) = (0.0, 0.0);
        for GpuObserver { first_attempt, attempt, curve } in &self.watches {
            let (first, last) = (&attempts[*first_attempt], &attempts[*attempt]);
            let end_s = last.last_s().min(run_last_s);
            let late_s = curve.first_s() - first.started_s;
            let short_s = end_s - curve.last_s();
            let allowed_late_s = LONGEST_START_S.min((end_s - first.started_s) / 4.0).max(1.0);
            if late_s > allowed_late_s
                || short_s > 2.0 * last.interval_s() + 0.5
                || !curve.is_known_throughout()
            {
                return Err("it was not measured for part of the run; the gpu table has the rest");
            }
            let [covered_s, energy_j, _] = curve.within((f64::MIN, end_s));
            (seconds, joules) = (seconds + covered_s, joules + energy_j);
        }
        let any = |is: fn(&Curve) -> bool| self.watches.iter().any(|watch| is(&watch.curve));
        let source = match (any(Curve::has_counter), any(Curve::used_power_readings)) {
            (true, false) => "counter",
            (true, true) => "counter and power",
            (false, _) => "power",
        };
        // The counter moves about ten times a second.
        if seconds < 0.2 { Err("the job was too short") } else { Ok((joules, source)) }
    }

    fn result<'a>(
        &'a self,
        attempts: &[Attempt],
        run_last_s: f64,
        missing: &mut BTreeMap<&'static str, &'a str>,
    ) -> GpuResult {
        const SHARED: &str = "a MIG instance shares its board's power with others";
        let mut figures = Vec::with_capacity(2 * GpuFigure::SAMPLED.len());
        let mut add = |key: GpuFigure, value: Value, reason: &'a str| {
            if value.is_null() {
                missing.entry(key.into()).or_insert(reason);
            }
            figures.push((key, value));
        };
        for (key, value) in self.inventory() {
            add(key, value, "the driver does not report it");
        }
        for &(key, metric, how) in GpuFigure::SAMPLED {
            let value = self.tallies.json(metric, how);
            if self.is_slice() && metric == GpuPowerMw {
                add(key, Value::Null, SHARED);
                let board = if key == GpuFigure::PowerWMax {
                    GpuFigure::BoardPowerWMax
                } else {
                    GpuFigure::BoardPowerWMean
                };
                add(board, value, self.why_no(metric));
            } else {
                add(key, value, self.why_no(metric));
            }
        }
        let energy = if self.is_slice() { Err(SHARED) } else { self.energy_j(attempts, run_last_s) };
        let reason = energy.err().unwrap_or("");
        add(GpuFigure::EnergyJ, energy.ok().map(|(joules, _)| tidy(joules)).into(), reason);
        figures.push((GpuFigure::EnergySource, energy.ok().map(|(_, source)| source).into()));
        let resets: u32 = self.watches.iter().map(|watch| watch.curve.resets).sum();
        figures.push((GpuFigure::EnergyCounterResets, resets.into()));
        let glitches = self.watches.iter().map(|watch| watch.curve.glitches).sum::<u32>();
        let left_out =
            self.impossible.clone().into_iter().chain((glitches > 0).then_some((GpuEnergyMj, glitches)));
        let left_out = serde_json::Map::from_iter(
            left_out.map(|(metric, count)| (trainmeter_model::columns::of(metric).name.into(), count.into())),
        );
        figures.extend((!left_out.is_empty()).then(|| (GpuFigure::ReadingsLeftOut, left_out.into())));
        figures.extend(self.is_shared.then(|| (GpuFigure::Shared, true.into())));
        let has_xids = self.described.has_xids != Some(false) || !self.xids.is_empty();
        if !has_xids {
            let reason = if self.is_slice() {
                "under MIG they cannot be told from a neighbour's"
            } else {
                "the driver does not report them"
            };
            missing.entry("xids").or_insert(reason);
        }
        GpuResult {
            attempts: Vec::new(),
            uuid: self.described.uuid.clone(),
            name: self.described.name.clone(),
            node: self.node.clone(),
            xids: has_xids.then(|| self.xids.iter().map(|&(.., code)| code).collect()),
            figures: figures.into_iter().collect(),
        }
    }
}
