//! Makes runs of the experiments that kubebench or the EKS runner left.

mod experiment;

use anyhow::{Context, Result, ensure};
use experiment::{Experiment, why_left_out};
use trainmeter_agent::user;
use trainmeter_collector::Settings;
use trainmeter_collector::ingest::Collector;
use trainmeter_model::{GapKind, Lease, Status};
use trainmeter_proto::text::printable;
use trainmeter_proto::{StoredBatch, names};
use trainmeter_store::backend::{Location, Store};
use trainmeter_store::catalog;

/// The EKS runner keeps them at `NAME/experiments/ID`, below its result path.
const DEEPEST: usize = 4;

/// The paths of the experiments' folders.
pub async fn find(source: &Store) -> Result<Vec<String>> {
    let (mut found, mut unseen) = (Vec::new(), vec![String::new()]);
    while let Some(folder) = unseen.pop() {
        let inner = match source.folders_in(&folder, &[]).await {
            Err(error) if !folder.is_empty() => {
                user::say(&format!("warning: {} is left out: {error:#}", source.locate(&folder)));
                continue;
            }
            inner => inner.with_context(|| format!("cannot read {source}"))?,
        };
        let has = |name: &str| inner.iter().any(|own| own == name);
        if has("records") {
            user::say(&format!(
                "left out, being trainmeter's own, which `archive` copies: {}",
                source.locate(&folder)
            ));
        } else if !has("experiments") && (has("output") || has("result")) {
            found.push(folder);
        } else if folder.split('/').count() < DEEPEST {
            let is_wanted = |name: &&String| {
                if has("experiments") { *name == "experiments" } else { !name.starts_with('.') }
            };
            unseen.extend(
                inner
                    .iter()
                    .filter(is_wanted)
                    .map(|name| format!("{folder}/{name}").trim_start_matches('/').to_owned()),
            );
        }
    }
    found.sort();
    Ok(found)
}

async fn read(source: &Store, folder: &str) -> Result<Experiment> {
    let location = source.locate(folder);
    let mut experiment = Experiment::new(location.trim_end_matches('/').rsplit('/').next().unwrap_or(""));
    for (path, size_bytes) in source.sizes(folder).await? {
        if let Some(reason) = why_left_out(&path, size_bytes) {
            experiment.warnings.push(format!("{path} is left out: {reason}"));
            continue;
        }
        let content = source.get(format!("{folder}/{path}").trim_start_matches('/')).await?;
        experiment.add(&path, content.with_context(|| format!("{path} is gone"))?.into());
    }
    Ok(experiment)
}

/// Returns whether anything was new.
async fn keep(experiment: Experiment, store: &Store) -> Result<bool> {
    let (id, digest) = (experiment.id.clone(), experiment.digest());
    if let Some(known) = catalog::look_up(store, &id, Lease::Suspended).await? {
        ensure!(
            known.labels.get(names::IMPORTED_LABEL) == Some(&digest),
            "{store} has another run of this id; delete that, or import into another store"
        );
        // An import that was cut off has fewer.
        if known.status != Status::Running && known.attempts.len() == experiment.log_count() {
            return catalog::show(store, &id, Lease::Suspended).await.map(|_| false);
        }
    }
    let collector = Collector::new(store.clone(), Settings::EMBEDDED);
    for batch in experiment.batches()? {
        collector.submit(StoredBatch::of(batch), &Default::default()).await?.await?;
    }
    for gap in collector
        .finish_one_of_many(&id)
        .await?
        .completeness
        .gaps
        .iter()
        .filter(|gap| gap.kind == GapKind::Files)
    {
        user::say(&printable(&format!("warning: {id}: {}", gap.reason)));
    }
    Ok(true)
}

pub fn check_apart(source: &Store, folders: &[String], target: &Location) -> Result<()> {
    let target = target.resolved().to_string() + "/";
    let is_in_the_way = |folder: &String| {
        let place = source.locate(folder);
        target.starts_with(&format!("{}/", place.trim_end_matches('/')))
            || place
                .trim_end_matches('/')
                .rsplit_once('/')
                .is_some_and(|(parent, _)| target == format!("{parent}/"))
    };
    ensure!(
        !folders.iter().any(is_in_the_way),
        "the runs would be written into the experiments themselves; name another place with --store"
    );
    Ok(())
}

/// Returns the run's id, and whether it is new.
pub async fn one(source: &Store, folder: &str, store: &Store) -> Result<(String, bool)> {
    let experiment = read(source, folder).await?;
    for warning in &experiment.warnings {
        user::say(&printable(&format!("warning: {}: {warning}", experiment.id)));
    }
    Ok((experiment.id.clone(), keep(experiment, store).await?))
}
