//! Chooses the runs that a command works on.

use anyhow::{Result, ensure};
use std::time::Duration;
use trainmeter_agent::user;
use trainmeter_analysis::Brief;
use trainmeter_analysis::result::Status;
use trainmeter_collector::ingest::Collector;
use trainmeter_collector::store::Store;
use trainmeter_collector::{archive, catalog};

/// A bare number is refused: as seconds, `30` would select nearly every run.
pub fn age(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| "expected an age with its unit, such as 12h, 30d or 1y".into())
}

pub struct Chosen {
    pub runs: Vec<Brief>,
    /// Each has been named on stderr.
    pub unreadable: usize,
}

/// The named runs, which must have ended, or with no names all that have.
pub async fn ended(
    store: &Store,
    ids: &[String],
    older_than: Option<Duration>,
    lease: Duration,
) -> Result<Chosen> {
    let (mut found, mut unreadable) = (Vec::new(), 0);
    for id in std::collections::BTreeSet::from_iter(ids) {
        let run = catalog::show(store, id, lease).await?;
        ensure!(run.status != Status::Running, "{id} is still running");
        found.push(Brief::of(&run));
    }
    if ids.is_empty() {
        let catalog = crate::read::catalog(&*Collector::reader(store.clone(), lease)).await?;
        (found, unreadable) = (catalog.runs, catalog.unreadable.len());
    }
    let mut runs = Vec::new();
    for run in found {
        match older_than {
            None if run.status == Status::Running => {
                user::say(&format!("left out, still running: {}", run.id))
            }
            Some(least) if run.status == Status::Running || archive::age(store, &run).await? < least => {}
            _ => runs.push(run),
        }
    }
    Ok(Chosen { runs, unreadable })
}
