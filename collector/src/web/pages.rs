//! The pages: all runs, one run, the trend of a name, and a comparison.

use super::api::ComparisonForm;
use super::login::Visitor;
use super::{ListForm, WebApp};
use crate::access::Refusal;
use crate::reader::Listed;
use crate::reader::{self, View};
use axum::extract::{Path, Query, State};
use axum::response::{Html, IntoResponse, Redirect, Response};
use futures::TryStreamExt;
use maud::{Markup, html};
use serde::Deserialize;
use trainmeter_analysis::compare::Comparison;
use trainmeter_model::text::{self, duration};
use trainmeter_model::{RunSummary, Series, Status};
use trainmeter_render::comparison::{sides, verdict_word};
use trainmeter_render::report;
use trainmeter_render::report::chart::{Axis, LineChart};
use trainmeter_store::backend::layout;
use trainmeter_store::folder::Manifest;

const ROWS_IN_A_PAGE: usize = 100;
const MOST_IN_A_TREND: usize = 500;
/// A larger one may be anybody's file.
const LARGEST_MANIFEST_BYTES: u64 = 64 << 20;
const MOST_FILES: usize = 200;

pub fn document(title: &str, body: Markup) -> Response {
    Html(report::page(title, "; script-src 'self'; connect-src 'self'; form-action 'self'", body))
        .into_response()
}

/// While `is_live`, the script fetches `content` again. What is in `controls` is left as the reader has it.
fn page(site: &WebApp, title: &str, controls: Markup, content: Markup, is_live: bool) -> Response {
    let body = html! {
        nav {
            a href="/" { strong { "trainmeter" } } a href="/" { "Runs" } a href="/compare" { "Compare" }
            span #stale .failed hidden { "Out of date: the server does not answer" }
            @if !site.gate.0.is_empty() { form method="post" action="/logout" { button { "Log out" } } }
        }
        main { (controls) div #content data-live[is_live] { (content) } }
        script src="/live.js" {}
    };
    document(title, body)
}

pub fn refused(site: &WebApp, refusal: &Refusal) -> Response {
    (refusal.status(), page(site, "Error", html! {}, html! { p.failed { (refusal) } }, false)).into_response()
}

fn link(path: &str, query: &[(&str, &str)]) -> String {
    let given = query.iter().filter(|(_, value)| !value.is_empty());
    format!("{path}?{}", url::form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish())
}

fn table(runs: &[RunSummary], heading: impl Fn(&str, &str) -> Markup) -> Markup {
    html! {
        div.wide { table {
            tr {
                th { (heading("Run", "id")) } th { (heading("Status", "status")) } th { (heading("Started, UTC", "started")) }
                th.number { (heading("Duration", "duration")) } th.number { (heading("GPUs", "gpus")) } th.number { (heading("Throughput", "throughput")) }
                th { "Findings" }
            }
            @for run in runs {
                tr {
                    td {
                        a.whole href={ "/runs/" (run.id) } { (run.id) } br;
                        @for (key, value) in run.labels.iter().take(6) { span.hint { (format!("{key:.30}={value:.40} ")) } }
                    }
                    td class={ "whole " (run.status) } { (run.status) }
                    td.whole { (run.started_at.as_deref().map_or("–".into(), |at| format!("{:.16}", at.replace('T', " ")))) }
                    td.number { (run.duration_s.map_or("–".into(), duration)) }
                    td.number { @if run.gpu_count > 0 { (run.gpu_count) } @else { "–" } }
                    td.number { (run.throughput.first().and_then(text::rate).unwrap_or("–".into())) }
                    td { @for kind in &run.finding_kinds { span.kind.whole { (kind.as_str()) } " " } @if let Some(crash) = &run.crash { br; span.hint { (format!("{crash:.160}")) } } }
                }
            }
        } }
    }
}

#[derive(Deserialize)]
pub struct Paging {
    #[serde(default)]
    skip: usize,
}

pub async fn runs(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(mut filter): Query<ListForm>,
    Query(Paging { skip }): Query<Paging>,
) -> Response {
    if filter.get("sort").is_empty() {
        filter.0.push(("sort".into(), "-started".into()));
    }
    let order = filter.get("sort");
    let runs = match site.runs(&filter, &caller).await {
        Ok(runs) => runs,
        Err(refusal) => return refused(&site, &refusal),
    };
    let address = |sort: &str, skip: &str| {
        link("/", &Vec::from_iter(filter.without(&["sort", "skip"]).chain([("sort", sort), ("skip", skip)])))
    };
    let heading = |title: &str, key: &str| {
        let (next, arrow) = match order.strip_suffix(key) {
            Some("-") => (key.to_owned(), " ↓"),
            Some("") => (format!("-{key}"), " ↑"),
            _ => (format!("-{key}"), ""),
        };
        html! { a.whole href=(address(&next, "")) { (title) (arrow) } }
    };
    let controls = html! {
        h1 { "Runs" }
        form {
            input type="search" name="q" value=(filter.get("q")) placeholder="Part of an id, or such as branch=main node=a1 since=7d loss<2" aria-label="Search";
            select name="status" aria-label="Status" {
                option value="" { "Any status" }
                @for status in ["running", "succeeded", "failed", "preempted", "lost", "unknown"] { option selected[filter.get("status") == status] { (status) } }
            }
            @for (name, value) in filter.without(&["q", "status", "skip"]) { input type="hidden" name=(name) value=(value); }
            button { "Filter" }
        }
    };
    let shown = &runs[skip.min(runs.len())..skip.saturating_add(ROWS_IN_A_PAGE).min(runs.len())];
    let content = html! {
        @if shown.is_empty() { p.hint { "There is no such run yet." } } @else {
            (table(shown, heading))
            p.hint {
                (skip + 1) " to " (skip + shown.len()) " of " (runs.len())
                @if skip > 0 { " · " a href=(address(order, &skip.saturating_sub(ROWS_IN_A_PAGE).to_string())) { "Previous" } }
                @if skip + shown.len() < runs.len() { " · " a href=(address(order, &(skip + shown.len()).to_string())) { "Next" } }
            }
        }
    };
    page(
        &site,
        "Runs",
        controls,
        content,
        runs.len() < 10 * ROWS_IN_A_PAGE || shown.iter().any(|run| run.status == Status::Running),
    )
}

/// By its manifest, which is one request however many files a long run has. Until that is written it has none.
async fn files_of(site: &WebApp, id: &str) -> anyhow::Result<Vec<Listed>> {
    for path in [layout::MANIFEST.into(), layout::beside_foreign(layout::MANIFEST)] {
        if let Some(file) = site.reader.file(id, &path).await?
            && file.size_bytes < LARGEST_MANIFEST_BYTES
            && let Ok(Manifest { files, .. }) =
                serde_json::from_slice(&file.pieces.try_collect::<Vec<_>>().await?.concat())
        {
            let listed =
                files.into_iter().map(|entry| Listed { path: entry.path, size_bytes: entry.size_bytes });
            return Ok(listed.chain([Listed { path, size_bytes: file.size_bytes }]).collect());
        }
    }
    Ok(Vec::new())
}

pub async fn run(State(site): State<WebApp>, Visitor(caller): Visitor, Path(id): Path<String>) -> Response {
    let View { result, details } = match site.view(&id, &caller).await {
        Ok(view) => view,
        Err(refusal @ Refusal::NotFound(_)) => {
            return match reader::resolve(&*site.reader, &id, &caller).await {
                Ok(whole) if whole != id => Redirect::temporary(&format!("/runs/{whole}")).into_response(),
                found => refused(&site, &found.err().unwrap_or(refusal)),
            };
        }
        Err(refusal) => return refused(&site, &refusal),
    };
    let is_running = result.status == Status::Running;
    let mut files = if is_running { Vec::new() } else { files_of(&site, &id).await.unwrap_or_default() };
    files.retain(|file| !file.path.starts_with("records/"));
    files.sort_by_key(|file| layout::is_sealed_part(&file.path));
    let address = |path: &str| {
        String::from_iter(path.split('/').map(|part| {
            format!(
                "/{}",
                String::from_iter(url::form_urlencoded::byte_serialize(part.as_bytes())).replace('+', "%20")
            )
        }))
    };
    let content = html! {
        p.links {
            a href=(link("/trend", &[("name", &result.name)])) { "Trend" } " · "
            a href=(link("/compare", &[("baseline", &format!("name={},last=5", result.name)), ("candidate", &id)])) { "Compare" } " · "
            a href={ "/api/v1/runs/" (id) } { "JSON" }
        }
        (report::body(&result, &details))
        @if !files.is_empty() {
            section #files {
                h2 { "Files" }
                table {
                    @for file in files.iter().take(MOST_FILES) {
                        tr { td { a href={ "/api/v1/runs/" (id) "/files" (address(&file.path)) } { (file.path) } } td.number { (text::number(file.size_bytes as f64 / 1e3)) " kB" } }
                    }
                }
                @if files.len() > MOST_FILES { p.hint { (files.len() - MOST_FILES) " more are left out; " code { "trainmeter download " (id) } " fetches all." } }
            }
        }
    };
    page(&site, &id, html! {}, content, is_running)
}

pub async fn trend(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(filter): Query<ListForm>,
) -> Response {
    let (name, in_order) =
        (filter.get("name"), filter.without(&["sort"]).map(|(name, value)| (name.into(), value.into())));
    let mut runs = match site.runs(&ListForm(in_order.collect()), &caller).await {
        Ok(runs) => runs,
        Err(refusal) => return refused(&site, &refusal),
    };
    runs.drain(..runs.len().saturating_sub(MOST_IN_A_TREND));
    let good = Vec::from_iter(runs.iter().filter(|run| run.is_good()));
    let series = good.iter().rev().find_map(|run| run.throughput.first()).map(|latest| {
        let alike = good.iter().filter_map(|run| {
            run.throughput.iter().find(|entry| (&entry.unit, &entry.scope) == (&latest.unit, &latest.scope))
        });
        let figures =
            alike.filter_map(|entry| entry.rate().map(|rate| (rate, entry.ci95.unwrap_or([rate; 2]))));
        let points = figures
            .zip(1..)
            .map(|((rate, [low, high]), number)| [f64::from(number), low, rate, high])
            .collect();
        Series { title: format!("Throughput, {} ({})", latest.unit, latest.scope), points }
    });
    let selection = |last: usize| format!("name={name},last={last}");
    let controls = html! {
        h1 { "Trend of " (format!("{name:.200}")) }
        form { @for (name, value) in filter.without(&["q"]) { input type="hidden" name=(name) value=(value); } input type="search" name="q" value=(filter.get("q")) placeholder="label=value" aria-label="Search"; button { "Filter" } }
    };
    runs.reverse();
    let content = html! {
        @if let Some(series) = &series {
            (LineChart { series, marks: &[], axis: Axis::Count("run, oldest first"), span: (0.5, series.points.len() as f64 + 0.5), height: 260 }.render())
            p.hint {
                "The runs that ended well, with their 95% intervals. "
                a href=(link("/compare", &[("baseline", &selection(5)), ("candidate", &selection(1))])) { "Compare the latest with the five before it" }
            }
        } @else { p.hint { "No run of this name has ended well with a throughput." } }
        (table(&runs, |title, _| html! { (title) }))
    };
    page(&site, "Trend", controls, content, false)
}

fn verdict(comparison: &Comparison) -> Markup {
    let ids = |ids: &[String]| html! { @for id in ids { a href={ "/runs/" (id) } { (id) } br; } };
    html! {
        h2 class=(comparison.verdict) { (comparison.verdict.to_string().to_uppercase()) }
        table { @for check in &comparison.checks { tr { th { (check.name) } td class={ "whole " (verdict_word(check)) } { (verdict_word(check)) } td { (check.message) } } } }
        @for note in &comparison.notes { p.hint { "Note: " (note) "." } }
        h2 { "What differs" }
        table {
            tr { th {} th { "Baseline" } th { "Candidate" } }
            tr { th { "runs" } td { (ids(&comparison.baseline)) } td { (ids(&comparison.candidate)) } }
            @for difference in &comparison.differences { tr { th { (difference.what) } @for side in sides(difference) { td { (side) } } } }
        }
    }
}

pub async fn comparison(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(asked): Query<ComparisonForm>,
) -> Response {
    let controls = html! {
        h1 { "Compare" }
        form {
            input name="baseline" value=(asked.baseline) placeholder="Baseline" aria-label="Baseline" required;
            input name="candidate" value=(asked.candidate) placeholder="Candidate" aria-label="Candidate" required;
            input.short name="tolerance" value=(asked.tolerance) placeholder="Tolerance: 5%" aria-label="Tolerance in percent";
            input.short name="unit" value=(asked.unit) placeholder="Unit" aria-label="Unit";
            button { "Compare" }
        }
        p.hint { "Each side is a run's id, or a selection such as " code { "name=bert,last=5" } " or " code { "branch=main" } "." }
    };
    let content = match async { reader::compare(&*site.reader, &asked.question()?, &caller).await }.await {
        _ if asked.candidate.is_empty() => html! {},
        Ok(comparison) => verdict(&comparison),
        Err(refusal) => html! { p.failed { (refusal) } },
    };
    page(&site, "Compare", controls, content, false)
}
