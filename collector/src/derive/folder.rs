//! Writes into a run's folder without touching anybody else's files, and keeps its manifest.
//!
//! Before a name is first written, it is claimed in a small file under
//! `records/`. A file that is there and was never claimed is foreign, whenever
//! it came.

use crate::catalog::{self, Stored};
use crate::store::{Store, layout};
use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_analysis::summary::pretty_json;

/// A checkpoint in the folder must not hold up the job's exit.
const MOST_FOREIGN_BYTES_HASHED: u64 = 256 << 20;

pub struct Folder<'a> {
    store: &'a Store,
    id: &'a str,
    claimed: BTreeSet<String>,
    /// `result.json` needs no claim: its content says whose it is.
    result_is_foreign: bool,
    /// The size and SHA-256 of each file that we have had in hand.
    known: BTreeMap<String, (u64, String)>,
}

impl<'a> Folder<'a> {
    pub async fn open(store: &'a Store, id: &'a str) -> Result<Self> {
        let result =
            store.get(&format!("{id}/{}", layout::RESULT)).await?.map(|file| catalog::classify(&file));
        if let Some(Stored::Newer(reason)) = &result {
            anyhow::bail!("{id}: {reason}");
        }
        let result_is_foreign = matches!(result, Some(Stored::Foreign));
        let mut folder =
            Self { store, id, claimed: BTreeSet::new(), result_is_foreign, known: BTreeMap::new() };
        folder.read_claims().await?;
        Ok(folder)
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
        if path == layout::RESULT {
            return Ok(if self.result_is_foreign { layout::beside_foreign(&path) } else { path });
        }
        while !self.claimed.contains(&path) && self.store.exists(&self.in_store(&path)).await? {
            // Another replica may have claimed and written it just now.
            self.read_claims().await?;
            if !self.claimed.contains(&path) {
                path = layout::beside_foreign(&path);
            }
        }
        Ok(path)
    }

    async fn claim(&mut self, paths: Vec<&String>) -> Result<()> {
        let is_new =
            |path: &&String| !path.starts_with("result/result.") && self.claimed.insert((*path).clone());
        let list = String::from_iter(paths.into_iter().filter(is_new).map(|path| format!("{path}\n")));
        if !list.is_empty() {
            let path = format!("{}/{:.16}.txt", layout::CLAIMS, crate::sha256_of(list.as_bytes()));
            self.note(path.clone(), list.as_bytes());
            self.store.put(&self.in_store(&path), list.into()).await?;
        }
        Ok(())
    }

    pub fn note(&mut self, path: String, content: &[u8]) {
        self.known.insert(path, (content.len() as u64, crate::sha256_of(content)));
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
        stream::iter(placed).map(write).buffer_unordered(super::READS_AT_ONCE).try_collect().await
    }

    /// A run that has been reopened is no longer as its manifest says.
    pub async fn remove_manifest(&mut self) -> Result<()> {
        let path = self.ours(layout::MANIFEST.into()).await?;
        if self.claimed.contains(&path) {
            self.store.delete(&self.in_store(&path)).await?;
        }
        Ok(())
    }

    pub async fn write_manifest(mut self) -> Result<()> {
        let own_path = self.ours(layout::MANIFEST.into()).await?;
        self.claim(vec![&own_path]).await?;
        let known = std::mem::take(&mut self.known).into_iter();
        let mut files: BTreeMap<_, _> =
            known.map(|(path, (size, sha256))| (path, (size, Some(sha256)))).collect();
        // A link that loops, or a name that is not UTF-8, makes the folder unlistable.
        let listed = self.store.sizes(self.id).await;
        let mut budget = MOST_FOREIGN_BYTES_HASHED;
        for (path, size) in listed.iter().flatten() {
            if *path != own_path && !files.contains_key(path) {
                let affordable = budget.checked_sub(*size).inspect(|left| budget = *left).is_some();
                let sha256 =
                    if affordable { self.store.sha256(&self.in_store(path)).await.ok() } else { None };
                files.insert(path.clone(), (*size, sha256));
            }
        }
        let entry = |(path, (size, sha256))| json!({"path": path, "size_bytes": size, "sha256": sha256});
        let mut manifest = json!({"schema_version": 1, "id": self.id, "files": Vec::from_iter(files.into_iter().map(entry))});
        if let Err(error) = listed {
            manifest["incomplete"] = format!("other files in the folder cannot be listed: {error}").into();
        }
        self.store.put(&self.in_store(&own_path), pretty_json(&manifest).into()).await
    }
}
