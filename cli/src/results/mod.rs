//! Where results are read from: a store, or a collector that has one.

mod remote;

pub use remote::Remote;

use crate::destination::Credentials;
use crate::read::Lease;
use anyhow::{Context, Result};
use bytes::Bytes;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use trainmeter_agent::delivery::Pass;
use trainmeter_agent::user;
use trainmeter_analysis::RunResult;
use trainmeter_collector::store::{Access, Location, Store};
use trainmeter_collector::{catalog, files, ingest};
use trainmeter_kubernetes::cluster::{Chart, Cluster};

const DEFAULT_STORE: &str = "./experiments";

#[derive(clap::Args)]
#[command(next_help_heading = "Where results are")]
pub struct ResultsFlags {
    /// A path, file:///PATH or s3://BUCKET/PREFIX [default: ./experiments if it is there, else the cluster's collector]
    #[arg(long, env = "TRAINMETER_STORE")]
    pub store: Option<Location>,
    /// This Kubernetes namespace's runs, through the chart's collector [default: the kubeconfig's]
    #[arg(long, short)]
    pub namespace: Option<String>,
    /// Where the chart is installed, if it cannot be found
    #[arg(long, value_name = "NAMESPACE", env = "TRAINMETER_COLLECTOR_NAMESPACE")]
    pub collector_namespace: Option<String>,
    /// A collector's --http address, such as https://collector:7448
    #[arg(long, value_name = "URL", env = "TRAINMETER_SERVER")]
    pub server: Option<url::Url>,
    #[command(flatten)]
    pub pass: Pass,
    #[command(flatten)]
    pub credentials: Credentials,
    #[command(flatten)]
    lease: Lease,
}

pub enum Results {
    /// And the lease.
    Store(Store, Duration),
    Remote(Box<Remote>),
}

impl ResultsFlags {
    pub async fn open(&self) -> Result<Results> {
        let is_unsaid = self.store.is_none() && self.server.is_none() && !Path::new(DEFAULT_STORE).exists();
        if self.namespace.is_some() || is_unsaid {
            match Cluster::connect_as_user().await {
                Ok(cluster) => return self.open_cluster(cluster, is_unsaid).await,
                Err(error) if self.namespace.is_some() => return Err(error),
                Err(_) => {}
            }
        }
        self.open_directly().await
    }

    async fn open_cluster(&self, cluster: Arc<Cluster>, is_unsaid: bool) -> Result<Results> {
        let namespace = self.namespace.as_deref().unwrap_or(cluster.default_namespace());
        let chart = cluster.chart(namespace, self.collector_namespace.as_deref()).await;
        let chart = match chart {
            Err(error) if is_unsaid && self.namespace.is_none() => {
                return Err(error.context(format!(
                    "there is no {DEFAULT_STORE} and no --store, so the cluster was asked"
                )));
            }
            chart => chart?,
        };
        self.through(&cluster, Arc::new(chart), namespace).await
    }

    pub async fn through(
        &self,
        cluster: &Arc<Cluster>,
        chart: Arc<Chart>,
        namespace: &str,
    ) -> Result<Results> {
        Ok(Results::Remote(Box::new(
            Remote::through(cluster.clone(), chart, namespace, self.pass.clone()).await?,
        )))
    }

    pub async fn open_directly(&self) -> Result<Results> {
        if let Some(url) = &self.server {
            return Ok(Results::Remote(Box::new(Remote::at(url.clone(), self.pass.clone())?)));
        }
        let location = self.store.clone().unwrap_or(Location::Directory(PathBuf::from(DEFAULT_STORE)));
        Ok(Results::Store(self.credentials.open(&location, Access::Read, &[]).await?, self.lease.lease))
    }
}

impl Results {
    /// Oldest first.
    pub async fn list(&self) -> Result<Vec<RunResult>> {
        match self {
            Self::Store(store, lease) => Ok(crate::read::catalog(store, *lease).await?.runs),
            Self::Remote(remote) => remote.json("runs").await?.context("it is not a collector"),
        }
    }

    pub async fn look_up(&self, id: &str) -> Result<Option<RunResult>> {
        match self {
            Self::Store(store, lease) => catalog::look_up(store, id, *lease).await,
            Self::Remote(remote) => remote.json(&format!("runs/{id}")).await,
        }
    }

    pub async fn show(&self, id: &str) -> Result<RunResult> {
        match self {
            Self::Store(store, lease) => catalog::show(store, id, *lease).await,
            Self::Remote(_) => self.look_up(id).await?.with_context(|| self.no_run(id)),
        }
    }

    fn no_run(&self, id: &str) -> String {
        format!("there is no run {id} in {self}; `trainmeter list` shows what there is")
    }

    pub fn locate(&self, id: &str) -> String {
        match self {
            Self::Store(store, _) => store.locate(id),
            Self::Remote(remote) => format!("trainmeter download {id} DIR {}", remote.flag()),
        }
    }

    /// Each one's path in the run's folder.
    pub async fn files(&self, id: &str) -> Result<Vec<String>> {
        let files = match self {
            Self::Store(store, lease) => files::list(store, id, *lease).await?,
            Self::Remote(remote) => {
                remote.json(&format!("runs/{id}/files")).await?.with_context(|| self.no_run(id))?
            }
        };
        Ok(files.into_iter().map(|file| file.path).collect())
    }

    pub async fn file(&self, id: &str, path: &str) -> Result<Option<Bytes>> {
        match self {
            Self::Store(store, _) => files::read(store, id, path).await,
            Self::Remote(remote) => remote.get(&format!("runs/{id}/files/{path}")).await,
        }
    }

    /// Copies a run's files into `folder`, each under the name that `place` gives it, if any.
    pub async fn download(
        &self,
        id: &str,
        folder: &Path,
        place: impl Fn(&str) -> Option<String>,
    ) -> Result<()> {
        for path in self.files(id).await? {
            let is_within = |name: &String| {
                Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)))
            };
            let Some(to) = place(&path).filter(is_within).map(|name| folder.join(name)) else { continue };
            match self.file(id, &path).await? {
                Some(content) => {
                    let written = std::fs::create_dir_all(to.parent().unwrap_or(folder))
                        .and_then(|()| std::fs::write(&to, content));
                    written.with_context(|| format!("cannot write {}", to.display()))?;
                }
                None => user::say(&format!("warning: {path} was removed while the run was being read")),
            }
        }
        Ok(())
    }

    /// Keeps a JSON object with a run, whose metrics it joins.
    pub async fn attach(&self, id: &str, name: &str, content: Vec<u8>) -> Result<RunResult> {
        match self {
            Self::Store(store, lease) => {
                let collector = ingest::Collector::new(
                    store.clone(),
                    ingest::Settings { lease: *lease, ..ingest::Settings::EMBEDDED },
                );
                Ok(collector.attach(id, name, content, &Default::default()).await?)
            }
            Self::Remote(remote) => remote
                .put(&format!("runs/{id}/attachments/{name}"), content)
                .await?
                .with_context(|| self.no_run(id)),
        }
    }
}

impl std::fmt::Display for Results {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Store(store, _) => store.fmt(formatter),
            Self::Remote(remote) => remote.fmt(formatter),
        }
    }
}
