//! Streams a backlog to a collector, for as long as that takes.

use super::Link;
use super::backlog::{Backlog, Receipt};
use crate::user::{self, Topic};
use anyhow::bail;
use prost::Message;
use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codec::CompressionEncoding;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Channel;
use tonic::{Code, Request, Status, Streaming};
use trainmeter_model::errors::{cause, causes};
use trainmeter_proto::collector_client::CollectorClient;
use trainmeter_proto::{Ack, Batch, DeriveRequest, now_unix_ns};

const SEND_INTERVAL: Duration = Duration::from_secs(1);
/// Another process cannot wake us when its job ends.
const FOREIGN_SEND_INTERVAL: Duration = Duration::from_millis(200);
const LARGEST_BATCH_BYTES: u64 = 1 << 20;
/// If even this is too large, the answer cannot have been about size.
const SMALLEST_BATCH_BYTES: u64 = 16 << 10;
const MOST_BATCHES_IN_FLIGHT: usize = 32;
/// What may be in flight after a proxy has cut a stream for its length, as nginx does at 1 MiB.
const SMALLEST_WINDOW_BYTES: u64 = 128 << 10;
/// A token may just have been renewed, here or at the collector.
const RENEWAL_GRACE: Duration = Duration::from_secs(2);
/// A collector that answers pings but stores nothing is given up after this.
const ACK_TIMEOUT: Duration = Duration::from_secs(60);
const KNOCK_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// While the job's exit waits for us.
const LONGEST_FINAL_BACKOFF: Duration = Duration::from_millis(500);
/// A collector that has worked is allowed a restart without a warning.
const OUTAGE_WORTH_A_WARNING: Duration = Duration::from_secs(30);

pub struct Shipper {
    backlog: Arc<Backlog>,
    link: Link,
    /// How long one outage may last.
    patience: Duration,
    turn: usize,
    /// Whether to keep trying after a refusal, as a sidecar does, since it has nothing else to do.
    outlasts_refusals: bool,
    batch_bytes: u64,
    window_bytes: u64,
    /// The backlog's ending has been stored out of turn.
    has_ending: bool,
    in_flight: VecDeque<Sent>,
    shipping_lock: Option<File>,
    run_id: Option<String>,
    last_ack: Option<Instant>,
    last_error: Option<String>,
}

struct Sent {
    /// None for a batch that was sent out of turn.
    receipt: Option<Receipt>,
    at: Instant,
    records: usize,
    bytes: u64,
}

/// Pauses that grow.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(FIRST_BACKOFF)
    }
}

impl Backoff {
    /// Cut short by the end of the backlog's job.
    pub async fn wait(&mut self, backlog: Option<&Backlog>) {
        let running = backlog.filter(|backlog| !backlog.has_ended());
        let longest = if running.is_some() { LONGEST_BACKOFF } else { LONGEST_FINAL_BACKOFF };
        let ends = async {
            let Some(backlog) = running else { return std::future::pending().await };
            while !backlog.has_ended() {
                let _ = timeout(SEND_INTERVAL, backlog.urgent.notified()).await;
                backlog.refresh();
            }
        };
        // Jitter keeps a thousand agents from coming back at once.
        tokio::select! {
            () = sleep(self.0.min(longest).mul_f64(0.5 + fastrand::f64() / 2.0)) => {}
            () = ends => {}
        }
        self.0 = longest.min(self.0 * 2);
    }
}

struct Connection(CollectorClient<Channel>, Option<AsciiMetadataValue>);

impl Connection {
    fn open(link: &Link, turn: usize) -> Result<Self, Status> {
        let (channel, authorization) =
            link.open(turn).map_err(|error| Status::unauthenticated(format!("{error:#}")))?;
        let mut client = CollectorClient::new(channel);
        if matches!(link, Link::Remote(..)) {
            client = client.send_compressed(CompressionEncoding::Zstd);
        }
        Ok(Self(client, authorization))
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(authorization) = &self.1 {
            request.metadata_mut().insert("authorization", authorization.clone());
        }
        request
    }
}

fn too_slow<T>(_: T) -> Status {
    Status::deadline_exceeded("no answer in time")
}

/// Opens a stream and sends nothing.
pub async fn knock(link: &Link) -> anyhow::Result<()> {
    let knocked = async {
        let mut connection = Connection::open(link, 0)?;
        let request = connection.request(tokio_stream::empty());
        timeout(KNOCK_TIMEOUT, connection.0.stream(request)).await.map_err(too_slow)?
    };
    knocked.await.map(drop).map_err(|status| anyhow::anyhow!(root_cause(&status)))
}

impl Shipper {
    pub fn new(backlog: Arc<Backlog>, link: Link, patience: Duration) -> Self {
        Self {
            backlog,
            turn: crate::process::random_id() as usize % link.replicas(),
            link,
            patience,
            outlasts_refusals: false,
            batch_bytes: LARGEST_BATCH_BYTES,
            window_bytes: u64::MAX,
            has_ending: false,
            in_flight: VecDeque::new(),
            shipping_lock: None,
            run_id: None,
            last_ack: None,
            last_error: None,
        }
    }

    pub fn outlasting_refusals(self, outlasts_refusals: bool) -> Self {
        Self { outlasts_refusals, ..self }
    }

    /// Returns the run's summary once the backlog is closed and stored.
    pub async fn deliver(&mut self) -> anyhow::Result<String> {
        let (mut backoff, mut failures, mut failing_since) = (Backoff::default(), 0, Instant::now());
        let mut shut_out_since = None;
        loop {
            let last_ack = self.last_ack;
            let status = match self.try_once().await {
                Ok(summary) => return Ok(summary),
                Err(status) => status,
            };
            (self.shipping_lock, self.last_error) = (None, Some(root_cause(&status)));
            if self.last_ack != last_ack {
                (backoff, failures, failing_since, shut_out_since) =
                    (Backoff::default(), 0, Instant::now(), None);
            }
            match status.code() {
                Code::OutOfRange | Code::ResourceExhausted if self.send_less() => continue,
                Code::InvalidArgument => bail!("{} refused this run: {}", self.link, status.message()),
                _ => (failures, self.turn) = (failures + 1, self.turn + 1),
            }
            let in_flight_bytes = self.in_flight_bytes();
            if in_flight_bytes > 2 * SMALLEST_WINDOW_BYTES
                && (status.code() != Code::Unavailable || self.in_flight.len() > 2)
            {
                self.window_bytes =
                    (in_flight_bytes / 2).min(self.window_bytes / 2).max(SMALLEST_WINDOW_BYTES);
            }
            let all_have_failed = failures >= self.link.replicas();
            let is_refused = matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied);
            // A better token may come while the job runs, but its exit does not wait long for one.
            shut_out_since = (is_refused && self.backlog.is_closed() && !self.outlasts_refusals)
                .then(|| shut_out_since.unwrap_or_else(Instant::now));
            let is_shut_out = shut_out_since.is_some_and(|since| since.elapsed() > RENEWAL_GRACE);
            if failing_since.elapsed() >= self.patience || (is_shut_out && all_have_failed) {
                bail!(self.trouble());
            }
            if all_have_failed && self.last_ack.is_none_or(|at| at.elapsed() > OUTAGE_WORTH_A_WARNING) {
                let message = format!("{}; there is no result until that works", self.trouble());
                user::warn_once(Topic::Delivery, &message);
            }
            backoff.wait(Some(&self.backlog)).await;
        }
    }

    fn in_flight_bytes(&self) -> u64 {
        self.in_flight.iter().map(|sent| sent.bytes).sum()
    }

    /// After a batch was too large for the collector or a proxy. Returns whether there is less to try.
    fn send_less(&mut self) -> bool {
        let Some(refused) = self.in_flight.pop_front().filter(|sent| sent.bytes > SMALLEST_BATCH_BYTES)
        else {
            return false;
        };
        match (refused.receipt, refused.records) {
            (None, _) => self.has_ending = true,
            // The hole in the sequence becomes a gap.
            (Some(receipt), 1) => self.backlog.acknowledge(receipt),
            _ => self.batch_bytes = refused.bytes / 2,
        }
        true
    }

    /// Why delivery has not finished.
    pub fn trouble(&self) -> String {
        let cause = self.last_error.as_deref().unwrap_or("no answer in time");
        match &self.run_id {
            Some(id) if self.backlog.is_delivered() => format!(
                "the records are in {}, but their result is not ready ({cause}); `trainmeter show {id}` derives it",
                self.link
            ),
            _ => format!("cannot deliver to {} ({cause})", self.link),
        }
    }

    async fn try_once(&mut self) -> Result<String, Status> {
        self.in_flight.clear();
        self.backlog.rewind();
        let mut connection = Connection::open(&self.link, self.turn)?;
        if !self.backlog.is_delivered() {
            self.stream(&mut connection).await?;
        }
        self.backlog.remove_segments();
        let Some(run_id) = self.run_id.clone() else {
            return Ok("the spool held no whole record".into());
        };
        let request = connection.request(DeriveRequest { run_id, summary_only: true });
        let response = timeout(self.patience, connection.0.derive(request)).await.map_err(too_slow)??;
        let response = response.into_inner();
        if !response.warning.is_empty() {
            user::warn_once(Topic::Webhook, &response.warning);
        }
        Ok(response.summary)
    }

    async fn stream(&mut self, connection: &mut Connection) -> Result<(), Status> {
        let (batches, outgoing) = mpsc::channel(1);
        // Stamped as late as possible, since the collector reads our clock from it.
        let outgoing =
            ReceiverStream::new(outgoing).map(|batch| Batch { sent_unix_ns: now_unix_ns(), ..batch });
        let (request, ack_timeout) = (connection.request(outgoing), ACK_TIMEOUT.min(self.patience));
        // Some proxies send no response headers until the first batch has come, so sending does not wait for them.
        let mut call = std::pin::pin!(connection.0.stream(request));
        let mut acks: Option<Streaming<Ack>> = None;
        let (mut out_of_turn, mut ending_is_sent) = (VecDeque::new(), self.has_ending);

        let is_foreign = self.backlog.is_foreign();
        let mut ticks = interval(if is_foreign { FOREIGN_SEND_INTERVAL } else { SEND_INTERVAL });
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut due = true;
        while !self.backlog.is_delivered() {
            let has_room =
                self.in_flight.len() < MOST_BATCHES_IN_FLIGHT && self.in_flight_bytes() < self.window_bytes;
            tokio::select! {
                            permit = batches.reserve(), if due && has_room => {
                                if !ending_is_sent {
                                    out_of_turn.extend(self.backlog.ending());
                                    ending_is_sent = !out_of_turn.is_empty();
                                }
                                let mut next = || match out_of_turn.pop_front() {
                                    Some(batch) => Some((batch, None)),
                                    None => self.backlog.next_batch(self.batch_bytes.min(self.window_bytes)).map(|(batch, receipt)| (batch, Some(receipt))),
                                };
                                // If the stream has ended, the acks will say why.
                                match permit.ok().and_then(|permit| Some((permit, next()?))) {
                                    Some((permit, (batch, receipt))) => {
                                        let (records, bytes) = (batch.records.len(), batch.encoded_len() as u64);
                                        self.in_flight.push_back(Sent { receipt, at: Instant::now(), records, bytes });
                                        permit.send(batch);
                                    }
                                    None => due = false,
                                }
                            }
                            ack = async { match &mut acks {
                                Some(acks) => acks.message().await,
                                None => acks.insert(call.as_mut().await?.into_inner()).message().await,
                            } } => {
                                let ack = ack?.ok_or_else(|| Status::unavailable("it ended the stream"))?;
                                match self.in_flight.pop_front().map(|sent| sent.receipt) {
                                    Some(Some(receipt)) => self.backlog.acknowledge(receipt),
                                    _ => self.has_ending = out_of_turn.is_empty() && self.in_flight.iter().all(|sent| sent.receipt.is_some()),
                                }
                                self.window_bytes = self.window_bytes.saturating_add(self.window_bytes / 2);
            // Another shipper may have sent the attempt's start before.
                                if !ack.warning.is_empty() && !is_foreign {
                                    user::warn_once(Topic::Identity, &ack.warning);
                                }
                                self.shipping_lock = self.shipping_lock.take().or_else(|| self.backlog.folder.begin_shipping());
                                self.backlog.set_paused(ack.pause);
                                (self.run_id, self.last_ack, self.last_error) = (Some(ack.run_id), Some(Instant::now()), None);
                            }
                            () = self.backlog.urgent.notified() => due = true,
                            _ = ticks.tick() => {
                                self.backlog.refresh();
                                due = true;
                                if self.in_flight.front().is_some_and(|sent| sent.at.elapsed() > ack_timeout) {
                                    return Err(too_slow(()));
                                }
                            }
                        }
        }
        Ok(())
    }
}

/// "Connection refused", not "transport error".
fn root_cause(status: &Status) -> String {
    let is_broken_pipe = |error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe;
    let is_not_http2 = |error: &h2::Error| {
        error.reason() == Some(h2::Reason::FRAME_SIZE_ERROR) || error.get_io().is_some_and(is_broken_pipe)
    };
    let advice = match cause::<rustls::Error>(status) {
        Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
            "; --ca-file names the certificate of a private authority"
        }
        Some(rustls::Error::InvalidMessage(_)) => {
            "; if the collector has no TLS, its URL starts with http://"
        }
        None if cause(status).is_some_and(is_not_http2) || cause(status).is_some_and(is_broken_pipe) => {
            "; if the collector has TLS, its URL starts with https://"
        }
        _ => "",
    };
    causes(status).skip(1).last().map_or_else(|| status.message().to_owned(), ToString::to_string) + advice
}
