//! `trainmeter delete` and `trainmeter prune`

use crate::destination::StoreFlags;
use crate::lease::LeaseFlag;
use crate::print;
use crate::selection::{self, QueryFlags};
use anyhow::{Result, ensure};
use std::io::{self, IsTerminal};
use trainmeter_agent::{cli, user};
use trainmeter_collector::ingest::Collector;
use trainmeter_collector::reader::RunName;
use trainmeter_model::RunQuery;
use trainmeter_model::text::{plural, pretty_json};
use trainmeter_render::list;
use trainmeter_store::archive;

#[derive(clap::Args)]
pub struct Delete {
    /// The runs: each an id, a part that only its id has, `last`, or its folder
    #[arg(value_name = "ID", required = true)]
    ids: Vec<RunName>,
    #[command(flatten)]
    removal: Removal,
}

#[derive(clap::Args)]
#[command(mut_arg("older_than", |flag| flag.required(true)))]
pub struct Prune {
    #[command(flatten)]
    query: QueryFlags,
    #[command(flatten)]
    removal: Removal,
}

#[derive(clap::Args)]
struct Removal {
    #[command(flatten)]
    store: StoreFlags,
    /// Only say which runs would go
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    lease: LeaseFlag,
    /// Print those runs as `list --json` does
    #[arg(long)]
    json: bool,
}

impl Delete {
    pub async fn run(self) -> Result<()> {
        self.removal.run(&self.ids, RunQuery::default()).await
    }
}

impl Prune {
    pub async fn run(self) -> Result<()> {
        self.removal.run(&[], self.query.for_deleting()).await
    }
}

impl Removal {
    /// A script that has named its runs is not asked.
    async fn run(&self, given: &[RunName], query: RunQuery) -> Result<()> {
        let ((store, ids), are_named) =
            (self.store.with_runs(given, self.lease.lease).await?, !given.is_empty());
        let is_asked = !self.yes && io::stdin().is_terminal();
        if !is_asked && !self.dry_run {
            selection::check_sure(given, &ids, self.yes)?;
        }
        let (store, query) = (&store, RunQuery { ids, ..query });
        let runs =
            &selection::ended(&*Collector::reader(store.clone(), self.lease.lease), &query).await?.runs;
        if self.json || !runs.is_empty() {
            print(&if self.json { pretty_json(&runs) } else { list::text(runs, &[]) })?;
        }
        let which = format!("{} from {store}", plural(runs.len(), "run"));
        if runs.is_empty() || self.dry_run {
            user::say(&if runs.is_empty() {
                format!("no run in {store} matches")
            } else {
                format!("this would delete {which}")
            });
            return Ok(());
        }
        if is_asked {
            eprint!("Delete {which}? [y/N] ");
            let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
            ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was deleted");
        } else if !self.yes && !are_named {
            cli::refuse(&format!("nothing was deleted; to delete {which}, add --yes"));
        }
        let mut failures = 0;
        for run in runs {
            match archive::remove(store, run, self.lease.get(), are_named).await {
                Ok(removed) if removed.left_behind => user::say(&format!(
                    "{} is kept, with files that are not trainmeter's",
                    store.locate(&run.id)
                )),
                Ok(_) => {}
                Err(error) => {
                    user::say(&format!("cannot delete {}: {error:#}", run.id));
                    failures += 1;
                }
            }
        }
        archive::update_report(store).await?;
        ensure!(failures == 0, "{} not deleted", plural(failures, "run"));
        user::say(&format!("deleted {which}"));
        Ok(())
    }
}
