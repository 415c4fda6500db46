//! The `ship` command: delivers spools that other processes write or have left behind.

use super::backlog::Backlog;
use super::folder::Folder;
use super::{Link, Shipper, runtime};
use crate::{cli, user};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A shipper that has just been killed holds its lock a moment longer.
const TIME_TO_DIE: Duration = Duration::from_secs(1);
/// A sidecar tries a refused spool again this rarely, in case the collector or the token has changed.
const REFUSAL_PAUSE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct ShipOptions {
    /// The folder that the run's last message named, or a folder of such folders
    #[arg(long, value_name = "DIR", env = "TRAINMETER_SPOOL")]
    pub spool: PathBuf,
    /// How long an outage may last; with --follow, how long to go on after SIGTERM
    #[arg(long, value_name = "DURATION", value_parser = cli::duration)]
    #[arg(default_value = "5m", default_value_if("follow", "true", "25s"))]
    pub timeout: Duration,
    /// Wait for new spools and never give up, as a sidecar does
    #[arg(long)]
    pub follow: bool,
}

pub fn ship(options: &ShipOptions, connect: impl AsyncFnOnce() -> Result<Link>) -> Result<()> {
    let runtime = runtime()?;
    let outcome = runtime.block_on(async {
        match options.follow {
            true => follow(options, connect().await?).await,
            false => drain(options, connect).await,
        }
    });
    runtime.shutdown_background();
    outcome
}

async fn deliver(folder: Folder, link: Link, patience: Duration) -> Result<()> {
    let path = folder.0.display();
    ensure!(
        !folder.has_newer_format(),
        "{path} was written by a newer trainmeter; ship it with that version"
    );
    let backlog = Arc::new(Backlog::open(folder.clone(), true));
    let mut shipper = Shipper::new(backlog.clone(), link, patience);
    let summary = shipper.deliver().await;
    let summary = summary.with_context(|| match backlog.is_delivered() {
        true => format!("{path} is delivered"),
        false => format!("{path} is kept"),
    })?;
    user::say(&summary);
    folder.leave_summary(&summary);
    let unreadable = backlog.unreadable();
    ensure!(unreadable.is_empty(), "left behind, and a gap in the result: {}", unreadable.join("; "));
    while folder.has_writer() {
        sleep(POLL_INTERVAL).await;
    }
    folder.remove();
    Ok(())
}

async fn drain(options: &ShipOptions, connect: impl AsyncFnOnce() -> Result<Link>) -> Result<()> {
    let root = options.spool.display();
    let mut folders = Folder::all_in(&options.spool).with_context(|| format!("cannot read {root}"))?;
    folders.retain(|folder| !folder.segments().is_empty() || folder.has_newer_format());
    if folders.iter().any(Folder::is_being_shipped) {
        sleep(TIME_TO_DIE).await;
    }
    for folder in folders.extract_if(.., |folder| folder.is_being_shipped()) {
        user::say(&format!("{} is being delivered by another process", folder.0.display()));
    }
    if folders.is_empty() {
        user::say(&format!("nothing to deliver in {root}"));
        return Ok(());
    }
    let (link, mut deliveries, count) = (connect().await?, JoinSet::new(), folders.len());
    for folder in folders {
        if folder.has_writer() {
            user::say(&format!("the job of {} still runs; delivering until it ends", folder.0.display()));
        }
        deliveries.spawn(deliver(folder, link.clone(), options.timeout));
    }
    let mut errors = Vec::from_iter(deliveries.join_all().await.into_iter().filter_map(Result::err));
    if count == 1 {
        return errors.pop().map_or(Ok(()), Err);
    }
    errors.iter().for_each(|error| user::say(&format!("{error:#}")));
    ensure!(errors.is_empty(), "{} of {count} spools are not fully delivered", errors.len());
    Ok(())
}

/// Ends only when told to, and never with an error: a sidecar's restarts count against its job.
async fn follow(options: &ShipOptions, link: Link) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut deliveries: BTreeMap<Folder, (JoinHandle<()>, Instant)> = BTreeMap::new();
    let mut deadline: Option<Instant> = None;
    loop {
        deliveries.retain(|_, (task, began)| !task.is_finished() || began.elapsed() < REFUSAL_PAUSE);
        for folder in Folder::all_in(&options.spool).unwrap_or_default() {
            if !deliveries.contains_key(&folder)
                && !folder.segments().is_empty()
                && !folder.is_being_shipped()
            {
                let delivery = deliver(folder.clone(), link.clone(), Duration::MAX);
                let task = tokio::spawn(async {
                    delivery.await.unwrap_or_else(|error| user::say(&format!("{error:#}")))
                });
                deliveries.insert(folder, (task, Instant::now()));
            }
        }
        let unfinished = deliveries.iter().filter(|(_, (task, _))| !task.is_finished());
        match (deadline, Vec::from_iter(unfinished.map(|(folder, _)| folder.0.display().to_string()))) {
            (Some(_), left) if left.is_empty() => return Ok(()),
            (Some(deadline), left) if deadline <= Instant::now() => {
                user::say(&format!(
                    "warning: stopping with records not delivered to {link}, in {}",
                    left.join(", ")
                ));
                return Ok(());
            }
            _ => {}
        }
        tokio::select! {
            () = sleep(POLL_INTERVAL) => {}
            _ = terminate.recv() => deadline = deadline.or(Some(Instant::now() + options.timeout)),
            _ = interrupt.recv() => deadline = Some(Instant::now()),
        }
    }
}
