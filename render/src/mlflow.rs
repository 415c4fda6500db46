//! A run as MLflow's parameters, tags and metrics.

use crate::cut;
use crate::grid::markdown_text;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::{
    Details, GpuFigure, RateScope, RunResult, RunSummary, Series, Status, plain_text, unix_ms,
};
use trainmeter_proto::json::{leaves, scalar};

pub const IDENTITY_TAG: &str = "trainmeter.run";
// Well within MLflow's limits, which are in bytes on some databases.
const LONGEST_NAME: usize = 200;
const LONGEST_VALUE: usize = 4000;
const MOST_FINDINGS: usize = 12;

pub struct Content {
    /// Tells the run from one with the same id in another store.
    pub identity: String,
    pub started_unix_ms: i64,
    pub ended_unix_ms: i64,
    pub status: &'static str,
    pub params: Vec<Value>,
    pub tags: Vec<Value>,
    pub metrics: Vec<Value>,
}

/// MLflow allows few characters in a name, and takes it for a path. Names that would become the same get numbers.
#[derive(Default)]
struct Names {
    given: BTreeMap<String, String>,
    taken: BTreeSet<String>,
}

/// MLflow takes letters, but not the marks that some scripts join to theirs, which Rust counts as letters.
fn is_allowed(character: char) -> bool {
    let has_no_marks = matches!(character, ..'\u{300}' | '\u{370}'..'\u{483}' | '\u{3041}'..='\u{9fff}' | '\u{ac00}'..='\u{d7a3}');
    (character.is_alphanumeric() && has_no_marks) || "_-./ ".contains(character)
}

impl Names {
    fn of(&mut self, name: &str) -> String {
        let Self { given, taken } = self;
        let new = || {
            let plain = format!("{name:.LONGEST_NAME$}").replace(|c: char| !is_allowed(c), "_");
            let parts = plain.split('/').map(|part| {
                if part.trim_matches(['.', ' ']).is_empty() { "_" } else { part.trim_start_matches('.') }
            });
            let plain = Vec::from_iter(parts).join("/");
            let mut numbered =
                (1..).map(|number| if number == 1 { plain.clone() } else { format!("{plain}_{number}") });
            numbered.find(|one| taken.insert(one.to_lowercase())).unwrap_or_default()
        };
        given.entry(name.into()).or_insert_with(new).clone()
    }
}

/// Such as `samples_per_s` or `utilisation_pct`.
fn word(title: &str) -> String {
    let spelt = title.to_lowercase().replace('/', " per ").replace('%', "pct");
    Vec::from_iter(spelt.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()))
        .join("_")
}

fn pairs(all: impl IntoIterator<Item = (String, String)>) -> Vec<Value> {
    let (mut names, mut seen) = (Names::default(), BTreeSet::new());
    let given = all.into_iter().filter(|(key, value)| !value.is_empty() && seen.insert(key.clone()));
    given.map(|(key, value)| json!({"key": names.of(&key), "value": cut(&value, LONGEST_VALUE)})).collect()
}

fn figures(result: &RunResult) -> Vec<(String, f64)> {
    let rates = result.throughput.iter().map(|entry| {
        let scope = if entry.scope == RateScope::Device { "_per_device" } else { "" };
        (format!("{}{scope}", word(&entry.unit.to_string())), entry.rate())
    });
    let (efficiency, times) = (&result.efficiency, result.steps.time_s.as_ref());
    let energy_j =
        result.gpus.first().and(result.gpus.iter().map(|gpu| gpu.figures.number(GpuFigure::EnergyJ)).sum());
    let others = [
        ("duration_s", result.duration_s),
        ("goodput", result.goodput.as_ref().and_then(|goodput| goodput.fraction)),
        ("mfu", efficiency.mfu),
        ("step_time_p50_s", times.map(|times| times.p50)),
        ("step_time_p99_s", times.map(|times| times.p99)),
        ("energy_j", energy_j),
        ("joules_per_token", efficiency.joules_per_token),
        ("joules_per_sample", efficiency.joules_per_sample),
        ("findings", Some(result.findings.len() as f64)),
    ];
    let all = rates.chain(others.map(|(name, figure)| (name.into(), figure)));
    all.filter_map(|(name, figure)| Some((format!("trainmeter/{name}"), figure?))).collect()
}

/// The step that had been reached by then, or the nearest one outside the training.
fn step_at(details: &Details, at_s: f64) -> Option<f64> {
    let off_s = |stretch: &&Vec<[f64; 2]>| (stretch[0][0] - at_s).max(at_s - stretch[stretch.len() - 1][0]);
    let stretches = details.steps_at.iter().filter(|stretch| !stretch.is_empty());
    let stretch = stretches.min_by(|a, b| off_s(a).total_cmp(&off_s(b)))?;
    let at_s = at_s.max(stretch[0][0]);
    let next = stretch.partition_point(|[known_s, _]| *known_s <= at_s);
    let ([from_s, from], to) = (stretch[next - 1], stretch.get(next));
    Some(to.map_or(from, |[to_s, to]| from + (to - from) * (at_s - from_s) / (to_s - from_s)))
}

fn metrics(result: &RunResult, details: &Details, [started_ms, ended_ms]: [i64; 2]) -> Vec<Value> {
    let (mut names, mut metrics, mut own_last_steps) = (Names::default(), Vec::new(), BTreeMap::new());
    let (last_step, last_values) =
        (result.steps.last.unwrap_or(0), BTreeMap::from_iter(leaves(&result.metrics)));
    let mut add = |name: &str, value: Value, at_ms: i64, step: i64| {
        metrics.push(json!({"key": names.of(name), "value": value, "timestamp": at_ms, "step": step}))
    };
    let of_steps = details.rate.iter().map(|series| (format!("trainmeter/{}", word(&series.title)), series));
    for (name, Series { points, .. }) in
        of_steps.chain(details.metric_series.iter().map(|series| (series.title.clone(), series)))
    {
        for (index, &[at, _, mean, _]) in points.iter().enumerate() {
            let (at_s, step) =
                if details.is_by_step { (0.0, at) } else { (at, step_at(details, at).unwrap_or(at)) };
            let step = step.round() as i64;
            own_last_steps
                .entry(name.clone())
                .and_modify(|last: &mut i64| *last = step.max(*last))
                .or_insert(step);
            // The exact last value takes the place of the last mean.
            if index + 1 < points.len() || last_values.get(&name).is_none_or(|value| value.is_null()) {
                add(&name, mean.into(), (started_ms + (1e3 * at_s) as i64).min(ended_ms - 1), step);
            }
        }
    }
    // MLflow shows these apart, and its own have no steps either.
    for (part, all) in [("gpu", &details.gpu_series), ("host", &details.host_series)] {
        for (series, &[at_s, _, mean, _]) in
            all.iter().flat_map(|series| series.points.iter().map(move |point| (series, point)))
        {
            add(
                &format!("system/{part}_{}", word(&series.title)),
                mean.into(),
                started_ms + (1e3 * at_s) as i64,
                at_s as i64,
            );
        }
    }
    // MLflow takes the point with the highest step and time for a metric's value.
    for (name, value) in last_values {
        let own_step = own_last_steps.get(&name).copied().unwrap_or(last_step);
        let was_nan = value.is_null() && result.missing.contains_key(&format!("metrics.{name}"));
        match scalar(value) {
            Some(number) if number.is_finite() => add(&name, number.into(), ended_ms, own_step),
            number if number.is_some() || was_nan => {
                add(&name, "NaN".into(), ended_ms, last_step.max(own_step))
            }
            _ => {}
        }
    }
    figures(result).into_iter().for_each(|(name, figure)| add(&name, figure.into(), ended_ms, last_step));
    metrics
}

/// What MLflow shows as the run's description.
fn findings(result: &RunResult) -> String {
    let lines = result.findings.iter().take(MOST_FINDINGS).map(|finding| {
        format!("- `{}`: {}", finding.kind.as_str(), markdown_text(&cut(&finding.message, 250)))
    });
    let more = (result.findings.len() > MOST_FINDINGS).then(|| "- More are in the report.".into());
    Vec::from_iter(lines.chain(more)).join("\n")
}

impl Content {
    pub fn of(result: &RunResult, details: &Details) -> Self {
        let summary = RunSummary::of(result);
        let began_at = result.started_at.as_ref().or(result.stored_at.as_ref());
        let started_unix_ms = result.started_unix_ms.or(began_at.and_then(|at| unix_ms(at))).unwrap_or(0);
        let ended_unix_ms = started_unix_ms + ((1e3 * result.duration_s.unwrap_or(0.0)) as i64).max(1);
        let field = |key: &str| (key.to_owned(), plain_text(&summary.value(&format!("run.{key}"))));
        let setup = details.setup.iter().map(|(what, values)| {
            (format!("setup/{what}"), Vec::from_iter(values.iter().cloned()).join(", "))
        });
        let versions = result
            .provenance
            .versions
            .iter()
            .map(|(what, version)| (format!("version/{what}"), version.clone()));
        let params = result
            .labels
            .clone()
            .into_iter()
            .chain(["gpus", "gpu", "ranks"].map(field))
            .chain(setup)
            .chain(versions);
        let own = ["id", "name", "status", "namespace", "nodes", "findings", "job", "note"].map(field);
        let mlflows = [
            ("mlflow.user", field("user").1),
            ("mlflow.source.git.commit", field("commit").1),
            ("mlflow.note.content", findings(result)),
        ];
        let tags = own.map(|(key, value)| (format!("trainmeter.{key}"), value)).into_iter();
        Self {
            identity: format!("{}@{}", result.id, began_at.and_then(|at| unix_ms(at)).unwrap_or(0)),
            started_unix_ms,
            ended_unix_ms,
            status: match result.status {
                _ if summary.is_good() => "FINISHED",
                Status::Preempted | Status::Lost => "KILLED",
                _ => "FAILED",
            },
            params: pairs(params),
            tags: pairs(tags.chain(mlflows.map(|(key, value)| (key.into(), value)))),
            metrics: metrics(result, details, [started_unix_ms, ended_unix_ms]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_ones_that_mlflow_takes_and_stay_apart() {
        let mut names = Names::default();
        let made = ["top1%", "top1$", "top1%", "../a//b/", "train/loss", "损失हि"].map(|name| names.of(name));
        assert_eq!(made, ["top1_", "top1__2", "top1_", "_/a/_/b/_", "train/loss", "损失__"]);
        assert_eq!(
            [word("Throughput, tokens/s"), word("Utilisation, %")],
            ["throughput_tokens_per_s", "utilisation_pct"]
        );
    }
}
