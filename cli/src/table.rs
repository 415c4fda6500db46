//! `trainmeter table`

use crate::format::{FormatFlags, RowFormat};
use crate::print;
use crate::selection::RunsFlags;
use anyhow::{Context, Result};
use std::path::PathBuf;
use trainmeter_agent::user;
use trainmeter_analysis::table as analysis;
use trainmeter_model::text::pretty_json;
use trainmeter_render::{plot, table as render};

#[derive(clap::Args)]
pub struct Table {
    /// The labels or fields that make a row, such as bs,workers or gpus [default: the labels that vary]
    #[arg(long, value_name = "KEYS", value_delimiter = ',')]
    by: Vec<String>,
    #[command(flatten)]
    output: TableFlags,
    #[command(flatten)]
    runs: RunsFlags,
}

/// The flags that `table` and `sweep` share.
#[derive(clap::Args)]
pub struct TableFlags {
    /// Such as samples/s [default: the first that the runs have in common]
    #[arg(long)]
    pub unit: Option<String>,
    #[command(flatten)]
    pub format: FormatFlags,
    /// Also draw the rates, as SVG
    #[arg(long, value_name = "FILE.svg", value_parser = svg_file)]
    plot: Option<PathBuf>,
}

/// It is checked at once, since a sweep may take hours to get to it.
pub fn new_file(text: &str) -> Result<PathBuf, String> {
    let (path, is_a_folder) =
        (PathBuf::from(text), |folder: &std::path::Path| folder == "" || folder.is_dir());
    let can_be_made = path.parent().is_some_and(is_a_folder) && !path.is_dir();
    can_be_made.then_some(path).ok_or_else(|| "expected a file in a folder that exists".into())
}

fn svg_file(text: &str) -> Result<PathBuf, String> {
    if text.to_lowercase().ends_with(".svg") {
        new_file(text)
    } else {
        Err("a plot is SVG, so its name must end in .svg".into())
    }
}

impl TableFlags {
    /// `json` is what stands for the table in that format.
    pub fn print(&self, table: &analysis::Table, json: &impl serde::Serialize) -> Result<()> {
        print(&match self.format.get() {
            RowFormat::Text => render::text(table),
            RowFormat::Json => pretty_json(json),
            RowFormat::Csv => render::csv(table),
            RowFormat::Markdown => render::markdown(table),
        })?;
        if self.format.get() == RowFormat::Csv {
            table.notes.iter().for_each(|note| user::say(&format!("note: {note}")));
        }
        if let Some(path) = &self.plot {
            std::fs::write(path, plot::svg(table))
                .with_context(|| format!("cannot write {}", path.display()))?;
            user::say(&format!("the plot is in {}", path.display()));
        }
        Ok(())
    }
}

impl Table {
    pub async fn run(self) -> Result<()> {
        let results = self.runs.choose(self.by.iter().map(String::as_str)).await?.ended().await?;
        let table = analysis::of_runs(&results, &self.by, self.output.unit.as_deref());
        self.output.print(&table, &table)
    }
}
