//! `trainmeter list`, `show` and `stacks`

use crate::format::{FormatFlags, RowFormat};
use crate::print;
use crate::results::RunArgument;
use crate::selection::RunsFlags;
use anyhow::{Context, Result};
use trainmeter_agent::user;
use trainmeter_collector::reader::no_run;
use trainmeter_model::text::pretty_json;
use trainmeter_model::{RunResult, sort_runs};
use trainmeter_render::{list, stacks, summary};

#[derive(clap::Args)]
pub struct List {
    /// A field, a label or a metric, with - before it for the highest first, such as -throughput [default: started]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    sort: Option<String>,
    /// The fields, labels and metrics to show, such as id,bs,throughput,loss
    #[arg(long, value_name = "KEYS", value_delimiter = ',')]
    columns: Vec<String>,
    #[command(flatten)]
    format: FormatFlags,
    /// With --json, each run's whole result, which takes a request for each
    #[arg(long, requires = "formats", conflicts_with_all = ["csv", "markdown", "columns"])]
    whole: bool,
    #[command(flatten)]
    runs: RunsFlags,
}

#[derive(clap::Args)]
pub struct Show {
    /// Print the whole result
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: RunArgument,
}

#[derive(clap::Args)]
pub struct Stacks {
    /// Print them as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: RunArgument,
}

impl List {
    pub async fn run(self) -> Result<()> {
        let (order, columns) = (self.sort.as_deref(), &self.columns);
        let keys = columns.iter().map(String::as_str).chain(order.map(|order| order.trim_start_matches('-')));
        // The process ends next, and freeing a large store's runs would take a tenth of its time.
        let chosen = Box::leak(Box::new(self.runs.choose(keys).await?));
        sort_runs(&mut chosen.runs, order.unwrap_or(""));
        let runs = &chosen.runs;
        print(&match self.format.get() {
            RowFormat::Json if self.whole => pretty_json(&chosen.whole().await?),
            RowFormat::Json if columns.is_empty() => pretty_json(runs),
            RowFormat::Json => {
                let rows =
                    runs.iter().map(|run| columns.iter().map(|key| (key.clone(), run.value(key))).collect());
                pretty_json(&rows.collect::<Vec<serde_json::Value>>())
            }
            RowFormat::Csv => list::csv(runs, columns),
            _ if runs.is_empty() => {
                user::say(&format!(
                    "there are no {}runs in {}",
                    if chosen.had_runs { "such " } else { "" },
                    chosen.results
                ));
                String::new()
            }
            RowFormat::Markdown => list::markdown(runs, columns),
            RowFormat::Text => list::text(runs, columns),
        })
    }
}

impl Show {
    pub async fn run(self) -> Result<()> {
        let (results, id) = self.run.for_reading().await?;
        print_in_full(&results.show(&id).await?, &results.locate(&id), self.json)
    }
}

impl Stacks {
    pub async fn run(self) -> Result<()> {
        let (results, id) = &self.run.for_reading().await?;
        let view = results.view(id).await?.with_context(|| no_run(&**results, id))?;
        let found = view.details.stacks.with_context(|| {
            format!("{id} has no stacks: they are read when a job stands still, which `run --hang-after` can make sooner")
        })?;
        print(&if self.json { pretty_json(&found) } else { stacks::render(&found) })
    }
}

pub fn print_result(result: &RunResult, location: Option<&str>, json: bool) -> Result<()> {
    print(&if json { pretty_json(result) } else { summary::render(result, location) + "\n" })
}

pub fn print_in_full(result: &RunResult, location: &str, json: bool) -> Result<()> {
    print(&if json { pretty_json(result) } else { summary::render_in_full(result, Some(location)) + "\n" })
}
