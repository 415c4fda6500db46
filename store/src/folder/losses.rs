//! Segments that a manifest promised and the store no longer has.
//!
//! A manifest is replaced whenever a run is derived again. Before that, each such segment gets a note in
//! `records/lost/`. The note stays until the segment is restored, and a second file says that the loss is accepted.
//! With no manifest, the segments have no names. One note then stands for them all, and says which records they had.

use super::{Entry, RunFolder};
use crate::backend::{Store, layout};
use crate::hold;
use crate::records::{self, Listing, pack};
use anyhow::Result;
use trainmeter_model::Sequences;

const NOTED: &str = ".json";
const ACCEPTED: &str = ".accepted";
/// Followed by the number of records that there were.
const UNNAMED: &str = "fewer-than-";
const LACKS_SOME: &str = "has lost some of its files";

/// Whether a segment is known to be as this entry says.
type Sound<'a> = &'a (dyn Fn(&Entry) -> bool + Sync);

pub struct Loss {
    pub segment: Entry,
    /// Such as "is missing" or "is altered".
    pub what: &'static str,
    pub is_accepted: bool,
    /// Of segments with no names: the records that will show them to be restored.
    pub sequences: Sequences,
}

fn name_of(segment: &Entry) -> &str {
    segment.path.rsplit('/').next().unwrap_or("")
}

fn note_path(id: &str, segment: &Entry, kind: &str) -> String {
    match &*segment.path {
        layout::RECORDS => format!("{id}/{}/{UNNAMED}{}{kind}", layout::LOSSES, segment.size_bytes),
        _ => format!("{id}/{}/{}{kind}", layout::LOSSES, name_of(segment)),
    }
}

async fn fault(store: &Store, id: &str, segment: &Entry) -> Result<Option<&'static str>> {
    Ok(match store.get(&format!("{id}/{}", segment.path)).await? {
        None => Some("is missing"),
        Some(file) => {
            let is_sound =
                segment.sha256.as_ref().is_some_and(|promised| crate::sha256_of(&file).starts_with(promised));
            (!is_sound).then_some("is altered")
        }
    })
}

/// Each note's loss, and whether its segment has been restored.
async fn notes(store: &Store, id: &str) -> Result<Vec<(Loss, bool)>> {
    let (folder, mut notes) = (format!("{id}/{}", layout::LOSSES), Vec::new());
    let names = store.files(&folder).await?;
    for stem in names.iter().filter_map(|name| name.strip_suffix(NOTED)).filter(|stem| !stem.starts_with('.'))
    {
        let is_accepted = names.contains(&format!("{stem}{ACCEPTED}"));
        let Some(file) = store.get(&format!("{folder}/{stem}{NOTED}")).await? else { continue };
        if let Some(count) = stem.strip_prefix(UNNAMED).and_then(|count| count.parse().ok()) {
            let loss = Loss::unnamed(count, serde_json::from_slice(&file).unwrap_or_default());
            notes.push((Loss { is_accepted, ..loss }, false));
            continue;
        }
        let sha256 = serde_json::from_slice(&file).ok().and_then(|noted: Entry| noted.sha256);
        let segment = Entry { path: records::path_of(stem), size_bytes: 0, sha256 };
        let fault = fault(store, id, &segment).await?;
        notes.push((Loss { is_accepted, ..Loss::of(segment, fault.unwrap_or_default()) }, fault.is_none()));
    }
    Ok(notes)
}

/// The entry may have only the start of the segment's SHA-256.
pub async fn note(store: &Store, id: &str, segment: &Entry) -> Result<()> {
    store.create(&note_path(id, segment, NOTED), serde_json::to_vec(segment)?.into()).await.map(drop)
}

/// The losses that have a note.
pub async fn noted(store: &Store, id: &str) -> Result<Vec<Loss>> {
    Ok(notes(store, id)
        .await?
        .into_iter()
        .filter_map(|(loss, is_restored)| (!is_restored).then_some(loss))
        .collect())
}

pub async fn note_unnamed(store: &Store, id: &str, loss: &Loss) -> Result<()> {
    store
        .create(&note_path(id, &loss.segment, NOTED), serde_json::to_vec(&loss.sequences)?.into())
        .await
        .map(drop)
}

pub async fn remove_note(store: &Store, id: &str, loss: &Loss) -> Result<()> {
    store.delete(&note_path(id, &loss.segment, ACCEPTED)).await?;
    store.delete(&note_path(id, &loss.segment, NOTED)).await
}

impl RunFolder<'_> {
    /// What the manifest shows to be lost. It reads every segment that the manifest lists, except the `sound` ones.
    async fn unnoted_losses(&self, sound: Sound<'_>) -> Result<Vec<Loss>> {
        let Some((_, manifest)) = self.manifest().await? else { return Ok(Vec::new()) };
        let mut losses = Vec::new();
        // A note knows better than a manifest that was written after the loss.
        let notes = notes(self.store, self.id).await?;
        let is_noted = |entry: &Entry| notes.iter().any(|(noted, _)| noted.segment.path == entry.path);
        for segment in manifest
            .files
            .iter()
            .filter(|entry| records::is_segment(&entry.path) && !is_noted(entry) && !sound(entry))
        {
            let what = fault(self.store, self.id, segment).await?;
            losses.extend(what.map(|what| Loss::of(segment.clone(), what)));
        }
        if !losses.is_empty() {
            // A pack is written before its inputs are deleted, so a listing made now has it.
            let listing = Listing::of(self.store, self.id).await?;
            let is_listed = |name: &str| manifest.entry(&records::path_of(name)).is_some();
            let is_packed = |name: &str| {
                !listing.0.contains_key(name)
                    && listing.0.keys().any(|pack| !is_listed(pack) && pack::may_hold(pack, name))
            };
            losses.retain(|loss| !is_packed(name_of(&loss.segment)));
        }
        Ok(losses)
    }

    /// The losses that nobody has accepted, noted or not.
    pub async fn open_losses(&self) -> Result<Vec<Loss>> {
        let (losses, noted) = (self.unnoted_losses(&|_| false).await?, noted(self.store, self.id).await?);
        Ok(losses.into_iter().chain(noted).filter(|loss| !loss.is_accepted).collect())
    }

    /// Call it before the manifest is replaced or the segments are packed.
    pub async fn note_losses(&self, sound: Sound<'_>) -> Result<()> {
        let (store, id) = (self.store, self.id);
        let Some((manifest_path, _)) = self.manifest().await? else { return Ok(()) };
        let mut losses = self.unnoted_losses(sound).await?;
        if !losses.is_empty() {
            hold::wait_for_removal(store, id).await?;
            losses = self.unnoted_losses(sound).await?;
        }
        for Loss { segment, .. } in losses {
            note(store, id, &segment).await?;
        }
        for (loss, _) in notes(store, id).await?.into_iter().filter(|(_, is_restored)| *is_restored) {
            // It has been restored, and the manifest may list it as it was while altered.
            store.delete(&self.in_store(&manifest_path)).await?;
            remove_note(store, id, &loss).await?;
        }
        Ok(())
    }

    pub async fn accept_losses(&self) -> Result<()> {
        self.note_losses(&|_| false).await?;
        for Loss { segment, .. } in noted(self.store, self.id).await? {
            self.store.put(&note_path(self.id, &segment, ACCEPTED), Default::default()).await?;
        }
        Ok(())
    }
}

impl Loss {
    fn of(segment: Entry, what: &'static str) -> Self {
        Self { segment, what, is_accepted: false, sequences: Sequences::new() }
    }

    /// Of a run that had so many records.
    pub fn unnamed(records: u64, sequences: Sequences) -> Self {
        let segment = Entry { path: layout::RECORDS.into(), size_bytes: records, sha256: None };
        Self { sequences, ..Self::of(segment, LACKS_SOME) }
    }

    /// Why a command will not go on.
    pub fn refusal(&self, id: &str) -> String {
        format!(
            "{id}/{} {}, so new files would hold less than the old; restore it, or accept the loss with `trainmeter rebuild {id} --force`",
            self.segment.path, self.what
        )
    }
}
