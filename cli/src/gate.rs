//! `trainmeter gate`

use crate::compare::Judging;
use crate::results::ResultsFlags;
use crate::selection::Filters;
use anyhow::Result;
use serde_json::json;
use std::time::Duration;
use trainmeter_agent::redact::Secrets;
use trainmeter_agent::user;
use trainmeter_collector::reader::{self, RunName, RunSeries};
use trainmeter_model::text::pretty_json;

#[derive(clap::Args)]
#[command(
    after_help = "Labels, --node and --gpu choose the series. Other filters narrow only its earlier runs: the newest is always the one that is judged.\n\nIt exits with 0 for a pass, 3 if it is inconclusive, and 4 for a regression."
)]
pub struct Gate {
    /// The name of the runs, as `run --name` gave it
    name: String,
    /// A newest run that ended longer ago than this is not judged
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = trainmeter_model::age)]
    max_age: Duration,
    /// Make this run's level the baseline, though it is slower [default: the newest run]
    #[arg(long, value_name = "ID")]
    accept: Option<Option<RunName>>,
    /// Why it is accepted; kept with the run [default: what the gate said of it]
    #[arg(long, value_name = "TEXT", requires = "accept")]
    reason: Option<String>,
    #[command(flatten)]
    judging: Judging,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    results: ResultsFlags,
}

impl Gate {
    pub async fn run(self) -> Result<()> {
        let results = self.results.open().await?;
        let query = self.filters.added_to(Default::default());
        let series = RunSeries::of(&*results, &self.name, query, &Default::default()).await?;
        let (rules, title) = (self.judging.rules(), series.title.clone());
        let Some(id) = &self.accept else {
            return self.judging.pronounce(&series.judge(&*results, &rules, self.max_age).await);
        };
        let reason = self.reason.map(|reason| Secrets::of_this_process().by_name("", &reason));
        let id = match id {
            Some(RunName::Word(word)) if word != "last" => {
                Some(reader::resolve(&*results, word, &Default::default()).await?)
            }
            Some(RunName::Folder(_, id)) => Some(id.clone()),
            _ => None,
        };
        let (id, reason) = series.accept(&*results, id.as_deref(), reason, &rules).await?;
        user::say(&format!("{id} is now the baseline of {title}: {reason}"));
        match self.judging.wants_json() {
            true => crate::print(&pretty_json(&json!({"accepted": id, "reason": reason}))),
            false => Ok(()),
        }
    }
}
