//! Reads throughput from the log files that `--follow` names.

use super::tail::Tail;
use crate::delivery::Spool;
use crate::logs::{Pattern, Reader};
use crate::stop::{Stop, Woken};
use crate::user::{self, Topic};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use trainmeter_proto::Kind;
use trainmeter_supervisor::monotonic_ns;

/// Polled, because inotify is deaf to other clients of a network file system.
const READ_INTERVAL: Duration = Duration::from_millis(50);
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
const MOST_FILES: usize = 256;
const FINGERPRINT_BYTES: usize = 256;

/// Device and inode, which a log keeps when it is renamed.
type FileId = (u64, u64);

struct Followed {
    path: PathBuf,
    tail: Tail,
    reader: Reader,
    /// For a file that was there before the job: its last bytes then, and where they began.
    old_end: Option<(File, u64, Vec<u8>)>,
}

pub struct Follower {
    pub globs: Vec<String>,
    pub pattern: Option<Pattern>,
    pub job_started_unix_ns: i64,
}

impl Follower {
    pub fn run(self, spool: &Spool, stop: &Stop) {
        let mut files = BTreeMap::new();
        let (mut next_search, mut stopping) = (Instant::now(), false);
        loop {
            if stopping || next_search <= Instant::now() {
                self.search(&mut files);
                next_search = Instant::now() + SEARCH_INTERVAL;
            }
            files.values_mut().for_each(|file| file.read(spool));
            if stopping {
                break;
            }
            stopping = stop.wait(None, READ_INTERVAL) == Woken::Stop;
        }
        if files.is_empty() {
            let message = format!("--follow {} matched no file", self.globs.join(" "));
            user::warn_once(Topic::Follow, &message);
        }
        for file in files.into_values() {
            let mut found = Vec::new();
            file.reader.finish(&mut found);
            spool.record_all(found.into_iter().map(|found| with_origin(found, &file.path)));
        }
    }

    fn search(&self, files: &mut BTreeMap<FileId, Followed>) {
        let paths = self.globs.iter().filter_map(|pattern| glob::glob(pattern).ok()).flatten().flatten();
        for path in paths {
            let Ok(metadata) = fs::metadata(&path) else {
                continue;
            };
            let id = (metadata.dev(), metadata.ino());
            if metadata.is_file() && !files.contains_key(&id) && files.len() < MOST_FILES {
                let changed_ns = metadata.mtime() * 1_000_000_000 + metadata.mtime_nsec();
                let born =
                    metadata.created().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
                // File times lag the clock by up to a tick.
                let tick_ns = 10_000_000;
                let is_old = born.map_or(changed_ns, |born| born.as_nanos() as i64)
                    < self.job_started_unix_ns - tick_ns;
                files.extend(self.open(path, is_old.then_some(metadata.len())).map(|file| (id, file)));
            }
        }
    }

    /// What an earlier job left in the file is not this job's.
    fn open(&self, path: PathBuf, old_bytes: Option<u64>) -> Option<Followed> {
        let mut file = File::open(&path).ok()?;
        file.seek(SeekFrom::Start(old_bytes.unwrap_or(0))).ok()?;
        let old_end = old_bytes.and_then(|length| {
            let start = length.saturating_sub(FINGERPRINT_BYTES as u64);
            let mut bytes = vec![0; (length - start) as usize];
            file.read_exact_at(&mut bytes, start).ok()?;
            Some((file.try_clone().ok()?, start, bytes))
        });
        Some(Followed { path, tail: Tail::new(file), reader: Reader::new(self.pattern.clone()), old_end })
    }
}

impl Followed {
    fn read(&mut self, spool: &Spool) {
        // The job may have written the file anew, and past its old length, since we last looked.
        let rewritten = |(file, start, old): &mut (File, u64, Vec<u8>)| {
            let mut now = vec![0; old.len()];
            file.read_exact_at(&mut now, *start).is_err() || now != *old
        };
        if self.old_end.take_if(rewritten).is_some() {
            self.tail.rewind();
        }
        let now_ns = monotonic_ns();
        self.tail.read(|bytes| {
            let mut found = Vec::new();
            self.reader.push(0, bytes, now_ns, &mut found);
            spool.record_all(found.into_iter().map(|found| with_origin(found, &self.path)));
        });
    }
}

/// Each file is a voice of its own, as each rank is.
fn with_origin((at_ns, mut kind): (i64, Kind), path: &std::path::Path) -> (i64, Kind) {
    if let Kind::Step(step) = &mut kind {
        step.origin = format!("{} {}", path.display(), step.origin).trim_end().to_owned();
    }
    (at_ns, kind)
}
