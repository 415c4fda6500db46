//! `trainmeter list` and `trainmeter show`

use crate::destination::StoreFlags;
use crate::print;
use anyhow::Result;
use std::time::Duration;
use trainmeter_agent::{cli, user};
use trainmeter_analysis::RunResult;
use trainmeter_analysis::summary::{self, pretty_json, printable};
use trainmeter_collector::catalog::{self, Catalog};
use trainmeter_collector::store::Store;
use trainmeter_proto::names;

/// Agents speak once a second.
const SHORTEST_LEASE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Lease {
    /// How long a run may be silent before it counts as lost
    #[arg(long, value_name = "DURATION", env = "TRAINMETER_LEASE", default_value = "2m", value_parser = lease)]
    pub lease: Duration,
}

fn lease(text: &str) -> Result<Duration, String> {
    let lease = Some(cli::duration(text)?).filter(|lease| *lease >= SHORTEST_LEASE);
    lease.ok_or_else(|| format!("healthy runs would be lost with a lease under {SHORTEST_LEASE:?}"))
}

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    lease: Lease,
    /// Print every run's whole result
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Show {
    /// The run, as `list` names it
    #[arg(value_parser = run_id)]
    id: String,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    lease: Lease,
    /// Print the whole result
    #[arg(long)]
    json: bool,
}

/// Completing a folder's name in the shell adds a slash.
pub fn run_id(text: &str) -> Result<String, String> {
    let id = text.trim_end_matches('/');
    names::check_run_id(id).map(|()| id.to_owned())
}

/// A store's runs. Says what it has to leave out.
pub async fn catalog(store: &Store, lease: Duration) -> Result<Catalog> {
    let catalog = catalog::list(store, lease).await?;
    for (id, error) in &catalog.unreadable {
        user::say(&format!("warning: {id} is left out: {error:#}"));
    }
    if let [first, others @ ..] = &catalog.foreign[..] {
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        user::say(&format!("left out, with a result that is not trainmeter's: {first}{others}"));
    }
    Ok(catalog)
}

impl List {
    pub async fn run(self) -> Result<()> {
        let store = self.store.for_reading().await?;
        match &catalog(&store, self.lease.lease).await?.runs[..] {
            runs if self.json => print(&pretty_json(&runs)),
            [] => {
                user::say(&format!("there are no runs in {store}"));
                Ok(())
            }
            runs => print(&table(runs)),
        }
    }
}

pub fn table(runs: &[RunResult]) -> String {
    let row = |run: &RunResult| {
        let cells = [
            Some(run.id.clone()),
            Some(run.status.to_string()),
            run.started_at.clone(),
            run.duration_s.map(summary::duration),
            (!run.gpus.is_empty()).then(|| run.gpus.len().to_string()),
            run.throughput.first().and_then(summary::rate),
        ];
        cells.map(|cell| printable(cell.as_deref().unwrap_or("-")))
    };
    let header = ["ID", "STATUS", "STARTED", "DURATION", "GPUS", "THROUGHPUT"].map(String::from);
    let rows: Vec<[String; 6]> = [header].into_iter().chain(runs.iter().map(row)).collect();
    let widths: [usize; 6] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; 6]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        String::from_iter(cells).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

impl Show {
    pub async fn run(self) -> Result<()> {
        let store = self.store.for_reading().await?;
        let result = catalog::show(&store, &self.id, self.lease.lease).await?;
        print_result(&result, Some(&store.locate(&self.id)), self.json)
    }
}

pub fn print_result(result: &RunResult, location: Option<&str>, json: bool) -> Result<()> {
    print(&if json { pretty_json(result) } else { summary::render(result, location) + "\n" })
}
