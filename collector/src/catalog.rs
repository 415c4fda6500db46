//! Reads the runs of a store, whether or not a collector is at work on it.

use crate::records::Listing;
use crate::store::{Store, layout};
use crate::{DEFAULT_LEASE, derive};
use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use trainmeter_analysis::RunResult;
use trainmeter_analysis::result::{SCHEMA_VERSION, Status};
use trainmeter_proto::{json, names};

const READS_AT_ONCE: usize = 32;

pub(crate) enum Stored {
    Ours(Box<RunResult>),
    /// It has no `schema_version`.
    Foreign,
    /// With what to tell the user.
    Newer(String),
    Damaged(String),
}

pub(crate) fn classify(file: &[u8]) -> Stored {
    let object = json::object(file).unwrap_or_default();
    match object.get("schema_version").map(serde_json::Value::as_u64) {
        // What is left of one of ours after a fault of the disk.
        None if file.starts_with(b"{\n  \"schema_version\"") => Stored::Damaged("it is cut short".into()),
        None | Some(None) => Stored::Foreign,
        Some(Some(version)) if version > SCHEMA_VERSION.into() => Stored::Newer(format!(
            "its result has schema version {version} and this trainmeter reads up to {SCHEMA_VERSION}; upgrade trainmeter"
        )),
        Some(Some(_)) if !object.contains_key("completeness") => Stored::Foreign,
        Some(Some(_)) => match serde_json::from_value(object.into()) {
            Ok(result) => Stored::Ours(result),
            Err(error) => Stored::Damaged(error.to_string()),
        },
    }
}

/// The result file of a run, which is beside the usual one if that is foreign.
pub(crate) async fn stored(store: &Store, id: &str) -> Result<Option<Stored>> {
    let read = async |path: &str| {
        Ok::<_, anyhow::Error>(store.get(&format!("{id}/{path}")).await?.map(|file| classify(&file)))
    };
    Ok(match read(layout::RESULT).await? {
        Some(Stored::Foreign) => {
            read(&layout::beside_foreign(layout::RESULT)).await?.or(Some(Stored::Foreign))
        }
        usual => usual,
    })
}

async fn run_folders(store: &Store) -> Result<Vec<String>> {
    let mut folders = store.folders().await.with_context(|| format!("cannot read the store {store}"))?;
    folders.retain(|folder| names::check_run_id(folder).is_ok());
    Ok(folders)
}

fn oldest_first(results: &mut [RunResult]) {
    results.sort_by(|a, b| (&a.started_at, &a.id).cmp(&(&b.started_at, &b.id)));
}

/// The results as they are written, without looking at any records.
pub(crate) async fn stored_results(store: &Store) -> Result<Vec<RunResult>> {
    let read = |id: String| async move {
        match stored(store, &id).await {
            Ok(Some(Stored::Ours(result))) => Ok(Some(RunResult { id, ..*result })),
            // In a shared directory, another user's run may be closed to us.
            Err(error) if !error.to_string().contains("Permission denied") => Err(error),
            _ => Ok(None),
        }
    };
    let found: Vec<_> =
        stream::iter(run_folders(store).await?).map(read).buffered(READS_AT_ONCE).try_collect().await?;
    let mut results = Vec::from_iter(found.into_iter().flatten());
    oldest_first(&mut results);
    Ok(results)
}

enum Found {
    /// And whether the stored files are behind it.
    Run(Box<RunResult>, bool),
    Foreign,
    Nothing,
}

async fn find(store: &Store, id: &str, is_open: bool) -> Result<Found> {
    let (written, problem) = match stored(store, id).await? {
        Some(Stored::Ours(result)) if !is_open && result.status != Status::Running => {
            return Ok(Found::Run(Box::new(RunResult { id: id.into(), ..*result }), false));
        }
        Some(Stored::Ours(result)) => (Some(result), Ok(Found::Nothing)),
        Some(Stored::Newer(reason)) => bail!(reason),
        Some(Stored::Damaged(reason)) => (None, Err(anyhow::anyhow!("its result is damaged: {reason}"))),
        Some(Stored::Foreign) => (None, Ok(Found::Foreign)),
        None => (None, Ok(Found::Nothing)),
    };
    let listing = Listing::of(store, id).await?;
    if listing.0.is_empty() {
        return written.map_or(problem, |result| Ok(Found::Run(result, false)));
    }
    let fresh = derive::look(store, id, &listing, crate::now(DEFAULT_LEASE)).await?.result;
    // The collector may have had a shorter lease than ours.
    let is_current = |result: &RunResult| {
        result.status != Status::Running && result.completeness.records == fresh.completeness.records
    };
    Ok(match written.filter(|result| is_current(result)) {
        Some(result) => Found::Run(result, false),
        None => Found::Run(Box::new(fresh), true),
    })
}

#[derive(Default)]
pub struct Catalog {
    /// Oldest first.
    pub runs: Vec<RunResult>,
    /// Folders with a result that is not ours.
    pub foreign: Vec<String>,
    /// Each run that cannot be read, and why.
    pub unreadable: Vec<(String, anyhow::Error)>,
}

pub async fn list(store: &Store) -> Result<Catalog> {
    let folders = run_folders(store).await?;
    let open = &store.files(layout::OPEN_RUNS).await?;
    let read = |id: String| async move { (find(store, &id, open.binary_search(&id).is_ok()).await, id) };
    let mut found = stream::iter(folders).map(read).buffered(READS_AT_ONCE);
    let mut catalog = Catalog::default();
    while let Some((found, id)) = found.next().await {
        match found {
            Ok(Found::Run(result, _)) => catalog.runs.push(*result),
            Ok(Found::Foreign) => catalog.foreign.push(id),
            Ok(Found::Nothing) => {}
            Err(error) => catalog.unreadable.push((id, error)),
        }
    }
    oldest_first(&mut catalog.runs);
    Ok(catalog)
}

/// One run. If it has ended and no collector has written its files, this does, where it may.
pub async fn show(store: &Store, id: &str) -> Result<RunResult> {
    let is_open = store
        .get(&layout::open_marker(id))
        .await
        .with_context(|| format!("cannot read the store {store}"))?;
    match find(store, id, is_open.is_some()).await.with_context(|| format!("cannot read the run {id}"))? {
        Found::Run(result, is_behind) => {
            if is_behind && result.status != Status::Running {
                let _ = derive::publish(store, id, crate::now(DEFAULT_LEASE), true).await;
            }
            Ok(*result)
        }
        Found::Foreign => {
            bail!("{} was not written by trainmeter", store.locate(&format!("{id}/{}", layout::RESULT)))
        }
        Found::Nothing => {
            let mut alike = run_folders(store).await?;
            alike.retain(|folder| folder.starts_with(id) && folder != id);
            match alike.last() {
                Some(latest) => bail!("there is no run {id} in {store}; did you mean {latest}?"),
                None => bail!("there is no run {id} in {store}; `trainmeter list` shows what there is"),
            }
        }
    }
}
