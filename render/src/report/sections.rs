//! The parts of a report, in the order in which a reader asks for them.

use super::{Details, cut, fitting, left_out};
use crate::charts::of_run::RunCharts;
use crate::summary;
use maud::{Markup, html};
use trainmeter_model::text::{self, duration, number};
use trainmeter_model::{Finding, RunResult, Status};

const MOST_OPEN_FINDINGS: usize = 4;
const MOST_FINDINGS: usize = 50;
const MOST_GAPS: usize = 10;
const MOST_ATTEMPTS: usize = 200;
const LABELS_BYTES: usize = 60_000;
const SETUP_BYTES: usize = 100_000;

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

pub fn verdict(result: &RunResult, details: &Details, output_page: Option<&str>) -> Markup {
    let (headline, efficiency, steps) = (result.throughput.first(), &result.efficiency, &result.steps);
    let sureness = match headline.and_then(|entry| entry.ci95) {
        _ if headline.is_some_and(|entry| entry.is_of_a_sweep()) => headline.map(summary::of_a_sweep),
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
        result.stored_at.as_ref().map(|at| format!("stored {:.19} UTC", at.replace('T', " "))),
        result.duration_s.map(duration),
        text::ending(result),
    ];
    let labels = Vec::from_iter(
        result.labels.iter().map(|(key, value)| format!("{}={}", cut(key, 60), cut(value, 120))),
    );
    let label_count = fitting(labels.iter().cloned(), LABELS_BYTES);
    html! {
        header {
            h1 { (cut(&result.name, 200)) " " span class={ "badge " (result.status) } { (text::status(result.status, result.completeness.records)) } }
            p.hint { (Vec::from_iter([Some(result.id.clone())].into_iter().chain(facts).flatten()).join(" · ")) }
            @if !result.labels.is_empty() {
                p #labels { @for label in &labels[..label_count] { span.label { (label) } " " } }
                (left_out(labels.len(), label_count, "result.json"))
            }
        }
        @if let Some(note) = &result.note { p #note { (cut(note, 1000)) } }
        @if let Some(crash) = result.crash() {
            p.finding #crash { strong { (cut(&crash.message, 600)) } @if let Some(page) = output_page { " " a href=(page) { "Read its output" } } }
        }
        div.tiles #tiles {
            (tile("Throughput", headline.and_then(text::rate).or(Some("none".into())), if headline.is_some() { sureness } else { Some(reason(result, "throughput").into()) }))
            (tile("Steps", steps.last.map(|last| format!("{last}{of_total}")), steps.time_s.as_ref().map(|times| format!("median {} ms", number(times.p50 * 1e3)))))
            (tile("Goodput", result.goodput.as_ref().and_then(|goodput| goodput.fraction).map(|share| format!("{:.0}%", 100.0 * share)), Some("of the time spent training".into())))
            @let at_once = result.gpus_at_once();
            (tile(if at_once < result.gpus.len() { "GPUs at once" } else { "GPUs" }, (at_once > 0).then(|| at_once.to_string()), result.gpus.first().and_then(|gpu| gpu.name.clone())))
            (tile("MFU", efficiency.mfu.map(|mfu| format!("{:.1}%", 100.0 * mfu)), efficiency.peak_tflops.map(|peak| format!("of {peak} TFLOP/s"))))
            (tile("GPU energy", joules.map(|(joules, _)| format!("{} J", number(joules))), joules.map(|(_, unit)| format!("for each {unit}"))))
        }
        @if let Some((member, text)) = details.outputs.first().filter(|_| result.status == Status::Failed && result.crash().is_none()) {
            p.hint { "The last output of " (member) }
            pre { (text.rmatch_indices('\n').nth(3).map_or(&text[..], |(at, _)| &text[at + 1..])) }
        }
    }
}

fn finding(finding: &Finding, run: &RunCharts<'_>) -> Markup {
    html! {
        li.finding {
            p { span.kind { (cut(finding.kind.as_str(), 40)) } " " (cut(&finding.message, 500)) }
            @if let Some(cost) = summary::cost(finding) { p.cost { "Estimated cost: " (cost) } }
            p.hint { (cut(&finding.next_step, 300)) @if let Some(pick) = run.pick_of(finding) { " " button.link type="button" data-pick=(pick) { "Show in the charts" } } }
        }
    }
}

pub fn findings(run: &RunCharts<'_>) -> Markup {
    let result = run.result;
    let (first, rest) = result.findings.split_at(result.findings.len().min(MOST_OPEN_FINDINGS));
    let gaps = summary::gaps(result);
    html! {
        section #findings {
            h2 { "Findings" }
            @if first.is_empty() { p.hint { "None." } }
            @for line in summary::not_checked(result) { p.hint { "Not checked: " (cut(&line, 300)) "." } }
            ul { @for one in first { (finding(one, run)) } }
            @if !rest.is_empty() {
                details #more-findings { summary { (rest.len()) " more" } ul { @for one in rest.iter().take(MOST_FINDINGS) { (finding(one, run)) } } (left_out(rest.len(), MOST_FINDINGS, "result.json")) }
            }
            @if !gaps.is_empty() {
                h3 { "Missing data" }
                ul.plain { @for gap in gaps.iter().take(MOST_GAPS) { li { (cut(gap, 300)) } } }
                (left_out(gaps.len(), MOST_GAPS, "result.json"))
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
    // Variables come after what is spelt out.
    let mut setup = Vec::from_iter(details.setup.clone());
    setup.extend(result.provenance.named().map(|(what, value)| (what, [value].into())));
    setup.sort_by_key(|(thing, _)| (thing.contains('_'), thing.to_lowercase()));
    let rows = Vec::from_iter(setup.iter().map(|(thing, values)| {
        let longest = if *thing == "command" { 4000 } else { 300 };
        [cut(thing, 80), cut(&Vec::from_iter(values.iter().map(String::as_str)).join(" · "), longest)]
    }));
    let count = fitting(rows.iter().map(|row| row.concat()), SETUP_BYTES);
    html! {
        @if !setup.is_empty() {
            section #environment {
                h2 { "Environment" }
                table.pairs { @for [thing, values] in &rows[..count] { tr { th { (thing) } td { (values) } } } }
                (left_out(rows.len(), count, "config/software.json"))
                details #attempts {
                    summary { (result.attempts.len()) (if result.attempts.len() == 1 { " attempt" } else { " attempts" }) }
                    table {
                        tr { th { "Member" } th { "Node" } th { "Started" } th { "Ended" } th { "How" } th.number { "Exit code" } }
                        @for attempt in result.attempts.iter().take(MOST_ATTEMPTS) {
                            tr {
                                td { (attempt.member) } td { (cut(&attempt.node, 60)) }
                                @for text in [&attempt.started_at, &attempt.ended_at, &attempt.end_reason.as_ref().map(ToString::to_string)] { td { (text.as_deref().unwrap_or("–")) } }
                                td.number { (attempt.exit_code.map_or("–".into(), |code| code.to_string())) }
                            }
                        }
                    }
                    (left_out(result.attempts.len(), MOST_ATTEMPTS, "result.json"))
                }
            }
        }
    }
}

pub fn output(result: &RunResult, details: &Details, output_page: Option<&str>) -> Markup {
    html! {
        @if !details.outputs.is_empty() {
            section #output {
                h2 { "The end of the output" }
                p.hint {
                    @if let Some(page) = output_page { a href=(page) { "Read and search all of it" } ", of every member and attempt." }
                    @else { code { "trainmeter logs " (result.id) } " prints all of it, of every member and attempt." }
                }
                @for (index, (member, text)) in details.outputs.iter().enumerate() {
                    details id={ "output-" (index) } open[index == 0] { summary { (member) } pre { (text) } }
                }
            }
        }
    }
}
