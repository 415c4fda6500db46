//! Results as JSON, for those who may read them.

use super::{ListForm, WebApp};
use crate::access::{Caller, Refusal};
use crate::reader::{self, ComparisonRequest, Contents, View, Wanted};
use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use trainmeter_analysis::compare::{self, DEFAULT_TOLERANCE, Rules};
use trainmeter_model::text::pretty_json;
use trainmeter_model::{check_key, sort_runs};
use trainmeter_store::catalog::Catalog;

pub(super) type Answer = Result<Response, Refusal>;

pub(super) fn json(value: &impl serde::Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], pretty_json(value)).into_response()
}

pub(super) fn download(name: &str, content_type: &str, content: impl IntoResponse) -> Response {
    let name =
        name.replace(|character: char| !character.is_ascii_alphanumeric() && !"._".contains(character), "-");
    let headers = [
        (header::CONTENT_TYPE, content_type.into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{name}\"")),
    ];
    (headers, content).into_response()
}

fn found<T>(id: &str, answer: Option<T>) -> Result<T, Refusal> {
    answer.ok_or_else(|| Refusal::NotFound(format!("there is no run {id}")))
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge =
            matches!(self, Self::Unauthenticated(_)).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.status(), challenge, json(&serde_json::json!({"error": self.to_string()}))).into_response()
    }
}

impl WebApp {
    pub(super) async fn runs(&self, filter: &ListForm, caller: &Caller) -> Result<Catalog, Refusal> {
        let query = filter.query().map_err(Refusal::Invalid)?;
        let (all, order) = (reader::visible(&*self.reader, caller).await?, filter.get("sort"));
        reader::check(&query, &all.runs)?;
        if !order.is_empty() {
            check_key(order.trim_start_matches('-'), &all.runs).map_err(Refusal::Invalid)?;
        }
        let mut runs = self.reader.select(&all.runs, &query).await?;
        sort_runs(&mut runs, order);
        Ok(Catalog { runs, ..all })
    }

    pub(super) async fn view(&self, id: &str, caller: &Caller) -> Result<View, Refusal> {
        self.reader.check_reader(id, caller).await?;
        found(id, self.reader.view(id).await?)
    }
}

pub async fn list(State(site): State<WebApp>, caller: Caller, Query(filter): Query<ListForm>) -> Answer {
    Ok(json(&site.runs(&filter, &caller).await?.runs))
}

async fn contents(site: &WebApp, wanted: Wanted<'_>, caller: &Caller) -> Answer {
    let found = reader::only_theirs(site.reader.list_wanted(wanted).await?, &*site.reader, caller).await;
    let unreadable = found.unreadable.into_iter().map(|(id, error)| (id, format!("{error:#}"))).collect();
    Ok(json(&Contents { runs: found.runs, unreadable }))
}

pub async fn catalog(State(site): State<WebApp>, caller: Caller) -> Answer {
    contents(&site, Wanted::default(), &caller).await
}

pub async fn catalog_with_usage(State(site): State<WebApp>, caller: Caller) -> Answer {
    contents(&site, Wanted { name: None, usage: true }, &caller).await
}

pub async fn history(State(site): State<WebApp>, caller: Caller, Path(key): Path<String>) -> Answer {
    trainmeter_proto::names::check_run_id(&key).map_err(Refusal::Invalid)?;
    let mut runs = site.reader.history(&key).await?;
    runs.retain(|run| caller.may_use(run.namespace.as_deref()));
    Ok(json(&runs))
}

pub async fn show(State(site): State<WebApp>, caller: Caller, Path(id): Path<String>) -> Answer {
    site.reader.check_reader(&id, &caller).await?;
    Ok(json(&found(&id, site.reader.look_up(&id).await?)?))
}

pub async fn view(State(site): State<WebApp>, caller: Caller, Path(id): Path<String>) -> Answer {
    Ok(json(&site.view(&id, &caller).await?))
}

pub async fn output(State(site): State<WebApp>, caller: Caller, Path(id): Path<String>) -> Answer {
    site.reader.check_reader(&id, &caller).await?;
    Ok(json(&found(&id, site.reader.output(&id).await?)?))
}

pub async fn output_text(
    State(site): State<WebApp>,
    caller: Caller,
    Path((id, member, attempt, from)): Path<(String, String, usize, u64)>,
) -> Answer {
    site.reader.check_reader(&id, &caller).await?;
    let text = site.reader.output_text(&id, &member, attempt, from).await?;
    Ok(json(&text.ok_or_else(|| Refusal::NotFound(format!("{id} has no attempt {attempt} of {member}")))?))
}

pub async fn list_files(State(site): State<WebApp>, caller: Caller, Path(id): Path<String>) -> Answer {
    site.reader.check_reader(&id, &caller).await?;
    Ok(json(&found(&id, site.reader.files(&id).await?)?))
}

/// Always as a download, since a job can write anything.
pub async fn file(
    State(site): State<WebApp>,
    caller: Caller,
    Path((id, path)): Path<(String, String)>,
) -> Answer {
    site.reader.check_reader(&id, &caller).await?;
    let file = site
        .reader
        .file(&id, &path)
        .await?
        .ok_or_else(|| Refusal::NotFound(format!("{id} has no file {path}")))?;
    let length = [(header::CONTENT_LENGTH, file.size_bytes.to_string())];
    Ok(download(
        &format!("{id}-{path}"),
        "application/octet-stream",
        (length, Body::from_stream(file.pieces)),
    ))
}

pub async fn attach(
    State(site): State<WebApp>,
    caller: Caller,
    Path((id, name)): Path<(String, String)>,
    content: Bytes,
) -> Answer {
    Ok(json(&site.reader.attach(&id, &name, content.into(), &caller).await?))
}

/// A comparison as a form asks for it. Fields that were left empty are empty strings.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ComparisonForm {
    pub baseline: String,
    pub candidate: String,
    pub tolerance: String,
    pub unit: String,
}

/// A tolerance is read as the commands read theirs.
pub(super) fn rules(tolerance: &str, unit: &str) -> Result<Rules, Refusal> {
    let tolerance = match tolerance.trim() {
        "" => DEFAULT_TOLERANCE,
        text => {
            compare::tolerance(text).map_err(|reason| Refusal::Invalid(format!("tolerance: {reason}")))?
        }
    };
    Ok(Rules { tolerance, unit: Some(unit.into()).filter(|_| !unit.is_empty()), ..Rules::default() })
}

impl ComparisonForm {
    pub fn question(&self) -> Result<ComparisonRequest, Refusal> {
        let side = |name: &str, text: &str| {
            text.parse().map_err(|reason| Refusal::Invalid(format!("{name}: {reason}")))
        };
        let (baseline, candidate) = (side("baseline", &self.baseline)?, side("candidate", &self.candidate)?);
        Ok(ComparisonRequest {
            baseline: Some(baseline),
            candidate,
            rules: rules(&self.tolerance, &self.unit)?,
        })
    }
}

pub async fn comparison(
    State(site): State<WebApp>,
    caller: Caller,
    Query(asked): Query<ComparisonForm>,
) -> Answer {
    Ok(json(&reader::compare(&*site.reader, &asked.question()?, &caller).await?))
}

pub async fn ca(State(site): State<WebApp>) -> Result<String, Refusal> {
    let text = site
        .ca_file
        .and_then(|file| trainmeter_proto::text::read_settings(file).ok())
        .filter(|text| !text.contains("PRIVATE KEY"));
    text.ok_or_else(|| Refusal::NotFound("the collector has no --tls-ca to give".into()))
}
