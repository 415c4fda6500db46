//! One job, from its creation to its removal.

use super::{LaunchFlags, Site};
use crate::cluster::{Handle, Rejection};
use crate::plan::{Job, Object, TAG_LABEL};
use crate::state::{self, JobState};
use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use std::cell::Cell;
use std::collections::HashSet;
use std::time::{Duration, Instant};
use tokio::sync::watch;
use trainmeter_agent::user;
use trainmeter_model::{RunResult, Status, text};
use trainmeter_proto::text::printable;

/// The kubelet has then tried to pull an image twice or more.
const LONGEST_FAILING_START: Duration = Duration::from_secs(30);
const RESULT_INTERVAL: Duration = Duration::from_secs(5);
/// A job that runs for days is not reported on every few seconds.
const PROGRESS_SHARE: u32 = 10;
/// When one rank dies, all do.
const MOST_LOG_TAILS: usize = 3;

pub struct Submission<'a> {
    pub site: &'a Site,
    pub flags: &'a LaunchFlags,
    pub timeout: Option<Duration>,
    pub poll_interval: Duration,
    pub interrupted: watch::Receiver<bool>,
    /// When any of the plan's jobs was last seen running.
    pub last_running: Cell<Option<Instant>>,
}

pub struct Outcome {
    pub failure: Option<String>,
    pub result: Option<RunResult>,
}

/// What is ours in the cluster, and what we have seen of it.
#[derive(Default)]
pub struct CreatedObjects {
    /// The objects, each with its title.
    all: Vec<(Handle, String)>,
    deciders: Vec<Handle>,
    /// Finds its pods.
    selector: String,
    pub has_started: bool,
    /// An earlier command created it.
    is_adopted: bool,
    /// What a run that the manifest names had before.
    earlier_attempts: usize,
    /// The crashes that have been reported.
    told: HashSet<String>,
}

pub fn tell(job: &Job, message: &str) {
    user::say(&printable(&format!("{}: {message}", job.title)));
}

impl Submission<'_> {
    pub fn is_interrupted(&self) -> bool {
        *self.interrupted.borrow()
    }

    pub async fn unless_interrupted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut interrupted = self.interrupted.clone();
        tokio::select! {
            biased;
            _ = interrupted.wait_for(|interrupted| *interrupted) => bail!("it was interrupted"),
            outcome = work => outcome,
        }
    }

    /// Never given up halfway, or we would not know what to remove. `None` if it is there already.
    async fn create_one(
        &self,
        object: &Object,
        created_objects: &mut CreatedObjects,
    ) -> Result<Option<Value>> {
        let cluster = &self.site.cluster;
        let created = match cluster.make(&object.manifest, false).await {
            // The request may have got through all the same.
            Err(error) => {
                let is_ours = |(_, found): &(Handle, Value)| {
                    found["metadata"]["labels"]
                        .get(TAG_LABEL)
                        .is_some_and(|tag| *tag == object.manifest["metadata"]["labels"][TAG_LABEL])
                };
                cluster.find(&object.manifest).await.ok().flatten().filter(is_ours).ok_or(error)
            }
            Ok(Err(Rejection::Exists)) => return Ok(None),
            Ok(Err(Rejection::Invalid(reasons))) => {
                Err(anyhow!(Vec::from_iter(reasons.into_iter().map(|(_, reason)| reason)).join("; ")))
            }
            Ok(Ok(created)) => Ok(created),
        };
        let (handle, created) = created.with_context(|| format!("cannot create {}", object.title()))?;
        created_objects.add(object, handle);
        Ok(Some(created))
    }

    pub async fn create_shared(
        &self,
        objects: &[Object],
        created_objects: &mut CreatedObjects,
    ) -> Result<()> {
        for object in objects.iter().take_while(|_| !self.is_interrupted()) {
            if self.create_one(object, created_objects).await?.is_none() {
                user::say(&format!("note: {} is there already, and is used as it is", object.title()));
            }
        }
        Ok(())
    }

    /// A benchmark's job that is there already was left by an earlier go at its series, and is taken up.
    pub async fn create(&self, job: &mut Job, created_objects: &mut CreatedObjects) -> Result<()> {
        let mut train_job = None;
        for object in job.objects.iter().take_while(|_| !self.is_interrupted()) {
            let created = match self.create_one(object, created_objects).await? {
                Some(created) => created,
                None => {
                    let found =
                        self.site.cluster.find(&object.manifest).await?.filter(|_| !job.case.is_empty());
                    let tagged = found.and_then(|(handle, found)| {
                        Some((found["metadata"]["labels"][TAG_LABEL].as_str()?.to_owned(), handle, found))
                    });
                    let (tag, handle, found) =
                        tagged.with_context(|| format!("{} is there already", object.title()))?;
                    if object.decides {
                        (job.run_id, job.tag) = (tag.clone(), tag);
                    }
                    created_objects.add(object, handle);
                    created_objects.is_adopted = true;
                    found
                }
            };
            train_job = train_job.or(created["metadata"]["name"]
                .as_str()
                .filter(|_| created["kind"] == "TrainJob")
                .map(str::to_owned));
        }
        created_objects.selector = train_job.map_or(format!("{TAG_LABEL}={}", job.tag), |name| {
            format!("jobset.sigs.k8s.io/jobset-name={name}")
        });
        Ok(())
    }

    pub async fn remove(&self, created_objects: &CreatedObjects) {
        for (handle, title) in created_objects.all.iter().rev() {
            if title.starts_with("PersistentVolumeClaim ") {
                user::say(&format!("note: {title} is kept, with whatever the job wrote to it"));
            } else if let Err(error) = self.site.cluster.remove(handle).await {
                user::say(&format!("warning: cannot remove {title}: {error:#}"));
            }
        }
    }

    pub async fn pods(&self, created_objects: &CreatedObjects) -> Result<Vec<Value>> {
        self.site.cluster.pods(&self.site.namespace, &created_objects.selector).await
    }

    /// `None` until this job has been heard of.
    pub async fn own_run(&self, job: &Job, created_objects: &CreatedObjects) -> Result<Option<RunResult>> {
        let run = self.site.results.look_up(&job.run_id).await?;
        Ok(run.filter(|run| run.attempts.len() > created_objects.earlier_attempts))
    }

    pub async fn run(&self, job: &Job) -> Outcome {
        let (mut job, mut created_objects) = (job.clone(), CreatedObjects::default());
        let created = async {
            if job.run_id != job.tag {
                created_objects.earlier_attempts =
                    self.own_run(&job, &created_objects).await?.map_or(0, |run| run.attempts.len());
            }
            self.create(&mut job, &mut created_objects).await
        };
        let created = created.await;
        if created.is_ok() && self.flags.detach && !self.is_interrupted() {
            tell(
                &job,
                &format!(
                    "created; `kubectl -n {} delete {}` removes it",
                    self.site.namespace,
                    created_objects.names().join(" ")
                ),
            );
            return Outcome { failure: None, result: None };
        }
        let is_whole = created.is_ok();
        let mut ending = match created {
            Ok(()) => self.unless_interrupted(self.follow(&job, &mut created_objects)).await,
            failed => failed,
        };
        if created_objects.is_adopted && self.is_interrupted() {
            tell(&job, "it goes on, since an earlier command created it");
            return Outcome { failure: Some("it is still going".into()), result: None };
        }
        let is_removed = !self.flags.keep || !is_whole || self.is_interrupted();
        if is_removed {
            self.remove(&created_objects).await;
        }
        let mut result = None;
        if created_objects.has_started || ending.is_ok() {
            let concluded =
                self.conclude(&job, &created_objects, is_removed, ending.is_ok(), &mut result).await;
            ending = match (ending, concluded) {
                (Err(first), Err(second)) => {
                    tell(&job, &format!("{second:#}"));
                    Err(first)
                }
                (ending, concluded) => ending.and(concluded),
            };
        }
        let rate = result.as_ref().and_then(|result| text::rate(result.throughput.first()?));
        match &ending {
            Ok(()) => tell(&job, &rate.map_or("succeeded".into(), |rate| format!("succeeded, at {rate}"))),
            Err(error) => tell(&job, &format!("failed: {error:#}")),
        }
        Outcome { failure: ending.err().map(|error| format!("{error:#}")), result }
    }

    pub async fn observe(
        &self,
        job: &Job,
        created_objects: &mut CreatedObjects,
    ) -> Result<(JobState, Vec<Value>)> {
        let (cluster, mut deciders) = (&self.site.cluster, Vec::new());
        for handle in &created_objects.deciders {
            deciders.extend(cluster.refresh(handle).await?);
        }
        let pods = self.pods(created_objects).await?;
        created_objects.has_started |= pods.iter().any(state::has_started);
        let is_gone = deciders.len() < created_objects.deciders.len();
        if is_gone || deciders.iter().any(state::never_ends) {
            match self.own_run(job, created_objects).await?.map(|run| run.status) {
                Some(Status::Succeeded) => return Ok((JobState::Succeeded, pods)),
                _ if is_gone && pods.is_empty() => {
                    return Ok((JobState::Failed("it is gone from the cluster".into()), pods));
                }
                _ if is_gone => return Ok((JobState::Pending("it is being deleted".into()), pods)),
                Some(Status::Failed) => return Ok((JobState::Failed("its command failed".into()), pods)),
                _ => {}
            }
        }
        let is_starting = pods.is_empty() || pods.iter().any(|pod| pod["status"]["phase"] == "Pending");
        let warnings = if is_starting {
            cluster.warnings(&self.site.namespace).await.unwrap_or_default()
        } else {
            Vec::new()
        };
        Ok((state::of(&deciders, &pods, &warnings), pods))
    }

    async fn print_log(&self, pod: &str, container: &str, is_previous: bool) {
        let tail = self
            .site
            .cluster
            .log_tail(&self.site.namespace, pod, container, is_previous)
            .await
            .unwrap_or_default();
        let lines = tail.lines().map(|line| line.rsplit('\r').next().unwrap_or(line));
        eprint!("{}", String::from_iter(lines.map(|line| format!("    | {:.400}\n", printable(line)))));
    }

    pub async fn report_crashes(&self, job: &Job, pods: &[Value], created_objects: &mut CreatedObjects) {
        for crash in
            state::crashes(pods).into_iter().filter(|crash| !crash.container.starts_with("trainmeter-ship"))
        {
            if created_objects.told.insert(crash.cause.clone())
                && created_objects.told.len() <= MOST_LOG_TAILS
            {
                tell(job, &crash.cause);
                self.print_log(&crash.pod, &crash.container, crash.is_previous).await;
            }
        }
    }

    /// The job's last step, and a line on how it is doing.
    async fn progress(&self, job: &Job, created_objects: &CreatedObjects) -> Option<(Option<i64>, String)> {
        let run = self.own_run(job, created_objects).await.ok()??;
        let step = run.steps.last.map(|step| format!("step {step}"));
        let findings = run.findings.iter().map(|finding| finding.kind.as_str().into());
        let parts = Vec::from_iter(
            step.into_iter().chain(run.throughput.first().and_then(text::rate)).chain(findings),
        );
        (!parts.is_empty()).then(|| (run.steps.last, parts.join(", ")))
    }

    /// Says how the job goes until it has ended. An error is why it failed.
    pub async fn follow(&self, job: &Job, created_objects: &mut CreatedObjects) -> Result<()> {
        let (mut said, mut admitted, mut stuck) = (String::new(), Duration::ZERO, Duration::ZERO);
        let (mut looked, mut progress, mut progress_due) = (Instant::now(), None, Instant::now());
        let mut step = None;
        let mut say = |message: String| {
            if std::mem::replace(&mut said, message.clone()) != message {
                tell(job, &message);
            }
        };
        loop {
            let observed = self.observe(job, created_objects).await;
            let since = std::mem::replace(&mut looked, Instant::now()).elapsed();
            // The job goes on while the API server is away.
            let (state, pods) = observed.unwrap_or_else(|error| {
                (JobState::Pending(format!("it cannot be seen now: {error:#}")), Vec::new())
            });
            self.report_crashes(job, &pods, created_objects).await;
            admitted += if matches!(state, JobState::Queued(_)) { Duration::ZERO } else { since };
            let (is_stuck, step_before) =
                (matches!(state, JobState::Stuck(_) | JobState::CannotStart(_)), step);
            if created_objects.has_started && !job.run_id.is_empty() && (is_stuck || progress_due <= looked) {
                (step, progress) = self
                    .progress(job, created_objects)
                    .await
                    .map_or((step, None), |(step, line)| (step, Some(line)));
                progress_due = looked + RESULT_INTERVAL.max(admitted / PROGRESS_SHARE);
            }
            if state == JobState::Running {
                self.last_running.set(Some(looked));
            }
            let awaits_a_sibling = pods.iter().any(state::lacks_room)
                && self.last_running.get().is_some_and(|at| at.elapsed() < 2 * self.poll_interval);
            stuck = match is_stuck {
                _ if step != step_before || awaits_a_sibling => Duration::ZERO,
                true => stuck + since,
                // A container that keeps crashing runs for a moment each time.
                false if state::crashes(&pods).is_empty() => Duration::ZERO,
                false => stuck,
            };
            let is_overdue = self.timeout.is_some_and(|timeout| admitted > timeout);
            match state {
                JobState::Succeeded => return Ok(()),
                JobState::Failed(cause) => bail!(cause),
                JobState::CannotStart(cause) if stuck > LONGEST_FAILING_START && step.is_none() => {
                    bail!(cause)
                }
                JobState::Stuck(cause) | JobState::CannotStart(cause)
                    if stuck > self.flags.stuck_timeout || is_overdue =>
                {
                    bail!(cause)
                }
                JobState::Queued(reason) => say(format!("queued: {reason}")),
                _ if is_overdue => {
                    if let Some((pod, container)) = state::most_telling(&pods) {
                        tell(job, &format!("the last output of the pod {pod}:"));
                        self.print_log(pod, container, false).await;
                    }
                    bail!(
                        "it was not done within its timeout of {}",
                        humantime::format_duration(self.timeout.unwrap_or_default())
                    );
                }
                JobState::Pending(reason) | JobState::Stuck(reason) | JobState::CannotStart(reason) => {
                    say(format!("pending: {reason}"))
                }
                JobState::Running => {
                    say(progress
                        .as_ref()
                        .map_or("running".into(), |progress| format!("running: {progress}")));
                }
            }
            tokio::time::sleep(self.poll_interval).await;
        }
    }
}

impl CreatedObjects {
    fn add(&mut self, object: &Object, handle: Handle) {
        self.deciders.extend(object.decides.then(|| handle.clone()));
        self.all.push((handle, object.title()));
    }

    /// The objects' names, as kubectl takes them.
    fn names(&self) -> Vec<String> {
        self.all.iter().map(|(handle, _)| handle.to_string()).collect()
    }
}
