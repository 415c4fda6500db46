//! The content of `report.csv`: a row for each run that has ended, and a column for all that any of them has.

use anyhow::Result;
use csv::ByteRecord;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_compat_names as kubebench;
use trainmeter_model::{FindingKind, RunSummary};
use trainmeter_proto::text::printable;
use trainmeter_render::grid::csv_cell;

const FIRST_COLUMNS: [&str; 20] = [
    "id",
    "name",
    "status",
    "end_reason",
    "exit_code",
    "started_at",
    "duration_s",
    "complete",
    "throughput",
    "unit",
    "scope",
    "ci95_low",
    "ci95_high",
    "source",
    "gpus",
    "gpu_name",
    "mfu",
    "joules_per_token",
    "joules_per_sample",
    "findings",
];

/// False also when somebody has added a row or a column, or saved it from a spreadsheet.
pub fn is_ours(report: &[u8]) -> bool {
    let mut reader = csv::Reader::from_reader(report);
    let Some(header) = reader.headers().ok().filter(|header| !header.is_empty()).cloned() else {
        return report.is_empty();
    };
    let later: Vec<&str> = header.iter().skip(FIRST_COLUMNS.len()).collect();
    let is_known = |name: &&str| {
        let families = ["steady.", "reported.", "labels.", "metrics."];
        families.iter().any(|family| name.starts_with(family)) || kubebench::keys().any(|key| key == *name)
    };
    let (mut row, complete) = (ByteRecord::new(), place_of("complete"));
    let mut is_each_a_run = || {
        while reader.read_byte_record(&mut row).ok()? {
            matches!(row.get(complete)?, b"true" | b"false").then_some(())?;
        }
        Some(())
    };
    report.starts_with(FIRST_COLUMNS.join(",").as_bytes())
        && later.iter().all(is_known)
        && is_each_a_run().is_some()
}

fn place_of(column: &str) -> usize {
    FIRST_COLUMNS.iter().position(|&name| name == column).unwrap_or(0)
}

/// Our report with the rows of these runs made anew. A run with no summary loses its row.
pub fn with_rows(report: &[u8], runs: &BTreeMap<String, Option<RunSummary>>) -> Result<Vec<u8>> {
    let cells_of = |run: &RunSummary| {
        BTreeMap::from_iter(row(run).into_iter().map(|(name, value)| (printable(&name), csv_cell(value))))
    };
    let mut new = Vec::from_iter(runs.values().flatten());
    new.sort_by_key(|run| run.order());
    let mut new = Vec::from_iter(new.into_iter().map(cells_of));

    let mut reader = csv::Reader::from_reader(report);
    let old_columns = Vec::from_iter(reader.headers()?.iter().map(str::to_owned));
    let later = BTreeSet::from_iter(old_columns.iter().chain(new.iter().flat_map(BTreeMap::keys)).cloned());
    let later = later.iter().map(String::as_str).filter(|name| !FIRST_COLUMNS.contains(name));
    let columns = Vec::from_iter(FIRST_COLUMNS.into_iter().chain(later));
    let places = Vec::from_iter(columns.iter().map(|name| old_columns.iter().position(|old| old == name)));

    let mut writer = csv::Writer::from_writer(Vec::with_capacity(report.len()));
    writer.write_record(&columns)?;
    let record = |cells: BTreeMap<String, String>| {
        ByteRecord::from_iter(columns.iter().map(|name| cells.get(*name).map_or("", String::as_str)))
    };
    let (mut row, started_at) = (ByteRecord::new(), place_of("started_at"));
    while reader.read_byte_record(&mut row)? {
        if runs.contains_key(&*String::from_utf8_lossy(&row[0])) {
            continue;
        }
        let is_earlier = |cells: &mut BTreeMap<String, String>| {
            !cells["started_at"].is_empty() && cells["started_at"].as_bytes() < &row[started_at]
        };
        for cells in new.extract_if(.., is_earlier) {
            writer.write_byte_record(&record(cells))?;
        }
        if columns.len() == old_columns.len() {
            writer.write_byte_record(&row)?;
        } else {
            writer.write_record(places.iter().map(|place| place.map_or(&[][..], |place| &row[place])))?;
        }
    }
    new.into_iter().try_for_each(|cells| writer.write_byte_record(&record(cells)))?;
    Ok(writer.into_inner()?)
}

fn row(result: &RunSummary) -> BTreeMap<String, Value> {
    let headline = result.throughput.first();
    let ci95 = headline.and_then(|entry| entry.ci95);
    let gpu_names = Vec::from_iter(result.gpu_names.iter().map(String::as_str));
    let findings = Vec::from_iter(result.finding_kinds.iter().map(FindingKind::as_str));
    let first: [Value; FIRST_COLUMNS.len()] = [
        json!(result.id),
        json!(result.name),
        json!(result.status),
        json!(result.end_reason),
        json!(result.exit_code),
        json!(result.started_at),
        json!(result.duration_s),
        json!(result.complete),
        json!(headline.and_then(|entry| entry.rate())),
        json!(headline.map(|entry| &entry.unit)),
        json!(headline.map(|entry| &entry.scope)),
        json!(ci95.map(|ends| ends[0])),
        json!(ci95.map(|ends| ends[1])),
        json!(headline.map(|entry| &entry.source)),
        json!((result.gpu_count > 0).then_some(result.gpu_count)),
        json!(gpu_names.join("; ")),
        json!(result.efficiency.mfu),
        json!(result.efficiency.joules_per_token),
        json!(result.efficiency.joules_per_sample),
        json!(findings.join(" ")),
    ];
    let mut row: BTreeMap<String, Value> = FIRST_COLUMNS.map(str::to_owned).into_iter().zip(first).collect();
    for entry in &result.throughput {
        let rate = format!("{}.{}", entry.scope, entry.unit.to_string().to_lowercase().replace('/', "_per_"));
        let figures = [("steady", entry.steady), ("reported", entry.reported)];
        row.extend(
            figures.into_iter().filter_map(|(kind, figure)| Some((format!("{kind}.{rate}"), json!(figure?)))),
        );
    }
    row.extend(result.labels.iter().map(|(name, value)| (format!("labels.{name}"), json!(value))));
    row.extend(result.metrics.iter().map(|(name, value)| (format!("metrics.{name}"), value.clone())));
    row.extend(kubebench::keys().filter_map(|key| Some((key.clone(), json!(result.kubebench.get(&key)?)))));
    row
}

/// Keeps no more of a run than its row, since a store may have very many.
#[derive(Default)]
pub struct ReportCsv {
    /// Each column's place among a row's cells.
    places: BTreeMap<String, usize>,
    /// A run's place in the order, and its cells as a JSON array.
    rows: Vec<(Option<i64>, String, Box<str>)>,
}

impl ReportCsv {
    pub fn add(&mut self, run: &RunSummary) {
        let mut cells = Vec::new();
        for (name, value) in row(run) {
            let next = self.places.len();
            let place = *self.places.entry(printable(&name)).or_insert(next);
            cells.resize(cells.len().max(place + 1), String::new());
            cells[place] = csv_cell(value);
        }
        let (time, id) = run.order();
        self.rows.push((time, id.clone(), json!(cells).to_string().into()));
    }

    pub fn render(mut self) -> Result<Vec<u8>> {
        let later = self.places.keys().map(String::as_str).filter(|name| !FIRST_COLUMNS.contains(name));
        let columns: Vec<&str> = FIRST_COLUMNS.into_iter().chain(later).collect();
        let places = Vec::from_iter(columns.iter().map(|&name| self.places.get(name)));
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(&columns)?;
        self.rows.sort_unstable();
        for (_, _, cells) in self.rows {
            let cells: Vec<String> = serde_json::from_str(&cells)?;
            let at = |place: &Option<&usize>| place.and_then(|&place| cells.get(place));
            writer.write_record(places.iter().map(|place| at(place).map_or("", String::as_str)))?;
        }
        Ok(writer.into_inner()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_oldest_first_and_cells_stay_under_their_columns() {
        let mut report = ReportCsv::default();
        for (id, day, label) in [("a", 2, "zone"), ("b", 1, "model")] {
            let labels = [(label.into(), id.into())].into();
            report.add(&RunSummary {
                id: id.into(),
                started_unix_ms: Some(day),
                labels,
                ..RunSummary::default()
            });
        }
        let text = String::from_utf8(report.render().unwrap()).unwrap();
        let ends = text.lines().map(|line| Vec::from_iter(line.split(',').skip(FIRST_COLUMNS.len())));
        assert_eq!(Vec::from_iter(ends), [["labels.model", "labels.zone"], ["b", ""], ["", "a"]]);
    }

    #[test]
    fn a_report_that_somebody_has_added_to_is_not_ours() {
        let result = RunSummary {
            id: "a".into(),
            labels: [("team".into(), "x,\"y\"\nz".into())].into(),
            ..RunSummary::default()
        };
        let mut report = ReportCsv::default();
        report.add(&result);
        let ours = String::from_utf8(report.render().unwrap()).unwrap();
        assert!(is_ours(ours.as_bytes()));
        let with_a_column = ours.replace("labels.team", "acc@0.5");
        let with_a_row = format!("{ours}baseline{}\n", ",".repeat(FIRST_COLUMNS.len()));
        for edited in [
            with_a_row,
            format!("{ours}resnet50,64\n"),
            format!("\u{feff}{ours}"),
            with_a_column,
            "model\nvgg\n".into(),
        ] {
            assert!(!is_ours(edited.as_bytes()), "{edited}");
        }
    }

    #[test]
    fn changing_some_rows_gives_what_writing_all_would() {
        let run = |day: i64, label: &str| RunSummary {
            id: format!("run-{day}"),
            started_at: Some(format!("2026-01-0{day}T00:00:00Z")),
            started_unix_ms: Some(day),
            labels: [(label.into(), "a,\"b\"\n".into())].into(),
            ..RunSummary::default()
        };
        let whole = |runs: &[RunSummary]| {
            let mut report = ReportCsv::default();
            runs.iter().for_each(|run| report.add(run));
            report.render().unwrap()
        };
        let before = whole(&[run(2, "m"), run(4, "m"), run(5, "m"), run(6, "m")]);
        let changed = [run(1, "a"), run(3, "m"), run(4, "z"), run(7, "m")];
        let changes =
            changed.iter().map(|run| (run.id.clone(), Some(run.clone()))).chain([("run-5".into(), None)]);
        let after = whole(&[&changed[..], &[run(2, "m"), run(6, "m")]].concat());
        assert_eq!(
            String::from_utf8(with_rows(&before, &changes.collect()).unwrap()),
            String::from_utf8(after)
        );
    }
}
