//! A run's `records/`: immutable segments, each with one writer.
//!
//! A name is `<Unix microseconds>-<unique>[-edge|-p<level>].v1.pb.zst`. `edge`
//! marks a segment that holds the start or the end of an attempt, so that a
//! listing shows whether the run's status can have changed. `p` marks a pack,
//! which holds what older segments did.

mod columns;
pub mod frames;
mod inbox;
pub mod pack;
mod segment_reader;
mod wire;

pub use inbox::Inbox;
pub use segment_reader::{Content, SegmentReader};

use crate::backend::{Store, layout};
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use trainmeter_proto::{StoredBatch, now_unix_ns};

const SUFFIX: &str = ".v1.pb.zst";
/// A run with less is read and folded in a fraction of a second.
const SMALL_BYTES: u64 = 1 << 20;
const SMALL_COUNT: usize = 256;
const EDGE: &str = "-edge";

/// Whether this path in a run's folder is a segment's.
pub fn is_segment(path: &str) -> bool {
    path.split_once('/').is_some_and(|(folder, name)| folder == layout::RECORDS && is_segment_name(name))
}

fn is_segment_name(name: &str) -> bool {
    // macOS leaves a `._` twin beside every file that it copies.
    name.ends_with(SUFFIX) && !name.starts_with('.') && !name.contains('/')
}

pub fn path_of(name: &str) -> String {
    format!("{}/{name}", layout::RECORDS)
}

/// When a segment, or the first in a pack, was written.
pub fn written_unix_s(name: &str) -> f64 {
    name.split('-').next().and_then(|microseconds| microseconds.parse::<u64>().ok()).unwrap_or(0) as f64 / 1e6
}

/// The names of a run's segments, oldest first, and their sizes.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing(pub BTreeMap<String, u64>);

impl Listing {
    pub async fn of(store: &Store, id: &str) -> Result<Self> {
        Self::from_sizes(store.sizes(&format!("{id}/{}", layout::RECORDS)).await?)
    }

    /// From the files of `records/`, by name.
    pub fn from_sizes(mut sizes: BTreeMap<String, u64>) -> Result<Self> {
        let version = |name: &str| name.rsplit_once(".v")?.1.split_once('.')?.0.parse::<u32>().ok();
        if let Some(version) = sizes.keys().filter_map(|name| version(name)).find(|&version| version > 1) {
            bail!(
                "its records have format version {version} and this trainmeter reads up to 1; upgrade trainmeter"
            );
        }
        sizes.retain(|name, _| is_segment_name(name));
        Ok(Self(sizes))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_small(&self) -> bool {
        self.0.len() < SMALL_COUNT && self.0.values().sum::<u64>() < SMALL_BYTES
    }

    /// The segments of an earlier listing that are cut or gone, other than into a pack.
    pub fn gone<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a String> {
        let packs = Vec::from_iter(self.0.keys().filter(|name| pack::level(name) > 0));
        let is_gone = move |(name, size): &(&String, &u64)| match self.0.get(*name) {
            Some(listed) => listed != *size,
            None => !packs.iter().any(|pack| pack::may_hold(pack, name)),
        };
        earlier.0.iter().filter(is_gone).map(|(name, _)| name)
    }

    pub fn edges(&self) -> usize {
        self.0.keys().filter(|name| name.contains(EDGE)).count()
    }

    pub fn has_edge_beyond(&self, earlier: &Self) -> bool {
        self.0.keys().any(|name| name.contains(EDGE) && !earlier.0.contains_key(name))
    }

    /// Whatever is new since this listing has a later name, unless its writer was slow or its clock is behind.
    /// A small run is always listed whole.
    pub fn settled_unix_s(&self) -> f64 {
        let newest_pack = self.0.keys().rfind(|name| pack::level(name) > 0).filter(|_| !self.is_small());
        newest_pack.or(self.0.keys().next()).map_or(0.0, |name| written_unix_s(name))
    }

    pub fn oldest_unix_s(&self) -> f64 {
        self.0.keys().next().map_or(0.0, |name| written_unix_s(name))
    }

    /// When any replica last stored anything.
    pub fn newest_unix_s(&self) -> f64 {
        self.0.keys().next_back().map_or(0.0, |name| written_unix_s(name))
    }
}

/// The name of a segment that is written now.
pub fn new_name(is_edge: bool) -> String {
    let (microseconds, random) = (now_unix_ns() / 1000, crate::random_word(8));
    format!("{microseconds:016}-{random}{}{SUFFIX}", if is_edge { EDGE } else { "" })
}

pub fn encode(batches: &[StoredBatch]) -> Result<Vec<u8>> {
    let mut writer = frames::FrameWriter::default();
    batches.iter().try_for_each(|batch| writer.push(batch))?;
    writer.finish()
}
