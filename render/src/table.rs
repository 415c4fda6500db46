//! Tables for a terminal.

use crate::summary;
use std::borrow::Cow;
use trainmeter_model::{FindingKind, RunSummary, text};
use trainmeter_proto::text::printable;

/// Each row is its columns' titles and cells. A column with nothing in it is left out.
pub fn aligned<Row: IntoIterator<Item = (impl AsRef<str>, Option<String>)>>(
    rows: impl IntoIterator<Item = Row>,
) -> String {
    let mut columns: Vec<Vec<Cow<'_, str>>> = Vec::new();
    for row in rows {
        for (index, (title, cell)) in row.into_iter().enumerate() {
            if index == columns.len() {
                columns.push(vec![printable(title.as_ref()).into()]);
            }
            let safe = |cell: String| {
                if cell.bytes().all(|byte| matches!(byte, b' '..=b'~')) { cell } else { printable(&cell) }
            };
            columns[index]
                .push(cell.filter(|cell| !cell.is_empty()).map_or("-".into(), |cell| safe(cell).into()));
        }
    }
    columns.retain(|column| column[1..].iter().any(|cell| cell != "-"));
    let widths = Vec::from_iter(
        columns.iter().map(|column| column.iter().map(|cell| cell.chars().count()).max().unwrap_or(0)),
    );
    let (mut text, blanks) = (String::new(), " ".repeat(widths.iter().max().map_or(0, |widest| widest + 2)));
    for row in 0..columns.first().map_or(0, Vec::len) {
        for (column, width) in columns.iter().zip(&widths) {
            let cell = column.get(row).map_or("-", |cell| cell);
            text.push_str(cell);
            text.push_str(&blanks[..(width + 2).saturating_sub(cell.chars().count())]);
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}

/// What `list` prints.
pub fn runs(runs: &[RunSummary]) -> String {
    aligned(runs.iter().map(|run| {
        let model = run.labels.get("model").cloned();
        [
            ("ID", Some(run.id.clone())),
            ("STATUS", Some(run.status.to_string())),
            ("STARTED", run.started_at.clone()),
            ("DURATION", run.duration_s.map(text::duration)),
            ("GPUS", (run.gpu_count > 0).then(|| run.gpu_count.to_string())),
            ("THROUGHPUT", run.throughput.first().and_then(text::rate)),
            ("FINDINGS", Some(Vec::from_iter(run.finding_kinds.iter().map(FindingKind::as_str)).join(","))),
            ("CRASH", run.crash.as_ref().map(|crash| format!("{crash:.160}"))),
            ("MODEL", model.clone()),
            ("VERSION", run.labels.get("model_version").cloned()),
            ("METRICS", model.and(summary::metrics(&run.metrics))),
        ]
    }))
}
