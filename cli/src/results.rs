//! Where results are read from: a store, or a collector that has one.

use crate::destination::{Credentials, DEFAULT_STORE};
use crate::lease::LeaseFlag;
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use trainmeter_agent::delivery::CollectorCredentials;
use trainmeter_collector::ingest::Collector;
use trainmeter_collector::reader::{self, Direct, Remote, RunName, RunReader, Selection, no_run};
use trainmeter_kubernetes::cluster::{ApiServerRelay, Chart, Cluster};
use trainmeter_store::backend::{Access, Location, layout};

pub type Results = Arc<dyn RunReader>;

#[derive(clap::Args)]
#[command(next_help_heading = "Where results are")]
pub struct ResultsFlags {
    /// A path, or a bucket such as s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX [default: ./trainmeter-runs if it is there, else the cluster's collector]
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
            return directly(url, &self.collector_credentials).await;
        }
        self.open_store(&self.store.clone().unwrap_or(Location::Directory(PathBuf::from(DEFAULT_STORE))))
            .await
    }

    async fn open_store(&self, location: &Location) -> Result<Results> {
        Ok(Collector::reader(self.credentials.open(location, Access::Read, &[]).await?, self.lease.lease))
    }

    /// Where the run is, and its id there.
    pub async fn open_run(&self, name: &RunName) -> Result<(Results, String)> {
        match name {
            RunName::Folder(store, id) => Ok((self.open_store(store).await?, id.clone())),
            RunName::Word(word) => {
                let results = self.open().await?;
                let id = reader::resolve(&*results, word, &Default::default()).await?;
                if id != *word && word != "last" {
                    trainmeter_agent::user::say(&format!("{word} is taken for {id}"));
                }
                Ok((results, id))
            }
        }
    }

    /// `download` names a folder after its run. Unless a store is given or has that run too, the word means the folder.
    pub fn or_downloaded(&self, name: &RunName) -> RunName {
        let is_unsaid = self.store.is_none() && self.server.is_none() && self.namespace.is_none();
        match name {
            RunName::Word(word)
                if is_unsaid
                    && Path::new(word).join(layout::RESULT).is_file()
                    && !Path::new(DEFAULT_STORE).join(word).exists() =>
            {
                RunName::Folder(Location::Directory(".".into()), word.clone())
            }
            name => name.clone(),
        }
    }

    /// Reads the folders that they name. If they name nothing else, no other store need be there.
    pub async fn open_selections<const N: usize>(&self, selections: [&mut Selection; N]) -> Result<Results> {
        let (mut of_a_folder, mut needs_the_store) = (None, false);
        for selection in selections {
            for name in &mut selection.names {
                *name = self.or_downloaded(name);
                if matches!(name, RunName::Folder(..)) {
                    let (results, id) = self.open_run(name).await?;
                    selection
                        .folders
                        .push(Arc::new(results.view(&id).await?.with_context(|| no_run(&*results, &id))?));
                    of_a_folder = Some(results);
                }
            }
            needs_the_store |= selection.names.is_empty() || selection.names.len() > selection.folders.len();
        }
        match of_a_folder.filter(|_| !needs_the_store) {
            Some(results) => Ok(results),
            None => self.open().await,
        }
    }
}

/// One run, and where it is.
#[derive(clap::Args)]
pub struct RunArgument {
    /// The run: its id, a part that only its id has, `last`, or its folder
    #[arg(value_name = "ID")]
    id: RunName,
    #[command(flatten)]
    results: ResultsFlags,
}

impl RunArgument {
    pub async fn for_reading(&self) -> Result<(Results, String)> {
        self.results.open_run(&self.results.or_downloaded(&self.id)).await
    }

    /// A change is meant for the run in the store, and not for a copy that happens to be here.
    pub async fn in_its_store(&self) -> Result<(Results, String)> {
        self.results.open_run(&self.id).await
    }
}

/// A collector's `--http` side.
pub async fn directly(url: &url::Url, credentials: &CollectorCredentials) -> Result<Results> {
    let credentials = credentials.clone();
    let direct = Direct::new(url.clone(), credentials.ca()?, Box::new(move || credentials.token()))?;
    Ok(Arc::new(Remote::open(direct).await?))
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
