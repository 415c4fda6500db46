//! `doctor --cluster`: runs a tiny job under each operator that is installed, and says what came of it.

use super::follow::{CreatedObjects, Submission};
use super::trial_jobs::{self, Trial};
use super::{Interrupted, LaunchFlags, Site, prepare};
use crate::manifests;
use crate::plan::Plan;
use crate::state::{self, JobState};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use tokio::sync::watch;
use trainmeter_agent::delivery::CollectorCredentials;
use trainmeter_agent::doctor::{Diagnosis, Severity, TRIAL_STEPS};
use trainmeter_agent::{cli, user};
use trainmeter_model::text::{self, plural};
use trainmeter_model::{RunResult, Status};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct TrialFlags {
    /// The longest that each of those jobs may take
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = cli::duration, requires = "cluster")]
    timeout: Duration,
    /// The image of the RayJob among them; the others run in the agent's
    #[arg(long, value_name = "IMAGE", default_value = "rayproject/ray:2.46.0", requires = "cluster")]
    ray_image: String,
}

pub async fn try_each_kind(
    site: &Site,
    flags: &TrialFlags,
    credentials: &CollectorCredentials,
    interrupted: watch::Receiver<bool>,
) -> Result<Vec<Diagnosis>> {
    let chart = site.chart.as_ref().context("the check needs the chart")?;
    let launch = LaunchFlags::default();
    let submission = Submission {
        site,
        flags: &launch,
        timeout: None,
        poll_interval: POLL_INTERVAL,
        interrupted,
        last_running: Default::default(),
    };
    let (mut checks, mut absent, mut trials) = (Vec::new(), Vec::new(), Vec::new());
    for mut trial in trial_jobs::all(&chart.settings, &flags.ray_image, &site.namespace) {
        let objects = || trial.job.objects.iter().map(|object| &object.manifest);
        if !site.cluster.has_kind_of(&trial.job.objects[0].manifest).await? {
            absent.push(trial.job.title);
        } else if chart.has_webhook {
            trials.push(trial);
        } else if objects().any(manifests::needs_webhook) {
            checks.push(Diagnosis::new(
                &trial.job.title,
                Severity::Note,
                "not tried, since only the webhook can measure it",
            ));
        } else {
            let mut plan = Plan { jobs: vec![trial.job], ..Plan::default() };
            prepare(&mut plan, &launch, Some(site), None, credentials).await?;
            trial.job = plan.jobs.remove(0);
            trials.push(trial);
        }
    }
    let titles = Vec::from_iter(trials.iter().map(|trial| trial.job.title.as_str()));
    user::say(&format!("running a tiny job of each kind in {}: {}", site.namespace, titles.join(", ")));
    let outcomes =
        futures::future::join_all(trials.iter().map(|trial| run(&submission, trial, flags.timeout))).await;
    ensure!(!submission.is_interrupted(), Interrupted);
    checks.extend(titles.into_iter().zip(outcomes).map(|(title, outcome)| Diagnosis::of(title, outcome)));
    checks.extend(
        (!absent.is_empty()).then(|| Diagnosis::new("not installed", Severity::Note, absent.join(", "))),
    );
    Ok(checks)
}

async fn run(submission: &Submission<'_>, trial: &Trial, timeout: Duration) -> Result<String> {
    let mut created_objects = CreatedObjects::default();
    let mut job = trial.job.clone();
    let outcome = async {
        // A TrainJob is refused until its operator has seen its runtime.
        for runtime in Vec::from_iter(job.objects.extract_if(.., |object| !object.decides)) {
            submission.create_shared(&[runtime], &mut created_objects).await?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        submission.create(&mut job, &mut created_objects).await?;
        submission.unless_interrupted(follow(submission, trial, &mut created_objects, timeout)).await
    };
    let outcome = outcome.await;
    submission.remove(&created_objects).await;
    outcome
}

async fn follow(
    submission: &Submission<'_>,
    trial: &Trial,
    created_objects: &mut CreatedObjects,
    timeout: Duration,
) -> Result<String> {
    let (began, job, results) = (Instant::now(), &trial.job, &submission.site.results);
    let mut has_failed = false;
    loop {
        let verdict = async {
            let (state, pods) = submission.observe(job, created_objects).await?;
            submission.report_crashes(job, &pods, created_objects).await;
            has_failed = matches!(state, JobState::Failed(_));
            let mut runs = Vec::new();
            for run in results
                .list_wanted(trainmeter_collector::reader::Wanted { name: Some(&job.tag), usage: false })
                .await?
                .runs
                .iter()
                .filter(|run| run.name == job.tag)
            {
                runs.extend(results.look_up(&run.id).await?);
            }
            judge(trial, &state, &runs)
        };
        match verdict.await {
            Err(_) if began.elapsed() < timeout && !has_failed => tokio::time::sleep(POLL_INTERVAL).await,
            verdict => return verdict,
        }
    }
}

/// What works, or the first thing that does not yet.
fn judge(trial: &Trial, state: &JobState, runs: &[RunResult]) -> Result<String> {
    let never_ends = trial.job.objects.iter().any(|object| state::never_ends(&object.manifest));
    match state {
        JobState::Succeeded => {}
        JobState::Running if never_ends => {}
        JobState::Running => bail!("its operator has not ended it"),
        JobState::Queued(reason) => bail!("it waits: {reason}"),
        JobState::Pending(reason)
        | JobState::Stuck(reason)
        | JobState::CannotStart(reason)
        | JobState::Failed(reason) => {
            bail!("{reason}")
        }
    }
    let run = match runs {
        [] => bail!(
            "it ran, and nothing reached the collector; check that this namespace's pods may connect to it"
        ),
        [run] => run,
        several => bail!("its pods became {} runs, not one", several.len()),
    };
    let members = BTreeSet::from_iter(run.attempts.iter().map(|attempt| attempt.member.as_str()));
    let (id, names) = (&run.id, Vec::from_iter(members.iter().copied()).join(", "));
    ensure!(
        members.len() == trial.pods,
        "it has {}, and the run {id} has only {names}",
        plural(trial.pods, "pod")
    );
    let status = if never_ends { Status::Running } else { Status::Succeeded };
    ensure!(run.status == status, "the run {id} is {}, not {status}", run.status);
    let rate =
        run.throughput.first().and_then(text::rate).filter(|_| run.steps.last == Some(TRIAL_STEPS as i64));
    let rate = rate.with_context(|| format!("the run {id} lacks the job's steps"))?;
    Ok(format!("one run of {names}, at {rate}: {id}"))
}
