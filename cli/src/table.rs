//! `trainmeter table`

use crate::format::{FormatFlags, RowFormat};
use crate::print;
use crate::selection::RunsFlags;
use anyhow::{Context, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use trainmeter_agent::user;
use trainmeter_analysis::table::{self as analysis, TableRow, Trial};
use trainmeter_model::matrix::{CASE_LABEL, REPEAT_LABEL, SERIES_LABEL};
use trainmeter_model::text::pretty_json;
use trainmeter_model::{RunSummary, key_of_label, natural_order, plain_text};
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

/// The labels that differ among these runs, other than those which only count them.
fn varying<'a>(runs: impl Iterator<Item = &'a RunSummary> + Clone) -> BTreeSet<&'a String> {
    let keys = BTreeSet::from_iter(runs.clone().flat_map(|run| run.labels.keys()));
    let varies = |key: &&String| BTreeSet::from_iter(runs.clone().map(|run| run.labels.get(*key))).len() > 1;
    keys.into_iter()
        .filter(|key| ![CASE_LABEL, REPEAT_LABEL, SERIES_LABEL].contains(&key.as_str()))
        .filter(varies)
        .collect()
}

impl Table {
    pub async fn run(self) -> Result<()> {
        let results = self.runs.choose(self.by.iter().map(String::as_str)).await?.ended().await?;
        let runs = Vec::from_iter(results.iter().map(RunSummary::of));
        let keys = if self.by.is_empty() {
            varying(runs.iter()).into_iter().map(|label| key_of_label(label)).collect()
        } else {
            self.by
        };
        let values = |run: &RunSummary| Vec::from_iter(keys.iter().map(|key| plain_text(&run.value(key))));
        // Where each setting has a name of its own, the names do not keep the rows from being compared.
        let mut by_setting = BTreeMap::<_, Vec<_>>::new();
        runs.iter().for_each(|run| by_setting.entry(values(run)).or_default().push(run));
        let has_names = by_setting.values().any(|own| own.iter().any(|run| run.name != own[0].name));
        let trials = runs.iter().zip(&results).map(|(run, result)| Trial {
            name: if has_names { run.name.clone() } else { String::new() },
            parameters: keys.iter().cloned().zip(values(run)).collect(),
            nodes: Vec::new(),
            has_succeeded: run.is_good(),
            gpus: None,
            result: Some(result),
        });
        let mut trials = Vec::from_iter(trials);
        trials.sort_by(|a, b| {
            let values = a.parameters.iter().zip(&b.parameters).map(|((_, a), (_, b))| natural_order(a, b));
            values.fold(a.name.cmp(&b.name), std::cmp::Ordering::then)
        });
        let mut table = analysis::table(&trials, self.output.unit.as_deref());
        let mixed = BTreeSet::from_iter(by_setting.values().flat_map(|own| varying(own.iter().copied())));
        table.notes.extend(
            mixed.iter().map(|key| {
                format!("a row has runs that differ in `{key}`; add it to --by to tell them apart")
            }),
        );
        let commands = |row: &TableRow| {
            BTreeSet::from_iter(
                results.iter().filter(|run| row.runs.contains(&run.id)).map(|run| &run.command),
            )
            .len()
        };
        let are_trials = runs.iter().all(|run| run.labels.contains_key(CASE_LABEL));
        if mixed.is_empty() && !are_trials && table.rows.iter().any(|row| commands(row) > 1) {
            table.notes.push(
                "a row has runs of different commands; `trainmeter edit --label` tells them apart".into(),
            );
        }
        self.output.print(&table, &table)
    }
}
