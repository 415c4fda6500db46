//! The file named in `$TRAINMETER_EVENTS`.
//!
//! It is kept out of the spool, so that a full or hanging spool cannot fail
//! the job's own writes. The supervisor holds it open, so that the read
//! position outlives a helper.

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::{fstatvfs, statvfs};
use nix::unistd::geteuid;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, process};

/// A folder with less is taken only if there is no better.
const AMPLE_BYTES: u64 = 4 << 20;
const MOST_UNREAD_BYTES: u64 = 256 << 20;

pub struct EventsFile {
    made: Option<(PathBuf, File)>,
    /// With a lock, since a second agent in the container must leave them as they are.
    links: Option<(PathBuf, File)>,
}

fn is_open_to_others(folder: &Path) -> bool {
    folder.ancestors().all(|level| fs::metadata(level).is_ok_and(|found| found.mode() & 0o001 != 0))
}

/// The name that a launcher passes on. Another machine lacks our folder, but can make a file beside it.
pub fn launchers_events_path(path: &Path) -> PathBuf {
    let secret_name = path.file_name().unwrap_or_default().to_string_lossy();
    path.parent().unwrap_or(path).with_file_name(format!("trainmeter-{secret_name}"))
}

/// Removes an events file with all that was made for it.
pub fn remove_events_file(path: &Path) {
    if let Some(folder) = path.parent().filter(|folder| folder.extension().is_some_and(|end| end == "events"))
    {
        let _ = (fs::remove_file(launchers_events_path(path)), fs::remove_dir_all(folder));
    }
}

impl EventsFile {
    pub fn create(links: Option<PathBuf>) -> Self {
        let name = format!("trainmeter-{}-{:x}.events", process::id(), crate::monotonic_ns());
        let secret_name = format!("{:016x}.jsonl", RandomState::new().hash_one(&name));
        // Root's job may become any user, and must then still be able to append.
        // Nobody else can list the folder, and so learn the file's name.
        let may_change_user = geteuid().is_root();
        let mut folders = Vec::from_iter(
            crate::temp_folders().iter().filter_map(|folder| std::path::absolute(folder).ok()),
        );
        folders.sort_by_cached_key(|folder| {
            let is_full = statvfs(folder).is_ok_and(|disk| {
                disk.blocks() > 0 && disk.blocks_available() * disk.fragment_size() < AMPLE_BYTES
            });
            (is_full, may_change_user && !is_open_to_others(folder))
        });
        let made = folders.into_iter().find_map(|folder| {
            let (folder, path) = (folder.join(&name), folder.join(&name).join(&secret_name));
            DirBuilder::new().mode(0o700).create(&folder).ok()?;
            let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
            let file = file.inspect_err(|_| _ = fs::remove_dir(&folder)).ok()?;
            if may_change_user {
                let _ = file.set_permissions(Permissions::from_mode(0o622));
                let _ = fs::set_permissions(&folder, Permissions::from_mode(0o711));
            }
            Some((path, file))
        });
        let links = links.and_then(|folder| {
            let lock = File::options().append(true).create(true).open(folder.join("links.lock")).ok()?;
            lock.try_lock().is_ok().then_some((folder, lock))
        });
        Self { made, links }
    }

    /// The fixed name of a file of ours, or its own if there can be none.
    fn linked(&self, path: &Path, name: &str) -> PathBuf {
        let link = self.links.as_ref().map(|(folder, _)| folder.join(name)).filter(|link| {
            // It is that of a container that has been restarted.
            let _ = fs::remove_file(link);
            symlink(path, link).is_ok()
        });
        link.unwrap_or(path.into())
    }

    /// The helper frees what it has read. While none does, reports must not fill the job's disk.
    pub fn shed_if_unread(&self) {
        let Some((file, metadata)) = self.file().and_then(|file| Some((file, file.metadata().ok()?))) else {
            return;
        };
        let held_bytes = metadata.blocks() * 512;
        let free_bytes =
            || fstatvfs(file).map_or(u64::MAX, |disk| disk.blocks_available() * disk.fragment_size());
        if held_bytes > AMPLE_BYTES / 4 && held_bytes > MOST_UNREAD_BYTES.min(free_bytes()) {
            let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(file, flags, 0, metadata.len() as i64);
        }
    }

    /// Writes the files beside it, and returns the job's `PYTHONPATH` with their folder in front.
    pub fn python_path(&self, files: &[(&str, &str)]) -> Option<OsString> {
        let folder = self.made.as_ref().filter(|_| !files.is_empty())?.0.with_file_name("python");
        fs::create_dir(&folder)
            .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o755)))
            .ok()?;
        for (name, content) in files {
            let path = folder.join(name);
            fs::write(&path, content)
                .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)))
                .ok()?;
        }
        // An empty entry would stand for the working directory.
        let own = env::var_os("PYTHONPATH").filter(|own| !own.is_empty());
        env::join_paths(
            [self.linked(&folder, "python")].into_iter().chain(own.iter().flat_map(env::split_paths)),
        )
        .ok()
    }

    /// Always something that the job can append to.
    pub fn path(&self, is_for_launcher: bool) -> PathBuf {
        let Some((path, _)) = &self.made else { return "/dev/null".into() };
        if is_for_launcher && self.links.is_none() {
            let passed_on = launchers_events_path(path);
            // A link would tell everybody the name of root's file, which anybody may write. So root's job
            // makes the file itself, as whichever user it has become, and the helper goes over to that one.
            let made = if geteuid().is_root() { fs::remove_file(path) } else { symlink(path, &passed_on) };
            if made.is_ok() {
                return passed_on;
            }
        }
        self.linked(path, "events.jsonl")
    }

    pub fn file(&self) -> Option<&File> {
        self.made.as_ref().map(|(_, file)| file)
    }
}

impl Drop for EventsFile {
    fn drop(&mut self) {
        if let Some((path, _)) = &self.made {
            remove_events_file(path);
        }
    }
}
