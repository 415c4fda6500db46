//! The runs of one name over time, as `gate` sees them.

use super::frame::{self, Page, field, link};
use super::{compare, list};
use crate::access::{Caller, Refusal};
use crate::reader::RunSeries;
use crate::web::login::Visitor;
use crate::web::{ListForm, WebApp, api};
use axum::extract::{Query, State};
use axum::response::Response;
use maud::{Markup, html};
use std::time::Duration;
use trainmeter_analysis::compare::trend::{Trend, trend};
use trainmeter_model::RunSummary;
use trainmeter_model::text::{self, number, plural};
use trainmeter_render::charts::of_runs::{self, short_commit};
use trainmeter_render::cut;

const MOST_RUNS: usize = 500;
const DAY_S: f64 = 86_400.0;

/// The page judges the newest run however old it is, which the command does only when told.
fn gate_words(form: &ListForm, newest: Option<&RunSummary>) -> Vec<String> {
    let mut words = vec!["gate".to_owned(), form.get("name").into()];
    for (name, value) in form.without(&["name", "sort", "skip"]) {
        match name {
            "q" => words.extend(form.words().into_iter().flat_map(|term| ["--where".into(), term])),
            _ => words.extend([format!("--{}", name.replace('_', "-")), value.into()]),
        }
    }
    let days = newest
        .and_then(RunSummary::ended_unix_s)
        .map(|ended_s| (trainmeter_store::now_unix_s() - ended_s) / DAY_S);
    words.extend(
        days.filter(|days| *days > 1.0)
            .into_iter()
            .flat_map(|days| ["--max-age".into(), format!("{}d", days.ceil())]),
    );
    words
}

fn changes(trend: &Trend<'_>) -> Markup {
    html! {
        ul #changes {
            @for (before, point) in trend.points.iter().zip(trend.points.iter().skip(1)) {
                @if let Some(change) = point.change {
                    li {
                        strong { (change) } " from " a href={ "/runs/" (point.run.id) } { (point.run.id) }
                        @if let Some(commit) = short_commit(point.run) { ", commit " (commit) }
                        ": " (number(before.rate)) " to " (number(point.rate)) " " (trend.unit) " · "
                        a href=(link("/compare", [("baseline", &*before.run.id), ("candidate", &*point.run.id)])) { "what differs" }
                    }
                }
            }
        }
        @if !trend.unlike.is_empty() {
            details #unlike {
                summary { "Not in the chart, for another unit or other work: " (plural(trend.unlike.len(), "run")) }
                @for run in &trend.unlike { p { a href={ "/runs/" (run.id) } { (run.id) } ": " (run.throughput.first().and_then(text::rate).unwrap_or("no rate".into())) } }
            }
        }
    }
}

async fn content(site: &WebApp, form: &ListForm, caller: &Caller) -> Result<Markup, Refusal> {
    let (name, rules) = (form.get("name"), api::rules(form.get("tolerance"), form.get("unit"))?);
    let filter = form.except(&["tolerance", "unit"]);
    let query = filter.query().map_err(Refusal::Invalid)?;
    if name.is_empty() {
        return Err(Refusal::Invalid(
            "a trend is of one name; give it, or follow a run's link to its trend".into(),
        ));
    }
    if let Some(word) = query.words.first() {
        return Err(Refusal::Invalid(format!(
            "`{word}` is no filter; a trend takes such as branch=main or since=30d"
        )));
    }
    let series = RunSeries::of(&*site.reader, name, query, caller).await?;
    if series.runs.is_empty() && series.doubts.is_empty() {
        return Err(Refusal::NotFound(format!("no run named {name} matches")));
    }
    let (judged, first) = (
        series.judge(&*site.reader, &rules, Duration::MAX).await,
        series.runs.len().saturating_sub(MOST_RUNS),
    );
    let (trend, shown) = (trend(&series.runs, first, &rules), &series.runs[first..]);
    let unfit = shown.iter().filter(|run| !run.fits_a_baseline()).count();
    let present = Vec::from_iter(shown.iter().rev().filter(|run| !series.removed.contains(&run.id)).cloned());
    Ok(html! {
        @if trend.points.is_empty() { p.hint { "No such run has ended well with a throughput." } } @else {
            (of_runs::trend(&trend))
            p.hint { "A point is a run, with its 95% interval. Click it, or press Enter, to open the run." }
            (changes(&trend))
        }
        @if first > 0 { p.hint { "These are the newest " (MOST_RUNS) " of " (series.runs.len()) " runs. The others still set the level." } }
        @if unfit > 0 { p.hint { "Not in the chart, since they failed, still run or are excluded: " (plural(unfit, "run")) "." } }
        @if present.len() < shown.len() { p.hint { "Only in the chart, since they were pruned or moved away: " (plural(shown.len() - present.len(), "run")) "." } }
        (compare::verdict(&judged))
        (frame::command(gate_words(form, series.runs.last()).iter().map(String::as_str)))
        h2 { "Runs" }
        (list::table(&present, &filter, |title, _| html! { span.whole { (title) } }))
    })
}

pub async fn page(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(form): Query<ListForm>,
) -> Response {
    let fields = html! {
        (field(&form, "name", "Name", "bert")) (field(&form, "q", "Search", "branch=main since=90d"))
        (field(&form, "tolerance", "Tolerance", "5%"))
    };
    let title = format!("Trend of {}", cut(form.get("name"), 200));
    let controls = html! { h1 { (title) } (frame::form("/trend", &form, &["name", "q", "tolerance"], fields, "Filter")) };
    Page { title, controls, ..Page::default() }.with(&site, content(&site, &form, &caller).await)
}
