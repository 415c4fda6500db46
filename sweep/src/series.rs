//! Runs a plan's trials, and says how each went.

use crate::options::Options;
use crate::plan::{Plan, PlannedTrial};
use crate::{process, slurm};
use anyhow::{Context, Result, ensure};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::sys::resource::{Resource, getrlimit};
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::time::Duration;
use tokio::sync::watch;
use trainmeter_agent::{terminate, user};
use trainmeter_analysis::table::why_it_failed;
use trainmeter_collector::reader::RunReader;
use trainmeter_model::matrix::{CASE_LABEL, SERIES_LABEL};
use trainmeter_model::text::{duration, plural, rate};
use trainmeter_model::{CrashCause, EndReason, RunResult, RunSummary, Status};

/// How often, and how far apart, a run is looked at whose agents have gone but which has not yet ended.
const LAST_LOOKS: (u32, Duration) = (40, Duration::from_millis(500));

/// The agents end a trial whose time is up, which loses no records. After this much more, the sweep does.
const TIME_PAST_THE_LIMIT: Duration = Duration::from_secs(20);
const MARK: &str = "TRAINMETER_TRIAL";
const FILES_OF_A_TRIAL: u64 = 4;

pub struct Outcome {
    pub failure: Option<String>,
    pub result: Option<RunResult>,
}

impl Outcome {
    /// That is an answer which a sweep looks for, and no mistake.
    pub fn ran_out_of_memory(&self) -> bool {
        self.result.as_ref().is_some_and(|run| {
            run.end_reason == Some(EndReason::OomKilled)
                || run.crash().is_some_and(|crash| {
                    crash.message.contains("MemoryError")
                        || crash
                            .evidence
                            .get("cause")
                            .is_some_and(|cause| *cause == CrashCause::CudaOom.to_string())
                })
        })
    }

    fn told(&self) -> String {
        let Some(run) = &self.result else {
            return format!("failed: {}", self.failure.as_deref().unwrap_or(""));
        };
        let what = match &self.failure {
            Some(failure) => format!("failed: {failure:.200}"),
            None => run.throughput.first().and_then(rate).unwrap_or("no throughput".into()),
        };
        format!("{what} ({}, {})", duration(run.duration_s.unwrap_or(0.0)), run.id)
    }
}

pub struct Series<'a> {
    pub id: String,
    plan: &'a Plan,
    options: &'a Options,
    results: &'a dyn RunReader,
    /// For each trial, unless it has not run to its end.
    pub outcomes: Vec<Option<Outcome>>,
}

/// What the trials that run at once have in common.
struct Shared<'a> {
    /// The flags that tell `run` where its records go.
    destination: &'a [OsString],
    interrupted: watch::Receiver<bool>,
    bar: ProgressBar,
    warnings: RefCell<BTreeSet<String>>,
}

impl<'a> Series<'a> {
    /// A new series, or with `--resume` an earlier one with the trials that have succeeded in it.
    pub async fn open(plan: &'a Plan, options: &'a Options, results: &'a dyn RunReader) -> Result<Self> {
        let outcomes = plan.trials.iter().map(|_| None).collect();
        let mut series =
            Self { id: trainmeter_store::new_run_id(&plan.name), plan, options, results, outcomes };
        let Some(wanted) = &options.resume else { return Ok(series) };
        let mut runs = results.list().await?.runs;
        let latest = || {
            runs.iter()
                .filter(|run| run.name == plan.name)
                .filter_map(|run| run.labels.get(SERIES_LABEL))
                .next_back()
        };
        series.id = wanted
            .as_ref()
            .or_else(latest)
            .with_context(|| format!("{} has no series to resume in {results}", plan.name))?
            .clone();
        runs.retain(|run| run.labels.get(SERIES_LABEL) == Some(&series.id));
        ensure!(!runs.is_empty(), "there is no series {} in {results}", series.id);
        let done = runs
            .iter()
            .filter(|run| run.is_good())
            .filter_map(|run| Some((run.labels.get(CASE_LABEL)?, &run.id)));
        let done = HashMap::<_, _>::from_iter(done);
        for (trial, outcome) in plan.trials.iter().zip(&mut series.outcomes) {
            if let Some(id) = done.get(&trial.key) {
                *outcome = Some(Outcome { failure: None, result: Some(results.show(id).await?) });
            }
        }
        Ok(series)
    }

    /// No node has two trials at once.
    pub async fn run(&mut self, destination: &[OsString], interrupted: watch::Receiver<bool>) -> Result<()> {
        let (trials, mut outcomes) = (&self.plan.trials, std::mem::take(&mut self.outcomes));
        let mut waiting = Vec::from_iter((0..trials.len()).filter(|&index| outcomes[index].is_none()));
        let mut done = trials.len() - waiting.len();
        let before = if done > 0 { format!(", {done} done before") } else { String::new() };
        user::say(&format!("series {}: {} to run{before}", self.id, plural(waiting.len(), "trial")));
        let bar = if self.options.show_output {
            ProgressBar::hidden()
        } else {
            ProgressBar::new(waiting.len() as u64)
        };
        let style = ProgressStyle::with_template(
            "{bar:30} {pos} of {len}, {elapsed} so far, {eta} left  {wide_msg}",
        )?;
        let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_secs(1));
        let shared = Shared { destination, interrupted, bar, warnings: RefCell::default() };
        let usual = if self.plan.nodes.is_empty() { 1 } else { u32::MAX };
        let (most_files, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let at_once = u64::from(self.options.concurrency.unwrap_or(usual))
            .min(most_files / FILES_OF_A_TRIAL)
            .max(1) as usize;
        let (mut running, mut taken) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            let has_room = running.len() < at_once && !*shared.interrupted.borrow();
            let is_free = |&index: &usize| trials[index].case.nodes.iter().all(|node| !taken.contains(node));
            if let Some(position) = has_room.then(|| waiting.iter().position(is_free)).flatten() {
                let index = waiting.remove(position);
                taken.extend(&trials[index].case.nodes);
                running.push(self.run_trial(&trials[index], &shared).map(move |outcome| (index, outcome)));
                continue;
            }
            let Some((index, outcome)) = running.next().await else { break };
            taken.retain(|node| !trials[index].case.nodes.contains(node));
            outcomes[index] = outcome
                .unwrap_or_else(|error| Some(Outcome { failure: Some(format!("{error:#}")), result: None }));
            if let Some(outcome) = &outcomes[index] {
                done += 1;
                let line = format!("[{done}/{}] {}", trials.len(), trials[index].title);
                shared.bar.suspend(|| user::say(&format!("{}: {}", line.trim_end(), outcome.told())));
                shared.bar.inc(1);
            }
        }
        drop(running);
        self.outcomes = outcomes;
        Ok(())
    }

    fn command(
        &self,
        trial: &PlannedTrial,
        id: &str,
        destination: &[OsString],
    ) -> Result<tokio::process::Command> {
        let mut words = Vec::from_iter(trial.launcher.iter().map(OsString::from));
        words.extend([std::env::current_exe()?.into(), "run".into()]);
        words.extend(destination.iter().cloned());
        let series = format!("--label={SERIES_LABEL}={}", self.id);
        let own = [format!("--name={}", self.plan.name), format!("--run-id={id}"), series, "--".into()];
        words.extend(trial.flags.iter().chain(&own).chain(&trial.command).map(Into::into));
        let mut command = tokio::process::Command::new(&words[0]);
        command.args(&words[1..]).envs([(MARK, id), ("TRAINMETER_QUIET", "1")]);
        if let Some(limit) = self.options.timeout {
            command.env(
                "TRAINMETER_DEADLINE_UNIX_S",
                (trainmeter_store::now_unix_s() + limit.as_secs_f64()).to_string(),
            );
        }
        // An srun in the job would wait for ever on the ranks whose agents have seen no steps.
        let ends_early =
            trial.flags.iter().any(|flag| flag.starts_with("--until=") || flag.starts_with("--max-steps="));
        if ends_early && std::env::var_os("SLURM_WAIT").is_none() {
            command.env("SLURM_WAIT", slurm::WAIT_S.to_string());
        }
        Ok(command)
    }

    /// `None` if it was interrupted.
    async fn run_trial(&self, trial: &PlannedTrial, shared: &Shared<'_>) -> Result<Option<Outcome>> {
        let (id, mut interrupted) =
            (trainmeter_store::new_run_id(&self.plan.name), shared.interrupted.clone());
        shared.bar.set_message(trainmeter_proto::text::printable(&trial.title));
        let limit = self.options.timeout.unwrap_or(Duration::MAX);
        let cut_short = tokio::time::timeout(limit.saturating_add(TIME_PAST_THE_LIMIT), async move {
            interrupted.wait_for(|is| *is).await.map(drop)
        });
        let warn = |message: &str| {
            if shared.warnings.borrow_mut().insert(message.into()) {
                shared.bar.suspend(|| user::say(message));
            }
        };
        let ended = process::run(
            self.command(trial, &id, shared.destination)?,
            self.options.show_output,
            cut_short,
            warn,
        )
        .await?;
        // One with a session of its own, as torchrun's workers have, would slow the next trial.
        terminate::kill_marked(&format!("{MARK}={id}"));
        if ended.was_cut_short && *shared.interrupted.borrow() {
            return Ok(None);
        }
        let result = self.result(&id).await?;
        let failure = match &result {
            _ if ended.was_cut_short
                || result.as_ref().is_some_and(|run| run.end_reason == Some(EndReason::TimedOut)) =>
            {
                Some(format!("it took longer than {}", duration(limit.as_secs_f64())))
            }
            None if ended.last_words.is_empty() => {
                Some(format!("it left no run in {}, which all nodes must share", self.results))
            }
            None => Some(format!("it left no run in {}: {}", self.results, ended.last_words)),
            Some(run) => (!RunSummary::of(run).is_good()).then(|| why_it_failed(run)),
        };
        Ok(Some(Outcome { failure, result }))
    }

    async fn result(&self, id: &str) -> Result<Option<RunResult>> {
        for _ in 0..LAST_LOOKS.0 {
            match self.results.look_up(id).await? {
                None => return Ok(None),
                Some(run) if run.status == Status::Running => tokio::time::sleep(LAST_LOOKS.1).await,
                Some(_) => break,
            }
        }
        self.results.show(id).await.map(Some)
    }
}
