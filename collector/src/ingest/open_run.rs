//! One run at this collector: who may write to it, and the tasks that store and derive it.

use super::commit::Committer;
use crate::access::{Caller, Refusal};
use crate::worker::{Ask, Crew, Handover, RunPhase, Worker};
use anyhow::Result;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};
use trainmeter_model::{Lease, Status};
use trainmeter_proto::{Kind, Record, Source, names};
use trainmeter_store::result_file::{self, Stored};
use trainmeter_store::{locked, owner};

const MOST_TICKS_AFTER_AN_ERROR: u32 = 12;

pub struct OpenRun {
    pub id: String,
    pub committer: Committer,
    crew: Arc<Crew>,
    handover: Arc<Handover>,
    worker: Arc<Mutex<Worker>>,
    owner: Mutex<Option<Owner>>,
    /// By role and rank, or without a rank by attempt.
    agents: std::sync::Mutex<HashSet<(String, u64)>>,
    is_tended: AtomicBool,
    is_closed: AtomicBool,
}

/// The run's namespace. It is read again whenever the run may have been deleted, and its id taken anew.
struct Owner {
    namespace: Option<String>,
    read_at: Instant,
    used_at: Instant,
}

impl OpenRun {
    pub fn new(crew: Arc<Crew>, id: &str, closing: watch::Receiver<bool>) -> Arc<Self> {
        let worker = Worker::new(crew.clone(), id);
        let handover = worker.handover();
        Arc::new(Self {
            id: id.into(),
            committer: Committer::spawn(&crew, id.into(), handover.clone(), closing),
            crew,
            handover,
            worker: Arc::new(Mutex::new(worker)),
            owner: Mutex::new(None),
            agents: Default::default(),
            is_tended: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        })
    }

    pub fn lead_has_succeeded(&self) -> bool {
        self.handover.lead_succeeded.load(Relaxed)
    }

    /// Readies the run for a batch, and returns its namespace and perhaps a warning for the agent.
    pub async fn admit(
        &self,
        source: &Source,
        first: &Record,
        caller: &Caller,
    ) -> Result<(Option<String>, Option<String>), Refusal> {
        let (id, most_agents) = (&self.id, self.crew.settings.most_agents);
        let owner = self.owner(caller, first.sequence == 1).await?;
        if !caller.may_use(owner.as_deref()) {
            return Err(Refusal::Forbidden(format!(
                "the run id {id} is taken outside this token's namespace; choose another"
            )));
        }
        let agent = (source.role.clone(), source.rank.map_or(source.attempt, u64::from));
        let admit = |agents: &mut HashSet<_>| match agents.contains(&agent) {
            true => Some(false),
            false => (agents.len() < most_agents).then(|| agents.insert(agent)),
        };
        let Some(is_new) = locked(&self.agents, admit) else {
            return Err(Refusal::Invalid(format!(
                "{id} has {most_agents} agents, which is the collector's --max-agents"
            )));
        };
        // An agent that comes in mid-stream has left another collector, which may be the one that wrote the files.
        if is_new && first.sequence > 1 && !self.crew.settings.is_embedded {
            self.handover.claims_turn.store(true, Relaxed);
        }
        let Some(Kind::Start(start)) = (first.sequence == 1).then(|| first.kind()).flatten() else {
            return Ok((owner, None));
        };
        self.handover.note_start(source, &start);
        let is_requeued =
            names::is_indirect_key(&source.run_key) || start.environment.contains_key("SLURM_RESTART_COUNT");
        let reopens = self.handover.has_ended.swap(false, Relaxed) && !is_requeued;
        let warning = || {
            format!(
                "the run {id} had already ended, and this is a new attempt of it; for a separate run, pass another --run-id"
            )
        };
        Ok((owner, reopens.then(warning)))
    }

    async fn owner(&self, caller: &Caller, is_a_start: bool) -> Result<Option<String>> {
        let asked = Instant::now();
        let mut owner = self.owner.lock().await;
        // Only a run that has ended or been silent can be deleted. Agents that start together share one reading.
        let is_current = |owner: &&mut Owner| {
            owner.read_at >= asked || (!is_a_start && owner.used_at.elapsed() < self.crew.settings.lease / 2)
        };
        if let Some(owner) = owner.as_mut().filter(is_current) {
            owner.used_at = Instant::now();
            return Ok(owner.namespace.clone());
        }
        let read_at = Instant::now();
        if owner.is_none() || self.handover.has_ended.load(Relaxed) {
            let stored = result_file::stored(&self.crew.store, &self.id).await?;
            let has_ended = matches!(stored, Some(Stored::Ours(result)) if result.status != Status::Running);
            self.handover.has_ended.store(has_ended, Relaxed);
        }
        let namespace = owner::claim(&self.crew.store, &self.id, caller.namespace.as_deref()).await?;
        *owner = Some(Owner { namespace: namespace.clone(), read_at, used_at: Instant::now() });
        Ok(namespace)
    }

    /// The summary of a result with all that any replica had stored when it was asked for.
    pub async fn ask(&self, ask: Ask, lease: Option<Lease>) -> Result<String> {
        let (asked, worker) = (Instant::now(), self.worker.clone());
        // A task of its own, so that a caller who stops waiting does not stop the writing.
        tokio::spawn(async move { worker.lock().await.answer(ask, asked, lease).await }).await?
    }

    /// Returns true once.
    pub fn begin_tending(&self) -> bool {
        !self.is_tended.swap(true, Relaxed)
    }

    /// The run has an open marker, so somebody may have opened it again.
    pub fn note_marker(&self) {
        if self.is_closed.load(Relaxed) {
            self.handover.news.notify_one();
        }
    }

    /// Wakes the worker at each segment and tick, until the run has been closed for a lease.
    /// So long it is kept in mind, since an agent that outlives the lead opens it again and again.
    pub async fn tend(&self) {
        let (settings, mut errors) = (self.crew.settings, 0);
        if settings.is_embedded {
            // Most of a short job's cost would be its live result.
            sleep(settings.short_tick()).await;
        }
        loop {
            let mut phase = self.worker.lock().await.work().await;
            if let Ok(RunPhase::AwaitsReport(result)) = phase {
                phase = self.crew.report(&self.id).await.and(phase);
                self.worker.lock().await.reported = phase.is_ok().then_some(result);
            }
            self.is_closed.store(matches!(phase, Ok(RunPhase::Closed)), Relaxed);
            errors = if phase.is_ok() { 0 } else { MOST_TICKS_AFTER_AN_ERROR.min(errors + 1) };
            let news = self.handover.news.notified();
            match phase {
                // A little longer than a segment takes, so that a run which is heard needs no look in between.
                Ok(RunPhase::Open) => drop(timeout(self.crew.tick() * 5 / 4, news).await),
                Ok(RunPhase::Closed) if timeout(settings.lease, news).await.is_err() => return,
                Ok(RunPhase::Closed | RunPhase::AwaitsReport(_)) => {}
                Err(error) => {
                    tracing::warn!("cannot derive {}: {error:#}", self.id);
                    sleep(errors * settings.short_tick()).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Settings;
    use trainmeter_store::backend::Store;

    async fn open(folder: &std::path::Path, most_agents: usize) -> Arc<OpenRun> {
        use trainmeter_store::backend::{Access, Location};
        let store = Store::open(&Location::Directory(folder.into()), false, Access::Write).await.unwrap();
        OpenRun::new(
            Arc::new(Crew::new(store, Settings { most_agents, ..Settings::EMBEDDED })),
            "it",
            watch::channel(false).1,
        )
    }

    #[tokio::test]
    async fn a_run_admits_only_its_own_namespace_and_so_many_agents() {
        let folder = tempfile::tempdir().unwrap();
        let run = open(folder.path(), 2).await;
        let admit = async |rank, namespace: &str| {
            let caller = Caller { namespace: Some(namespace.into()) };
            run.admit(&Source { rank: Some(rank), ..Source::default() }, &Record::default(), &caller).await
        };
        for rank in [0, 1, 0] {
            assert_eq!(admit(rank, "ours").await.unwrap(), (Some("ours".into()), None));
        }
        assert!(matches!(admit(1, "theirs").await, Err(Refusal::Forbidden(_))));
        assert!(matches!(admit(2, "ours").await, Err(Refusal::Invalid(_))));
    }
}
