//! Gathers what the job has written under `--collect`, which is laid out as a kubebench experiment.

use super::result_file::{Version, version};
use crate::redact::Secrets;
use crate::user::{self, Topic};
use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use trainmeter_model::{GapKind, gap};
use trainmeter_proto::{Attachment, Kind};
use walkdir::WalkDir;

/// Proxies commonly allow a request 1 MiB.
const PIECE_BYTES: usize = 512 << 10;
const MOST_BYTES: u64 = 32 << 20;
const MOST_FILES: usize = 1000;
/// A data set in the folder must not hold up the job's start or its exit.
const MOST_LOOKED_AT: usize = 20 * MOST_FILES;
const MOST_NAMED: usize = 20;

/// What was there before the job, by name.
pub type Before = BTreeMap<String, Version>;

/// Call it before the job starts.
pub fn prepare(root: &Path) -> Before {
    for folder in ["config", "output", "result"] {
        if let Err(error) = fs::create_dir_all(root.join(folder)) {
            user::warn_once(Topic::Collect, &format!("cannot make {}: {error}", root.join(folder).display()));
        }
    }
    Walk::of(root).files.iter().map(|(path, file)| (name_of(root, path), version(file))).collect()
}

/// Bytes that are not UTF-8 are escaped, so that two names stay two.
fn name_of(root: &Path, path: &Path) -> String {
    let path = path.strip_prefix(root).unwrap_or(path);
    path.to_str().map_or_else(|| path.as_os_str().as_bytes().escape_ascii().to_string(), str::to_owned)
}

#[derive(Default)]
struct Walk {
    files: Vec<(PathBuf, Metadata)>,
    /// By the reason.
    left_out: BTreeMap<&'static str, Vec<PathBuf>>,
    looked_at: usize,
}

impl Walk {
    fn of(root: &Path) -> Self {
        let (mut walk, inside) = (Self::default(), root.canonicalize().unwrap_or_default());
        ["result", "output"].into_iter().for_each(|folder| walk.enter(&root.join(folder), &inside));
        walk
    }

    fn leave_out(&mut self, reason: &'static str, path: PathBuf) {
        self.left_out.entry(reason).or_default().push(path);
    }

    fn enter(&mut self, folder: &Path, inside: &Path) {
        for entry in WalkDir::new(folder).min_depth(1) {
            self.looked_at += 1;
            if self.looked_at > MOST_LOOKED_AT {
                return self.leave_out("in a folder of too many files", folder.into());
            }
            match entry {
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) => {
                    let leads_out = entry.path_is_symlink()
                        && !entry.path().canonicalize().is_ok_and(|target| target.starts_with(inside));
                    match fs::metadata(entry.path()) {
                        Ok(found) if found.is_file() && !leads_out => {
                            self.files.push((entry.into_path(), found))
                        }
                        _ => self.leave_out("no plain file of this folder", entry.into_path()),
                    }
                }
                Err(error)
                    if error.io_error().is_some_and(|error| error.kind() == std::io::ErrorKind::NotFound) => {
                }
                Err(error) => self.leave_out("unreadable", error.path().unwrap_or(folder).into()),
            }
        }
    }
}

/// A file as records that are small enough.
pub fn pieces(path: &str, data: &[u8]) -> impl Iterator<Item = Kind> {
    (0..data.len().max(1)).step_by(PIECE_BYTES).map(move |offset| {
        Kind::Attachment(Attachment {
            name: path.into(),
            data: data[offset..data.len().min(offset + PIECE_BYTES)].to_vec(),
            offset: offset as u64,
            size: Some(data.len() as u64),
        })
    })
}

fn listed(root: &Path, paths: &[PathBuf]) -> String {
    let named = paths.iter().take(MOST_NAMED).map(|path| name_of(root, path));
    let more = (paths.len() > MOST_NAMED).then(|| format!("and {} more", paths.len() - MOST_NAMED));
    Vec::from_iter(named.chain(more)).join(", ")
}

/// Results first and then the smallest, so that a checkpoint costs no result.
pub fn gather(
    root: &Path,
    before: &Before,
    secrets: &Secrets,
    (at_ns, deadline): (i64, Instant),
    mut record: impl FnMut(Kind),
) {
    let mut walk = Walk::of(root);
    let is_stale =
        |(path, file): &(PathBuf, Metadata)| before.get(&name_of(root, path)) == Some(&version(file));
    let (stale, mut files): (Vec<_>, Vec<_>) =
        std::mem::take(&mut walk.files).into_iter().partition(is_stale);
    let is_a_score = |path: &Path| {
        path.starts_with(root.join("result")) && path.extension().is_some_and(|end| end == "json")
    };
    files.sort_by_cached_key(|(path, file)| (!is_a_score(path), file.len(), path.clone()));
    let mut budget = MOST_BYTES;
    for (index, (path, file)) in files.into_iter().enumerate() {
        let mut data = Vec::new();
        if file.len() > budget || index >= MOST_FILES {
            walk.leave_out("past 32 MiB or 1,000 files in all", path);
        } else if File::open(&path).and_then(|opened| opened.take(file.len()).read_to_end(&mut data)).is_err()
        {
            walk.leave_out("unreadable", path);
        } else {
            match secrets.file_until(data, Some(deadline)) {
                Ok(data) => {
                    budget -= file.len();
                    pieces(&name_of(root, &path), &data).for_each(&mut record);
                }
                Err(why) => walk.leave_out(why.into(), path),
            }
        }
    }
    if !stale.is_empty() {
        let paths = Vec::from_iter(stale.into_iter().map(|(path, _)| path));
        user::warn_once(
            Topic::Stale,
            &format!("not collected, since this job did not write them: {}", listed(root, &paths)),
        );
    }
    let reasons = walk
        .left_out
        .iter()
        .map(|(reason, paths)| format!("not collected, being {reason}: {}", listed(root, paths)));
    if let reasons @ [_, ..] = &Vec::from_iter(reasons)[..] {
        user::warn_once(Topic::Collect, &reasons.join("; "));
        reasons.iter().for_each(|reason| record(gap(GapKind::Files, at_ns, at_ns, reason)));
    }
}
