//! Runs side by side, as `table` has them.

use super::frame::{self, Page, field};
use crate::access::{Caller, Refusal};
use crate::web::login::Visitor;
use crate::web::{ListForm, WebApp};
use axum::extract::{Query, State};
use axum::response::Response;
use maud::{Markup, PreEscaped, html};
use trainmeter_analysis::table;
use trainmeter_model::text::plural;
use trainmeter_model::{Status, check_key};
use trainmeter_render::{grid, plot};

/// Each takes a request to the store.
const MOST_RUNS: usize = 1000;

async fn content(site: &WebApp, form: &ListForm, caller: &Caller) -> Result<Markup, Refusal> {
    let (ids, by, filter) = (form.list("run"), form.list("by"), form.except(&["run", "by", "unit"]));
    let found = site.runs(&filter, caller).await?;
    let mut runs = found.runs;
    runs.retain(|run| ids.is_empty() || ids.contains(&run.id));
    by.iter().try_for_each(|key| check_key(key, &runs)).map_err(Refusal::Invalid)?;
    let absent = ids.iter().filter(|id| runs.iter().all(|run| run.id != **id));
    let mut notes =
        Vec::from_iter(absent.map(|id| format!("{id} is left out, since it is not among the runs")));
    let unreadable = found.unreadable.iter().filter(|_| ids.is_empty());
    notes.extend(unreadable.map(|(id, _)| format!("{id} is left out, since it cannot be read")));
    let running = runs.extract_if(.., |run| run.status == Status::Running);
    notes.extend(running.map(|run| format!("{} is left out, since it still runs", run.id)));
    let count = runs.len();
    table::keep_latest_of_each_case(&mut runs);
    notes.extend((runs.len() < count).then(|| {
        format!("a later run of the same case takes the place of {}", plural(count - runs.len(), "run"))
    }));
    if runs.len() > MOST_RUNS {
        return Err(Refusal::Invalid(format!(
            "these are {} runs; narrow them to {MOST_RUNS}, or use `trainmeter table`",
            runs.len()
        )));
    }
    let mut results = Vec::new();
    for run in &runs {
        results.extend(site.reader.look_up(&run.id).await?);
    }
    let table = table::of_runs(&results, &by, Some(form.get("unit")).filter(|unit| !unit.is_empty()));
    let rows = Vec::from_iter(table.rows.iter().map(trainmeter_render::table::cells));
    Ok(html! {
        @if rows.is_empty() { p.hint { "None of these runs has ended." } } @else {
            (grid::html(&rows, |_, title, text| (title == "LAST RUN").then(|| format!("/runs/{}", frame::segment(text)))))
            @if table.rows.iter().any(|row| row.mean.is_some()) { div.wide #plot { (PreEscaped(plot::svg(&table))) } }
        }
        (frame::notes(&[notes, table.notes].concat()))
    })
}

pub async fn page(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(form): Query<ListForm>,
) -> Response {
    let fields = html! {
        (field(&form, "by", "A row for each", "the labels that vary")) (field(&form, "unit", "Unit", "samples/s"))
        (field(&form, "q", "Search", "branch=main since=7d"))
    };
    let controls =
        html! { h1 { "Table" } (frame::form("/table", &form, &["by", "unit", "q"], fields, "Show")) };
    Page { title: "Table".into(), controls, ..Page::default() }
        .with(&site, content(&site, &form, &caller).await)
}
