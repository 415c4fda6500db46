//! All runs, from which some can be picked.

use super::frame::{self, Page, Refresh, field, link, segment};
use crate::web::login::Visitor;
use crate::web::{ListForm, WebApp};
use axum::extract::{Query, State};
use axum::response::Response;
use maud::{Markup, html};
use std::collections::BTreeMap;
use trainmeter_model::text::{self, duration, plural};
use trainmeter_model::{RunQuery, RunSummary, Status};
use trainmeter_render::charts::of_runs::short_commit;
use trainmeter_render::cut;
use trainmeter_render::list::some_names;
use trainmeter_store::catalog::Catalog;

const ROWS_IN_A_PAGE: usize = 100;
const OPEN_LABELS: usize = 6;
const MOST_NODES: usize = 32;
const OPEN_NODES: usize = 2;
/// A longer list costs too much to be fetched often for nothing.
const SHORT_LIST: usize = 1000;
const MOST_DAMAGED: usize = 20;

/// The first few, and the others folded away.
fn some(items: Vec<Markup>, open: usize) -> Markup {
    html! {
        @for item in items.iter().take(open) { (item) " " }
        @if items.len() > open { details { summary { "more" } @for item in &items[open..] { (item) " " } } }
    }
}

fn date(run: &RunSummary) -> String {
    let minute = |at: &String| format!("{:.16}", at.replace('T', " "));
    run.started_at
        .as_ref()
        .map(minute)
        .or(run.stored_at.as_ref().map(|at| format!("stored {}", minute(at))))
        .unwrap_or("–".into())
}

/// With the filters that a trend can keep, since words and a status could hide its newest run. Branches are not mixed.
pub fn trend_link(name: &str, labels: &BTreeMap<String, String>, filter: &ListForm) -> String {
    let mut terms = Vec::from_iter(filter.words().into_iter().filter(|word| RunQuery::is_term(word)));
    let is_free = filter.0.iter().all(|(_, value)| !value.contains("branch"));
    terms.extend(labels.get("branch").filter(|_| is_free).map(|branch| format!("branch={branch}")));
    let quoted = |term: &String| {
        if term.contains([' ', '"', '\'']) {
            shlex::try_quote(term).unwrap_or_default().into()
        } else {
            term.clone()
        }
    };
    let terms = Vec::from_iter(terms.iter().map(quoted)).join(" ");
    link(
        "/trend",
        [("name", name), ("q", &terms)]
            .into_iter()
            .chain(filter.without(&["name", "q", "sort", "skip", "status"])),
    )
}

fn row(run: &RunSummary, filter: &ListForm) -> Markup {
    let labels =
        run.labels.iter().map(|(key, value)| html! { span.label { (cut(key, 60)) "=" (cut(value, 120)) } });
    let more_nodes = (run.nodes.len() > MOST_NODES).then(|| html! { a href=(link("/nodes", [("q", &*format!("id={}", run.id)), ("since", "100y")])) { "all " (run.nodes.len()) } });
    let nodes = run
        .nodes
        .iter()
        .take(MOST_NODES)
        .map(|node| html! { a href={ "/nodes/" (segment(node)) } { (cut(node, 60)) } });
    let headline = run.throughput.first();
    html! {
        tr id={ "run-" (run.id) } {
            td.pick { input type="checkbox" name="run" value=(run.id) aria-label={ "Pick " (run.id) }; }
            td.run {
                a.id href={ "/runs/" (run.id) } { (run.id) }
                p.hint { (cut(&run.name, 120)) @if let Some(commit) = short_commit(run) { " · " (commit) } " · " a href=(trend_link(&run.name, &run.labels, filter)) { "trend" } }
            }
            td.rate { (headline.and_then(text::rate).unwrap_or("–".into())) @if let Some(entry) = headline.filter(|entry| entry.is_of_a_sweep()) { span.hint { (if entry.steady.is_some() { " best" } else { " average" }) } } }
            td class={ "whole " (run.status) } { (text::status(run.status, run.records)) @if !run.complete && run.status != Status::Running { " " p.hint { "with gaps" } } }
            td.date { (date(run)) @if let Some(seconds) = run.duration_s { " " p.hint.whole { (duration(seconds)) } } }
            td { (some(nodes.chain(more_nodes).collect(), OPEN_NODES)) @if run.gpu_count > 0 { " " p.hint.whole { (plural(run.gpu_count, "GPU")) } } }
            td.notes {
                @for kind in &run.finding_kinds { span.kind.whole { (kind.as_str()) } " " }
                (some(labels.collect(), OPEN_LABELS))
                @for words in run.crash.iter().chain(&run.note) { p.hint { (cut(words, 160)) } }
            }
        }
    }
}

/// `heading` makes a column's heading from its title and the key that sorts by it.
pub fn table(runs: &[RunSummary], filter: &ListForm, heading: impl Fn(&str, &str) -> Markup) -> Markup {
    html! {
        form #picks action="/compare/picked" {
            table.runs {
                tr.headings {
                    th {} th { (heading("Run", "id")) } th.number { (heading("Throughput", "throughput")) } th { (heading("Status", "status")) }
                    th { (heading("Started, UTC", "started")) " " (heading("Duration", "duration")) } th { (heading("Nodes", "run.node")) " " (heading("GPUs", "run.gpus")) } th { "Findings and labels" }
                }
                @for run in runs { (row(run, filter)) }
            }
            div.actions { span.hint { "With the runs that you pick:" } button { "Compare" } button formaction="/table" { "Make a table" } }
        }
    }
}

fn content(Catalog { runs, unreadable, foreign }: &Catalog, filter: &ListForm, skip: usize) -> Markup {
    let order = filter.get("sort");
    let address = |sort: &str, skip: &str| {
        link("/", filter.without(&["sort", "skip"]).chain([("sort", sort), ("skip", skip)]))
    };
    let heading = |title: &str, key: &str| {
        let (next, arrow) = match order.strip_suffix(key) {
            Some("-") => (key.to_owned(), " ↓"),
            Some("") => (format!("-{key}"), " ↑"),
            _ => (format!("-{key}"), ""),
        };
        html! { a.whole href=(address(&next, "")) { (title) (arrow) } }
    };
    let shown = &runs[skip.min(runs.len())..skip.saturating_add(ROWS_IN_A_PAGE).min(runs.len())];
    html! {
        div #damaged {
            @if !foreign.is_empty() { p.hint { "Left out, with a result that is damaged or not trainmeter's: " (some_names(foreign, MOST_DAMAGED)) "." } }
            @for (id, error) in unreadable.iter().take(MOST_DAMAGED) { p.finding { strong { (id) } " cannot be read: " (cut(&format!("{error:#}"), 400)) } }
            @if unreadable.len() > MOST_DAMAGED { p.hint { (unreadable.len() - MOST_DAMAGED) " more cannot be read; " code { "trainmeter list" } " names them." } }
        }
        @if runs.is_empty() {
            p.hint { @if filter.without(&["sort"]).next().is_some() { "No run matches." } @else { "There are no runs yet. " code { "trainmeter run -- python train.py" } " makes one." } }
        } @else {
            (table(shown, filter, heading))
            (frame::pager(skip, ROWS_IN_A_PAGE, runs.len(), |skip| address(order, &skip.to_string())))
            p.hint { a href=(link("/table", filter.without(&["sort", "skip"]))) { "Make a table of all of them" } }
        }
    }
}

pub async fn page(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(mut filter): Query<ListForm>,
) -> Response {
    if filter.get("sort").is_empty() {
        filter.0.push(("sort".into(), "-started".into()));
    }
    let (found, skip) = (site.runs(&filter, &caller).await, frame::number(&filter, "skip").unwrap_or(0));
    let (status, usual) =
        (filter.get("status"), ["running", "succeeded", "failed", "preempted", "lost", "unknown"]);
    let fields = html! {
        (field(&filter, "q", "Search", "Part of an id, or such as branch=main node=a1 since=7d loss<2"))
        select name="status" aria-label="Status" {
            option value="" { "Any status" }
            @for one in usual.into_iter().chain((!usual.contains(&status) && !status.is_empty()).then_some(status)) { option selected[one == status] { (one) } }
        }
    };
    let is_lively = found.as_ref().is_ok_and(|Catalog { runs, .. }| {
        runs.len() < SHORT_LIST
            || runs.iter().skip(skip).take(ROWS_IN_A_PAGE).any(|run| run.status == Status::Running)
    });
    let page = Page {
        title: "Runs".into(),
        controls: html! { h1 { "Runs" } (frame::form("/", &filter, &["q", "status"], fields, "Filter")) },
        refresh: if is_lively { Refresh::Often } else { Refresh::Seldom },
        staleness: None,
    };
    page.with(&site, found.map(|found| content(&found, &filter, skip)))
}
