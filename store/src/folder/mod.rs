//! A run's folder: which files in it are ours, and writing those without touching the others.
//!
//! Before a name is first written, it is claimed in a small file under
//! `records/`. A file that is there and was never claimed is foreign, whenever
//! it came.

pub mod losses;
mod manifest;

pub use manifest::{Entry, Freshness, Manifest};

use crate::backend::{Glance, Store, layout};
use crate::records;
use crate::result_file::{self, Stored};
use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use trainmeter_model::RunResult;

const WRITES_AT_ONCE: usize = 16;

pub struct RunFolder<'a> {
    store: &'a Store,
    id: &'a str,
    claimed: BTreeSet<String>,
    /// Those of them whose files have been lost. They are written again with the next claim.
    unwritten_claims: BTreeSet<String>,
    /// `result.json` needs no claim: its content says whose it is.
    result_is_foreign: bool,
    result_sha256: Option<String>,
    /// The files that we have had in hand.
    known: BTreeMap<String, Entry>,
}

/// A result file's SHA-256, and what it is unless it is plainly ours.
async fn examine(store: &Store, id: &str, path: &str) -> Result<(Option<String>, Option<Stored>)> {
    let path = format!("{id}/{path}");
    let Some(Glance { mut opening, size_bytes, sha256 }) = store.glance(&path).await? else {
        return Ok((None, None));
    };
    if (opening.len() as u64) < size_bytes {
        if result_file::opens_as_ours(&opening, id) {
            return Ok((Some(sha256), None));
        }
        opening = store.get(&path).await?.unwrap_or_default().into();
    }
    Ok((Some(sha256), (!result_file::is_plainly_ours(&opening)).then(|| result_file::classify(&opening))))
}

impl<'a> RunFolder<'a> {
    pub async fn open(store: &'a Store, id: &'a str) -> Result<Self> {
        let mut folder = Self {
            store,
            id,
            claimed: BTreeSet::new(),
            unwritten_claims: BTreeSet::new(),
            result_is_foreign: false,
            result_sha256: None,
            known: BTreeMap::new(),
        };
        let (mut sha256, mut unusual) = examine(store, id, layout::RESULT).await?;
        folder.result_is_foreign = matches!(unusual, Some(Stored::Foreign));
        if folder.result_is_foreign {
            (sha256, unusual) = examine(store, id, &folder.result_path()).await?;
        }
        if let Some(Stored::Newer(reason)) = unusual {
            anyhow::bail!(reason);
        }
        folder.result_sha256 = sha256;
        folder.read_claims().await?;
        if folder.has_result() && !folder.claimed.contains(layout::MANIFEST) {
            folder.recover_claims().await?;
        }
        Ok(folder)
    }

    pub fn result_path(&self) -> String {
        if self.result_is_foreign { layout::beside_foreign(layout::RESULT) } else { layout::RESULT.into() }
    }

    pub fn has_result(&self) -> bool {
        self.result_sha256.is_some()
    }

    pub fn has_result_of(&self, other: &Self) -> bool {
        self.has_result() && self.result_sha256 == other.result_sha256
    }

    /// Whether deriving the run makes this file.
    pub fn is_derived(&self, path: &str) -> bool {
        self.claimed.contains(path)
            || path == self.result_path()
            || path.starts_with(layout::CLAIMS)
            || layout::is_sealed_part(path)
            || layout::is_recovery(path)
    }

    fn is_our_part(&self, path: &str) -> bool {
        path.starts_with(layout::TABLES) && self.is_derived(path)
    }

    pub fn is_ours(&self, path: &str) -> bool {
        self.is_derived(path)
            || records::is_segment(path)
            || path == layout::NAMESPACE
            || path.starts_with(layout::LOSSES)
    }

    fn in_store(&self, path: &str) -> String {
        format!("{}/{path}", self.id)
    }

    async fn read_claims(&mut self) -> Result<()> {
        for name in self.store.files(&self.in_store(layout::CLAIMS)).await? {
            let path = format!("{}/{name}", layout::CLAIMS);
            let file = self.store.get(&self.in_store(&path)).await?.unwrap_or_default();
            self.claimed.extend(String::from_utf8_lossy(&file).lines().map(str::to_owned));
            self.note(path, &file);
        }
        Ok(())
    }

    /// The name under which our file goes: the usual one, or the first beside it that is not foreign.
    async fn ours(&mut self, mut path: String) -> Result<String> {
        while !self.claimed.contains(&path) && self.store.exists(&self.in_store(&path)).await? {
            // Another replica may have claimed and written it just now.
            self.read_claims().await?;
            self.recover_claims().await?;
            if !self.claimed.contains(&path) {
                path = layout::beside_foreign(&path);
            }
        }
        Ok(path)
    }

    async fn claim(&mut self, paths: Vec<&String>) -> Result<()> {
        let unwritten = std::mem::take(&mut self.unwritten_claims);
        let is_new =
            |path: &&String| !path.starts_with("result/result.") && self.claimed.insert((*path).clone());
        let list = String::from_iter(
            paths.into_iter().filter(is_new).chain(&unwritten).map(|path| format!("{path}\n")),
        );
        if !list.is_empty() {
            let path = format!("{}/{:.16}.txt", layout::CLAIMS, crate::sha256_of(list.as_bytes()));
            self.note(path.clone(), list.as_bytes());
            self.store.put(&self.in_store(&path), list.into()).await?;
        }
        Ok(())
    }

    pub fn note(&mut self, path: String, content: &[u8]) {
        self.note_entry(Entry {
            path,
            size_bytes: content.len() as u64,
            sha256: Some(crate::sha256_of(content)),
        });
    }

    pub fn note_entry(&mut self, entry: Entry) {
        self.known.insert(entry.path.clone(), entry);
    }

    pub async fn write_all(&mut self, files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Result<()> {
        let mut placed = Vec::new();
        for (path, content) in files {
            let path = self.ours(path).await?;
            self.note(path.clone(), &content);
            placed.push((path, content));
        }
        self.claim(placed.iter().map(|(path, _)| path).collect()).await?;
        let this = &*self;
        let write = |(path, content): (String, Vec<u8>)| async move {
            let path = this.in_store(&path);
            this.store.put(&path, content.into()).await.with_context(|| format!("cannot write {path}"))
        };
        stream::iter(placed).map(write).buffer_unordered(WRITES_AT_ONCE).try_collect().await
    }

    /// Writes the result of a run that has ended, and notes it as it was meant to be.
    pub async fn write_result(&mut self, result: &Arc<RunResult>) -> Result<()> {
        let (path, in_store) = (self.result_path(), self.in_store(&self.result_path()));
        let written = self
            .store
            .put_json(&in_store, result)
            .await
            .with_context(|| format!("cannot write {in_store}"))?;
        self.note_entry(Entry { path, size_bytes: written.size_bytes, sha256: Some(written.sha256) });
        Ok(())
    }

    /// For a run whose records have been deleted. Claims, and the sign of the deletion, go only with the last record.
    pub async fn remove_derived(&self, has_records: bool) -> Result<()> {
        let goes_last = |path: &String| path.starts_with(layout::CLAIMS) || path == layout::PARTLY_DELETED;
        let (last, mut files): (Vec<_>, Vec<_>) =
            self.store.files(self.id).await?.into_iter().partition(goes_last);
        files.extend(last.into_iter().filter(|_| !has_records));
        for path in files.iter().filter(|path| self.is_derived(path)) {
            self.store.delete(&self.in_store(path)).await?;
        }
        self.store.tidy(self.id, |_| false).await.map(drop)
    }

    /// Deletes those of our tables' parts in `paths` that have not been noted. Their rows are in other parts.
    pub async fn remove_stray_parts(&self, paths: impl Iterator<Item = String>) -> Result<()> {
        let is_stray = |path: &String| self.is_our_part(path) && !self.known.contains_key(path);
        let strays = Vec::from_iter(paths.filter(is_stray).map(|path| self.in_store(&path)));
        self.store.delete_all(strays).await
    }

    /// Files of ours that this deriving has not made, as when late records have renamed a member.
    pub async fn remove_outdated(&self) -> Result<()> {
        let is_outdated = |path: &&String| !self.known.contains_key(*path) && !path.starts_with("manifest.");
        self.store
            .delete_all(self.claimed.iter().filter(is_outdated).map(|path| self.in_store(path)).collect())
            .await
    }
}
