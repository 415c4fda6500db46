//! Serves a collector: on a port, or within the process that needs one.

use crate::DEFAULT_LEASE;
use crate::ingest::{Collector, Duty};
use crate::store::Store;
use anyhow::Result;
use hyper_util::rt::TokioIo;
use std::io;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::ServingStatus;
use trainmeter_proto::collector_server::SERVICE_NAME;

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const LONGEST_DRAIN: Duration = Duration::from_secs(10);
const PIPE_BYTES: usize = 256 << 10;

/// Serves until `stop`, then acknowledges what it has received.
pub async fn serve(
    store: Store,
    lease: Duration,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let collector = Collector::new(store, lease, Duty::Service);
    tokio::spawn(collector.clone().sweep());
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status(SERVICE_NAME, ServingStatus::Serving).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(trainmeter_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (stopping, stopped) = tokio::sync::oneshot::channel();
    let drain = async {
        stop.await;
        for service in ["", SERVICE_NAME] {
            health.set_service_status(service, ServingStatus::NotServing).await;
        }
        collector.close();
        let _ = stopping.send(());
    };
    let serving = Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
        .add_service(collector.service())
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), drain);
    let overdue = async {
        let _ = stopped.await;
        tokio::time::sleep(LONGEST_DRAIN).await;
    };
    tokio::select! {
        served = serving => Ok(served?),
        () = overdue => Ok(()),
    }
}

/// A collector in this process. It speaks the same gRPC, but over a pipe in
/// memory: a port would let any other user of the machine write to the store.
pub fn embed(store: Store) -> Channel {
    let collector = Collector::new(store, DEFAULT_LEASE, Duty::Embedded);
    tokio::spawn(collector.clone().sweep());
    let (connect, connections) = tokio::sync::mpsc::channel(1);
    let incoming = ReceiverStream::new(connections).map(io::Result::Ok);
    tokio::spawn(Server::builder().add_service(collector.service()).serve_with_incoming(incoming));
    let connector = tower::service_fn(move |_| {
        let (connect, (ours, theirs)) = (connect.clone(), tokio::io::duplex(PIPE_BYTES));
        async move {
            connect.send(theirs).await.map_err(io::Error::other)?;
            io::Result::Ok(TokioIo::new(ours))
        }
    });
    Endpoint::from_static("http://embedded").connect_with_connector_lazy(connector)
}
