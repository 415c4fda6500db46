//! Makes a run's other files from its records.

mod folder;
mod report_csv;
mod tables;

pub use report_csv::update as update_report;

use crate::records::{self, Listing};
use crate::store::{Store, layout};
use anyhow::{Context, Result};
use folder::Folder;
use futures::{StreamExt, stream};
use tables::Tables;
use trainmeter_analysis::result::{GapResult, Status};
use trainmeter_analysis::summary::pretty_json;
use trainmeter_analysis::{Fold, Now, Row, Run, RunResult};

const READS_AT_ONCE: usize = 16;
const MOST_ROUNDS: usize = 4;

pub struct Derived {
    pub result: RunResult,
    pub lead_succeeded: bool,
    /// When a collector last received anything of the run, in Unix seconds.
    pub received_s: f64,
    /// The records that it covers.
    pub listing: Listing,
}

impl Derived {
    pub fn has_ended(&self) -> bool {
        self.result.status != Status::Running
    }
}

/// The run as its records stand. Writes nothing.
pub async fn look(store: &Store, id: &str, listing: &Listing, now: Now) -> Result<Run> {
    fold(store, id, listing, now, None).await
}

/// With a folder, it also writes the tables there.
async fn fold(
    store: &Store,
    id: &str,
    listing: &Listing,
    now: Now,
    mut folder: Option<&mut Folder<'_>>,
) -> Result<Run> {
    let read = |name: String| async move {
        let path = format!("{}/{name}", layout::RECORDS);
        let file = store.get(&format!("{id}/{path}")).await;
        (file.and_then(|file| file.with_context(|| format!("{id}/{path} has vanished"))), path)
    };
    let mut files = stream::iter(listing.0.clone()).map(read).buffered(READS_AT_ONCE);
    let (mut fold, mut damage) = (Fold::default(), Vec::new());
    let mut tables = folder.as_ref().map(|_| Tables::new(id));
    fn sink(tables: &mut Option<Tables>) -> impl FnMut(Row<'_>) {
        |row| tables.iter_mut().for_each(|tables| tables.push(&row))
    }
    while let Some((file, path)) = files.next().await {
        let file = file?;
        match records::decode(&file) {
            Ok(batches) => batches.into_iter().for_each(|batch| fold.push(batch, &mut sink(&mut tables))),
            Err(error) => damage.push(format!("{path} is damaged: {error}")),
        }
        if let (Some(folder), Some(tables)) = (&mut folder, &mut tables) {
            folder.note(path, &file);
            folder.write_all(tables.take_full_parts()?).await?;
        }
    }
    let mut run = fold.finish(id, now, &mut sink(&mut tables));
    if let (Some(folder), Some(tables)) = (folder, tables) {
        folder.write_all(tables.finish()?).await?;
    }
    let completeness = &mut run.result.completeness;
    completeness.complete &= damage.is_empty();
    completeness.gaps.extend(damage.into_iter().map(|reason| GapResult {
        kind: "records".into(),
        reason,
        ..GapResult::default()
    }));
    Ok(run)
}

/// Writes the result, and for a run that has ended every other file too.
/// With `expect_end` that takes one reading of the records, not two.
pub async fn publish(store: &Store, id: &str, now: Now, mut expect_end: bool) -> Result<Derived> {
    let mut listing = Listing::of(store, id).await?;
    anyhow::ensure!(!listing.0.is_empty(), "the run {id} has no records");
    let mut round = 0;
    loop {
        let mut folder = Folder::open(store, id).await?;
        let run = fold(store, id, &listing, now, expect_end.then_some(&mut folder)).await?;
        let has_ended = run.result.status != Status::Running;
        if has_ended && !expect_end {
            expect_end = true;
            continue;
        }
        let result = [(layout::RESULT.to_owned(), pretty_json(&run.result).into_bytes())];
        if has_ended {
            folder.write_all(run.files).await?;
            folder.write_all(result).await?;
            folder.write_manifest().await?;
            update_report(store).await?;
        } else {
            folder.remove_manifest().await?;
            folder.write_all(result).await?;
        }

        // Another replica may have seen an exit that we had not, and we have just overwritten its result.
        let latest = Listing::of(store, id).await?;
        round += 1;
        if latest.edges() == listing.edges() || round == MOST_ROUNDS {
            return Ok(Derived {
                result: run.result,
                lead_succeeded: run.lead_succeeded,
                received_s: run.received_s,
                listing,
            });
        }
        listing = latest;
    }
}
