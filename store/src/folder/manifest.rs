//! `manifest.json`: the size and SHA-256 of a run's files, and so which records the others cover.

use std::collections::{BTreeMap, BTreeSet};

use super::RunFolder;
use crate::backend::layout;
use crate::records::{self, Listing};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use trainmeter_model::text::pretty_json;

const SCHEMA_VERSION: u32 = 1;
/// A checkpoint in the folder must not hold up the job's exit.
const MOST_FOREIGN_BYTES_HASHED: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    schema_version: u32,
    id: String,
    pub files: Vec<Entry>,
    /// A second copy, so that our files stay ours if `records/` is lost.
    #[serde(default)]
    claims: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    incomplete: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    pub size_bytes: u64,
    pub sha256: Option<String>,
}

impl Manifest {
    pub fn entry(&self, path: &str) -> Option<&Entry> {
        self.files
            .binary_search_by(|entry| entry.path.as_str().cmp(path))
            .ok()
            .map(|index| &self.files[index])
    }
}

/// How a run's derived files stand to its records.
#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    Current,
    Behind,
    /// Records have been lost or cut since, so deriving again would make the files worse.
    Ahead,
}

impl RunFolder<'_> {
    /// The manifest and its path, or `None` if there is none that can be read.
    pub async fn manifest(&self) -> Result<Option<(String, Manifest)>> {
        let mut path = layout::MANIFEST.to_owned();
        for _ in 0..3 {
            let file = self.store.get(&self.in_store(&path)).await?.unwrap_or_default();
            if let Ok(mut manifest) = serde_json::from_slice::<Manifest>(&file) {
                let version = manifest.schema_version;
                ensure!(
                    version <= SCHEMA_VERSION,
                    "its manifest has schema version {version} and this trainmeter reads up to {SCHEMA_VERSION}; upgrade trainmeter"
                );
                manifest.files.sort_by(|a, b| a.path.cmp(&b.path));
                return Ok(Some((path, manifest)));
            }
            path = layout::beside_foreign(&path);
            if !self.claimed.contains(&path) {
                break;
            }
        }
        Ok(None)
    }

    /// Takes back the claims that only the manifest still has.
    pub(super) async fn recover_claims(&mut self) -> Result<()> {
        if let Some((path, manifest)) = self.manifest().await? {
            let lost = manifest.claims.into_iter().chain([path]).filter(|path| !self.claimed.contains(path));
            self.unwritten_claims.extend(lost);
            self.claimed.extend(self.unwritten_claims.iter().cloned());
        }
        Ok(())
    }

    pub async fn freshness(&self) -> Result<Freshness> {
        let Some((_, manifest)) = self.manifest().await? else {
            return Ok(Freshness::Behind);
        };
        let listing = Listing::of(self.store, self.id).await?;
        if listing.0.keys().any(|name| manifest.entry(&records::path_of(name)).is_none()) {
            return Ok(Freshness::Behind);
        }
        let size_of = |entry: &Entry| listing.0.get(entry.path.rsplit('/').next()?).copied();
        if manifest
            .files
            .iter()
            .any(|entry| records::is_segment(&entry.path) && size_of(entry) != Some(entry.size_bytes))
        {
            return Ok(Freshness::Ahead);
        }
        // A replica that knew fewer records may have written some of the files after these.
        let result = manifest.entry(&self.result_path()).and_then(|entry| entry.sha256.as_ref());
        let sizes = self.store.sizes(self.id).await.ok();
        let is_there = |entry: &Entry| {
            sizes.as_ref().is_none_or(|sizes| sizes.get(&entry.path) == Some(&entry.size_bytes))
        };
        let is_written = |path: &str| self.claimed.contains(path) || layout::is_sealed_part(path);
        let mut derived = manifest.files.iter().filter(|entry| is_written(&entry.path));
        let has_strays = sizes
            .iter()
            .flat_map(BTreeMap::keys)
            .any(|path| self.is_our_part(path) && manifest.entry(path).is_none());
        Ok(if result == self.result_sha256.as_ref() && derived.all(is_there) && !has_strays {
            Freshness::Current
        } else {
            Freshness::Behind
        })
    }

    /// A run that has been reopened is no longer as its manifest says.
    pub async fn remove_manifest(&mut self) -> Result<()> {
        let path = self.ours(layout::MANIFEST.into()).await?;
        if self.claimed.contains(&path) {
            self.recover_claims().await?;
            self.claim(Vec::new()).await?;
            self.store.delete(&self.in_store(&path)).await?;
        }
        Ok(())
    }

    /// The manifest lists only the segments and the tables' parts that have been noted in this folder.
    pub async fn write_manifest(mut self) -> Result<()> {
        let own_path = self.ours(layout::MANIFEST.into()).await?;
        self.claim(vec![&own_path]).await?;
        let listed = self.store.sizes(self.id).await;
        let incomplete =
            listed.as_ref().err().map(|error| format!("other files in the folder cannot be listed: {error}"));
        // Another worker's last part has some of the same rows, and may have been claimed since we looked.
        let is_new_part = |path: &String| path.starts_with(layout::TABLES) && !self.is_derived(path);
        if listed.iter().flat_map(BTreeMap::keys).any(is_new_part) {
            self.read_claims().await?;
        }
        let mut known = std::mem::take(&mut self.known);
        if let Ok(listed) = &listed {
            // A segment that was read may have gone into a pack that was read too.
            known.retain(|path, _| !records::is_segment(path) || listed.contains_key(path));
        }
        let mut budget = MOST_FOREIGN_BYTES_HASHED;
        for (path, size_bytes) in listed.unwrap_or_default() {
            let must_be_noted = records::is_segment(&path) || self.is_our_part(&path);
            if path != own_path && !known.contains_key(&path) && !must_be_noted && !layout::is_recovery(&path)
            {
                let is_affordable = self.is_ours(&path)
                    || budget.checked_sub(size_bytes).inspect(|left| budget = *left).is_some();
                let sha256 = match is_affordable {
                    true => self.store.sha256(&self.in_store(&path), size_bytes, &|_| {}).await.map(Some),
                    false => Ok(None),
                };
                let sha256 = if self.is_ours(&path) { sha256? } else { sha256.unwrap_or(None) };
                known.insert(path.clone(), Entry { path, size_bytes, sha256 });
            }
        }
        let manifest = Manifest {
            schema_version: SCHEMA_VERSION,
            id: self.id.into(),
            files: known.into_values().collect(),
            claims: std::mem::take(&mut self.claimed),
            incomplete,
        };
        self.store.put(&self.in_store(&own_path), pretty_json(&manifest).into()).await
    }
}
