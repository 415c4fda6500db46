//! What `submit` prints when its jobs have ended.

use super::follow::Outcome;
use super::{LaunchFlags, Site};
use crate::plan::Plan;
use serde_json::json;
use trainmeter_analysis::accept::ClusterVerdict;
use trainmeter_analysis::table::table;
use trainmeter_model::text::pretty_json;
use trainmeter_render::{acceptance, summary};

pub fn of(
    plan: &Plan,
    outcomes: &[Option<Outcome>],
    verdict: Option<&ClusterVerdict>,
    site: &Site,
    flags: &LaunchFlags,
) -> String {
    let jobs = || plan.jobs.iter().zip(outcomes);
    if flags.detach {
        let begun = Vec::from_iter(
            jobs().filter(|(_, outcome)| outcome.as_ref().is_some_and(|outcome| outcome.failure.is_none())),
        );
        let ids = Vec::from_iter(begun.iter().map(|(job, outcome)| {
            outcome.iter().flat_map(|outcome| &outcome.result).next().map_or(&job.run_id, |run| &run.id)
        }));
        return if flags.json { pretty_json(&ids) } else { ids.iter().map(|id| format!("{id}\n")).collect() };
    }
    if let ([only], None) = (outcomes, &plan.series) {
        let result = only.as_ref().and_then(|outcome| outcome.result.as_ref());
        return result.map_or(String::new(), |result| {
            if flags.json {
                pretty_json(result)
            } else {
                summary::render(result, Some(&site.results.locate(&result.id))) + "\n"
            }
        });
    }
    let trials = jobs().map(|(job, outcome)| match outcome {
        Some(Outcome { failure, result }) => job.trial(failure.is_none(), result.as_ref()),
        None => job.trial(false, None),
    });
    let table = table(&Vec::from_iter(trials), None);
    if !flags.json {
        let verdict = verdict.map_or(String::new(), |verdict| format!("\n{}", acceptance::text(verdict)));
        return trainmeter_render::table::text(&table) + &verdict;
    }
    let described = jobs().map(|(job, outcome)| {
        let failure = outcome.as_ref().map_or(Some("it was not started"), |outcome| outcome.failure.as_deref());
        json!({"job": job.title, "failure": failure, "result": outcome.as_ref().map(|outcome| &outcome.result)})
    });
    pretty_json(
        &json!({"series": plan.series.as_ref().map(|(_, id)| id), "rows": table.rows, "notes": table.notes, "acceptance": verdict, "jobs": Vec::from_iter(described)}),
    )
}
