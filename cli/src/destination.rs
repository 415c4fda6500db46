//! The flags that name a store or a collector.

use crate::outlets::WebhookFlags;
use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgMatches, Args};
use std::time::Duration;
use trainmeter_agent::delivery::{CollectorCredentials, CollectorUrl, Link, Unreached};
use trainmeter_agent::run::Destination;
use trainmeter_collector::ingest::Collector;
use trainmeter_collector::reader::{self, RunName};
use trainmeter_collector::server;
use trainmeter_store::backend::{self, Access, Location, Store};

/// A name that no training script uses for itself.
pub const DEFAULT_STORE: &str = "./trainmeter-runs";

#[derive(Args)]
pub struct StoreFlags {
    /// A path, or a bucket such as s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX
    #[arg(long, env = "TRAINMETER_STORE", default_value = DEFAULT_STORE)]
    pub store: Location,
    #[command(flatten)]
    pub credentials: Credentials,
}

#[derive(Args, Clone, Copy)]
pub struct Credentials {
    /// Without other credentials for a bucket, ask the cloud's metadata service
    #[arg(long, env = "TRAINMETER_INSTANCE_CREDENTIALS", value_parser = BoolishValueParser::new())]
    instance_credentials: bool,
}

impl Credentials {
    /// `s3` replaces `AWS_*` variables.
    pub async fn open(self, location: &Location, access: Access, s3: &[(&str, String)]) -> Result<Store> {
        Store::open_with(location, self.instance_credentials, access, s3).await
    }

    /// Whether it can be written, and with which credentials.
    pub async fn examine(self, location: &Location, access: Access) -> Result<String> {
        let new_folder = matches!(location, Location::Directory(path) if !path.exists());
        let store = Store::open(location, self.instance_credentials, access).await?;
        store.check_writable().await?;
        if let (Location::Directory(path), true) = (location, new_folder) {
            // Only while they are empty.
            let _ = [".trainmeter/checks", ".trainmeter", ""]
                .map(|folder| std::fs::remove_dir(path.join(folder)));
        }
        Ok(format!("{store} can be written{}", store.with_credentials()))
    }

    pub async fn open_archive(self, location: &Location) -> Result<Store> {
        Store::open(location, self.instance_credentials, Access::Archive).await
    }
}

impl StoreFlags {
    /// The store, which is that of any folders among `names`, and the ids of those runs.
    pub async fn with_runs(&self, names: &[RunName], lease: Duration) -> Result<(Store, Vec<String>)> {
        let mut stores = names
            .iter()
            .filter_map(|name| if let RunName::Folder(store, _) = name { Some(store) } else { None });
        let location = stores.next().unwrap_or(&self.store);
        let is_the_same = |other: &Location| other.resolved().to_string() == location.resolved().to_string();
        let has_words = names.iter().any(|name| matches!(name, RunName::Word(_)));
        ensure!(
            stores.chain(has_words.then_some(&self.store)).all(is_the_same),
            "these runs are not all in one store"
        );
        let store = self.credentials.open(location, Access::Read, &[]).await?;
        let (results, mut ids) = (Collector::reader(store.clone(), lease), Vec::new());
        for name in names {
            ids.push(match name {
                RunName::Word(word) => reader::resolve(&*results, word, &Default::default()).await?,
                RunName::Folder(_, id) => id.clone(),
            });
        }
        Ok((store, ids))
    }

    pub async fn for_writing(&self) -> Result<Store> {
        Ok(self.for_writing_with_clock().await?.0)
    }

    /// Also by how many nanoseconds its clock is ahead of ours.
    async fn for_writing_with_clock(&self) -> Result<(Store, Option<i64>)> {
        let store = Store::open(&self.store, self.credentials.instance_credentials, Access::Write).await?;
        let clock_ahead_ns = store.check_writable().await?;
        Ok((store, clock_ahead_ns))
    }
}

#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    pub store: StoreFlags,
    /// Send records to this collector and not to a store, such as http://collector:7447; commas separate replicas
    #[arg(long, value_name = "URL", env = "TRAINMETER_COLLECTOR")]
    collector: Option<CollectorUrl>,
    #[command(flatten)]
    pub pass: CollectorCredentials,
    #[command(flatten)]
    pub told: WebhookFlags,
}

impl Target {
    /// A flag outranks a variable, which may have been meant for another command.
    pub fn settle(mut self, matches: &ArgMatches) -> Self {
        let source = |name| matches.subcommand().and_then(|(_, flags)| flags.value_source(name));
        match source("store").cmp(&source("collector")) {
            std::cmp::Ordering::Greater => self.collector = None,
            std::cmp::Ordering::Equal => trainmeter_agent::cli::refuse(
                "give --store or --collector, not both: a collector has its own store",
            ),
            std::cmp::Ordering::Less => {}
        }
        if self.collector.is_some() && source("webhook") == Some(clap::parser::ValueSource::CommandLine) {
            trainmeter_agent::cli::refuse("give --webhook to the collector, since that is what posts to it");
        }
        self
    }

    /// As `settle`, for a command that starts jobs. Call it before any other thread exists.
    pub fn settle_for_jobs(self, matches: &ArgMatches) -> Self {
        let settled = self.settle(matches);
        if settled.collector.is_none() {
            // SAFETY: `main` calls this before it starts a runtime or a job.
            unsafe { settled.told.check_and_pass_on() };
        }
        settled
    }

    pub fn destination(&self) -> Destination {
        let StoreFlags { store, credentials } = &self.store;
        if let Some(url) = &self.collector {
            return Destination::collector(url, &self.pass);
        }
        let flag = credentials.instance_credentials.then(|| "--instance-credentials".to_owned());
        Destination {
            recorder_args: [format!("--store={store}")].into_iter().chain(flag).map(Into::into).collect(),
            variables: vec![
                ("TRAINMETER_STORE", Some(store.absolute().to_string().into())),
                ("TRAINMETER_COLLECTOR", None),
            ],
        }
    }

    pub fn remote(&self) -> Option<Link> {
        self.collector.clone().map(|url| Link::Remote(url, self.pass.clone()))
    }

    pub async fn link(&self) -> Result<Link, Unreached> {
        if let Some(link) = self.remote() {
            return Ok(link);
        }
        let (store, clock_ahead_ns) = self
            .store
            .for_writing_with_clock()
            .await
            .map_err(|cause| Unreached { may_pass: backend::may_pass(&cause), cause })?;
        Ok(Link::Embedded(
            server::embed(store.clone(), clock_ahead_ns, self.told.webhook().ok().flatten()),
            store.to_string(),
        ))
    }
}
