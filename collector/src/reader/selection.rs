//! From the words in which somebody names runs, to those runs.

use super::{RunReader, View, visible};
use crate::access::{Caller, Refusal};
use std::str::FromStr;
use std::sync::Arc;
use trainmeter_analysis::finding_kinds;
use trainmeter_model::{RunQuery, RunSummary, run_id};
use trainmeter_store::backend::{Location, layout};

const MOST_NAMED: usize = 5;

/// A run as a person names it.
#[derive(Clone)]
pub enum RunName {
    /// An id, `last`, or a part of an id.
    Word(String),
    /// A run's folder: the store that it is in, and its name there.
    Folder(Location, String),
}

impl FromStr for RunName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let whole = text.strip_suffix(layout::RESULT).filter(|folder| folder.ends_with('/')).unwrap_or(text);
        let (store, name) = match whole.trim_end_matches('/').rsplit_once('/') {
            None if whole != text => (".", whole),
            None if ["./", "."].contains(&text) => {
                let here = std::env::current_dir().map_err(|error| error.to_string())?;
                return here.to_string_lossy().parse();
            }
            None => return run_id(text).map(Self::Word),
            Some(("", name)) => ("/", name),
            Some(split) => split,
        };
        let name =
            run_id(name).map_err(|rule| format!("a run's folder must be named as a run may be: {rule}"))?;
        Ok(Self::Folder(store.parse()?, name))
    }
}

/// Some runs, and the words in which they were asked for.
#[derive(Clone, Default)]
pub struct Selection {
    pub text: String,
    pub names: Vec<RunName>,
    pub query: RunQuery,
    /// The runs of the folders among `names`. Only a command reads those, and never a server.
    pub folders: Vec<Arc<View>>,
}

impl FromStr for Selection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (terms, names): (Vec<_>, Vec<_>) =
            text.split(',').map(str::trim).partition(|part| RunQuery::is_term(part));
        let mut selection = Self { text: text.into(), ..Self::default() };
        if !terms.is_empty() && !names.is_empty() {
            return Err("give ids or a selection, not both".into());
        }
        terms.into_iter().try_for_each(|term| selection.query.add_term(term))?;
        for name in names {
            let wrong = |reason| format!("expected a run's id, or such as name=bert,last=5: {reason}");
            selection.names.push(name.parse().map_err(wrong)?);
        }
        Ok(selection)
    }
}

impl Selection {
    /// Those of the runs that it names by a word, each once.
    pub async fn ids(&self, reader: &dyn RunReader, caller: &Caller) -> Result<Vec<String>, Refusal> {
        let mut ids = Vec::new();
        for name in &self.names {
            match name {
                RunName::Word(word) => {
                    ids.extend(Some(resolve(reader, word, caller).await?).filter(|id| !ids.contains(id)))
                }
                RunName::Folder(..) if self.folders.is_empty() => {
                    return Err(Refusal::Invalid("only a command takes the path of a run".into()));
                }
                RunName::Folder(..) => {}
            }
        }
        Ok(ids)
    }
}

/// The id that a word means. One that means no run is given back as it is, for whoever looks for it to say so.
pub async fn resolve(reader: &dyn RunReader, word: &str, caller: &Caller) -> Result<String, Refusal> {
    let has_a_result = matches!(reader.file(word, layout::RESULT).await, Ok(Some(_)));
    if has_a_result && reader.check_reader(word, caller).await.is_ok() {
        return Ok(word.into());
    }
    let catalog = visible(reader, caller).await?;
    let others = catalog.unreadable.iter().map(|(id, _)| id.as_str());
    let mut ids = Vec::from_iter(others.chain(catalog.runs.iter().map(|run| run.id.as_str())));
    if ids.contains(&word) {
        return Ok(word.into());
    }
    if word == "last" {
        return Ok(catalog.runs.last().map_or(word, |run| &run.id).into());
    }
    ids.retain(|id| trainmeter_proto::names::is_part_of(word, id));
    match ids[..] {
        [] => Ok(word.into()),
        [only] => Ok(only.into()),
        _ => Err(Refusal::Invalid(format!(
            "{word} is part of {} ids, so give more of one; the newest are {}",
            ids.len(),
            ids[ids.len().saturating_sub(MOST_NAMED)..].join(", ")
        ))),
    }
}

/// Fails for a filter that is not understood, which would otherwise only find nothing.
pub fn check(query: &RunQuery, runs: &[RunSummary]) -> Result<(), Refusal> {
    let is_a_label = |key| runs.iter().any(|run| run.labels.contains_key(key));
    let of_findings = query.conditions.iter().filter(|one| match one.key.strip_prefix("run.") {
        Some(key) => ["finding", "findings"].contains(&key),
        None => ["finding", "findings"].contains(&one.key.as_str()) && !is_a_label(&one.key),
    });
    // A later version may have stored a kind that we do not know.
    let stored = || runs.iter().flat_map(|run| &run.finding_kinds).map(|kind| kind.as_str());
    for kind in of_findings.map(|one| one.value.as_str()) {
        if !finding_kinds().any(|known| known == kind) && !stored().any(|known| known == kind) {
            let kinds = Vec::from_iter(finding_kinds()).join(", ");
            return Err(Refusal::Invalid(format!("there is no finding `{kind}`; the kinds are {kinds}")));
        }
    }
    query.check(runs).map_err(Refusal::Invalid)
}
