//! Finds the runs that a comparison is asked of.

use super::{RunReader, Selection, check};
use crate::access::{Caller, Refusal};
use trainmeter_analysis::compare::{Comparison, Rules, Side};
use trainmeter_model::matrix::sets_the_work;
use trainmeter_model::{Condition, RateUnit, RunSummary};
use trainmeter_store::catalog::Catalog;

const MOST_RUNS_OF_A_SIDE: usize = 200;

pub struct ComparisonRequest {
    pub baseline: Option<Selection>,
    pub candidate: Selection,
    pub rules: Rules,
}

impl Selection {
    /// A baseline has only good runs, and no candidate. If a candidate is of its series, `last` counts back from there.
    fn fit_for_a_baseline(&self, runs: &[RunSummary], candidates: &[String]) -> Vec<RunSummary> {
        let query = &self.query;
        let is_own =
            |run: &RunSummary| query.last.is_some() && query.matches(run) && candidates.contains(&run.id);
        let runs = &runs[..runs.iter().rposition(is_own).unwrap_or(runs.len())];
        runs.iter().filter(|run| run.fits_a_baseline() && !candidates.contains(&run.id)).cloned().collect()
    }

    async fn of_a_side(
        &self,
        reader: &dyn RunReader,
        runs: &[RunSummary],
        caller: &Caller,
    ) -> Result<Vec<Side>, Refusal> {
        let ids = match self.names.is_empty() {
            true => reader.select(runs, &self.query).await?.into_iter().map(|run| run.id).collect(),
            false => self.ids(reader, caller).await?,
        };
        if ids.len() > MOST_RUNS_OF_A_SIDE {
            let (text, count) = (&self.text, ids.len());
            return Err(Refusal::Invalid(format!("{text} matches {count} runs; narrow it, as with last=10")));
        }
        let folders = self
            .folders
            .iter()
            .map(|view| Side { result: view.result.clone(), setup: view.details.setup.clone() });
        Ok(sides(reader, &ids, caller).await?.into_iter().chain(folders).collect())
    }

    /// Its terms that choose the work, such as `bs=64`.
    fn work(&self) -> Vec<&Condition> {
        self.query.conditions.iter().filter(|condition| sets_the_work(&condition.key)).collect()
    }
}

pub async fn sides(reader: &dyn RunReader, ids: &[String], caller: &Caller) -> Result<Vec<Side>, Refusal> {
    let mut sides = Vec::new();
    for id in ids {
        reader.check_reader(id, caller).await?;
        let view =
            reader.view(id).await?.ok_or_else(|| Refusal::NotFound(format!("there is no run {id}")))?;
        sides.push(Side { result: view.result, setup: view.details.setup });
    }
    Ok(sides)
}

pub async fn compare(
    reader: &dyn RunReader,
    question: &ComparisonRequest,
    caller: &Caller,
) -> Result<Comparison, Refusal> {
    let ComparisonRequest { baseline, candidate, rules } = question;
    let both = || baseline.iter().chain([candidate]);
    let needs_list = both().any(|side| side.names.is_empty());
    let Catalog { runs, unreadable, .. } =
        if needs_list { super::visible(reader, caller).await? } else { Catalog::default() };
    both().try_for_each(|side| check(&side.query, &runs))?;
    // Failed runs are candidates too, so that a failure is not passed over for an older success.
    let after = candidate.of_a_side(reader, &runs, caller).await?;
    if after.is_empty() {
        return Err(Refusal::NotFound(format!("no run matches {}", candidate.text)));
    }
    let ids = Vec::from_iter(after.iter().map(|side| side.result.id.clone()));
    let before = match baseline {
        Some(baseline) => {
            baseline.of_a_side(reader, &baseline.fit_for_a_baseline(&runs, &ids), caller).await?
        }
        None => Vec::new(),
    };
    let is_of_work =
        |unit: &String| matches!(unit.to_lowercase().parse(), Ok(RateUnit::Samples | RateUnit::Tokens));
    let across_batches = rules.unit.as_ref().is_some_and(is_of_work)
        || (both().all(|side| !side.work().is_empty()) && both().any(|side| side.work() != candidate.work()));
    let rules = Rules { across_batches, ..rules.clone() };
    let mut comparison =
        trainmeter_analysis::compare::compare(&before, &after, &rules).map_err(Refusal::Invalid)?;
    if let Some(baseline) = baseline.as_ref().filter(|_| before.is_empty()) {
        comparison.notes.push(format!("there is no baseline: no other good run matches {}", baseline.text));
    }
    if let Some(id) = ids.iter().find(|id| comparison.baseline.contains(id)) {
        comparison.notes.push(format!("{id} is on both sides"));
    }
    for (id, error) in unreadable {
        let message = format!("{id} cannot be read, and may belong to a selection: {error:#}");
        if candidate.names.is_empty() { comparison.doubt(message) } else { comparison.notes.push(message) }
    }
    Ok(comparison)
}
