//! Finds lost records when the manifest is gone too. The written result then is all that tells what there was.

use super::look;
use crate::backend::Store;
use crate::folder::RunFolder;
use crate::folder::losses::{self, Loss};
use crate::hold;
use crate::result_file::{Stored, stored};
use anyhow::Result;
use trainmeter_model::{Lease, Status};

async fn unnamed_loss(store: &Store, id: &str) -> Result<Option<Loss>> {
    // `config/` is written at a run's end, and is among the first to go when the run is deleted.
    if !store.exists(&format!("{id}/config/command.json")).await?
        || RunFolder::open(store, id).await?.manifest().await?.is_some()
    {
        return Ok(None);
    }
    let written = match stored(store, id).await? {
        Some(Stored::Ours(written)) if written.status != Status::Running => written.completeness.records,
        _ => return Ok(None),
    };
    // In this order, so that the records include all that the result's writer had.
    let left = look(store, id, crate::now(Lease::Expired)).await?.result.completeness.records;
    Ok((left < written).then(|| Loss::unnamed(written)))
}

/// The losses that nobody has accepted, with a manifest or without.
pub async fn open_losses(store: &Store, id: &str) -> Result<Vec<Loss>> {
    let named = RunFolder::open(store, id).await?.open_losses().await?;
    Ok(named.into_iter().chain(unnamed_loss(store, id).await?).collect())
}

/// Call it before the result is replaced, and before new records make up the number.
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
