//! Makes a run's other files from its records.
//!
//! A [`Derivation`] folds each segment once. From time to time it **seals** what it has: the rows become parts of
//! the tables, the segments a pack, and the fold a checkpoint. So the end of a run, a reader and a worker that takes
//! over all have only the records since the last seal to go through.

mod checkpoint;
mod derivation;
mod publish;
mod shortfall;
mod tables;

pub use derivation::{Derivation, TurnLost, Writes};
pub use shortfall::{note_unnamed_loss, open_losses};

use crate::backend::{Store, layout};
use crate::folder::{Freshness, RunFolder};
use crate::report_csv;
use crate::survey::{Since, Survey};
use anyhow::Result;
use trainmeter_analysis::{Now, Run};
use trainmeter_model::{RunResult, Status};

async fn fold_stored(store: &Store, id: &str) -> Result<Derivation> {
    let (mut derivation, listing) =
        Derivation::resume(store, id, Writes::Nothing, Default::default()).await?;
    derivation.read(&listing, Since::START, false).await?;
    Ok(derivation)
}

/// The run as its records stand. Writes nothing.
pub async fn look(store: &Store, id: &str, now: Now) -> Result<Run> {
    let mut derivation = fold_stored(store, id).await?;
    if derivation.is_small() {
        derivation.read_again().await?;
    }
    derivation.run(now, &mut |_| {}).await
}

/// Writes the result, and for a run that has ended every other file in its folder. The run is then open.
pub async fn conclude(store: &Store, id: &str, now: Now) -> Result<RunResult> {
    Derivation::resume(store, id, Writes::Tables, Default::default()).await?.0.conclude(now).await
}

pub async fn is_behind(store: &Store, id: &str) -> Result<bool> {
    Ok(RunFolder::open(store, id).await?.freshness().await? == Freshness::Behind)
}

/// Removes the open marker, and returns whether it could stay away.
pub async fn close(store: &Store, id: &str) -> Result<bool> {
    // In this order: a writer stores first and marks second, so one of us sees the other.
    store.delete(&layout::open_marker(id)).await?;
    let is_behind = is_behind(store, id).await;
    if !matches!(is_behind, Ok(false)) {
        store.put(&layout::open_marker(id), Default::default()).await?;
    }
    Ok(!is_behind?)
}

/// All that a collector would do for a run that has ended, for those who work without one.
pub async fn finalise(store: &Store, id: &str, now: Now) -> Result<RunResult> {
    let result = conclude(store, id, now).await?;
    if result.status != Status::Running {
        report_csv::update_rows(store, [id.to_owned()].into()).await?;
        // A worker that was killed has kept its turn. One that lives finds that nothing is left to do.
        if let Some(turn) = Survey::of(store, id, Since::End).await?.turn {
            turn.give_back(store, id).await?;
        }
        close(store, id).await?;
    }
    Ok(result)
}
