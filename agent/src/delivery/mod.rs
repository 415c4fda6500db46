//! Gets records to a collector: the spool numbers and keeps them, and the
//! shipper sends them until they are acknowledged.

mod link;
mod segment;
mod shipper;
mod spool;

pub use link::{CollectorUrl, Link};
pub(crate) use shipper::Shipper;
pub(crate) use spool::Spool;

use crate::{cli, user};
use anyhow::{Context, bail};
use spool::Backlog;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};
use tokio::runtime::Runtime;

#[derive(clap::Args)]
pub struct ShipOptions {
    /// The folder that the run's last message named, or a folder of such folders
    #[arg(long, value_name = "DIR", env = "TRAINMETER_SPOOL")]
    pub spool: PathBuf,
    /// How long to keep trying
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = cli::duration)]
    pub timeout: Duration,
}

/// The same few threads on a laptop as on a 192-core node.
pub(crate) fn runtime() -> io::Result<Runtime> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.max_blocking_threads(4).enable_all().build()
}

/// Delivers the spools that ended runs left behind.
pub fn ship(
    options: &ShipOptions,
    connect: impl AsyncFnOnce() -> anyhow::Result<Link>,
) -> anyhow::Result<()> {
    let root = &options.spool;
    let entries = fs::read_dir(root).with_context(|| format!("cannot read {}", root.display()))?;
    let inner = entries.flatten().filter(|entry| {
        let name = entry.file_name();
        name.to_string_lossy().starts_with(spool::FOLDER_PREFIX)
    });
    let mut folders: Vec<_> = inner.map(|entry| entry.path()).collect();
    folders.push(root.clone());
    let backlogs: Vec<_> = folders.iter().filter_map(|folder| Backlog::left_in(folder)).collect();
    if backlogs.is_empty() {
        user::say(&format!("nothing to deliver in {}", root.display()));
        return Ok(());
    }

    let runtime = runtime()?;
    let outcome = runtime.block_on(async {
        let link = connect().await?;
        for backlog in backlogs {
            let mut shipper = Shipper::new(Arc::new(backlog), link.clone());
            match tokio::time::timeout(options.timeout, shipper.deliver()).await {
                Ok(summary) => user::say(&summary?),
                Err(_) => bail!("{}; the spool is unchanged", shipper.trouble()),
            }
        }
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}
