//! Follows the owner of each run's pods, and stores its verdict where the pods tell another story.
//!
//! An owner decides only after its pods have ended and their agents have left, so this outlives their streams.

use super::{Jobs, OwnerState};
use crate::access::Caller;
use crate::ingest::Collector;
use crate::reader::RunReader;
use anyhow::Result;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::Notify;
use trainmeter_model::{RunResult, Status};
use trainmeter_proto::{Batch, Observed, Pod, Record, Source, StoredBatch, Verdict};
use trainmeter_store::locked;

/// The pause doubles from the first to the longest, and begins again whenever a pod starts or ends.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A job that is silent for longer is suspended or gone. Its next pod has it followed anew.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

pub struct Verdicts {
    collector: Arc<Collector>,
    jobs: Arc<dyn Jobs>,
    /// By the run's id, and the owner's UID where that is known.
    followed: Mutex<HashMap<(String, String), Followed>>,
}

struct Followed {
    heard: Instant,
    has_ended: bool,
    edge: Arc<Notify>,
}

/// A stored record, with which a verdict can be sent after it.
pub struct Witness {
    source: Source,
    pod: Pod,
    owner_uid: String,
    record: Record,
    is_edge: bool,
    is_start: bool,
    caller: Caller,
}

impl Witness {
    pub fn of(batch: &Batch, caller: &Caller, owner_uid: &str) -> Option<Self> {
        let source = batch.source.clone()?;
        // Our rights in the cluster are not the caller's.
        let pod = source.pod.clone().filter(|pod| caller.may_use(Some(&pod.namespace)))?;
        // A copy of the first record would look like a new start.
        let record = batch.records.last().filter(|record| record.sequence > 1)?;
        // A copy of the bytes, or they would keep their whole batch in memory.
        let record = Record { payload: record.payload.to_vec().into(), ..*record };
        let is_start = batch.records[0].sequence == 1;
        Some(Self {
            source,
            pod,
            owner_uid: owner_uid.into(),
            record,
            is_edge: batch.urgent,
            is_start,
            caller: caller.clone(),
        })
    }
}

/// Storing a verdict has the run's files written again, which is not worth it for one that changes nothing.
fn changes(verdict: &Verdict, result: &RunResult) -> bool {
    let agrees = match verdict.has_succeeded() {
        true => result.status == Status::Succeeded,
        false => matches!(result.status, Status::Failed | Status::Preempted),
    };
    !agrees
        || verdict
            .agents
            .zip(result.completeness.agents_expected)
            .is_some_and(|(true_count, ours)| true_count != ours)
}

impl Verdicts {
    pub fn new(collector: Arc<Collector>, jobs: Arc<dyn Jobs>) -> Self {
        Self { collector, jobs, followed: Mutex::default() }
    }

    /// Call it once the witness's record is stored in the run `id`.
    pub fn note(self: Arc<Self>, id: &str, witness: Witness) {
        let key = (id.to_owned(), witness.owner_uid.clone());
        let edge = locked(&self.followed, |followed| {
            // A job that has ended can be started again.
            if let Some(known) = followed.get_mut(&key).filter(|known| !(known.has_ended && witness.is_start))
            {
                known.heard = Instant::now();
                witness.is_edge.then(|| known.edge.notify_one());
                return None;
            }
            followed.retain(|_, known| !known.has_ended || known.heard.elapsed() < LONGEST_SILENCE);
            let edge = Arc::new(Notify::new());
            followed.insert(
                key.clone(),
                Followed { heard: Instant::now(), has_ended: false, edge: edge.clone() },
            );
            Some(edge)
        });
        edge.map(|edge| tokio::spawn(self.follow(key, witness, edge)));
    }

    async fn follow(self: Arc<Self>, key: (String, String), witness: Witness, edge: Arc<Notify>) {
        let (id, mut owner, mut pause) = (&key.0, None, FIRST_PAUSE);
        loop {
            let has_ended = self.look(id, &witness, &mut owner).await.unwrap_or_else(|error| {
                tracing::warn!("{id}: cannot ask its owner how it stands: {error:#}");
                false
            });
            let goes_on = locked(&self.followed, |followed| {
                let known = followed.get_mut(&key).filter(|known| known.heard.elapsed() < LONGEST_SILENCE);
                let goes_on = known.map(|known| known.has_ended = has_ended).is_some();
                (!goes_on).then(|| followed.remove(&key));
                goes_on && !has_ended
            });
            if !goes_on {
                return;
            }
            pause = match tokio::time::timeout(pause, edge.notified()).await {
                Ok(()) => FIRST_PAUSE,
                Err(_) => LONGEST_PAUSE.min(2 * pause),
            };
            // Thousands of pods end together, and need only one look.
            tokio::time::sleep(FIRST_PAUSE).await;
        }
    }

    /// Returns whether there is nothing more to learn.
    async fn look(&self, id: &str, witness: &Witness, owner: &mut Option<serde_json::Value>) -> Result<bool> {
        if owner.is_none() {
            *owner = self.jobs.owner(&witness.pod).await?;
        }
        let Some(owner) = owner else { return Ok(true) };
        let verdict = match self.jobs.state(&witness.pod.namespace, owner).await? {
            OwnerState::Active => return Ok(false),
            OwnerState::Gone => return Ok(true),
            OwnerState::Ended(verdict) => verdict,
        };
        // The pods' own ends may be on their way, and those that live on must be heard after the job's.
        if self.collector.look_up(id).await?.is_some_and(|result| result.status == Status::Running) {
            tokio::time::sleep(2 * self.collector.crew.tick()).await;
        }
        // A run that has been deleted or moved meanwhile must not come back.
        if self.collector.look_up(id).await?.is_some_and(|result| changes(&verdict, &result)) {
            let source = Some(Source { run_key: id.into(), launch: None, ..witness.source.clone() });
            let batch =
                Batch { source, records: vec![witness.record.clone()], sent_unix_ns: 0, urgent: true };
            let observed = Some(Observed { verdict: Some(verdict), ..Observed::default() });
            let stored = self
                .collector
                .submit(StoredBatch { observed, ..StoredBatch::of(batch) }, &witness.caller)
                .await;
            stored.map_err(|refusal| anyhow::anyhow!("{refusal}"))?.await?;
        }
        Ok(true)
    }
}
