//! Numbers records and keeps them until the collector has stored them.
//!
//! Records go to files in one folder for each attempt, or to memory when that
//! cannot be written. A full spool turns away output first, then measurements,
//! and says so in a gap. What is turned away gets no sequence number.

use super::segment::{self, Segment};
use crate::user::{self, Topic};
use std::collections::VecDeque;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, io};
use tokio::sync::Notify;
use trainmeter_proto::{Batch, Gap, Kind, Record, Source, now_unix_ns};
use trainmeter_supervisor::monotonic_ns;

pub const FOLDER_PREFIX: &str = "trainmeter-";
const SEGMENT_BYTES: u64 = 4 << 20;
const DISK_CAPACITY_BYTES: u64 = 512 << 20;
const MEMORY_CAPACITY_BYTES: u64 = 32 << 20;
/// Above the largest record, and below gRPC's limit of 4 MiB.
const BATCH_BYTES: u64 = 2 << 20;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The segments that are not yet acknowledged, oldest first.
pub struct Backlog {
    folder: PathBuf,
    state: Mutex<BacklogState>,
    /// Wakes the shipper before its time.
    pub urgent: Notify,
    /// Set once the run's lead has succeeded.
    pub paused: AtomicBool,
}

#[derive(Default)]
struct BacklogState {
    entries: VecDeque<Entry>,
    /// No more records will come.
    closed: bool,
}

struct Entry {
    segment: Arc<Segment>,
    length: u64,
    sent: u64,
    stored: u64,
}

/// Where a batch ends.
pub struct Receipt(Arc<Segment>, u64);

impl Entry {
    fn new(segment: Arc<Segment>, length: u64) -> Self {
        let start = segment.start;
        Self { segment, length, sent: start, stored: start }
    }
}

impl Backlog {
    /// Takes over the segments in `folder` that no living process holds.
    fn adopt(folder: &Path) -> Self {
        let listed = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut paths: Vec<_> = listed.map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|found| found == segment::EXTENSION));
        paths.sort();
        let adopted = paths.into_iter().filter_map(Segment::adopt);
        let entries = adopted.map(|(segment, length)| Entry::new(Arc::new(segment), length));
        Self {
            folder: folder.to_owned(),
            state: Mutex::new(BacklogState { entries: entries.collect(), closed: false }),
            urgent: Notify::new(),
            paused: AtomicBool::new(false),
        }
    }

    pub fn left_in(folder: &Path) -> Option<Self> {
        let backlog = Self::adopt(folder);
        backlog.close();
        let is_empty = lock(&backlog.state).entries.is_empty();
        (!is_empty).then_some(backlog)
    }

    fn close(&self) {
        lock(&self.state).closed = true;
        self.urgent.notify_one();
    }

    fn held_bytes(&self, on_disk: bool) -> u64 {
        let state = lock(&self.state);
        let entries = state.entries.iter();
        let alike = entries.filter(|entry| entry.segment.path.is_some() == on_disk);
        alike.map(|entry| entry.length).sum()
    }

    /// The next records that have not been sent on this connection.
    pub fn next_batch(&self) -> Option<(Batch, Receipt)> {
        let mut state = lock(&self.state);
        let closed = state.closed;
        for entry in state.entries.iter_mut().filter(|entry| entry.sent < entry.length) {
            let limit = entry.length.min(entry.sent + BATCH_BYTES);
            let (records, end) = entry.segment.read(entry.sent, limit);
            if records.is_empty() {
                // The rest is damaged, and the collector will name the hole.
                entry.length = entry.sent;
                continue;
            }
            entry.sent = end;
            let batch = Batch {
                source: Some(entry.segment.source.clone()),
                // The first batch makes the run visible, and after the last the job waits.
                urgent: closed || records[0].sequence == 1,
                records,
                sent_unix_ns: now_unix_ns(),
            };
            return Some((batch, Receipt(entry.segment.clone(), end)));
        }
        None
    }

    pub fn acknowledge(&self, Receipt(segment, end): Receipt) {
        let mut state = lock(&self.state);
        let mut entries = state.entries.iter_mut();
        if let Some(entry) = entries.find(|entry| Arc::ptr_eq(&entry.segment, &segment)) {
            entry.stored = end;
        }
        // The last segment is still being written.
        while state.entries.len() > 1 && state.entries[0].stored >= state.entries[0].length {
            state.entries[0].segment.remove();
            state.entries.pop_front();
        }
    }

    /// After a broken connection, what was not acknowledged is sent again.
    pub fn rewind(&self) {
        for entry in &mut lock(&self.state).entries {
            entry.sent = entry.stored;
        }
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).closed
    }

    pub fn is_delivered(&self) -> bool {
        let state = lock(&self.state);
        state.closed && state.entries.iter().all(|entry| entry.stored >= entry.length)
    }

    pub fn remove(&self) {
        for entry in lock(&self.state).entries.drain(..) {
            entry.segment.remove();
        }
        let name = self.folder.file_name().unwrap_or_default();
        if name.to_string_lossy().starts_with(FOLDER_PREFIX) {
            let _ = fs::remove_dir(&self.folder);
        }
    }

    /// The folder, if it holds records that are not yet stored.
    pub fn kept_in(&self) -> Option<&Path> {
        let state = lock(&self.state);
        let mut waiting = state.entries.iter().filter(|entry| entry.stored < entry.length);
        waiting.any(|entry| entry.segment.path.is_some()).then_some(&self.folder)
    }
}

/// The writing end, shared by the recorder's threads.
pub struct Spool {
    pub backlog: Arc<Backlog>,
    writer: Mutex<Writer>,
}

struct Writer {
    source: Source,
    next_sequence: u64,
    current: Option<(Arc<Segment>, u64)>,
    on_disk: bool,
    turned_away: Option<Gap>,
    closed: bool,
}

impl Spool {
    pub fn open(root: &Path, source: Source) -> Self {
        let folder = root.join(format!("{FOLDER_PREFIX}{:016x}", source.attempt));
        Self {
            backlog: Arc::new(Backlog::adopt(&folder)),
            writer: Mutex::new(Writer {
                source,
                next_sequence: 1,
                current: None,
                on_disk: true,
                turned_away: None,
                closed: false,
            }),
        }
    }

    pub fn is_paused(&self) -> bool {
        self.backlog.paused.load(Ordering::Relaxed)
    }

    pub fn record(&self, monotonic_ns: i64, kind: Kind) {
        self.record_all([(monotonic_ns, kind)]);
    }

    pub fn record_all(&self, observations: impl IntoIterator<Item = (i64, Kind)>) {
        let mut writer = lock(&self.writer);
        if writer.closed {
            return;
        }
        let capacity = match writer.on_disk {
            true => DISK_CAPACITY_BYTES,
            false => MEMORY_CAPACITY_BYTES,
        };
        let fill = self.backlog.held_bytes(writer.on_disk) as f64 / capacity as f64;
        let mut admitted = Vec::new();
        for (at_ns, kind) in observations {
            match refusal(&kind, fill) {
                Some(lost) => writer.turn_away(lost, at_ns),
                None => admitted.push((at_ns, kind)),
            }
        }
        let ends = matches!(admitted.last(), Some((_, Kind::Exit(_))));
        if let Some(gap) = writer.turned_away.take_if(|_| ends || fill < OUTPUT_FILL) {
            admitted.insert(0, (gap.to_monotonic_ns, Kind::Gap(gap)));
        }
        writer.append(admitted, &self.backlog);
        if ends {
            writer.closed = true;
            self.backlog.close();
        }
    }
}

/// The share of the spool that output may fill.
const OUTPUT_FILL: f64 = 0.5;

/// The kind of gap that this record becomes in a spool so full, if it does.
fn refusal(kind: &Kind, fill: f64) -> Option<&'static str> {
    match kind {
        Kind::Start(_) | Kind::Exit(_) => None,
        _ if fill >= 1.0 => Some("records"),
        Kind::Output(_) if fill >= OUTPUT_FILL => Some("output"),
        _ => None,
    }
}

impl Writer {
    fn turn_away(&mut self, kind: &str, at_ns: i64) {
        let gap = self.turned_away.get_or_insert_with(|| Gap {
            kind: kind.into(),
            from_monotonic_ns: at_ns,
            to_monotonic_ns: at_ns,
            reason: "spool full".into(),
        });
        gap.to_monotonic_ns = gap.to_monotonic_ns.max(at_ns);
        if kind == "records" {
            gap.kind = kind.into();
        }
    }

    fn append(&mut self, observations: Vec<(i64, Kind)>, backlog: &Backlog) {
        let wall_offset_ns = now_unix_ns() - monotonic_ns();
        let mut frames = Vec::new();
        for (monotonic_ns, kind) in observations {
            let record = Record {
                sequence: self.next_sequence,
                monotonic_ns,
                unix_ns: monotonic_ns + wall_offset_ns,
                payload: kind.into_payload_bytes().into(),
            };
            segment::frame(&record, &mut frames);
            self.next_sequence += 1;
        }
        if !frames.is_empty()
            && let Err(error) = self.write(&frames, backlog)
        {
            let folder = backlog.folder.parent().unwrap_or(&backlog.folder).display();
            let message = format!(
                "cannot write the spool in {folder} ({error}), so records wait in memory and are lost if they cannot be delivered; --spool chooses another folder"
            );
            user::warn_once(Topic::Spool, &message);
            (self.on_disk, self.current) = (false, None);
            // If even this fails, the hole in the sequence tells the collector.
            let _ = self.write(&frames, backlog);
        }
    }

    fn write(&mut self, frames: &[u8], backlog: &Backlog) -> io::Result<()> {
        self.current.take_if(|(_, length)| *length >= SEGMENT_BYTES);
        let (segment, length) = match &mut self.current {
            Some(current) => current,
            None => {
                let segment = Arc::new(self.new_segment(&backlog.folder)?);
                let entry = Entry::new(segment.clone(), segment.start);
                lock(&backlog.state).entries.push_back(entry);
                backlog.urgent.notify_one();
                self.current.insert((segment.clone(), segment.start))
            }
        };
        segment.write_at(*length, frames)?;
        *length += frames.len() as u64;
        if let Some(entry) = lock(&backlog.state).entries.back_mut() {
            entry.length = *length;
        }
        Ok(())
    }

    fn new_segment(&self, folder: &Path) -> io::Result<Segment> {
        if !self.on_disk {
            return Segment::create(None, &self.source);
        }
        fs::create_dir_all(folder.parent().unwrap_or(folder))?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let name = format!("{:020}.{}", monotonic_ns(), segment::EXTENSION);
        Segment::create(Some(folder.join(name)), &self.source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use trainmeter_proto::{Exit, Heartbeat, Output};

    fn source() -> Source {
        Source { instance: 7, ..Source::default() }
    }

    fn drain(backlog: &Backlog) -> Vec<Record> {
        let batches = std::iter::from_fn(|| backlog.next_batch());
        batches.flat_map(|(batch, _)| batch.records).collect()
    }

    fn sequences(records: Vec<Record>) -> Vec<u64> {
        records.iter().map(|record| record.sequence).collect()
    }

    #[test]
    fn only_what_was_not_acknowledged_is_sent_again() {
        let root = tempfile::tempdir().unwrap();
        let spool = Spool::open(root.path(), source());
        spool.record(1, Kind::Heartbeat(Heartbeat {}));
        let (_, receipt) = spool.backlog.next_batch().unwrap();
        spool.record(2, Kind::Heartbeat(Heartbeat {}));
        assert_eq!(sequences(drain(&spool.backlog)), [2]);
        spool.backlog.acknowledge(receipt);
        spool.backlog.rewind();
        assert_eq!(sequences(drain(&spool.backlog)), [2]);
    }

    #[test]
    fn a_spool_is_adopted_only_after_its_writer_is_gone() {
        let root = tempfile::tempdir().unwrap();
        let spool = Spool::open(root.path(), source());
        spool.record(1, Kind::Heartbeat(Heartbeat {}));
        let folder = spool.backlog.kept_in().unwrap().to_owned();
        assert!(Backlog::left_in(&folder).is_none());
        drop(spool);
        assert_eq!(sequences(drain(&Backlog::left_in(&folder).unwrap())), [1]);
    }

    #[test]
    fn a_full_spool_sheds_output_first_and_names_the_gap() {
        let spool = Spool::open(Path::new("/dev/null"), source());
        for second in 0..40 {
            let data = vec![0; 1 << 20];
            let output = Output { data, ..Output::default() };
            spool.record(second, Kind::Output(output));
            spool.record(second, Kind::Heartbeat(Heartbeat {}));
        }
        spool.record(40, Kind::Exit(Exit::default()));

        let records = drain(&spool.backlog);
        let kinds: Vec<_> = records.iter().filter_map(Record::kind).collect();
        let count = |is: fn(&Kind) -> bool| kinds.iter().filter(|kind| is(kind)).count();
        assert_eq!(count(|kind| matches!(kind, Kind::Output(_))), 16);
        assert_eq!(count(|kind| matches!(kind, Kind::Heartbeat(_))), 40);
        let [.., Kind::Gap(gap), Kind::Exit(_)] = &kinds[..] else {
            panic!("no gap before the exit");
        };
        assert_eq!((&*gap.kind, gap.from_monotonic_ns, gap.to_monotonic_ns), ("output", 16, 39));
        assert_eq!(sequences(records), Vec::from_iter(1..=58));
    }
}
