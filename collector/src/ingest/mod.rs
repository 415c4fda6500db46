//! Takes batches for any number of runs.

mod binding;
mod commit;
mod open_run;
mod service;

use crate::store::{Store, layout};
use anyhow::Result;
use open_run::OpenRun;
use prost::Message;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::{OnceCell, Semaphore, watch};
use trainmeter_analysis::RunResult;
use trainmeter_proto::{Ack, Batch, Source, StoredBatch, names, now_unix_ns};

/// Batches that wait for the store. Past this, streams are not read.
const MOST_WAITING_BYTES: usize = 128 << 20;
const LONGEST_TICK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Duty {
    /// Looks after every open run of the store.
    Service,
    /// Lives as long as one job, and minds only that job's run.
    Embedded,
}

pub struct Collector {
    store: Store,
    lease: Duration,
    duty: Duty,
    started: Instant,
    /// Caches of what the store holds, so that a run's agents share one request.
    ids: Mutex<HashMap<String, Arc<OnceCell<String>>>>,
    runs: Mutex<HashMap<String, Arc<OpenRun>>>,
    waiting_bytes: Arc<Semaphore>,
    closing: watch::Sender<bool>,
}

fn locked<T, R>(mutex: &Mutex<T>, work: impl FnOnce(&mut T) -> R) -> R {
    work(&mut mutex.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Why a batch can never be stored, if so.
fn check(batch: &Batch) -> Result<&Source, String> {
    let source = batch.source.as_ref().ok_or("a batch needs a source")?;
    names::check_run_key(&source.run_key)?;
    match batch.records.first() {
        Some(record) if record.sequence > 0 => Ok(source),
        _ => Err("a batch needs records, numbered from 1".into()),
    }
}

impl Collector {
    pub fn new(store: Store, lease: Duration, duty: Duty) -> Arc<Self> {
        Arc::new(Self {
            store,
            lease,
            duty,
            started: Instant::now(),
            ids: Mutex::default(),
            runs: Mutex::default(),
            waiting_bytes: Arc::new(Semaphore::new(MOST_WAITING_BYTES)),
            closing: watch::Sender::new(false),
        })
    }

    /// How often batches are committed and runs are swept: well within the lease.
    fn tick(&self) -> Duration {
        LONGEST_TICK.min(self.lease / 4)
    }

    fn run(&self, id: &str) -> Arc<OpenRun> {
        let open = || OpenRun::new(self.store.clone(), id, self.tick(), self.lease, self.closing.subscribe());
        locked(&self.runs, |runs| runs.entry(id.to_owned()).or_insert_with(open).clone())
    }

    /// Queues a batch. The future that it returns is ready when the store holds it.
    pub async fn submit(&self, batch: Batch) -> Result<impl Future<Output = Result<Ack>> + use<>> {
        let received_unix_ns = now_unix_ns();
        let source = check(&batch).map_err(anyhow::Error::msg)?;
        let id = locked(&self.ids, |ids| ids.entry(source.run_key.clone()).or_default().clone());
        let id = id.get_or_try_init(|| binding::bind(&self.store, source)).await?;
        let run = self.run(id);
        let warning = run.admit(&batch).await?;

        let sequence = batch.records.last().map_or(0, |record| record.sequence);
        let bytes = batch.encoded_len().min(MOST_WAITING_BYTES) as u32;
        let room = self.waiting_bytes.clone().acquire_many_owned(bytes).await?;
        let batch = Some(batch);
        let committed = run.committer.queue(StoredBatch { batch, received_unix_ns }, room);
        Ok(async move {
            committed.await?;
            Ok(Ack {
                sequence,
                run_id: run.id.clone(),
                warning: warning.unwrap_or_default(),
                pause: run.lead_has_succeeded(),
            })
        })
    }

    /// Brings a run's files up to date.
    pub async fn derive(&self, id: &str) -> Result<RunResult> {
        let run = self.run(id);
        let result = run.derive(self.lease_in_force()).await?;
        if self.duty == Duty::Embedded {
            // No later sweep will come.
            run.close_if_current().await?;
        }
        Ok(result)
    }

    /// While we were down nobody could be heard, so agents get a whole lease to come back.
    fn lease_in_force(&self) -> Duration {
        if self.started.elapsed() > self.lease { self.lease } else { Duration::MAX }
    }

    /// Ends silent runs, refreshes live results and closes finished runs, for ever.
    pub async fn sweep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.tick()).await;
            let mut ids = locked(&self.runs, |runs| Vec::from_iter(runs.keys().cloned()));
            if self.duty == Duty::Service {
                match self.store.files(layout::OPEN_RUNS).await {
                    Ok(open) => ids.extend(open.into_iter().filter(|id| names::check_run_id(id).is_ok())),
                    Err(error) => tracing::warn!("cannot list the open runs: {error:#}"),
                }
            }
            ids.sort();
            ids.dedup();
            for id in ids {
                match self.run(&id).tend(self.lease_in_force()).await {
                    Ok(true) => self.forget(&id),
                    Ok(false) => {}
                    Err(error) => tracing::warn!("cannot derive {id}: {error:#}"),
                }
            }
        }
    }

    fn forget(&self, id: &str) {
        locked(&self.runs, |runs| runs.retain(|known, run| known != id || Arc::strong_count(run) > 1));
        locked(&self.ids, |ids| ids.retain(|_, bound| bound.get().is_none_or(|bound| bound != id)));
    }

    /// Commits what is waiting and ends every stream, so that agents move on.
    pub fn close(&self) {
        self.closing.send_replace(true);
    }
}
