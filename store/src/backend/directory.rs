//! What a directory needs beyond object_store: fresh views on NFS, and walks that stay inside it.

use super::modes::Mode;
use super::{Found, Readers, layout};
use anyhow::{Result, ensure};
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;
use nix::sys::statfs::{NFS_SUPER_MAGIC, statfs};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

#[derive(Clone)]
pub struct Directory {
    pub root: PathBuf,
    pub is_nfs: bool,
    /// What we write is open to no others.
    pub readers: Readers,
    /// We have made it.
    is_new: bool,
}

/// Another client may have removed it while we looked.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::StaleNetworkFileHandle)
}

/// A file that is being written, or whose writer was killed; or one that NFS keeps while it is open.
fn is_unfinished(name: &str) -> bool {
    let is_staged = name.rsplit_once('#').is_some_and(|(_, number)| number.parse::<u64>().is_ok());
    is_staged
        || name
            .strip_prefix(".nfs")
            .is_some_and(|rest| rest.len() > 8 && rest.chars().all(|c| c.is_ascii_hexdigit()))
}

/// It changes whenever the file is replaced or written to.
pub fn tag(file: &fs::Metadata) -> String {
    format!("{:x} {:x} {:x}.{:x}", file.ino(), file.size(), file.mtime(), file.mtime_nsec())
}

/// For changing its mode or its owner. Somebody else may have put a link there.
pub fn open_folder_itself(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(nix::libc::O_DIRECTORY | nix::libc::O_NOFOLLOW).open(path)
}

/// A folder that is not there has none.
fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Err(error) if is_absent(&error) => Ok(Vec::new()),
        entries => {
            Ok(entries?.into_iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
        }
    }
}

impl Directory {
    pub fn open(path: &Path, may_create: bool) -> Result<Self> {
        let is_new = may_create && !path.exists();
        if is_new {
            fs::create_dir_all(path)?;
        }
        ensure!(fs::metadata(path)?.is_dir(), "it is not a directory");
        let is_nfs = statfs(path).is_ok_and(|found| found.filesystem_type() == NFS_SUPER_MAGIC);
        let directory = Self { root: path.canonicalize()?, is_nfs, readers: Readers::Everybody, is_new };
        if may_create {
            directory.share_common_folders();
        }
        Ok(directory)
    }

    pub fn mode(&self) -> io::Result<Mode> {
        Ok(Mode::of(&fs::metadata(&self.root)?))
    }

    /// The root's mode, less what the folders above it hold back, unless the other store is behind them too.
    pub fn mode_towards(&self, other: &Self) -> io::Result<Mode> {
        let mut own_folders =
            self.root.ancestors().skip(1).take_while(|folder| !other.root.starts_with(folder));
        own_folders.try_fold(self.mode()?, |mode, folder| Ok(mode.within(Mode::of(&fs::metadata(folder)?))))
    }

    /// For a store that has become a team's since they were made. Only their owner can.
    fn share_common_folders(&self) {
        let Some(root) = self.mode().ok().filter(|root| root.shared_bits(layout::COMMON) != 0) else {
            return;
        };
        for folder in layout::COMMON_FOLDERS {
            let _ = open_folder_itself(&self.root.join(folder))
                .and_then(|opened| root.impose(folder, &opened, None));
        }
    }

    /// Lets no more people into a new store than into the one that it is copied from.
    pub fn guard_like(&self, source: Option<&Self>) -> io::Result<()> {
        let own = self.mode()?;
        let original = source.map_or(Ok(Mode { bits: 0o700, ..own }), |source| source.mode_towards(self))?;
        match own.within(original) {
            narrowed if self.is_new && narrowed != own => {
                own.impose("", &File::open(&self.root)?, Some(narrowed))
            }
            _ => Ok(()),
        }
    }

    pub fn free_bytes(&self) -> Option<u64> {
        let disk = nix::sys::statvfs::statvfs(&self.root).ok().filter(|disk| disk.blocks() > 0)?;
        Some(disk.blocks_available().saturating_mul(disk.fragment_size()))
    }

    /// An NFS client trusts for up to a minute that a name is absent, or which file it means.
    /// Opening a folder makes it ask the server whether that has changed.
    pub fn refresh(&self, path: &str) {
        let mut folder = self.root.clone();
        for part in path.split('/').filter(|_| self.is_nfs) {
            let _ = File::open(&folder);
            folder.push(part);
        }
    }

    /// Links to folders are not followed, since they may lead anywhere.
    pub fn sizes(&self, folder: &str) -> Result<BTreeMap<String, u64>> {
        self.refresh(folder);
        let (top, mut sizes) = (self.root.join(folder), BTreeMap::new());
        for entry in WalkDir::new(&top).min_depth(1) {
            let entry = match entry {
                Err(error) if error.io_error().is_some_and(is_absent) => continue,
                entry => entry?,
            };
            let path = entry.path().strip_prefix(&top)?.to_str();
            let path = path.filter(|path| !is_unfinished(path.rsplit('/').next().unwrap_or(path)));
            let Some(path) = path.filter(|path| object_store::path::Path::parse(path).is_ok()) else {
                continue;
            };
            match fs::metadata(entry.path()) {
                Ok(file) if file.is_file() => drop(sizes.insert(path.to_owned(), file.len())),
                Err(error) if !is_absent(&error) && !entry.path_is_symlink() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(sizes)
    }

    pub fn between(&self, folder: &str, after: &str, last: &str) -> Result<BTreeMap<String, Found>> {
        let (mut found, top) =
            (BTreeMap::new(), |path: &str| path.split('/').next().unwrap_or("").to_owned());
        self.refresh(folder);
        for outer in names_in(&self.root.join(folder))?
            .into_iter()
            .filter(|name| (top(after)..=top(last)).contains(name))
        {
            let names = match names_in(&self.root.join(folder).join(&outer)) {
                // Somebody else's folder may be closed to us.
                Err(_) if ![top(after), top(last)].contains(&outer) => continue,
                names => names?,
            };
            for path in names.iter().filter(|name| !is_unfinished(name)).map(|name| format!("{outer}/{name}"))
            {
                if *path <= *after || *path > *last {
                    continue;
                }
                match fs::metadata(self.root.join(folder).join(&path)) {
                    Ok(file) if file.is_file() => {
                        let modified_unix_s = file.mtime() as f64 + file.mtime_nsec() as f64 / 1e9;
                        found.insert(
                            path,
                            Found { size_bytes: file.len(), modified_unix_s, tag: Some(tag(&file)) },
                        );
                    }
                    Err(error) if !is_absent(&error) && outer == top(after) => return Err(error.into()),
                    _ => {}
                }
            }
        }
        Ok(found)
    }

    /// For each run, something that changes whenever this file of it does. It is empty if there is none.
    pub fn stamps(&self, ids: &[String], file: &str) -> io::Result<Vec<String>> {
        let root = File::open(&self.root)?;
        let stamp = |id: &String| {
            let path = [id, "/", file].concat();
            self.refresh(&path);
            // From the open root, which spares walking down to it for each of very many runs.
            let file = fstatat(&root, path.as_str(), AtFlags::empty()).ok()?;
            Some(format!("{:x} {:x} {:x}.{:x}", file.st_ino, file.st_size, file.st_ctime, file.st_ctime_nsec))
        };
        Ok(ids.iter().map(|id| stamp(id).unwrap_or_default()).collect())
    }

    pub fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let entries = fs::read_dir(self.root.join(folder))?.collect::<io::Result<Vec<_>>>()?;
        let folders = entries
            .into_iter()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()) || entry.path().is_dir());
        Ok(folders.filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    /// Removes what is empty, and what killed writers left of the paths that `is_ours`.
    /// Returns whether anything is left.
    pub fn tidy(&self, folder: &str, is_ours: impl Fn(&str) -> bool) -> bool {
        let top = self.root.join(folder);
        for entry in WalkDir::new(&top).contents_first(true).into_iter().flatten() {
            let path = entry.path().strip_prefix(&top).ok().and_then(Path::to_str).unwrap_or("");
            let is_leftover =
                is_unfinished(path) && path.rsplit_once('#').is_some_and(|(path, _)| is_ours(path));
            let _ = if is_leftover { fs::remove_file(entry.path()) } else { fs::remove_dir(entry.path()) };
        }
        top.exists()
    }
}
