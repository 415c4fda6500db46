//! A run's files, for those who read them one by one.

use crate::catalog;
use crate::store::Store;
use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub path: String,
    pub size_bytes: u64,
}

/// Those of a run that has ended are first brought up to date.
pub async fn list(store: &Store, id: &str, lease: Duration) -> Result<Vec<Listed>> {
    catalog::show(store, id, lease).await?;
    Ok(store.sizes(id).await?.into_iter().map(|(path, size_bytes)| Listed { path, size_bytes }).collect())
}

/// Its path in the store, unless it would lead out of the run's folder.
pub(crate) fn locate(id: &str, path: &str) -> Option<String> {
    let is_plain =
        !path.is_empty() && object_store::path::Path::parse(path).is_ok_and(|parsed| parsed.as_ref() == path);
    is_plain.then(|| format!("{id}/{path}"))
}

pub async fn read(store: &Store, id: &str, path: &str) -> Result<Option<Bytes>> {
    match locate(id, path) {
        Some(path) => store.get(&path).await,
        None => Ok(None),
    }
}
