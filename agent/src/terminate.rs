//! Ends a job and all that it has started.

use crate::host::{JobProcesses, Supervisor};
use crate::stop::{Stop, Woken};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::path::Path;
use std::time::Duration;

const TIME_TO_TERMINATE: Duration = Duration::from_secs(10);
const TIME_FOR_LEFTOVERS: Duration = Duration::from_millis(500);

pub(crate) fn terminate(supervisor: Supervisor, stop: &Stop) {
    let mut job = JobProcesses::new(Path::new("/"), supervisor, std::process::id());
    let signal = |pid: u32, signal| _ = kill(Pid::from_raw(pid as i32), signal);
    let mut below = without_agents(&mut job);
    below.retain(|&pid| job.stat(pid).is_some_and(|stat| stat.parent != supervisor.pid));
    // The supervisor passes it on to its own child, and notes that the job was told to stop.
    signal(supervisor.pid, Signal::SIGTERM);
    below.into_iter().for_each(|pid| signal(pid, Signal::SIGTERM));
    if stop.wait(None, TIME_TO_TERMINATE) == Woken::Stop && !job.pids().is_empty() {
        std::thread::sleep(TIME_FOR_LEFTOVERS);
    }
    without_agents(&mut job).into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
}

/// Kills the processes that have this `NAME=VALUE` in their environments, wherever they have gone in the tree.
pub fn kill_marked(mark: &str) {
    let folders = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    for pid in folders.filter_map(|folder| folder.file_name().to_str()?.parse::<i32>().ok()) {
        let read = |name| {
            String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default())
                .into_owned()
        };
        if read("environ").split('\0').any(|variable| variable == mark) && !is_recorder(&read("cmdline")) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}

/// The recorders of agents inside the job still have records to deliver, and end by themselves.
fn is_recorder(command: &str) -> bool {
    let words = Vec::from_iter(command.split('\0'));
    words.windows(2).any(|pair| pair[0].contains("trainmeter") && pair[1] == "record")
}

fn without_agents(job: &mut JobProcesses) -> Vec<u32> {
    let mut pids = job.pids();
    pids.retain(|&pid| !is_recorder(&job.file(pid, "cmdline").unwrap_or_default()));
    pids
}
