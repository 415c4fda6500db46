//! Runs a job as if there were no wrapper, and tells a helper what it prints.
//!
//! The job keeps its argv, stdin, descriptors, process group, signal mask and
//! exit code. Nothing here waits for the helper while the job lives: when the
//! helper is slow it misses output, and when it dies it is started again.
//! After the job's end it gets [`Plan::flush_timeout`] and no more.

mod code_pages;
mod command;
mod events_file;
pub mod feed;
mod helper;
mod job;
mod lifeline;
mod memory;
mod queue;
mod relay;
mod signals;
mod temp;

pub use code_pages::release_startup_code;
pub use command::detach;
pub use events_file::{launchers_events_path, remove_events_file};
pub use helper::{EVENTS_FD, NOT_STORED};
pub use lifeline::RUNNING_FILE;
pub use memory::open_memory;
pub use temp::temp_folders;

use events_file::EventsFile;
use feed::{Ending, Frame};
use helper::Helper;
use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use queue::Queue;
use relay::Relays;
use signals::Signals;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// Names the file to which a job may append its own reports.
pub const EVENTS_VARIABLE: &str = "TRAINMETER_EVENTS";

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

pub struct JobSpec {
    /// The job's argv. Not empty.
    pub command: Vec<OsString>,
    /// Variables to set in the job's environment, or with `None` to hide from it.
    pub variables: Vec<(&'static str, Option<OsString>)>,
    /// Names and contents of files to put first on the job's `PYTHONPATH`.
    pub python_files: &'static [(&'static str, &'static str)],
    /// Where the job is to find the events file and the Python files, by fixed names. Launchers pass their own
    /// variables on to other machines, where those paths must hold too.
    pub links: Option<PathBuf>,
    /// Whether the job may pass its variables to machines that have no agent.
    pub is_launcher: bool,
    /// The helper's argv. It reads [`feed`] frames on stdin and finds the
    /// events file open as [`EVENTS_FD`].
    pub helper: Vec<OsString>,
    /// Opaque bytes that each start of the helper is given first.
    pub recorder_config: Vec<u8>,
    pub flush_timeout: Duration,
    /// A folder to keep locked for as long as this process lives.
    pub lifeline: Option<PathBuf>,
    /// A job that succeeds exits with 1 unless the helper has stored all.
    pub require_stored: bool,
}

/// The clock that all processes of an agent share. It runs during a suspend.
pub fn monotonic_ns() -> i64 {
    let now = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME");
    Duration::from(now).as_nanos() as i64
}

/// By that clock; zero once it has passed.
pub fn time_until(deadline_ns: i64) -> Duration {
    Duration::from_nanos((deadline_ns - monotonic_ns()).max(0) as u64)
}

fn line(message: &str) -> String {
    format!("trainmeter: {}\n", message.replace(char::is_control, " "))
}

fn say(message: &str) {
    let _ = std::io::stderr().write_all(line(message).as_bytes());
}

fn exit_code(job_code: u8, is_stored: bool, plan: &JobSpec) -> u8 {
    if job_code == 0 && plan.require_stored && !is_stored {
        say("error: the job succeeded, but its result was not stored, which --require-stored asks for");
        return 1;
    }
    job_code
}

/// Runs the job with nothing beside it, where a wrapper would take what it needs.
pub fn run_unmeasured(plan: &JobSpec, reason: &str) -> u8 {
    run_bare(plan, reason, Signals::block().restorer())
}

fn run_bare(plan: &JobSpec, reason: &str, restorer: signals::Restorer) -> u8 {
    say(&format!("warning: {reason}, so the job runs unmeasured"));
    let ending = job::become_it(plan, restorer).unwrap_or_else(|error| {
        let program = &plan.command[0];
        say(&format!("cannot run {}: {}", program.display(), job::start_error(program, &error)));
        job::not_started(program, &error)
    });
    exit_code(ending.code, false, plan)
}

/// Runs the job to its end and returns its exit code. Call it once, on the
/// main thread, before any other thread exists.
pub fn supervise(mut plan: JobSpec) -> u8 {
    let inherited = job::inherited_descriptors();
    let mut signals = Signals::block();
    let events = EventsFile::create(plan.links.clone());
    let python_path = events.python_path(plan.python_files);
    plan.variables.extend(python_path.map(|path| ("PYTHONPATH", Some(path))));
    let queue = Arc::new(Queue::default());
    let (relays, outputs) = Relays::start(&queue);

    let started_ns = monotonic_ns();
    let job = job::spawn(&plan, &events.path(plan.is_launcher), outputs, signals.restorer());
    if let Some(error) = job.as_ref().err().filter(|error| job::lacked_room(error)) {
        drop(events);
        return run_bare(&plan, &format!("there is no room for an agent ({error})"), signals.restorer());
    }
    job::release(inherited);
    if let Err(error) = &job {
        let program = &plan.command[0];
        relays.say(&format!("cannot run {}: {}", program.display(), job::start_error(program, error)));
    }
    let job_alive = plan.lifeline.clone().map(lifeline::hold);
    let mut helper = Helper::start(&plan, started_ns, &queue, &events, &relays);

    let mut ending = match job {
        Ok(job) => watch(job, &mut signals, &relays, &events, &mut helper),
        Err(error) => job::not_started(&plan.command[0], &error),
    };
    let ended_ns = monotonic_ns();
    drop(job_alive);

    // A slow reader of our output would have held up the bare job too, so
    // this wait has no limit; but the job can no longer be told to stop.
    relays.finish();
    while !relays.are_done() && !signals.next(EXIT_POLL_INTERVAL).any(signals::asks_to_stop) {}

    ending.output_error = relays.failure();
    let (code, fatal_signal) = (ending.code, ending.signal);
    let deadline_ns =
        monotonic_ns().saturating_add(plan.flush_timeout.as_nanos().try_into().unwrap_or(i64::MAX));
    queue.close(Frame::Exit { monotonic_ns: ended_ns, deadline_ns, output_bytes: queue.offset(), ending });
    await_helper(&mut helper, &signals, deadline_ns);
    let is_stored = helper.has_stored_all();
    relays.finish_messages();
    drop(events);
    if fatal_signal == Some(libc::SIGINT) {
        signals.pass_on_ctrl_c();
    }
    exit_code(code, is_stored, &plan)
}

fn watch(
    job: Pid,
    signals: &mut Signals,
    relays: &Relays,
    events: &EventsFile,
    helper: &mut Helper,
) -> Ending {
    let (mut stop_signal, mut suspending, mut job_is_stopped) = (None, false, false);
    let mut has_started = false;
    loop {
        for signal in signals.forward_next(job, HOUSEKEEPING_INTERVAL, || relays.resize()) {
            if signals::asks_to_stop(signal) && !signals::is_ignored(signal) {
                stop_signal = Some(signal);
            }
            suspending = signal == libc::SIGTSTP || (suspending && signal != libc::SIGCONT);
        }
        let mut ending = None;
        for (pid, status) in job::reap() {
            if pid == job {
                job_is_stopped = status.stopped_signal().is_some();
                ending = job::has_ended(status).then(|| job::ending(status, stop_signal));
            }
            helper.notice_death(pid, status);
        }
        // The shell watches us, so on Ctrl-Z we stop when the job does, and only then.
        if suspending && job_is_stopped {
            suspending = false;
            signals::take_default_action(Signal::SIGTSTP);
        }
        events.shed_if_unread();
        match ending {
            Some(ending) => return ending,
            None => helper.restart_if_due(),
        }
        if !std::mem::replace(&mut has_started, true) {
            release_startup_code();
        }
    }
}

fn await_helper(helper: &mut Helper, signals: &Signals, deadline_ns: i64) {
    helper.restart_for_the_end();
    while helper.is_running() {
        let left = time_until(deadline_ns);
        if left.is_zero() {
            return helper.give_up();
        }
        // Whoever presses Ctrl-C now wants the prompt back. The helper has a
        // session of its own and finishes in the background.
        if signals.next(left).any(|signal| signal == libc::SIGINT) {
            return;
        }
        for (pid, status) in job::reap() {
            helper.notice_death(pid, status);
        }
        helper.restart_for_the_end();
    }
    helper.report_if_unfinished();
}
