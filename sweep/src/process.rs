//! Runs one trial's processes to their end, and leaves none behind to slow the next.

use anyhow::{Context, Result};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{ChildStderr, Command};
use tokio::time::timeout;

/// For the job to end, and its agent to deliver.
const TIME_TO_TERMINATE: Duration = Duration::from_secs(25);
const TIME_FOR_LAST_WORDS: Duration = Duration::from_millis(200);
const LONGEST_LINE_BYTES: u64 = 4 << 10;

pub struct Ended {
    /// It was ended by us.
    pub was_cut_short: bool,
    /// The last line on its standard error.
    pub last_words: String,
}

/// Passes on the agent's warnings, or with `shows_all` everything.
async fn listen(stderr: ChildStderr, shows_all: bool, last_words: &mut String, warn: impl Fn(&str)) {
    let (mut stderr, mut line) = (BufReader::new(stderr), Vec::new());
    while (&mut stderr)
        .take(LONGEST_LINE_BYTES)
        .read_until(b'\n', &mut line)
        .await
        .is_ok_and(|count| count > 0)
    {
        *last_words = String::from_utf8_lossy(&line).trim().into();
        match last_words.strip_prefix("trainmeter: ") {
            _ if shows_all => _ = std::io::stderr().write_all(&line),
            Some(message) => warn(message),
            None => {}
        }
        line.clear();
    }
}

/// `cut_short` ends it early.
pub async fn run(
    mut command: Command,
    shows_output: bool,
    cut_short: impl Future,
    warn: impl Fn(&str),
) -> Result<Ended> {
    let stdout = if shows_output { std::io::stderr().into() } else { Stdio::null() };
    command.stdin(Stdio::null()).stdout(stdout).stderr(Stdio::piped()).process_group(0);
    // SAFETY: prctl is async-signal-safe. A sweep that is killed must not leave a trial on the GPUs.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGTERM)?)) };
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {}", command.as_std().get_program().display()))?;
    let (group, stderr) = child.id().zip(child.stderr.take()).context("the trial has no process")?;
    let signal = |signal| _ = killpg(Pid::from_raw(group as i32), signal);
    let mut last_words = String::new();
    let end = async {
        let was_cut_short = tokio::select! { _ = child.wait() => false, _ = cut_short => true };
        if was_cut_short {
            signal(Signal::SIGTERM);
            let _ = timeout(TIME_TO_TERMINATE, child.wait()).await;
        }
        signal(Signal::SIGKILL);
        was_cut_short
    };
    let (mut end, mut heard) = (Box::pin(end), Box::pin(listen(stderr, shows_output, &mut last_words, warn)));
    let was_cut_short = tokio::select! {
        () = &mut heard => end.await,
        // A process with a session of its own may keep the pipe open.
        was_cut_short = &mut end => (timeout(TIME_FOR_LAST_WORDS, &mut heard).await, was_cut_short).1,
    };
    drop(heard);
    Ok(Ended { was_cut_short, last_words })
}
