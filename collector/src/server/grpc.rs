//! The gRPC face of a [`Collector`].

use crate::access::{self, Authenticators, Caller, Peer, Refusal};
use crate::ingest::Collector;
use crate::jobs::{Jobs, PodLookup, Verdicts, Witness};
use futures::future::{self, BoxFuture};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use tonic::codec::CompressionEncoding::{Gzip, Zstd};
use tonic::{Request, Response, Status, Streaming};
use trainmeter_model::text;
use trainmeter_proto::collector_server::{self, CollectorServer};
use trainmeter_proto::{Ack, Batch, DeriveRequest, DeriveResponse, StoredBatch, limits};

const MOST_UNACKNOWLEDGED: usize = 64;

#[derive(Clone)]
pub struct GrpcService {
    collector: Arc<Collector>,
    gate: Authenticators,
    jobs: Option<Arc<dyn Jobs>>,
    verdicts: Option<Arc<Verdicts>>,
    /// Whether only callers of this process's own user are let in.
    is_local: bool,
}

impl GrpcService {
    async fn admit(&self, peer: Option<&Peer>, authorization: Option<&[u8]>) -> Result<Caller, Refusal> {
        if self.is_local {
            peer.cloned().unwrap_or_default().check_is_own_user().await?;
        }
        self.gate.admit(authorization).await
    }
}

pub fn service(
    collector: Arc<Collector>,
    gate: Authenticators,
    jobs: Option<Arc<dyn Jobs>>,
    is_local: bool,
) -> CollectorServer<GrpcService> {
    let verdicts = jobs.clone().map(|jobs| Arc::new(Verdicts::new(collector.clone(), jobs)));
    let server = CollectorServer::new(GrpcService { collector, gate, jobs, verdicts, is_local });
    server.accept_compressed(Zstd).accept_compressed(Gzip).max_decoding_message_size(limits::MESSAGE_BYTES)
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::Unauthenticated(_) => Self::unauthenticated,
            Refusal::Forbidden(_) => Self::permission_denied,
            Refusal::NotFound(_) => Self::not_found,
            Refusal::Invalid(_) => Self::invalid_argument,
            Refusal::Unavailable(_) => Self::unavailable,
        };
        status(refusal.to_string())
    }
}

fn authorization<T>(request: &Request<T>) -> Option<Vec<u8>> {
    request.metadata().get("authorization").map(|value| value.as_bytes().into())
}

/// One agent's stream.
struct Session {
    service: GrpcService,
    batches: Streaming<Batch>,
    authorization: Option<Vec<u8>>,
    caller: Caller,
    admitted: Instant,
    pod_lookup: PodLookup,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.service.collector.health.streams.fetch_sub(1, Relaxed);
    }
}

impl Session {
    /// Queues the next batch, and returns the wait for its acknowledgement.
    async fn next(&mut self) -> Result<Option<BoxFuture<'static, Result<Ack, Status>>>, Status> {
        let GrpcService { collector, gate, jobs, verdicts, .. } = &self.service;
        let batch = tokio::select! {
            biased;
            () = collector.closed() => None,
            batch = self.batches.message() => batch?,
        };
        let Some(mut stored) = batch.map(StoredBatch::of) else {
            return Ok(None);
        };
        // A stream lasts for weeks, and its token may have been withdrawn.
        if self.admitted.elapsed() > collector.settings.lease / 2 {
            (self.caller, self.admitted) = (gate.admit(self.authorization.as_deref()).await?, Instant::now());
        }
        if let Some((jobs, batch)) = jobs.as_deref().zip(stored.batch.as_mut()) {
            stored.observed = self.pod_lookup.about(jobs, batch, &self.caller).await?;
        }
        if let Some(ahead_ns) = collector.settings.store_clock_ahead_ns {
            stored.observed.get_or_insert_default().store_clock_ahead_ns = Some(ahead_ns);
        }
        let witness = verdicts.clone().and_then(|verdicts| {
            Some(Box::new((
                verdicts,
                Witness::of(stored.batch.as_ref()?, &self.caller, &self.pod_lookup.owner_uid)?,
            )))
        });
        let note = |ack: &Ack| witness.into_iter().for_each(|both| both.0.note(&ack.run_id, both.1));
        let committed = collector.submit(stored, &self.caller).await?.inspect_ok(note);
        Ok(Some(committed.map_err(|error| Refusal::from(error).into()).boxed()))
    }
}

#[tonic::async_trait]
impl collector_server::Collector for GrpcService {
    type StreamStream = BoxStream<'static, Result<Ack, Status>>;

    async fn stream(
        &self,
        request: Request<Streaming<Batch>>,
    ) -> Result<Response<Self::StreamStream>, Status> {
        let authorization = authorization(&request);
        let health = &self.collector.health;
        let caller = self
            .admit(request.extensions().get(), authorization.as_deref())
            .await
            .inspect_err(|_| _ = health.refusals.fetch_add(1, Relaxed))?;
        health.streams.fetch_add(1, Relaxed);
        let session = Session {
            service: self.clone(),
            batches: request.into_inner(),
            authorization,
            caller,
            admitted: Instant::now(),
            pod_lookup: PodLookup::default(),
        };
        // An error waits its turn, so that the agent knows which batch it is about.
        let answers = stream::unfold(Some(session), async |session| {
            let mut session = session?;
            Some(match session.next().await.transpose()? {
                Ok(committed) => (committed, Some(session)),
                Err(status) => {
                    session.service.collector.health.refusals.fetch_add(1, Relaxed);
                    (future::err(status).boxed(), None)
                }
            })
        });
        Ok(Response::new(answers.buffered(MOST_UNACKNOWLEDGED).boxed()))
    }

    async fn derive(&self, request: Request<DeriveRequest>) -> Result<Response<DeriveResponse>, Status> {
        let caller = self.admit(request.extensions().get(), authorization(&request).as_deref()).await?;
        let (collector, DeriveRequest { run_id, summary_only }) = (&self.collector, request.into_inner());
        access::check_reader(&collector.store, &run_id, &caller).await?;
        let derive = async {
            let (summary, result_json) = match summary_only {
                true => (collector.summary(&run_id).await?, String::new()),
                false => {
                    (collector.derive(&run_id).await?, text::pretty_json(&collector.written(&run_id).await?))
                }
            };
            anyhow::Ok(DeriveResponse {
                result_json,
                summary,
                warning: collector.settle().await.unwrap_or_default(),
            })
        };
        let derived = derive.await;
        Ok(Response::new(derived.map_err(Refusal::from)?))
    }
}
