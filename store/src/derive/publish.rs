//! Writes what a derivation has found: a live result, or all the files of a run that has ended.

use super::derivation::{Derivation, Writes, table_sizes};
use super::tables::Tables;
use crate::backend::layout;
use crate::folder::{RunFolder, losses};
use crate::records::Listing;
use crate::survey::{Since, Survey};
use anyhow::{Result, ensure};
use std::sync::Arc;
use trainmeter_analysis::{Fold, Now, Run};
use trainmeter_model::{RunResult, Status};
use trainmeter_render::report;

const MOST_ROUNDS: usize = 8;
const GPUS_OF_A_WIDE_RUN: usize = 2048;
/// When a small run has ended, less than this is not worth a pack.
const LEAST_LAST_PACK_BYTES: u64 = 256 << 10;

impl Derivation {
    /// Writes the result of a run that goes on.
    ///
    /// `tag` is that of the result that we last wrote, and becomes that of the new one. While the survey shows it,
    /// nobody else has written there, and the folder need not be looked at.
    pub async fn publish(
        &mut self,
        survey: &Survey,
        tag: &mut Option<String>,
        now: Now,
    ) -> Result<RunResult> {
        let (store, id) = (&self.store.clone(), &self.id.clone());
        let result = Arc::new(self.run(now, &mut |_| {}).await?.result);
        let mut path = layout::RESULT.to_owned();
        if tag.is_none() || *tag != survey.result_tag || !self.answers_for_result {
            let mut folder = self.open_folder(store, id).await?;
            self.answer_for_result(&folder).await?;
            folder.remove_manifest().await?;
            path = folder.result_path();
        }
        *tag = store.put_json(&format!("{id}/{path}"), &result).await?.tag;
        Ok(Arc::unwrap_or_clone(result))
    }

    /// Reads all that is left, and writes every file of the run, or only its result if it has not ended.
    /// The run is then open.
    pub async fn conclude(&mut self, now: Now) -> Result<RunResult> {
        let (store, id) = (&self.store.clone(), &self.id.clone());
        let mut listing = Listing::of(store, id).await?;
        if self.is_outdated(&listing, Since::START) && !listing.is_empty() {
            listing = self.account_for_gone_segments(false).await?;
        }
        let mut round = 0;
        loop {
            round += 1;
            ensure!(!listing.is_empty(), "the run {id} has no records");
            if self.is_outdated(&listing, Since::START) {
                self.start_again(Fold::default());
            }
            let result = self.write_files(&listing, now).await?;

            // Another replica may have seen an exit that we had not, and we have just overwritten its result.
            listing = Listing::of(store, id).await?;
            if self.is_outdated(&listing, Since::START) && round < MOST_ROUNDS {
                listing = self.account_for_gone_segments(true).await?;
                ensure!(!listing.is_empty(), "the run {id} has been deleted");
            // While a large run's agents come and go, its worker sees to that.
            } else if !listing.has_edge_beyond(self.segments()) || round >= MOST_ROUNDS || !self.is_small() {
                return Ok(result);
            }
        }
    }

    /// A small run is folded once more from its files, so that those come out as `rebuild` makes them.
    async fn start_small_run_again(&mut self) -> Result<Listing> {
        let (store, id) = (&self.store.clone(), &self.id.clone());
        if self.unsealed.pack.input_bytes >= LEAST_LAST_PACK_BYTES {
            RunFolder::open(store, id).await?.remove_manifest().await?;
            let pack = std::mem::take(&mut self.unsealed.pack);
            store.delete_all(self.write_pack(pack).await?).await?;
        }
        self.inbox.set_open(false);
        self.writes = Writes::Tables;
        self.start_again(Fold::default());
        Listing::of(store, id).await
    }

    async fn write_files(&mut self, listing: &Listing, now: Now) -> Result<RunResult> {
        let (store, id) = (&self.store.clone(), &self.id.clone());
        let (is_small, tables) = (listing.is_small() && self.is_small(), table_sizes(store, id).await?);
        // This notes losses, which the result must name.
        let mut folder = self.open_folder(store, id).await?;
        if !self.folded.has_its_parts(&tables) {
            self.start_again(Fold::default());
        }
        let listing = &match is_small && !self.segments().is_empty() {
            true => self.start_small_run_again().await?,
            false => listing.clone(),
        };
        if is_small {
            self.writes = Writes::Tables;
        }
        let is_from_zero = self.segments().is_empty();
        self.read(listing, Since::START, true).await?;
        // Holes alone change only the order in which records count, which is not worth a large run's history.
        if is_from_zero || self.folded.fold.has_missed_records() || self.folded.fold.has_an_odd_clock() {
            self.read_again().await?;
        }
        self.answer_for_result(&folder).await?;

        let is_worker = matches!(self.writes, Writes::All(_));
        // A wide run's result and its seal each take tens of megabytes, so they do not overlap.
        let is_wide = self.folded.fold.gpu_count() >= GPUS_OF_A_WIDE_RUN;
        if is_worker && is_wide && self.unsealed.records > 0 && self.outline(now).has_ended {
            self.seal_if_ours().await?;
        }
        let mut last_rows = if is_worker { Tables::new(id) } else { self.unsealed.tables.clone() };
        let Run { result, details, files, .. } = self.run(now, &mut |row| last_rows.push(&row)).await?;
        let (has_ended, result) = (result.status != Status::Running, Arc::new(result));
        // Any other large run's result need not wait for its last seal.
        if is_worker || !has_ended {
            folder.remove_manifest().await?;
            store.put_json(&format!("{id}/{}", folder.result_path()), &result).await?;
        }
        if !has_ended {
            // A worker may be writing parts with the same rows.
            let own = self.folded.parts.iter().filter(|part| !is_worker && !tables.contains_key(&part.path));
            return store
                .delete_all(own.map(|part| format!("{id}/{}", part.path)).collect())
                .await
                .map(|()| Arc::unwrap_or_clone(result));
        }
        if is_worker && self.unsealed.records > 0 {
            self.seal_if_ours().await?;
        }

        // Anew, since a seal takes a while, and the parts may be others by now.
        let mut folder = RunFolder::open(store, id).await?;
        self.folded.parts.iter().for_each(|part| folder.note_entry(part.clone()));
        self.segments()
            .0
            .keys()
            .filter_map(|name| self.folded.segment_entry(name))
            .for_each(|entry| folder.note_entry(entry));
        let last_parts = last_rows.into_files(|table| self.folded.part_count(table) == 0)?.into_iter();
        let last_parts =
            last_parts.map(|(table, file)| (layout::part(table, self.folded.part_count(table), None), file));
        let report = [
            (layout::REPORT_PAGE.to_owned(), report::render(&result, &details).into_bytes()),
            (layout::DETAILS.to_owned(), serde_json::to_vec(&details)?),
        ];
        folder.write_all(Vec::from_iter(last_parts.chain(files).chain(report))).await?;
        folder.write_result(&result).await?;
        folder.remove_outdated().await?;
        // Parts that have come since we resumed are a worker's, whose checkpoint needs them.
        let strays = if is_from_zero { table_sizes(store, id).await? } else { tables };
        folder.remove_stray_parts(strays.into_keys()).await?;
        if is_small {
            store.delete(&format!("{id}/{}", layout::CHECKPOINT)).await?;
        }
        for loss in losses::noted(store, id).await?.iter().filter(|loss| self.is_restored(loss)) {
            folder.remove_manifest().await?;
            losses::remove_note(store, id, loss).await?;
        }
        store.stamp(id, true).await?;
        folder.write_manifest().await?;
        self.has_leftovers = true;
        Ok(Arc::unwrap_or_clone(result))
    }
}
