//! The pages of `usage` and `nodes`.

use super::frame::{self, Page, field, link, segment};
use crate::web::login::Visitor;
use crate::web::{ListForm, WebApp};
use axum::extract::{Path, Query, State};
use axum::response::Response;
use maud::{Markup, html};
use trainmeter_analysis::fleet::usage::Usage;
use trainmeter_model::text::number;
use trainmeter_render::fleet::{self as render, Sheet};
use trainmeter_render::{cut, grid};

const MOST_ROWS: usize = 5000;
const MOST_BARS: usize = 12;

/// A reader who wants all time clears the field.
fn of_a_month(mut form: ListForm) -> ListForm {
    if form.0.iter().all(|(name, value)| name != "since" && name != "until" && !value.contains("since=")) {
        form.0.push(("since".into(), "30d".into()));
    }
    form
}

fn sheet(sheet: &Sheet, path: &str, form: &ListForm) -> Markup {
    let address = |_, title: &str, text: &str| match title {
        "RUN" | "LAST SEEN IN" => Some(format!("/runs/{}", segment(text))),
        "NODE" if path == "/nodes" => {
            Some(format!("/nodes/{}?since={}", segment(text), segment(form.get("since"))))
        }
        _ => None,
    };
    let download = |format| link(&format!("/api/v1{path}"), form.without(&[]).chain([("format", format)]));
    html! {
        @if sheet.tables.is_empty() { p.hint { "No run matches." } }
        @for (title, rows) in &sheet.tables {
            @if !title.is_empty() { h2 { (title) } }
            (grid::html(&rows[..rows.len().min(MOST_ROWS)], address))
            @if rows.len() > MOST_ROWS { p.hint { (rows.len() - MOST_ROWS) " more rows are in the download." } }
        }
        (frame::notes(&sheet.notes))
        p.links { a href=(download("csv")) { "CSV" } a href=(download("json")) { "JSON" } }
    }
}

fn bars(usage: &Usage) -> Markup {
    let losses = [
        ("startup_gpu_hours", "warmup", "start-up"),
        ("stalls_gpu_hours", "stalls", "stalls"),
        ("restarts_gpu_hours", "restarts", "restarts"),
        ("idle_gpu_hours", "idle", "idle GPUs"),
        ("failed_gpu_hours", "redone", "failed runs"),
    ];
    let measured = Vec::from_iter(usage.rows.iter().filter_map(|row| Some((row, row.gpu_hours()?))));
    html! {
        @if let Some((_, most)) = measured.first() {
            p { span.part { span.key.training {} "the rest" } " " @for (_, class, name) in losses { span.part { span class={ "key " (class) } {} (name) } " " } }
            div #bars {
                @for (row, hours) in measured.iter().take(MOST_BARS) {
                    @let lost = losses.map(|(key, class, name)| (class, name, row.figures[key].unwrap_or(0.0)));
                    @let rest = ("training", "the rest", hours - lost.iter().map(|(.., hours)| hours).sum::<f64>());
                    span { (cut(&Vec::from_iter(row.group.values().map(|value| value.as_deref().unwrap_or("(none)"))).join(", "), 40)) }
                    div.bar style={ "width:" (format!("{:.1}", 100.0 * hours / most)) "%" } {
                        @for (class, name, part) in [rest].into_iter().chain(lost).filter(|(.., part)| *part > 0.0) {
                            span class=(class) style={ "flex-grow:" (format!("{:.1}", 1e3 * part / hours)) } title={ (name) ": " (number(part)) " GPU-hours" } {}
                        }
                    }
                }
            }
            @if measured.len() > MOST_BARS { p.hint { "The bars are of the first " (MOST_BARS) " rows." } }
            p.hint { "From start-up to failed, the columns are the GPU-hours that were lost. ≥ means that some runs were not measured." }
        }
    }
}

pub async fn usage(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(form): Query<ListForm>,
) -> Response {
    let form = of_a_month(form);
    let fields = html! {
        (field(&form, "by", "By", "name, team, namespace or gpu")) (field(&form, "since", "Since", "all time"))
        (field(&form, "until", "Until", "now")) (field(&form, "price", "Price of a GPU-hour", "2.5 or H100=3"))
        (field(&form, "q", "Search", "gpu=H100"))
    };
    let controls = html! { h1 { "Usage" } (frame::form("/usage", &form, &["by", "since", "until", "price", "q"], fields, "Show")) };
    let usage = site.usage(&form, &caller).await;
    let content =
        usage.map(|usage| html! { (bars(&usage)) (sheet(&render::usage(&usage), "/usage", &form)) });
    Page { title: "Usage".into(), controls, ..Page::default() }.with(&site, content)
}

fn about_nodes(title: String, path: &str, form: &ListForm) -> Page {
    let fields =
        html! { (field(form, "since", "Since", "all time")) (field(form, "q", "Search", "gpu=H100")) };
    let controls = html! {
        h1 { (title) } (frame::form(path, form, &["since", "q"], fields, "Show"))
        p.hint { "Only findings and failures that point at a node count against it. Its speed is held against other nodes on like work." }
    };
    Page { title, controls, ..Page::default() }
}

pub async fn nodes(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Query(form): Query<ListForm>,
) -> Response {
    let form = of_a_month(form);
    let nodes = site.fleet(&form, &[], &caller).await.map(|fleet| fleet.nodes());
    let content = nodes.map(|nodes| sheet(&render::nodes(&nodes.rows, &nodes.notes), "/nodes", &form));
    about_nodes("Nodes".into(), "/nodes", &form).with(&site, content)
}

pub async fn node(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Path(name): Path<String>,
    Query(form): Query<ListForm>,
) -> Response {
    let path = format!("/nodes/{}", segment(&name));
    let node = async { site.fleet(&form, &[], &caller).await?.node(&name, &*site.reader).await }.await;
    let content = node.map(|node| sheet(&render::node(&node), &path, &form));
    about_nodes(format!("Node {}", cut(&name, 200)), &path, &form).with(&site, content)
}
