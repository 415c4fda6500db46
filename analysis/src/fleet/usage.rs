//! GPU-hours by group, and what they were lost to.

use crate::holdings::gpu_hours;
use indexmap::IndexMap;
use serde::Serialize;
use std::collections::BTreeMap;
use std::ops::Range;
use std::str::FromStr;
use trainmeter_model::text::{plural, tidy};
use trainmeter_model::{
    FindingKind, Meaning, RunSummary, RunUsage, Status, names_model, natural_order, plain_text,
};

const MOST_FINDINGS: usize = 10;
const JOULES_IN_A_KWH: f64 = 3.6e6;

/// The keys of a row's figures, and what it means that a run lacks one.
pub const FIGURES: [(&str, &str); 8] = [
    ("gpu_hours", "all or some of their GPUs were not seen"),
    ("startup_gpu_hours", "their steps could not be placed in time"),
    ("stalls_gpu_hours", "their steps were not timed"),
    ("restarts_gpu_hours", "their steps could not be placed in time"),
    ("idle_gpu_hours", "their GPUs' utilisation was not read"),
    ("failed_gpu_hours", "all or some of their GPUs were not seen"),
    ("energy_kwh", "all or some of their GPUs did not tell their energy"),
    ("cost", "their GPU-hours or the price of their GPUs are not known"),
];

/// For one GPU-hour: `2.5`, or of one model, `H100=3.2`.
#[derive(Clone, Debug)]
pub struct Price {
    model: Option<String>,
    amount: f64,
}

impl FromStr for Price {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (model, amount) =
            text.rsplit_once('=').map_or((None, text), |(model, amount)| (Some(model), amount));
        let amount = amount.trim().parse().ok().filter(|amount| (0.0..1e12).contains(amount));
        let amount =
            amount.ok_or("expected the price of a GPU-hour as a plain number, such as 2.5 or H100=3.2")?;
        Ok(Self { model: model.map(|model| model.trim().into()), amount })
    }
}

pub struct UsageQuestion {
    pub by: Vec<String>,
    /// In Unix seconds.
    pub period: Range<f64>,
    pub prices: Vec<Price>,
}

#[derive(Serialize)]
pub struct Usage {
    /// The most GPU-hours first.
    pub rows: Vec<UsageRow>,
    pub total: UsageRow,
    pub costliest_findings: Vec<CostlyFinding>,
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct UsageRow {
    /// None for the runs that lack the key.
    #[serde(flatten)]
    pub group: IndexMap<String, Option<String>>,
    pub runs: usize,
    /// By the keys of [`FIGURES`]. None if no run of the group has it.
    #[serde(flatten)]
    pub figures: IndexMap<&'static str, Option<f64>>,
    /// For each figure, how many runs are wholly or partly missing from it.
    pub not_measured: IndexMap<&'static str, usize>,
}

#[derive(Serialize)]
pub struct CostlyFinding {
    pub run: String,
    pub kind: FindingKind,
    pub message: String,
    pub gpu_hours: f64,
}

/// A figure, and whether that is all of it.
type Measured = (Option<f64>, bool);

impl UsageRow {
    fn add(&mut self, figures: &[Measured]) {
        for ((key, _), (figure, is_whole)) in FIGURES.iter().zip(figures) {
            let sum = self.figures.entry(key).or_default();
            *sum = figure.map(|figure| figure + sum.unwrap_or(0.0)).or(*sum);
            if figure.is_none() || !is_whole {
                *self.not_measured.entry(key).or_default() += 1;
            }
        }
        self.runs += 1;
    }

    fn tidied(mut self) -> Self {
        self.figures.values_mut().for_each(|figure| *figure = figure.map(tidy));
        self
    }

    pub fn gpu_hours(&self) -> Option<f64> {
        *self.figures.get("gpu_hours")?
    }
}

fn has_failed(run: &RunSummary) -> bool {
    matches!(run.status, Status::Failed | Status::Lost)
        || (run.status != Status::Running && run.finding_kinds.iter().any(FindingKind::spoils_the_run))
}

/// Its GPU-hours in the period, and their share of all that it had.
fn within(usage: &RunUsage, period: &Range<f64>) -> Option<(f64, f64)> {
    let (hours, all) = (gpu_hours(&usage.held, period.clone()), gpu_hours(&usage.held, f64::MIN..f64::MAX));
    (all > 0.0).then(|| (hours, hours / all))
}

/// In the order of [`FIGURES`], without the cost. No hour is lost twice.
fn figures(run: &RunSummary, usage: &RunUsage, period: &Range<f64>) -> [Measured; 7] {
    let (hours, share) = within(usage, period).unzip();
    let working = 1.0 - usage.idle_share.unwrap_or(0.0);
    let of_work = |share: Option<f64>| Some(hours? * working * share?);
    let startup = |until_s: f64| working * gpu_hours(&usage.held, period.start..period.end.min(until_s));
    let lost = [
        hours.and(usage.started_up_unix_s.map(startup)),
        of_work(usage.stalls_share),
        of_work(usage.restarts_share),
        hours.zip(usage.idle_share).map(|(hours, idle)| hours * idle),
    ];
    let none = hours.map(|_| 0.0);
    let ([startup, stalls, restarts, idle], failed) =
        if has_failed(run) { ([none; 4], hours) } else { (lost, none) };
    let energy_kwh = usage.energy_j.zip(share).map(|(joules, share)| joules * share / JOULES_IN_A_KWH);
    let mut all =
        [hours, startup, stalls, restarts, idle, failed, energy_kwh].map(|one| (one, !usage.has_unseen_gpus));
    all[6].1 &= usage.has_all_energy;
    all
}

impl UsageQuestion {
    fn price(&self, model: Option<&str>) -> Option<f64> {
        let is_its = |price: &&Price| {
            price.model.as_ref().zip(model).is_some_and(|(asked, own)| names_model(own, asked))
        };
        let of_its_model =
            self.prices.iter().filter(is_its).max_by_key(|price| price.model.as_ref().map(String::len));
        Some(of_its_model.or(self.prices.iter().rfind(|price| price.model.is_none()))?.amount)
    }

    /// A run with several models of GPU is shared out among them, by their numbers.
    fn groups(&self, run: &RunSummary, usage: &RunUsage) -> BTreeMap<Vec<Option<String>>, Vec<Measured>> {
        let all: usize = usage.models.values().sum();
        let mut parts = Vec::from_iter(
            usage.models.iter().map(|(model, count)| (Some(model), *count as f64 / all as f64)),
        );
        parts.extend(parts.is_empty().then_some((run.gpu_names.first(), 1.0)));
        let (whole, mut groups) = (figures(run, usage, &self.period), BTreeMap::<_, Vec<Measured>>::new());
        for (model, share) in parts {
            let value = |key: &String| match run.look_up(key)? {
                (Meaning::Field("gpu"), _) => model.cloned(),
                (_, value) => Some(plain_text(&value)).filter(|text| !text.is_empty()),
            };
            let mut own =
                Vec::from(whole.map(|(figure, is_whole)| (figure.map(|figure| figure * share), is_whole)));
            let cost =
                own[0].0.zip(self.price(model.map(String::as_str))).map(|(hours, price)| hours * price);
            own.extend((!self.prices.is_empty()).then_some((cost, own[0].1 && cost.is_some())));
            let sums =
                groups.entry(self.by.iter().map(value).collect()).or_insert(vec![(None, true); own.len()]);
            merge(sums, &own);
        }
        groups
    }

    /// A label must not take the place of a figure.
    fn title(key: &str) -> String {
        let is_taken = ["runs", "not_measured"].contains(&key) || FIGURES.iter().any(|(own, _)| *own == key);
        format!("{}{key}", if is_taken { "label." } else { "" })
    }

    pub fn answer(&self, runs: &[RunSummary]) -> Usage {
        let (mut rows, mut total, mut findings) =
            (BTreeMap::<_, UsageRow>::new(), UsageRow::default(), Vec::new());
        let unknown = RunUsage::default();
        for run in runs {
            let usage = run.usage.as_deref().unwrap_or(&unknown);
            let share = within(usage, &self.period).map(|(_, share)| share);
            let began_s = run.order().0.map(|ms| ms as f64 / 1e3);
            if share == Some(0.0) || began_s.is_some_and(|began_s| began_s >= self.period.end) {
                continue;
            }
            let mut sums = Vec::new();
            for (values, figures) in self.groups(run, usage) {
                sums.resize(figures.len(), (None, true));
                merge(&mut sums, &figures);
                rows.entry(values).or_default().add(&figures);
            }
            total.add(&sums);
            findings
                .extend(usage.costs.iter().map(|cost| (cost.gpu_hours * share.unwrap_or(0.0), run, cost)));
        }
        findings.sort_by(|a, b| b.0.total_cmp(&a.0));
        let titles = || self.by.iter().map(|key| Self::title(key));
        let rows = rows
            .into_iter()
            .map(|(values, row)| UsageRow { group: titles().zip(values).collect(), ..row.tidied() });
        let mut rows = Vec::from_iter(rows);
        let name = |row: &UsageRow| row.group.values().flatten().cloned().collect::<String>();
        rows.sort_by(|a, b| {
            let [first, second] = [a, b].map(|row| row.gpu_hours().unwrap_or(-1.0));
            second.total_cmp(&first).then_with(|| natural_order(&name(a), &name(b)))
        });
        let costliest = findings.into_iter().take(MOST_FINDINGS).map(|(hours, run, cost)| CostlyFinding {
            run: run.id.clone(),
            kind: cost.kind.clone(),
            message: cost.message.clone(),
            gpu_hours: tidy(hours),
        });
        Usage { rows, notes: notes(&total), total: total.tidied(), costliest_findings: costliest.collect() }
    }
}

fn merge(sums: &mut [Measured], parts: &[Measured]) {
    for (sum, (part, is_whole)) in sums.iter_mut().zip(parts) {
        *sum = (part.map(|part| part + sum.0.unwrap_or(0.0)).or(sum.0), sum.1 && *is_whole);
    }
}

/// A run whose GPUs were not seen lacks every figure, which is said once.
fn notes(total: &UsageRow) -> Vec<String> {
    let unseen = total.not_measured.get("gpu_hours").copied().unwrap_or(0);
    let note = |(key, reason): &(&str, &str)| {
        let count = *total.not_measured.get(key)?;
        let (what, count) =
            if *key == "gpu_hours" { ("every figure", count) } else { (*key, count - unseen) };
        let more = if unseen > 0 && *key != "gpu_hours" { "more " } else { "" };
        let runs = plural(count, &format!("{more}run"));
        (count > 0).then(|| format!("{what} leaves out what was not measured of {runs}: {reason}"))
    };
    FIGURES.iter().filter_map(note).collect()
}
