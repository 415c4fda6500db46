//! Follows the file in which a job reports for itself.

use super::gap;
use super::tail::Tail;
use crate::delivery::Spool;
use crate::logs::events::EventReader;
use crate::stop::{Stop, Woken};
use crate::user::{self, Topic};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;
use trainmeter_model::GapKind;
use trainmeter_supervisor::{EVENTS_FD, monotonic_ns};

/// Without inotify, this is how exact an event's arrival time is.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const WATCHED_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Waking us would cost the meter a fifth of its time.
const METER_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Bounds our wake-ups under a job that reports thousands of steps a second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);

/// Call it before opening anything, while the number can only be the supervisor's.
pub fn inherited_file() -> Option<File> {
    // SAFETY: the descriptor is only duplicated, which fails if it is not open.
    let inherited = unsafe { BorrowedFd::borrow_raw(EVENTS_FD) };
    let file = File::from(inherited.try_clone_to_owned().ok()?);
    file.metadata().ok()?.is_file().then_some(file)
}

pub fn follow(file: Option<File>, own_rank: u32, spool: &Spool, stop: &Stop) {
    let Some(file) = file else {
        let message =
            "no temporary folder can be written, so reports to $TRAINMETER_EVENTS are missing; set TMPDIR";
        return user::warn_once(Topic::Spool, message);
    };
    let (mut watcher, path) = (watch(&file), path());
    let (mut tail, mut reader) = (Tail::new(file), EventReader::of_rank(own_rank));
    let mut stopping = false;
    loop {
        // Lines that are found together get one time, which marks them as a burst.
        let now_ns = monotonic_ns();
        let mut consume = |bytes: &[u8]| spool.record_all(reader.push(bytes, now_ns));
        tail.read(&mut consume);
        tail.free_what_is_read();
        // A job that cleans its temporary folder makes the file anew with its next report.
        if tail.is_unlinked() {
            let successor =
                File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&path).ok();
            watcher = successor.as_ref().and_then(watch);
            if let Some(successor) = successor {
                tail = Tail::new(successor);
                tail.read(&mut consume);
            }
        }
        spool.pulse().events_read_ns = Some(now_ns);
        if stopping {
            spool.record_all(reader.finish());
        }
        if let Some(rejected) = reader.rejected() {
            let message = format!("{}; such lines are left out", rejected.first_problem);
            user::warn_once(Topic::Events, &message);
            if stopping {
                spool.record(
                    now_ns,
                    gap(GapKind::Events, rejected.first_ns, rejected.last_ns, &rejected.summary()),
                );
            }
        }
        if stopping {
            return;
        }
        std::thread::sleep(SHORTEST_PAUSE);
        let timeout = watcher.as_ref().map_or(POLL_INTERVAL, |_| WATCHED_POLL_INTERVAL);
        let woken = match reader.has_only_the_meters() {
            true => stop.wait(None, METER_POLL_INTERVAL),
            false => stop.wait(watcher.as_ref().map(AsFd::as_fd), timeout),
        };
        stopping = woken == Woken::Stop;
        let _ = watcher.as_ref().map(Inotify::read_events);
    }
}

fn path() -> PathBuf {
    let link = std::fs::read_link(format!("/proc/self/fd/{EVENTS_FD}")).unwrap_or_default();
    link.to_string_lossy().trim_end_matches(" (deleted)").into()
}

/// Removes the events file and its folder, in case the supervisor was killed before it could.
pub fn remove_file() {
    trainmeter_supervisor::remove_events_file(&path());
}

fn watch(file: &File) -> Option<Inotify> {
    let watcher = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok()?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    watcher.add_watch(path.as_str(), AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ATTRIB).ok()?;
    Some(watcher)
}
