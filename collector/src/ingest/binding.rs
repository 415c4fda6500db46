//! Binds a run key to an id, so that all replicas agree on it.
//!
//! A launcher's key can repeat, so it has generations, and each is a run. An agent joins the generation that
//! has its seat free. Every choice is a file that only one writer can create.

use super::requeue::Lineage;
use crate::access::Caller;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};
use trainmeter_analysis::clocks::skew_by_the_store_ns;
use trainmeter_model::{Lease, RunSummary, Status};
use trainmeter_proto::{Launch, Source, names};
use trainmeter_store::backend::{Store, layout};
use trainmeter_store::{catalog, sha256_of};

/// An agent is not of a job older than so many others with its key.
const MOST_GENERATIONS_READ: usize = 8;
/// Agents that start this close together are of one launch, however soon the first has ended.
const SAME_START_S: f64 = 30.0;
/// How long a node that joins an elastic job waits for the old ones to name the run.
const ELASTIC_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Generation {
    id: String,
    size: u32,
    started_unix_s: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    store_clock_ahead_ns: Option<i64>,
}

/// An agent that asks which run it is of.
pub struct Arrival<'a> {
    pub store: &'a Store,
    pub source: &'a Source,
    pub caller: &'a Caller,
    pub started_unix_s: f64,
    pub store_clock_ahead_ns: Option<i64>,
}

/// Another command in the same worker is another holder.
pub fn holder_of(launch: &Launch) -> String {
    format!("{} {}", launch.holder, launch.task)
}

/// Creates the file, and returns what it holds, which is an earlier writer's word if there was one.
pub async fn settle(store: &Store, path: &str, content: String) -> Result<String> {
    if store.create(path, content.clone().into()).await? {
        return Ok(content);
    }
    read(store, path).await?.with_context(|| format!("{path} cannot be read yet"))
}

async fn read(store: &Store, path: &str) -> Result<Option<String>> {
    Ok(store.get(path).await?.map(|file| String::from_utf8_lossy(&file).trim().to_owned()))
}

impl Arrival<'_> {
    /// The same key in two namespaces is two runs.
    pub fn path_of(&self, folder: &str, key: &str) -> String {
        let scope = self.caller.namespace.as_ref().map_or(String::new(), |namespace| format!("{namespace}/"));
        format!("{folder}/{scope}{}", sha256_of(key.as_bytes()))
    }

    pub async fn bind(&self) -> Result<String> {
        let Source { run_key, launch, .. } = self.source;
        if !names::is_indirect_key(run_key) {
            return Ok(run_key.clone());
        }
        let id = match launch.as_ref().filter(|launch| !launch.seat.is_empty()) {
            Some(launch) => self.take_seat(launch).await?,
            None => self.found(&self.path_of(layout::RUN_KEYS, run_key), str::to_owned).await?,
        };
        names::check_run_id(&id).map_err(anyhow::Error::msg).context("a run key's file is damaged")?;
        if let Some(lineage) = Lineage::of(self).filter(|_| self.source.rank.unwrap_or(0) == 0) {
            lineage.add(&id).await?;
        }
        Ok(id)
    }

    /// Writes a run's id at `path`, as `describe` puts it, unless another agent has. Returns what is there.
    async fn found(&self, path: &str, describe: impl Fn(&str) -> String) -> Result<String> {
        let store = self.store;
        if let Some(content) = read(store, path).await? {
            return Ok(content);
        }
        if let Some(lineage) = Lineage::of(self)
            && let Some(id) = lineage.resume(path).await?
        {
            return settle(store, path, describe(&id)).await;
        }
        let id = loop {
            let id = trainmeter_store::new_run_id(&self.source.run_name);
            // A sweep that starts a thousand runs in a minute would draw one twice. The marker claims it.
            if store.files(&id).await?.is_empty()
                && store.create(&layout::open_marker(&id), Default::default()).await?
            {
                break id;
            }
        };
        let winner = settle(store, path, describe(&id)).await?;
        if winner != describe(&id) {
            store.delete(&layout::open_marker(&id)).await?;
        }
        Ok(winner)
    }

    async fn take_seat(&self, launch: &Launch) -> Result<String> {
        let (store, folder) = (self.store, self.path_of(layout::LAUNCHES, &self.source.run_key));
        let digest = |text: &str| format!("{:.16}", sha256_of(text.as_bytes()));
        let (holder, seat) = (digest(&holder_of(launch)), digest(&launch.seat));
        let own_path = format!("{folder}/holders/{holder}");
        let describe = |id: &str| {
            serde_json::json!(Generation {
                id: id.into(),
                size: launch.size,
                started_unix_s: self.started_unix_s,
                store_clock_ahead_ns: self.store_clock_ahead_ns,
            })
            .to_string()
        };
        let (mut generations, mut next) = self.generations(&folder).await?;
        if let Some(id) = read(store, &own_path).await? {
            // An elastic job has changed its size. Its new nodes find the run by that.
            if generations.iter().any(|(_, own)| own.id == id)
                && !generations.iter().any(|(_, own)| own.id == id && own.size == launch.size)
            {
                store.create(&format!("{folder}/runs/{next}"), describe(&id).into()).await?;
            }
            return Ok(id);
        }
        let (began, is_elastic) =
            (Instant::now(), self.source.run_key.starts_with("torchrun:") && !launch.is_restart);
        while is_elastic
            && began.elapsed() < ELASTIC_PATIENCE
            && generations.first().is_some_and(|(_, nearest)| nearest.size != launch.size)
        {
            tokio::time::sleep(ELASTIC_PATIENCE / 10).await;
            (generations, next) = self.generations(&folder).await?;
        }
        loop {
            for (number, generation) in &generations {
                if self.may_join(generation, launch).await?
                    && settle(store, &format!("{folder}/seats/{number}-{seat}"), holder.clone()).await?
                        == holder
                {
                    return settle(store, &own_path, generation.id.clone()).await;
                }
            }
            let founded = self.found(&format!("{folder}/runs/{next}"), describe).await?;
            generations =
                Vec::from_iter(serde_json::from_str(&founded).ok().map(|generation| (next, generation)));
            next += 1;
        }
    }

    /// The latest ones, those that began nearest to us first; and the next one's number.
    async fn generations(&self, folder: &str) -> Result<(Vec<(u64, Generation)>, u64)> {
        let names = self.store.files(&format!("{folder}/runs")).await?;
        let mut numbers = Vec::from_iter(names.iter().filter_map(|name| name.parse::<u64>().ok()));
        numbers.sort_unstable();
        let mut generations = Vec::new();
        for &number in numbers.iter().rev().take(MOST_GENERATIONS_READ) {
            let text = read(self.store, &format!("{folder}/runs/{number}")).await?.unwrap_or_default();
            generations.extend(serde_json::from_str(&text).ok().map(|generation| (number, generation)));
        }
        generations.sort_by(|(_, a), (_, b)| self.distance_s(a).total_cmp(&self.distance_s(b)));
        Ok((generations, numbers.last().map_or(0, |last| last + 1)))
    }

    /// How far our clock is ahead of that of the generation's first agent.
    fn ahead_s(&self, generation: &Generation) -> f64 {
        -skew_by_the_store_ns(self.store_clock_ahead_ns, generation.store_clock_ahead_ns) as f64 / 1e9
    }

    fn distance_s(&self, generation: &Generation) -> f64 {
        (self.started_unix_s - self.ahead_s(generation) - generation.started_unix_s).abs()
    }

    /// A run that ended before we began is another job's, even if it never filled our seat.
    async fn may_join(&self, generation: &Generation, launch: &Launch) -> Result<bool> {
        if launch.is_restart || generation.size != launch.size || self.distance_s(generation) < SAME_START_S {
            return Ok(launch.is_restart || generation.size == launch.size);
        }
        let ahead_s = self.ahead_s(generation);
        let lease = trainmeter_store::DEFAULT_LEASE + Duration::from_secs_f64(ahead_s.max(0.0));
        let run = catalog::look_up(self.store, &generation.id, Lease::Of(lease)).await?;
        let ended_s = run
            .filter(|run| run.status != Status::Running)
            .and_then(|run| RunSummary::of(&run).ended_unix_s());
        // A requeued run has ended before its new try, whose first agent may not have stored anything yet.
        Ok(ended_s.is_none_or(|ended_s| {
            ended_s > self.started_unix_s - ahead_s || ended_s + SAME_START_S < generation.started_unix_s
        }))
    }
}
