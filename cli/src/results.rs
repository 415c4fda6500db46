//! Where results are read from: a store, or a collector that has one.

use crate::destination::{Credentials, DEFAULT_STORE};
use crate::lease::LeaseFlag;
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use trainmeter_agent::delivery::CollectorCredentials;
use trainmeter_collector::ingest::Collector;
use trainmeter_collector::reader::{Direct, Remote, RunReader};
use trainmeter_kubernetes::cluster::{ApiServerRelay, Chart, Cluster};
use trainmeter_store::backend::{Access, Location};

pub type Results = Arc<dyn RunReader>;

#[derive(clap::Args)]
#[command(next_help_heading = "Where results are")]
pub struct ResultsFlags {
    /// A path, file:///PATH or s3://BUCKET/PREFIX [default: ./trainmeter-runs if it is there, else the cluster's collector]
    #[arg(long, env = "TRAINMETER_STORE")]
    store: Option<Location>,
    /// This Kubernetes namespace's runs, through the chart's collector [default: the kubeconfig's]
    #[arg(long, short, value_parser = namespace)]
    pub namespace: Option<String>,
    /// Where the chart is installed, if it cannot be found
    #[arg(long, value_name = "NAMESPACE", env = "TRAINMETER_COLLECTOR_NAMESPACE")]
    pub collector_namespace: Option<String>,
    /// A collector's --http address, such as https://collector:7448
    #[arg(long, value_name = "URL", env = "TRAINMETER_SERVER")]
    server: Option<url::Url>,
    #[command(flatten)]
    pub collector_credentials: CollectorCredentials,
    #[command(flatten)]
    pub credentials: Credentials,
    #[command(flatten)]
    lease: LeaseFlag,
}

impl ResultsFlags {
    pub async fn open(&self) -> Result<Results> {
        let is_unsaid = self.store.is_none() && self.server.is_none() && !Path::new(DEFAULT_STORE).exists();
        let cluster = match self.namespace {
            Some(_) => Some(Cluster::connect_as_user().await?),
            None if is_unsaid => Cluster::connect_as_user().await.ok(),
            None => None,
        };
        let Some(cluster) = cluster else {
            return self.open_directly().await;
        };
        let namespace = self.namespace.as_deref().unwrap_or(cluster.default_namespace());
        let chart = match cluster.chart(namespace, self.collector_namespace.as_deref()).await {
            Err(error) if self.namespace.is_none() => Err(error
                .context(format!("there is no {DEFAULT_STORE} and no --store, so the cluster was asked"))),
            chart => chart,
        };
        through(&cluster, Arc::new(chart?), namespace, &self.collector_credentials).await
    }

    pub async fn open_directly(&self) -> Result<Results> {
        if let Some(url) = &self.server {
            let credentials = self.collector_credentials.clone();
            let direct = Direct::new(url.clone(), credentials.ca()?, Box::new(move || credentials.token()))?;
            return Ok(Arc::new(Remote::open(direct).await?));
        }
        let location = self.store.clone().unwrap_or(Location::Directory(PathBuf::from(DEFAULT_STORE)));
        Ok(Collector::reader(self.credentials.open(&location, Access::Read, &[]).await?, self.lease.lease))
    }
}

/// The chart's collector, by way of the API server.
pub async fn through(
    cluster: &Arc<Cluster>,
    chart: Arc<Chart>,
    namespace: &str,
    credentials: &CollectorCredentials,
) -> Result<Results> {
    let (cluster, namespace, credentials) = (cluster.clone(), namespace.into(), credentials.clone());
    Ok(Arc::new(Remote::open(ApiServerRelay { cluster, chart, namespace, credentials }).await?))
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_valid =
        (1..=63).contains(&text.len()) && text.chars().all(is_plain) && text.trim_matches('-') == text;
    is_valid.then(|| text.into()).ok_or("a namespace has up to 63 small letters, digits and inner hyphens")
}
