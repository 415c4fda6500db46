//! Who is asking: by a header, or in a browser by a cookie that holds the same token.

use super::{WebApp, pages};
use crate::access::TOKEN_HEADER;
use crate::access::{Caller, Refusal};
use axum::Form;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use maud::html;
use serde::Deserialize;

const COOKIE: &str = "trainmeter-token=";

impl FromRequestParts<WebApp> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, site: &WebApp) -> Result<Self, Refusal> {
        let cookies =
            request.headers.get_all(header::COOKIE).into_iter().filter_map(|line| line.to_str().ok());
        let cookie =
            cookies.flat_map(|line| line.split(';')).find_map(|cookie| cookie.trim().strip_prefix(COOKIE));
        // Another site can make a browser send its cookie, so that allows only reading.
        let cookie = cookie.filter(|_| request.method.is_safe()).map(|token| format!("Bearer {token}"));
        let sent = request.headers.get(TOKEN_HEADER).or(request.headers.get(header::AUTHORIZATION));
        site.gate.admit(sent.map(|value| value.as_bytes()).or(cookie.as_deref().map(str::as_bytes))).await
    }
}

/// A caller who is sent to the form if unknown.
pub struct Visitor(pub Caller);

impl FromRequestParts<WebApp> for Visitor {
    type Rejection = Response;

    async fn from_request_parts(request: &mut Parts, site: &WebApp) -> Result<Self, Response> {
        match Caller::from_request_parts(request, site).await {
            Ok(caller) => Ok(Self(caller)),
            Err(Refusal::Unauthenticated(_)) => {
                let next = request.uri.path_and_query().map_or("/", |path| path.as_str());
                Err((StatusCode::UNAUTHORIZED, page(next, None)).into_response())
            }
            Err(refusal) => Err(pages::refused(site, refusal)),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LoginForm {
    token: String,
    next: String,
}

fn page(next: &str, problem: Option<&str>) -> Response {
    let body = html! {
        main {
            h1 { "trainmeter" }
            form method="post" action="/login" {
                input type="hidden" name="next" value=(next);
                input type="password" name="token" placeholder="Token" aria-label="Token" autofocus required;
                button { "Log in" }
            }
            @if let Some(problem) = problem { p.failed { (problem) } }
            p.hint { "One from the collector's token file, or on Kubernetes: " code { "kubectl create token default --audience trainmeter" } }
        }
    };
    pages::document("Log in", body)
}

pub async fn form(Query(login): Query<LoginForm>) -> Response {
    page(&login.next, None)
}

fn with_cookie(site: &WebApp, value: &str, to: &str) -> Response {
    let secure = if site.has_tls { "; Secure" } else { "" };
    (
        [(header::SET_COOKIE, format!("{COOKIE}{value}; Path=/; HttpOnly; SameSite=Lax{secure}"))],
        Redirect::to(to),
    )
        .into_response()
}

pub async fn log_in(State(site): State<WebApp>, Form(login): Form<LoginForm>) -> Response {
    let token = login.token.trim();
    let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_graphic() && !";\\".contains(c));
    // Redirect only to a path on this site.
    let next = Some(&*login.next)
        .filter(|next| next.starts_with('/') && !next.starts_with("//") && is_plain(next))
        .unwrap_or("/");
    match site.gate.admit(Some(format!("Bearer {token}").as_bytes())).await {
        Ok(_) => with_cookie(&site, if is_plain(token) { token } else { "" }, next),
        Err(refusal) => (refusal.status(), page(next, Some(&refusal.to_string()))).into_response(),
    }
}

pub async fn log_out(State(site): State<WebApp>) -> Response {
    with_cookie(&site, "; Max-Age=0", "/login")
}
