//! The HTTP side of a collector, and `trainmeter serve`: pages, the JSON beneath them, and metrics.

mod api;
mod filter;
mod fleet;
mod login;
mod metrics;
mod pages;

pub use filter::ListForm;

use crate::access::{Authenticators, Peer, Refusal};
use crate::ingest::Health;
use crate::reader::RunReader;
use axum::Router;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone)]
pub struct WebApp {
    pub reader: Arc<dyn RunReader>,
    pub gate: Authenticators,
    /// A collector's. Without it, the site only reads.
    pub health: Option<Arc<Health>>,
    /// Handed to those who inject agents.
    pub ca_file: Option<PathBuf>,
    pub has_tls: bool,
    /// It has no token and listens on loopback, so it answers only our own user.
    pub is_local: bool,
}

impl WebApp {
    pub async fn serve(
        self,
        listener: crate::listener::Listener,
        stop: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        tokio::select! {
            served = axum::serve(listener, self.router().into_make_service_with_connect_info::<Peer>()) => Ok(served?),
            () = stop => Ok(()),
        }
    }

    fn router(self) -> Router {
        let mut routes = pages::routes()
            .route("/login", get(login::form).post(login::log_in))
            .route("/logout", post(login::log_out))
            .route("/api/v1/runs", get(api::list))
            .route("/api/v1/catalog", get(api::catalog))
            .route("/api/v1/catalog/usage", get(api::catalog_with_usage))
            .route("/api/v1/usage", get(fleet::usage))
            .route("/api/v1/nodes", get(fleet::nodes))
            .route("/api/v1/nodes/{name}", get(fleet::node))
            .route("/api/v1/runs/{id}", get(api::show))
            .route("/api/v1/runs/{id}/report", get(api::view))
            .route("/api/v1/runs/{id}/output", get(api::output))
            .route("/api/v1/runs/{id}/output/{member}/{attempt}/{from}", get(api::output_text))
            .route("/api/v1/runs/{id}/files", get(api::list_files))
            .route("/api/v1/runs/{id}/files/{*path}", get(api::file))
            .route("/api/v1/history/{key}", get(api::history))
            .route("/api/v1/compare", get(api::comparison))
            .route("/metrics", get(metrics::scrape))
            .route("/healthz", get("ok\n"))
            .route("/ca.crt", get(api::ca));
        if self.health.is_some() {
            routes = routes.route("/api/v1/runs/{id}/attachments/{name}", put(api::attach));
        }
        routes.layer(middleware::from_fn_with_state(self.clone(), guard)).with_state(self)
    }
}

/// Another site's page can have its own name lead to this machine.
fn is_own_name(host: &str) -> bool {
    let name = url::Url::parse(&format!("http://{host}")).ok();
    name.is_some_and(|url| {
        url.domain().is_none_or(|domain| domain == "localhost" || domain.ends_with(".localhost"))
    })
}

async fn guard(
    State(site): State<WebApp>,
    ConnectInfo(peer): ConnectInfo<Peer>,
    request: Request,
    next: Next,
) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    if site.is_local && host.is_some_and(|host| !is_own_name(host)) {
        return Refusal::Forbidden(
            "without --token-file, it answers only as localhost or by its address".into(),
        )
        .into_response();
    }
    if site.is_local
        && request.uri().path() != "/healthz"
        && let Err(refusal) = peer.check_is_own_user().await
    {
        return refusal.into_response();
    }
    let mut response = next.run(request).await;
    let headers = [
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

impl Refusal {
    fn status(&self) -> StatusCode {
        match self {
            Self::Unauthenticated(_) => StatusCode::UNAUTHORIZED,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}
