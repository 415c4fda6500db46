//! Runs a plan's jobs, so many at a time, and prints what came of them.

use super::follow::{CreatedObjects, Outcome, Submission};
use super::{Interrupted, LaunchFlags, Site, Terminal, prepare, report};
use crate::file::File;
use crate::plan::{Job, Plan, Post, TAG_LABEL};
use anyhow::{Context, Result, ensure};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use std::time::Duration;
use trainmeter_agent::user;
use trainmeter_analysis::accept::Fitness;
use trainmeter_model::matrix::{CASE_LABEL, SERIES_LABEL};
use trainmeter_model::text::plural;
use trainmeter_model::{EndReason, Status};

/// Past so many jobs at once, each is looked at less often.
const JOBS_POLLED_IN_A_SECOND: usize = 8;

/// The outcome of each job that an earlier command has finished in the same series.
async fn finished(plan: &Plan, site: &Site) -> Result<Vec<Option<Outcome>>> {
    let mut runs = if plan.series.is_some() { site.results.list().await?.runs } else { Vec::new() };
    runs.retain(|run| {
        run.status == Status::Succeeded
            && run.end_reason != Some(EndReason::Terminated)
            && run.labels.get(SERIES_LABEL) == plan.series.as_ref().map(|(_, id)| id)
    });
    let mut outcomes = Vec::new();
    for job in &plan.jobs {
        let run = runs.iter().rfind(|run| run.labels.get(CASE_LABEL) == Some(&job.case));
        let mut is_left = false;
        for object in job.objects.iter().filter(|object| run.is_some() && object.decides) {
            is_left |= site.cluster.find(&object.manifest).await?.is_some();
        }
        outcomes.push(match run.filter(|_| !is_left) {
            Some(run) => Some(Outcome { failure: None, result: Some(site.results.show(&run.id).await?) }),
            None => None,
        });
    }
    Ok(outcomes)
}

/// Returns the verdict on the nodes, if the plan is one for each node or pair.
pub async fn run(
    plan: &Plan,
    file: Option<&File>,
    site: &Site,
    flags: &LaunchFlags,
    terminal: Terminal<'_>,
) -> Result<Option<Fitness>> {
    let mut outcomes = finished(plan, site).await?;
    let mut waiting =
        Vec::from_iter(plan.jobs.iter().enumerate().filter(|(index, _)| outcomes[*index].is_none()));
    let at_once = plan.at_once.unwrap_or(usize::MAX).min(waiting.len());
    let nodes = Vec::from_iter(waiting.iter().flat_map(|(_, job)| &job.nodes));
    let must_wait =
        at_once < waiting.len() || (1..nodes.len()).any(|index| nodes[..index].contains(&nodes[index]));
    ensure!(
        !flags.detach || !must_wait,
        "--detach starts every job at once, and these must take turns; a benchmark's `concurrency` says how many may run"
    );
    let has_post_job = waiting.iter().any(|(_, job)| matches!(job.post, Some(Post::Job(_))));
    ensure!(site.chart.is_some() || !has_post_job, "a post-job needs the chart's collector");
    let own = waiting.iter().flat_map(|(_, job)| &job.objects).map(|object| (object, plan.series.is_some()));
    if !flags.detach {
        site.cluster
            .pods(&site.namespace, TAG_LABEL)
            .await
            .context("the jobs' pods could not be followed")?;
    }
    prepare::rehearse(plan.shared.iter().map(|object| (object, true)).chain(own), file, site).await?;

    if let Some((_, series)) = &plan.series {
        user::say(&format!(
            "series {series}: {} to run, {} done before",
            plural(waiting.len(), "job"),
            plan.jobs.len() - waiting.len()
        ));
    }
    let launch = Submission {
        site,
        flags,
        timeout: flags.timeout.or(plan.timeout),
        poll_interval: Duration::from_secs(at_once.div_ceil(JOBS_POLLED_IN_A_SECOND).max(1) as u64),
        interrupted: (terminal.interruption)()?,
        last_running: Default::default(),
    };
    for (job, outcome) in plan.jobs.iter().zip(&mut outcomes).filter(|_| !flags.detach) {
        if let Some(run) = outcome.take().and_then(|kept| kept.result) {
            *outcome = Some(launch.catch_up(job, run).await);
        }
    }
    let mut shared = CreatedObjects::default();
    let begun = launch.create_shared(&plan.shared, &mut shared).await;
    let (mut running, mut taken) = (FuturesUnordered::new(), Vec::<&String>::new());
    while begun.is_ok() {
        let is_free = |(_, job): &(usize, &Job)| job.nodes.iter().all(|node| !taken.contains(&node));
        if let Some(position) =
            waiting.iter().position(is_free).filter(|_| running.len() < at_once && !launch.is_interrupted())
        {
            let (index, job) = waiting.remove(position);
            taken.extend(&job.nodes);
            running.push(launch.run(job).map(move |outcome| (index, outcome)));
            continue;
        }
        let Some((index, outcome)) = running.next().await else { break };
        taken.retain(|node| !plan.jobs[index].nodes.contains(node));
        outcomes[index] = Some(outcome);
    }
    if begun.is_err() || launch.is_interrupted() || !(flags.keep || flags.detach) {
        launch.remove(&shared).await;
    }
    begun?;
    let results = Vec::from_iter(outcomes.iter().flatten().filter_map(|outcome| outcome.result.as_ref()));
    let verdict = plan.series.as_ref().filter(|_| plan.needs_nodes && !flags.detach).map(|(_, series)| {
        let nodes = plan.jobs.iter().flat_map(|job| job.nodes.clone()).collect();
        (terminal.accept)(&results, nodes, &format!("{SERIES_LABEL}={series}"))
    });
    let judged = verdict.as_ref().and_then(|verdict| verdict.as_ref().ok());
    (terminal.print)(&report::of(plan, &outcomes, judged, site, flags))?;
    let failures = outcomes
        .iter()
        .filter(|outcome| outcome.as_ref().is_none_or(|outcome| outcome.failure.is_some()))
        .count();
    if let Some((_, series)) = plan.series.as_ref().filter(|_| failures > 0 || flags.detach) {
        user::say(&format!("to go on with this series, add --resume {series}"));
    }
    ensure!(!launch.is_interrupted(), Interrupted);
    ensure!(failures == 0, "{failures} of {} failed", plural(plan.jobs.len(), "job"));
    Ok(verdict.transpose()?.map(|cluster| cluster.verdict))
}
