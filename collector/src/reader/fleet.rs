//! Finds the runs that `usage` and `nodes` are asked of.

use super::{RunReader, Wanted, check, only_theirs};
use crate::access::{Caller, Refusal};
use serde::Serialize;
use trainmeter_analysis::fleet::nodes::{self, NodeHistory, NodeRow};
use trainmeter_analysis::fleet::usage::{Price, Usage, UsageQuestion};
use trainmeter_model::{RunQuery, RunSummary, Since, Status, check_key};

/// The index has no list of each node's GPUs, so `node` reads this many results with findings, and as many without.
const RESULTS_READ: usize = 10;
const MOST_NAMED: usize = 5;

/// Some runs, with what the index says of their GPUs' time and their nodes.
pub struct Fleet {
    runs: Vec<RunSummary>,
    since: Option<Since>,
    notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Nodes {
    pub rows: Vec<NodeRow>,
    pub notes: Vec<String>,
}

/// A run's end has only whole seconds, and its workers may hold their GPUs beyond it.
fn lasts_until(run: &RunSummary, unix_s: f64) -> bool {
    let held_until_s = run.usage.as_ref().and_then(|usage| Some(usage.held.last()?.to_unix_s));
    run.status == Status::Running || held_until_s >= Some(unix_s) || run.ended_unix_s() >= Some(unix_s)
}

impl Fleet {
    /// `keys` are to be looked up in the runs, and must mean something.
    pub async fn of(
        reader: &dyn RunReader,
        query: &RunQuery,
        keys: &[String],
        caller: &Caller,
    ) -> Result<Self, Refusal> {
        let all =
            only_theirs(reader.list_wanted(Wanted { name: None, usage: true }).await?, reader, caller).await;
        check(query, &all.runs)?;
        keys.iter().try_for_each(|key| check_key(key, &all.runs)).map_err(Refusal::Invalid)?;
        let notes = all
            .unreadable
            .iter()
            .map(|(id, error)| format!("{id} cannot be read, and is left out: {error:#}"));
        let foreign = trainmeter_render::list::some_names(&all.foreign, MOST_NAMED);
        let notes = notes.chain(
            (!foreign.is_empty())
                .then(|| format!("left out, with a result that is damaged or not trainmeter's: {foreign}")),
        );
        let mut runs = reader.select(&all.runs, &RunQuery { since: None, ..query.clone() }).await?;
        let from_s = query.since.map(|since| since.unix_s(trainmeter_store::now_unix_s()));
        runs.retain(|run| from_s.is_none_or(|from_s| lasts_until(run, from_s)));
        Ok(Self { notes: notes.collect(), runs, since: query.since })
    }

    pub fn usage(self, by: Vec<String>, until: Option<Since>, prices: Vec<Price>) -> Result<Usage, Refusal> {
        let now_s = trainmeter_store::now_unix_s();
        let [from_s, to_s] = [self.since, until].map(|end| end.map(|end| end.unix_s(now_s)));
        let period = from_s.unwrap_or(f64::MIN)..to_s.unwrap_or(f64::MAX);
        if until.is_some() && period.is_empty() {
            return Err(Refusal::Invalid("the period is empty: `until` must be later than `since`".into()));
        }
        let mut usage = UsageQuestion { by, period, prices }.answer(&self.runs);
        usage.notes.extend(self.notes);
        Ok(usage)
    }

    pub fn nodes(self) -> Nodes {
        Nodes { rows: nodes::nodes(&self.runs), notes: self.notes }
    }

    pub async fn node(self, name: &str, reader: &dyn RunReader) -> Result<NodeHistory, Refusal> {
        let mut node = NodeHistory::of(name, &self.runs).ok_or_else(|| {
            Refusal::NotFound(format!(
                "none of these runs was on a node {name}; `trainmeter nodes` names those that were used"
            ))
        })?;
        let mut counts = [0, 0];
        let chosen = node.history.iter().filter(|run| {
            let count = &mut counts[usize::from(run.findings.is_empty())];
            *count += 1;
            *count <= RESULTS_READ
        });
        let ids = Vec::from_iter(chosen.map(|run| run.id.clone()));
        for id in &ids {
            reader.look_up(id).await?.inspect(|result| node.add_gpus(result));
        }
        node.notes = self.notes;
        if ids.len() < node.history.len() {
            node.notes.push(format!(
                "its GPUs are those that findings name, and those of {} of its newest runs",
                ids.len()
            ));
        }
        Ok(node)
    }
}
