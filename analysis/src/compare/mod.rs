//! Did it get worse? Pass, regression or inconclusive, and what differed.

mod direction;
mod estimate;
pub mod gate;
mod level;
mod metrics;
mod origins;
pub mod trend;

pub(crate) use estimate::ASSUMED_SPREAD;
use estimate::{Measured, geometric_mean};
use serde::Serialize;
use std::collections::BTreeSet;
use trainmeter_model::text::{self, number, tidy};
use trainmeter_model::{
    EndReason, FindingKind, GapKind, RateScope, RateUnit, RunResult, Setup, Status, Throughput,
};

pub const DEFAULT_TOLERANCE: f64 = 0.05;
/// Sequences of varying length move the work of a step a little.
const WORK_TOLERANCE: f64 = 0.02;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Pass,
    Inconclusive,
    Regression,
}

pub struct Side {
    pub result: RunResult,
    pub setup: Setup,
}

#[derive(Clone)]
pub struct Rules {
    pub tolerance: f64,
    pub unit: Option<String>,
    /// The user knows that the steps differ in size, and wants samples or tokens a second judged all the same.
    pub across_batches: bool,
    /// The least rate that passes.
    pub min: Option<f64>,
    /// Metrics to judge, each perhaps with whether more is better.
    pub metrics: Vec<(String, Option<bool>)>,
}

impl Rules {
    fn allows(&self, unit: &RateUnit) -> bool {
        self.unit.as_ref().is_none_or(|asked| unit.to_string().eq_ignore_ascii_case(asked))
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            tolerance: DEFAULT_TOLERANCE,
            unit: None,
            across_batches: false,
            min: None,
            metrics: Vec::new(),
        }
    }
}

#[derive(Serialize)]
pub struct Comparison {
    pub verdict: Verdict,
    pub tolerance: f64,
    pub baseline: Vec<String>,
    pub candidate: Vec<String>,
    /// From `gate`: the run with which a slowdown began. `differences` are then between it and the run before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_slow: Option<String>,
    pub checks: Vec<Check>,
    pub differences: Vec<Difference>,
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Check {
    pub name: String,
    /// None for a metric that is only shown.
    pub verdict: Option<Verdict>,
    pub message: String,
    pub unit: Option<String>,
    pub baseline: Option<f64>,
    pub candidate: Option<f64>,
    /// The candidate over the baseline, less 1; and its bounds, each 90% sure.
    pub change: Option<f64>,
    pub bounds: Option<[f64; 2]>,
    /// The standard deviation between repeats, as a share.
    pub spread: Option<f64>,
}

#[derive(Serialize)]
pub struct Difference {
    pub what: String,
    pub baseline: BTreeSet<String>,
    pub candidate: BTreeSet<String>,
}

/// `5%`, `5` or `0.05`.
pub fn tolerance(text: &str) -> Result<f64, String> {
    let number = text.trim_end_matches('%').trim().parse::<f64>().ok();
    let share =
        number.map(|number| if text.ends_with('%') || number >= 1.0 { number / 100.0 } else { number });
    share
        .filter(|share| (0.0..1.0).contains(share))
        .ok_or_else(|| "expected a share below 100%, such as 5%".into())
}

impl Comparison {
    /// The comparison for a candidate that cannot be judged at all.
    pub fn undecided(rules: &Rules, candidate: Vec<String>, reason: String) -> Self {
        Self {
            verdict: Verdict::Inconclusive,
            tolerance: rules.tolerance,
            baseline: Vec::new(),
            candidate,
            first_slow: None,
            checks: vec![Check::said("candidate", Verdict::Inconclusive, reason)],
            differences: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Adds something that is not known about the candidate, which keeps it from passing.
    pub fn doubt(&mut self, message: String) {
        self.checks.push(Check::said("candidate", Verdict::Inconclusive, message));
        self.verdict = self.verdict.max(Verdict::Inconclusive);
    }
}

impl Check {
    /// Whether this is the check of the candidate's throughput against the baseline's.
    pub fn compares_rates(&self) -> bool {
        self.unit.is_some() && self.bounds.is_some()
    }

    fn said(name: &str, verdict: Verdict, message: String) -> Self {
        Self { name: name.into(), verdict: Some(verdict), message, ..Self::default() }
    }
}

/// Why a run cannot simply be judged by its figures.
fn flaw(run: &RunResult) -> Option<(Verdict, String)> {
    let spoiler = run.findings.iter().find(|finding| finding.kind.spoils_the_run());
    let completeness = &run.completeness;
    // These gaps leave the speed as it is.
    let gap = completeness
        .gaps
        .iter()
        .find(|gap| !matches!(gap.kind, GapKind::Gpu | GapKind::Files | GapKind::Relay));
    let (verdict, what) = match (run.status, spoiler, gap) {
        (Status::Failed, ..) => {
            (Verdict::Regression, format!("failed ({})", text::ending(run).unwrap_or_default()))
        }
        (_, Some(finding), _) => {
            let how = if finding.kind == FindingKind::ENDED_EARLY { "ended early" } else { "went wrong" };
            (Verdict::Regression, format!("{how}: {}", finding.message))
        }
        (Status::Running, ..) => (Verdict::Inconclusive, "is still running".into()),
        (Status::Lost | Status::Preempted, ..) => (Verdict::Inconclusive, format!("was {}", run.status)),
        _ if run.end_reason == Some(EndReason::Terminated) => {
            (Verdict::Inconclusive, "was told to stop".into())
        }
        (.., Some(gap)) => (Verdict::Inconclusive, format!("lacks data: {}", gap.reason)),
        _ if completeness.agents_expected > Some(completeness.agents_seen) => {
            (Verdict::Inconclusive, "lacks some of its agents".into())
        }
        _ => return None,
    };
    Some((verdict, format!("{} {what}", run.id)))
}

/// An error says why these runs cannot be compared at all. With only `rules.min`, the baseline may be empty.
pub fn compare(baseline: &[Side], candidate: &[Side], rules: &Rules) -> Result<Comparison, String> {
    let mut comparison = judge(baseline, candidate, rules)?;
    let kept = baseline.iter().map(|side| &side.result).filter(|run| comparison.baseline.contains(&run.id));
    let origins = origins::differences(
        &Vec::from_iter(kept),
        &Vec::from_iter(candidate.iter().map(|side| &side.result)),
    );
    comparison.differences.splice(..0, origins);
    let rates = comparison.checks.iter().find(|check| check.compares_rates());
    comparison.notes.extend(rates.map(|check| match check.spread {
        Some(spread) => format!("repeats differ by {:.1}%", 100.0 * spread),
        None => format!(
            "there are no repeats, so runs are assumed to differ by {}% from chance alone",
            100.0 * ASSUMED_SPREAD
        ),
    }));
    Ok(comparison)
}

fn judge(baseline: &[Side], candidate: &[Side], rules: &Rules) -> Result<Comparison, String> {
    let (mut checks, mut notes) = (Vec::new(), Vec::new());
    let flaws = candidate.iter().filter_map(|side| flaw(&side.result));
    checks.extend(flaws.map(|(verdict, message)| Check::said("candidate", verdict, message)));
    let has_failed = checks.iter().any(|check| check.verdict == Some(Verdict::Regression));
    let flaws = Vec::from_iter(baseline.iter().map(|side| flaw(&side.result)));
    let sound = Vec::from_iter(
        baseline.iter().zip(&flaws).filter(|(_, flaw)| flaw.is_none()).map(|(side, _)| &side.result),
    );
    for (_, message) in flaws.into_iter().flatten() {
        match sound.is_empty() {
            true => checks.push(Check::said("baseline", Verdict::Inconclusive, message)),
            false => notes.push(format!("{message}, and is left out of the baseline")),
        }
    }
    // Figures of runs with flaws are no grounds for any verdict.
    let is_sound = checks.is_empty();
    let before =
        if sound.is_empty() { Vec::from_iter(baseline.iter().map(|side| &side.result)) } else { sound };
    let after = Vec::from_iter(candidate.iter().map(|side| &side.result));
    let is_evaluation =
        before.iter().chain(&after).all(|run| run.labels.contains_key("model") && !run.metrics.is_empty());
    let has_rates = before.iter().chain(&after).any(|run| !run.throughput.is_empty());

    let mut figures = metrics::checks(&before, &after, rules, is_evaluation || !has_rates, &mut notes)?;
    // A training job with a `model` label looks like an evaluation, but its last loss is one batch's.
    let is_asked = |name: &str| rules.metrics.iter().any(|(asked, _)| asked == name);
    for check in figures.iter_mut().filter(|check| has_rates && check.name == "loss" && !is_asked("loss")) {
        check.verdict = None;
    }
    if has_rates || rules.min.is_some() || figures.iter().all(|check| check.verdict.is_none()) {
        match rate_checks(&before, &after, rules, &mut notes) {
            Err(_) if has_failed => {}
            rates => drop(figures.splice(..0, rates?)),
        }
    }
    checks.extend(
        figures.into_iter().map(|check| Check { verdict: check.verdict.filter(|_| is_sound), ..check }),
    );
    let ids = |runs: &[&RunResult]| runs.iter().map(|run| run.id.clone()).collect();
    Ok(Comparison {
        verdict: checks.iter().filter_map(|check| check.verdict).max().unwrap_or(Verdict::Inconclusive),
        tolerance: rules.tolerance,
        baseline: ids(&before),
        candidate: ids(&after),
        differences: differences(baseline, candidate, &before),
        first_slow: None,
        checks,
        notes,
    })
}

fn entry<'a>(rates: &'a [Throughput], unit: &RateUnit, scope: &RateScope) -> Option<&'a Throughput> {
    rates.iter().find(|entry| entry.unit == *unit && entry.scope == *scope && entry.rate().is_some())
}

/// Our figure and the job's own are not of one kind, so all runs must give the same one.
fn measured(entries: &[&Throughput]) -> Option<Vec<Measured>> {
    let error = |entry: &Throughput, rate: f64| {
        entry.ci95.map_or(0.0, |[low, high]| (high - low) / rate / (2.0 * 1.96))
    };
    let steady: Option<Vec<Measured>> =
        entries.iter().map(|entry| entry.steady.map(|rate| (rate, error(entry, rate)))).collect();
    let all = steady.or_else(|| entries.iter().map(|entry| Some((entry.reported?, 0.0))).collect());
    all.filter(|all| all.iter().all(|(rate, _)| *rate > 0.0))
}

fn rate_checks(
    before: &[&RunResult],
    after: &[&RunResult],
    rules: &Rules,
    notes: &mut Vec<String>,
) -> Result<Vec<Check>, String> {
    let runs = Vec::from_iter(before.iter().chain(after).copied());
    let unsure = |message: String| Ok(vec![Check::said("throughput", Verdict::Inconclusive, message)]);
    if let Some(run) = runs.iter().find(|run| run.throughput.iter().all(|entry| entry.rate().is_none())) {
        return unsure(format!("{} has no throughput", run.id));
    }
    let first = runs.first().ok_or("there is no run to compare")?;
    let headline = first.throughput.iter().find(|entry| entry.rate().is_some() && rules.allows(&entry.unit));
    let units = |run: &RunResult| {
        Vec::from_iter(run.throughput.iter().map(|entry| format!("{} ({})", entry.unit, entry.scope)))
            .join(", ")
    };
    let Throughput { unit, scope, .. } =
        headline.ok_or_else(|| format!("{} has no such unit, only {}", first.id, units(first)))?;
    let unlike = |run: &RunResult| {
        format!(
            "unlike units: {} has {unit} ({scope}) and {} only {}; --unit chooses one that both have",
            first.id,
            run.id,
            units(run)
        )
    };
    let entries: Vec<&Throughput> = runs
        .iter()
        .map(|run| entry(&run.throughput, unit, scope).ok_or_else(|| unlike(run)))
        .collect::<Result<_, _>>()?;
    let Some(all) = measured(&entries) else {
        return unsure("some runs have only our figure, and others only the job's own".into());
    };
    let (old, new) = all.split_at(before.len());
    let unit = entries[0].scoped_unit();
    notes.extend(
        runs.iter()
            .filter(|run| run.steps.is_steady == Some(false))
            .map(|run| format!("{} was not steady", run.id)),
    );

    let mut checks = Vec::new();
    if !old.is_empty() {
        let check = judged("throughput", Some(&unit), old, new, Some(true), rules.tolerance);
        let mut unequal = unequal_work(&runs);
        let is_of_work = WORK_UNITS.contains(&entries[0].unit);
        notes.extend(unequal.take_if(|_| rules.across_batches && is_of_work));
        if rules.across_batches && !is_of_work && entries[0].unit == RateUnit::Steps {
            unequal.get_or_insert("the steps may differ in size; `trainmeter edit --samples-per-step` gives the runs a rate that can be compared".into());
        }
        let advice = if is_of_work {
            format!("; --unit {} judges them all the same", entries[0].unit)
        } else {
            String::new()
        };
        let unequal = unequal.map(|message| message + &advice);
        checks.push(Check { verdict: check.verdict.filter(|_| unequal.is_none()), ..check });
        checks.extend(unequal.map(|message| Check::said("work per step", Verdict::Inconclusive, message)));
    }
    if let Some(min) = rules.min {
        // Every run must reach it, since a mean would hide one slow node among fast ones.
        let rates = || after.iter().zip(new).map(|(run, (rate, _))| (&run.id, *rate));
        let rate = rates().map(|(_, rate)| rate).fold(f64::INFINITY, f64::min);
        let below = Vec::from_iter(rates().filter(|(_, rate)| *rate < min).map(|(id, _)| id.as_str()));
        let verdict = if below.is_empty() { Verdict::Pass } else { Verdict::Regression };
        let which = match (after.len(), below.is_empty()) {
            (1, _) => String::new(),
            (count, true) => format!(", in the slowest of {count} runs"),
            (count, false) => format!(", in the slowest of {count} runs; below it: {}", below.join(", ")),
        };
        let message = format!("{} {unit} against a minimum of {min}{which}", number(rate));
        let figures = Check {
            unit: Some(unit),
            baseline: Some(min),
            candidate: Some(tidy(rate)),
            change: Some(tidy(rate / min - 1.0)),
            ..Check::said("minimum", verdict, message)
        };
        checks.push(figures);
    }
    Ok(checks)
}

const WORK_UNITS: [RateUnit; 2] = [RateUnit::Tokens, RateUnit::Samples];

fn work_per_step(rates: &[Throughput], unit: &RateUnit) -> Option<f64> {
    Some(
        entry(rates, unit, &RateScope::Job)?.steady?
            / entry(rates, &RateUnit::Steps, &RateScope::Job)?.steady?,
    )
}

fn unequal_work(runs: &[&RunResult]) -> Option<String> {
    WORK_UNITS.iter().find_map(|unit| {
        let per_step = |run: &RunResult| work_per_step(&run.throughput, unit);
        let known = Vec::from_iter(runs.iter().filter_map(|run| Some((&run.id, per_step(run)?))));
        let (first, work) = *known.first()?;
        let (other, own) = known.iter().find(|(_, own)| (own / work - 1.0).abs() > WORK_TOLERANCE)?;
        Some(format!(
            "{first} has {} {} in a step and {other} has {}",
            number(work),
            unit.to_string().trim_end_matches("/s"),
            number(*own)
        ))
    })
}

/// A figure for which neither direction is better gets no verdict.
fn judged(
    name: &str,
    unit: Option<&str>,
    old: &[Measured],
    new: &[Measured],
    more_is_better: Option<bool>,
    tolerance: f64,
) -> Check {
    let is_positive = old.iter().chain(new).all(|(value, _)| *value > 0.0);
    let mean = |runs: &[Measured]| {
        if is_positive {
            geometric_mean(runs)
        } else {
            runs.iter().map(|(value, _)| value).sum::<f64>() / runs.len() as f64
        }
    };
    let (before, after) = (mean(old), mean(new));
    let mut change = if is_positive {
        estimate::change(old, before, new)
    } else {
        let share = if after == before { 0.0 } else { (after - before) / before.abs() };
        estimate::Change { share, bounds: [share; 2], spread: None }
    };
    let (share, bounds) = (change.share, change.bounds);
    let range = if more_is_better.is_some() && is_positive {
        format!(" ({:+.1}% to {:+.1}%)", 100.0 * bounds[0], 100.0 * bounds[1])
    } else {
        String::new()
    };
    let by = if share.is_finite() { format!("{:+.1}%{range}", 100.0 * share) } else { "from zero".into() };
    if more_is_better == Some(false) {
        change.bounds = [-bounds[1], -bounds[0]];
    }
    Check {
        name: name.into(),
        verdict: more_is_better.map(|_| change.verdict(tolerance)),
        message: format!(
            "{} to {}{}: {by}",
            number(before),
            number(after),
            unit.map_or(String::new(), |unit| format!(" {unit}"))
        ),
        unit: unit.map(str::to_owned),
        baseline: Some(tidy(before)),
        candidate: Some(tidy(after)),
        change: Some(tidy(share)),
        bounds: Some(bounds.map(tidy)),
        spread: change.spread.map(tidy),
    }
}

fn differences(baseline: &[Side], candidate: &[Side], kept: &[&RunResult]) -> Vec<Difference> {
    let baseline =
        Vec::from_iter(baseline.iter().filter(|side| kept.iter().any(|run| run.id == side.result.id)));
    let candidate = Vec::from_iter(candidate);
    let values = |sides: &[&Side], what: &str| {
        sides.iter().filter_map(|side| side.setup.get(what)).flatten().cloned().collect()
    };
    let findings = |sides: &[&Side]| {
        sides
            .iter()
            .flat_map(|side| &side.result.findings)
            .map(|finding| finding.kind.as_str().into())
            .collect()
    };
    let things = BTreeSet::from_iter(baseline.iter().chain(&candidate).flat_map(|side| side.setup.keys()));
    let all = things.into_iter().map(|what| Difference {
        what: what.clone(),
        baseline: values(&baseline, what),
        candidate: values(&candidate, what),
    });
    let all = all.chain([Difference {
        what: "findings".into(),
        baseline: findings(&baseline),
        candidate: findings(&candidate),
    }]);
    all.filter(|difference| !baseline.is_empty() && difference.baseline != difference.candidate).collect()
}
