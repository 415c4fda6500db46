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
/// Followed by a hash that tells one such loss from another.
const UNNAMED: &str = "unnamed-";
const MISSING: &str = "is missing";
const LACKS_SOME: &str = "has lost some of its files";

/// Whether a segment is known to be as this entry says.
type Sound<'a> = &'a (dyn Fn(&Entry) -> bool + Sync);

pub struct Loss {
    /// That of its note, without the ending.
    name: String,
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

async fn fault(store: &Store, id: &str, segment: &Entry) -> Result<Option<&'static str>> {
    Ok(match store.get(&format!("{id}/{}", segment.path)).await? {
        None => Some(MISSING),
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
        let mut loss = Loss { is_accepted, ..Loss::of_note(stem) };
        let mut is_restored = false;
        if stem.starts_with(UNNAMED) {
            loss.sequences = serde_json::from_slice(&file).unwrap_or_default();
        } else {
            loss.segment.sha256 = serde_json::from_slice(&file).ok().and_then(|noted: Entry| noted.sha256);
            let fault = fault(store, id, &loss.segment).await?;
            (loss.what, is_restored) = (fault.unwrap_or_default(), fault.is_none());
        }
        notes.push((loss, is_restored));
    }
    Ok(notes)
}

pub async fn note(store: &Store, id: &str, loss: &Loss) -> Result<()> {
    let content = match loss.name.starts_with(UNNAMED) {
        true => serde_json::to_vec(&loss.sequences)?,
        false => serde_json::to_vec(&loss.segment)?,
    };
    store.create(&loss.note_path(id, NOTED), content.into()).await.map(drop)
}

/// The losses that have a note.
pub async fn noted(store: &Store, id: &str) -> Result<Vec<Loss>> {
    Ok(notes(store, id)
        .await?
        .into_iter()
        .filter_map(|(loss, is_restored)| (!is_restored).then_some(loss))
        .collect())
}

pub async fn remove_note(store: &Store, id: &str, loss: &Loss) -> Result<()> {
    store.delete(&loss.note_path(id, ACCEPTED)).await?;
    store.delete(&loss.note_path(id, NOTED)).await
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
            losses.retain(|loss| !is_packed(&loss.name));
        }
        // A note can be lost too, and its loss still stands.
        let listed = manifest.files.iter().filter(|entry| entry.path.starts_with(layout::LOSSES));
        for name in listed.filter_map(|entry| name_of(entry).strip_suffix(NOTED)) {
            if !notes.iter().map(|(noted, _)| noted).chain(&losses).any(|loss| loss.name == name) {
                losses.push(Loss::of_note(name));
            }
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
        for loss in losses {
            note(store, id, &loss).await?;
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
        for loss in noted(self.store, self.id).await? {
            self.store.put(&loss.note_path(self.id, ACCEPTED), Default::default()).await?;
        }
        Ok(())
    }
}

impl Loss {
    /// The entry may have only the start of the segment's SHA-256.
    pub fn of(segment: Entry, what: &'static str) -> Self {
        Self {
            name: name_of(&segment).into(),
            segment,
            what,
            is_accepted: false,
            sequences: Sequences::new(),
        }
    }

    /// As far as the name of its note tells.
    fn of_note(name: &str) -> Self {
        let (path, what) = match name.starts_with(UNNAMED) {
            true => (layout::RECORDS.into(), LACKS_SOME),
            false => (records::path_of(name), MISSING),
        };
        Self { name: name.into(), ..Self::of(Entry { path, size_bytes: 0, sha256: None }, what) }
    }

    /// Of a run that had so many records, and now lacks some of these.
    pub fn unnamed(records: u64, sequences: Sequences) -> Self {
        let told = if sequences.is_empty() { records.to_string() } else { format!("{sequences:?}") };
        Self { sequences, ..Self::of_note(&format!("{UNNAMED}{:.16}", crate::sha256_of(told.as_bytes()))) }
    }

    fn note_path(&self, id: &str, ending: &str) -> String {
        format!("{id}/{}/{}{ending}", layout::LOSSES, self.name)
    }

    /// Why a command will not go on.
    pub fn refusal(&self, id: &str) -> String {
        format!(
            "{id}/{} {}, so new files would hold less than the old; restore it, or accept the loss with `trainmeter rebuild {id} --force`",
            self.segment.path, self.what
        )
    }
}
