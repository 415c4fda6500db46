//! `trainmeter archive`, `verify` and `rebuild`

use crate::destination::StoreFlags;
use crate::lease::LeaseFlag;
use crate::print;
use crate::read::print_result;
use crate::selection::{self, QueryFlags};
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use trainmeter_agent::user;
use trainmeter_collector::ingest::Collector;
use trainmeter_collector::reader::RunName;
use trainmeter_model::RunQuery;
use trainmeter_model::text::{plural, pretty_json};
use trainmeter_proto::text::printable;
use trainmeter_store::archive::{self, Copied, Problem, Transfer, Verification};
use trainmeter_store::backend::{Location, Store};
use trainmeter_store::result_file;

#[derive(clap::Args)]
pub struct Archive {
    /// The runs to copy [default: all that have ended]
    #[arg(value_name = "ID")]
    ids: Vec<RunName>,
    #[command(flatten)]
    store: StoreFlags,
    /// The store to copy to; TRAINMETER_TO_AWS_* variables replace AWS_* for it
    #[arg(long, value_name = "STORE")]
    to: Location,
    /// Delete each run here once its copy is verified
    #[arg(long = "move")]
    moves: bool,
    #[command(flatten)]
    query: QueryFlags,
    #[command(flatten)]
    lease: LeaseFlag,
    /// Print what was done to each run as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Verify {
    /// The runs to check [default: all]
    #[arg(value_name = "ID")]
    ids: Vec<RunName>,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    lease: LeaseFlag,
    /// Print each run's verdict as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Rebuild {
    /// The run: its id, a part that only its id has, `last`, or its folder
    id: RunName,
    #[command(flatten)]
    store: StoreFlags,
    /// Also when records are missing or altered; the result then has a gap
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    lease: LeaseFlag,
    /// Print the whole result
    #[arg(long)]
    json: bool,
}

/// Over the bytes of these runs. It is drawn only on a terminal.
async fn progress_bar(store: &Store, ids: &[String]) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left  {msg}")?;
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    for id in ids.iter().filter(|_| !bar.is_hidden()) {
        bar.inc_length(archive::size_bytes(store, id).await.unwrap_or(0));
    }
    Ok(bar)
}

impl Archive {
    pub async fn run(self) -> Result<()> {
        let query = if self.moves { self.query.for_deleting() } else { self.query.query() };
        let ((from, ids), lease) =
            (self.store.with_runs(&self.ids, self.lease.lease).await?, self.lease.get());
        if self.moves {
            selection::check_sure(&self.ids, &ids, false)?;
        }
        let query = RunQuery { ids, ..query };
        let chosen = selection::ended(&*Collector::reader(from.clone(), self.lease.lease), &query).await?;
        let to = self.store.credentials.open_archive(&self.to).await?;
        to.guard_like(&from).await?;
        to.check_writable().await?;
        archive::check_distinct(&from, &to).await?;

        let ids = Vec::from_iter(chosen.runs.into_iter().map(|run| run.id));
        let bar = progress_bar(&from, &ids).await?;
        let transfer =
            Transfer { from: &from, to: &to, lease, moves: self.moves, progress: &|bytes| bar.inc(bytes) };
        let (mut outcomes, mut failures) = (Vec::new(), chosen.unreadable.len());
        for id in &ids {
            bar.set_message(id.clone());
            let outcome = transfer.run(id).await;
            failures += usize::from(outcome.is_err());
            bar.suspend(|| match &outcome {
                Ok(copied) if !self.json => print(&format!("{id}: {}\n", self.describe(copied))),
                Ok(_) => Ok(()),
                Err(error) => {
                    user::say(&format!("{id} is not archived: {error:#}"));
                    Ok(())
                }
            })?;
            outcomes.push(match outcome {
                Ok(copied) => with_id(id, json!(copied)),
                Err(error) => json!({"id": id, "error": format!("{error:#}")}),
            });
        }
        drop(bar);
        if self.json {
            print(&pretty_json(&outcomes))?;
        }
        if ids.is_empty() {
            user::say(&format!("there is no run to archive in {from}"));
        }
        for store in
            [Some(&to), self.moves.then_some(&from)].into_iter().flatten().filter(|_| !ids.is_empty())
        {
            archive::update_report(store).await?;
        }
        ensure!(
            failures == 0,
            "{} not archived; the same command goes on where this one stopped",
            plural(failures, "run")
        );
        Ok(())
    }

    fn describe(&self, copied: &Copied) -> String {
        if copied.already_moved {
            return "already moved there by another command".into();
        }
        let sent = format!(
            "{} copied ({})",
            plural(copied.files_copied as usize, "file"),
            ByteSize(copied.bytes_copied)
        );
        let parts = [
            (copied.files_copied > 0).then_some(sent),
            (copied.files_already_there > 0)
                .then(|| format!("{} already there", plural(copied.files_already_there as usize, "file"))),
            copied.united.then(|| "united with the records there".into()),
            Some("verified".into()),
            self.moves.then(|| "deleted here".into()),
            copied.left_behind.then(|| "except for what could not be copied or has changed since".into()),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join(", ")
    }
}

fn with_id(id: &str, rest: serde_json::Value) -> serde_json::Value {
    [("id".into(), json!(id))]
        .into_iter()
        .chain(rest.as_object().cloned().unwrap_or_default())
        .collect::<serde_json::Map<_, _>>()
        .into()
}

impl Verify {
    pub async fn run(self) -> Result<()> {
        let (store, ids) = self.store.with_runs(&self.ids, self.lease.lease).await?;
        let ids = if ids.is_empty() { result_file::run_folders(&store, &[]).await? } else { ids };
        let (bar, mut verdicts) = (progress_bar(&store, &ids).await?, Vec::new());
        for id in &ids {
            let failed = |what| Verification {
                problems: vec![Problem { path: String::new(), what }],
                ..Verification::default()
            };
            let verdict = match archive::verify(&store, id, self.lease.get(), &|bytes| bar.inc(bytes)).await {
                Ok(verdict)
                    if verdict.files_checked > 0 || verdict.is_running || !verdict.problems.is_empty() =>
                {
                    verdict
                }
                Ok(_) if self.ids.is_empty() => continue,
                Ok(_) => failed("is missing".into()),
                Err(error) => failed(format!("cannot be checked: {error:#}")),
            };
            for Problem { path, what } in verdict.problems.iter().filter(|_| !self.json) {
                bar.suspend(|| print(&(printable(&format!("{id}/{path} {what}")) + "\n")))?;
            }
            verdicts.push((id, verdict));
        }
        drop(bar);
        if self.json {
            print(&pretty_json(&Vec::from_iter(
                verdicts.iter().map(|(id, verdict)| with_id(id, json!(verdict))),
            )))?;
        }
        let sum = |of: fn(&Verification) -> u64| {
            verdicts.iter().map(|(_, verdict)| of(verdict)).sum::<u64>() as usize
        };
        let (running, by_size) =
            (sum(|verdict| verdict.is_running.into()), sum(|verdict| verdict.files_checked_by_size));
        let parts = [
            Some(format!(
                "checked {} of {}",
                plural(sum(|verdict| verdict.files_checked), "file"),
                plural(verdicts.len() - running, "run")
            )),
            (by_size > 0).then(|| format!("{by_size} of them by size alone")),
            (running > 0).then(|| format!("and left out {} still running", plural(running, "run"))),
        ];
        user::say(&Vec::from_iter(parts.into_iter().flatten()).join(", "));
        let problems = sum(|verdict| verdict.problems.len() as u64);
        ensure!(
            problems == 0,
            "{}; `trainmeter rebuild ID` makes a run's derived files anew, and with --force accepts lost records",
            plural(problems, "problem")
        );
        Ok(())
    }
}

impl Rebuild {
    pub async fn run(self) -> Result<()> {
        let (store, ids) = self.store.with_runs(&[self.id], self.lease.lease).await?;
        let result = archive::rebuild(&store, &ids[0], self.lease.get(), self.force).await?;
        print_result(&result, Some(&store.locate(&ids[0])), self.json)
    }
}
