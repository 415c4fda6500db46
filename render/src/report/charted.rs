//! The sections of a report that are mostly charts.

use super::{cut, fitting, heat, left_out};
use crate::charts::of_run::RunCharts;
use crate::charts::{Chart, Timeline};
use maud::{Markup, html};
use serde_json::Value;
use trainmeter_model::text::{number, plural};
use trainmeter_model::{CollectiveTiming, DETAILS_VERSION, RunResult, Status};

const MOST_COLLECTIVES: usize = 1000;
const METRICS_BYTES: usize = 150_000;

fn shown(value: Option<f64>) -> String {
    value.map_or("–".into(), number)
}

/// The first few, and the rest folded away under their titles.
fn some(id: &str, charts: &[Chart], open: usize, rest_title: &str, timeline: &Timeline) -> Markup {
    let (first, rest) = charts.split_at(charts.len().min(open));
    html! {
        @for chart in first { (chart.render(timeline)) }
        @if !rest.is_empty() {
            details id={ "more-" (id) } { summary { (rest_title) } @for chart in rest { (chart.render(timeline)) } }
        }
    }
}

fn collectives(result: &RunResult) -> Markup {
    let cells = |timing: &Option<CollectiveTiming>| {
        html! {
            td.number { (shown(timing.as_ref().map(|one| one.time_us))) } td.number { (shown(timing.as_ref().map(|one| one.busbw_gb_per_s))) }
        }
    };
    html! {
        details #sizes open[result.collectives.len() <= 40] {
            summary { "Each message size" }
            table {
                tr { th.number { "Bytes" } th { "Type" } th.number { "Out of place, µs" } th.number { "Bus GB/s" } th.number { "In place, µs" } th.number { "Bus GB/s" } }
                @for row in result.collectives.iter().take(MOST_COLLECTIVES) {
                    tr { td.number { (row.size_bytes) } td { (cut(&format!("{} {}", row.data_type, row.operation), 24)) } (cells(&row.out_of_place)) (cells(&row.in_place)) }
                }
            }
            (left_out(result.collectives.len(), MOST_COLLECTIVES, "result.json"))
        }
    }
}

pub fn throughput(run: &RunCharts<'_>, timeline: &Timeline) -> Markup {
    let (result, (by_size, sweeps_left_out)) = (run.result, run.collectives());
    let is_a_sweep = result.throughput.iter().all(|entry| entry.is_of_a_sweep());
    let [steady, reported] =
        if is_a_sweep { ["Best of all sizes", "Average of all sizes"] } else { ["Steady", "The job's own"] };
    html! {
        @if !result.throughput.is_empty() || !result.collectives.is_empty() {
            section #throughput {
                h2 { "Throughput" }
                @if let Some(chart) = run.rate() { (chart.render(timeline)) }
                (by_size.render(timeline))
                @if sweeps_left_out > 0 { p.hint { "The chart leaves out " (plural(sweeps_left_out, "more sweep")) "." } }
                @if run.details.version < DETAILS_VERSION {
                    p.hint { "An earlier version made these charts. " code { "trainmeter rebuild " (result.id) } " adds the loss, the host and single GPUs." }
                }
                details #rates open[run.details.rate.is_none()] {
                    summary { "Every rate" }
                    table {
                        tr { th { "Unit" } th { "Scope" } th.number { (steady) } th.number { "End to end" } th.number { (reported) } th { "Source" } }
                        @for entry in &result.throughput {
                            tr { td.whole { (entry.unit) } td.whole { (entry.scope) } td.number { (shown(entry.steady)) } td.number { (shown(entry.end_to_end)) } td.number { (shown(entry.reported)) } td.whole { (cut(&entry.source, 40)) } }
                        }
                    }
                }
                @if !result.collectives.is_empty() { (collectives(result)) }
            }
        }
    }
}

pub fn metrics(run: &RunCharts<'_>, timeline: &Timeline) -> Markup {
    let (result, charts) = (run.result, run.metrics());
    let text = |name: &str, value: &Value| match value.as_f64() {
        Some(figure) if value.is_f64() => number(figure),
        _ if value.is_null() => {
            cut(result.missing.get(&format!("metrics.{name}")).map_or("null", |why| why), 200)
        }
        _ => cut(&value.as_str().map_or(value.to_string(), str::to_owned), 200),
    };
    let leaves = trainmeter_proto::json::leaves(&result.metrics);
    let rows = Vec::from_iter(leaves.iter().map(|(name, value)| [cut(name, 80), text(name, value)]));
    let count = fitting(rows.iter().map(|row| row.concat()), METRICS_BYTES);
    html! {
        @if !rows.is_empty() || !charts.is_empty() {
            section #metrics {
                h2 { "Metrics" }
                (some("metrics", &charts, 2, &plural(charts.len().saturating_sub(2), "more chart"), timeline))
                @if run.details.has_more_metrics { p.hint { "More metrics changed than are charted. " code { "metrics/steps" } " has them." } }
                details #last-values open[rows.len() <= 20] {
                    summary { "The last value of " (plural(rows.len(), "metric")) }
                    table.pairs { @for [name, value] in &rows[..count] { tr { th { (name) } td { (value) } } } }
                    (left_out(rows.len(), count, "result.json"))
                }
                @if let Some(reason) = result.missing.get("metrics") { p.hint { "Of the job's metrics, " (cut(reason, 300)) "." } }
            }
        }
    }
}

pub fn gpus(run: &RunCharts<'_>, timeline: &Timeline) -> Markup {
    let RunCharts { result, details } = run;
    let is_a_saved_log = result.status == Status::Unknown || result.started_at.is_none();
    html! {
        @if !result.gpus.is_empty() || !is_a_saved_log {
            section #gpus {
                h2 { "GPUs" }
                @if result.gpus.is_empty() { p.hint { "None: " (cut(result.missing.get("gpus").map_or("not measured", |why| why), 300)) "." } } @else {
                    @if result.gpus.len() > 1 { p.hint { "The line is the mean of all GPUs. The band reaches from the lowest reading to the highest." } }
                    (some("charts", &run.gpus(), 3, "Temperature, tensor activity and memory", timeline))
                    @if result.gpus.len() > 1 && details.gpu_means.iter().flatten().any(Option::is_some) { (heat::maps(result, details)) }
                }
            }
        }
    }
}

pub fn hosts(run: &RunCharts<'_>, timeline: &Timeline) -> Markup {
    let charts = run.hosts();
    html! {
        @if !charts.is_empty() {
            section #hosts {
                h2 { "Host" }
                @if run.result.hosts.len() > 1 { p.hint { "The line is the mean of all members. The band reaches from the lowest to the highest." } }
                (some("hosts", &charts, 2, "Disk and network", timeline))
            }
        }
    }
}
