//! Checks a run's files against its manifest, and makes them anew.

use crate::backend::{OnBytes, Store, layout};
use crate::folder::{Entry, RunFolder, losses};
use crate::hold::{Hold, Need};
use crate::records::{self, Listing};
use crate::{catalog, derive};
use anyhow::{Result, bail, ensure};
use futures::{StreamExt, stream};
use serde::Serialize;
use trainmeter_model::{Lease, RunResult, Status};

const FILES_AT_ONCE: usize = 8;

#[derive(Default, Serialize)]
pub struct Verification {
    pub files_checked: u64,
    /// Foreign files for which the manifest has no hash.
    pub files_checked_by_size: u64,
    /// A run that still goes on has no manifest to check.
    pub is_running: bool,
    pub problems: Vec<Problem>,
}

#[derive(Serialize)]
pub struct Problem {
    /// The file's path in the run's folder.
    pub path: String,
    pub what: String,
}

/// A folder that holds no run of ours gives a verdict with nothing in it.
pub async fn verify(store: &Store, id: &str, lease: Lease, progress: OnBytes<'_>) -> Result<Verification> {
    let (folder, sizes) = (RunFolder::open(store, id).await?, store.sizes(id).await?);
    let problem = |path: &str, what: &str| Problem { path: path.into(), what: what.into() };
    let lost = losses::noted(store, id).await?.into_iter().filter(|loss| !loss.is_accepted);
    let mut problems = Vec::from_iter(lost.map(|loss| problem(&loss.segment.path, loss.what)));
    let Some((_, manifest)) = folder.manifest().await? else {
        // An id that has only been claimed is no run yet.
        let is_a_run = sizes.keys().any(|path| folder.is_ours(path) && path != layout::NAMESPACE);
        let run = catalog::look_up(store, id, lease).await.ok().flatten();
        let is_running = run.is_some_and(|run| run.status == Status::Running);
        let what = if sizes.contains_key(layout::MANIFEST) { "is altered" } else { "is missing" };
        problems.extend((is_a_run && !is_running).then(|| problem(layout::MANIFEST, what)));
        return Ok(Verification { is_running, problems, ..Verification::default() });
    };
    let (sizes, problem) = (&sizes, &problem);
    let check = |Entry { path, size_bytes, sha256 }: Entry| async move {
        let what = match (sizes.get(&path), sha256) {
            (None, _) => "is missing".into(),
            (Some(&size), _) if size != size_bytes => {
                format!("is altered: it has {size} bytes and had {size_bytes}")
            }
            (_, None) => return None,
            (_, Some(expected)) => match store.sha256(&format!("{id}/{path}"), size_bytes, progress).await {
                Ok(found) if found == expected => return None,
                Ok(_) => "is altered".into(),
                Err(error) => format!("cannot be read: {error:#}"),
            },
        };
        Some(problem(&path, &what))
    };
    let checked: Vec<_> =
        stream::iter(manifest.files.clone()).map(check).buffered(FILES_AT_ONCE).collect().await;
    let is_piece = |path: &str| records::is_segment(path) || layout::is_sealed_part(path);
    let later = sizes.keys().filter(|path| is_piece(path) && manifest.entry(path).is_none());
    let later = later.map(|path| problem(path, "came after the manifest"));
    problems.extend(checked.into_iter().flatten().chain(later));
    Ok(Verification {
        files_checked: manifest.files.len() as u64,
        files_checked_by_size: manifest.files.iter().filter(|entry| entry.sha256.is_none()).count() as u64,
        is_running: false,
        problems,
    })
}

/// Unless forced, it will not replace files with ones made from fewer records.
pub async fn rebuild(store: &Store, id: &str, lease: Lease, is_forced: bool) -> Result<RunResult> {
    let left = match Listing::of(store, id).await?.is_empty() {
        true => Some(catalog::show(store, id, lease).await?),
        false => None,
    };
    let hold = Hold::take(&[(store, Need::Always)], id, false).await?;
    let rebuilt = match left {
        Some(result) => keep_without_records(store, id, is_forced).await.map(|()| result),
        None => rebuild_held(store, id, lease, is_forced).await,
    };
    hold.release().await;
    rebuilt
}

/// Accepts the loss of all records. The other files were made from all of them, and stay as they are.
async fn keep_without_records(store: &Store, id: &str, is_forced: bool) -> Result<()> {
    let mut folder = RunFolder::open(store, id).await?;
    let cause = format!("the run {id} has no records to rebuild it from; restore them, or");
    let Some((_, manifest)) = folder.manifest().await? else {
        bail!("{cause} remove it with `trainmeter delete {id}`");
    };
    ensure!(is_forced, "{cause} keep its other files as they are with `trainmeter rebuild {id} --force`");
    folder.accept_losses().await?;
    // With their old hashes, so that one which is altered still shows.
    let sizes = store.sizes(id).await?;
    for entry in manifest.files {
        if folder.is_derived(&entry.path) && sizes.contains_key(&entry.path) {
            folder.note_entry(entry);
        }
    }
    folder.write_manifest().await
}

async fn rebuild_held(store: &Store, id: &str, lease: Lease, is_forced: bool) -> Result<RunResult> {
    if is_forced {
        derive::note_unnamed_loss(store, id).await?;
        RunFolder::open(store, id).await?.accept_losses().await?;
    } else if let Some(loss) = derive::open_losses(store, id).await?.first() {
        bail!(loss.refusal(id));
    }
    store.delete(&format!("{id}/{}", layout::CHECKPOINT)).await?;
    // What has ended stays ended, also if its exit is among the lost records.
    let has_ended =
        catalog::look_up(store, id, lease).await?.is_some_and(|run| run.status != Status::Running);
    derive::finalise(store, id, crate::now(if has_ended { Lease::Expired } else { lease })).await
}
