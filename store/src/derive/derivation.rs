//! Takes a run's segments once, and feeds the fold, the tables and the next pack.

use super::checkpoint::Folded;
use super::tables::Tables;
use crate::backend::{Store, layout};
use crate::folder::losses::{self, Loss};
use crate::folder::{Entry, RunFolder};
use crate::owner;
use crate::records::pack::{self, OpenPack};
use crate::records::{self, Content, Inbox, Listing, SegmentReader, frames};
use crate::survey::{Since, Turn};
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::sync::Arc;
use trainmeter_analysis::{Fold, Now, Outline, Run};
use trainmeter_model::{GapKind, GapResult, Row, Status};
use trainmeter_proto::StoredBatch;

/// A seal comes after so many records for each GPU, within these bounds. Fewer would spend the time on
/// checkpoints, and more would leave a reader or a successor too much to fold.
const RECORDS_OF_A_GPU_IN_A_SEAL: usize = 512;
const RECORDS_IN_A_SEAL: (usize, usize) = (1 << 17, 1 << 20);
const MOST_SEGMENTS_IN_A_SEAL: usize = 512;
const MOST_SEGMENT_BYTES_IN_A_SEAL: u64 = 64 << 20;

/// What a derivation writes as it goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Writes {
    Nothing,
    /// The tables' parts.
    Tables,
    /// Also packs and checkpoints, for as long as it has this turn.
    All(Turn),
}

/// What has been folded since the last seal.
pub(super) struct Unsealed {
    pub tables: Tables,
    pub pack: OpenPack,
    pub records: usize,
}

impl Unsealed {
    fn new(id: &str) -> Self {
        Self { tables: Tables::new(id), pack: OpenPack::default(), records: 0 }
    }
}

pub struct Derivation {
    pub(super) store: Store,
    pub(super) id: String,
    pub(super) writes: Writes,
    pub(super) inbox: Arc<Inbox>,
    pub(super) folded: Folded,
    pub(super) unsealed: Unsealed,
    /// Whether the folder may have a manifest, and parts that are not ours.
    pub(super) has_leftovers: bool,
    /// Whether it has all the records of the written result, or their loss has a note.
    pub(super) answers_for_result: bool,
    /// Whether it has fetched any segment lately, which means that others write to the run too.
    pub has_fetched: bool,
    /// The run's namespace, once it has been read.
    namespace: Option<Option<String>>,
}

/// The files of a run's tables, and their sizes.
pub(super) async fn table_sizes(store: &Store, id: &str) -> Result<BTreeMap<String, u64>> {
    let sizes = store.sizes(&format!("{id}/{}", layout::TABLES)).await?.into_iter();
    Ok(sizes.map(|(path, size)| (format!("{}/{path}", layout::TABLES), size)).collect())
}

impl Derivation {
    fn from_zero(store: &Store, id: &str, writes: Writes, inbox: Arc<Inbox>) -> Self {
        Self {
            store: store.clone(),
            id: id.into(),
            writes,
            inbox,
            folded: Folded::default(),
            unsealed: Unsealed::new(id),
            has_leftovers: true,
            answers_for_result: false,
            has_fetched: false,
            namespace: None,
        }
    }

    /// Starts from the run's checkpoint, if all that it stands for is still there. Returns a listing to go on with.
    pub async fn resume(
        store: &Store,
        id: &str,
        writes: Writes,
        inbox: Arc<Inbox>,
    ) -> Result<(Self, Listing)> {
        // In this order, so that the listing has every pack that the checkpoint names.
        let (checkpoint, listing) = (Folded::load(store, id).await, Listing::of(store, id).await?);
        let mut derivation = Self::from_zero(store, id, writes, inbox);
        if let Some(folded) = checkpoint
            && folded.segments.0.iter().all(|(name, size)| listing.0.get(name) == Some(size))
            && (writes == Writes::Nothing
                || folded.parts.is_empty()
                || folded.has_its_parts(&table_sizes(store, id).await?))
        {
            derivation.folded = folded;
        }
        Ok((derivation, listing))
    }

    pub(super) fn start_again(&mut self, fold: Fold) {
        (self.folded, self.unsealed) = (Folded { fold, ..Folded::default() }, Unsealed::new(&self.id));
        (self.has_leftovers, self.answers_for_result) = (true, false);
    }

    pub fn writes(&self) -> Writes {
        self.writes
    }

    /// For a worker that has lost its turn. What it has folded still serves readers.
    pub fn stop_writing(&mut self) {
        (self.writes, self.unsealed) = (Writes::Nothing, Unsealed::new(&self.id));
    }

    pub fn outline(&self, now: Now) -> Outline {
        self.folded.fold.outline(now)
    }

    /// The segments that it has read.
    pub fn segments(&self) -> &Listing {
        &self.folded.segments
    }

    /// Whether folding all that it has read again would take only a moment.
    pub fn is_small(&self) -> bool {
        // Samples that hardly change take almost no room.
        self.segments().is_small() && self.folded.fold.record_count() < RECORDS_IN_A_SEAL.0 as u64
    }

    /// Whether records wait for others, which may be in a segment with an old name.
    pub fn is_waiting(&self) -> bool {
        self.folded.fold.is_waiting()
    }

    /// When the oldest segment that is not yet sealed was written.
    pub fn unsealed_since_s(&self) -> Option<f64> {
        self.unsealed.pack.inputs.iter().min().map(|name| records::written_unix_s(name))
    }

    /// Whether a segment that it has read is gone, other than into a pack. Then it no longer stands for the run.
    pub fn is_outdated(&self, listing: &Listing, since: Since) -> bool {
        listing.gone(self.segments()).any(|name| since.covers(name))
    }

    /// Reads the segments that are new to it. With `may_seal`, it seals whenever enough has come together.
    pub async fn read(&mut self, listing: &Listing, since: Since, may_seal: bool) -> Result<()> {
        let (store, id, inbox) = (self.store.clone(), self.id.clone(), self.inbox.clone());
        let is_gone = |name: &&String| since.covers(name) && !listing.0.contains_key(*name);
        let packed_by_others = Vec::from_iter(self.segments().0.keys().filter(is_gone).cloned());
        let mut reader = SegmentReader::new(&store, &id, &inbox, listing);
        while let Some((name, content)) = reader.next(self.segments()).await? {
            self.take(name, content).await?;
            if may_seal && self.is_full() {
                self.seal_if_ours().await?;
            }
        }
        packed_by_others.iter().for_each(|name| self.forget(name));
        Ok(())
    }

    /// Reads all records again if some were waited for in vain or put on an odd clock, now that it knows better.
    pub async fn read_again(&mut self) -> Result<()> {
        let Some(fold) = self.folded.fold.again() else { return Ok(()) };
        self.start_again(fold);
        self.read(&Listing::of(&self.store, &self.id).await?, Since::START, true).await
    }

    fn forget(&mut self, segment: &str) {
        self.folded.segments.0.remove(segment);
        self.folded.sha256s.remove(segment);
    }

    async fn take(&mut self, name: String, content: Content) -> Result<()> {
        let (packs, mut is_sound) = (matches!(self.writes, Writes::All(_)) && pack::level(&name) == 0, true);
        let size_bytes = match content {
            Content::Batches(batches, size_bytes) => {
                for stored in batches {
                    self.push(stored, packs).await?;
                }
                size_bytes
            }
            Content::File(file) => {
                for stored in frames::read(&file) {
                    match stored {
                        Ok(stored) => self.push(stored, packs).await?,
                        Err(error) => {
                            self.folded
                                .damage
                                .insert(format!("{} is damaged: {error}", records::path_of(&name)));
                            is_sound = false;
                        }
                    }
                }
                if self.writes != Writes::Nothing {
                    let sha256 = crate::sha256_of(&file);
                    // A run that goes on has no manifest that would show it.
                    if let Some(promised) =
                        pack::promised_sha256(&name).filter(|promised| !sha256.starts_with(promised))
                    {
                        let entry = Entry {
                            path: records::path_of(&name),
                            size_bytes: 0,
                            sha256: Some(promised.into()),
                        };
                        losses::note(&self.store, &self.id, &Loss::of(entry, "is altered")).await?;
                    }
                    self.folded.sha256s.insert(name.clone(), sha256);
                }
                self.has_fetched = true;
                file.len() as u64
            }
        };
        // A damaged segment stays as it is.
        if packs && is_sound {
            self.unsealed.pack.inputs.push(name.clone());
            self.unsealed.pack.input_bytes += size_bytes;
        }
        self.folded.segments.0.insert(name, size_bytes);
        Ok(())
    }

    async fn push(&mut self, stored: StoredBatch, packs: bool) -> Result<()> {
        let Unsealed { tables, pack, records } = &mut self.unsealed;
        if packs {
            pack.push(&stored)?;
        }
        if self.writes == Writes::Nothing {
            self.folded.fold.push(stored, &mut |_| {});
        } else {
            *records += stored.batch.as_ref().map_or(0, |batch| batch.records.len());
            self.folded.fold.push(stored, &mut |row| tables.push(&row));
        }
        // Agents' batches share our threads.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    fn is_full(&self) -> bool {
        let (Unsealed { pack, records, .. }, (least, most)) = (&self.unsealed, RECORDS_IN_A_SEAL);
        *records >= (self.folded.fold.gpu_count() * RECORDS_OF_A_GPU_IN_A_SEAL).clamp(least, most)
            || pack.inputs.len() >= MOST_SEGMENTS_IN_A_SEAL
            || pack.input_bytes >= MOST_SEGMENT_BYTES_IN_A_SEAL
    }

    /// Marks the run as open, notes what its manifest shows to be lost, and opens its folder for writing.
    pub(super) async fn open_folder<'a>(&self, store: &'a Store, id: &'a str) -> Result<RunFolder<'a>> {
        // If we die halfway, this makes another replica finish the work.
        store.put(&layout::open_marker(id), Default::default()).await?;
        let mut folder = RunFolder::open(store, id).await?;
        let own = |entry: &Entry| self.folded.segment_entry(entry.path.rsplit('/').next()?);
        folder.note_losses(&|entry| own(entry).as_ref() == Some(entry)).await?;
        self.folded.parts.iter().for_each(|part| folder.note_entry(part.clone()));
        Ok(folder)
    }

    /// For when no survey has just shown the turn to be ours.
    pub(super) async fn seal_if_ours(&mut self) -> Result<()> {
        if let Writes::All(turn) = self.writes {
            ensure!(turn.is_held(&self.store, &self.id).await?, TurnLost);
        }
        self.seal().await
    }

    /// Writes the rows so far as parts of the tables. A worker then also replaces the segments by a pack, and
    /// leaves a checkpoint.
    pub async fn seal(&mut self) -> Result<()> {
        let (store, id) = (&self.store.clone(), &self.id.clone());
        if std::mem::take(&mut self.has_leftovers) {
            let mut folder = self.open_folder(store, id).await?;
            if self.writes != Writes::Tables {
                folder.remove_manifest().await?;
                folder.remove_stray_parts(table_sizes(store, id).await?.into_keys()).await?;
            }
        }
        let Unsealed { tables, pack, .. } = std::mem::replace(&mut self.unsealed, Unsealed::new(id));
        for (table, content) in tokio::task::spawn_blocking(|| tables.into_files(|_| false)).await?? {
            let sha256 = crate::sha256_of(&content);
            let path = layout::part(table, self.folded.part_count(table), Some(&sha256));
            let size_bytes = content.len() as u64;
            store.put(&format!("{id}/{path}"), content.into()).await?;
            self.folded.parts.push(Entry { path, size_bytes, sha256: Some(sha256) });
        }
        if self.writes == Writes::Tables {
            return Ok(());
        }
        let inputs = self.write_pack(pack).await?;
        let folded = self.folded.clone();
        let checkpoint = tokio::task::spawn_blocking(move || folded.encode()).await??;
        store.put(&format!("{id}/{}", layout::CHECKPOINT), checkpoint.into()).await?;
        store.delete_all(inputs).await
    }

    /// Returns the paths in the store of the segments that can now be deleted.
    pub(super) async fn write_pack(&mut self, pack: OpenPack) -> Result<Vec<String>> {
        let Some(pack) = tokio::task::spawn_blocking(|| pack.finish()).await?? else { return Ok(Vec::new()) };
        pack.inputs.iter().for_each(|name| self.forget(name));
        self.folded.segments.0.insert(pack.name.clone(), pack.content.len() as u64);
        self.folded.sha256s.insert(pack.name.clone(), pack.sha256);
        let in_store = |name: &String| format!("{}/{}", self.id, records::path_of(name));
        self.store.put(&in_store(&pack.name), pack.content.into()).await?;
        Ok(pack.inputs.iter().map(in_store).collect())
    }

    /// The run as the records that it has read make it. `sink` gets the rows that the fold still holds back.
    pub async fn run(&mut self, now: Now, sink: &mut (dyn FnMut(Row<'_>) + Send)) -> Result<Run> {
        let mut run = self.folded.fold.clone().finish(&self.id, now, sink);
        let (has_ended, mut damage) = (run.result.status != Status::Running, self.folded.damage.clone());
        if self.namespace.is_none() || has_ended {
            self.namespace = Some(owner::of(&self.store, &self.id).await?);
        }
        run.result.namespace = self.namespace.clone().flatten();
        if has_ended {
            let lost = losses::noted(&self.store, &self.id).await?.into_iter();
            damage.extend(
                lost.filter(|loss| !self.is_restored(loss))
                    .map(|loss| format!("{} {}", loss.segment.path, loss.what)),
            );
        }
        let completeness = &mut run.result.completeness;
        completeness.complete &= damage.is_empty();
        completeness.gaps.extend(damage.into_iter().map(|reason| GapResult {
            kind: GapKind::Records,
            reason,
            ..GapResult::default()
        }));
        Ok(run)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("another worker has taken the run over")]
pub struct TurnLost;
