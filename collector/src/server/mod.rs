//! Serves a collector: on ports, or within the process that needs one.

mod grpc;

use crate::Settings;
use crate::access::Authenticators;
use crate::ingest::Collector;
use crate::jobs::{Jobs, count_unmeasured};
use crate::listener::Listener;
use crate::mlflow::Mlflow;
use crate::outlets::{Outlets, Webhook};
use crate::reader::RunReader;
use crate::web::WebApp;
use anyhow::Result;
use hyper_util::rt::TokioIo;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::ServingStatus;
use trainmeter_model::Status;
use trainmeter_proto::collector_server::SERVICE_NAME;
use trainmeter_store::archive;
use trainmeter_store::backend::Store;

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const PIPE_BYTES: usize = 256 << 10;

pub struct Service {
    pub store: Store,
    pub settings: Settings,
    pub gate: Authenticators,
    pub jobs: Option<Arc<dyn Jobs>>,
    pub grpc: Listener,
    pub http: Option<Listener>,
    /// Handed to those who inject agents.
    pub ca_file: Option<std::path::PathBuf>,
    pub has_tls: bool,
    /// Whether only callers of this process's own user are let in.
    pub is_local: bool,
    pub archive: Option<Store>,
    pub webhook: Option<Webhook>,
    pub mlflow: Option<Mlflow>,
    pub drain_timeout: Duration,
}

impl Service {
    /// Serves until `stop`, then stores and acknowledges what it has received.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> Result<()> {
        let collector = Collector::new(self.store.clone(), self.settings);
        open_outlets(&collector, self.webhook, self.mlflow);
        let finished = self.archive.map(|to| archive::keep_copying(self.store, to, self.settings.lease));
        tokio::spawn(collector.clone().sweep(finished));
        self.jobs.clone().map(|jobs| tokio::spawn(count_unmeasured(jobs, collector.clone())));
        if let Some(listener) = self.http {
            let (reader, gate, health) =
                (collector.clone(), self.gate.clone(), Some(collector.health.clone()));
            let site = WebApp {
                reader,
                gate,
                health,
                ca_file: self.ca_file,
                has_tls: self.has_tls,
                is_local: self.is_local,
            };
            tokio::spawn(site.serve(listener, std::future::pending()));
        }
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_service_status(SERVICE_NAME, ServingStatus::Serving).await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(trainmeter_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let drain = async {
            stop.await;
            for service in ["", SERVICE_NAME] {
                health.set_service_status(service, ServingStatus::NotServing).await;
            }
            collector.close();
        };
        let serving = Server::builder()
            .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
            .add_service(grpc::service(collector.clone(), self.gate, self.jobs, self.is_local))
            .add_service(health_service)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?)
            .serve_with_incoming_shutdown(self.grpc.into_stream(), drain);
        let overdue = async {
            collector.closed().await;
            tokio::time::sleep(self.drain_timeout).await;
            tracing::warn!(
                "stopping after {:?}; agents will send again what is not acknowledged",
                self.drain_timeout
            );
        };
        tokio::select! {
            served = serving => Ok(served?),
            () = overdue => Ok(()),
        }
    }
}

fn open_outlets(collector: &Arc<Collector>, webhook: Option<Webhook>, mlflow: Option<Mlflow>) {
    if webhook.is_none() && mlflow.is_none() {
        return;
    }
    let (settings, exports) = (collector.settings, mlflow.is_some());
    let looks_out = (!settings.is_embedded).then(|| settings.sweep_interval());
    let collector = collector.clone();
    collector.crew.outlets.get_or_init(|| Outlets::new(&collector.store, webhook, exports));
    tokio::spawn(async move {
        let Some(outlets) = collector.crew.outlets.get() else { return };
        let exporting = async {
            if let Some((courier, mlflow)) = outlets.exports.as_ref().zip(mlflow.as_ref()) {
                courier.keep_sending(looks_out, |letter, _| export(&collector, mlflow, letter.run)).await
            }
        };
        tokio::join!(outlets.keep_telling(looks_out), exporting);
    });
}

async fn export(collector: &Collector, mlflow: &Mlflow, id: String) -> Result<()> {
    // One that has been reopened or removed since needs no copy now.
    if let Some(view) = collector.view(&id).await?.filter(|view| view.result.status != Status::Running) {
        let exported = mlflow.export(&view).await?;
        tracing::info!("{id}: exported to {}", exported.url);
        exported.warning.inspect(|warning| tracing::warn!("{id}: {warning}"));
    }
    Ok(())
}

/// A collector in this process. It speaks the same gRPC, but over a pipe in
/// memory: a port would let any other user of the machine write to the store.
pub fn embed(store: Store, store_clock_ahead_ns: Option<i64>, webhook: Option<Webhook>) -> Channel {
    let collector = Collector::new(store, Settings { store_clock_ahead_ns, ..Settings::EMBEDDED });
    open_outlets(&collector, webhook, None);
    tokio::spawn(collector.clone().sweep(None));
    let (connect, connections) = tokio::sync::mpsc::channel(1);
    let incoming = ReceiverStream::new(connections).map(io::Result::Ok);
    tokio::spawn(
        Server::builder()
            .add_service(grpc::service(collector, Authenticators::default(), None, false))
            .serve_with_incoming(incoming),
    );
    let connector = tower::service_fn(move |_| {
        let (connect, (ours, theirs)) = (connect.clone(), tokio::io::duplex(PIPE_BYTES));
        async move {
            connect.send(theirs).await.map_err(io::Error::other)?;
            io::Result::Ok(TokioIo::new(ours))
        }
    });
    Endpoint::from_static("http://embedded").connect_with_connector_lazy(connector)
}
