//! Makes a run's other files from its records.

mod report_csv;
mod tables;

pub use report_csv::update as update_report;

use crate::access;
use crate::folder::{Folder, Standing};
use crate::records::{Listing, Reading, frames};
use crate::store::{Store, layout};
use anyhow::Result;
use tables::Tables;
use trainmeter_analysis::result::{GapResult, Status};
use trainmeter_analysis::summary::pretty_json;
use trainmeter_analysis::{Fold, Now, Row, Run, RunResult};

const MOST_ROUNDS: usize = 8;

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
pub async fn look(store: &Store, id: &str, listing: Listing, now: Now) -> Result<RunResult> {
    Ok(fold(store, id, listing, now, None).await?.0.result)
}

/// With a folder, it also writes the tables there.
async fn fold(
    store: &Store,
    id: &str,
    mut listing: Listing,
    now: Now,
    mut folder: Option<&mut Folder<'_>>,
) -> Result<(Run, Listing)> {
    fn sink(tables: &mut Option<Tables>) -> impl FnMut(Row<'_>) {
        |row| tables.iter_mut().for_each(|tables| tables.push(&row))
    }
    let mut fold = Fold::default();
    let (mut tables, damage) = loop {
        let (mut tables, mut damage) = (folder.as_ref().map(|_| Tables::new(id)), Vec::new());
        let mut reading = Reading::new(store, id, listing);
        while let Some((path, file)) = reading.next().await? {
            for frame in frames::read(&file) {
                match frame {
                    Ok(batches) => {
                        batches.into_iter().for_each(|batch| fold.push(batch, &mut sink(&mut tables)))
                    }
                    Err(error) => damage.push(format!("{path} is damaged: {error}")),
                }
                if let (Some(folder), Some(tables)) = (&mut folder, &mut tables) {
                    folder.write_all(tables.take_full_parts()?).await?;
                }
                // Agents' batches share our threads.
                tokio::task::yield_now().await;
            }
            folder.iter_mut().for_each(|folder| folder.note(path.clone(), &file));
        }
        listing = reading.listing;
        match fold.again() {
            Some(again) => fold = again,
            None => break (tables, damage),
        }
    };
    let mut run = fold.finish(id, now, &mut sink(&mut tables));
    run.result.namespace = access::owner(store, id).await?;
    if let (Some(folder), Some(tables), false) = (folder, tables, run.result.status == Status::Running) {
        folder.write_all(tables.finish()?).await?;
    }
    let completeness = &mut run.result.completeness;
    completeness.complete &= damage.is_empty();
    completeness.gaps.extend(damage.into_iter().map(|reason| GapResult {
        kind: "records".into(),
        reason,
        ..GapResult::default()
    }));
    Ok((run, listing))
}

/// Writes the result, and for a run that has ended every other file too. The run is then open.
/// With `expect_end` that takes one reading of the records, not two.
pub async fn publish(store: &Store, id: &str, now: Now, mut expect_end: bool) -> Result<Derived> {
    let mut listing = Listing::of(store, id).await?;
    anyhow::ensure!(!listing.is_empty(), "the run {id} has no records");
    let mut round = 0;
    loop {
        // If we die halfway, this makes another replica finish the work.
        store.put(&layout::open_marker(id), Default::default()).await?;
        let mut folder = Folder::open(store, id).await?;
        let run;
        (run, listing) = fold(store, id, listing, now, expect_end.then_some(&mut folder)).await?;
        let has_ended = run.result.status != Status::Running;
        if has_ended && !expect_end {
            expect_end = true;
            continue;
        }
        let result = [(layout::RESULT.to_owned(), pretty_json(&run.result).into_bytes())];
        if has_ended {
            folder.write_all(run.files).await?;
            folder.write_all(result).await?;
            folder.remove_outdated().await?;
            folder.write_manifest().await?;
            update_report(store).await?;
        } else {
            folder.remove_manifest().await?;
            folder.write_all(result).await?;
        }

        // Another replica may have seen an exit that we had not, and we have just overwritten its result.
        let latest = Listing::of(store, id).await?;
        round += 1;
        if !latest.has_edge_beyond(&listing) || round == MOST_ROUNDS {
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

pub async fn is_behind(store: &Store, id: &str) -> Result<bool> {
    Ok(Folder::open(store, id).await?.standing().await? == Standing::Behind)
}

/// Removes the open marker, and returns whether it could stay away.
pub async fn close(store: &Store, id: &str) -> Result<bool> {
    // In this order: a writer stores first and marks second, so one of us sees the other.
    store.delete(&layout::open_marker(id)).await?;
    let is_behind = is_behind(store, id).await;
    if !matches!(is_behind, Ok(false)) {
        store.put(&layout::open_marker(id), Default::default()).await?;
    }
    Ok(!is_behind?)
}

/// All that a collector would do for a run that has ended, for those who work without one.
pub async fn finalise(store: &Store, id: &str, now: Now) -> Result<RunResult> {
    let derived = publish(store, id, now, true).await?;
    if derived.has_ended() {
        close(store, id).await?;
    }
    Ok(derived.result)
}
