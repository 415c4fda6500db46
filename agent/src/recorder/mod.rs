//! The recorder: turns what the supervisor, the events file, the host and the
//! probe say into records, and sees them delivered.

pub mod collect;
mod config;
mod departure;
mod early_end;
mod events;
pub mod exports;
pub(crate) mod follow;
mod output;
pub(crate) mod result_file;
mod saved_log;
mod tail;

pub(crate) use config::RecorderConfig;
pub use early_end::StoppingRule;
pub use saved_log::SavedLog;

use crate::delivery::{self, AttemptFolder, Headline, Link, Sharing, Spool, Unreached};
use crate::job::OnHang;
use crate::logs::{Observation, Reader};
use crate::process::random_id;
use crate::redact::{self, Secrets};
use crate::stop::{Stop, Woken};
use crate::{gpu, hang, heap, host, provenance};
use anyhow::bail;
use output::OutputKeeper;
use std::io::{self, BufReader, Read};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};
use tokio::sync::oneshot;
use trainmeter_model::hangs::HangLimit;
use trainmeter_model::{CrashCause, GapKind, gap, gap_of_a_death};
use trainmeter_proto::DrawStyle;
use trainmeter_proto::{Exit, Heartbeat, Kind, Pod, Source, Start};
use trainmeter_supervisor::feed::Frame;
use trainmeter_supervisor::{NOT_STORED, monotonic_ns, temp_folders, time_until};

const TICK: Duration = Duration::from_secs(1);
/// By then a collector has been reached, and the machine has been described.
const TICKS_TO_START: u64 = 4;
/// For the last samples; a sampler that takes longer is left behind.
const LONGEST_LAST_SAMPLE: Duration = Duration::from_secs(2);
/// Kept back from the flush timeout, to say how things stand.
const LAST_WORDS: Duration = Duration::from_millis(500);

type Sampler = Box<dyn FnOnce(&Spool, &Stop) + Send>;

/// Runs as the supervisor's helper, until the job has ended and its records are
/// delivered or out of time.
pub fn record(
    connect: impl AsyncFn() -> Result<Link, Unreached> + Send + 'static,
    headline: Headline,
    stopping_rule: StoppingRule,
) -> ExitCode {
    heap::share_between_threads();
    match try_recording(connect, headline, stopping_rule) {
        Ok(false) => ExitCode::from(NOT_STORED),
        outcome => crate::cli::exit(outcome.map(drop)),
    }
}

/// Returns whether the store holds all records.
fn try_recording(
    connect: impl AsyncFn() -> Result<Link, Unreached> + Send + 'static,
    headline: Headline,
    stopping_rule: StoppingRule,
) -> anyhow::Result<bool> {
    let events_file = events::inherited_file();
    let mut feed = BufReader::new(std::fs::File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let Ok(Frame::Hello { monotonic_ns: started_ns, unheard_since_ns, recorder_config }) =
        Frame::read(&mut feed)
    else {
        bail!("`record` is started by `run`");
    };
    let recorder_config: RecorderConfig = serde_json::from_slice(&recorder_config)?;
    let options = &recorder_config.options;

    let folder = AttemptFolder::of(
        &options.spool().unwrap_or_else(|| temp_folders().remove(0)),
        recorder_config.attempt,
    );
    let source = source(&recorder_config);
    let sharing = Sharing { has_sidecar: options.sidecar, shares_capacity: source.pod.is_some() };
    let secrets = Arc::new(Secrets::of(&recorder_config.command, &recorder_config.environment));
    let spool = Arc::new(Spool::open(folder, source, options.spool_size, sharing).without(secrets.clone()));
    let ends_early = options.until.is_some() || options.max_steps.is_some();
    if ends_early {
        spool.tap();
    }
    spool.record(started_ns, Kind::Start(start(&recorder_config, &secrets)));
    heap::trim();
    match unheard_since_ns {
        Some(died_ns) => spool
            .record(monotonic_ns(), gap_of_a_death(died_ns, monotonic_ns(), "the recorder was restarted")),
        None => spool.record(started_ns, Kind::Heartbeat(Heartbeat::default())),
    }

    let (stop, job_alive) = Stop::new()?;
    let flush_timeout = options.flush_timeout;
    let last_sample_time = LONGEST_LAST_SAMPLE.min(flush_timeout / 2);
    // Every sampler holds a sender, so the channel closes when all have finished.
    let (sampling, samplers_done) = mpsc::channel::<()>();
    let sampler = |work: Sampler| {
        let (spool, stop, sampling) = (spool.clone(), stop.clone(), sampling.clone());
        let thread = thread::Builder::new().spawn(move || {
            work(&spool, &stop);
            drop(sampling);
        });
        thread.map(drop)
    };
    let (interval, supervisor) = (options.interval, recorder_config.supervisor);
    let probe = gpu::Watchdog::new(recorder_config.helper.clone(), interval, last_sample_time * 3 / 4)
        .of_job(supervisor);
    let identity = &recorder_config.identity;
    let own_rank = identity.rank.unwrap_or(0);
    sampler(Box::new(move |spool, stop| events::follow(events_file, own_rank, spool, stop)))?;
    let (limit, terminates) = (HangLimit(options.hang_after_s()), options.on_hang == OnHang::Terminate);
    let has_peers = identity.agents > Some(1) || identity.rank.is_some();
    let watch = hang::Watch::new(recorder_config.helper.clone(), limit, terminates, has_peers, supervisor);
    sampler(Box::new(|spool, stop| watch.run(spool, stop)))?;
    // After a restart, what the last recorder read must not be read again.
    let mut open_files =
        (options.follow.is_empty() && unheard_since_ns.is_none()).then(follow::OpenEventFiles::default);
    sampler(Box::new(move |spool, stop| {
        host::sample(supervisor, interval, spool, stop, |processes| {
            open_files.iter_mut().for_each(|files| files.read(processes, spool))
        })
    }))?;
    sampler(Box::new(|spool, stop| probe.run(spool, stop)))?;
    let origin =
        provenance::Search::new(&recorder_config.command, &recorder_config.environment, own_rank, supervisor);
    // The job is measured without it.
    let _ = sampler(Box::new(|spool, stop| origin.run(spool, stop)));
    let deadline_unix_s = options.deadline_unix_s;
    if ends_early || deadline_unix_s.is_some() {
        let is_agent = |word: &String| word.ends_with("trainmeter") || word.ends_with("trainmeter-agent");
        let wraps_agents = recorder_config.command.iter().any(is_agent);
        sampler(Box::new(move |spool, stop| {
            early_end::watch(stopping_rule, deadline_unix_s, supervisor, wraps_agents, spool, stop)
        }))?;
    }
    if !options.follow.is_empty() {
        let follower = follow::Follower {
            globs: options.follow.clone(),
            advice: options.description.advice(),
            // After a restart, what the last recorder read must not be read again.
            leftovers: match unheard_since_ns {
                Some(_) => follow::leftovers(&options.follow),
                None => recorder_config.leftovers.clone(),
            },
        };
        sampler(Box::new(|spool, stop| follower.run(spool, stop)))?;
    }
    drop(sampling);

    let (set_deadline, deadline) = oneshot::channel();
    let (runtime, backlog_owner, has_sidecar) = (delivery::runtime()?, spool.clone(), options.sidecar);
    let delivery = thread::Builder::new().spawn(move || {
        let outcome = match has_sidecar {
            true => runtime.block_on(departure::await_sidecar(&backlog_owner, deadline)),
            false => runtime.block_on(departure::deliver(&backlog_owner, connect, deadline)),
        };
        runtime.shutdown_background();
        outcome
    })?;

    let End { ended_ns, deadline_ns, exit } =
        read_feed(&mut feed, &recorder_config, unheard_since_ns.is_some(), &spool, &secrets, &stop);
    // Catching up with a flood of output has used some of the flush timeout.
    let left = deadline_ns.map_or(flush_timeout, time_until);
    let restart_policy = recorder_config.environment.get("TRAINMETER_POD_RESTART_POLICY").map(String::as_str);
    let is_pod_stopping = restart_policy.is_some() && exit.stop_signal.is_some();
    let left = if is_pod_stopping { left.min(departure::LONGEST_WAIT_IN_A_STOPPING_POD) } else { left };
    let at = Instant::now() + left.saturating_sub(LAST_WORDS.min(flush_timeout / 4));
    let outlasts_an_outage = options.require_stored || departure::is_pods_end(restart_policy, &exit);
    let _ = set_deadline.send(departure::Deadline { at, outlasts_an_outage });
    drop(job_alive);
    let _ = samplers_done.recv_timeout(last_sample_time.min(left / 2));
    if let Some(path) = &options.result_file {
        let attached = result_file::read(path, recorder_config.result_file_before, &secrets);
        spool.record_all(attached.map(|file| (ended_ns, Kind::Attachment(file))));
    }
    if let Some(root) = &options.collect {
        // Searching packed files must leave the time to deliver them, and the exit.
        let times = (ended_ns, Instant::now() + left / 3);
        collect::gather(root.as_ref(), &recorder_config.collect_before, &secrets, times, |kind| {
            spool.record(ended_ns, kind)
        });
    }
    if exit.code.is_none() {
        events::remove_file();
    }
    spool.record(ended_ns, Kind::Exit(exit));

    let summary = delivery.join().ok().flatten();
    let is_stored = summary.is_some() || (!has_sidecar && spool.backlog.is_delivered());
    departure::say_last_words(&spool, summary.as_deref(), options, headline);
    spool.backlog.folder.remove();
    Ok(is_stored)
}

fn source(recorder_config: &RecorderConfig) -> Source {
    let identity = &recorder_config.identity;
    // In a pod the host name is the pod's; the downward API can supply the node's.
    let node = env::var("TRAINMETER_NODE").ok().filter(|node| !node.is_empty());
    let node = node.or_else(|| slurms_node(recorder_config));
    let variable = |name: &str| recorder_config.environment.get(name).cloned().unwrap_or_default();
    let container: serde_json::Value =
        serde_json::from_str(&variable("TRAINMETER_CONTAINER")).unwrap_or_default();
    let pod = Pod {
        namespace: variable("TRAINMETER_POD_NAMESPACE"),
        name: variable("TRAINMETER_POD_NAME"),
        uid: variable("TRAINMETER_POD_UID"),
        container: container["name"].as_str().unwrap_or("").into(),
    };
    Source {
        pod: Some(pod).filter(|pod| !pod.uid.is_empty()),
        run_key: identity.run_key.clone(),
        run_name: identity.name.clone(),
        role: identity.role.clone(),
        rank: identity.rank,
        attempt: recorder_config.attempt,
        instance: random_id(),
        is_addendum: false,
        launch: identity.launch.clone().map(Into::into),
        node: node.or_else(|| sysinfo::System::host_name().ok()).unwrap_or_default(),
    }
}

/// Slurm's name for a node may not be its host name. A launcher may have passed on another node's variables.
fn slurms_node(recorder_config: &RecorderConfig) -> Option<String> {
    let variable = |name: &str| recorder_config.environment.get(name);
    let processes = host::JobProcesses::new("/".as_ref(), recorder_config.supervisor, std::process::id());
    let mut ancestors =
        std::iter::successors(Some(recorder_config.supervisor.pid), |&pid| Some(processes.stat(pid)?.parent));
    let is_here = variable("SLURM_TASK_PID").is_none_or(|task| ancestors.any(|pid| pid.to_string() == *task));
    variable("SLURMD_NODENAME").filter(|node| is_here && !node.is_empty()).cloned()
}

fn start(recorder_config: &RecorderConfig, secrets: &Secrets) -> Start {
    let options = &recorder_config.options;
    let working_directory = env::current_dir().unwrap_or_default();
    Start {
        command: secrets.command(&recorder_config.command),
        environment: secrets.environment(&recorder_config.environment),
        working_directory: secrets.by_name("", &working_directory.to_string_lossy()),
        agents: recorder_config.identity.agents,
        lead: options.lead
            || options.lead_rank.is_some_and(|rank| recorder_config.identity.rank == Some(rank)),
        enough: options.enough,
        nested: recorder_config.identity.nested,
        sample_interval_s: options.interval.as_secs_f64(),
        max_output_bytes: options.max_output_bytes(),
        container_json: recorder_config.environment.get("TRAINMETER_CONTAINER").cloned().unwrap_or_default(),
        inside: options.inside,
        hang_after_s: options.hang_after_s(),
        until_share: options.until,
        max_steps: options.max_steps,
        ..options.description.start(secrets)
    }
}

struct End {
    ended_ns: i64,
    /// When the supervisor, if it lives, will kill us.
    deadline_ns: Option<i64>,
    exit: Exit,
}

/// Records the job's output until the job ends.
fn read_feed(
    feed: &mut BufReader<impl Read + AsFd>,
    recorder_config: &RecorderConfig,
    restarted: bool,
    spool: &Spool,
    secrets: &Secrets,
    stop: &Stop,
) -> End {
    let mut reader = Reader::new(recorder_config.options.description.advice());
    let mut keeper = OutputKeeper::new(recorder_config.options.max_output_bytes());
    let (mut found, mut maskers) = (Vec::new(), <[redact::StreamRedactor; 2]>::default());
    // What we expect next, and when we last heard; unknown after a restart.
    let mut expected = (!restarted).then(|| (0, monotonic_ns()));
    let (mut next_tick, mut ticks) = (Instant::now() + TICK, 0u64);
    // Until when the output has been read, and since when none has come.
    let (mut read_ns, mut quiet_since_ns) = (0, None);
    let keeps_output = recorder_config.options.max_output_bytes() > 0;
    let record = |found: &mut Vec<Observation>| {
        spool.record_all(
            found.drain(..).map(|found| if keeps_output { found } else { without_output(found) }),
        );
    };
    let ending = loop {
        record(&mut found);
        let wait = next_tick.saturating_duration_since(Instant::now());
        if wait.is_zero() {
            next_tick = Instant::now() + TICK;
            ticks += 1;
            // Again and again, but ever more seldom: much is done only once, at the first answer or the first step.
            if ticks >= TICKS_TO_START && ticks.is_power_of_two() {
                heap::trim();
                trainmeter_supervisor::release_startup_code();
            }
            keeper.tick(&mut found);
            // The host's samples are heartbeats too, but they may be rare or hang.
            let now_ns = monotonic_ns();
            read_ns = quiet_since_ns.replace(now_ns).unwrap_or(read_ns);
            if !spool.is_paused() {
                found.push(spool.pulse().heartbeat(now_ns, read_ns));
            }
            continue;
        }
        if feed.buffer().is_empty() && stop.wait(Some(feed.get_ref().as_fd()), wait) != Woken::Input {
            continue;
        }
        match Frame::read(feed) {
            Ok(Frame::Output(mut chunk)) => {
                let at_ns = chunk.monotonic_ns;
                spool.pulse().last_output_ns = at_ns;
                (read_ns, quiet_since_ns) = (at_ns, None);
                if expected.is_none_or(|(offset, _)| offset != chunk.offset) {
                    reader.skip_to_next_line();
                    maskers.fill_with(if chunk.offset > 0 {
                        redact::StreamRedactor::after_a_gap
                    } else {
                        Default::default
                    });
                    let reason = "the job printed faster than its output could be read";
                    let lost =
                        expected.map(|(_, from_ns)| gap(GapKind::Output, from_ns.min(at_ns), at_ns, reason));
                    found.extend(lost.map(|gap| (at_ns, gap)));
                }
                expected = Some((chunk.offset + chunk.data.len() as u64, at_ns));
                reader.push(chunk.stderr.into(), &chunk.data, at_ns, &mut found);
                if keeps_output {
                    maskers[usize::from(chunk.stderr)].mask(secrets, &mut chunk.data);
                }
                keeper.push(chunk, &mut found);
            }
            Ok(Frame::Exit { monotonic_ns, deadline_ns, output_bytes, ending }) => {
                if !ending.output_error.is_empty() {
                    found.push((
                        monotonic_ns,
                        gap(GapKind::Relay, monotonic_ns, monotonic_ns, &ending.output_error),
                    ));
                }
                let exit = Exit {
                    code: Some(ending.code.into()),
                    signal: ending.signal,
                    stop_signal: ending.stop_signal,
                    start_error: ending.start_error,
                    output_bytes: Some(output_bytes),
                    unseen: false,
                };
                break End { ended_ns: monotonic_ns, deadline_ns: Some(deadline_ns), exit };
            }
            // The supervisor was killed, and the job with it.
            Ok(Frame::Hello { .. }) | Err(_) => {
                let now_ns = monotonic_ns();
                let from_ns = expected.map_or(now_ns, |(_, heard_ns)| heard_ns);
                found.push((
                    now_ns,
                    gap(GapKind::Output, from_ns, now_ns, "the agent was killed with the job"),
                ));
                break End { ended_ns: now_ns, deadline_ns: None, exit: Exit::default() };
            }
        }
    };
    reader.finish(&mut found);
    keeper.finish(&mut found);
    record(&mut found);
    ending
}

/// The message of a crash is a line of output too, and so are the words before a counter.
fn without_output((at_ns, mut kind): Observation) -> Observation {
    if let Kind::Failure(failure) = &mut kind {
        failure.location.clear();
        failure.text = match CrashCause::of(&failure.text).1 {
            "" => "a message that --no-output leaves out".into(),
            known_words => known_words.into(),
        };
    }
    if let Kind::Draw(draw) = &mut kind {
        let is_line = draw.style() == DrawStyle::Line;
        let is_needed = |word: &&str| match is_line {
            true => ["train", "val", "eval", "test", "dev", "predict", "infer"]
                .iter()
                .any(|start| word.to_lowercase().starts_with(start)),
            // A bar's words say what it counts, and its numbers which epoch it is. A file's name says neither.
            false => word.chars().all(char::is_alphabetic) || !word.contains(char::is_alphabetic),
        };
        let words =
            draw.label.split([' ', '\t', ':', '[', ']', '(', ')', '|', ',']).filter(|word| !word.is_empty());
        draw.label = Vec::from_iter(words.filter(is_needed)).join(" ");
    }
    (at_ns, kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_output_a_label_keeps_only_what_tells_its_role() {
        let kept = |style: DrawStyle, label: &str| {
            let draw =
                trainmeter_proto::Draw { style: style.into(), label: label.into(), ..Default::default() };
            let (_, Kind::Draw(draw)) = without_output((0, Kind::Draw(draw))) else { unreachable!() };
            draw.label
        };
        assert_eq!(kept(DrawStyle::Line, "patient Smith [valid]"), "valid");
        assert_eq!(kept(DrawStyle::Tqdm, "Epoch 3/9: Loading smith_scan.dcm"), "Epoch 3/9 Loading");
    }
}
