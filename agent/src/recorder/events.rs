//! Follows the file in which a job reports for itself.

use super::gap;
use super::tail::Tail;
use crate::delivery::Spool;
use crate::logs::events::EventReader;
use crate::stop::{Stop, Woken};
use crate::user::{self, Topic};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use std::fs::{File, Permissions};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use trainmeter_model::GapKind;
use trainmeter_supervisor::{EVENTS_FD, launchers_events_path, monotonic_ns};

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
    let (mut stopping, mut awaits_successor) = (false, false);
    loop {
        // Lines that are found together get one time, which marks them as a burst.
        let now_ns = monotonic_ns();
        let mut consume = |bytes: &[u8]| spool.record_all(reader.push(bytes, now_ns));
        tail.read(&mut consume);
        tail.free_what_is_read();
        // The job makes the file anew if it has cleaned its temporary folder, or is root's launcher.
        if tail.is_unlinked() {
            if !std::mem::replace(&mut awaits_successor, true) {
                watcher = watch_for_successor(&path);
            }
            if let Some(successor) = open_successor(&path) {
                (watcher, awaits_successor) = (watch(&successor), false);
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

fn open_successor(path: &Path) -> Option<File> {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(path).or_else(|_| options.open(launchers_events_path(path))).ok()?;
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    Some(file)
}

fn watch_for_successor(path: &Path) -> Option<Inotify> {
    let folder = path.parent()?;
    let watcher = inotify(folder.parent()?, AddWatchFlags::IN_CREATE)?;
    // With our folder gone, the file may come back in a new one, which only polling finds.
    watcher.add_watch(folder, AddWatchFlags::IN_CREATE).ok()?;
    Some(watcher)
}

fn watch(file: &File) -> Option<Inotify> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    inotify(Path::new(&path), AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ATTRIB)
}

fn inotify(path: &Path, flags: AddWatchFlags) -> Option<Inotify> {
    let watcher = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok()?;
    watcher.add_watch(path, flags).ok()?;
    Some(watcher)
}
