//! Removes a run's files, and nobody else's.

use crate::backend::{Store, layout};
use crate::folder::RunFolder;
use crate::hold::{Hold, Need};
use crate::records::{self, Listing};
use crate::{catalog, history, outbox, owner};
use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use trainmeter_model::{Lease, RunResult, RunSummary, Status};

const DELETIONS_AT_ONCE: usize = 16;

pub struct Removed {
    /// The folder is still there, with files that are not ours.
    pub left_behind: bool,
}

/// Removes the run if it still is as it was when it was chosen. With `is_disowned`, the gate forgets it too.
pub async fn remove(store: &Store, chosen: &RunSummary, lease: Lease, is_disowned: bool) -> Result<Removed> {
    let hold = Hold::take(&[(store, Need::UnlessFull)], &chosen.id, true).await?;
    let removed = async {
        // Listed first, so that every record that is deleted has been looked at.
        let listing = Listing::of(store, &chosen.id).await?;
        let Some(run) = catalog::look_up(store, &chosen.id, lease).await? else { return Ok(false) };
        let is_same = run.status != Status::Running
            && (&run.ended_at, run.completeness.records) == (&chosen.ended_at, chosen.records);
        ensure!(is_same, "it has had new records since it was chosen, and is kept");
        if is_disowned {
            history::forget(store, chosen).await?;
        }
        delete_ours(store, &run, &listing, &hold, (!is_disowned).then_some(chosen)).await
    };
    let left_behind = removed.await;
    hold.release().await;
    Ok(Removed { left_behind: left_behind? })
}

async fn delete_all(store: &Store, id: &str, paths: &[String], hold: &Hold) -> Result<()> {
    let delete = |path: String| async move {
        hold.check()?;
        store.delete(&format!("{id}/{path}")).await
    };
    stream::iter(paths.to_vec()).map(delete).buffer_unordered(DELETIONS_AT_ONCE).try_collect().await
}

/// Deletes these segments and all that was derived. Records that come meanwhile are kept, as a run of their own.
/// A run that is half deleted still shows its true result, and can be deleted again. Returns whether anything is left.
pub(super) async fn delete_ours(
    store: &Store,
    run: &RunResult,
    listing: &Listing,
    hold: &Hold,
    for_history: Option<&RunSummary>,
) -> Result<bool> {
    let id = &*run.id;
    let owner = owner::of(store, id).await?;
    delete_all(store, id, &Vec::from_iter(listing.0.keys().map(|name| records::path_of(name))), hold).await?;

    // Now that a full disk has room, and while the result is still there.
    if let Some(run) = for_history {
        history::keep(store, run).await?;
    }

    // Listed again, since a collector may have been writing them.
    let mut paths = store.files(id).await?;
    let (folder, goes_on) =
        (RunFolder::open(store, id).await?, paths.iter().any(|path| records::is_segment(path)));
    let stage = |path: &String| match path.as_str() {
        _ if path.starts_with("manifest.") => 1,
        _ if path.starts_with(layout::RECORDS) => 2,
        _ if *path == folder.result_path() => 3,
        _ => 0,
    };
    paths.retain(|path| folder.is_ours(path) && (!goes_on || stage(path) != 2));
    paths.sort_by_key(stage);
    for paths in Vec::from_iter(paths.chunk_by(|a, b| stage(a) == stage(b))) {
        delete_all(store, id, paths, hold).await?;
    }
    store.delete(&layout::open_marker(id)).await?;
    store.stamp(id, false).await?;
    outbox::forget(store, id).await?;

    // A writer stores first and looks for these two second, so one of us sees the other.
    if !Listing::of(store, id).await?.is_empty() {
        let deleted = serde_json::to_vec(&run.completeness.sequences)?;
        store.put(&format!("{id}/{}", layout::PARTLY_DELETED), deleted.into()).await?;
        owner::restore(store, id, owner.as_deref()).await?;
        store.put(&layout::open_marker(id), Default::default()).await?;
        bail!("it has had new records while it was being deleted, and those are kept in {store}");
    }
    let is_ours = move |path: &str| {
        records::is_segment(path) || path.starts_with(layout::CLAIMS) || paths.iter().any(|ours| ours == path)
    };
    store.tidy(id, is_ours).await
}
