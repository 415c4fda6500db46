//! What an agent would see and reach from here, told before an expensive run.

use crate::delivery::{self, AttemptFolder, Link, Spool};
use crate::gpu::Watchdog;
use crate::process::random_id;
use crate::run::helper_argv;
use crate::stop::Stop;
use anyhow::{Result, ensure};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::time::{Duration, Instant};
use std::{env, thread};
use trainmeter_proto::{Gpu, Kind, Metric, Source};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// Some readings need two samples.
const SAMPLES: usize = 3;
const LONGEST_WAIT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// A run would work, and lack something.
    Note,
    Problem,
}

#[derive(Serialize)]
pub struct Diagnosis {
    pub subject: String,
    pub verdict: Severity,
    pub detail: String,
}

impl Diagnosis {
    pub fn new(subject: &str, verdict: Severity, detail: impl Into<String>) -> Self {
        Self { subject: subject.into(), verdict, detail: detail.into() }
    }

    pub fn of(subject: &str, outcome: Result<String>) -> Self {
        match outcome {
            Ok(detail) => Self::new(subject, Severity::Ok, detail),
            Err(error) => Self::new(subject, Severity::Problem, format!("{error:#}")),
        }
    }
}

/// Prints the checks, and fails if any is a problem.
pub fn report(checks: &[Diagnosis], as_json: bool) -> Result<()> {
    let line = |Diagnosis { subject, verdict, detail }: &Diagnosis| {
        let verdict = ["ok", "note", "PROBLEM"][*verdict as usize];
        format!("{verdict:<8} {subject}: {detail}").replace(char::is_control, " ") + "\n"
    };
    let text = if as_json {
        serde_json::to_string_pretty(checks)? + "\n"
    } else {
        checks.iter().map(line).collect()
    };
    let _ = std::io::stdout().write_all(text.as_bytes());
    let problems = checks.iter().filter(|check| check.verdict == Severity::Problem).count();
    ensure!(problems == 0, "{problems} of {} checks failed", checks.len());
    Ok(())
}

pub const TRIAL_STEPS: u64 = 30;

/// The job that `doctor --cluster` runs in the agent's own image. With `stays`, it never ends, as sshd does not.
pub fn trial_job(stays: bool) -> Result<()> {
    let path = env::var_os(trainmeter_supervisor::EVENTS_VARIABLE).unwrap_or("/dev/null".into());
    let mut events = std::fs::File::options().append(true).open(path)?;
    for step in 1..=TRIAL_STEPS {
        thread::sleep(Duration::from_millis(100));
        let now_s = trainmeter_proto::now_unix_ns() as f64 / 1e9;
        events.write_all(format!("{{\"step\": {step}, \"time\": {now_s}}}\n").as_bytes())?;
    }
    thread::sleep(if stays { Duration::MAX } else { Duration::ZERO });
    Ok(())
}

/// The spool and the GPUs, through the same probe as a run.
pub fn machine() -> Result<Vec<Diagnosis>> {
    let root = env::var_os("TRAINMETER_SPOOL").filter(|root| !root.is_empty());
    let root = root.map_or_else(|| trainmeter_supervisor::temp_folders().remove(0), Into::into);
    // Under a name that no shipper looks into.
    let folder = AttemptFolder(root.join(format!(".trainmeter-doctor-{:x}", random_id())));
    let spool_check = match folder.create(false) {
        Ok(_) => Diagnosis::new("spool", Severity::Ok, format!("{} can be written", root.display())),
        Err(error) => Diagnosis::new(
            "spool",
            Severity::Note,
            format!("{} cannot be written ({error}), so records would wait in memory", root.display()),
        ),
    };
    let (spool, (stop, sampling)) =
        (Spool::open(folder.clone(), Source::default(), u64::MAX, Default::default()), Stop::new()?);
    let mut seen = ObservedReadings::default();
    thread::scope(|scope| {
        let keeper = Watchdog::new(
            helper_argv(env::var("TRAINMETER_HELPER").ok().as_deref()),
            SAMPLE_INTERVAL,
            SAMPLE_INTERVAL,
        );
        let keeper = scope.spawn(|| keeper.run(&spool, &stop));
        let began = Instant::now();
        while !keeper.is_finished() && !seen.is_enough() && began.elapsed() < LONGEST_WAIT {
            thread::sleep(SAMPLE_INTERVAL / 10);
            seen.read(&spool);
        }
        drop(sampling);
    });
    seen.read(&spool);
    let _ = std::fs::remove_dir_all(&folder.0);
    Ok([spool_check].into_iter().chain(seen.checks()).collect())
}

#[derive(Default)]
struct ObservedReadings {
    gpus: Vec<Gpu>,
    absence: Option<String>,
    faults: Vec<String>,
    samples: usize,
    readings: BTreeSet<(Metric, String)>,
    reasons: BTreeMap<Metric, String>,
}

impl ObservedReadings {
    fn read(&mut self, spool: &Spool) {
        let records =
            std::iter::from_fn(|| spool.backlog.next_batch(1 << 20)).flat_map(|(batch, _)| batch.records);
        for kind in records.filter_map(|record| record.kind()) {
            match kind {
                Kind::GpuInventory(inventory) => {
                    (self.gpus, self.absence) = (inventory.gpus, Some(inventory.absence))
                }
                Kind::GpuSample(sample) => {
                    self.samples += 1;
                    self.readings
                        .extend(sample.readings().map(|(metric, _)| (metric, sample.subject.clone())));
                }
                Kind::Unavailable(missing) => {
                    self.reasons.extend(missing.metrics().map(|metric| (metric, missing.reason.clone())))
                }
                Kind::Gap(gap) => self.faults.push(gap.reason),
                _ => {}
            }
        }
    }

    fn is_enough(&self) -> bool {
        self.absence.is_some() && self.samples >= SAMPLES * self.gpus.len()
    }

    fn checks(&self) -> Vec<Diagnosis> {
        let mut checks =
            Vec::from_iter(self.faults.iter().map(|fault| Diagnosis::new("NVML", Severity::Problem, fault)));
        if self.gpus.is_empty() {
            let (verdict, reason) = self
                .absence
                .as_deref()
                .map_or((Severity::Problem, "NVML did not answer"), |reason| (Severity::Note, reason));
            return checks
                .into_iter()
                .chain([Diagnosis::new("GPUs", verdict, format!("none: {reason}"))])
                .collect();
        }
        checks.extend(self.gpus.iter().map(|gpu| {
            Diagnosis::new(
                &gpu.uuid,
                Severity::Ok,
                format!("{}, driver {}", gpu.name(), gpu.driver_version()),
            )
        }));
        for metric in (1..1000).filter_map(|number| Metric::try_from(number).ok()) {
            let Some(name) = metric.as_str_name().strip_prefix("METRIC_GPU_") else { continue };
            let (count, all) =
                (self.readings.iter().filter(|(read, _)| *read == metric).count(), self.gpus.len());
            let reason = self.reasons.get(&metric).map_or("no value came", String::as_str);
            checks.push(match count == all {
                true => Diagnosis::new(
                    &name.to_lowercase(),
                    Severity::Ok,
                    format!("read from {count} of {all} GPUs"),
                ),
                false => Diagnosis::new(
                    &name.to_lowercase(),
                    Severity::Note,
                    format!("read from {count} of {all} GPUs: {reason}"),
                ),
            });
        }
        checks
    }
}

/// Whether each replica answers and accepts our token. Nothing is stored.
pub fn collector(link: &Link) -> Result<Vec<Diagnosis>> {
    let runtime = delivery::runtime()?;
    let check = |replica: Link| {
        let outcome =
            runtime.block_on(delivery::knock(&replica)).map(|()| "it answers, and lets us in".into());
        Diagnosis::of(replica.to_string().trim_start_matches("the "), outcome)
    };
    Ok(link.each_replica().map(check).collect())
}
