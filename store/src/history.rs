//! The main figures of runs that have been pruned or moved away.
//!
//! The gate's level rests on a series' first runs, which are the first to go. Without them, a drop that nobody
//! has repaired would become the level.

use crate::backend::{Store, layout};
use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use trainmeter_model::RunSummary;

const READS_AT_ONCE: usize = 32;

/// Stands for a run's name in paths.
pub fn series_key(name: &str) -> String {
    format!("{:.32}", crate::sha256_of(name.as_bytes()))
}

fn path_of(run: &RunSummary) -> String {
    format!("{}/{}/{}.json", layout::HISTORY, series_key(&run.name), run.id)
}

/// Keeps the summary of a run that is about to be removed, if the run can be a baseline.
pub async fn keep(store: &Store, run: &RunSummary) -> Result<()> {
    if !run.is_good() || (run.throughput.is_empty() && run.metrics.is_empty()) {
        return Ok(());
    }
    store
        .only_for(store.readers_of_run(&run.id).await?)
        .put(&path_of(run), serde_json::to_vec(run)?.into())
        .await
}

pub async fn forget(store: &Store, run: &RunSummary) -> Result<()> {
    store.delete(&path_of(run)).await
}

pub async fn read(store: &Store, series_key: &str) -> Result<Vec<RunSummary>> {
    let folder = format!("{}/{series_key}", layout::HISTORY);
    let names = store.files(&folder).await?.into_iter().filter(|name| !name.starts_with('.'));
    let read = |path: String| async move {
        let file =
            store.get(&path).await.with_context(|| format!("{} cannot be read", store.locate(&path)))?;
        file.map(|file| serde_json::from_slice(&file))
            .transpose()
            .with_context(|| format!("{} is damaged; delete it", store.locate(&path)))
    };
    let paths = Vec::from_iter(names.map(|name| format!("{folder}/{name}")));
    let runs: Vec<Option<RunSummary>> =
        stream::iter(paths).map(read).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(runs.into_iter().flatten().collect())
}
