//! Sees the recorder's records delivered, by itself or by a sidecar, and says how that went.

use crate::delivery::{Link, Shipper, Spool};
use crate::user::{self, Topic};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout_at};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A sidecar that has not reached a collector this long after the job's end is not waited for.
const SIDECAR_GRACE: Duration = Duration::from_secs(1);

/// Returns the run's summary. The deadline comes when the job has ended.
pub async fn deliver(
    spool: &Spool,
    connect: impl AsyncFnOnce() -> anyhow::Result<Link>,
    deadline: oneshot::Receiver<Instant>,
) -> Option<String> {
    let out_of_time = async {
        let deadline = deadline.await.unwrap_or_else(|_| Instant::now());
        tokio::time::sleep_until(deadline.into()).await;
    };
    let mut shipper = None;
    let work = async {
        let link = connect().await?;
        shipper.insert(Shipper::new(spool.backlog.clone(), link, Duration::MAX)).deliver().await
    };
    let outcome = tokio::select! {
        outcome = work => Some(outcome),
        () = out_of_time => None,
    };
    let trouble = match (outcome, shipper) {
        (Some(Ok(summary)), _) => return Some(summary),
        (Some(Err(error)), _) => format!("{error:#}; this run gets no result until that is fixed"),
        (None, Some(shipper)) => shipper.trouble(),
        (None, None) => "the store did not answer in time".into(),
    };
    user::warn_once(Topic::Delivery, &trouble);
    None
}

/// The same, when `ship --follow` does the work.
pub async fn await_sidecar(spool: &Spool, deadline: oneshot::Receiver<Instant>) -> Option<String> {
    let (deadline, folder) = (deadline.await.ok()?, &spool.backlog.folder);
    let summary = async {
        let mut seen_at = Instant::now();
        loop {
            if !spool.backlog.is_closed() || !spool.hand_over() || folder.is_being_shipped() {
                seen_at = Instant::now();
            }
            match folder.summary() {
                None if seen_at.elapsed() < SIDECAR_GRACE => sleep(POLL_INTERVAL).await,
                summary => return summary,
            }
        }
    };
    timeout_at(deadline.into(), summary).await.ok().flatten()
}

pub fn say_what_is_left(spool: &Spool, has_sidecar: bool) {
    let folder = spool.backlog.folder.0.display();
    user::say(&match has_sidecar {
        true if spool.hand_over() => format!("the records wait in {folder} for the sidecar to deliver them"),
        false if spool.backlog.is_delivered() => return,
        false if spool.backlog.keeps_records() => {
            format!(
                "the records are kept; deliver them with `trainmeter ship --spool {folder}` and --store or --collector"
            )
        }
        _ => "the records that were not delivered are lost".into(),
    });
}

/// Kubernetes shows it in the container's status. A message of the job's own is left as it is.
pub fn leave_termination_message(path: &str, summary: Option<&str>) {
    // The headline and the first rate. A pod's containers share 12 KB.
    let lines = summary.unwrap_or("no result had come back when the job ended").lines().take(2);
    let message =
        Vec::from_iter(lines.map(|line| Vec::from_iter(line.split_whitespace()).join(" "))).join("; ");
    if std::fs::metadata(path).is_ok_and(|file| file.len() == 0) {
        let _ = std::fs::write(path, format!("trainmeter: {message:.500}"));
    }
}
