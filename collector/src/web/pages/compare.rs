//! Some runs against others: the verdict, and their charts laid over each other.

use super::frame::{self, Page, field, link, refused};
use crate::access::{Caller, Refusal};
use crate::reader;
use crate::web::api::ComparisonForm;
use crate::web::login::Visitor;
use crate::web::{ListForm, WebApp};
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use trainmeter_analysis::compare::Comparison;
use trainmeter_render::charts::of_run::RunCharts;
use trainmeter_render::charts::of_runs::{MOST_OVERLAID, overlay};
use trainmeter_render::comparison::{sides, subject, verdict_word};

const EARLIER_RUNS: usize = 5;

pub fn verdict(comparison: &Comparison) -> Markup {
    let ids = |ids: &[String]| html! { @for id in ids { a href={ "/runs/" (id) } { (id) } br; } };
    html! {
        h2 #verdict class=(comparison.verdict) { (comparison.verdict.to_string().to_uppercase()) }
        p { (subject(comparison)) }
        table { @for check in &comparison.checks { tr { th { (check.name) } td class={ "whole " (verdict_word(check)) } { (verdict_word(check)) } td { (check.message) } } } }
        (frame::notes(&comparison.notes))
        h3 { "What differs" }
        table {
            tr { th {} th { "Baseline" } th { "Candidate" } }
            tr { th { "runs" } td { (ids(&comparison.baseline)) } td { (ids(&comparison.candidate)) } }
            @for difference in &comparison.differences { tr { th { (difference.what) } @for side in sides(difference) { td { (side) } } } }
        }
    }
}

/// Runs that cannot be judged against each other can still be looked at.
async fn content(site: &WebApp, asked: &ComparisonForm, caller: &Caller) -> Result<Markup, Refusal> {
    let question = asked.question()?;
    let compared = reader::compare(&*site.reader, &question, caller).await;
    let mut ids = Vec::new();
    match &compared {
        Ok(comparison) => ids.extend(comparison.baseline.iter().chain(&comparison.candidate).cloned()),
        Err(_) => {
            for side in question.baseline.iter().chain([&question.candidate]) {
                ids.extend(side.ids(&*site.reader, caller).await?);
            }
        }
    }
    if ids.is_empty() {
        return compared.map(|comparison| verdict(&comparison));
    }
    let (left_out, mut views) = (ids.len().saturating_sub(MOST_OVERLAID), Vec::new());
    for id in &ids[left_out..] {
        views.push(site.view(id, caller).await?);
    }
    let flags = [("--tolerance", &asked.tolerance), ("--unit", &asked.unit)];
    let flags = flags
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .flat_map(|(flag, value)| [flag, value.trim()]);
    Ok(html! {
        @match &compared { Ok(comparison) => (verdict(comparison)), Err(refusal) => p.failed role="alert" { (refusal) } }
        (frame::command(["compare", &asked.baseline, &asked.candidate].into_iter().chain(flags)))
        h2 { "Laid over each other" }
        @if left_out > 0 { p.hint { "These are the last " (MOST_OVERLAID) " of the " (ids.len()) " runs." } }
        (overlay(&Vec::from_iter(views.iter().map(|view| RunCharts { result: &view.result, details: &view.details }))))
    })
}

pub async fn page(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(form): Query<ListForm>,
) -> Response {
    let own = ["baseline", "candidate", "tolerance", "unit"];
    let [baseline, candidate, tolerance, unit] = own.map(|name| form.get(name).to_owned());
    let asked = ComparisonForm { baseline, candidate, tolerance, unit };
    let fields = html! {
        (field(&form, "baseline", "Baseline", "name=bert,last=5")) (field(&form, "candidate", "Candidate", "last"))
        (field(&form, "tolerance", "Tolerance", "5%")) (field(&form, "unit", "Unit", "tokens/s"))
    };
    let controls = html! { h1 { "Compare" } (frame::form("/compare", &form, &own, fields, "Compare")) };
    let content = match (form.without(&own).next(), asked.baseline.is_empty() && asked.candidate.is_empty()) {
        (Some((name, _)), _) => {
            Err(Refusal::Invalid(format!("there is no parameter `{name}`; there are {}", own.join(", "))))
        }
        (_, true) => Ok(
            html! { p.hint { "Each side is some runs' ids, or a selection such as " code { "branch=main" } ". You can also " a href="/" { "pick runs in the list" } "." } },
        ),
        _ => content(&site, &asked, &caller).await,
    };
    Page { title: "Compare".into(), controls, ..Page::default() }.with(&site, content)
}

/// The oldest of the picked runs is the baseline. One alone is held against the good runs of its name before it.
async fn sides_of(site: &WebApp, ids: &[String], caller: &Caller) -> Result<[String; 2], Refusal> {
    let runs = reader::visible(&*site.reader, caller).await?.runs;
    if let Some(id) = ids.iter().find(|id| runs.iter().all(|run| run.id != **id)) {
        return Err(Refusal::NotFound(format!("there is no run {id}")));
    }
    match &Vec::from_iter(runs.iter().filter(|run| ids.contains(&run.id)))[..] {
        [] => Err(Refusal::Invalid("go back, and tick the runs to compare".into())),
        [only] => {
            let before = runs.iter().take_while(|run| run.id != only.id);
            let earlier = Vec::from_iter(
                before.filter(|run| run.name == only.name && run.fits_a_baseline()).map(|run| &*run.id),
            );
            match earlier.rchunks(EARLIER_RUNS).next() {
                Some(earlier) => Ok([earlier.join(","), only.id.clone()]),
                None => Err(Refusal::NotFound(format!(
                    "no run named {} has ended well before {}; pick two in the list",
                    only.name, only.id
                ))),
            }
        }
        [oldest, others @ ..] => {
            Ok([oldest.id.clone(), Vec::from_iter(others.iter().map(|run| &*run.id)).join(",")])
        }
    }
}

pub async fn picked(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(form): Query<ListForm>,
) -> Response {
    match sides_of(&site, &form.list("run"), &caller).await {
        Ok([baseline, candidate]) => {
            Redirect::to(&link("/compare", [("baseline", &*baseline), ("candidate", &*candidate)]))
                .into_response()
        }
        Err(refusal) => refused(&site, refusal),
    }
}
