//! `trainmeter usage` and `trainmeter nodes`

use crate::format::{FormatFlags, RowFormat};
use crate::print;
use crate::results::ResultsFlags;
use crate::selection::QueryFlags;
use anyhow::Result;
use trainmeter_agent::user;
use trainmeter_analysis::fleet::usage::Price;
use trainmeter_collector::reader::fleet::Fleet;
use trainmeter_model::text::pretty_json;
use trainmeter_model::{Since, since};
use trainmeter_render::fleet::{self as render, Sheet};

#[derive(clap::Args)]
#[command(after_help = "With --since, only the part of a run that lies in the period counts.")]
pub struct Usage {
    /// What makes a row: a label such as team, or namespace, name, user or gpu
    #[arg(long, value_name = "KEYS", value_delimiter = ',', default_value = "name")]
    by: Vec<String>,
    /// When the period ends, such as 2026-12-01 [default: now]
    #[arg(long, value_name = "WHEN", value_parser = since)]
    until: Option<Since>,
    /// What a GPU-hour costs, such as 2.5, or for one model H100=3.2; may be repeated
    #[arg(long, value_delimiter = ',')]
    price: Vec<Price>,
    #[command(flatten)]
    flags: FleetFlags,
}

#[derive(clap::Args)]
pub struct Nodes {
    /// Give this node's history and GPUs
    #[arg(id = "node_name", value_name = "NODE")]
    node: Option<String>,
    #[command(flatten)]
    flags: FleetFlags,
}

#[derive(clap::Args)]
struct FleetFlags {
    #[command(flatten)]
    format: FormatFlags,
    #[command(flatten)]
    query: QueryFlags,
    #[command(flatten)]
    results: ResultsFlags,
}

impl FleetFlags {
    fn print(&self, sheet: Sheet, json: &impl serde::Serialize, csv: impl Fn() -> String) -> Result<()> {
        match self.format.get() {
            RowFormat::Json => return print(&pretty_json(json)),
            RowFormat::Text => print(&sheet.text())?,
            RowFormat::Markdown => print(&sheet.markdown())?,
            RowFormat::Csv => {
                print(&csv())?;
                sheet.notes.iter().for_each(|note| user::say(&format!("note: {note}")));
            }
        }
        if sheet.tables.is_empty() {
            user::say("there are no such runs");
        }
        Ok(())
    }
}

impl Usage {
    pub async fn run(self) -> Result<()> {
        let results = self.flags.results.open().await?;
        let fleet = Fleet::of(&*results, &self.flags.query.query(), &self.by, &Default::default()).await?;
        let usage = fleet.usage(self.by, self.until, self.price)?;
        self.flags.print(render::usage(&usage), &usage, || render::usage_csv(&usage))
    }
}

impl Nodes {
    pub async fn run(self) -> Result<()> {
        let results = self.flags.results.open().await?;
        let fleet = Fleet::of(&*results, &self.flags.query.query(), &[], &Default::default()).await?;
        let Some(name) = &self.node else {
            let nodes = fleet.nodes();
            return self
                .flags
                .print(render::nodes(&nodes.rows, &nodes.notes), &nodes, || render::nodes_csv(&nodes.rows));
        };
        let node = fleet.node(name, &*results).await?;
        self.flags.print(render::node(&node), &node, || render::node_csv(&node))
    }
}
