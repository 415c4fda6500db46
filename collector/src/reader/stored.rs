//! The runs of a collector's own store.

use super::{FileStream, Listed, RunReader, View};
use crate::access::{self, Caller, Refusal};
use crate::ingest::Collector;
use anyhow::Result;
use futures::stream::{self, BoxStream, StreamExt};
use std::sync::Arc;
use std::time::Duration;
use trainmeter_analysis::Run;
use trainmeter_analysis::fleet::summary_with_usage;
use trainmeter_model::{AttemptOutput, Details, Lease, OutputText, RunOutput, RunResult, RunSummary, Status};
use trainmeter_store::backend::layout;
use trainmeter_store::catalog::{self, Catalog};
use trainmeter_store::folder::RunFolder;
use trainmeter_store::index::{self, Wanted, Written};
use trainmeter_store::result_file::{self, Stored};
use trainmeter_store::{archive, derive, now_unix_s};

const READS_AT_ONCE: usize = 8;

/// From this many records on, a run's result is not worked out for a reader if its worker has written a fresh one.
const MANY_RECORDS: u64 = 100_000;

enum Found {
    /// As a worker has written it.
    Written(Box<RunResult>),
    /// As the records stand.
    Folded(Arc<Run>),
    /// It has no records, or a result that cannot be used. The catalog knows what to say.
    Unusual,
}

impl Collector {
    async fn folded(&self, id: &str) -> Result<Option<Arc<Run>>> {
        let now = trainmeter_store::now(self.crew.lease_in_force());
        self.crew.folds.of(id).view(&self.store, id, self.settings.lease, now).await
    }

    fn is_fresh(&self, result: &RunResult) -> bool {
        let heard =
            result.live.as_ref().and_then(|live| live.heard_at.as_ref()?.parse::<jiff::Timestamp>().ok());
        heard.is_some_and(|heard| {
            now_unix_s() - (heard.as_second() as f64) < self.settings.lease.as_secs_f64()
        })
    }

    /// Reads no more of the records than those since the run's last checkpoint, and writes nothing.
    async fn find(&self, id: &str, needs_details: bool) -> Result<Found> {
        // Asked first: a collector may catch up between the two readings.
        let is_open = self.store.exists(&layout::open_marker(id)).await?;
        let is_warm = self.crew.folds.is_warm(id);
        if is_open
            && is_warm
            && let Some(run) = self.folded(id).await?.filter(|run| run.result.status == Status::Running)
        {
            return Ok(Found::Folded(run));
        }
        let written = match result_file::stored(&self.store, id).await? {
            Some(Stored::Ours(result)) => Some(Box::new(RunResult { id: id.into(), ..*result })),
            None | Some(Stored::Foreign) => None,
            Some(_) => return Ok(Found::Unusual),
        };
        let ended = match written {
            Some(result) if result.status != Status::Running => {
                if !is_open || !derive::is_behind(&self.store, id).await? {
                    return Ok(Found::Written(result));
                }
                Some(result)
            }
            Some(result)
                if !needs_details
                    && !is_warm
                    && result.completeness.records >= MANY_RECORDS
                    && self.is_fresh(&result) =>
            {
                return Ok(Found::Written(result));
            }
            _ => None,
        };
        let Some(run) = self.folded(id).await? else { return Ok(Found::Unusual) };
        Ok(ended
            .filter(|ended| catalog::is_as_good(ended, &run.result))
            .map_or(Found::Folded(run), Found::Written))
    }

    async fn if_running(&self, id: &str) -> Option<RunResult> {
        match self.find(id, false).await.ok()? {
            Found::Written(result) if result.status == Status::Running => Some(*result),
            Found::Folded(run) if run.result.status == Status::Running => Some(run.result.clone()),
            _ => None,
        }
    }

    async fn result(&self, id: &str) -> Result<Option<RunResult>> {
        match self.find(id, false).await? {
            Found::Written(result) => Ok(Some(*result)),
            Found::Folded(run) => Ok(Some(run.result.clone())),
            Found::Unusual => catalog::look_up(&self.store, id, self.crew.lease_in_force()).await,
        }
    }

    /// Of a run that has ended.
    async fn details(&self, id: &str) -> Result<Details> {
        let is_ours = RunFolder::open(&self.store, id).await?.is_derived(layout::DETAILS);
        let file = if is_ours { self.store.get(&format!("{id}/{}", layout::DETAILS)).await? } else { None };
        match file.and_then(|file| serde_json::from_slice(&file).ok()) {
            Some(details) => Ok(details),
            None => Ok(derive::look(&self.store, id, trainmeter_store::now(Lease::Expired)).await?.details),
        }
    }
}

#[tonic::async_trait]
impl RunReader for Collector {
    async fn list_wanted(&self, wanted: Wanted<'_>) -> Result<Catalog> {
        let (mut catalog, mut runs, mut unsettled) = (Catalog::default(), Vec::new(), Vec::new());
        index::read(&self.store, false, wanted, |id, written| {
            match written {
                Written::Ours(summary, false) => runs.push(*summary),
                Written::Foreign => catalog.foreign.push(id.into()),
                _ => unsettled.push(id.to_owned()),
            }
            Ok(())
        })
        .await?;
        let settle = |id: String| async move { (self.result(&id).await, id) };
        let mut found = stream::iter(unsettled).map(settle).buffered(READS_AT_ONCE);
        while let Some((found, id)) = found.next().await {
            match found {
                Ok(result) => runs.extend(result.as_ref().map(if wanted.usage {
                    summary_with_usage
                } else {
                    RunSummary::of
                })),
                Err(error) => catalog.unreadable.push((id, error)),
            }
        }
        // A summary is large, and this moves each only once.
        runs.sort_by_cached_key(|run| (run.order().0, run.id.clone()));
        catalog.runs = runs;
        catalog.foreign.sort();
        Ok(catalog)
    }

    async fn history(&self, series_key: &str) -> Result<Vec<RunSummary>> {
        trainmeter_store::history::read(&self.store, series_key).await
    }

    async fn look_up(&self, id: &str) -> Result<Option<RunResult>> {
        self.note_watcher(id);
        self.result(id).await
    }

    async fn show(&self, id: &str) -> Result<RunResult> {
        match self.if_running(id).await {
            Some(result) => Ok(result),
            None => catalog::show(&self.store, id, self.crew.lease_in_force()).await,
        }
    }

    async fn running(&self) -> Result<Vec<RunResult>> {
        let mut ids = self.store.files(layout::OPEN_RUNS).await?;
        ids.retain(|id| trainmeter_proto::names::check_run_id(id).is_ok());
        // A run that cannot be read is left out, so that it hides no other.
        let runs = stream::iter(ids).map(|id| async move { self.if_running(&id).await });
        Ok(runs.buffered(READS_AT_ONCE).filter_map(async |run| run).collect().await)
    }

    async fn age(&self, run: &RunSummary) -> Result<Option<Duration>> {
        archive::age(&self.store, run).await.map(Some)
    }

    async fn view(&self, id: &str) -> Result<Option<View>> {
        self.note_watcher(id);
        let result = match self.find(id, true).await? {
            Found::Folded(run) => {
                return Ok(Some(View { result: run.result.clone(), details: run.details.clone() }));
            }
            Found::Written(result) => Some(*result),
            Found::Unusual => catalog::look_up(&self.store, id, self.crew.lease_in_force()).await?,
        };
        let Some(result) = result else { return Ok(None) };
        Ok(Some(View { result, details: self.details(id).await? }))
    }

    async fn output(&self, id: &str) -> Result<Option<RunOutput>> {
        self.note_watcher(id);
        let Some(result) = self.result(id).await? else { return Ok(None) };
        let printed = self.folded(id).await?;
        let attempts =
            printed.iter().flat_map(|run| &run.outputs).map(|output| output.about.clone()).collect();
        Ok(Some(RunOutput { is_running: result.status == Status::Running, attempts }))
    }

    async fn output_text(
        &self,
        id: &str,
        member: &str,
        attempt: usize,
        from: u64,
    ) -> Result<Option<OutputText>> {
        Ok(self.folded(id).await?.and_then(|run| {
            let output = run
                .outputs
                .iter()
                .find(|one| (one.about.member.as_str(), one.about.attempt) == (member, attempt))?;
            Some(output.text(from, run.result.status == Status::Running))
        }))
    }

    async fn outputs<'a>(&'a self, id: &'a str) -> Result<BoxStream<'a, Result<(AttemptOutput, String)>>> {
        let Some(run) = self.folded(id).await? else { return Ok(stream::empty().boxed()) };
        let is_running = run.result.status == Status::Running;
        let read = stream::iter(0..run.outputs.len()).map(move |index| {
            Ok((run.outputs[index].about.clone(), run.outputs[index].text(0, is_running).text))
        });
        Ok(read.boxed())
    }

    async fn files(&self, id: &str) -> Result<Option<Vec<Listed>>> {
        if self.store.sizes(id).await?.is_empty() {
            return Ok(None);
        }
        self.show(id).await?;
        Ok(Some(
            self.store
                .sizes(id)
                .await?
                .into_iter()
                .filter(|(path, _)| !layout::is_recovery(path))
                .map(|(path, size_bytes)| Listed { path, size_bytes })
                .collect(),
        ))
    }

    async fn file(&self, id: &str, path: &str) -> Result<Option<FileStream>> {
        // Anything else could lead out of the run's folder.
        let is_plain = !path.is_empty()
            && object_store::path::Path::parse(path).is_ok_and(|parsed| parsed.as_ref() == path);
        let path = format!("{id}/{path}");
        let size = if is_plain { self.store.size(&path).await? } else { None };
        Ok(size
            .map(|size_bytes| FileStream { size_bytes, pieces: self.store.pieces(path, size_bytes).boxed() }))
    }

    async fn attach(
        &self,
        id: &str,
        name: &str,
        content: Vec<u8>,
        caller: &Caller,
    ) -> Result<RunResult, Refusal> {
        self.add_file(id, name, content, caller).await
    }

    async fn check_reader(&self, id: &str, caller: &Caller) -> Result<(), Refusal> {
        access::check_reader(&self.store, id, caller).await
    }

    fn locate(&self, id: &str) -> String {
        self.store.locate(id)
    }
}

impl std::fmt::Display for Collector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.store.fmt(formatter)
    }
}
