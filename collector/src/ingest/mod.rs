//! Takes batches for any number of runs.

mod binding;
mod commit;
mod open_run;
mod requeue;

use crate::access::{self, Caller, Refusal};
use crate::settings::Settings;
use crate::worker::{Ask, Crew};
use anyhow::Result;
use binding::Arrival;
use open_run::OpenRun;
use prost::Message;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Notify, OnceCell, Semaphore, watch};
use tokio::time::{Instant, sleep_until};
use trainmeter_model::{Lease, RunResult};
use trainmeter_proto::{
    Ack, Attachment, Batch, Kind, Record, Source, StoredBatch, json, limits, names, now_unix_ns,
};
use trainmeter_store::backend::{Store, layout};
use trainmeter_store::records::Listing;
use trainmeter_store::result_file::{self, Stored};
use trainmeter_store::{derive, locked};

/// Batches that wait for the store. Past this, streams are not read.
const MOST_WAITING_BYTES: usize = 64 << 20;
/// A record's other fields, as they came and as they are decoded.
const RECORD_OVERHEAD_BYTES: usize = 24 + size_of::<Record>();

/// A namespace, a run key, and who holds a seat under it. A job that has changed its size must be bound anew.
type Key = (Option<String>, String, Option<(String, u32)>);

pub struct Collector {
    pub(crate) store: Store,
    pub(crate) settings: Settings,
    pub(crate) crew: Arc<Crew>,
    pub(crate) health: Arc<Health>,
    /// Caches of what the store holds, so that a run's agents share one request.
    ids: Mutex<HashMap<Key, Arc<OnceCell<String>>>>,
    runs: Mutex<HashMap<String, Arc<OpenRun>>>,
    /// Tells the sweep of a run that is new here.
    opened: Notify,
    closing: watch::Sender<bool>,
}

/// What `/metrics` says of a collector.
pub struct Health {
    pub records: AtomicU64,
    pub store_errors: AtomicU64,
    pub refusals: AtomicU64,
    pub streams: AtomicU64,
    /// By namespace, the live pods that should have an agent and have none. `None` while the cluster does not say.
    pub unmeasured_pods: Mutex<Option<BTreeMap<String, usize>>>,
    room: Arc<Semaphore>,
}

impl Health {
    pub fn waiting_bytes(&self) -> usize {
        MOST_WAITING_BYTES - self.room.available_permits()
    }
}

impl Collector {
    pub fn new(store: Store, settings: Settings) -> Arc<Self> {
        let [records, store_errors, refusals, streams] = Default::default();
        Arc::new(Self {
            crew: Arc::new(Crew::new(store.clone(), settings)),
            store,
            settings,
            health: Arc::new(Health {
                records,
                store_errors,
                refusals,
                streams,
                unmeasured_pods: Mutex::default(),
                room: Arc::new(Semaphore::new(MOST_WAITING_BYTES)),
            }),
            opened: Notify::new(),
            ids: Mutex::default(),
            runs: Mutex::default(),
            closing: watch::Sender::new(false),
        })
    }

    /// A collector that no agent talks to, for reading a store.
    pub fn reader(store: Store, lease: Duration) -> Arc<Self> {
        let reader = Self::new(store, Settings { lease, ..Settings::EMBEDDED });
        reader.crew.never_listen();
        reader
    }

    fn run(&self, id: &str) -> Arc<OpenRun> {
        let open = || {
            self.opened.notify_one();
            OpenRun::new(self.crew.clone(), id, self.closing.subscribe())
        };
        locked(&self.runs, |runs| runs.entry(id.to_owned()).or_insert_with(open).clone())
    }

    /// Queues a batch. The future that it returns is ready when the store holds it.
    pub async fn submit(
        &self,
        stored: StoredBatch,
        caller: &Caller,
    ) -> Result<impl Future<Output = Result<Ack>> + use<>, Refusal> {
        let batch = stored.batch.as_ref().ok_or_else(|| Refusal::Invalid("there is no batch".into()))?;
        let source = limits::check_batch(batch).map_err(Refusal::Invalid)?;
        let key = (
            caller.namespace.clone(),
            source.run_key.clone(),
            source.launch.as_ref().map(|launch| (binding::holder_of(launch), launch.size)),
        );
        let id = locked(&self.ids, |ids| ids.entry(key).or_default().clone());
        let arrival = Arrival {
            store: &self.store,
            source,
            caller,
            store_clock_ahead_ns: self.settings.store_clock_ahead_ns,
            started_unix_s: batch.records[0].unix_ns as f64 / 1e9,
        };
        // Boxed, or every stream would have room for all that only its first batch needs.
        let id = id.get_or_try_init(|| Box::pin(arrival.bind())).await?;
        let run = self.run(id);
        let (owner, warning) = run.admit(source, &batch.records[0], caller).await?;

        let sequence = batch.records.last().map_or(0, |record| record.sequence);
        let payloads = batch.records.iter().map(|record| record.payload.len() + RECORD_OVERHEAD_BYTES);
        let bytes = source.encoded_len() + payloads.sum::<usize>();
        let room = self.health.room.clone().acquire_many_owned(bytes.min(MOST_WAITING_BYTES) as u32).await;

        let (health, records) = (self.health.clone(), batch.records.len() as u64);
        let committed = run.committer.queue(stored, owner, room.map_err(anyhow::Error::from)?);
        Ok(async move {
            committed.await.inspect_err(|_| _ = health.store_errors.fetch_add(1, Relaxed))?;
            health.records.fetch_add(records, Relaxed);
            Ok(Ack {
                sequence,
                run_id: run.id.clone(),
                warning: warning.unwrap_or_default(),
                pause: run.lead_has_succeeded(),
            })
        })
    }

    /// Keeps a JSON object with a run, whose metrics it joins.
    pub(crate) async fn add_file(
        &self,
        id: &str,
        name: &str,
        data: Vec<u8>,
        caller: &Caller,
    ) -> Result<RunResult, Refusal> {
        access::check_reader(&self.store, id, caller).await?;
        if Listing::of(&self.store, id).await?.is_empty() {
            return Err(Refusal::NotFound(format!("there is no run {id}")));
        }
        if data.len() > limits::ATTACHMENT_BYTES {
            return Err(Refusal::Invalid("it is larger than 1 MiB".into()));
        }
        json::object(&data).map_err(Refusal::Invalid)?;
        if name == trainmeter_proto::names::EDIT_FILE {
            trainmeter_model::Edit::read(&data).map_err(Refusal::Invalid)?;
        }
        if let Some(loss) = derive::open_losses(&self.store, id).await?.first() {
            return Err(Refusal::Invalid(loss.refusal(id)));
        }
        let payload = Kind::Attachment(Attachment { name: name.into(), data, ..Attachment::default() })
            .into_payload_bytes();
        let instance = trainmeter_store::generator().u64(..);
        let batch = Batch {
            source: Some(Source {
                run_key: id.into(),
                attempt: instance,
                instance,
                is_addendum: true,
                ..Source::default()
            }),
            records: vec![Record {
                sequence: 1,
                monotonic_ns: 0,
                unix_ns: now_unix_ns(),
                payload: payload.into(),
            }],
            sent_unix_ns: 0,
            urgent: true,
        };
        self.submit(StoredBatch::of(batch), caller).await?.await?;
        // A run that was lost stays so, however young this collector is.
        self.run(id).ask(Ask::Files, Some(Lease::Of(self.settings.lease))).await?;
        Ok(self.written(id).await?)
    }

    /// Brings a run's files up to date, and returns its summary.
    pub async fn derive(&self, id: &str) -> Result<String> {
        self.run(id).ask(Ask::Files, None).await
    }

    /// For an agent that has delivered its last record. The files may be left to another replica.
    pub(crate) async fn summary(&self, id: &str) -> Result<String> {
        self.run(id).ask(Ask::Summary, None).await
    }

    /// For an agent whose process, and so this collector, ends next: a warning if a webhook has not been told.
    pub(crate) async fn settle(&self) -> Option<String> {
        let why = self.crew.outlets.get().filter(|_| self.settings.is_embedded)?.settle().await?;
        Some(format!("{why}; its message waits in the store for a later run or a collector"))
    }

    /// Writes the files of a run that has ended, and leaves `report.csv` to the caller, who has many runs.
    pub async fn finish_one_of_many(&self, id: &str) -> Result<RunResult> {
        let result =
            derive::conclude(&self.store, id, trainmeter_store::now(Lease::Of(self.settings.lease))).await?;
        derive::close(&self.store, id).await.map(|_| result)
    }

    /// The result that deriving has left in the store.
    pub async fn written(&self, id: &str) -> Result<RunResult> {
        match result_file::stored(&self.store, id).await? {
            Some(Stored::Ours(result)) => Ok(*result),
            _ => anyhow::bail!("the result of {id} cannot be read back"),
        }
    }

    /// Somebody looks at the run, so its batches are stored more often for a while.
    pub(crate) fn note_watcher(&self, id: &str) {
        locked(&self.runs, |runs| runs.get(id).map(|run| run.committer.note_watcher()));
    }

    /// Keeps a worker going for every open run, and names each run that is closed.
    pub async fn sweep(self: Arc<Self>, finished: Option<UnboundedSender<String>>) {
        self.crew.announce_to(finished);
        let mut list_at = Instant::now();
        loop {
            if !self.settings.is_embedded && list_at <= Instant::now() {
                let ids = self.marked_runs().await;
                list_at = Instant::now()
                    + if ids.is_some() && self.store.is_bucket() {
                        self.settings.sweep_interval()
                    } else {
                        self.settings.short_tick()
                    };
                ids.iter().flatten().for_each(|id| self.run(id).note_marker());
            }
            let untended = locked(&self.runs, |runs| {
                Vec::from_iter(runs.values().filter(|run| run.begin_tending()).cloned())
            });
            for run in untended {
                let collector = self.clone();
                // A task each, so that a slow or broken run holds up no other.
                tokio::spawn(async move {
                    loop {
                        run.tend().await;
                        if collector.forget(&run) {
                            break;
                        }
                    }
                });
            }
            tokio::select! {
                () = self.opened.notified() => {}
                () = sleep_until(list_at), if !self.settings.is_embedded => {}
            }
        }
    }

    /// `None` if the store is away, or has been for a while.
    async fn marked_runs(&self) -> Option<Vec<String>> {
        let (began, open) = (Instant::now(), self.store.files(layout::OPEN_RUNS).await);
        let open = open.inspect_err(|error| tracing::warn!("cannot list the open runs: {error:#}")).ok();
        let open = open.filter(|_| began.elapsed() < self.settings.lease / 2);
        if open.is_none() {
            self.crew.note_outage();
        }
        Some(open?.into_iter().filter(|id| names::check_run_id(id).is_ok()).collect())
    }

    /// Returns false, and keeps the run, if a batch of it is on its way.
    fn forget(&self, run: &Arc<OpenRun>) -> bool {
        locked(&self.ids, |ids| ids.retain(|_, bound| bound.get() != Some(&run.id)));
        locked(&self.runs, |runs| Arc::strong_count(run) == 2 && runs.remove(&run.id).is_some())
    }

    /// Commits what is waiting and ends every stream, so that agents move on.
    pub(crate) fn close(&self) {
        self.closing.send_replace(true);
    }

    pub(crate) async fn closed(&self) {
        let _ = self.closing.subscribe().wait_for(|closing| *closing).await;
    }
}
