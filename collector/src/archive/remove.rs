//! Removes a run's files, and nobody else's.

use crate::folder::Folder;
use crate::records;
use crate::store::{Store, layout};
use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};

const DELETIONS_AT_ONCE: usize = 16;

pub struct Removed {
    /// The folder is still there, with files that are not ours.
    pub left_behind: bool,
}

pub async fn remove(store: &Store, id: &str) -> Result<Removed> {
    let folder = Folder::open(store, id).await?;
    Ok(Removed { left_behind: delete_ours(store, id, &folder, store.files(id).await?).await? })
}

/// In an order in which a run that is half deleted still shows its true result, and can be deleted again.
/// Returns whether anything is left.
pub(super) async fn delete_ours(
    store: &Store,
    id: &str,
    folder: &Folder<'_>,
    mut paths: Vec<String>,
) -> Result<bool> {
    let stage = |path: &String| match path.as_str() {
        _ if records::is_segment(path) => 0,
        _ if path.starts_with("manifest.") => 2,
        _ if path.starts_with(layout::RECORDS) => 3,
        _ if *path == folder.result_path() => 4,
        _ => 1,
    };
    paths.retain(|path| folder.is_ours(path));
    paths.sort_by_key(stage);
    for paths in Vec::from_iter(paths.chunk_by(|a, b| stage(a) == stage(b))) {
        let paths = Vec::from_iter(paths.iter().map(|path| format!("{id}/{path}")));
        let deletions = stream::iter(paths).map(|path| async move { store.delete(&path).await });
        deletions.buffer_unordered(DELETIONS_AT_ONCE).try_collect::<()>().await?;
    }
    store.delete(&layout::open_marker(id)).await?;
    store.stamp(id, false).await?;
    store
        .tidy(id, move |path| {
            records::is_segment(path)
                || path.starts_with(layout::CLAIMS)
                || paths.iter().any(|ours| ours == path)
        })
        .await
}
