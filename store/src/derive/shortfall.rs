//! Finds lost records when the manifest is gone too. The written result then is all that tells what there was.

use super::look;
use crate::backend::Store;
use crate::folder::RunFolder;
use crate::folder::losses::{self, Loss};
use crate::hold;
use crate::result_file::{Stored, stored};
use anyhow::Result;
use trainmeter_model::{AttemptResult, Lease, RunResult, Status};

/// A result has its times to the millisecond.
const SAME_START_S: f64 = 0.005;

fn starts_unix_s(result: &RunResult) -> Vec<f64> {
    let start_s = |attempt: &AttemptResult| Some(result.started_unix_ms? as f64 / 1e3 + attempt.span_s?[0]);
    result.attempts.iter().filter_map(start_s).collect()
}

/// Whether the records give less than they once did.
fn falls_short(fresh: &RunResult, written: &RunResult) -> bool {
    let starts_s = starts_unix_s(fresh);
    let is_gone = |start_s: &f64| starts_s.iter().all(|other_s| (other_s - start_s).abs() > SAME_START_S);
    // A later attempt may have made up the number.
    let lacks_an_attempt = written.completeness.complete && starts_unix_s(written).iter().any(is_gone);
    fresh.completeness.records < written.completeness.records || lacks_an_attempt
}

async fn unnamed_loss(store: &Store, id: &str) -> Result<Option<Loss>> {
    // `config/` is written at a run's end, and is among the first to go when the run is deleted.
    if !store.exists(&format!("{id}/config/command.json")).await?
        || RunFolder::open(store, id).await?.manifest().await?.is_some()
    {
        return Ok(None);
    }
    let written = match stored(store, id).await? {
        Some(Stored::Ours(written)) if written.status != Status::Running => written,
        _ => return Ok(None),
    };
    // In this order, so that the records include all that the result's writer had.
    let fresh = look(store, id, crate::now(Lease::Expired)).await?.result;
    Ok(falls_short(&fresh, &written).then(|| Loss::unnamed(written.completeness.records)))
}

/// The losses that nobody has accepted, with a manifest or without.
pub async fn open_losses(store: &Store, id: &str) -> Result<Vec<Loss>> {
    let named = RunFolder::open(store, id).await?.open_losses().await?;
    Ok(named.into_iter().chain(unnamed_loss(store, id).await?).collect())
}

/// Call it before the result is replaced.
pub async fn note_unnamed_loss(store: &Store, id: &str) -> Result<()> {
    if unnamed_loss(store, id).await?.is_none() {
        return Ok(());
    }
    hold::wait_for_removal(store, id).await?;
    match unnamed_loss(store, id).await? {
        Some(loss) => losses::note(store, id, &loss.segment).await,
        None => Ok(()),
    }
}
