//! `trainmeter doctor`

use crate::destination::Target;
use crate::kubernetes::read_jobs;
use crate::results::{namespace, through};
use crate::submit::{exit_if_interrupted, interruption};
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::sync::Arc;
use trainmeter_agent::doctor::{self, Diagnosis, Severity};
use trainmeter_kubernetes::cluster::Cluster;
use trainmeter_kubernetes::registry::Registries;
use trainmeter_kubernetes::submit::{Site, TrialFlags, try_each_kind};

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
                    None => checks.push(Diagnosis::of("store", self.target.store.examine().await)),
                }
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
