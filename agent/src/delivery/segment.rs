//! One file of the spool.
//!
//! A frame is three little-endian u32s and a protobuf body: the body's length,
//! a CRC-32 of the frame's offset (a u64) and that length, and a CRC-32 of the
//! body. So after damage the next frame can be found, and a job that prints a
//! spool makes no frames. The first two frames are the same `Source`, and the
//! rest are its `Record`s.

use nix::sys::memfd::{MFdFlags, memfd_create};
use prost::Message;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;
use trainmeter_proto::{Record, Source, limits};

pub const EXTENSION: &str = "spool-v1";
const HEADER_BYTES: usize = 12;
const LARGEST_FRAME_BYTES: u64 = limits::RECORD_BYTES as u64 + 1024;
const LARGEST_START_BYTES: u64 = 64 << 10;

pub struct Segment {
    file: File,
    /// Where it is, or for one in memory, where it belongs.
    pub path: PathBuf,
    pub is_on_disk: bool,
    pub source: Source,
    /// Where the records start.
    pub start: u64,
}

fn header_checksum(offset: u64, length: u32) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&offset.to_le_bytes());
    hasher.update(&length.to_le_bytes());
    hasher.finalize()
}

fn frames<M: Message>(offset: u64, messages: &[M]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for body in messages.iter().map(Message::encode_to_vec) {
        let length = body.len() as u32;
        let header = [length, header_checksum(offset + bytes.len() as u64, length), crc32fast::hash(&body)];
        bytes.extend(header.into_iter().flat_map(u32::to_le_bytes).chain(body));
    }
    bytes
}

/// The sound frames' bodies, each with where it ends, and how far the bytes could be judged.
fn unframe(offset: u64, bytes: &[u8]) -> (Vec<(&[u8], u64)>, u64) {
    let (mut bodies, mut at) = (Vec::new(), 0);
    while let Some(header) = bytes.get(at..at + HEADER_BYTES) {
        let [length, of_header, of_body] =
            std::array::from_fn(|index| u32::from_le_bytes(header.as_chunks().0[index]));
        if u64::from(length) > LARGEST_FRAME_BYTES || of_header != header_checksum(offset + at as u64, length)
        {
            at += 1;
            continue;
        }
        let Some(body) = bytes[at + HEADER_BYTES..].get(..length as usize) else {
            break;
        };
        at += HEADER_BYTES + body.len();
        if crc32fast::hash(body) == of_body {
            bodies.push((body, offset + at as u64));
        }
    }
    (bodies, offset + at as u64)
}

fn read_range(file: &File, from: u64, to: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; to.saturating_sub(from) as usize];
    file.read_exact_at(&mut bytes, from).map(|()| bytes)
}

/// The folder decides who may read it.
fn open_for_writing(path: &PathBuf) -> io::Result<File> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let _ = file.set_permissions(fs::Permissions::from_mode(0o644));
    Ok(file)
}

impl Segment {
    pub fn create(path: PathBuf, is_on_disk: bool, source: &Source) -> io::Result<Self> {
        let file = match is_on_disk {
            true => open_for_writing(&path)?,
            false => memfd_create("trainmeter-spool", MFdFlags::MFD_CLOEXEC)?.into(),
        };
        let header = frames(0, &[source.clone(), source.clone()]);
        file.write_all_at(&header, 0)?;
        Ok(Self { file, path, is_on_disk, source: source.clone(), start: header.len() as u64 })
    }

    /// `None` if neither copy of the source can be read, or not yet.
    pub fn open(path: PathBuf) -> io::Result<Option<Self>> {
        let file = File::open(&path)?;
        let bytes = read_range(&file, 0, file.metadata()?.len().min(LARGEST_START_BYTES))?;
        let (bodies, _) = unframe(0, &bytes);
        let found = bodies.first().and_then(|&(body, end)| {
            let frame_bytes = (HEADER_BYTES + body.len()) as u64;
            let source =
                Source::decode(body).ok().filter(|_| end == frame_bytes || end == 2 * frame_bytes)?;
            Some((source, 2 * frame_bytes))
        });
        Ok(found.map(|(source, start)| Self { file, path, is_on_disk: true, source, start }))
    }

    /// The same segment in its file. A copy that fails can be tried again, even under a reader.
    pub fn copy_to_disk(&self, length: u64) -> io::Result<Self> {
        let file = open_for_writing(&self.path)?;
        file.write_all_at(&read_range(&self.file, 0, length)?, 0)?;
        Ok(Self {
            file,
            path: self.path.clone(),
            is_on_disk: true,
            source: self.source.clone(),
            start: self.start,
        })
    }

    /// Returns the new length.
    pub fn append(&self, length: u64, records: &[Record]) -> io::Result<u64> {
        let bytes = frames(length, records);
        self.file.write_all_at(&bytes, length).map(|()| length + bytes.len() as u64)
    }

    /// The sound records at the start of `from..to`, about `wanted_bytes` of them, and where to go on.
    /// That is `from` again if all that is left is part of a frame.
    pub fn read(&self, from: u64, to: u64, wanted_bytes: u64) -> (Vec<Record>, u64) {
        for window in [wanted_bytes, LARGEST_FRAME_BYTES + HEADER_BYTES as u64] {
            let bytes = read_range(&self.file, from, to.min(from + window)).unwrap_or_default();
            let (mut bodies, mut end) = unframe(from, &bytes);
            if let Some(&(_, first_end)) = bodies.first().filter(|_| window != wanted_bytes) {
                bodies.truncate(1);
                end = first_end;
            }
            if end > from {
                return (bodies.into_iter().filter_map(|(body, _)| Record::decode(body).ok()).collect(), end);
            }
        }
        (Vec::new(), from)
    }

    pub fn length(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }

    pub fn is_unlinked(&self) -> bool {
        self.is_on_disk && self.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }
}

/// What a record takes in a segment.
pub fn framed_bytes(record: &Record) -> u64 {
    (HEADER_BYTES + record.encoded_len()) as u64
}
