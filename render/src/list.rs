//! What `list` prints.

use crate::grid::{self, GridRow};
use crate::summary;
use serde_json::Value;
use trainmeter_model::matrix::CASE_LABEL;
use trainmeter_model::{FindingKind, Meaning, RunSummary, plain_text, text};

const MOST_NODES: usize = 3;
const COLUMNS_OF_CSV: &str =
    "id name status started duration gpus gpu throughput unit mfu nodes findings user job commit dirty note";

/// The first few, and how many more there are.
pub fn some_names(nodes: &[impl AsRef<str>], most: usize) -> String {
    let names = Vec::from_iter(nodes.iter().take(most).map(AsRef::as_ref)).join(",");
    if nodes.len() > most { format!("{names} and {} more", nodes.len() - most) } else { names }
}

fn usual_row(run: &RunSummary) -> [(&'static str, Option<String>); 14] {
    let model = run.labels.get("model").cloned();
    let labels =
        run.labels.iter().filter(|(key, _)| ![CASE_LABEL, "model", "model_version"].contains(&key.as_str()));
    [
        ("ID", Some(run.id.clone())),
        ("STATUS", Some(run.status.to_string())),
        ("STARTED", run.started_at.clone()),
        ("DURATION", run.duration_s.map(text::duration)),
        ("GPUS", (run.gpu_count > 0).then(|| run.gpu_count.to_string())),
        ("THROUGHPUT", run.throughput.first().and_then(text::rate)),
        ("NODES", Some(some_names(&run.nodes, MOST_NODES))),
        ("FINDINGS", Some(Vec::from_iter(run.finding_kinds.iter().map(FindingKind::as_str)).join(","))),
        ("MODEL", model.clone()),
        ("VERSION", run.labels.get("model_version").cloned()),
        ("METRICS", model.and_then(|_| summary::metrics(&run.metrics))),
        ("LABELS", Some(labels.flat_map(|(key, value)| [" ", key, "=", value]).skip(1).collect())),
        ("NOTE", run.note.as_ref().map(|note| format!("{note:.80}"))),
        ("CRASH", run.crash.as_ref().map(|crash| format!("{crash:.160}"))),
    ]
}

fn cell(run: &RunSummary, key: &str) -> Option<String> {
    match run.look_up(key)? {
        (Meaning::Field("duration"), seconds) => seconds.as_f64().map(text::duration),
        (Meaning::Field("throughput"), _) => run.throughput.first().and_then(text::rate),
        (_, figure) if figure.is_f64() => figure.as_f64().map(text::number),
        (_, value) => Some(plain_text(&value)),
    }
}

fn row(run: &RunSummary, columns: &[String]) -> GridRow {
    match columns {
        [] => usual_row(run).map(|(title, cell)| (title.into(), cell)).into(),
        _ => columns.iter().map(|key| (key.to_uppercase(), cell(run, key))).collect(),
    }
}

/// With no `columns`, it has the usual ones.
pub fn text(runs: &[RunSummary], columns: &[String]) -> String {
    match columns {
        [] => grid::aligned(runs.iter().map(usual_row)),
        _ => grid::aligned(runs.iter().map(|run| row(run, columns))),
    }
}

pub fn markdown(runs: &[RunSummary], columns: &[String]) -> String {
    grid::markdown(&Vec::from_iter(runs.iter().map(|run| row(run, columns))))
}

/// With no `columns`, it has the main fields and a column for each label.
pub fn csv(runs: &[RunSummary], columns: &[String]) -> String {
    let (mut keys, mut titles) = (columns.to_vec(), columns.to_vec());
    if columns.is_empty() {
        let fields = COLUMNS_OF_CSV.split_whitespace();
        let labels = std::collections::BTreeSet::from_iter(runs.iter().flat_map(|run| run.labels.keys()));
        let labels = labels.iter().map(|key| format!("label.{key}"));
        keys = fields.clone().map(|key| format!("run.{key}")).chain(labels.clone()).collect();
        titles = fields.map(Into::into).chain(labels).collect();
    }
    let flat = |value: Value| if value.is_array() { plain_text(&value).into() } else { value };
    grid::csv(&titles, runs.iter().map(|run| keys.iter().map(|key| flat(run.value(key))).collect()))
}
