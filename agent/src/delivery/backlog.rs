//! The reading end of a spool: the segments that are not yet acknowledged, oldest first.

use super::ending::{self, Unsent};
use super::folder::AttemptFolder;
use super::segment::Segment;
use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::Notify;
use trainmeter_model::gap_of_a_death;
use trainmeter_proto::{Batch, Exit, Kind, Record, Source};

pub struct Backlog {
    pub folder: AttemptFolder,
    /// Another process writes it, or wrote it.
    is_foreign: bool,
    state: Mutex<BacklogState>,
    /// Wakes the shipper before its time.
    pub urgent: Notify,
    paused: AtomicBool,
}

#[derive(Default)]
struct BacklogState {
    entries: VecDeque<HeldBatch>,
    /// No more records will come.
    closed: bool,
    /// The last file that has been taken in or given up.
    newest: Option<PathBuf>,
    /// Files that cannot be read. They stay where they are.
    unreadable: Vec<String>,
    /// The last record read, unless the attempt's exit has been.
    open_end: Option<(Source, Record)>,
}

struct HeldBatch {
    segment: Arc<Segment>,
    length: u64,
    sent: u64,
    stored: u64,
    in_flight: usize,
}

/// Where a batch ends.
pub struct Receipt(Arc<Segment>, u64);

impl HeldBatch {
    fn new(segment: Segment, length: u64) -> Self {
        let start = segment.start;
        Self { segment: Arc::new(segment), length, sent: start, stored: start, in_flight: 0 }
    }

    fn is_stored(&self) -> bool {
        self.sent >= self.length && self.in_flight == 0
    }
}

impl Backlog {
    /// It begins with the segments that are in the folder already.
    pub fn open(folder: AttemptFolder, is_foreign: bool) -> Self {
        let backlog = Self {
            folder,
            is_foreign,
            state: Mutex::default(),
            urgent: Notify::new(),
            paused: AtomicBool::new(false),
        };
        match is_foreign {
            true => backlog.refresh(),
            false => backlog.state().take_in(backlog.folder.segments(), true),
        }
        backlog
    }

    fn state(&self) -> MutexGuard<'_, BacklogState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_foreign(&self) -> bool {
        self.is_foreign
    }

    /// Catches up with another process's writing.
    pub fn refresh(&self) {
        let mut state = self.state();
        if self.is_foreign && !state.closed {
            // In this order, so that a segment is not taken for finished before its last record is in.
            let is_finished = !self.folder.has_writer();
            state.take_in(self.folder.segments(), is_finished);
            for entry in &mut state.entries {
                entry.length = entry.segment.length();
            }
            state.closed = is_finished;
        }
    }

    /// The next records that have not been sent on this connection.
    pub fn next_batch(&self, wanted_bytes: u64) -> Option<(Batch, Receipt)> {
        let state = &mut *self.state();
        loop {
            let count = state.entries.len();
            let unsent = state.entries.iter_mut().enumerate().find(|(_, entry)| entry.sent < entry.length);
            let Some((index, entry)) = unsent else {
                state.drop_stored();
                let (source, last) = state.open_end.take_if(|_| state.closed && self.is_foreign)?;
                state.entries.push_back(self.epitaph(source, &last)?);
                continue;
            };
            let (records, end) = entry.segment.read(entry.sent, entry.length, wanted_bytes);
            let may_grow = self.is_foreign && !state.closed && index + 1 == count;
            match end > entry.sent {
                true => entry.sent = end,
                false if may_grow => return None,
                // The tail is torn, and the collector will name the hole.
                false => entry.sent = entry.length,
            }
            let Some(last) = records.last() else {
                continue;
            };
            entry.in_flight += 1;
            let (source, receipt) = (entry.segment.source.clone(), Receipt(entry.segment.clone(), end));
            if self.is_foreign {
                let has_ended = matches!(last.kind(), Some(Kind::Exit(_)));
                state.closed |= has_ended;
                state.open_end = (!has_ended).then(|| (source.clone(), last.clone()));
            }
            // The first batch makes the run visible, and after the last the job waits.
            let urgent = state.closed || records[0].sequence == 1;
            return Some((Batch { source: Some(source), urgent, records, sent_unix_ns: 0 }, receipt));
        }
    }

    /// Batches to send out of turn, if the backlog is long and its job has ended.
    pub fn ending(&self) -> Vec<Batch> {
        let unsent = self.parts(|entry| entry.sent);
        let Some(last) = ending::last_record(&unsent) else {
            return Vec::new();
        };
        let has_exit = matches!(last.kind(), Some(Kind::Exit(_)));
        let mut batches =
            if has_exit || self.is_closed() { ending::pick(&unsent) } else { return Vec::new() };
        if let Some((segment, _)) = unsent.last().filter(|_| self.is_foreign && !has_exit) {
            let (source, records) = self.missing_exit(segment.source.clone(), &last);
            batches.push(Batch { source: Some(source), records, urgent: true, sent_unix_ns: 0 });
        }
        batches
    }

    /// All that the spool still holds, delivered or not.
    pub fn all_batches(&self) -> impl Iterator<Item = Batch> {
        self.parts(|entry| entry.segment.start).into_iter().flat_map(|part| {
            ending::records(&part).map(move |records| Batch {
                source: Some(part.0.source.clone()),
                records,
                ..Batch::default()
            })
        })
    }

    fn parts(&self, from: fn(&HeldBatch) -> u64) -> Vec<Unsent> {
        let state = self.state();
        state
            .entries
            .iter()
            .map(|entry| (entry.segment.clone(), from(entry)..entry.length))
            .filter(|(_, range)| !range.is_empty())
            .collect()
    }

    fn epitaph(&self, source: Source, last: &Record) -> Option<HeldBatch> {
        let (source, records) = self.missing_exit(source, last);
        let segment = Segment::create(self.folder.new_segment_path(), false, &source).ok()?;
        let length = segment.append(segment.start, &records).ok()?;
        Some(HeldBatch::new(segment, length))
    }

    /// Records that end an attempt whose own never did. Every shipper makes the same ones.
    fn missing_exit(&self, source: Source, last: &Record) -> (Source, Vec<Record>) {
        let unseen = !self.folder.was_killed();
        let reason = if unseen { "the agent went silent" } else { "the agent was killed with the job" };
        let lost = gap_of_a_death(last.monotonic_ns, last.monotonic_ns, reason);
        let kinds = [lost, Kind::Exit(Exit { unseen, ..Exit::default() })];
        let record = |(sequence, kind): (u64, Kind)| Record {
            sequence,
            payload: kind.into_payload_bytes().into(),
            ..*last
        };
        (Source { instance: !source.attempt, ..source }, (1..).zip(kinds).map(record).collect())
    }

    /// Receipts come back in the order in which they were given.
    pub fn acknowledge(&self, Receipt(segment, end): Receipt) {
        let mut state = self.state();
        if let Some(entry) = state.entries.iter_mut().find(|entry| Arc::ptr_eq(&entry.segment, &segment)) {
            (entry.stored, entry.in_flight) = (end, entry.in_flight - 1);
        }
        state.drop_stored();
    }

    /// After a broken connection, what was not acknowledged is sent again.
    pub fn rewind(&self) {
        for entry in self.state().entries.iter_mut().filter(|entry| entry.in_flight > 0) {
            (entry.sent, entry.in_flight) = (entry.stored, 0);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.state().closed
    }

    /// Also while its writer waits for us, and we have yet to read its exit.
    pub fn has_ended(&self) -> bool {
        let last = self.parts(|entry| entry.segment.start).pop().filter(|_| self.is_foreign);
        self.is_closed()
            || last
                .and_then(|part| ending::last_of(&part))
                .is_some_and(|last| matches!(last.kind(), Some(Kind::Exit(_))))
    }

    pub fn is_delivered(&self) -> bool {
        let state = self.state();
        state.closed && state.open_end.is_none() && state.entries.iter().all(HeldBatch::is_stored)
    }

    pub fn unreadable(&self) -> Vec<String> {
        self.state().unreadable.clone()
    }

    /// Whether records that are not yet stored will outlive this process.
    pub fn keeps_records(&self) -> bool {
        self.state().entries.iter().any(|entry| !entry.is_stored() && entry.segment.is_on_disk)
    }

    /// Removes the segments. Call it once they have been delivered.
    pub fn remove_segments(&self) {
        for entry in self.state().entries.drain(..) {
            let _ = fs::remove_file(&entry.segment.path);
        }
    }

    pub fn set_paused(&self, is_paused: bool) {
        if self.paused.swap(is_paused, Ordering::Relaxed) != is_paused && self.is_foreign {
            self.folder.set_paused(is_paused);
        }
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(Ordering::Relaxed)
    }
}

/// What a writer in this process does to it.
impl Backlog {
    pub(super) fn push(&self, segment: Segment) -> Arc<Segment> {
        let start = segment.start;
        let entry = HeldBatch::new(segment, start);
        let segment = entry.segment.clone();
        self.state().entries.push_back(entry);
        self.urgent.notify_one();
        segment
    }

    pub(super) fn grow_last(&self, length: u64) {
        self.state().entries.back_mut().into_iter().for_each(|entry| entry.length = length);
    }

    pub(super) fn close(&self) {
        self.state().closed = true;
        self.urgent.notify_one();
    }

    /// The bytes that are held on disk, and those in memory.
    pub(super) fn held_bytes(&self) -> (u64, u64) {
        let state = self.state();
        let sum = |is_on_disk: bool| {
            let alike = state.entries.iter().filter(|entry| entry.segment.is_on_disk == is_on_disk);
            alike.map(|entry| entry.length).sum()
        };
        (sum(true), sum(false))
    }

    /// Forgets the files that a sidecar has removed.
    pub(super) fn forget_removed(&self) {
        self.state().entries.retain(|entry| !entry.segment.is_unlinked());
    }

    /// Writes what waits in memory to the disk, up to `room_bytes`. Returns whether any segment has moved.
    pub(super) fn move_to_disk(&self, mut room_bytes: u64) -> bool {
        let mut state = self.state();
        let waiting = state.entries.iter_mut().filter(|entry| !entry.segment.is_on_disk);
        let copy = |entry: &mut HeldBatch| {
            room_bytes = room_bytes.checked_sub(entry.length)?;
            entry.segment.copy_to_disk(entry.length).map(|copy| entry.segment = copy.into()).ok()
        };
        waiting.map_while(copy).count() > 0
    }
}

impl BacklogState {
    fn take_in(&mut self, paths: Vec<PathBuf>, is_finished: bool) {
        let last = paths.last().cloned().filter(|_| !is_finished);
        for path in paths {
            if self.newest.as_ref().is_some_and(|newest| path <= *newest) {
                continue;
            }
            match Segment::open(path.clone()) {
                Ok(Some(segment)) => {
                    let length = segment.length();
                    self.entries.push_back(HeldBatch::new(segment, length));
                }
                // The newest segment's header is still being written.
                Ok(None) if last.as_ref() == Some(&path) => return,
                Ok(None) if fs::metadata(&path).is_ok_and(|file| file.len() == 0) => {
                    drop(fs::remove_file(&path))
                }
                Ok(None) => self.unreadable.push(format!("{}: its start is damaged", path.display())),
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                Err(error) => self.unreadable.push(format!("{}: {error}", path.display())),
            }
            self.newest = Some(path);
        }
    }

    /// Not the last, which may still grow; and none near the end, which tells the next shipper how the attempt ended.
    fn drop_stored(&mut self) {
        while self.entries.len() > 1 + usize::from(self.closed) && self.entries[0].is_stored() {
            let _ = fs::remove_file(&self.entries[0].segment.path);
            self.entries.pop_front();
        }
    }
}
