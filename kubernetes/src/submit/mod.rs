//! Runs a plan's jobs in a cluster: creates them, follows them, gathers their results and removes them.

mod afterwards;
mod follow;
mod prepare;
mod report;
mod schedule;
mod trial_jobs;
mod trials;

pub use prepare::prepare;
pub use schedule::run;
pub use trials::{TrialFlags, try_each_kind};

use crate::cluster::{Chart, Cluster};
use crate::registry::Registries;
use anyhow::Result;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use trainmeter_agent::cli;
use trainmeter_agent::delivery::CollectorUrl;
use trainmeter_analysis::accept::ClusterVerdict;
use trainmeter_collector::reader::RunReader;
use trainmeter_model::RunResult;
use trainmeter_store::backend::{Location, Store};

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Launching")]
pub struct LaunchFlags {
    /// The longest that a job may take once it is admitted [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = cli::duration)]
    timeout: Option<Duration>,
    /// The longest that a job may be stuck, as with no node that has room for a pod
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = cli::duration)]
    stuck_timeout: Duration,
    /// Leave the jobs in the cluster when they have ended
    #[arg(long)]
    keep: bool,
    /// Create the jobs, print their runs' ids, and do not wait
    #[arg(long)]
    pub detach: bool,
    /// Print the manifests; no cluster is needed
    #[arg(long, conflicts_with = "detach")]
    pub dry_run: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Also copy each run to this store
    #[arg(long, value_name = "STORE")]
    pub archive_to: Option<Location>,
    /// A collector of your own, as pods reach it, in place of the chart's; --store or --server says where its results are
    #[arg(long, value_name = "URL")]
    pub collector: Option<CollectorUrl>,
    /// The agent's image [default: the chart's]
    #[arg(long, value_name = "IMAGE", env = "TRAINMETER_IMAGE")]
    agent_image: Option<String>,
    /// Those that the agent's image is built for, such as amd64,arm64 [default: the chart's, or this machine's]
    #[arg(long, value_name = "NAMES", env = "TRAINMETER_ARCHITECTURES", value_delimiter = ',')]
    architectures: Vec<String>,
    #[command(flatten)]
    registries: Registries,
}

/// The cluster, and the namespace that the jobs go to.
pub struct Site {
    pub cluster: Arc<Cluster>,
    pub namespace: String,
    pub chart: Option<Arc<Chart>>,
    pub results: Arc<dyn RunReader>,
    pub archive: Option<Store>,
}

/// From runs, the nodes that they should be of, and their selection, it makes the verdict and its document.
type Accept<'a> = dyn Fn(&[&RunResult], Vec<String>, &str) -> Result<ClusterVerdict> + 'a;

/// What the command that runs the jobs provides.
pub struct Terminal<'a> {
    pub accept: &'a Accept<'a>,
    pub print: fn(&str) -> Result<()>,
    /// Starts to listen for Ctrl-C, at which its value becomes true.
    pub interruption: fn() -> Result<watch::Receiver<bool>>,
}

#[derive(Debug, thiserror::Error)]
#[error("it was interrupted")]
pub struct Interrupted;
