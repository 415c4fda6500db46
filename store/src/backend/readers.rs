//! Keeps what is said of a run outside its folder from those who may not read the run.
//!
//! A file about one run is as private as that run. A file about many is as private as the most private of them.
//! But all who write a store need such a file, so it leaves out the runs that are closed to some of them.

use super::directory::{Directory, is_absent};
use super::modes::{Mode, STICKY};
use super::{Store, layout};
use anyhow::Result;
use nix::unistd::geteuid;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

const READ: u32 = 0o4;
const WRITE: u32 = 0o2;
const ENTER: u32 = 0o1;

/// Who may read something. A bucket has no modes, so there it is everybody.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readers {
    /// Of something that is not there.
    Nobody,
    User(u32),
    Group(u32),
    Everybody,
}

impl Readers {
    fn with_right(file: &Metadata, right: u32) -> Self {
        match file.mode() {
            bits if bits & right != 0 => Self::Everybody,
            bits if bits >> 3 & right != 0 => Self::Group(file.gid()),
            _ => Self::User(file.uid()),
        }
    }

    /// Those who may read both things.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Nobody, _) | (_, Self::Nobody) => Self::Nobody,
            (Self::Everybody, fewer) | (fewer, Self::Everybody) => fewer,
            (user @ Self::User(_), Self::Group(_)) | (Self::Group(_), user @ Self::User(_)) => user,
            _ => Self::User(geteuid().as_raw()),
        }
    }

    /// Whether a run with these readers may be in a file that `audience` needs.
    fn include(self, audience: Self) -> bool {
        match (self, audience) {
            (Self::Everybody, _) | (Self::Group(_), Self::User(_)) => true,
            _ => self == audience,
        }
    }

    /// The mode of a file for only these, at `path` in a store whose root has this mode.
    pub(super) fn mode(self, root: Mode, path: &str) -> Option<Mode> {
        match self {
            Self::Nobody | Self::User(_) => Some(Mode { bits: 0o600, ..root }),
            Self::Group(group) => Some(Mode { bits: 0o640 | root.shared_bits(path) & 0o060, group }),
            Self::Everybody => None,
        }
    }
}

/// Those who get from the root to this path and may read it.
fn readers_of(root: &Path, path: &str) -> Readers {
    let (mut place, mut readers) = (root.to_owned(), Readers::Everybody);
    for part in path.split('/') {
        place.push(part);
        readers = readers.and(match fs::metadata(&place) {
            Ok(found) => Readers::with_right(&found, if found.is_dir() { ENTER } else { READ }),
            Err(error) if is_absent(&error) => return Readers::Nobody,
            Err(_) => Readers::User(geteuid().as_raw()),
        });
    }
    readers
}

fn readers_of_run(root: &Path, id: &str) -> Readers {
    let (usual, beside) =
        (format!("{id}/{}", layout::RESULT), format!("{id}/{}", layout::beside_foreign(layout::RESULT)));
    readers_of(root, if root.join(&beside).exists() { &beside } else { &usual })
}

/// Who must be able to read the files about all runs.
fn audience(root: &Metadata) -> Readers {
    match Readers::with_right(root, WRITE) {
        // In a folder like /tmp, nobody can change the mode of a report that another has made.
        Readers::Group(_) if root.mode() & STICKY != 0 => Readers::with_right(root, ENTER),
        writers => writers,
    }
}

impl Directory {
    /// Root may be writing in somebody's own store, and must not lock them out of what all runs need.
    pub(super) fn hand_over(&self, path: &str, made: &File) -> io::Result<()> {
        let user = match self.readers {
            Readers::User(user) if made.metadata()?.is_file() => user,
            _ if layout::is_common(path) && geteuid().is_root() => fs::metadata(&self.root)?.uid(),
            _ => return Ok(()),
        };
        // A file system may not allow it.
        let _ = fchown(made, Some(user), None);
        Ok(())
    }
}

impl Store {
    /// The same store, in which each file that is written is open to no more than these.
    pub fn only_for(&self, readers: Readers) -> Self {
        let mut store = self.clone();
        store.directory.iter_mut().for_each(|directory| directory.readers = readers);
        store
    }

    pub async fn readers(&self, path: &str) -> Result<Readers> {
        let readers = self.in_directory(path, |directory, path| readers_of(&directory.root, path));
        Ok(readers.await?.unwrap_or(Readers::Everybody))
    }

    pub async fn readers_of_run(&self, id: &str) -> Result<Readers> {
        let readers = self.in_directory(id, |directory, id| readers_of_run(&directory.root, id));
        Ok(readers.await?.unwrap_or(Readers::Everybody))
    }

    /// Each run's readers, or `None` if the files about all runs must leave it out.
    pub async fn readers_if_listed(&self, ids: &[String]) -> Result<Vec<Option<Readers>>> {
        let of_part = |directory: &Directory, ids: &[String]| {
            let audience = audience(&fs::metadata(&directory.root)?);
            let all = ids.iter().map(|id| readers_of_run(&directory.root, id));
            Ok(all.map(|readers| readers.include(audience).then_some(readers)).collect())
        };
        let mut readers = self.for_each_run(ids, of_part).await?;
        readers.resize(ids.len(), Some(Readers::Everybody));
        Ok(readers)
    }
}

#[cfg(test)]
mod tests {
    use super::Readers::*;

    #[test]
    fn a_run_is_listed_only_if_all_who_write_the_store_may_read_it() {
        let listed_for = |audience| {
            [Nobody, User(2), User(1), Group(1), Group(2), Everybody].map(|run| run.include(audience))
        };
        assert_eq!(listed_for(User(1)), [false, false, true, true, true, true]);
        assert_eq!(listed_for(Group(1)), [false, false, false, true, false, true]);
        assert_eq!(listed_for(Everybody), [false, false, false, false, false, true]);
    }
}
