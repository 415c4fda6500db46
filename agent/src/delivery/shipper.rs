//! Streams a backlog to a collector, for as long as that takes.

use super::Link;
use super::spool::Backlog;
use crate::user::{self, Topic};
use anyhow::bail;
use std::collections::VecDeque;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, interval, sleep, timeout};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::codec::CompressionEncoding;
use tonic::transport::Channel;
use tonic::{Code, Status};
use trainmeter_proto::collector_client::CollectorClient;
use trainmeter_proto::{Batch, DeriveRequest, now_unix_ns};

const SEND_INTERVAL: Duration = Duration::from_secs(1);
const MOST_BATCHES_IN_FLIGHT: usize = 32;
/// A collector that answers pings but stores nothing is given up after this.
const ACK_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// While the job's exit waits for us.
const LONGEST_FINAL_BACKOFF: Duration = Duration::from_millis(500);
/// A collector that has worked is allowed a restart without a warning.
const OUTAGE_WORTH_A_WARNING: Duration = Duration::from_secs(30);
const LARGEST_RESULT_BYTES: usize = 64 << 20;

pub struct Shipper {
    backlog: Arc<Backlog>,
    client: CollectorClient<Channel>,
    label: String,
    run_id: Option<String>,
    last_ack: Option<Instant>,
    last_error: Option<String>,
}

impl Shipper {
    pub fn new(backlog: Arc<Backlog>, link: Link) -> Self {
        let mut client = CollectorClient::new(link.channel).max_decoding_message_size(LARGEST_RESULT_BYTES);
        if link.remote {
            client = client.send_compressed(CompressionEncoding::Zstd);
        }
        Self { backlog, client, label: link.label, run_id: None, last_ack: None, last_error: None }
    }

    /// Returns the run's summary once the backlog is closed and stored.
    /// Fails only if the collector will never take it.
    pub async fn deliver(&mut self) -> anyhow::Result<String> {
        let mut backoff = FIRST_BACKOFF;
        loop {
            let last_ack = self.last_ack;
            let status = match self.try_once().await {
                Ok(summary) => return Ok(summary),
                Err(status) => status,
            };
            self.last_error = Some(root_cause(&status));
            if status.code() == Code::InvalidArgument {
                bail!("{} refused this run: {}", self.label, status.message());
            }
            if self.last_ack.is_none_or(|at| at.elapsed() > OUTAGE_WORTH_A_WARNING) {
                let message = format!("{}; there is no result until that works", self.trouble());
                user::warn_once(Topic::Delivery, &message);
            }
            backoff = match self.backlog.is_closed() {
                _ if self.last_ack != last_ack => FIRST_BACKOFF,
                true => (backoff * 2).min(LONGEST_FINAL_BACKOFF),
                false => (backoff * 2).min(LONGEST_BACKOFF),
            };
            // Jitter keeps a thousand agents from coming back at once.
            let pause = backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
            tokio::select! {
                () = sleep(pause) => {}
                () = self.backlog.urgent.notified() => {}
            }
        }
    }

    /// Why delivery has not finished.
    pub fn trouble(&self) -> String {
        let cause = self.last_error.as_deref().unwrap_or("no answer in time");
        match &self.run_id {
            Some(id) if self.backlog.is_delivered() => format!(
                "the records are in {}, but their result is not ready ({cause}); `trainmeter show {id}` derives it",
                self.label
            ),
            _ => format!("cannot deliver to {} ({cause})", self.label),
        }
    }

    async fn try_once(&mut self) -> Result<String, Status> {
        if !self.backlog.is_delivered() {
            self.stream().await?;
        }
        self.backlog.remove();
        let Some(run_id) = self.run_id.clone() else {
            return Ok("the spool held no whole record".into());
        };
        let response = self.client.derive(DeriveRequest { run_id }).await?;
        Ok(response.into_inner().summary)
    }

    async fn stream(&mut self) -> Result<(), Status> {
        self.backlog.rewind();
        let (batches, outgoing) = mpsc::channel(1);
        // Stamped as late as possible, since the collector reads our clock from it.
        let outgoing =
            ReceiverStream::new(outgoing).map(|batch| Batch { sent_unix_ns: now_unix_ns(), ..batch });
        let too_slow = || Status::deadline_exceeded("no answer in time");
        let opened = timeout(ACK_TIMEOUT, self.client.stream(outgoing)).await;
        let mut acks = opened.map_err(|_| too_slow())??.into_inner();

        let mut in_flight = VecDeque::new();
        let mut ticks = interval(SEND_INTERVAL);
        let mut due = true;
        while !self.backlog.is_delivered() {
            tokio::select! {
                permit = batches.reserve(), if due && in_flight.len() < MOST_BATCHES_IN_FLIGHT => {
                    match (permit, self.backlog.next_batch()) {
                        (Ok(permit), Some((batch, receipt))) => {
                            permit.send(batch);
                            in_flight.push_back((receipt, Instant::now()));
                        }
                        // If the stream has ended, the acks will say why.
                        _ => due = false,
                    }
                }
                ack = acks.message() => {
                    let ack = ack?.ok_or_else(|| Status::unavailable("it ended the stream"))?;
                    if let Some((receipt, _)) = in_flight.pop_front() {
                        self.backlog.acknowledge(receipt);
                    }
                    if !ack.warning.is_empty() {
                        user::warn_once(Topic::Identity, &ack.warning);
                    }
                    self.backlog.paused.store(ack.pause, Ordering::Relaxed);
                    self.run_id = Some(ack.run_id);
                    (self.last_ack, self.last_error) = (Some(Instant::now()), None);
                }
                () = self.backlog.urgent.notified() => due = true,
                _ = ticks.tick() => {
                    due = true;
                    if in_flight.front().is_some_and(|(_, sent)| sent.elapsed() > ACK_TIMEOUT) {
                        return Err(too_slow());
                    }
                }
            }
        }
        Ok(())
    }
}

/// "Connection refused", not "transport error".
fn root_cause(status: &Status) -> String {
    let causes = std::iter::successors(status.source(), |&error| error.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}
