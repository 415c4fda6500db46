//! Finds the runs that the nightly gate is asked of.

use super::{RunReader, Wanted, comparison};
use crate::access::{Caller, Refusal};
use anyhow::Context;
use anyhow::{Result, ensure};
use serde_json::json;
use std::collections::BTreeSet;
use std::time::Duration;
use trainmeter_analysis::compare::gate::NightlyGate;
use trainmeter_analysis::compare::{Comparison, Rules, Side};
use trainmeter_model::text::duration;
use trainmeter_model::{Condition, Meaning, RunQuery, RunSummary, Status};
use trainmeter_proto::names;
use trainmeter_store::catalog::Catalog;
use trainmeter_store::history;

/// The runs of one name and some labels.
pub struct RunSeries {
    /// Oldest first.
    pub runs: Vec<RunSummary>,
    /// Such as `bert with branch=main`.
    pub title: String,
    /// Why a run that may be the newest, or the first, cannot be read.
    pub doubts: Vec<String>,
    /// The ids of runs that were pruned or moved away, and of which only a summary is left.
    pub removed: BTreeSet<String>,
}

/// Whether a run that cannot be read may be of this name, and the newest or the first. Only its id can tell.
fn may_matter(id: &str, name: &str, runs: &[RunSummary]) -> bool {
    let Some((stem, minute)) = names::stem_and_minute(id) else { return true };
    let minute_of = |run: Option<&RunSummary>| {
        Some(jiff::Timestamp::from_millisecond(run?.order().0?).ok()?.strftime("%Y%m%d%H%M").to_string())
    };
    let span = minute_of(runs.first()).zip(minute_of(runs.last()));
    stem == names::stem(name, "run") && span.is_none_or(|(first, last)| *minute <= *first || *minute >= *last)
}

/// Whether it is about something that is settled before a run can go wrong.
fn says_where_it_ran(condition: &Condition, runs: &[RunSummary]) -> bool {
    let mut meanings = runs.iter().filter_map(|run| run.look_up(&condition.key));
    meanings.any(|(meaning, _)| matches!(meaning, Meaning::Label | Meaning::Field("node" | "user")))
}

impl RunSeries {
    /// The name, the labels, the node, the GPU and the user choose the newest run. Other filters narrow only the runs before it, since
    /// they could otherwise hide tonight's failure.
    pub async fn of(
        reader: &dyn RunReader,
        name: &str,
        query: RunQuery,
        caller: &Caller,
    ) -> Result<Self, Refusal> {
        let Catalog { mut runs, mut unreadable, foreign } =
            reader.list_wanted(Wanted { name: Some(name), usage: false }).await?;
        // Damage can make a result of ours look like somebody else's. Its records then tell.
        for id in foreign {
            match reader.look_up(&id).await {
                Ok(found) => runs.extend(found.as_ref().map(RunSummary::of)),
                Err(error) => unreadable.push((id, error)),
            }
        }
        let (mut history, unread_history) = match reader.history(&history::series_key(name)).await {
            Ok(history) => (history, None),
            Err(error) => (Vec::new(), Some(format!("a pruned run may be the baseline, and {error:#}"))),
        };
        let present = BTreeSet::from_iter(runs.iter().map(|run| &run.id));
        history.retain(|run| !present.contains(&run.id));
        let removed = history.iter().map(|run| run.id.clone()).collect();
        runs.extend(history);
        let all = Catalog { runs, unreadable, ..Catalog::default() };
        let Catalog { mut runs, unreadable, .. } = super::only_theirs(all, reader, caller).await;
        super::check(&query, &runs)?;
        let of_the_place =
            query.conditions.iter().filter(|one| says_where_it_ran(one, &runs)).cloned().collect();
        let series = RunQuery {
            name: Some(name.into()),
            labels: query.labels.clone(),
            conditions: of_the_place,
            ..RunQuery::default()
        };
        let of_gpus = query.conditions.iter().filter(|one| ["gpu", "run.gpu"].contains(&one.key.as_str()));
        let model = RunQuery { conditions: of_gpus.cloned().collect(), ..RunQuery::default() };
        // A run that failed before it saw a GPU may be tonight's.
        runs.retain(|run| series.matches(run) && (run.gpu_names.is_empty() || model.matches(run)));
        runs.sort_by(|a, b| a.order().cmp(&b.order()));
        let doubts = unreadable.iter().filter(|(id, _)| may_matter(id, name, &runs));
        let doubts = doubts
            .map(|(id, error)| {
                format!("{id} cannot be read, and may be the newest run or the baseline: {error:#}")
            })
            .chain(unread_history)
            .collect();
        let newest = runs.pop();
        let runs = Vec::from_iter(reader.select(&runs, &query).await?.into_iter().chain(newest));
        let labels = String::from_iter(query.labels.iter().map(|(key, value)| format!(" {key}={value}")));
        let title = if labels.is_empty() { name.into() } else { format!("{name} with{labels}") };
        Ok(Self { runs, title, doubts, removed })
    }

    async fn sides(&self, reader: &dyn RunReader, ids: &[String]) -> Result<Vec<Side>, Refusal> {
        let mut sides = Vec::new();
        for id in ids {
            match self.runs.iter().find(|run| run.id == *id && self.removed.contains(id)) {
                Some(run) => sides.push(Side { result: run.to_result(), setup: Default::default() }),
                None => sides
                    .extend(comparison::sides(reader, std::slice::from_ref(id), &Caller::default()).await?),
            }
        }
        Ok(sides)
    }

    /// Makes a run, by default the newest, the baseline. Returns its id and the reason that is kept with it.
    pub async fn accept(
        mut self,
        reader: &dyn RunReader,
        id: Option<&str>,
        reason: Option<String>,
        rules: &Rules,
    ) -> Result<(String, String)> {
        if let Some(doubt) = self.doubts.first().filter(|_| id.is_none()) {
            anyhow::bail!("{doubt}; name the run to accept");
        }
        let place = self.runs.iter().rposition(|run| id.is_none_or(|id| run.id == id));
        let place = place.with_context(|| {
            format!(
                "there is no run {}named {} in {reader}",
                id.map_or(String::new(), |id| format!("{id} ")),
                self.title
            )
        })?;
        self.runs.truncate(place + 1);
        let id = self.runs[place].id.clone();
        ensure!(self.runs[place].status != Status::Running, "{id} is still running");
        ensure!(
            self.runs[place].is_good(),
            "{id} did not do its work, so it cannot be a baseline; `trainmeter show {id}` says why"
        );
        ensure!(
            !self.runs[place].excluded,
            "{id} is kept out of baselines; `trainmeter edit {id} --include` lets it in"
        );
        ensure!(!self.removed.contains(&id), "{id} has been pruned or moved away; accept a later run");
        let has_rate = |run: &RunSummary| run.throughput.iter().any(|entry| entry.rate().is_some());
        ensure!(
            has_rate(&self.runs[place]) || !self.runs.iter().any(has_rate),
            "{id} has no throughput, so nothing could be held against it"
        );
        let reason = match reason {
            Some(reason) => reason,
            None => {
                let checks = self.judge(reader, rules, Duration::MAX).await.checks;
                let rate = checks.iter().find(|check| check.compares_rates());
                rate.map_or("no reason was given".into(), |rate| {
                    format!("no reason was given; the gate said {}", rate.message)
                })
            }
        };
        let note = json!({"reason": reason}).to_string().into_bytes();
        reader
            .attach(&id, names::ACCEPTANCE_FILE, note, &Default::default())
            .await
            .with_context(|| format!("cannot accept {id}"))?;
        Ok((id, reason))
    }

    /// Whatever keeps it from judging tonight's run is inconclusive, and never a pass.
    pub async fn judge(&self, reader: &dyn RunReader, rules: &Rules, max_age: Duration) -> Comparison {
        let candidate = Vec::from_iter(self.runs.last().map(|run| run.id.clone()));
        let undecided = |reason: String| Comparison::undecided(rules, candidate.clone(), reason);
        if let Some(doubt) = self.doubts.first() {
            return undecided(doubt.clone());
        }
        let Some((gate, newest)) = NightlyGate::of(&self.runs, rules).zip(self.runs.last()) else {
            return undecided(format!("there is no run named {} in {reader}", self.title));
        };
        if self.removed.contains(&newest.id) {
            return undecided(format!("the newest run, {}, has been pruned or moved away", newest.id));
        }
        let age_s = newest.ended_unix_s().map(|ended_s| trainmeter_store::now_unix_s() - ended_s);
        let is_running = newest.status == Status::Running;
        if !is_running && age_s.is_none_or(|age_s| age_s > max_age.as_secs_f64()) {
            let when = age_s.map_or("at an unknown time".into(), |age_s| format!("{} ago", duration(age_s)));
            return undecided(format!(
                "the newest run, {}, ended {when}, and --max-age is {}; was a later one not stored?",
                newest.id,
                duration(max_age.as_secs_f64())
            ));
        }
        let mut sides: [Vec<_>; 3] = Default::default();
        for (ids, sides) in gate.wanted().iter().zip(&mut sides) {
            match self.sides(reader, ids).await {
                Ok(found) => *sides = found,
                Err(error) => return undecided(format!("a run cannot be read: {error}")),
            }
        }
        let mut comparison = gate.conclude(&sides, rules);
        // The setup of a run that is gone is not known.
        let [baseline, _, onset] = gate.wanted();
        if if onset.is_empty() { baseline } else { onset }.iter().any(|id| self.removed.contains(id)) {
            comparison.differences.retain(|difference| !difference.baseline.is_empty());
        }
        comparison
    }
}
