//! A table of settings, for a terminal, a pull request or a spreadsheet.

use crate::grid::{self, GridRow};
use serde_json::{Value, json};
use trainmeter_analysis::table::{Table, TableRow};
use trainmeter_model::RateScope;
use trainmeter_model::text::number;
use trainmeter_proto::text::printable;

const COLUMNS_OF_CSV: &str = "runs failures mean standard_deviation unit scope gpus ranks gpu_memory_peak_bytes mfu \
    energy_j joules_per_token joules_per_sample speedup scaling_efficiency is_best is_tied";

/// Such as `tokens/s per device`.
pub fn unit(row: &TableRow) -> Option<String> {
    Some(format!(
        "{}{}",
        row.unit.as_ref()?,
        if row.scope == Some(RateScope::Device) { " per device" } else { "" }
    ))
}

pub fn mark(row: &TableRow) -> Option<&'static str> {
    row.is_best.then_some("best").or(row.is_tied.then_some("tied"))
}

pub fn cells(row: &TableRow) -> GridRow {
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let flag = if row.is_outlier { " OUTLIER" } else { "" };
    let energy = [
        (row.joules_per_token, "J a token"),
        (row.joules_per_sample, "J a sample"),
        (row.energy_j, "J a run"),
    ];
    let figures = [
        ("NODES", Some(row.nodes.join(" "))),
        ("RUNS", Some(row.jobs.to_string())),
        ("FAILED", Some(row.failures.to_string()).filter(|_| row.failures > 0)),
        ("GPUS", row.gpus.map(|gpus| gpus.to_string())),
        ("RANKS", row.ranks.filter(|_| row.ranks != row.gpus).map(|ranks| ranks.to_string())),
        ("THROUGHPUT", row.mean.zip(unit(row)).map(|(mean, unit)| format!("{} {unit}", number(mean)))),
        ("SPREAD", row.standard_deviation.zip(row.mean).map(|(deviation, mean)| percent(deviation / mean))),
        ("MARK", mark(row).map(Into::into)),
        ("SPEED-UP", row.speedup.map(|speedup| format!("{speedup:.2}"))),
        ("SCALING", row.scaling_efficiency.map(percent)),
        ("VS MEDIAN", row.against_median.map(|share| format!("{:+.1}%{flag}", 100.0 * share))),
        (
            "GPU MEMORY",
            row.gpu_memory_peak_bytes.map(|bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))),
        ),
        ("MFU", row.mfu.map(percent)),
        ("ENERGY", energy.into_iter().find_map(|(joules, unit)| Some(format!("{} {unit}", number(joules?))))),
        ("LAST RUN", row.runs.last().cloned()),
        ("CRASH", row.crash.as_ref().map(|crash| format!("{crash:.160}"))),
    ];
    let named = [("JOB".to_owned(), Some(row.name.clone()))].into_iter();
    let named = named.chain(row.parameters.iter().map(|(key, value)| (key.clone(), Some(value.clone()))));
    named.chain(figures.map(|(title, cell)| (title.to_owned(), cell))).collect()
}

pub fn text(table: &Table) -> String {
    let notes = table.notes.iter().map(|note| format!("note: {}\n", printable(note)));
    grid::aligned(table.rows.iter().map(cells)) + &String::from_iter(notes)
}

pub fn markdown(table: &Table) -> String {
    let notes = table.notes.iter().map(|note| format!("\nNote: {}.\n", grid::markdown_text(note)));
    grid::markdown(&Vec::from_iter(table.rows.iter().map(cells))) + &String::from_iter(notes)
}

/// Its columns are named as in JSON, but `runs` counts them.
pub fn csv(table: &Table) -> String {
    let has = |value: fn(&TableRow) -> bool| table.rows.iter().any(value);
    let places = [("name", has(|row| !row.name.is_empty())), ("nodes", has(|row| !row.nodes.is_empty()))];
    let keys = places.into_iter().filter(|(_, is_there)| *is_there).map(|(key, _)| key);
    let keys = Vec::from_iter(keys.chain(COLUMNS_OF_CSV.split_whitespace()));
    let parameters = table.rows.iter().take(1).flat_map(|row| row.parameters.keys());
    let parameters = parameters
        .map(|key| if keys.contains(&key.as_str()) { format!("parameter.{key}") } else { key.clone() });
    let values = |row: &TableRow| {
        let mut figures = json!(row);
        (figures["runs"], figures["nodes"]) = (row.jobs.into(), row.nodes.join(" ").into());
        // As numbers where they are some, or a negative one would pass for a formula.
        let typed = |value: &String| {
            value.parse::<Value>().ok().filter(|typed| typed.is_number() && format!("{typed}") == *value)
        };
        let parameters = row.parameters.values().map(|value| typed(value).unwrap_or(json!(value)));
        parameters.chain(keys.iter().map(|key| figures[key].take())).collect()
    };
    grid::csv(
        &Vec::from_iter(parameters.chain(keys.iter().map(|key| (*key).into()))),
        table.rows.iter().map(values),
    )
}
