//! `trainmeter submit` and `trainmeter evaluate`

use crate::kubernetes::print_manifests;
use crate::results::{ResultsFlags, through};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::watch;
use trainmeter_agent::user;
use trainmeter_compat::{self as compat, Evaluation, ListSettings, Options};
use trainmeter_kubernetes::cluster::Cluster;
use trainmeter_kubernetes::file::{self, File};
use trainmeter_kubernetes::plan::{Plan, SERIES_LABEL, TAG_LABEL};
use trainmeter_kubernetes::submit::{self, Interrupted, LaunchFlags, Site, Terminal};
use trainmeter_store::backend::{Access, Location};

#[derive(clap::Args)]
pub struct Submit {
    /// Manifests, a benchmark, or a file of kubebench, the EKS runner or TensorFlow's benchmarks; - for standard input
    #[arg(long, short, value_name = "FILE", alias = "filename")]
    file: PathBuf,
    /// Go on with a benchmark's series: keep what succeeded, take up what runs, start the rest [default: its latest]
    #[arg(long, value_name = "SERIES")]
    resume: Option<Option<String>>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    launcher: Launcher,
}

#[derive(clap::Args)]
pub struct Evaluate {
    #[command(flatten)]
    evaluation: Evaluation,
    #[command(flatten)]
    launcher: Launcher,
}

#[derive(clap::Args)]
struct Launcher {
    #[command(flatten)]
    flags: LaunchFlags,
    #[command(flatten)]
    results: ResultsFlags,
}

impl Launcher {
    /// `None` for a dry run.
    async fn connect(&self, plan: &Plan) -> Result<Option<Site>> {
        if self.flags.dry_run {
            return Ok(None);
        }
        let (cluster, flags) = (Cluster::connect_as_user().await?, &self.results);
        let namespace = flags
            .namespace
            .as_deref()
            .or(plan.namespace.as_deref())
            .unwrap_or(cluster.default_namespace())
            .to_owned();
        let (chart, results) = match self.flags.collector {
            Some(_) => (None, flags.open_directly().await?),
            None => {
                let chart = Arc::new(cluster.chart(&namespace, flags.collector_namespace.as_deref()).await?);
                (
                    Some(chart.clone()),
                    through(&cluster, chart, &namespace, &flags.collector_credentials).await?,
                )
            }
        };
        Ok(Some(Site { cluster, namespace, chart, results, archive: None }))
    }

    async fn launch(
        &self,
        mut plan: Plan,
        file: Option<&File>,
        site: Option<Site>,
        list: Option<ListSettings>,
    ) -> Result<()> {
        let (flags, results, list) = (&self.flags, &self.results, list.unwrap_or_default());
        submit::prepare(
            &mut plan,
            flags,
            site.as_ref(),
            results.namespace.as_ref(),
            &results.collector_credentials,
        )
        .await?;
        let Some(mut site) = site else {
            return print_manifests(
                &Vec::from_iter(plan.objects_mut().map(|object| object.manifest.take())),
                flags.json,
            );
        };
        let archive = flags.archive_to.clone().or(list.archive);
        if let Some(location) = archive.as_ref().filter(|_| !flags.detach) {
            let archive = results.credentials.open(location, Access::Archive, &list.s3).await?;
            archive.check_writable().await?;
            site.archive = Some(archive);
        }
        if flags.detach && (archive.is_some() || plan.jobs.iter().any(|job| job.post.is_some())) {
            user::say("warning: with --detach, nothing is post-processed or archived");
        }
        let outcome =
            submit::run(&plan, file, &site, flags, Terminal { print: crate::print, interruption }).await;
        outcome.map_err(exit_if_interrupted)
    }
}

pub fn exit_if_interrupted(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Interrupted>() { anyhow::Error::msg(crate::Exit::INTERRUPTED) } else { error }
}

/// Becomes true at Ctrl-C. A second one is not held up by the cleaning.
pub fn interruption() -> Result<watch::Receiver<bool>> {
    let (first, (raise, interrupted)) = (crate::stop_signal()?, watch::channel(false));
    tokio::spawn(async move {
        first.await;
        let second = crate::stop_signal();
        user::say("interrupted; removing what was created");
        raise.send_replace(true);
        second?.await;
        user::say(&format!("stopped; what is left in the cluster has the label {TAG_LABEL}"));
        std::process::exit(crate::Exit::INTERRUPTED.0.into());
        #[expect(unreachable_code, reason = "it gives the block its type")]
        anyhow::Ok(())
    });
    Ok(interrupted)
}

impl Submit {
    pub async fn run(mut self) -> Result<()> {
        let file = File::parse(
            &self.file.display().to_string(),
            &crate::read_input(&self.file, trainmeter_proto::limits::SETTINGS_BYTES)?,
        )?;
        self.options.common.series = self.resume.clone().flatten();
        let (mut plan, mut list) = compat::read(&file, &mut self.options);
        file::check([&file])?;
        ensure!(self.resume.is_none() || plan.series.is_some(), "only a benchmark file can be resumed");
        let site = self.launcher.connect(&plan).await?;

        if let Some((site, (name, _))) = site.as_ref().zip(plan.series.as_ref()) {
            if self.resume == Some(None) {
                let runs = site.results.list().await?.runs.into_iter().filter(|run| run.name == *name);
                let latest = runs.filter_map(|mut run| run.labels.remove(SERIES_LABEL)).next_back();
                self.options.common.series = Some(
                    latest.with_context(|| format!("{name} has no series to resume in {}", site.results))?,
                );
            }
            if plan.needs_nodes {
                self.options.common.nodes =
                    Some(site.cluster.nodes().await.context("cannot list the nodes")?);
            }
            (plan, list) = compat::read(&file, &mut self.options);
            file::check([&file])?;
        }
        let mut settings = None;
        if let Some(list) = list {
            let own = settings.insert(list.settings(site.as_ref()).await?);
            let open = async |folder: &Location| {
                self.launcher.results.credentials.open(folder, Access::Read, &own.s3).await
            };
            let configs = list.fetch_configs(&self.file, open).await?;
            plan.jobs.extend(list.jobs(&configs, &mut self.options));
            file::check(&configs)?;
        }
        self.launcher.launch(plan, Some(&file), site, settings).await
    }
}

impl Evaluate {
    pub async fn run(self) -> Result<()> {
        let plan = self.evaluation.plan();
        let site = self.launcher.connect(&plan).await?;
        self.launcher.launch(plan, None, site, None).await
    }
}
