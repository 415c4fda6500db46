//! Reads throughput from the files that `--follow` names, or else from TensorBoard files that the job has open.

use super::result_file::{Version, version};
use super::tail::Tail;
use crate::delivery::Spool;
use crate::host::{JobProcesses, is_time_to_look};
use crate::logs::tensorboard::TensorBoardReader;
use crate::logs::{Observation, ParseOptions, Reader};
use crate::stop::{Stop, Woken};
use crate::user::{self, Topic};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use trainmeter_supervisor::monotonic_ns;

/// Polled, because inotify is deaf to other clients of a network file system.
const READ_INTERVAL: Duration = Duration::from_millis(50);
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
/// TensorBoard's writers flush every two minutes.
const LONGEST_UNFLUSHED: Duration = Duration::from_secs(150);
const MOST_FILES: usize = 256;
const FINGERPRINT_BYTES: u64 = 4096;

/// Device and inode, which a log keeps when it is renamed.
type FileId = (u64, u64);

/// What an earlier job left in a file, which is not this job's.
#[derive(Clone, Serialize, Deserialize)]
pub struct Leftover {
    id: FileId,
    length: u64,
    version: Version,
    /// Of its last bytes, to tell a file that was appended to from one that was written anew.
    checksum: Option<u32>,
}

fn matching(globs: &[String]) -> impl Iterator<Item = (PathBuf, FileId, Metadata)> {
    let expand = |pattern: &str| glob::glob(pattern).into_iter().flatten().flatten();
    // A folder stands for the TensorBoard event files below it.
    let below = move |folder: &Path| {
        expand(&format!("{}/**/*.tfevents.*", glob::Pattern::escape(&folder.to_string_lossy()))).collect()
    };
    let paths = globs
        .iter()
        .flat_map(move |pattern| expand(pattern))
        .flat_map(move |path| if path.is_dir() { below(&path) } else { vec![path] });
    paths.filter_map(|path| {
        let metadata = fs::metadata(&path).ok().filter(Metadata::is_file)?;
        Some((path, (metadata.dev(), metadata.ino()), metadata))
    })
}

fn checksum(file: &File, end: u64) -> Option<u32> {
    let mut bytes = vec![0; end.min(FINGERPRINT_BYTES) as usize];
    file.read_exact_at(&mut bytes, end.saturating_sub(FINGERPRINT_BYTES)).ok()?;
    Some(crc32fast::hash(&bytes))
}

/// Call it before the job starts.
pub fn leftovers(globs: &[String]) -> Vec<Leftover> {
    let describe = |(path, id, metadata): (PathBuf, FileId, Metadata)| Leftover {
        id,
        length: metadata.len(),
        version: version(&metadata),
        checksum: File::open(path).ok().and_then(|file| checksum(&file, metadata.len())),
    };
    matching(globs).map(describe).collect()
}

pub struct Follower {
    pub globs: Vec<String>,
    pub advice: ParseOptions,
    pub leftovers: Vec<Leftover>,
}

struct Followed {
    path: PathBuf,
    tail: Tail,
    reader: FileReader,
}

enum FileReader {
    Log(Box<Reader>),
    TensorBoard(TensorBoardReader),
}

impl FileReader {
    fn push(&mut self, bytes: &[u8], arrived_ns: i64, found: &mut Vec<Observation>) {
        match self {
            Self::Log(reader) => reader.push(0, bytes, arrived_ns, found),
            Self::TensorBoard(reader) => reader.push(bytes, arrived_ns, found),
        }
    }
}

fn is_tensorboards(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().contains(".tfevents."))
}

impl Follower {
    pub fn run(self, spool: &Spool, stop: &Stop) {
        let mut files = BTreeMap::new();
        let (mut next_search, mut searched_ns, mut stopping) = (Instant::now(), None, false);
        loop {
            if stopping || next_search <= Instant::now() {
                searched_ns = Some(monotonic_ns());
                self.search(&mut files);
                next_search = Instant::now() + SEARCH_INTERVAL;
            }
            for Followed { path, tail, reader } in files.values_mut() {
                let now_ns = monotonic_ns();
                tail.read(|bytes| record(spool, path, |found| reader.push(bytes, now_ns, found)));
            }
            // A file that is newer than the last search has not been read.
            spool.pulse().files_read_ns = searched_ns;
            if stopping {
                break;
            }
            stopping = stop.wait(None, READ_INTERVAL) == Woken::Stop;
        }
        if files.is_empty() {
            let message = format!("--follow {} matched no file that the job wrote", self.globs.join(" "));
            user::warn_once(Topic::Follow, &message);
        }
        for Followed { path, reader, .. } in files.into_values() {
            if let FileReader::Log(reader) = reader {
                record(spool, &path, |found| reader.finish(found));
            }
        }
    }

    fn search(&self, files: &mut BTreeMap<FileId, Followed>) {
        for (path, id, metadata) in matching(&self.globs) {
            let leftover = self.leftovers.iter().find(|leftover| leftover.id == id);
            let is_untouched =
                leftover.is_some_and(|old| (old.length, old.version) == (metadata.len(), version(&metadata)));
            if !is_untouched && !files.contains_key(&id) && files.len() < MOST_FILES {
                files.extend(self.open(path, leftover).map(|file| (id, file)));
            }
        }
    }

    fn open(&self, path: PathBuf, leftover: Option<&Leftover>) -> Option<Followed> {
        let mut file = File::open(&path).ok()?;
        let still_there = leftover.filter(|old| checksum(&file, old.length) == old.checksum);
        file.seek(SeekFrom::Start(still_there.map_or(0, |old| old.length))).ok()?;
        let reader = match is_tensorboards(&path) {
            true => FileReader::TensorBoard(TensorBoardReader::default()),
            false => FileReader::Log(Reader::new(self.advice.clone()).into()),
        };
        Some(Followed { path, tail: Tail::new(file), reader })
    }
}

#[derive(Default)]
pub struct OpenEventFiles {
    round: usize,
    files: BTreeMap<PathBuf, (Tail, TensorBoardReader)>,
}

impl OpenEventFiles {
    pub fn read(&mut self, processes: &mut JobProcesses, spool: &Spool) {
        if is_time_to_look(self.round) {
            for path in processes
                .pids()
                .into_iter()
                .flat_map(|pid| processes.open_paths(pid))
                .filter(|path| is_tensorboards(path))
            {
                // A job may also read an earlier job's files.
                let is_being_written = path
                    .metadata()
                    .and_then(|file| file.modified())
                    .is_ok_and(|at| at.elapsed().unwrap_or_default() < LONGEST_UNFLUSHED);
                if is_being_written
                    && !self.files.contains_key(&path)
                    && self.files.len() < MOST_FILES
                    && let Ok(file) = File::open(&path)
                {
                    self.files.insert(path, (Tail::new(file), TensorBoardReader::default()));
                }
            }
        }
        self.round += 1;
        for (path, (tail, reader)) in &mut self.files {
            tail.read(|bytes| record(spool, path, |found| reader.push(bytes, monotonic_ns(), found)));
        }
    }
}

/// Each file's steps are counted apart, as each rank's are.
fn record(spool: &Spool, path: &Path, read: impl FnOnce(&mut Vec<Observation>)) {
    let mut found = Vec::new();
    read(&mut found);
    for origin in found.iter_mut().filter_map(|(_, kind)| kind.origin_mut()) {
        *origin = format!("{} {origin}", path.display()).trim_end().to_owned();
    }
    spool.record_all(found);
}
