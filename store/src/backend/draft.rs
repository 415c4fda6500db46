//! Writes a file in a directory under another name, so that it appears whole, synced and with its mode.

use super::directory::{Directory, is_absent, open_folder_itself};
use super::modes::Mode;
use anyhow::{Context, Result};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// A command that deletes a run may take an empty folder away under us, so we make it again this often.
const MOST_TRIES: usize = 8;

pub struct Draft {
    pub file: File,
    own_path: PathBuf,
    final_path: PathBuf,
}

/// Says what a file system cannot do.
#[derive(Debug)]
pub struct Unable(pub &'static str);

impl std::fmt::Display for Unable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "its file system cannot {}; if it is a mounted bucket, name the bucket as s3://BUCKET/PREFIX, or with gs:// or az://",
            self.0
        )
    }
}

fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

fn unless_able<T>(outcome: io::Result<T>, what: &'static str) -> Result<T> {
    use nix::libc::{ENOSYS, EOPNOTSUPP, EPERM, EXDEV};
    match outcome.as_ref().err().and_then(io::Error::raw_os_error) {
        Some(ENOSYS | EOPNOTSUPP | EPERM | EXDEV) => outcome.context(Unable(what)),
        _ => Ok(outcome?),
    }
}

impl Directory {
    /// With `source`, it is a copy of the file of the same path there.
    pub fn draft(&self, path: &str, source: Option<&Self>) -> io::Result<Draft> {
        let mut outcomes = std::iter::repeat_with(|| self.try_draft(path, source)).take(MOST_TRIES);
        outcomes
            .find(|outcome| {
                !outcome
                    .as_ref()
                    .is_err_and(|error| is_absent(error) && error.kind() != ErrorKind::NotADirectory)
            })
            .unwrap_or_else(|| Err(ErrorKind::NotFound.into()))
    }

    fn try_draft(&self, path: &str, source: Option<&Self>) -> io::Result<Draft> {
        let original = |path: &str| source.map(|source| source.mode_of(path, self)).transpose();
        for (end, _) in path.match_indices('/') {
            let (folder, place) = (&path[..end], self.root.join(&path[..end]));
            if place.exists() {
                continue;
            }
            let original = original(folder)?;
            match DirBuilder::new().mode(original.map_or(0o777, |_| 0o700)).create(&place) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                made => made?,
            }
            let made = open_folder_itself(&place)?;
            self.mode()?.impose(folder, &made, original)?;
            self.hand_over(folder, &made)?;
            sync_folder_of(&place)?;
        }
        let (root, own_path) =
            (self.mode()?, self.root.join(format!("{path}#{}", crate::generator().u32(..))));
        let original = original(path)?.or(self.readers.mode(root, path));
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(original.map_or(0o666, |_| 0o600))
            .open(&own_path)?;
        let draft = Draft { file, own_path, final_path: self.root.join(path) };
        root.impose(path, &draft.file, original)?;
        self.hand_over(path, &draft.file)?;
        Ok(draft)
    }

    /// Nobody gets to a file except through the store's root, which a copy leaves behind.
    fn mode_of(&self, path: &str, destination: &Self) -> io::Result<Mode> {
        let own = Mode::of(&fs::metadata(self.root.join(path))?);
        Ok(if path.contains('/') { own } else { own.within(self.mode_towards(destination)?) })
    }
}

impl Draft {
    pub fn replace(&self) -> Result<()> {
        self.file.sync_all()?;
        match fs::rename(&self.own_path, &self.final_path) {
            // In a folder like /tmp, another user's report.csv can only be written over.
            Err(error)
                if error.raw_os_error() == Some(nix::libc::EPERM)
                    && self.final_path.ends_with(super::layout::REPORT) =>
            {
                io::copy(
                    &mut File::open(&self.own_path)?,
                    &mut File::options().write(true).truncate(true).open(&self.final_path)?,
                )?;
            }
            renamed => unless_able(renamed, "rename files")?,
        }
        Ok(sync_folder_of(&self.final_path)?)
    }

    /// Returns false, and changes nothing, if the file is already there.
    pub fn create(&self) -> Result<bool> {
        self.file.sync_all()?;
        match fs::hard_link(&self.own_path, &self.final_path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
            linked => unless_able(linked, "make hard links")?,
        }
        sync_folder_of(&self.final_path)?;
        Ok(true)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.own_path);
    }
}
