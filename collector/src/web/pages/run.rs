//! One run: its report, kept current, and its files.

use super::frame::{Page, Refresh, link, refused, segment};
use super::list::trend_link;
use crate::access::Refusal;
use crate::reader::{self, Listed, View};
use crate::web::WebApp;
use crate::web::login::Visitor;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Redirect, Response};
use futures::TryStreamExt;
use maud::{Markup, html};
use trainmeter_model::{RunResult, Status, unix_ms};
use trainmeter_render::report;
use trainmeter_store::backend::layout;
use trainmeter_store::folder::Manifest;

/// A larger one may be anybody's file.
const LARGEST_MANIFEST_BYTES: u64 = 64 << 20;
const MOST_FILES: usize = 200;
/// Records reach a bucket well within this.
const LONGEST_SILENCE_S: f64 = 30.0;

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

fn files(id: &str, mut files: Vec<Listed>) -> Markup {
    files.retain(|file| !file.path.starts_with("records/"));
    files.sort_by_key(|file| layout::is_sealed_part(&file.path));
    let address = |path: &str| {
        format!("/api/v1/runs/{id}/files/{}", Vec::from_iter(path.split('/').map(segment)).join("/"))
    };
    html! {
        @if !files.is_empty() {
            section #files {
                h2 { "Files" }
                table {
                    @for file in files.iter().take(MOST_FILES) {
                        tr { td { a href=(address(&file.path)) { (file.path) } } td.number { (bytesize::ByteSize(file.size_bytes)) } }
                    }
                }
                @if files.len() > MOST_FILES { p.hint { (files.len() - MOST_FILES) " more are left out; " code { "trainmeter download " (id) } " fetches all." } }
            }
        }
    }
}

/// A page about this run. One that is lost comes back when its agents are heard again.
pub fn page_about(result: &RunResult) -> Page {
    let heard_at = result.live.as_ref().and_then(|live| live.heard_at.as_ref());
    let is_old = |at: &&String| {
        unix_ms(at).is_some_and(|ms| trainmeter_store::now_unix_s() - ms as f64 / 1e3 > LONGEST_SILENCE_S)
    };
    let silent_since =
        if result.status == Status::Lost { result.ended_at.as_ref() } else { heard_at.filter(is_old) };
    Page {
        title: result.id.clone(),
        refresh: if matches!(result.status, Status::Running | Status::Lost) {
            Refresh::Often
        } else {
            Refresh::Seldom
        },
        staleness: silent_since.map(|at| {
            format!(
                "Out of date: no agent has been heard since {}",
                at.replace('T', " ").replace('Z', " UTC")
            )
        }),
        ..Page::default()
    }
}

pub async fn page(State(site): State<WebApp>, Visitor(caller): Visitor, Path(id): Path<String>) -> Response {
    let View { result, details } = match site.view(&id, &caller).await {
        Ok(view) => view,
        Err(refusal @ Refusal::NotFound(_)) => {
            return match reader::resolve(&*site.reader, &id, &caller).await {
                Ok(whole) if whole != id => Redirect::temporary(&format!("/runs/{whole}")).into_response(),
                found => refused(&site, found.err().unwrap_or(refusal)),
            };
        }
        Err(refusal) => return refused(&site, refusal),
    };
    let listed = if result.status == Status::Running { Ok(Vec::new()) } else { files_of(&site, &id).await };
    let output_page = format!("/runs/{id}/output");
    let content = html! {
        p.links {
            a href=(output_page) { "Output" }
            a href=(trend_link(&result.name, &result.labels, &Default::default())) { "Trend" }
            a href=(link("/compare/picked", [("run", &*id)])) { "Compare with earlier runs" }
            a href={ "/api/v1/runs/" (id) } download={ (id) ".json" } { "JSON" }
        }
        (report::body(&result, &details, Some(&output_page)))
        @match listed {
            Ok(listed) => (files(&id, listed)),
            Err(error) => p.failed { "Its files cannot be listed: " (format!("{error:#}")) },
        }
    };
    page_about(&result).with(&site, Ok(content))
}
