//! The pages. Each works with no script; `live.js` keeps one current, and `charts.js` draws its charts.

mod compare;
mod fleet;
mod frame;
mod list;
mod output;
mod run;
mod table;
mod trend;

pub use frame::{document, refused};

use super::WebApp;
use crate::access::Refusal;
use axum::Router;
use axum::extract::State;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

pub fn routes() -> Router<WebApp> {
    let script = |text: &'static str| get(([(header::CONTENT_TYPE, "text/javascript; charset=utf-8")], text));
    Router::new()
        .route("/", get(list::page))
        .route("/runs/{id}", get(run::page))
        .route("/runs/{id}/output", get(output::page))
        .route("/runs/{id}/output.log", get(output::file))
        .route("/trend", get(trend::page))
        .route("/compare", get(compare::page))
        .route("/compare/picked", get(compare::picked))
        .route("/table", get(table::page))
        .route("/usage", get(fleet::usage))
        .route("/nodes", get(fleet::nodes))
        .route("/nodes/{name}", get(fleet::node))
        .route("/live.js", script(include_str!("live.js")))
        .route("/charts.js", script(trainmeter_render::charts::SCRIPT))
        .fallback(unknown)
}

async fn unknown(State(site): State<WebApp>, address: Uri) -> Response {
    let refusal = Refusal::NotFound(format!("there is nothing at {}", address.path()));
    if address.path().starts_with("/api/") { refusal.into_response() } else { refused(&site, refusal) }
}
