//! `trainmeter doctor`

use crate::destination::{StoreFlags, Target};
use crate::kubernetes::read_jobs;
use crate::results::{namespace, through};
use crate::submit::{exit_if_interrupted, interruption};
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::sync::Arc;
use trainmeter_agent::doctor::{self, Diagnosis, Severity};
use trainmeter_collector::mlflow::{self, Mlflow};
use trainmeter_kubernetes::cluster::Cluster;
use trainmeter_kubernetes::registry::Registries;
use trainmeter_kubernetes::submit::{Site, TrialFlags, try_each_kind};
use trainmeter_store::backend::{Access, Location};

#[derive(clap::Args)]
pub struct Doctor {
    /// Say what would be measured of the jobs in this file, and not of this machine
    #[arg(long, short, value_name = "FILE", alias = "filename")]
    file: Option<PathBuf>,
    /// Run a tiny job under each operator that the cluster has, and say what works
    #[arg(long, conflicts_with = "file")]
    cluster: bool,
    /// The namespace for those jobs [default: the kubeconfig's]
    #[arg(long, short, value_parser = namespace, requires = "cluster")]
    namespace: Option<String>,
    /// Where the chart is installed, if it cannot be found
    #[arg(long, value_name = "NAMESPACE", env = "TRAINMETER_COLLECTOR_NAMESPACE")]
    collector_namespace: Option<String>,
    #[command(flatten)]
    trials: TrialFlags,
    #[command(flatten)]
    pub target: Target,
    /// Also try this archive
    #[arg(long, value_name = "STORE")]
    archive_to: Option<Location>,
    /// The agent's image, to look for in its registry
    #[arg(long, env = "TRAINMETER_IMAGE")]
    image: Option<String>,
    #[command(flatten)]
    registries: Registries,
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub async fn run(self) -> Result<()> {
        if self.cluster {
            return doctor::report(&self.try_cluster().await.map_err(exit_if_interrupted)?, self.json);
        }
        let mut checks = Vec::new();
        match (&self.file, self.target.remote()) {
            (Some(file), _) => {
                for target in read_jobs(file)?.1 {
                    checks.extend(
                        trainmeter_kubernetes::doctor::explain(&target, &self.registries)
                            .await
                            .unwrap_or_else(|error| vec![Diagnosis::of(&target.title, Err(error))]),
                    );
                }
            }
            (None, link) => {
                checks = tokio::task::spawn_blocking(doctor::machine).await??;
                match link {
                    Some(link) => {
                        checks.extend(tokio::task::spawn_blocking(move || doctor::collector(&link)).await??)
                    }
                    None => {
                        let StoreFlags { store, credentials } = &self.target.store;
                        checks.push(Diagnosis::of("store", credentials.examine(store, Access::Write).await))
                    }
                }
                checks.extend(self.try_outlets().await);
            }
        }
        checks.push(match &self.image {
            Some(image) => Diagnosis::of("image", self.find_image(image).await),
            None => Diagnosis::new(
                "image",
                Severity::Note,
                "not checked; for Kubernetes, name the agent's image with --image",
            ),
        });
        doctor::report(&checks, self.json)
    }

    /// Those that are set.
    async fn try_outlets(&self) -> Vec<Diagnosis> {
        let mut checks = Vec::new();
        if let Some(location) = &self.archive_to {
            checks.push(Diagnosis::of(
                "archive",
                self.target.store.credentials.examine(location, Access::Archive).await,
            ));
        }
        if let Some(webhook) = self.target.told.webhook().transpose() {
            checks.push(match self.target.remote() {
                Some(_) => Diagnosis::new(
                    "webhook",
                    Severity::Note,
                    "not used from here; with a collector, give it to the collector",
                ),
                None => Diagnosis::of("webhook", async { webhook?.try_out().await }.await),
            });
        }
        if let Some(uri) = std::env::var(mlflow::URI_VARIABLE).ok().filter(|uri| !uri.is_empty()) {
            // These are right for the job's own use of MLflow.
            let is_no_server = [
                "/",
                ".",
                "file:",
                "sqlite:",
                "postgresql",
                "mysql",
                "mssql",
                "databricks",
                "arn:",
                "azureml:",
            ];
            checks.push(match async { Mlflow::from_environment(None)?.check().await }.await {
                Ok((_, Some(warning))) => Diagnosis::new("mlflow", Severity::Note, warning),
                Err(error) if is_no_server.iter().any(|start| uri.starts_with(start)) => {
                    Diagnosis::new("mlflow", Severity::Note, format!("for `export`, {error:#}"))
                }
                checked => Diagnosis::of("mlflow", checked.map(|(said, _)| said)),
            });
        }
        checks
    }

    async fn try_cluster(&self) -> Result<Vec<Diagnosis>> {
        let (cluster, credentials) = (Cluster::connect_as_user().await?, &self.target.pass);
        let namespace = self.namespace.as_deref().unwrap_or(cluster.default_namespace()).to_owned();
        let chart = Arc::new(cluster.chart(&namespace, self.collector_namespace.as_deref()).await?);
        let results = through(&cluster, chart.clone(), &namespace, credentials).await?;
        let site = Site { cluster, namespace, chart: Some(chart), results, archive: None };
        try_each_kind(&site, &self.trials, credentials, interruption()?).await
    }

    async fn find_image(&self, image: &str) -> Result<String> {
        let found = self.registries.look_up(image).await?;
        ensure!(
            found.entrypoint.iter().any(|word| word.ends_with("/trainmeter-agent")),
            "{image} is not the agent's image"
        );
        Ok(format!("{image} can be pulled from here, with your logins"))
    }
}
