//! The HTTP face of a [`Collector`]: results as JSON, for those who may read them.

use crate::access::{self, Caller, Gate, Refusal};
use crate::ingest::Collector;
use crate::{catalog, files};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use std::path::PathBuf;
use std::sync::Arc;
use trainmeter_analysis::summary::pretty_json;

type Shared = (Arc<Collector>, Gate);

/// In place of `Authorization`, which the Kubernetes API server keeps for itself.
pub const TOKEN_HEADER: &str = "trainmeter-authorization";

pub fn router(collector: Arc<Collector>, gate: Gate, ca_file: Option<PathBuf>) -> Router {
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/api/v1/runs", get(list))
        .route("/api/v1/runs/{id}", get(show))
        .route("/api/v1/runs/{id}/files", get(list_files))
        .route("/api/v1/runs/{id}/files/{*path}", get(file))
        .route("/api/v1/runs/{id}/attachments/{name}", put(attach))
        .route("/ca.crt", get(async || ca(ca_file)))
        .with_state((collector, gate))
}

impl FromRequestParts<Shared> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, (_, gate): &Shared) -> Result<Self, Refusal> {
        let token = request.headers.get(TOKEN_HEADER).or(request.headers.get(header::AUTHORIZATION));
        gate.admit(token.map(|value| value.as_bytes())).await
    }
}

fn json(value: &impl serde::Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], pretty_json(value)).into_response()
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let body = json(&serde_json::json!({"error": self.to_string()}));
        let status = match self {
            Self::Unauthenticated(_) => {
                return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], body)
                    .into_response();
            }
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, body).into_response()
    }
}

async fn list(State((collector, _)): State<Shared>, caller: Caller) -> Result<Response, Refusal> {
    let mut runs = catalog::list(&collector.store, collector.lease_in_force()).await?.runs;
    runs.retain(|run| caller.may_use(run.namespace.as_deref()));
    Ok(json(&runs))
}

async fn show(
    State((collector, _)): State<Shared>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Response, Refusal> {
    access::check_reader(&collector.store, &id, &caller).await?;
    let result = catalog::look_up(&collector.store, &id, collector.lease_in_force()).await?;
    result.as_ref().map(json).ok_or_else(|| Refusal::NotFound(format!("there is no run {id}")))
}

async fn list_files(
    State((collector, _)): State<Shared>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Response, Refusal> {
    access::check_reader(&collector.store, &id, &caller).await?;
    if collector.store.sizes(&id).await?.is_empty() {
        return Err(Refusal::NotFound(format!("there is no run {id}")));
    }
    Ok(json(&files::list(&collector.store, &id, collector.lease_in_force()).await?))
}

/// Always as a download, since a job can write anything.
async fn file(
    State((collector, _)): State<Shared>,
    caller: Caller,
    Path((id, path)): Path<(String, String)>,
) -> Result<Response, Refusal> {
    access::check_reader(&collector.store, &id, &caller).await?;
    let absent = || Refusal::NotFound(format!("{id} has no file {path}"));
    let in_store = files::locate(&id, &path).ok_or_else(absent)?;
    let size = collector.store.size(&in_store).await?.ok_or_else(absent)?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_DISPOSITION, "attachment".into()),
        (header::CONTENT_LENGTH, size.to_string()),
    ];
    Ok((headers, Body::from_stream(collector.store.pieces(in_store, size))).into_response())
}

async fn attach(
    State((collector, _)): State<Shared>,
    caller: Caller,
    Path((id, name)): Path<(String, String)>,
    content: Bytes,
) -> Result<Response, Refusal> {
    Ok(json(&collector.attach(&id, &name, content.into(), &caller).await?))
}

fn ca(file: Option<PathBuf>) -> Result<String, Refusal> {
    let text =
        file.and_then(|file| std::fs::read_to_string(file).ok()).filter(|text| !text.contains("PRIVATE KEY"));
    text.ok_or_else(|| Refusal::NotFound("the collector has no --tls-ca to give".into()))
}
