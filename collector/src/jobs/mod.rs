//! What a cluster can tell of an agent's job that the agent cannot.

mod verdicts;

pub(crate) use verdicts::{Verdicts, Witness};

use crate::access::{Caller, Refusal};
use crate::ingest::Collector;
use anyhow::Result;
use serde_json::Value;
use std::collections::BTreeMap;
use std::sync::Arc;
use trainmeter_proto::{Batch, Kind, Observed, Pod, Verdict, names};

#[tonic::async_trait]
pub trait Jobs: Send + Sync {
    /// The key under which this pod's run is bound. An error is worth a retry.
    async fn run_key(&self, pod: &Pod, key: &str) -> Result<String>;
    async fn describe(&self, pod: &Pod) -> Result<Observed>;
    /// `was_killed` if the agent did not live to see the end.
    async fn explain_end(&self, pod: &Pod, was_killed: bool) -> Result<Observed>;
    /// The reference to the pod's top owner, if that will say how the job has ended.
    async fn owner(&self, pod: &Pod) -> Result<Option<Value>>;
    async fn state(&self, namespace: &str, owner: &Value) -> Result<OwnerState>;
    /// Raises an Event for each live pod that should have an agent and has none, and counts them by namespace.
    async fn report_unmeasured(&self) -> Result<BTreeMap<String, usize>>;
}

pub enum OwnerState {
    Active,
    Ended(Verdict),
    /// Or closed to us.
    Gone,
}

/// Keeps the count of the pods that have no agent, as when they were made while the webhook was down.
pub(crate) async fn count_unmeasured(jobs: Arc<dyn Jobs>, collector: Arc<Collector>) {
    let mut has_warned = false;
    loop {
        let counts = jobs.report_unmeasured().await;
        if let (Err(error), false) = (&counts, std::mem::replace(&mut has_warned, counts.is_err())) {
            tracing::warn!("cannot look for pods with no agent: {error:#}");
        }
        trainmeter_store::locked(&collector.health.unmeasured_pods, |known| *known = counts.ok());
        tokio::time::sleep(collector.settings.lease / 2).await;
    }
}

/// Asks about one stream's batches.
#[derive(Default)]
pub(crate) struct PodLookup {
    /// The agent's key, and the cluster's for it. A pod may be deleted before its stream ends.
    key: Option<(String, String)>,
    /// Of the pod's top owner, if the run has an id that several jobs can name.
    pub owner_uid: String,
}

impl PodLookup {
    /// Settles the batch's run key, and returns what else is to be stored with it.
    pub async fn about(
        &mut self,
        jobs: &dyn Jobs,
        batch: &mut Batch,
        caller: &Caller,
    ) -> Result<Option<Observed>, Refusal> {
        let Some((source, pod)) =
            batch.source.as_mut().and_then(|source| source.pod.clone().map(|pod| (source, pod)))
        else {
            return Ok(None);
        };
        // Our rights in the cluster are not the caller's.
        if !caller.may_use(Some(&pod.namespace)) {
            return Ok(None);
        }
        if self.key.as_ref().is_none_or(|(asked, _)| *asked != source.run_key) {
            self.key = Some((source.run_key.clone(), jobs.run_key(&pod, &source.run_key).await?));
        }
        self.key.iter().for_each(|(_, key)| source.run_key.clone_from(key));

        // The records matter more than what we could add to them.
        let if_known = |answer: Result<Observed>| {
            answer
                .inspect_err(|error| tracing::warn!("cannot ask about the pod {}: {error:#}", pod.name))
                .unwrap_or_default()
        };
        let mut observed = Observed::default();
        if let Some(Kind::Exit(exit)) = batch.records.last().and_then(|record| record.kind())
            && (exit.code != Some(0) || exit.stop_signal.is_some())
        {
            observed = if_known(jobs.explain_end(&pod, exit.code.is_none()).await);
        }
        // A few members are enough to bring the job's manifest.
        let begins = batch
            .records
            .first()
            .is_some_and(|first| first.sequence == 1 && matches!(first.kind(), Some(Kind::Start(_))));
        if begins && source.rank.unwrap_or(0) < 2 {
            observed.job_manifest_json = if_known(jobs.describe(&pod).await).job_manifest_json;
        }
        if begins && !names::is_indirect_key(&source.run_key) {
            let owner = jobs.owner(&pod).await.ok().flatten().unwrap_or_default();
            self.owner_uid = owner["uid"].as_str().unwrap_or("").into();
            observed.owner_uid.clone_from(&self.owner_uid);
        }
        Ok(Some(observed).filter(|observed| *observed != Observed::default()))
    }
}
