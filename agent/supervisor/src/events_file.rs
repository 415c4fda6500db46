//! The file named in `$TRAINMETER_EVENTS`.
//!
//! It is kept out of the spool, so that a full or hanging spool cannot fail
//! the job's own writes. The supervisor holds it open, so that the read
//! position outlives a helper.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process;

pub struct EventsFile(Option<(PathBuf, File)>);

impl EventsFile {
    pub fn create() -> Self {
        let now_ns = crate::monotonic_ns();
        let name = format!("trainmeter-{}-{now_ns:x}.events", process::id());
        Self(crate::temp_folders().into_iter().find_map(|folder| {
            let path = std::path::absolute(folder.join(&name)).ok()?;
            let mut options = File::options();
            options.read(true).write(true).create_new(true).mode(0o600);
            let file = options.open(&path).ok()?;
            Some((path, file))
        }))
    }

    /// Always something that the job can append to.
    pub fn path(&self) -> &Path {
        self.0.as_ref().map_or(Path::new("/dev/null"), |(path, _)| path)
    }

    pub fn file(&self) -> Option<&File> {
        self.0.as_ref().map(|(_, file)| file)
    }
}

impl Drop for EventsFile {
    fn drop(&mut self) {
        if let Some((path, _)) = &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}
