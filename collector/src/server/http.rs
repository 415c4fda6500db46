//! The HTTP face of a [`Collector`]: results as JSON, for those who may read them.

use crate::access::{self, Caller, Gate, Refusal};
use crate::catalog;
use crate::ingest::Collector;
use axum::Router;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use std::sync::Arc;
use trainmeter_analysis::summary::pretty_json;

type Shared = (Arc<Collector>, Gate);

pub fn router(collector: Arc<Collector>, gate: Gate) -> Router {
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/api/v1/runs", get(list))
        .route("/api/v1/runs/{id}", get(show))
        .with_state((collector, gate))
}

impl FromRequestParts<Shared> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, (_, gate): &Shared) -> Result<Self, Refusal> {
        gate.admit(request.headers.get(header::AUTHORIZATION).map(|value| value.as_bytes())).await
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
