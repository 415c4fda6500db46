//! `trainmeter collector`

use crate::destination::StoreFlags;
use anyhow::{Context, Result};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use trainmeter_agent::cli;
use trainmeter_collector::server;

/// Agents speak once a second.
const SHORTEST_LEASE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Collect {
    #[command(flatten)]
    store: StoreFlags,
    /// Where agents connect
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7447", value_parser = address)]
    listen: SocketAddr,
    /// Listen beyond this machine, though anyone who connects can write runs and read results
    #[arg(long)]
    insecure: bool,
    /// How long a run may be silent before it counts as lost
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = lease)]
    lease: Duration,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let resolved =
        text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    resolved.ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:7447".into())
}

fn lease(text: &str) -> Result<Duration, String> {
    let lease = Some(cli::duration(text)?).filter(|lease| *lease >= SHORTEST_LEASE);
    lease.ok_or_else(|| format!("healthy runs would be lost with a lease under {SHORTEST_LEASE:?}"))
}

impl Collect {
    pub async fn run(self) -> Result<()> {
        if !self.listen.ip().is_loopback() && !self.insecure {
            crate::refuse(
                "the collector has no authentication; to listen beyond loopback on a network that you trust, add --insecure",
            );
        }
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
        let store = self.store.for_writing().await?;
        let listener = TcpListener::bind(self.listen)
            .await
            .with_context(|| format!("cannot listen on {}", self.listen))?;
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let with = store.credentials.map_or(String::new(), |credentials| format!(" with {credentials}"));
        tracing::info!("writing to {store}{with}; listening on {}", listener.local_addr()?);
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        server::serve(store, self.lease, listener, stop).await
    }
}
