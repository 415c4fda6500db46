//! Reads the runs of a store, whether or not a collector is at work on it.

use crate::backend::{Store, layout};
use crate::derive;
use crate::folder::RunFolder;
use crate::hold::{Hold, Need};
use crate::records::Listing;
use crate::result_file::{Stored, stored};
use anyhow::{Context, Result, bail, ensure};
use trainmeter_model::{EndReason, Lease, RunResult, RunSummary, Status, unix_ms};

enum Lookup {
    /// The result, and whether the stored files are behind it.
    Run(Box<RunResult>, bool),
    Foreign,
    Nothing,
}

async fn find(store: &Store, id: &str, lease: Lease) -> Result<Lookup> {
    // Asked first: a collector may catch up between the two readings.
    let is_behind = derive::is_behind(store, id).await?;
    let (written, otherwise) = match stored(store, id).await? {
        Some(Stored::Ours(result)) => (Some(RunResult { id: id.into(), ..*result }), Ok(Lookup::Nothing)),
        Some(Stored::Newer(reason)) => bail!(reason),
        Some(Stored::Damaged(reason)) => (None, Err(anyhow::anyhow!("its result is damaged: {reason}"))),
        Some(Stored::Foreign) => (None, Ok(Lookup::Foreign)),
        None => (None, Ok(Lookup::Nothing)),
    };
    let ended = written.clone().filter(|result| result.status != Status::Running);
    if let Some(result) = ended.as_ref().filter(|_| !is_behind) {
        return Ok(Lookup::Run(Box::new(result.clone()), false));
    }
    let listing = Listing::of(store, id).await?;
    if listing.is_empty() {
        let has_manifest = written.is_none()
            && otherwise.is_ok()
            && RunFolder::open(store, id).await?.manifest().await?.is_some();
        ensure!(
            !has_manifest,
            "its records and its result are missing; restore them, or remove {}",
            store.locate(id)
        );
        return written
            .map_or(otherwise, |result| Ok(Lookup::Run(Box::new(without_records(result, lease)), false)));
    }
    let fresh = derive::look(store, id, crate::now(lease)).await?.result;
    if let Some(ended) =
        ended.as_ref().filter(|ended| fresh.completeness.records < ended.completeness.records)
    {
        // Records have been lost, so new files would say less than these.
        return Ok(Lookup::Run(Box::new(ended.clone()), false));
    }
    Ok(Lookup::Run(Box::new(ended.filter(|ended| is_as_good(ended, &fresh)).unwrap_or(fresh)), true))
}

/// A live result whose records are gone has only its own word for when the run was last heard.
fn without_records(result: RunResult, lease: Lease) -> RunResult {
    let heard_at = result.live.as_ref().and_then(|live| live.heard_at.clone());
    let silent_s = heard_at.as_deref().and_then(unix_ms).map(|ms| crate::now_unix_s() - ms as f64 / 1e3);
    if result.status != Status::Running || silent_s.is_some_and(|silent_s| !lease.is_over(silent_s)) {
        return result;
    }
    RunResult {
        status: Status::Lost,
        end_reason: Some(EndReason::WentSilent),
        ended_at: heard_at,
        live: None,
        ..result
    }
}

/// Whether a written end still stands beside a result from the records. Its collector may have had a shorter lease.
pub fn is_as_good(ended: &RunResult, fresh: &RunResult) -> bool {
    fresh.status == Status::Running && ended.completeness.records == fresh.completeness.records
}

/// One run, if there is one. Writes nothing.
pub async fn look_up(store: &Store, id: &str, lease: Lease) -> Result<Option<RunResult>> {
    Ok(match find(store, id, lease).await? {
        Lookup::Run(result, _) => Some(*result),
        Lookup::Foreign | Lookup::Nothing => None,
    })
}

#[derive(Default)]
pub struct Catalog {
    /// Oldest first.
    pub runs: Vec<RunSummary>,
    /// Folders with a result that is not ours.
    pub foreign: Vec<String>,
    /// Each run that cannot be read, and why.
    pub unreadable: Vec<(String, anyhow::Error)>,
}

/// One run, if there is one. If it has ended and no collector has written its files, this does, where it may.
/// The caller holds the run.
pub async fn catch_up(store: &Store, id: &str, lease: Lease) -> Result<Option<RunResult>> {
    let Lookup::Run(result, is_behind) = find(store, id, lease).await? else { return Ok(None) };
    // With records missing, the files that are left say more than new ones would.
    if is_behind && result.status != Status::Running && derive::is_behind(store, id).await? {
        let lease = if result.status == Status::Lost { Lease::Expired } else { lease };
        if let Ok(written) = derive::finalise(store, id, crate::now(lease)).await {
            return Ok(Some(written));
        }
    }
    Ok(Some(*result))
}

/// One run, with its files brought up to date as by `catch_up`.
pub async fn show(store: &Store, id: &str, lease: Lease) -> Result<RunResult> {
    match find(store, id, lease).await.with_context(|| format!("cannot read the run {id} in {store}"))? {
        Lookup::Run(result, is_behind) if !is_behind || result.status == Status::Running => Ok(*result),
        Lookup::Run(result, _) => {
            // A run that is being copied here looks the same.
            let Ok(hold) = Hold::take(&[(store, Need::Always)], id, false).await else { return Ok(*result) };
            let latest = catch_up(store, id, lease).await;
            hold.release().await;
            Ok(latest?.unwrap_or(*result))
        }
        Lookup::Foreign => {
            bail!("{} was not written by trainmeter", store.locate(&format!("{id}/{}", layout::RESULT)))
        }
        Lookup::Nothing => bail!("there is no run {id} in {store}; `trainmeter list` shows what there is"),
    }
}
