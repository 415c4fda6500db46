//! Reads a Python process's stack without pausing it.
//!
//! Memory that changes while it is read can crash the reader, so that is a process of its own. It gets the
//! memory as its stdin, opened by the supervisor.

use crate::stop::first_readable;
use anyhow::Context;
use libc::{c_ulong, iovec, pid_t, ssize_t};
use nix::sys::resource::{Resource, setrlimit};
use prost::Message;
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;
use trainmeter_model::hangs::waits_in;
use trainmeter_proto::{Frame, METERS_FILES, ProcessStack};
use trainmeter_supervisor::{detach, open_memory};

const SAMPLES: usize = 10;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
const LONGEST_READ: Duration = Duration::from_secs(10);
/// Garbage can ask for any amount, and the job's memory limit is ours too.
const MOST_HEAP_BYTES: u64 = 256 << 20;
const MOST_FRAMES: usize = 48;
const LONGEST_NAME_BYTES: usize = 200;

pub(super) fn read(helper: &[OsString], pid: u32) -> ProcessStack {
    let stack = read_apart(helper, pid)
        .unwrap_or_else(|error| ProcessStack { error: explain(&error), ..ProcessStack::default() });
    ProcessStack { pid, ..stack }
}

fn read_apart(helper: &[OsString], pid: u32) -> io::Result<ProcessStack> {
    let mut command = Command::new(&helper[0]);
    command.args(&helper[1..]).arg("read-stack").arg(pid.to_string());
    command.stdin(open_memory(pid)?).stdout(Stdio::piped()).stderr(Stdio::null());
    detach(&mut command);
    let (mut reader, mut bytes) = (command.spawn()?, Vec::new());
    if let Some(mut output) =
        reader.stdout.take().filter(|output| first_readable([output.as_fd()], LONGEST_READ).is_some())
    {
        let _ = output.read_to_end(&mut bytes);
    }
    let _ = (reader.kill(), reader.wait());
    ProcessStack::decode(&bytes[..])
        .ok()
        .filter(|_| !bytes.is_empty())
        .ok_or(io::Error::other("the reader gave no answer"))
}

fn explain(error: &io::Error) -> String {
    if error.kind() != io::ErrorKind::PermissionDenied {
        return error.to_string();
    }
    match std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default().trim() {
        "2" => "the kernel forbids it; set kernel.yama.ptrace_scope to 1, or add the capability SYS_PTRACE",
        "3" => "the kernel forbids it; set kernel.yama.ptrace_scope to 1 and restart the node",
        _ => "it is another user's process or an undumpable one; run the agent as that user, or as root with the capability SYS_PTRACE",
    }
    .into()
}

/// The process whose memory is this one's stdin.
static ON_STDIN: AtomicI32 = AtomicI32::new(0);

/// py-spy reads through this call, which the kernel may allow only to the job's ancestors. This one takes the
/// place of libc's, and reads what the supervisor has opened.
///
/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_readv(
    pid: pid_t,
    local: *const iovec,
    local_count: c_ulong,
    remote: *const iovec,
    remote_count: c_ulong,
    flags: c_ulong,
) -> ssize_t {
    // SAFETY: the caller vouches for both lists, and for the local buffers.
    unsafe {
        if pid == ON_STDIN.load(Ordering::Relaxed) && remote_count == 1 && local_count == 1 {
            let bytes = (*local).iov_len.min((*remote).iov_len);
            return libc::pread(
                libc::STDIN_FILENO,
                (*local).iov_base,
                bytes,
                (*remote).iov_base as libc::off_t,
            );
        }
        libc::syscall(libc::SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags)
            as ssize_t
    }
}

/// The `read-stack` command. It writes a [`ProcessStack`] to stdout.
pub fn serve(pid: pid_t) -> anyhow::Result<()> {
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    let _ = setrlimit(Resource::RLIMIT_DATA, MOST_HEAP_BYTES, MOST_HEAP_BYTES);
    ON_STDIN.store(pid, Ordering::Relaxed);
    let stack = sample(pid).unwrap_or_else(|error| ProcessStack {
        error: format!("{:.300}", format!("{error:#}")),
        ..ProcessStack::default()
    });
    let mut stdout = io::stdout();
    Ok(stdout
        .write_all(&ProcessStack { pid: pid as u32, ..stack }.encode_to_vec())
        .and_then(|()| stdout.flush())?)
}

fn sample(pid: pid_t) -> anyhow::Result<ProcessStack> {
    let config =
        Config { blocking: LockingStrategy::NonBlocking, collect_thread_names: false, ..Config::default() };
    let mut spy = PythonSpy::new(pid, &config)?;
    let (mut seen, mut latest) =
        (BTreeMap::<u64, BTreeSet<_>>::new(), Err(anyhow::anyhow!("it has no threads")));
    for _ in 0..SAMPLES {
        // A stack that changes while it is read can come out empty.
        let has_frames =
            |threads: &Vec<StackTrace>| threads.last().is_some_and(|main| !main.frames.is_empty());
        let threads = spy
            .get_stack_traces()
            .and_then(|threads| Some(threads).filter(has_frames).context("it changed while it was read"));
        for thread in threads.iter().flatten() {
            seen.entry(thread.thread_id).or_default().insert(thread.frames.clone());
        }
        latest = threads.or_else(|error| latest.or(Err(error)));
        std::thread::sleep(SAMPLE_INTERVAL);
    }
    // The main thread is the oldest, and so the last. It may have left the training to another.
    let threads = latest?;
    let waiting = threads.iter().rfind(|thread| waits_in(&frames(thread)).is_some());
    // Ray Train always does, and its main thread only waits for calls.
    let is_rays_loop = |main: &&StackTrace| main.frames[0].filename.ends_with("ray/_private/worker.py");
    let own_frames =
        |thread: &&StackTrace| frames(thread).iter().filter(|frame| !frame.is_in_a_library()).count();
    let in_ray = threads
        .last()
        .filter(is_rays_loop)
        .and_then(|_| threads.iter().max_by_key(|thread| (own_frames(thread), thread.frames.len())));
    let shown = waiting.or(in_ray).or(threads.last()).ok_or(anyhow::anyhow!("it runs no Python code"))?;
    // A thread that sends heartbeats is seen in one or two places.
    let is_moving = seen.iter().any(|(id, stacks)| stacks.len() > if *id == shown.thread_id { 1 } else { 2 });
    Ok(ProcessStack { frames: frames(shown), is_moving, ..ProcessStack::default() })
}

fn frames(thread: &StackTrace) -> Vec<Frame> {
    let end_of = |name: &str| {
        name[name.ceil_char_boundary(name.len().saturating_sub(LONGEST_NAME_BYTES))..].to_owned()
    };
    let own = thread.frames.iter().filter(|frame| !frame.filename.contains(METERS_FILES));
    own.take(MOST_FRAMES)
        .map(|frame| Frame { function: end_of(&frame.name), file: end_of(&frame.filename), line: frame.line })
        .collect()
}
