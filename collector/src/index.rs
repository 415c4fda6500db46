//! A cache of every run's brief in one file, so that listing a store does not read each result.
//!
//! Each entry has the stamp that its result had when it was read. Stamps come from a listing, so an
//! entry that is out of date, as after two replicas wrote the index at once, is seen to be so.

use crate::catalog::{self, Stored};
use crate::store::{Store, layout};
use anyhow::Result;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use trainmeter_analysis::Brief;
use trainmeter_analysis::result::Status;

const READS_AT_ONCE: usize = 32;
/// A reader writes the index only if it has had to read more results than this.
const MOST_MISSES_OF_A_READER: usize = 100;

#[derive(Serialize, Deserialize)]
struct Entry {
    stamp: String,
    /// None for a result that is not ours.
    brief: Option<Brief>,
}

/// What a folder's result file says.
pub enum Written {
    /// And whether its records may say more.
    Ours(Box<Brief>, bool),
    Foreign,
    /// Nothing that can be used, and perhaps why not.
    Unread(Option<anyhow::Error>),
}

async fn load(store: &Store) -> BTreeMap<String, Entry> {
    let file = store.get(layout::INDEX).await.ok().flatten().unwrap_or_default();
    zstd::decode_all(&file[..]).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
}

/// Every folder of the store, by name.
pub async fn read(store: &Store, is_writer: bool) -> Result<Vec<(String, Written)>> {
    let folders = catalog::run_folders(store).await?;
    let open = store.files(layout::OPEN_RUNS).await?;
    let (mut stamps, mut known) = (store.stamps(&folders).await?, load(store).await);
    let lookups = Vec::from_iter(folders.into_iter().map(|id| {
        let (stamp, is_open) = (stamps.remove(&id).unwrap_or_default(), open.binary_search(&id).is_ok());
        let entry = known.remove(&id).filter(|entry| entry.stamp == stamp && !is_open);
        async move {
            let is_new = entry.is_none();
            let written = match entry {
                Some(Entry { brief, .. }) => {
                    brief.map_or(Written::Foreign, |brief| Written::Ours(brief.into(), false))
                }
                None => match catalog::stored(store, &id).await {
                    Ok(Some(Stored::Ours(result))) => {
                        let is_unsettled = is_open || result.status == Status::Running;
                        Written::Ours(Box::new(Brief { id: id.clone(), ..Brief::of(&result) }), is_unsettled)
                    }
                    Ok(Some(Stored::Foreign)) if !is_open => Written::Foreign,
                    other => Written::Unread(other.err()),
                },
            };
            (id, written, stamp, is_new)
        }
    }));
    let found: Vec<_> = stream::iter(lookups).buffered(READS_AT_ONCE).collect().await;

    let brief_of = |written: &Written| match written {
        Written::Ours(brief, _) if brief.status != Status::Running => Some(Some((**brief).clone())),
        Written::Foreign => Some(None),
        _ => None,
    };
    let misses =
        found.iter().filter(|(_, written, _, is_new)| *is_new && brief_of(written).is_some()).count();
    if misses > MOST_MISSES_OF_A_READER || (is_writer && misses + known.len() > 0) {
        let entries = found.iter().filter_map(|(id, written, stamp, _)| {
            Some((id, Entry { stamp: stamp.clone(), brief: brief_of(written)? }))
        });
        let file = zstd::encode_all(&serde_json::to_vec(&BTreeMap::from_iter(entries))?[..], 1)?;
        // Without it, listing is only slower.
        let _ = store.put(layout::INDEX, file.into()).await;
    }
    Ok(found.into_iter().map(|(id, written, ..)| (id, written)).collect())
}
