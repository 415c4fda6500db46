//! The parts of a report, in the order in which a reader asks for them.

use super::chart::{Axis, LineChart};
use super::{Details, MarkKind, cut, heat};
use crate::summary;
use maud::{Markup, html};
use trainmeter_model::text::{self, duration, number};
use trainmeter_model::{Finding, RunResult, Status};

const MOST_OPEN_FINDINGS: usize = 4;
const MOST_ROWS: usize = 50;

fn reason<'a>(result: &'a RunResult, key: &str) -> &'a str {
    result.missing.get(key).map_or("not measured", String::as_str)
}

fn tile(title: &str, value: Option<String>, detail: Option<String>) -> Markup {
    html! {
        @if let Some(value) = value {
            div.tile { span.hint { (title) } strong { (value) } span.hint { (cut(&detail.unwrap_or_default(), 200)) } }
        }
    }
}

pub fn verdict(result: &RunResult, details: &Details) -> Markup {
    let (headline, efficiency, steps) = (result.throughput.first(), &result.efficiency, &result.steps);
    let sureness = match headline.and_then(|entry| entry.ci95) {
        _ if steps.is_steady == Some(false) => Some("not steady".into()),
        Some([low, high]) => Some(format!("95%: {} to {}", number(low), number(high))),
        None => headline.filter(|entry| entry.steady.is_none()).map(|_| "as the job reported it".into()),
    };
    let now = result
        .live
        .as_ref()
        .and_then(|live| live.recent_rate)
        .map(|recent| format!("now {}", number(recent)));
    let sureness = now.into_iter().chain(sureness).reduce(|now, sureness| format!("{now}; {sureness}"));
    let of_total = steps.total.map_or(String::new(), |total| format!(" of {total}"));
    let joules = [(efficiency.joules_per_token, "token"), (efficiency.joules_per_sample, "sample")];
    let joules = joules.into_iter().find_map(|(joules, unit)| Some((joules?, unit)));
    let facts = [
        result.started_at.as_ref().map(|at| at.replace('T', " ").replace('Z', " UTC")),
        result.duration_s.map(duration),
        text::ending(result),
    ];
    html! {
        header {
            h1 { (cut(&result.name, 200)) " " span class={ "badge " (result.status) } { (if result.status == Status::Unknown { "saved log".into() } else { result.status.to_string() }) } }
            p.hint { (Vec::from_iter([Some(result.id.clone())].into_iter().chain(facts).flatten()).join(" · ")) }
            @if !result.labels.is_empty() {
                p { @for (key, value) in result.labels.iter().take(MOST_ROWS) { span.label { (cut(key, 60)) "=" (cut(value, 120)) } " " } }
            }
        }
        @if let Some(crash) = result.crash() { p.finding #crash { strong { (cut(&crash.message, 600)) } } }
        div.tiles {
            (tile("Throughput", headline.and_then(text::rate).or(Some("none".into())), if headline.is_some() { sureness } else { Some(reason(result, "throughput").into()) }))
            (tile("Steps", steps.last.map(|last| format!("{last}{of_total}")), steps.time_s.as_ref().map(|times| format!("median {} ms", number(times.p50 * 1e3)))))
            (tile("Goodput", result.goodput.as_ref().and_then(|goodput| goodput.fraction).map(|share| format!("{:.0}%", 100.0 * share)), Some("of the time spent training".into())))
            (tile("GPUs", (!result.gpus.is_empty()).then(|| result.gpus.len().to_string()), result.gpus.first().and_then(|gpu| gpu.name.clone())))
            (tile("MFU", efficiency.mfu.map(|mfu| format!("{:.1}%", 100.0 * mfu)), efficiency.peak_tflops.map(|peak| format!("of {peak} TFLOP/s"))))
            (tile("GPU energy", joules.map(|(joules, _)| format!("{} J", number(joules))), joules.map(|(_, unit)| format!("for each {unit}"))))
        }
        @if let Some((member, text)) = details.outputs.first().filter(|_| result.status == Status::Failed && result.crash().is_none()) {
            p.hint { "The last output of " (member) }
            pre { (text.rmatch_indices('\n').nth(3).map_or(&text[..], |(at, _)| &text[at + 1..])) }
        }
    }
}

fn finding(finding: &Finding) -> Markup {
    html! {
        li.finding {
            p { span.kind { (cut(finding.kind.as_str(), 40)) } " " (cut(&finding.message, 500)) }
            @if let Some(cost) = summary::cost(finding) { p.cost { "Estimated cost: " (cost) } }
            p.hint { (cut(&finding.next_step, 300)) }
        }
    }
}

pub fn findings(result: &RunResult) -> Markup {
    let (first, rest) = result.findings.split_at(result.findings.len().min(MOST_OPEN_FINDINGS));
    let gaps = summary::gaps(result);
    html! {
        section #findings {
            h2 { "Findings" }
            @if first.is_empty() { p.hint { "None." } }
            @for line in summary::not_checked(result) { p.hint { "Not checked: " (cut(&line, 300)) "." } }
            ul { @for one in first { (finding(one)) } }
            @if !rest.is_empty() {
                details #more-findings { summary { (rest.len()) " more" } ul { @for one in rest.iter().take(MOST_ROWS) { (finding(one)) } } }
            }
            @if !gaps.is_empty() {
                h3 { "Missing data" }
                ul.plain { @for gap in gaps.iter().take(10) { li { (cut(gap, 300)) } } }
            }
        }
    }
}

fn time_span(result: &RunResult) -> (f64, f64) {
    (0.0, result.duration_s.unwrap_or(0.0))
}

pub fn throughput(result: &RunResult, details: &Details) -> Markup {
    let kinds = [
        (MarkKind::Warmup, "warmup", "warm-up"),
        (MarkKind::Stall, "stalls", "stall"),
        (MarkKind::Pause, "evaluation", "evaluation or saving"),
        (MarkKind::Restart, "restarts", "restart"),
    ];
    let shown = |value: Option<f64>| value.map_or("–".into(), number);
    html! {
        @if !result.throughput.is_empty() {
            section #throughput {
                h2 { "Throughput" }
                @if let Some(series) = &details.rate {
                    @let by_step = (series.points.first().map_or(0.0, |point| point[0].floor()), series.points.last().map_or(0.0, |point| point[0].ceil()));
                    @let (axis, span) = if details.is_by_step { (Axis::Count("step"), by_step) } else { (Axis::Seconds, time_span(result)) };
                    (LineChart { series, marks: &details.marks, axis, span, height: 240 }.render())
                    p.hint { @for (kind, class, name) in kinds { @if details.marks.iter().any(|mark| mark.kind == kind) { span class={ "key soft " (class) } {} (name) " " } } }
                }
                details #rates open[details.rate.is_none()] {
                    summary { "Every rate" }
                    table {
                        tr { th { "Unit" } th { "Scope" } th.number { "Steady" } th.number { "End to end" } th.number { "The job's own" } th { "Source" } }
                        @for entry in &result.throughput {
                            tr { td { (entry.unit) } td { (entry.scope) } td.number { (shown(entry.steady)) } td.number { (shown(entry.end_to_end)) } td.number { (shown(entry.reported)) } td { (cut(&entry.source, 40)) } }
                        }
                    }
                }
                @if !result.collectives.is_empty() {
                    table {
                        tr { th.number { "Message, bytes" } th.number { "Time, µs" } th.number { "Bus GB/s" } }
                        @for (row, timing) in result.collectives.iter().filter_map(|row| Some((row, row.out_of_place.as_ref().or(row.in_place.as_ref())?))).take(MOST_ROWS) {
                            tr { td.number { (row.size_bytes) } td.number { (number(timing.time_us)) } td.number { (number(timing.busbw_gb_per_s)) } }
                        }
                    }
                }
            }
        }
    }
}

pub fn gpus(result: &RunResult, details: &Details) -> Markup {
    let marks = if details.is_by_step { &[][..] } else { &details.marks };
    let chart = |series| {
        LineChart { series, marks, axis: Axis::Seconds, span: time_span(result), height: 130 }.render()
    };
    let (main, more) = details.gpu_series.split_at(details.gpu_series.len().min(3));
    html! {
        section #gpus {
            h2 { "GPUs" }
            @if result.gpus.is_empty() { p.hint { "None: " (cut(reason(result, "gpus"), 300)) "." } } @else {
                @if result.gpus.len() > 1 { p.hint { "The line is the mean of all GPUs. The band reaches from the lowest reading to the highest." } }
                @for series in main { (chart(series)) }
                details #more-charts { summary { "Temperature, tensor activity and memory" } @for series in more { (chart(series)) } }
                @if result.gpus.len() > 1 && details.gpu_means.iter().flatten().any(Option::is_some) { (heat::maps(result, details)) }
            }
        }
    }
}

pub fn goodput(result: &RunResult) -> Markup {
    let parts = result.goodput.iter().flat_map(|time| {
        [
            ("idle", "start-up", time.startup_s.unwrap_or(0.0)),
            ("warmup", "warm-up", time.warmup_s),
            ("training", "training", time.training_s),
            ("evaluation", "evaluation and saving", time.evaluation_s),
            ("stalls", "stalls", time.stalls_s),
            ("restarts", "restarts", time.restarts_s.unwrap_or(0.0)),
            ("redone", "redone steps", time.redone_s),
            ("idle", "after the last step", time.shutdown_s.unwrap_or(0.0)),
        ]
    });
    let parts = Vec::from_iter(parts.filter(|(.., seconds)| *seconds > 0.0));
    html! {
        @if !parts.is_empty() {
            section #goodput {
                h2 { "Where the time went" }
                div.bar { @for (class, name, seconds) in &parts { span class=(class) style={ "flex-grow:" (seconds * 1e3) } title=(name) {} } }
                p { @for (class, name, seconds) in &parts { span.part { span class={ "key " (class) } {} (name) " " span.hint { (duration(*seconds)) } } " " } }
            }
        }
    }
}

pub fn environment(result: &RunResult, details: &Details) -> Markup {
    let metric = |value: &serde_json::Value| match value.as_f64() {
        Some(figure) if value.is_f64() => number(figure),
        _ => cut(&value.as_str().map_or(value.to_string(), str::to_owned), 200),
    };
    // Variables come after what is spelt out.
    let mut setup = Vec::from_iter(details.setup.clone());
    setup.extend(result.provenance.named().map(|(what, value)| (what, [value].into())));
    setup.sort_by_key(|(thing, _)| (thing.contains('_'), thing.to_lowercase()));
    html! {
        @if !result.metrics.is_empty() {
            section #metrics {
                h2 { "Metrics" }
                table.pairs { @for (name, value) in result.metrics.iter().take(MOST_ROWS) { tr { th { (cut(name, 80)) } td { (metric(value)) } } } }
            }
        }
        @if !setup.is_empty() {
            section #environment {
                h2 { "Environment" }
                table.pairs {
                    @for (thing, values) in setup.iter().take(MOST_ROWS) {
                        tr { th { (thing) } td { (cut(&Vec::from_iter(values.iter().map(String::as_str)).join(" · "), if *thing == "command" { 4000 } else { 300 })) } }
                    }
                }
                details #attempts {
                    summary { (result.attempts.len()) (if result.attempts.len() == 1 { " attempt" } else { " attempts" }) }
                    table {
                        tr { th { "Member" } th { "Node" } th { "Started" } th { "Ended" } th { "How" } th.number { "Exit code" } }
                        @for attempt in result.attempts.iter().take(MOST_ROWS) {
                            tr {
                                td { (attempt.member) } td { (cut(&attempt.node, 60)) }
                                @for text in [&attempt.started_at, &attempt.ended_at, &attempt.end_reason.as_ref().map(ToString::to_string)] { td { (text.as_deref().unwrap_or("–")) } }
                                td.number { (attempt.exit_code.map_or("–".into(), |code| code.to_string())) }
                            }
                        }
                    }
                }
            }
        }
    }
}

pub fn output(details: &Details) -> Markup {
    html! {
        @if !details.outputs.is_empty() {
            section #output {
                h2 { "The end of the output" }
                @for (index, (member, text)) in details.outputs.iter().enumerate() {
                    details id={ "output-" (index) } open[index == 0] { summary { (member) } pre { (text) } }
                }
            }
        }
    }
}
