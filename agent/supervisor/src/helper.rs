//! Keeps the helper running and fed.

use crate::command::detach;
use crate::events_file::EventsFile;
use crate::feed::Frame;
use crate::memory::{self, MEMORY_FD};
use crate::queue::Queue;
use crate::relay::Relays;
use crate::{JobSpec, monotonic_ns};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

/// Where the helper finds the events file, if there is one.
pub const EVENTS_FD: RawFd = 3;

/// The helper's exit code when it has finished, and the store lacks some of its records.
pub const NOT_STORED: u8 = 75;

const FEED_PIPE_BYTES: i32 = 1 << 20;
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

pub struct Helper<'a> {
    plan: &'a JobSpec,
    job_started_ns: i64,
    queue: &'a Arc<Queue>,
    events: &'a EventsFile,
    relays: &'a Relays,
    state: HelperState,
    failures: u32,
    unheard_since_ns: Option<i64>,
    restarted_for_the_end: bool,
}

enum HelperState {
    Running(Pid),
    Down { retry_at: Instant },
    Finished { is_stored: bool },
}

impl<'a> Helper<'a> {
    pub fn start(
        plan: &'a JobSpec,
        job_started_ns: i64,
        queue: &'a Arc<Queue>,
        events: &'a EventsFile,
        relays: &'a Relays,
    ) -> Self {
        let mut helper = Self {
            plan,
            job_started_ns,
            queue,
            events,
            relays,
            state: HelperState::Finished { is_stored: false },
            failures: 0,
            unheard_since_ns: None,
            restarted_for_the_end: false,
        };
        helper.restart();
        helper
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, HelperState::Running(_))
    }

    pub fn has_stored_all(&self) -> bool {
        matches!(self.state, HelperState::Finished { is_stored: true })
    }

    pub fn notice_death(&mut self, pid: Pid, status: ExitStatus) {
        if !crate::job::has_ended(status) || !matches!(self.state, HelperState::Running(ours) if ours == pid)
        {
            return;
        }
        if status.success() || status.code() == Some(NOT_STORED.into()) {
            self.state = HelperState::Finished { is_stored: status.success() };
        } else {
            self.fail(&format!("stopped ({status})"));
        }
    }

    pub fn restart_if_due(&mut self) {
        if matches!(self.state, HelperState::Down { retry_at } if retry_at <= Instant::now()) {
            self.restart();
        }
    }

    /// One last try, without waiting for its turn, to get the exit recorded.
    pub fn restart_for_the_end(&mut self) {
        if matches!(self.state, HelperState::Down { .. }) && !self.restarted_for_the_end {
            self.restarted_for_the_end = true;
            self.restart();
        }
    }

    pub fn report_if_unfinished(&self) {
        if matches!(self.state, HelperState::Down { .. }) {
            self.relays.say("the recorder is not running, so this job has no final result");
        }
    }

    pub fn give_up(&mut self) {
        let timeout = self.plan.flush_timeout;
        if let HelperState::Running(pid) = self.state {
            let _ = killpg(pid, Signal::SIGKILL);
        }
        self.relays.say(&format!(
            "warning: the recorder did not finish within {timeout:?}, so the end of this run may be missing; --flush-timeout allows it longer"
        ));
    }

    fn fail(&mut self, what: &str) {
        if self.failures == 0 {
            self.relays.say(&format!(
                "warning: the recorder {what}; the job goes on, unmeasured until the recorder is back"
            ));
        }
        self.queue.change_reader();
        self.unheard_since_ns.get_or_insert_with(monotonic_ns);
        let backoff = Duration::from_secs((1 << self.failures.min(6)) - 1).min(LONGEST_BACKOFF);
        self.failures += 1;
        self.state = HelperState::Down { retry_at: Instant::now() + backoff };
    }

    fn restart(&mut self) {
        match self.spawn() {
            Ok(pid) => {
                self.state = HelperState::Running(pid);
                self.unheard_since_ns = None;
            }
            Err(error) => {
                let program = self.plan.helper[0].display();
                self.fail(&format!("{program} cannot be started ({error})"));
            }
        }
    }

    fn spawn(&self) -> io::Result<Pid> {
        let (feed_reader, feed) = io::pipe()?;
        let _ = fcntl(&feed, FcntlArg::F_SETPIPE_SZ(FEED_PIPE_BYTES));
        let mut command = Command::new(&self.plan.helper[0]);
        command.args(&self.plan.helper[1..]).stdin(feed_reader);
        command.stdout(Stdio::null()).stderr(self.relays.message_sink());
        detach(&mut command);
        let events = self.events.file().map(AsRawFd::as_raw_fd);
        let memory_socket = memory::serve().ok();
        let memory = memory_socket.as_ref().map(AsRawFd::as_raw_fd);
        let prepare = move || {
            // Slurm signals every process of a job; the helper must outlast that.
            let mut blocked = SigSet::all();
            blocked.remove(Signal::SIGCHLD);
            blocked.thread_set_mask()?;
            // SAFETY: only descriptors of the new process are touched.
            unsafe {
                libc::dup2(events.unwrap_or(libc::STDOUT_FILENO), EVENTS_FD);
                libc::fcntl(EVENTS_FD, libc::F_SETFD, 0);
                libc::dup2(memory.unwrap_or(libc::STDOUT_FILENO), MEMORY_FD);
            }
            Ok(())
        };
        // SAFETY: `prepare` makes only async-signal-safe calls.
        unsafe { command.pre_exec(prepare) };
        let pid = Pid::from_raw(command.spawn()?.id() as i32);

        let hello = Frame::Hello {
            monotonic_ns: self.job_started_ns,
            unheard_since_ns: self.unheard_since_ns,
            recorder_config: self.plan.recorder_config.clone(),
        };
        let (queue, ticket) = (self.queue.clone(), self.queue.change_reader());
        thread::Builder::new().spawn(move || feed_frames(feed, hello, &queue, ticket))?;
        Ok(pid)
    }
}

fn feed_frames(mut feed: PipeWriter, hello: Frame, queue: &Queue, ticket: u32) {
    let mut next = Some(hello);
    while let Some(frame) = next {
        if feed.write_all(&frame.encode()).is_err() || matches!(frame, Frame::Exit { .. }) {
            return;
        }
        next = queue.pop(ticket);
    }
}
