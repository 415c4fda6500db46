//! What is done to runs that have ended: copying, checking, rebuilding and removing them.

mod copy;
mod remove;
mod verify;

pub use copy::{Copied, Transfer, check_distinct};
pub use remove::{Removed, remove};
pub use verify::{Problem, Verification, rebuild, verify};

use crate::backend::Store;
use crate::folder::RunFolder;
use crate::records::Listing;
use crate::result_file::{self, Stored};
use crate::{catalog, index};
use anyhow::Result;
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{Instant, timeout};
use trainmeter_model::{Lease, RunSummary, Status};

pub use crate::report_csv::update as update_report;

/// For runs that ended where no collector with an archive saw it.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(6 * 3600);

/// How long ago a run ended, or for a saved log, was stored.
pub async fn age(store: &Store, run: &RunSummary) -> Result<Duration> {
    let ended_s = match run.ended_unix_s() {
        Some(ended_s) => ended_s,
        None => Listing::of(store, &run.id).await?.newest_unix_s(),
    };
    Ok(Duration::try_from_secs_f64(crate::now_unix_s() - ended_s).unwrap_or_default())
}

pub async fn size_bytes(store: &Store, id: &str) -> Result<u64> {
    Ok(store.sizes(id).await?.values().sum())
}

/// Copies each run that it is told of, and those that the archive lacks, until that has worked.
pub fn keep_copying(from: Store, to: Store, lease_length: Duration) -> UnboundedSender<String> {
    let lease = Lease::Of(lease_length);
    let (finished, mut arrivals) = unbounded_channel();
    tokio::spawn(async move {
        let transfer = Transfer { from: &from, to: &to, lease, moves: false, progress: &|_| {} };
        let (mut waiting, mut catch_up_at, mut report_is_due) = (BTreeSet::new(), Instant::now(), false);
        loop {
            if catch_up_at <= Instant::now() {
                match not_yet_copied(&from, &to).await {
                    Ok(ids) => (waiting, catch_up_at) = (&waiting | &ids, Instant::now() + CATCH_UP_INTERVAL),
                    Err(error) => tracing::warn!("cannot compare the store with the archive: {error:#}"),
                }
            }
            for id in std::mem::take(&mut waiting) {
                // One that has been reopened or removed since needs no copy now.
                let outcome = match catalog::look_up(&from, &id, lease).await {
                    Ok(Some(run)) if run.status != Status::Running => transfer.run(&id).await,
                    Ok(_) => continue,
                    Err(error) => Err(error),
                };
                match outcome {
                    Ok(_) => tracing::info!("{id}: archived to {to}"),
                    Err(error) => {
                        tracing::warn!("cannot archive {id}, and will try again: {error:#}");
                        waiting.insert(id);
                    }
                }
                report_is_due = true;
            }
            report_is_due = report_is_due && update_report(&to).await.is_err();
            match timeout(lease_length, arrivals.recv()).await {
                Ok(None) => return,
                arrived => waiting.extend(arrived.ok().flatten()),
            }
            waiting.extend(std::iter::from_fn(|| arrivals.try_recv().ok()));
        }
    });
    finished
}

async fn not_yet_copied(from: &Store, to: &Store) -> Result<BTreeSet<String>> {
    let mut ids = BTreeSet::new();
    let mut ended = Vec::new();
    index::each_ended(from, false, |run| ended.push((run.id, run.ended_at, run.records))).await?;
    for (id, ended_at, records) in ended {
        let covers_it = matches!(result_file::stored(to, &id).await?, Some(Stored::Ours(copy))
            if (&copy.ended_at, copy.completeness.records) == (&ended_at, records));
        if !covers_it || RunFolder::open(to, &id).await?.manifest().await?.is_none() {
            ids.insert(id);
        }
    }
    Ok(ids)
}
