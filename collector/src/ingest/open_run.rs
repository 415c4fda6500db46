//! What a collector keeps in mind about one run, to spare the store requests.

use super::commit::{Committer, Tally};
use crate::catalog::{self, Stored};
use crate::derive::{self, Derived};
use crate::records::Listing;
use crate::store::{Store, layout};
use anyhow::Result;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use tokio::sync::{Mutex, OnceCell, watch};
use trainmeter_analysis::RunResult;
use trainmeter_analysis::result::Status;
use trainmeter_proto::Batch;

const LIVE_RESULT_INTERVAL: Duration = Duration::from_secs(30);
/// A live result may take this small a share of our time, however long the run.
const LIVE_RESULT_DUTY: u32 = 500;

pub struct OpenRun {
    pub id: String,
    pub committer: Committer,
    store: Store,
    prepared: OnceCell<()>,
    has_ended: AtomicBool,
    lead_succeeded: AtomicBool,
    /// Held while deriving, so that agents that end together share the work.
    latest: Mutex<Option<Latest>>,
    opened: Instant,
}

struct Latest {
    derived: Derived,
    /// What we had stored when it was begun.
    covers: Tally,
    refresh_at: Instant,
}

impl OpenRun {
    pub fn new(
        store: Store,
        id: &str,
        patience: Duration,
        lease: Duration,
        closing: watch::Receiver<bool>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id: id.into(),
            committer: Committer::spawn(store.clone(), id.into(), patience, lease, closing),
            store,
            prepared: OnceCell::new(),
            has_ended: AtomicBool::new(false),
            lead_succeeded: AtomicBool::new(false),
            latest: Mutex::new(None),
            opened: Instant::now(),
        })
    }

    pub fn lead_has_succeeded(&self) -> bool {
        self.lead_succeeded.load(Ordering::Relaxed)
    }

    /// Readies the run for a batch, and returns a warning for its agent if there is one.
    pub async fn admit(&self, batch: &Batch) -> Result<Option<String>> {
        self.prepared.get_or_try_init(|| self.prepare()).await?;
        if batch.records[0].sequence != 1 {
            return Ok(None);
        }
        self.lead_succeeded.store(false, Ordering::Relaxed);
        let reopens = self.has_ended.swap(false, Ordering::Relaxed);
        let warning = || {
            format!(
                "the run {} had already ended, and this is a new attempt of it; for a separate run, pass another --run-id",
                self.id
            )
        };
        Ok(reopens.then(warning))
    }

    async fn prepare(&self) -> Result<()> {
        let stored = catalog::stored(&self.store, &self.id).await?;
        let has_ended = matches!(stored, Some(Stored::Ours(result)) if result.status != Status::Running);
        self.has_ended.store(has_ended, Ordering::Relaxed);
        Ok(())
    }

    async fn refresh<'a>(
        &self,
        latest: &'a mut Option<Latest>,
        lease: Duration,
        expect_end: bool,
    ) -> Result<&'a Latest> {
        let (began, covers) = (Instant::now(), self.committer.tally());
        let derived = derive::publish(&self.store, &self.id, crate::now(lease), expect_end).await?;
        if self.committer.tally().edges == covers.edges {
            self.has_ended.store(derived.has_ended(), Ordering::Relaxed);
            self.lead_succeeded.store(derived.lead_succeeded, Ordering::Relaxed);
        }
        if latest.as_ref().map(|latest| latest.derived.result.status) != Some(derived.result.status) {
            tracing::info!("{}: {}", self.id, derived.result.status);
        }
        Ok(latest.insert(Latest {
            derived,
            covers,
            refresh_at: began + LIVE_RESULT_INTERVAL.max(began.elapsed() * LIVE_RESULT_DUTY),
        }))
    }

    /// The result with all that this collector has stored.
    pub async fn derive(&self, lease: Duration) -> Result<RunResult> {
        let wanted = self.committer.tally().segments;
        let mut latest = self.latest.lock().await;
        if let Some(latest) = latest.as_ref().filter(|latest| wanted > 0 && latest.covers.segments >= wanted)
        {
            return Ok(latest.derived.result.clone());
        }
        Ok(self.refresh(&mut latest, lease, true).await?.derived.result.clone())
    }

    /// Removes the open marker if the run has ended and its files cover every record.
    pub async fn close_if_current(&self) -> Result<bool> {
        let latest = self.latest.lock().await;
        let Some(Latest { derived, .. }) = latest.as_ref().filter(|latest| latest.derived.has_ended()) else {
            return Ok(false);
        };
        let is_current = Listing::of(&self.store, &self.id).await? == derived.listing;
        if is_current {
            self.store.delete(&layout::open_marker(&self.id)).await?;
        }
        Ok(is_current)
    }

    /// One sweep's care. Returns whether the run needs no more.
    pub async fn tend(&self, lease: Duration) -> Result<bool> {
        if self.close_if_current().await? {
            return Ok(true);
        }
        let mut latest = self.latest.lock().await;
        let is_due = match latest.as_ref() {
            None if Listing::of(&self.store, &self.id).await?.0.is_empty() => {
                // An id was claimed and nothing came of it, or the run was deleted.
                let is_abandoned = self.opened.elapsed() > lease;
                if is_abandoned {
                    self.store.delete(&layout::open_marker(&self.id)).await?;
                }
                return Ok(is_abandoned);
            }
            None => true,
            Some(Latest { derived, covers, refresh_at }) => {
                let stored = self.committer.tally();
                // Another replica may have heard it since; the records will tell.
                let silence_s = crate::now(lease).unix_s - stored.last_unix_s.max(derived.received_s);
                let wants_live_result = stored.segments != covers.segments && *refresh_at <= Instant::now();
                derived.has_ended()
                    || silence_s > lease.as_secs_f64()
                    || stored.edges != covers.edges
                    || wants_live_result
            }
        };
        if is_due && let Err(error) = self.refresh(&mut latest, lease, false).await {
            // It may have been deleted, which the next sweep then finds.
            *latest = None;
            return Err(error);
        }
        Ok(false)
    }
}
