//! Runs side by side, with a row for each setting. `table`, `sweep` and `submit` all end with one.

mod of_runs;
mod ranking;
mod scaling;

pub use of_runs::{keep_latest_of_each_case, of_runs};

use indexmap::IndexMap;
use serde::Serialize;
use trainmeter_model::text::{self, tidy};
use trainmeter_model::{GpuFigure, RateScope, RateUnit, RunResult, Throughput};

/// One run of a setting, or one that should have been.
pub struct Trial<'a> {
    /// Runs of different names are never in one row, and are not held against each other.
    pub name: String,
    pub parameters: Vec<(String, String)>,
    pub nodes: Vec<String>,
    pub has_succeeded: bool,
    /// What the job has asked for, in case none were seen.
    pub gpus: Option<u64>,
    pub result: Option<&'a RunResult>,
}

#[derive(Serialize)]
pub struct Table {
    pub rows: Vec<TableRow>,
    pub notes: Vec<String>,
}

/// Its figures are of the runs that succeeded.
#[derive(Default, Serialize)]
pub struct TableRow {
    pub name: String,
    pub parameters: IndexMap<String, String>,
    pub nodes: Vec<String>,
    pub jobs: usize,
    pub succeeded: usize,
    pub failures: usize,
    pub runs: Vec<String>,
    pub gpus: Option<u64>,
    pub ranks: Option<u64>,
    pub unit: Option<RateUnit>,
    pub scope: Option<RateScope>,
    pub mean: Option<f64>,
    pub standard_deviation: Option<f64>,
    /// The most that any one GPU held.
    pub gpu_memory_peak_bytes: Option<u64>,
    pub mfu: Option<f64>,
    /// That of a whole run.
    pub energy_j: Option<f64>,
    pub joules_per_token: Option<f64>,
    pub joules_per_sample: Option<f64>,
    pub is_best: bool,
    /// It cannot be told from the best.
    pub is_tied: bool,
    /// The rate over that of the like row with the fewest GPUs or ranks.
    pub speedup: Option<f64>,
    /// The same for one GPU or rank.
    pub scaling_efficiency: Option<f64>,
    /// The rate over the median of the nodes, less 1.
    pub against_median: Option<f64>,
    pub is_outlier: bool,
    /// Why the last run that failed did.
    pub crash: Option<String>,
    /// Each rate, and its standard error as a share of it.
    #[serde(skip)]
    pub rates: Vec<(f64, f64)>,
}

fn entry_like<'a>(run: &'a RunResult, like: &Throughput) -> Option<&'a Throughput> {
    let is_like = |entry: &&Throughput| (&entry.unit, &entry.scope) == (&like.unit, &like.scope);
    run.throughput.iter().filter(is_like).find(|entry| entry.rate() > Some(0.0))
}

/// Of the rates that most of these runs have, the one that comes first in their results.
pub(crate) fn common_rate<'a>(runs: &[&'a RunResult], unit: Option<&str>) -> Option<&'a Throughput> {
    let mut kinds = Vec::<&Throughput>::new();
    for entry in runs.iter().flat_map(|run| &run.throughput).filter(|entry| entry.rate() > Some(0.0)) {
        let is_new = kinds.iter().all(|known| (&known.unit, &known.scope) != (&entry.unit, &entry.scope));
        let is_asked = unit.is_none_or(|unit| entry.unit.to_string().eq_ignore_ascii_case(unit));
        kinds.extend((is_new && is_asked).then_some(entry));
    }
    kinds.into_iter().rev().max_by_key(|kind| runs.iter().filter_map(|run| entry_like(run, kind)).count())
}

/// The run's rate of that kind, and its standard error as a share of it.
pub(crate) fn rate_like(run: &RunResult, like: &Throughput) -> Option<(f64, f64)> {
    let entry = entry_like(run, like)?;
    let rate = entry.rate()?;
    Some((rate, entry.ci95.map_or(0.0, |[low, high]| (high - low) / rate / (2.0 * 1.96))))
}

/// The ending or the finding that kept a run from doing its work.
pub fn why_it_failed(run: &RunResult) -> String {
    let spoiler = run.findings.iter().find(|finding| finding.kind.spoils_the_run());
    spoiler
        .map(|finding| finding.message.clone())
        .or_else(|| text::ending(run))
        .unwrap_or(run.status.to_string())
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

fn good_results<'a, 'b: 'a>(trials: impl Iterator<Item = &'a Trial<'b>>) -> Vec<&'b RunResult> {
    trials.filter(|trial| trial.has_succeeded).filter_map(|trial| trial.result).collect()
}

/// Where no GPU was seen, a result counts its ranks, which only for a saved log may be taken for GPUs.
fn gpus_of(run: &RunResult) -> Option<u32> {
    run.efficiency
        .gpus
        .filter(|_| !run.gpus.is_empty() || run.started_at.is_none() || run.efficiency.gpus != run.world_size)
}

fn row(trials: &[&Trial<'_>], common: Option<&Throughput>, unit: Option<&str>) -> TableRow {
    let (good, all) =
        (good_results(trials.iter().copied()), || trials.iter().filter_map(|trial| trial.result));
    let like = common.filter(|like| good.iter().any(|run| entry_like(run, like).is_some()));
    let like = like.or_else(|| common_rate(&good, unit));
    let rates = Vec::from_iter(good.iter().filter_map(|run| rate_like(run, like?)));
    let rate = mean(rates.iter().map(|(rate, _)| *rate));
    let squares = rate.map(|mean| rates.iter().map(|(rate, _)| (rate - mean).powi(2)).sum::<f64>());
    let mean_of =
        |figure: fn(&RunResult) -> Option<f64>| mean(good.iter().filter_map(|run| figure(run))).map(tidy);
    let memory = good
        .iter()
        .flat_map(|run| &run.gpus)
        .filter_map(|gpu| gpu.figures.number(GpuFigure::MemoryUsedBytesMax));
    let succeeded = trials.iter().filter(|trial| trial.has_succeeded).count();
    let failed = trials.iter().rev().filter(|trial| !trial.has_succeeded).find_map(|trial| trial.result);
    TableRow {
        name: trials[0].name.clone(),
        parameters: trials[0].parameters.iter().cloned().collect(),
        nodes: trials[0].nodes.clone(),
        jobs: trials.len(),
        succeeded,
        failures: trials.len() - succeeded,
        runs: all().map(|run| run.id.clone()).collect(),
        gpus: all().find_map(gpus_of).map(u64::from).or(trials[0].gpus),
        ranks: good.iter().filter_map(|run| run.world_size).max().map(u64::from),
        unit: like.map(|like| like.unit.clone()),
        scope: like.map(|like| like.scope.clone()),
        mean: rate.map(tidy),
        standard_deviation: squares
            .filter(|_| rates.len() > 1)
            .map(|sum| tidy((sum / (rates.len() - 1) as f64).sqrt())),
        gpu_memory_peak_bytes: memory.reduce(f64::max).map(|bytes| bytes as u64),
        mfu: mean_of(|run| run.efficiency.mfu),
        energy_j: mean_of(|run| {
            run.gpus.first()?;
            run.gpus.iter().map(|gpu| gpu.figures.number(GpuFigure::EnergyJ)).sum()
        }),
        joules_per_token: mean_of(|run| run.efficiency.joules_per_token),
        joules_per_sample: mean_of(|run| run.efficiency.joules_per_sample),
        crash: failed.map(why_it_failed),
        rates,
        ..TableRow::default()
    }
}

/// Rows are in the order of their first trials. Without `unit`, the rate is the first that the runs have in common.
pub fn table(trials: &[Trial<'_>], unit: Option<&str>) -> Table {
    let mut names = IndexMap::<_, IndexMap<_, Vec<_>>>::new();
    for trial in trials {
        names
            .entry(&trial.name)
            .or_default()
            .entry((&trial.parameters, &trial.nodes))
            .or_default()
            .push(trial);
    }
    let mut table = Table { rows: Vec::new(), notes: Vec::new() };
    for settings in names.values() {
        let good = good_results(settings.values().flatten().copied());
        let common = common_rate(&good, unit);
        let mut rows = Vec::from_iter(settings.values().map(|trials| row(trials, common, unit)));
        table.notes.extend(ranking::mark_the_best(&mut rows));
        table.notes.extend(scaling::add(&mut rows));
        ranking::rank_nodes(&mut rows);
        let unsteady = good.iter().filter(|run| run.steps.is_steady == Some(false));
        table.notes.extend(unsteady.map(|run| format!("{} was not steady", run.id)));
        let unrated = good.iter().filter(|run| common_rate(&[run], unit).is_none());
        let which = unit.unwrap_or("throughput");
        table.notes.extend(
            unrated.take(3).map(|run| format!("{} has no {which}; `trainmeter show` says why", run.id)),
        );
        table.rows.extend(rows);
    }
    table
}

impl TableRow {
    fn has_rate_like(&self, other: &Self) -> bool {
        self.mean.is_some() && (&self.unit, &self.scope) == (&other.unit, &other.scope)
    }

    /// That of all its devices together.
    fn whole_rate(&self) -> Option<f64> {
        Some(
            self.mean?
                * if self.scope == Some(RateScope::Device) {
                    self.gpus.or(self.ranks).unwrap_or(1) as f64
                } else {
                    1.0
                },
        )
    }
}

#[cfg(test)]
mod tests;
