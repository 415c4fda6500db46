//! A table of settings as one SVG file: a bar for each row, with a dot for each run.

use crate::table::{mark, unit};
use maud::html;
use trainmeter_analysis::table::{Table, TableRow};
use trainmeter_model::text::number;
use trainmeter_proto::text::printable;

const ROW_HEIGHT: usize = 30;
const HEAD_HEIGHT: usize = 62;
const BARS_WIDTH: f64 = 460.0;
const FIGURES_WIDTH: f64 = 330.0;
/// Of a character, with some to spare.
const LETTER_WIDTH: f64 = 7.6;

fn title(row: &TableRow) -> String {
    let values = row.parameters.iter().map(|(key, value)| format!("{key}={value}"));
    let words = [row.name.clone()].into_iter().chain(values).chain(row.nodes.clone());
    format!("{:.80}", printable(Vec::from_iter(words).join(" ").trim()))
}

fn figures(row: &TableRow) -> String {
    let parts = [
        row.mean.zip(unit(row)).map(|(mean, unit)| format!("{} {unit}", number(mean))),
        mark(row).map(Into::into),
        row.speedup
            .zip(row.scaling_efficiency)
            .map(|(speedup, share)| format!("{speedup:.2}× at {:.0}%", 100.0 * share)),
        (row.failures > 0).then(|| format!("{} of {} failed", row.failures, row.jobs)),
    ];
    printable(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
}

/// What the rate would be with perfect scaling.
fn ideal(row: &TableRow) -> Option<f64> {
    Some(row.mean? / row.scaling_efficiency?)
}

pub fn svg(table: &Table) -> String {
    let rows = &table.rows;
    let left =
        24.0 + LETTER_WIDTH * rows.iter().map(|row| title(row).chars().count()).max().unwrap_or(0) as f64;
    // Bars start at zero, and those of each unit have a scale of their own.
    let x = |row: &TableRow, rate: f64| {
        let alike = rows.iter().filter(|other| unit(other) == unit(row));
        let most = alike
            .flat_map(|other| other.rates.iter().map(|(rate, _)| *rate).chain(ideal(other)))
            .fold(0.0, f64::max);
        (BARS_WIDTH * rate / most).round()
    };
    let (width, height) =
        ((left + BARS_WIDTH + FIGURES_WIDTH).round(), HEAD_HEIGHT + ROW_HEIGHT * rows.len() + 8);
    let scales = rows.iter().any(|row| row.speedup.is_some());
    let drawing = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height) viewBox=(format!("0 0 {width} {height}")) font-family="sans-serif" font-size="13" {
            rect width="100%" height="100%" fill="white" {}
            text x="12" y="24" font-size="16" font-weight="bold" { "Throughput" }
            text x="12" y="44" fill="#5c6570" { "A bar is the mean, and a dot one run." @if scales { " The outline is perfect scaling." } }
            @for (index, row) in rows.iter().enumerate() {
                g transform=(format!("translate({left:.0} {})", HEAD_HEIGHT + ROW_HEIGHT * index)) {
                    text x="-10" y="15" text-anchor="end" { (title(row)) }
                    @if let Some(mean) = row.mean {
                        rect width=(x(row, mean)) height="21" fill=(match mark(row) { Some("best") => "#3d9b5f", Some(_) => "#97cfab", None => "#8fb1e8" }) {}
                    }
                    @if let Some(rate) = ideal(row) { rect width=(x(row, rate)) height="21" fill="none" stroke="#5c6570" stroke-dasharray="3 3" {} }
                    @for (rate, _) in &row.rates { circle cx=(x(row, *rate)) cy="10.5" r="2.5" fill="#1b1f24" {} }
                    text x=(if row.mean.is_some() { BARS_WIDTH + 12.0 } else { 0.0 }) y="15" { (figures(row)) }
                }
            }
        }
    };
    drawing.into_string() + "\n"
}
