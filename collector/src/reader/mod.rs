//! Runs as their readers see them, whether in a store or behind another collector.

mod comparison;
mod download;
pub mod fleet;
mod gate;
mod remote;
mod selection;
mod stored;

pub use comparison::{ComparisonRequest, compare};
pub use download::download;
pub use gate::RunSeries;
pub use remote::{Direct, Remote, Transport};
pub use selection::{RunName, Selection, check, resolve};

use crate::access::{Caller, Refusal};
use anyhow::{Context, Result};
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use trainmeter_model::{
    AttemptOutput, Details, OutputText, RunOutput, RunQuery, RunResult, RunSummary, Status,
};
use trainmeter_store::catalog::Catalog;
pub use trainmeter_store::index::Wanted;

/// All that a report is made from.
#[derive(Serialize, Deserialize)]
pub struct View {
    pub result: RunResult,
    pub details: Details,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub path: String,
    pub size_bytes: u64,
}

/// A [`Catalog`] as the API gives it.
#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub runs: Vec<RunSummary>,
    /// Why each of these runs cannot be read.
    pub unreadable: BTreeMap<String, String>,
}

pub struct FileStream {
    pub size_bytes: u64,
    pub pieces: BoxStream<'static, Result<Bytes>>,
}

/// `None` means that there is no such run or file.
#[tonic::async_trait]
pub trait RunReader: std::fmt::Display + Send + Sync {
    async fn list_wanted(&self, wanted: Wanted<'_>) -> Result<Catalog>;

    async fn list(&self) -> Result<Catalog> {
        self.list_wanted(Wanted::default()).await
    }

    /// The runs of a name that have been pruned or moved away, by its [`series_key`](trainmeter_store::history::series_key).
    async fn history(&self, series_key: &str) -> Result<Vec<RunSummary>>;

    /// Unlike `show`, it never writes to the store.
    async fn look_up(&self, id: &str) -> Result<Option<RunResult>>;

    /// Like `look_up`, but it first brings the files of a run that has ended up to date.
    async fn show(&self, id: &str) -> Result<RunResult> {
        self.look_up(id).await?.with_context(|| no_run(self, id))
    }

    async fn running(&self) -> Result<Vec<RunResult>> {
        let mut runs = Vec::new();
        for summary in self.list().await?.runs.iter().filter(|run| run.status == Status::Running) {
            runs.extend(self.look_up(&summary.id).await?);
        }
        Ok(runs)
    }

    /// How long ago the run ended, or a saved log was stored.
    async fn age(&self, run: &RunSummary) -> Result<Option<Duration>> {
        let age_s = run.ended_unix_s().map(|ended_s| trainmeter_store::now_unix_s() - ended_s);
        Ok(age_s.map(|age_s| Duration::try_from_secs_f64(age_s).unwrap_or_default()))
    }

    /// Those of `runs` that the query means, in the same order. Every command and route filters here.
    async fn select(&self, runs: &[RunSummary], query: &RunQuery) -> Result<Vec<RunSummary>> {
        let now_s = trainmeter_store::now_unix_s();
        let most_age = query
            .since
            .map(|since| Duration::try_from_secs_f64(now_s - since.unix_s(now_s)).unwrap_or_default());
        let mut selected = Vec::new();
        for run in runs.iter().filter(|run| query.matches(run)) {
            let is_chosen = match (run.status, query.older_than, most_age) {
                (_, None, None) => true,
                (Status::Running, older_than, _) => older_than.is_none(),
                _ => self.age(run).await?.is_some_and(|age| {
                    Some(age) >= query.older_than && most_age.is_none_or(|most| age <= most)
                }),
            };
            selected.extend(is_chosen.then(|| run.clone()));
        }
        selected.drain(..query.last.map_or(0, |last| selected.len().saturating_sub(last)));
        Ok(selected)
    }

    async fn view(&self, id: &str) -> Result<Option<View>>;

    /// Which attempts have printed how much, also while the run goes on.
    async fn output(&self, id: &str) -> Result<Option<RunOutput>>;

    /// What one of them has printed from that byte on.
    async fn output_text(
        &self,
        id: &str,
        member: &str,
        attempt: usize,
        from: u64,
    ) -> Result<Option<OutputText>>;

    /// All that each attempt has printed, one at a time.
    async fn outputs<'a>(&'a self, id: &'a str) -> Result<BoxStream<'a, Result<(AttemptOutput, String)>>> {
        let read = move |about: AttemptOutput| async move {
            let text = self.output_text(id, about.member.as_str(), about.attempt, 0).await?;
            Ok((about, text.unwrap_or_default().text))
        };
        Ok(stream::iter(self.output(id).await?.unwrap_or_default().attempts).then(read).boxed())
    }

    async fn files(&self, id: &str) -> Result<Option<Vec<Listed>>>;

    async fn file(&self, id: &str, path: &str) -> Result<Option<FileStream>>;

    /// Keeps a JSON object with a run, whose metrics it joins.
    async fn attach(
        &self,
        id: &str,
        name: &str,
        content: Vec<u8>,
        caller: &Caller,
    ) -> Result<RunResult, Refusal>;

    /// Another namespace's run looks like none.
    async fn check_reader(&self, id: &str, caller: &Caller) -> Result<(), Refusal>;

    /// Where a person finds the run's files, or how.
    fn locate(&self, id: &str) -> String;
}

/// The runs that the caller may read.
pub async fn visible(reader: &dyn RunReader, caller: &Caller) -> Result<Catalog> {
    Ok(only_theirs(reader.list().await?, reader, caller).await)
}

pub async fn only_theirs(all: Catalog, reader: &dyn RunReader, caller: &Caller) -> Catalog {
    let Catalog { mut runs, unreadable, mut foreign } = all;
    foreign.retain(|_| caller.may_use(None));
    runs.retain(|run| caller.may_use(run.namespace.as_deref()));
    let mut catalog = Catalog { runs, foreign, ..Catalog::default() };
    for (id, error) in unreadable {
        if !matches!(reader.check_reader(&id, caller).await, Err(Refusal::NotFound(_))) {
            catalog.unreadable.push((id, error));
        }
    }
    catalog
}

pub fn no_run(reader: &(impl RunReader + ?Sized), id: &str) -> String {
    format!("there is no run {id} in {reader}; `trainmeter list` shows what there is")
}
