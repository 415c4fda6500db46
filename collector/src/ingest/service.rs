//! The gRPC face of a [`Collector`].

use super::{Collector, check};
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use std::sync::Arc;
use tonic::{Request, Response, Status, Streaming};
use trainmeter_analysis::summary;
use trainmeter_proto::{Ack, Batch, DeriveRequest, DeriveResponse, collector_server, names};

const MOST_UNACKNOWLEDGED: usize = 64;

pub struct Service(Arc<Collector>);

fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

impl Collector {
    pub fn service(self: &Arc<Self>) -> collector_server::CollectorServer<Service> {
        use tonic::codec::CompressionEncoding::{Gzip, Zstd};
        let server = collector_server::CollectorServer::new(Service(self.clone()));
        server.accept_compressed(Zstd).accept_compressed(Gzip)
    }
}

#[tonic::async_trait]
impl collector_server::Collector for Service {
    type StreamStream = BoxStream<'static, Result<Ack, Status>>;

    async fn stream(
        &self,
        request: Request<Streaming<Batch>>,
    ) -> Result<Response<Self::StreamStream>, Status> {
        let (collector, mut closing) = (self.0.clone(), self.0.closing.subscribe());
        let closed = async move { drop(closing.wait_for(|closing| *closing).await) };
        let submit = move |batch: Batch| {
            let collector = collector.clone();
            async move {
                check(&batch).map_err(Status::invalid_argument)?;
                let committed = collector.submit(batch).await.map_err(unavailable)?;
                Ok(committed.map_err(unavailable))
            }
        };
        let batches = request.into_inner().take_until(closed);
        Ok(Response::new(batches.and_then(submit).try_buffered(MOST_UNACKNOWLEDGED).boxed()))
    }

    async fn derive(&self, request: Request<DeriveRequest>) -> Result<Response<DeriveResponse>, Status> {
        let (collector, id) = (self.0.clone(), request.into_inner().run_id);
        names::check_run_id(&id).map_err(Status::invalid_argument)?;
        // A task of its own, so that an agent which stops waiting does not stop the writing.
        let derived = tokio::spawn(async move { collector.derive(&id).await }).await;
        let result = derived.map_err(|error| Status::internal(error.to_string()))?.map_err(unavailable)?;
        Ok(Response::new(DeriveResponse {
            result_json: summary::pretty_json(&result),
            summary: summary::render(&result, Some(&self.0.store.locate(&result.id))),
        }))
    }
}
