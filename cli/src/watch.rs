//! `trainmeter watch`

use crate::read::print_result;
use crate::results::{Results, ResultsFlags};
use crate::{print, print_raw};
use anyhow::{Context, Result};
use std::io::IsTerminal;
use std::time::Duration;
use trainmeter_agent::{cli, user};
use trainmeter_collector::reader::{self, RunName};
use trainmeter_model::{RunResult, Status, text};
use trainmeter_proto::names;
use trainmeter_proto::text::printable_lines;
use trainmeter_render::watch;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Watch {
    /// The run: its id, a part of that of a running one, `last`, or its folder [default: the latest that is running]
    id: Option<RunName>,
    /// Time between updates
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = cli::duration)]
    interval: Duration,
    /// Print the whole result on one line, whenever it has changed
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    results: ResultsFlags,
}

fn one_line(run: &RunResult) -> Result<String> {
    Ok(text::escape_unprintable(serde_json::to_string(run)?))
}

impl Watch {
    async fn open(&self) -> Result<(Results, String)> {
        let Some(name) = &self.id else {
            let results = self.results.open().await?;
            let latest = results.running().await?.into_iter().max_by_key(|run| run.started_at.clone());
            let latest = latest
                .with_context(|| format!("nothing is running in {results}; name a run to wait for it"))?;
            return Ok((results, latest.id));
        };
        // A word may be the id of a run that is still to come, and also part of the ids of old ones.
        match name {
            RunName::Word(word) if word != "last" => {
                let results = self.results.open().await?;
                let mut id =
                    reader::resolve(&*results, word, &Default::default()).await.unwrap_or(word.clone());
                if id != *word
                    && !names::is_ending_of(word, &id)
                    && results.show(&id).await?.status != Status::Running
                {
                    id.clone_from(word);
                }
                Ok((results, id))
            }
            name => self.results.open_run(name).await,
        }
    }

    pub async fn run(self) -> Result<()> {
        let (results, id) = self.open().await?;
        let (redraws, mut shown) = (std::io::stdout().is_terminal() && !self.json, None);
        loop {
            let (frame, is_data) = match results.look_up(&id).await {
                Ok(Some(run)) if self.json && run.status != Status::Running => {
                    return print(&format!("{}\n", one_line(&run)?));
                }
                Ok(Some(run)) if run.status != Status::Running => {
                    print_raw(if redraws { CLEAR_SCREEN } else { "" })?;
                    return print_result(&run, Some(&results.locate(&id)), false);
                }
                Ok(Some(run)) => {
                    (if self.json { one_line(&run)? } else { printable_lines(&watch::frame(&run)) }, true)
                }
                Ok(None) => (format!("waiting for the run {id} to appear in {results}"), false),
                Err(error) if shown.is_none() => return Err(error),
                Err(error) => (format!("warning: {error:#}"), false),
            };
            if shown.replace(frame.clone()).is_none_or(|before| before != frame) {
                match is_data {
                    // Unlike `print`, this ends when the reader has gone.
                    true => {
                        let text = format!("{}{frame}\n", if redraws { CLEAR_SCREEN } else { "" });
                        if std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes()).is_err() {
                            return Ok(());
                        }
                    }
                    false => user::say(&frame),
                }
            }
            tokio::time::sleep(self.interval).await;
        }
    }
}
