//! A run's `records/`: immutable segments, each with one writer.
//!
//! A segment is one zstd frame, with a checksum, around a `Segment` message.
//! Its name is `<Unix microseconds>-<random>[-edge].v1.pb.zst`. `edge` marks one
//! that holds the start or the end of an attempt, so that a listing shows
//! whether the run's status can have changed.

use crate::store::{Store, layout};
use anyhow::Result;
use prost::Message;
use std::io::Write;
use trainmeter_proto::{Segment, StoredBatch, now_unix_ns};

const SUFFIX: &str = ".v1.pb.zst";
const EDGE: &str = "-edge";
const COMPRESSION_LEVEL: i32 = 3;

/// The names of a run's segments, oldest first.
#[derive(Clone, Default, PartialEq)]
pub struct Listing(pub Vec<String>);

impl Listing {
    pub async fn of(store: &Store, id: &str) -> Result<Self> {
        let mut names = store.files(&format!("{id}/{}", layout::RECORDS)).await?;
        names.retain(|name| name.ends_with(SUFFIX));
        Ok(Self(names))
    }

    pub fn edges(&self) -> usize {
        self.0.iter().filter(|name| name.contains(EDGE)).count()
    }
}

pub async fn write(store: &Store, id: &str, batches: Vec<StoredBatch>, is_edge: bool) -> Result<()> {
    let mut encoder = zstd::Encoder::new(Vec::new(), COMPRESSION_LEVEL)?;
    let encoded = Segment { batches }.encode_to_vec();
    encoder.include_checksum(true)?;
    encoder.set_pledged_src_size(Some(encoded.len() as u64))?;
    encoder.write_all(&encoded)?;
    let (microseconds, random) = (now_unix_ns() / 1000, crate::random_word(8));
    let edge = if is_edge { EDGE } else { "" };
    let path = format!("{id}/{}/{microseconds:016}-{random}{edge}{SUFFIX}", layout::RECORDS);
    store.put(&path, encoder.finish()?.into()).await
}

pub fn decode(file: &[u8]) -> Result<Vec<StoredBatch>> {
    anyhow::ensure!(!file.is_empty(), "it is empty");
    Ok(Segment::decode(bytes::Bytes::from(zstd::decode_all(file)?))?.batches)
}
