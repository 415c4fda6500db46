//! `trainmeter list` and `trainmeter show`

use crate::destination::StoreFlags;
use crate::print;
use anyhow::Result;
use trainmeter_agent::user;
use trainmeter_analysis::RunResult;
use trainmeter_analysis::summary::{self, pretty_json, printable};
use trainmeter_collector::catalog;
use trainmeter_proto::names;

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    store: StoreFlags,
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
    /// Print the whole result
    #[arg(long)]
    json: bool,
}

/// Completing a folder's name in the shell adds a slash.
fn run_id(text: &str) -> Result<String, String> {
    let id = text.trim_end_matches('/');
    names::check_run_id(id).map(|()| id.to_owned())
}

impl List {
    pub async fn run(self) -> Result<()> {
        let store = self.store.for_reading().await?;
        let catalog = catalog::list(&store).await?;
        for (id, error) in &catalog.unreadable {
            user::say(&format!("warning: {id} is left out: {error:#}"));
        }
        if let [first, others @ ..] = &catalog.foreign[..] {
            let others =
                if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            user::say(&format!("left out, with a result that is not trainmeter's: {first}{others}"));
        }
        match &catalog.runs[..] {
            runs if self.json => print(&pretty_json(&runs)),
            [] => {
                user::say(&format!("there are no runs in {store}"));
                Ok(())
            }
            runs => print(&table(runs)),
        }
    }
}

fn table(runs: &[RunResult]) -> String {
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
        let result = catalog::show(&store, &self.id).await?;
        print_result(&result, Some(&store.locate(&self.id)), self.json)
    }
}

pub fn print_result(result: &RunResult, location: Option<&str>, json: bool) -> Result<()> {
    print(&if json { pretty_json(result) } else { summary::render(result, location) + "\n" })
}
