//! One file of the spool.
//!
//! A frame is `length: u32le | crc32: u32le | protobuf`. The first frame is a
//! `Source` and the rest are its `Record`s. Reading stops at the first frame
//! that is torn or damaged; the collector sees the hole in the sequence.

use nix::sys::memfd::{MFdFlags, memfd_create};
use prost::Message;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use trainmeter_proto::{Record, Source};

pub const EXTENSION: &str = "spool-v1";
const HEADER_BYTES: usize = 8;

pub struct Segment {
    file: File,
    /// `None` for a segment in memory.
    pub path: Option<PathBuf>,
    pub source: Source,
    /// Where the records start.
    pub start: u64,
}

pub fn frame(message: &impl Message, into: &mut Vec<u8>) {
    let body = message.encode_to_vec();
    into.extend((body.len() as u32).to_le_bytes());
    into.extend(crc32fast::hash(&body).to_le_bytes());
    into.extend(body);
}

/// The message at the start of `bytes`, and its frame's length.
fn unframe<M: Message + Default>(bytes: &[u8]) -> Option<(M, usize)> {
    let word = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let end = HEADER_BYTES + word(0).filter(|&length| length > 0)? as usize;
    let body = bytes.get(HEADER_BYTES..end)?;
    (crc32fast::hash(body) == word(4)?).then_some(())?;
    Some((M::decode(body).ok()?, end))
}

impl Segment {
    /// With no path, the segment lives in memory and dies with the process.
    pub fn create(path: Option<PathBuf>, source: &Source) -> io::Result<Self> {
        let file = match &path {
            Some(path) => {
                let mut options = File::options();
                options.read(true).write(true).create_new(true).mode(0o600);
                options.open(path)?
            }
            None => memfd_create("trainmeter-spool", MFdFlags::MFD_CLOEXEC)?.into(),
        };
        let mut header = Vec::new();
        frame(source, &mut header);
        let segment = Self { file, path, source: source.clone(), start: header.len() as u64 };
        // Tells `ship` that the segment has an owner.
        let _ = segment.file.try_lock();
        segment.write_at(0, &header).inspect_err(|_| segment.remove())?;
        Ok(segment)
    }

    /// The segment and its length, unless it is in use or unreadable.
    pub fn adopt(path: PathBuf) -> Option<(Self, u64)> {
        let file = File::open(&path).ok()?;
        if matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            return None;
        }
        let length = file.metadata().ok()?.len();
        let mut header = vec![0; length.min(1 << 16) as usize];
        file.read_exact_at(&mut header, 0).ok()?;
        let (source, start) = unframe(&header)?;
        let segment = Self { file, path: Some(path), source, start: start as u64 };
        Some((segment, length))
    }

    pub fn write_at(&self, offset: u64, frames: &[u8]) -> io::Result<()> {
        self.file.write_all_at(frames, offset).inspect_err(|_| {
            let _ = self.file.set_len(offset);
        })
    }

    /// The whole records in `from..to`, and where they end.
    pub fn read(&self, from: u64, to: u64) -> (Vec<Record>, u64) {
        let mut bytes = vec![0; (to - from) as usize];
        if self.file.read_exact_at(&mut bytes, from).is_err() {
            return (Vec::new(), from);
        }
        let (mut records, mut used) = (Vec::new(), 0);
        while let Some((record, length)) = unframe(&bytes[used..]) {
            records.push(record);
            used += length;
        }
        (records, from + used as u64)
    }

    pub fn remove(&self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_torn_at_any_byte_leaves_the_whole_records_before_it() {
        let segment = Segment::create(None, &Source::default()).unwrap();
        let (mut frames, mut ends) = (Vec::new(), Vec::new());
        for sequence in 1..=3 {
            let record = Record { sequence, ..Record::default() };
            frame(&record, &mut frames);
            ends.push(frames.len());
        }
        segment.write_at(segment.start, &frames).unwrap();
        for cut in 0..=frames.len() {
            let (records, _) = segment.read(segment.start, segment.start + cut as u64);
            assert_eq!(records.len(), ends.iter().filter(|&&end| end <= cut).count());
        }
    }
}
