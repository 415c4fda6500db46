//! `trainmeter accept`

use crate::selection::RunsFlags;
use crate::{Exit, print};
use anyhow::{Context, Result};
use std::path::PathBuf;
use trainmeter_agent::user;
use trainmeter_analysis::accept::{ClusterVerdict, Criteria, Fitness, accept};
use trainmeter_analysis::compare;
use trainmeter_model::text::{pretty_json, timestamp};
use trainmeter_model::{RunResult, hostlist};
use trainmeter_render::acceptance;

#[derive(clap::Args)]
#[command(after_help = "It exits with 0 if every node passes, 4 if one fails, and otherwise 3.")]
pub struct Accept {
    /// The nodes that should have runs, such as a,b or n[01-16]; one that has none is unchecked
    #[arg(long, value_name = "NODES")]
    expect: Vec<String>,
    /// Such as GB/s [default: the first that like runs have in common]
    #[arg(long)]
    unit: Option<String>,
    /// Print the verdicts as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    judging: AcceptFlags,
    #[command(flatten)]
    runs: RunsFlags,
}

/// The flags that `accept`, `sweep` and `submit` share.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Accepting nodes")]
pub struct AcceptFlags {
    /// The least throughput with which a node or a group passes
    #[arg(long, value_name = "RATE", value_parser = crate::compare::rate)]
    min: Option<f64>,
    /// How much slower than its peers a node may always be [default: 5%]
    #[arg(long, value_name = "PERCENT", value_parser = compare::tolerance)]
    tolerance: Option<f64>,
    /// Where the document goes [default: a new acceptance-….html]
    #[arg(long, short, value_name = "FILE.html", value_parser = crate::table::new_file)]
    output: Option<PathBuf>,
}

impl AcceptFlags {
    pub fn is_given(&self) -> bool {
        self.min.is_some() || self.tolerance.is_some() || self.output.is_some()
    }

    pub fn criteria(&self, unit: Option<String>, expected: Vec<String>) -> Criteria {
        Criteria {
            tolerance: self.tolerance.unwrap_or(compare::DEFAULT_TOLERANCE),
            min: self.min,
            unit,
            expected,
        }
    }

    /// `subject` says which runs were judged.
    pub fn write_document(&self, cluster: &ClusterVerdict, subject: &str) -> Result<()> {
        let path = self
            .output
            .clone()
            .unwrap_or_else(|| format!("{}.html", trainmeter_store::new_run_id("acceptance")).into());
        let document = acceptance::document(
            cluster,
            subject,
            &timestamp(trainmeter_store::now_unix_s()).unwrap_or_default(),
        );
        std::fs::write(&path, document).with_context(|| format!("cannot write {}", path.display()))?;
        user::say(&format!("the document is in {}", path.display()));
        Ok(())
    }

    /// The verdict, once its document has been written.
    pub fn judge(&self, runs: &[&RunResult], criteria: &Criteria, subject: &str) -> Result<ClusterVerdict> {
        let cluster = accept(runs, criteria).map_err(anyhow::Error::msg)?;
        self.write_document(&cluster, subject).map(|()| cluster)
    }
}

pub fn exit_by(verdict: Fitness) -> Result<()> {
    match verdict {
        Fitness::Pass => Ok(()),
        Fitness::Unchecked => anyhow::bail!(Exit(3)),
        Fitness::Fail => anyhow::bail!(Exit(4)),
    }
}

impl Accept {
    pub async fn run(self) -> Result<()> {
        let chosen = self.runs.choose([]).await?;
        let criteria = self
            .judging
            .criteria(self.unit, self.expect.iter().flat_map(|list| hostlist::expand(list)).collect());
        anyhow::ensure!(!chosen.runs.is_empty(), "there are no such runs in {}", chosen.results);
        let results = chosen.whole().await?;
        let mut cluster = accept(&Vec::from_iter(&results), &criteria).map_err(anyhow::Error::msg)?;
        cluster.left_out.extend(
            chosen
                .unreadable
                .iter()
                .map(|id| format!("{id} cannot be read, and may belong to the selection")),
        );
        cluster.verdict = cluster.worst();
        print(&if self.json { pretty_json(&cluster) } else { acceptance::text(&cluster) })?;
        let subject = format!("{} in {}", self.runs.title().unwrap_or("runs"), chosen.results);
        self.judging.write_document(&cluster, &subject)?;
        exit_by(cluster.verdict)
    }
}
