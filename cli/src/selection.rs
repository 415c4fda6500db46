//! The flags that choose runs, which are the same in every command.

use crate::results::{Results, ResultsFlags};
use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt};
use std::sync::Arc;
use std::time::Duration;
use trainmeter_agent::{cli, user};
use trainmeter_collector::reader::{self, RunName, RunReader, Selection, View, no_run};
use trainmeter_model::{
    RunQuery, RunResult, RunSummary, Since, Status, check_key, key_value, last, set_once, since, status,
};
use trainmeter_proto::names;
use trainmeter_store::catalog::Catalog;

const READS_AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub struct QueryFlags {
    /// Only runs of this name
    #[arg(long, help_heading = "Choosing runs")]
    name: Option<String>,
    #[command(flatten)]
    pub filters: Filters,
}

/// All but the name, which `gate` takes as its argument.
#[derive(clap::Args)]
#[command(next_help_heading = "Choosing runs")]
pub struct Filters {
    /// Only runs with this label, such as branch=main; may be repeated
    #[arg(long, value_name = "K=V", value_parser = key_value)]
    label: Vec<(String, String)>,
    /// Only runs with this status: succeeded, failed, preempted, lost, unknown or running; may be repeated
    #[arg(long, value_parser = status)]
    status: Vec<Status>,
    /// Only runs that ended longer ago than this, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = age)]
    older_than: Option<Age>,
    /// Only runs that ended within this time or since this date, such as 7d or 2026-12-01, or still go on
    #[arg(long, value_name = "WHEN", value_parser = since)]
    since: Option<Since>,
    /// Only runs on this node; may be repeated, for any of several
    #[arg(long, value_delimiter = ',')]
    node: Vec<String>,
    /// Only runs on this model of GPU, such as H100; may be repeated, for any of several
    #[arg(long, value_name = "MODEL", value_delimiter = ',')]
    gpu: Vec<String>,
    /// Only runs with this kind of finding; may be repeated, for any of several
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    finding: Vec<String>,
    /// Only runs that meet these terms, such as 'loss<2' or user=ada,torch=2.8; may be repeated
    #[arg(long = "where", value_name = "TERMS", value_parser = terms)]
    terms: Vec<String>,
    /// Only so many of the newest runs that pass the other filters
    #[arg(long, value_name = "N", value_parser = last)]
    last: Option<usize>,
}

#[derive(Clone, Copy)]
struct Age {
    duration: Duration,
    /// It has the unit `m`, which people also use for months.
    is_ambiguous: bool,
}

fn age(text: &str) -> Result<Age, String> {
    let is_ambiguous = text.split(|character: char| !character.is_alphabetic()).any(|unit| unit == "m");
    Ok(Age { duration: trainmeter_model::age(text)?, is_ambiguous })
}

fn terms(text: &str) -> Result<String, String> {
    text.parse::<RunQuery>().map(|_| text.into())
}

impl Filters {
    /// With that of a selection, which the flags narrow.
    pub fn added_to(&self, mut query: RunQuery) -> RunQuery {
        let fields = [("node", &self.node), ("gpu", &self.gpu), ("finding", &self.finding)];
        let fields = fields
            .iter()
            .flat_map(|(key, values)| values.iter().map(move |value| format!("run.{key}={value}")));
        for term in
            fields.chain(self.terms.iter().flat_map(|terms| terms.split(',')).map(|term| term.trim().into()))
        {
            query.add_term(&term).unwrap_or_else(|reason| cli::refuse(&reason));
        }
        query.labels.extend(self.label.clone());
        query.statuses.extend(&self.status);
        RunQuery {
            older_than: either("older-than", self.older_than.map(|age| age.duration), query.older_than),
            since: either("since", self.since, query.since),
            last: either("last", self.last, query.last),
            ..query
        }
    }
}

/// Exits with 2 if a flag and a term disagree.
fn either<T: PartialEq>(key: &str, flag: Option<T>, mut term: Option<T>) -> Option<T> {
    flag.map_or(Ok(()), |flag| set_once(key, &mut term, flag)).unwrap_or_else(|reason| cli::refuse(&reason));
    term
}

impl QueryFlags {
    pub fn added_to(&self, query: RunQuery) -> RunQuery {
        let query = self.filters.added_to(query);
        RunQuery { name: either("name", self.name.clone(), query.name.clone()), ..query }
    }

    pub fn query(&self) -> RunQuery {
        self.added_to(RunQuery::default())
    }

    /// Exits with 2 if the query could delete far more than was meant.
    pub fn for_deleting(&self) -> RunQuery {
        let in_terms = self
            .filters
            .terms
            .iter()
            .flat_map(|terms| terms.split(','))
            .filter_map(|term| term.trim().split_once('='));
        let in_terms =
            in_terms.filter(|(key, _)| key.starts_with("older")).filter_map(|(_, text)| age(text).ok());
        if in_terms.chain(self.filters.older_than).any(|age| age.is_ambiguous) {
            cli::refuse(
                "in --older-than, `m` could mean minutes or months, so nothing was deleted; write it as in 1min or 1month",
            );
        }
        self.query()
    }
}

/// A selection, the flags that narrow it, and where its runs are.
#[derive(clap::Args)]
pub struct RunsFlags {
    /// Ids with commas between them, a name, or terms such as name=bert,since=7d [default: all runs]
    selection: Option<Selection>,
    #[command(flatten)]
    query: QueryFlags,
    #[command(flatten)]
    results: ResultsFlags,
}

pub struct Chosen {
    pub results: Results,
    /// Oldest first.
    pub runs: Vec<RunSummary>,
    /// Whether any run was there to choose from.
    pub had_runs: bool,
    /// The ids of runs that may belong among them.
    pub unreadable: Vec<String>,
    folders: Vec<Arc<View>>,
}

impl RunsFlags {
    /// `keys` are to be looked up in the runs, and must mean something.
    pub async fn choose(&self, keys: impl IntoIterator<Item = &str>) -> Result<Chosen> {
        let mut selection = self.selection.clone().unwrap_or_default();
        let results = self.results.open_selections([&mut selection]).await?;
        let mut query = self.query.added_to(selection.query.clone());
        let has_only_folders =
            !selection.names.is_empty() && selection.names.len() == selection.folders.len();
        let Catalog { mut runs, unreadable, .. } =
            if has_only_folders { Catalog::default() } else { catalog(&*results).await? };
        match &selection.names[..] {
            [RunName::Word(word)]
                if runs.iter().all(|run| run.id != *word) && runs.iter().any(|run| run.name == *word) =>
            {
                query.name = either("name", query.name, Some(word.clone()))
            }
            _ => query.ids = selection.ids(&*results, &Default::default()).await?,
        }
        if let Some(id) = query.ids.iter().find(|id| runs.iter().all(|run| run.id != **id)) {
            anyhow::bail!(no_run(&*results, id));
        }
        for view in &selection.folders {
            runs.retain(|run| run.id != view.result.id);
            runs.push(RunSummary::of(&view.result));
            query.ids.push(view.result.id.clone());
        }
        reader::check(&query, &runs)?;
        keys.into_iter().try_for_each(|key| check_key(key, &runs)).map_err(anyhow::Error::msg)?;
        let unreadable = unreadable.into_iter().map(|(id, _)| id).filter(|_| query.ids.is_empty()).collect();
        let had_runs = !runs.is_empty();
        if query != RunQuery::default() {
            runs = results.select(&runs, &query).await?;
        }
        Ok(Chosen { results, runs, had_runs, unreadable, folders: selection.folders })
    }

    pub fn title(&self) -> Option<&str> {
        self.selection.as_ref().map(|selection| selection.text.as_str())
    }
}

impl Chosen {
    /// It takes a request for each.
    pub async fn whole(&self) -> Result<Vec<RunResult>> {
        let read = async |run: &RunSummary| match self.folders.iter().find(|view| view.result.id == run.id) {
            Some(view) => Ok(Some(view.result.clone())),
            None => self.results.look_up(&run.id).await,
        };
        let found: Vec<_> =
            futures::stream::iter(&self.runs).map(read).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// The whole results of those that have ended. Of a series' case that was run again, only the latest counts.
    pub async fn ended(&mut self) -> Result<Vec<RunResult>> {
        leave_out_running(&mut self.runs);
        trainmeter_analysis::table::keep_latest_of_each_case(&mut self.runs);
        ensure!(!self.runs.is_empty(), "there are no such runs in {}", self.results);
        self.whole().await
    }
}

/// A script that deletes `last` or a part of an id a second time must not hit another run.
pub fn check_sure(given: &[RunName], ids: &[String], takes_last: bool) -> Result<()> {
    for (name, id) in given.iter().zip(ids) {
        if let RunName::Word(word) = name {
            let is_sure = word == id || names::is_ending_of(word, id) || (word == "last" && takes_last);
            ensure!(
                is_sure,
                "{word} could mean another run next time, so nothing was deleted; if you mean {id}, give its whole id"
            );
        }
    }
    Ok(())
}

fn leave_out_running(runs: &mut Vec<RunSummary>) {
    for run in runs.extract_if(.., |run| run.status == Status::Running) {
        user::say(&format!("left out, still running: {}", run.id));
    }
}

/// The runs that the query means, of those that have ended. A run that it names must have ended.
pub async fn ended(reader: &dyn RunReader, query: &RunQuery) -> Result<Catalog> {
    let mut found = if query.ids.is_empty() { catalog(reader).await? } else { Catalog::default() };
    for id in std::collections::BTreeSet::from_iter(&query.ids) {
        let run = reader.show(id).await?;
        ensure!(run.status != Status::Running, "{id} is still running");
        found.runs.push(RunSummary::of(&run));
    }
    if query.ids.is_empty() {
        reader::check(query, &found.runs)?;
    }
    found.runs = reader.select(&found.runs, query).await?;
    leave_out_running(&mut found.runs);
    Ok(found)
}

/// All runs. Those that cannot be read are named on stderr.
pub async fn catalog(results: &dyn RunReader) -> Result<Catalog> {
    let catalog = results.list().await?;
    for (id, error) in &catalog.unreadable {
        user::say(&format!("warning: {id} is left out: {error:#}"));
    }
    if let [first, others @ ..] = &catalog.foreign[..] {
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        user::say(&format!("left out, with a result that is not trainmeter's: {first}{others}"));
    }
    Ok(catalog)
}
