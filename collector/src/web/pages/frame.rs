//! What all pages have around them, and the parts that several use.

use crate::access::Refusal;
use crate::web::{ListForm, WebApp};
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use maud::{Markup, PreEscaped, html};
use trainmeter_render::report;
use url::form_urlencoded;

/// How often a page is fetched again.
#[derive(Clone, Copy, Default)]
pub enum Refresh {
    #[default]
    Never,
    /// What it shows may yet change, as when a job is requeued.
    Seldom,
    Often,
}

#[derive(Default)]
pub struct Page {
    pub title: String,
    /// It is left as the reader has it.
    pub controls: Markup,
    pub refresh: Refresh,
    /// Why what it shows is old.
    pub staleness: Option<String>,
}

pub fn document(title: &str, body: Markup) -> Response {
    let body = html! { style { (PreEscaped(include_str!("style.css"))) } (body) };
    Html(report::page(title, "; script-src 'self'; connect-src 'self'; form-action 'self'", body))
        .into_response()
}

impl Page {
    /// A refusal is shown below the controls, so that the reader can mend what was asked.
    pub fn with(self, site: &WebApp, content: Result<Markup, Refusal>) -> Response {
        let status = content.as_ref().map_or_else(Refusal::status, |_| StatusCode::OK);
        let refresh_s = match self.refresh {
            Refresh::Never => None,
            Refresh::Seldom => Some(30),
            Refresh::Often => Some(3),
        };
        let body = html! {
            nav {
                a href="/" { strong { "trainmeter" } }
                @for (href, name) in [("/", "Runs"), ("/compare", "Compare"), ("/usage", "Usage"), ("/nodes", "Nodes")] { a href=(href) { (name) } }
                @if !site.gate.0.is_empty() { form method="post" action="/logout" { button { "Log out" } } }
            }
            main {
                (self.controls)
                div #content data-refresh-s=[refresh_s.filter(|_| content.is_ok())] data-staleness=[&self.staleness] {
                    @match content { Ok(content) => (content), Err(refusal) => p.failed role="alert" { (refusal) } }
                }
            }
            p #stale role="status" hidden[self.staleness.is_none()] { (self.staleness.as_deref().unwrap_or("")) }
            script src="/charts.js" {}
            script src="/live.js" {}
        };
        (status, document(&self.title, body)).into_response()
    }
}

pub fn refused(site: &WebApp, refusal: Refusal) -> Response {
    let title = refusal.status().canonical_reason().unwrap_or("Error");
    Page { title: title.into(), controls: html! { h1 { (title) } }, ..Page::default() }
        .with(site, Err(refusal))
}

pub fn link<'a>(path: &str, query: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let given = query.into_iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    format!("{path}{}{query}", if query.is_empty() { "" } else { "?" })
}

/// One part of a path.
pub fn segment(text: &str) -> String {
    String::from_iter(form_urlencoded::byte_serialize(text.as_bytes())).replace('+', "%20")
}

pub fn field(form: &ListForm, name: &str, label: &str, example: &str) -> Markup {
    html! { label.field.search[name == "q"] { span.hint { (label) } input name=(name) value=(form.get(name)) placeholder=(example); } }
}

/// A form that keeps the parameters for which it has no field. Each is shown, with a link that drops it.
pub fn form(path: &str, asked: &ListForm, own: &[&str], fields: Markup, button: &str) -> Markup {
    let without = |dropped: &str| link(path, asked.without(&[dropped, "skip"]));
    html! {
        form.filters action=(path) autocomplete="off" {
            (fields)
            @for (name, value) in asked.without(own).filter(|(name, _)| *name != "skip") { input type="hidden" name=(name) value=(value); }
            button { (button) }
        }
        p {
            @for (name, value) in asked.without(own).filter(|(name, _)| !["skip", "sort", "run"].contains(name)) {
                span.label { (name) ": " (value) " " a href=(without(name)) aria-label={ "Drop " (name) } { "×" } } " "
            }
        }
    }
}

/// Such as `101 to 200 of 950`, with links to the parts before and after.
pub fn pager(skip: usize, size: usize, all: usize, address: impl Fn(usize) -> String) -> Markup {
    let end = skip.saturating_add(size).min(all);
    html! {
        p.hint #pager {
            (end.min(skip.saturating_add(1))) " to " (end) " of " (all)
            @if skip > 0 { " · " a #previous href=(address(skip.min(all).saturating_sub(size))) { "Previous" } }
            @if end < all { " · " a #next href=(address(end)) { "Next" } }
        }
    }
}

pub fn number(form: &ListForm, name: &str) -> Option<usize> {
    form.get(name).parse().ok()
}

/// The command that gives the same answer.
pub fn command<'a>(words: impl IntoIterator<Item = &'a str>) -> Markup {
    html! { p.hint { "In a terminal: " code #command { "trainmeter " (shlex::try_join(words).unwrap_or_default()) } } }
}

pub fn notes(notes: &[String]) -> Markup {
    html! { @for note in notes { p.hint { "Note: " (note) "." } } }
}
