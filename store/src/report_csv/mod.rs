//! Keeps `report.csv` up to date, while others do the same and nobody has a lock.
//!
//! A writer reads the file again after writing, and so finds out if it was written over until then. In a small
//! store it writes all rows, so what it has written over is not lost either. In a large store it changes only some,
//! and leaves a note of which. A writer that finds a note that is newer than its own reading may have written over
//! those rows, and makes them again.

mod sheet;

use crate::backend::{Readers, Store, layout};
use crate::index;
use crate::result_file::{self, Stored};
use anyhow::{Context, Result};
use bytes::Bytes;
use sheet::{ReportCsv, is_ours};
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::{RunSummary, Status};

const MOST_ROUNDS: usize = 32;
/// About a thousand runs.
const LARGE_BYTES: usize = 128 << 10;
/// No writer takes this long.
const NOTE_LIFE_S: f64 = 600.0;

/// Whether an update takes long enough to be noticed.
pub async fn is_large(store: &Store) -> Result<bool> {
    Ok(store.size(layout::REPORT).await? >= Some(LARGE_BYTES as u64))
}

/// Makes every row anew.
pub async fn update(store: &Store) -> Result<()> {
    for _ in 0..MOST_ROUNDS {
        let existing = store.get(layout::REPORT).await?;
        let (report, readers) = whole_report(store).await?;
        let was_large = existing.as_ref().is_some_and(|existing| existing.len() >= LARGE_BYTES);
        match existing {
            Some(existing) if existing == report => break,
            Some(existing) if !is_ours(&existing) => preserve(store, existing).await?,
            _ => {}
        }
        let is_large = was_large || report.len() >= LARGE_BYTES;
        store.only_for(readers).put(layout::REPORT, report).await.context("cannot write report.csv")?;
        if is_large {
            leave_note(store, &BTreeSet::new()).await?;
        }
    }
    Ok(())
}

/// It also returns who may read all its runs.
async fn whole_report(store: &Store) -> Result<(Bytes, Readers)> {
    // A bucket has no private runs, so it is spared a listing.
    let ids = if store.is_bucket() { Vec::new() } else { result_file::run_folders(store, &[]).await? };
    let listed = store.readers_if_listed(&ids).await?;
    let (mut report, mut readers) = (ReportCsv::default(), Readers::Everybody);
    index::each_ended(store, true, |run| {
        let own = ids
            .binary_search(&run.id)
            .map_or(store.is_bucket().then_some(Readers::Everybody), |place| listed[place]);
        if let Some(own) = own {
            report.add(&run);
            readers = readers.and(own);
        }
    })
    .await?;
    Ok((report.render()?.into(), readers))
}

/// After these runs have ended or changed. In a large store, no other run is looked at.
pub async fn update_rows(store: &Store, mut ids: BTreeSet<String>) -> Result<()> {
    if !is_large(store).await? {
        return update(store).await;
    }
    let (mut notes, mut written) = (live_notes(store).await?, None);
    for round in 0..MOST_ROUNDS {
        let existing = store.get(layout::REPORT).await?.unwrap_or_default();
        let readers_of_old_rows = store.readers(layout::REPORT).await?;
        if written.as_ref() == Some(&existing) {
            break;
        }
        if existing.len() < LARGE_BYTES || !is_ours(&existing) {
            return update(store).await;
        }
        let (runs, readers) = summaries(store, &ids).await?;
        let report = Bytes::from(sheet::with_rows(&existing, &runs)?);
        if report == existing {
            // Rows that are there at once may be from a writer that was cut off before it had read the notes.
            return if round == 0 { update(store).await } else { Ok(()) };
        }
        let readers = readers.and(readers_of_old_rows);
        store
            .only_for(readers)
            .put(layout::REPORT, report.clone())
            .await
            .context("cannot write report.csv")?;
        notes.insert(leave_note(store, &ids).await?);
        written = Some(report);
        for name in live_notes(store).await?.into_iter().filter(|name| notes.insert(name.clone())) {
            let note = store.get(&format!("{}/{name}", layout::REPORT_NOTES)).await?.unwrap_or_default();
            if note.is_empty() {
                return update(store).await;
            }
            let named = String::from_utf8_lossy(&note);
            ids.extend(
                named
                    .lines()
                    .filter(|id| trainmeter_proto::names::check_run_id(id).is_ok())
                    .map(str::to_owned),
            );
            written = None;
        }
    }
    Ok(())
}

/// A run that has not ended, is gone or is too private has none. It also returns who may read all the others.
async fn summaries(
    store: &Store,
    ids: &BTreeSet<String>,
) -> Result<(BTreeMap<String, Option<RunSummary>>, Readers)> {
    let (mut runs, mut readers) = (BTreeMap::new(), Readers::Everybody);
    for id in ids {
        let stored = result_file::stored(store, id).await;
        let summary = match (stored, store.readers_if_listed(std::slice::from_ref(id)).await?[0]) {
            (Ok(Some(Stored::Ours(result))), Some(own)) if result.status != Status::Running => {
                readers = readers.and(own);
                Some(RunSummary { id: id.clone(), ..RunSummary::of(&result) })
            }
            (Ok(_), _) => None,
            // Another user's run may be closed to us.
            (Err(error), _) if store.is_lasting(&error) => continue,
            (Err(error), _) => return Err(error),
        };
        runs.insert(id.clone(), summary);
    }
    Ok((runs, readers))
}

/// No ids stand for all. Returns the note's name.
async fn leave_note(store: &Store, ids: &BTreeSet<String>) -> Result<String> {
    let name = format!("{:.0}-{}", crate::now_unix_s(), crate::random_word(8));
    let note = String::from_iter(ids.iter().map(|id| format!("{id}\n")));
    store.put(&format!("{}/{name}", layout::REPORT_NOTES), note.into()).await.map(|()| name)
}

/// The names of the notes. It deletes the old ones.
async fn live_notes(store: &Store) -> Result<BTreeSet<String>> {
    let is_live = |name: &String| {
        let written_s = name.split('-').next().and_then(|time| time.parse::<f64>().ok());
        written_s.is_some_and(|written_s| crate::now_unix_s() - written_s < NOTE_LIFE_S)
    };
    let (live, old): (BTreeSet<_>, _) =
        store.files(layout::REPORT_NOTES).await?.into_iter().partition(is_live);
    // In a folder like /tmp, only their writer can.
    let _ =
        store.delete_all(old.iter().map(|name| format!("{}/{name}", layout::REPORT_NOTES)).collect()).await;
    Ok(live)
}

/// Copies a foreign report to the first free name, unless it is already there.
async fn preserve(store: &Store, report: Bytes) -> Result<()> {
    let (store, mut path) =
        (store.only_for(store.readers(layout::REPORT).await?), "report.kubebench.csv".to_owned());
    for number in 2.. {
        if store.create(&path, report.clone()).await?
            || store.get_if_open(&path).await?.as_ref() == Some(&report)
        {
            break;
        }
        path = format!("report.kubebench.{number}.csv");
    }
    Ok(())
}
