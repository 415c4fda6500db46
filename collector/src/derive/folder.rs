//! Writes into a run's folder without touching anybody else's files, and keeps its manifest.

use crate::catalog::{self, Stored};
use crate::store::{Store, layout};
use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_analysis::summary::pretty_json;

pub struct Folder<'a> {
    store: &'a Store,
    id: &'a str,
    foreign: BTreeSet<String>,
    /// The size and SHA-256 of each file that we have had in hand.
    known: BTreeMap<String, (u64, String)>,
}

impl<'a> Folder<'a> {
    pub async fn open(store: &'a Store, id: &'a str) -> Result<Self> {
        let list = format!("{id}/{}", layout::FOREIGN_FILES);
        let mut foreign: BTreeSet<String> = match store.get(&list).await? {
            Some(file) => serde_json::from_slice(&file).with_context(|| format!("{list} is damaged"))?,
            None => BTreeSet::new(),
        };
        // A job in kubebench's style writes its own result here while it runs.
        let usual = store.get(&format!("{id}/{}", layout::RESULT)).await?;
        match usual.map(|file| catalog::classify(&file)) {
            Some(Stored::Foreign) => drop(foreign.insert(layout::RESULT.into())),
            Some(Stored::Newer(reason)) => anyhow::bail!("{id}: {reason}"),
            _ => {}
        }
        Ok(Self { store, id, foreign, known: BTreeMap::new() })
    }

    fn ours(&self, path: &str) -> String {
        let mut path = path.to_owned();
        while self.foreign.contains(&path) {
            path = layout::beside_foreign(&path);
        }
        path
    }

    fn in_store(&self, path: &str) -> String {
        format!("{}/{path}", self.id)
    }

    pub fn note(&mut self, path: String, content: &[u8]) {
        self.known.insert(path, (content.len() as u64, crate::sha256_of(content)));
    }

    pub async fn write_all(&mut self, files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Result<()> {
        let mut writes = Vec::new();
        for (path, content) in files {
            let path = self.ours(&path);
            let (store, full_path) = (self.store, self.in_store(&path));
            self.note(path, &content);
            writes.push(async move {
                let written = store.put(&full_path, content.into()).await;
                written.with_context(|| format!("cannot write {full_path}"))
            });
            if writes.len() == super::READS_AT_ONCE {
                try_join_all(std::mem::take(&mut writes)).await?;
            }
        }
        try_join_all(writes).await.map(drop)
    }

    /// A run that has been reopened is no longer as its manifest says.
    pub async fn remove_manifest(&self) -> Result<()> {
        self.store.delete(&self.in_store(&self.ours(layout::MANIFEST))).await
    }

    pub async fn write_manifest(mut self) -> Result<()> {
        let own_path = self.ours(layout::MANIFEST);
        let mut files = Vec::new();
        for path in self.store.files(self.id).await?.into_iter().filter(|path| *path != own_path) {
            let (size_bytes, sha256) = match self.known.remove(&path) {
                Some(known) => known,
                None => self.store.fingerprint(&self.in_store(&path)).await?,
            };
            files.push(json!({"path": path, "size_bytes": size_bytes, "sha256": sha256}));
        }
        let manifest = json!({"schema_version": 1, "id": self.id, "files": files});
        self.store.put(&self.in_store(&own_path), pretty_json(&manifest).into()).await
    }
}
