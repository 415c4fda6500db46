//! `trainmeter collector`

use crate::destination::StoreFlags;
use crate::lease::LeaseFlag;
use crate::outlets::{Tracker, WebhookFlags};
use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use trainmeter_agent::cli;
use trainmeter_collector::Settings;
use trainmeter_collector::access::{Authenticators, TokenFile};
use trainmeter_collector::listener::{Listener, Tls};
use trainmeter_collector::mlflow::{self, Mlflow};
use trainmeter_collector::server::Service;
use trainmeter_kubernetes::cluster::{Cluster, TokenReview};
use trainmeter_proto::limits;
use trainmeter_store::archive;
use trainmeter_store::backend::{Location, Store};

const LONGEST_CHECK: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Collect {
    #[command(flatten)]
    store: StoreFlags,
    /// Where agents connect
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7447", value_parser = address)]
    listen: SocketAddr,
    /// Where results are served over HTTP [default: nowhere]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    http: Option<SocketAddr>,
    #[command(flatten)]
    lease: LeaseFlag,
    /// Copy each run to this store when it has ended
    #[arg(long, value_name = "STORE")]
    archive_to: Option<Location>,
    /// Send each run there when it has ended
    #[arg(long, value_enum, value_name = "TRACKER")]
    export_to: Option<Tracker>,
    #[command(flatten)]
    told: WebhookFlags,
    /// Ask Kubernetes which job each pod is of, for its manifest, and why it was stopped
    #[arg(long)]
    kubernetes: bool,
    /// The longest wait for the store after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = cli::duration)]
    drain_timeout: Duration,
    /// The most agents that one run may have
    #[arg(long, value_name = "N", default_value_t = limits::AGENTS_OF_A_RUN)]
    max_agents: usize,

    /// Admit only these bearer tokens: one on each line, perhaps followed by its namespace
    #[arg(long, value_name = "FILE", help_heading = "Access")]
    token_file: Option<PathBuf>,
    /// Also admit Kubernetes service-account tokens for the audience `trainmeter`, each to its namespace
    #[arg(long, help_heading = "Access")]
    token_review: bool,
    /// The certificate's CA, to hand to `submit` at /ca.crt
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "Access")]
    tls_ca: Option<PathBuf>,
    #[command(flatten)]
    access: AccessFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct AccessFlags {
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Let in other users and machines without authentication, so that anyone can read results, and write to a collector
    #[arg(long)]
    insecure: bool,
}

impl AccessFlags {
    /// Exits with 2 if strangers could get in. Returns whether it can be reached from other machines.
    pub fn check_exposure(
        &self,
        addresses: impl IntoIterator<Item = SocketAddr>,
        asks_for_tokens: bool,
    ) -> bool {
        let exposed = addresses.into_iter().find(|address| !address.ip().is_loopback());
        if let Some(address) = exposed.filter(|_| !asks_for_tokens && !self.insecure) {
            cli::refuse(&format!(
                "anyone who reaches {address} would be let in; add --token-file, or on a network that you trust, --insecure"
            ));
        }
        exposed.is_some()
    }

    pub fn is_local(&self, gate: &Authenticators) -> bool {
        gate.0.is_empty() && !self.insecure
    }

    pub fn tls(&self, gate: &Authenticators, is_exposed: bool) -> Result<Option<Tls>> {
        let tls = self
            .tls_cert
            .clone()
            .zip(self.tls_key.clone())
            .map(|(cert, key)| Tls::open(cert, key))
            .transpose()?;
        if is_exposed && tls.is_none() && !gate.0.is_empty() {
            tracing::warn!(
                "tokens and records cross the network in the clear; --tls-cert and --tls-key protect them"
            );
        }
        Ok(tls)
    }
}

pub fn gate(token_file: Option<PathBuf>) -> Result<Authenticators> {
    Ok(Authenticators(
        token_file
            .map(TokenFile::open)
            .transpose()?
            .into_iter()
            .map(|tokens| Arc::new(tokens) as _)
            .collect(),
    ))
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let resolved =
        text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    resolved.ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:7447".into())
}

fn own_pages(address: SocketAddr, has_tls: bool) -> Option<url::Url> {
    let host = match address.ip().is_unspecified() {
        true => format!("{}:{}", nix::unistd::gethostname().ok()?.to_str()?, address.port()),
        false => address.to_string(),
    };
    format!("http{}://{host}", if has_tls { "s" } else { "" }).parse().ok()
}

/// Readies this process to serve, and returns the wait for its order to stop.
pub fn become_a_service() -> Result<impl Future<Output = ()>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    // Each client takes a descriptor, and the usual soft limit is 1,024.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    crate::stop_signal()
}

impl Collect {
    pub async fn run(self) -> Result<()> {
        let is_exposed = self.access.check_exposure(
            [self.listen].into_iter().chain(self.http),
            self.token_file.is_some() || self.token_review,
        );
        let mut stop = std::pin::pin!(become_a_service()?);
        let service = tokio::select! {
            service = self.prepare(is_exposed) => service?,
            () = &mut stop => return Ok(()),
        };
        service.serve(stop).await
    }

    async fn prepare(self, is_exposed: bool) -> Result<Service> {
        let (mut gate, mut webhook) = (gate(self.token_file.clone())?, self.told.webhook()?);
        let mlflow = self.open_mlflow().await?;
        let cluster =
            if self.kubernetes || self.token_review { Some(Cluster::connect().await?) } else { None };
        gate.0.extend(
            cluster
                .clone()
                .filter(|_| self.token_review)
                .map(|cluster| Arc::new(TokenReview::new(cluster)) as _),
        );
        let jobs = cluster.filter(|_| self.kubernetes).map(|cluster| cluster as _);
        let tls = self.access.tls(&gate, is_exposed)?;
        let (has_tls, is_local) = (tls.is_some(), self.access.is_local(&gate));
        let store = self.store.for_writing().await?;
        let archive = self.open_archive(&store).await?;
        let grpc = Listener::bind(self.listen, tls.clone()).await?;
        let http = match self.http {
            Some(address) => Some(Listener::bind(address, tls).await?),
            None => None,
        };
        if let Some(webhook) = &mut webhook {
            webhook.pages =
                webhook.pages.take().or(http.as_ref().and_then(|http| own_pages(http.address, has_tls)));
            tracing::info!("telling {webhook}");
        }
        http.iter().for_each(|http| tracing::info!("serving HTTP on {}", http.address));
        tracing::info!("writing to {store}{}; listening on {}", store.with_credentials(), grpc.address);
        let settings = Settings {
            lease: self.lease.lease,
            most_agents: self.max_agents,
            is_embedded: false,
            store_clock_ahead_ns: None,
        };
        Ok(Service {
            store,
            settings,
            gate,
            jobs,
            grpc,
            http,
            ca_file: self.tls_ca,
            has_tls,
            is_local,
            archive,
            webhook,
            mlflow,
            drain_timeout: self.drain_timeout,
        })
    }

    /// Wrong settings are an error. A server that is away must not keep agents from being heard.
    async fn open_mlflow(&self) -> Result<Option<Mlflow>> {
        let Some(Tracker::Mlflow) = self.export_to else { return Ok(None) };
        let mlflow = Mlflow::from_environment(None)?;
        match tokio::time::timeout(LONGEST_CHECK, mlflow.check()).await {
            Ok(Ok((_, Some(warning)))) => tracing::warn!("{warning}"),
            Ok(Ok((said, None))) => tracing::info!("{said}"),
            Ok(Err(error)) if error.is::<mlflow::Outage>() => {
                tracing::warn!("{error:#}; runs are exported once that works")
            }
            Ok(Err(error)) => return Err(error),
            Err(_) => tracing::warn!("MLflow does not answer; runs are exported once it does"),
        }
        Ok(Some(mlflow))
    }

    /// An archive that is away must not keep agents from being heard.
    async fn open_archive(&self, store: &Store) -> Result<Option<Store>> {
        let Some(location) = &self.archive_to else {
            return Ok(None);
        };
        let archive = self.store.credentials.open_archive(location).await?;
        archive.guard_like(store).await?;
        match archive.check_writable().await {
            Ok(_) => archive::check_distinct(store, &archive).await?,
            Err(error) => tracing::warn!("{error:#}; runs are archived once that works"),
        }
        Ok(Some(archive))
    }
}
