//! `trainmeter submit` and `trainmeter evaluate`

use crate::accept::{AcceptFlags, exit_by};
use crate::kubernetes::print_manifests;
use crate::results::{ResultsFlags, through};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::watch;
use trainmeter_agent::user;
use trainmeter_analysis::accept::Fitness;
use trainmeter_compat::{self as compat, Evaluation, ListSettings, Options};
use trainmeter_kubernetes::cluster::Cluster;
use trainmeter_kubernetes::file::{self, File};
use trainmeter_kubernetes::plan::{Plan, TAG_LABEL};
use trainmeter_kubernetes::submit::{self, Interrupted, LaunchFlags, Site, Terminal};
use trainmeter_model::RunResult;
use trainmeter_model::matrix::SERIES_LABEL;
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
    judging: AcceptFlags,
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
        judging: &AcceptFlags,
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
        let accept = |runs: &[&RunResult], nodes, subject: &str| {
            judging.judge(runs, &judging.criteria(None, nodes), subject)
        };
        let terminal = Terminal { accept: &accept, print: crate::print, interruption };
        match submit::run(&plan, file, &site, flags, terminal).await.map_err(exit_if_interrupted)? {
            Some(Fitness::Fail) => exit_by(Fitness::Fail),
            _ => Ok(()),
        }
    }
}

pub fn exit_if_interrupted(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Interrupted>() { anyhow::Error::msg(crate::Exit::INTERRUPTED) } else { error }
}

pub fn interruption() -> Result<watch::Receiver<bool>> {
    let left = format!("stopped; what is left in the cluster has the label {TAG_LABEL}");
    crate::interruption("interrupted; removing what was created", left)
}

impl Submit {
    pub async fn run(mut self, team_labels: Vec<(String, String)>) -> Result<()> {
        self.options.common.team_labels = team_labels;
        let file = File::parse(
            &self.file.display().to_string(),
            &crate::read_input(&self.file, trainmeter_proto::limits::SETTINGS_BYTES)?,
        )?;
        self.options.common.series = self.resume.clone().flatten();
        let (mut plan, mut list) = compat::read(&file, &mut self.options);
        file::check([&file])?;
        ensure!(self.resume.is_none() || plan.series.is_some(), "only a benchmark file can be resumed");
        ensure!(
            plan.needs_nodes || !self.judging.is_given(),
            "--min, --tolerance and --output are for a benchmark with `nodes`"
        );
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
        self.launcher.launch(plan, Some(&file), site, settings, &self.judging).await
    }
}

impl Evaluate {
    pub async fn run(self) -> Result<()> {
        let plan = self.evaluation.plan();
        let site = self.launcher.connect(&plan).await?;
        self.launcher.launch(plan, None, site, None, &AcceptFlags::default()).await
    }
}
