//! What all the workers of one collector share.

use super::folds::Folds;
use crate::outlets::Outlets;
use crate::settings::Settings;
use anyhow::Result;
use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Semaphore, SemaphorePermit};
use trainmeter_model::Lease;
use trainmeter_store::backend::Store;
use trainmeter_store::{locked, report_csv};

const TAKEOVERS_AT_ONCE: usize = 8;

pub struct Crew {
    pub store: Store,
    pub settings: Settings,
    pub folds: Folds,
    pub outlets: OnceLock<Outlets>,
    /// Since when agents have had a way to be heard.
    listening_since: Mutex<Option<Instant>>,
    takeovers: Semaphore,
    /// The runs that wait for their rows in `report.csv`, and the turn to write it.
    unreported: (Mutex<BTreeSet<String>>, tokio::sync::Mutex<()>),
    finished: OnceLock<UnboundedSender<String>>,
}

impl Crew {
    pub fn new(store: Store, settings: Settings) -> Self {
        Self {
            store,
            settings,
            folds: Folds::default(),
            outlets: OnceLock::new(),
            listening_since: Mutex::new(Some(Instant::now())),
            takeovers: Semaphore::new(TAKEOVERS_AT_ONCE),
            unreported: Default::default(),
            finished: OnceLock::new(),
        }
    }

    pub fn tick(&self) -> Duration {
        if self.store.is_bucket() { self.settings.tick() } else { self.settings.short_tick() }
    }

    /// No agent talks to this collector.
    pub fn never_listen(&self) {
        locked(&self.listening_since, Option::take);
    }

    pub fn note_outage(&self) {
        locked(&self.listening_since, |since| since.iter_mut().for_each(|since| *since = Instant::now()));
    }

    /// While we or the store were down nobody could be heard, so agents get a whole lease to come back.
    pub fn lease_in_force(&self) -> Lease {
        let lease = self.settings.lease;
        if locked(&self.listening_since, |since| since.is_none_or(|since| since.elapsed() > lease)) {
            Lease::Of(lease)
        } else {
            Lease::Suspended
        }
    }

    /// Held while a large run is taken over, which may need much time and memory.
    pub(super) async fn takeover(&self) -> Option<SemaphorePermit<'_>> {
        self.takeovers.acquire().await.ok()
    }

    /// Runs that end together share one rewriting.
    pub async fn report(&self, id: &str) -> Result<()> {
        let (waiting, turn) = &self.unreported;
        locked(waiting, |ids| ids.insert(id.into()));
        let _turn = turn.lock().await;
        let Some(ids) = locked(waiting, |ids| ids.contains(id).then(|| std::mem::take(ids))) else {
            return Ok(());
        };
        let outcome = report_csv::update_rows(&self.store, ids.clone()).await;
        outcome.inspect_err(|_| locked(waiting, |waiting| waiting.extend(ids)))
    }

    /// From now on, it is sent the id of each run that is closed.
    pub fn announce_to(&self, finished: Option<UnboundedSender<String>>) {
        finished.map(|finished| self.finished.set(finished));
    }

    pub(super) fn announce(&self, id: &str) {
        self.finished.get().map(|finished| finished.send(id.into()));
    }
}
