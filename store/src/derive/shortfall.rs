//! Finds lost records when there is no manifest: a run that goes on has none, and it may be lost too.
//!
//! The written result then is all that tells what there was. So no fold replaces another's result before it has
//! been held against that.

use super::{Derivation, Writes, fold_stored};
use crate::backend::{Store, layout};
use crate::folder::RunFolder;
use crate::folder::losses::{self, Loss};
use crate::hold;
use crate::records::Listing;
use crate::result_file::{Stored, stored};
use anyhow::Result;
use trainmeter_model::{Completeness, Lease, Sequences, Status};

async fn deleted_on_purpose(store: &Store, id: &str) -> Result<Sequences> {
    let file = store.get(&format!("{id}/{}", layout::PARTLY_DELETED)).await?;
    Ok(file.and_then(|file| serde_json::from_slice(&file).ok()).unwrap_or_default())
}

/// What the written result covers, unless the manifest knows better or records have been deleted on purpose.
async fn covered(store: &Store, id: &str, folder: &RunFolder<'_>) -> Result<Option<Completeness>> {
    if !folder.has_result() || folder.manifest().await?.is_some() {
        return Ok(None);
    }
    let Some(Stored::Ours(written)) = stored(store, id).await? else { return Ok(None) };
    let (has_ended, mut covered) = (written.status != Status::Running, written.completeness);
    // `config/` is written at a run's end, and is among the first to go when the run is deleted.
    if has_ended && !store.exists(&format!("{id}/config/command.json")).await? {
        return Ok(None);
    }
    let (deleted, is_only_a_number) = (deleted_on_purpose(store, id).await?, covered.sequences.is_empty());
    covered.sequences.retain(|instance, _| !deleted.contains_key(instance));
    Ok((is_only_a_number || !covered.sequences.is_empty()).then_some(covered))
}

impl Derivation {
    fn shortfall(&self, covered: &Completeness) -> Option<Loss> {
        let (fold, Completeness { records, sequences, .. }) = (&self.folded.fold, covered);
        let lacking = fold.lacking(sequences);
        // The results of the first release have only the number.
        let has_fewer = sequences.is_empty() && fold.outline(crate::now(Lease::Expired)).records < *records;
        (has_fewer || !lacking.is_empty()).then(|| Loss::unnamed(*records, lacking))
    }

    pub(super) fn is_restored(&self, loss: &Loss) -> bool {
        !loss.sequences.is_empty() && self.folded.fold.lacking(&loss.sequences).is_empty()
    }

    /// For when segments that it has read are gone. If they were lost, that gets a note. If the run was deleted and
    /// it `has_written` meanwhile, what it wrote must not outlive them.
    pub async fn account_for_gone_segments(&self, has_written: bool) -> Result<Listing> {
        let (store, id, fold) = (&self.store, &self.id, &self.folded.fold);
        hold::wait_for_removal(store, id).await?;
        let (listing, had) = (Listing::of(store, id).await?, fold.sequences());
        // A deletion takes every segment, and the turn too.
        let has_turn = match self.writes {
            Writes::All(turn) => turn.is_held(store, id).await?,
            _ => false,
        };
        let is_deleted = (!has_turn && listing.gone(self.segments()).count() == self.segments().0.len())
            || deleted_on_purpose(store, id).await?.keys().any(|instance| had.contains_key(instance));
        let folder = RunFolder::open(store, id).await?;
        if is_deleted && has_written {
            folder.remove_derived(!listing.is_empty()).await?;
        } else if !is_deleted && self.writes != Writes::Nothing && folder.manifest().await?.is_none() {
            // It may have read more than any result covers.
            let lacking = fold_stored(store, id).await?.folded.fold.lacking(&had);
            if !lacking.is_empty() {
                losses::note(store, id, &Loss::unnamed(fold.record_count(), lacking)).await?;
            }
        }
        Ok(listing)
    }

    /// Call it before the manifest is removed and the result replaced.
    pub(super) async fn answer_for_result(&mut self, folder: &RunFolder<'_>) -> Result<()> {
        let (store, id) = (&self.store, &self.id);
        if !self.answers_for_result
            && covered(store, id, folder).await?.is_some_and(|covered| self.shortfall(&covered).is_some())
        {
            // Its writer may only have seen newer records than we have, so this looks anew.
            note_unnamed_loss(store, id).await?;
        }
        self.answers_for_result = true;
        Ok(())
    }
}

async fn unnamed_loss(store: &Store, id: &str, folder: &RunFolder<'_>) -> Result<Option<Loss>> {
    let Some(covered) = covered(store, id, folder).await? else { return Ok(None) };
    // In this order, so that the records include all that the result's writer had.
    Ok(fold_stored(store, id).await?.shortfall(&covered))
}

/// The losses that nobody has accepted, with a manifest or without.
pub async fn open_losses(store: &Store, id: &str) -> Result<Vec<Loss>> {
    let folder = RunFolder::open(store, id).await?;
    let mut losses = folder.open_losses().await?;
    if losses.iter().any(|loss| !loss.sequences.is_empty()) {
        let stored = fold_stored(store, id).await?;
        losses.retain(|loss| !stored.is_restored(loss));
    }
    losses.extend(unnamed_loss(store, id, &folder).await?);
    Ok(losses)
}

pub async fn note_unnamed_loss(store: &Store, id: &str) -> Result<()> {
    let folder = RunFolder::open(store, id).await?;
    if unnamed_loss(store, id, &folder).await?.is_none() {
        return Ok(());
    }
    hold::wait_for_removal(store, id).await?;
    match unnamed_loss(store, id, &RunFolder::open(store, id).await?).await? {
        Some(loss) => losses::note(store, id, &loss).await,
        None => Ok(()),
    }
}
