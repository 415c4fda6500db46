//! The writing end of a spool: numbers records and keeps them until a collector has stored them.
//!
//! Records go to files, or to memory while those have no [`Room`] or cannot be written. A full
//! spool turns away output first, then measurements, and says so in a gap.
//! What is turned away gets no sequence number.

use super::backlog::Backlog;
use super::folder::AttemptFolder;
use super::room::Room;
use super::segment::{Segment, framed_bytes};
use crate::pulse::Pulse;
use crate::redact::Secrets;
use crate::user::{self, Topic};
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use trainmeter_proto::{Gap, Kind, Record, Source, limits, now_unix_ns};
use trainmeter_supervisor::monotonic_ns;

const LARGEST_SEGMENT_BYTES: u64 = 4 << 20;
const SMALL_SEGMENT_BYTES: u64 = 32 << 10;
/// The share of the spool that output may fill.
const OUTPUT_SHARE: f64 = 0.5;
/// Once measurements are turned away, they come back only below this, so that they leave one gap and not many.
const RECOVERED_SHARE: f64 = 0.9;
/// How often a growing gap is recorded, and a sidecar's progress is looked at.
const CHORE_INTERVAL_NS: i64 = 1_000_000_000;

#[derive(Clone, Copy, Default)]
pub struct Sharing {
    /// With a sidecar, nothing in this process reads the backlog.
    pub has_sidecar: bool,
    /// With the other attempts' folders, as in a pod's volume, which must never outgrow its limit.
    pub shares_capacity: bool,
}

/// Shared by the recorder's threads.
pub struct Spool {
    pub backlog: Arc<Backlog>,
    has_sidecar: bool,
    secrets: Arc<Secrets>,
    pulse: Mutex<Pulse>,
    writer: Mutex<Writer>,
}

struct Writer {
    source: Source,
    capacity_bytes: u64,
    has_sidecar: bool,
    /// What other attempts hold, if that counts.
    others_bytes: Option<u64>,
    memory_limit_bytes: Option<u64>,
    room: Room,
    /// If somebody reads along, the records since it last did, without output.
    tapped: Option<Vec<Record>>,
    next_sequence: u64,
    current: Option<(Arc<Segment>, u64)>,
    lock: Option<File>,
    turned_away: Option<Gap>,
    next_chores_ns: i64,
    closed: bool,
}

impl Spool {
    pub fn open(folder: AttemptFolder, source: Source, capacity_bytes: u64, sharing: Sharing) -> Self {
        let Sharing { has_sidecar, shares_capacity } = sharing;
        let memory_limit_bytes = crate::cgroup::own_memory_limit_bytes();
        let writer = Writer {
            memory_limit_bytes,
            room: Room::around(&folder.0, 0, memory_limit_bytes),
            source,
            capacity_bytes,
            has_sidecar,
            others_bytes: shares_capacity.then_some(0),
            tapped: None,
            next_sequence: 1,
            current: None,
            lock: None,
            turned_away: None,
            next_chores_ns: 0,
            closed: false,
        };
        Self {
            backlog: Arc::new(Backlog::open(folder, false)),
            has_sidecar,
            secrets: Arc::default(),
            pulse: Mutex::default(),
            writer: Mutex::new(writer),
        }
    }

    /// Takes these out of every record's texts.
    pub fn without(self, secrets: Arc<Secrets>) -> Self {
        Self { secrets, ..self }
    }

    /// From now on, records are also kept for `take_tapped`.
    pub fn tap(&self) {
        self.writer().tapped = Some(Vec::new());
    }

    pub fn take_tapped(&self) -> Vec<Record> {
        self.writer().tapped.as_mut().map(std::mem::take).unwrap_or_default()
    }

    fn writer(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It is kept here, since the steps of every source pass here.
    pub fn pulse(&self) -> MutexGuard<'_, Pulse> {
        self.pulse.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_paused(&self) -> bool {
        if self.has_sidecar { self.backlog.folder.is_paused() } else { self.backlog.is_paused() }
    }

    /// Once the job has ended. Returns whether every record is now where a shipper finds it.
    pub fn hand_over(&self) -> bool {
        self.writer().hand_over(&self.backlog);
        self.backlog.held_bytes().1 == 0
    }

    #[cfg(test)]
    pub fn unrecorded_gap(&self) -> Option<Gap> {
        self.writer().turned_away.clone()
    }

    pub fn record(&self, monotonic_ns: i64, kind: Kind) {
        self.record_all([(monotonic_ns, kind)]);
    }

    pub fn record_all(&self, observations: impl IntoIterator<Item = (i64, Kind)>) {
        let mut observations = observations.into_iter().peekable();
        let (writer, now_ns) = (&mut *self.writer(), monotonic_ns());
        if writer.closed || observations.peek().is_none() {
            return;
        }
        let mut chores_are_due = now_ns >= writer.next_chores_ns;
        if chores_are_due {
            writer.next_chores_ns = now_ns + CHORE_INTERVAL_NS;
            writer.room =
                Room::around(&self.backlog.folder.0, self.backlog.held_bytes().0, writer.memory_limit_bytes);
            if writer.has_sidecar {
                writer.hand_over(&self.backlog);
            }
            writer.others_bytes = writer.others_bytes.map(|_| self.backlog.folder.neighbours_bytes());
        }
        let (disk_bytes, memory_bytes) = self.backlog.held_bytes();
        let disk_bytes = disk_bytes + writer.others_bytes.unwrap_or(0);
        let (mut held_bytes, capacity_bytes) = match memory_bytes {
            0 => (disk_bytes, writer.capacity_bytes),
            _ => {
                (memory_bytes, writer.capacity_bytes.saturating_sub(disk_bytes).min(writer.room.memory_bytes))
            }
        };
        let wall_offset_ns = now_unix_ns() - now_ns;
        let record = |monotonic_ns, kind: Kind| Record {
            sequence: u64::MAX,
            monotonic_ns,
            unix_ns: monotonic_ns + wall_offset_ns,
            payload: kind.into_payload_bytes().into(),
        };
        let mut admitted = Vec::new();
        for (at_ns, mut kind) in observations {
            self.secrets.clean(&mut kind);
            self.pulse().note(at_ns, &kind);
            writer.closed = matches!(kind, Kind::Exit(_));
            let (lost, share) = allowance(&kind, writer.turned_away.as_ref());
            let new = record(at_ns, kind);
            writer.tapped.iter_mut().filter(|_| lost != "output").for_each(|tapped| tapped.push(new.clone()));
            let is_full = (held_bytes + framed_bytes(&new)) as f64 > share * capacity_bytes as f64;
            if let Some(reason) = limits::check_record(&new).err().or(is_full.then(|| "spool full".into())) {
                writer.turn_away(lost, at_ns, reason);
                continue;
            }
            // A gap in the output is recorded as it grows, in case we are killed.
            let is_due =
                |gap: &mut Gap| writer.closed || gap.kind == lost || std::mem::take(&mut chores_are_due);
            let gap =
                writer.turned_away.take_if(is_due).map(|gap| record(gap.to_monotonic_ns, Kind::Gap(gap)));
            for record in gap.into_iter().chain([new]) {
                held_bytes += framed_bytes(&record);
                admitted.push(Record { sequence: writer.next_sequence, ..record });
                writer.next_sequence += 1;
            }
        }
        writer.append(&admitted, &self.backlog);
        if writer.closed {
            self.backlog.close();
        }
    }
}

/// The kind of gap that a record leaves, and how full a spool may be with it.
fn allowance(kind: &Kind, turned_away: Option<&Gap>) -> (&'static str, f64) {
    match kind {
        Kind::Start(_) | Kind::Exit(_) => ("records", f64::MAX),
        Kind::Output(_) => ("output", OUTPUT_SHARE),
        _ if turned_away.is_some_and(|gap| gap.kind == "records") => ("records", RECOVERED_SHARE),
        _ => ("records", 1.0),
    }
}

impl Writer {
    fn turn_away(&mut self, kind: &str, at_ns: i64, reason: String) {
        let new = || Gap {
            kind: kind.into(),
            from_monotonic_ns: at_ns,
            to_monotonic_ns: at_ns,
            reason,
            ..Gap::default()
        };
        let gap = self.turned_away.get_or_insert_with(new);
        gap.from_monotonic_ns = gap.from_monotonic_ns.min(at_ns);
        gap.to_monotonic_ns = gap.to_monotonic_ns.max(at_ns);
        if kind == "records" {
            gap.kind = kind.into();
        }
    }

    fn hand_over(&mut self, backlog: &Backlog) {
        if self.has_sidecar {
            backlog.forget_removed();
        }
        let (disk_bytes, memory_bytes) = backlog.held_bytes();
        if memory_bytes == 0 || backlog.is_delivered() || self.make_folder(backlog).is_err() {
            return;
        }
        let room = Room::around(&backlog.folder.0, disk_bytes, self.memory_limit_bytes);
        // A job that has ended needs no more room, and one large segment must not block all that follow it.
        let room_bytes = match self.closed {
            true => room.free_bytes / 2,
            false if disk_bytes <= room.disk_bytes / 2 => {
                room.disk_bytes.max(LARGEST_SEGMENT_BYTES.min(room.free_bytes / 4))
            }
            false => room.disk_bytes.saturating_sub(disk_bytes),
        };
        if backlog.move_to_disk(room_bytes) {
            self.current = None;
        }
    }

    fn make_folder(&mut self, backlog: &Backlog) -> io::Result<()> {
        self.lock = Some(backlog.folder.create(self.has_sidecar)?);
        Ok(())
    }

    fn append(&mut self, records: &[Record], backlog: &Backlog) {
        // A sidecar must find the segments in their order.
        let may_use_disk = !self.has_sidecar || backlog.held_bytes().1 == 0;
        if !records.is_empty()
            && let Err(error) = self.write(records, may_use_disk, backlog)
        {
            let root = backlog.folder.0.parent().unwrap_or(&backlog.folder.0).display();
            let message = format!(
                "cannot write the spool in {root} ({error}), so records wait in memory and are lost if they cannot be delivered; --spool chooses another folder"
            );
            user::warn_once(Topic::Spool, &message);
            self.current = None;
            // If even this fails, the hole in the sequence tells the collector.
            let _ = self.write(records, false, backlog);
        }
    }

    fn write(&mut self, records: &[Record], may_use_disk: bool, backlog: &Backlog) -> io::Result<()> {
        let segment_bytes = LARGEST_SEGMENT_BYTES
            .min(self.capacity_bytes / 8)
            .min(SMALL_SEGMENT_BYTES.max(self.room.disk_bytes / 4));
        // A sidecar cannot read a file that the job has cleaned away.
        self.current.take_if(|(segment, length)| {
            *length >= segment_bytes || (self.has_sidecar && segment.is_unlinked())
        });
        let goes_to_disk = self.current.as_ref().map_or(may_use_disk, |(segment, _)| segment.is_on_disk);
        if goes_to_disk
            && backlog.held_bytes().0 + records.iter().map(framed_bytes).sum::<u64>() > self.room.disk_bytes
        {
            return Err(io::Error::other("what space is left there is the job's"));
        }
        let (segment, length) = match &mut self.current {
            Some(current) => current,
            None => {
                if may_use_disk {
                    self.make_folder(backlog)?;
                }
                let segment = backlog.push(Segment::create(
                    backlog.folder.new_segment_path(),
                    may_use_disk,
                    &self.source,
                )?);
                let start = segment.start;
                self.current.insert((segment, start))
            }
        };
        *length = segment.append(*length, records)?;
        backlog.grow_last(*length);
        Ok(())
    }
}
