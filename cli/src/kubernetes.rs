//! `trainmeter inject` and `trainmeter webhook`

use crate::collect::{address, become_a_service};
use crate::print_raw;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use trainmeter_agent::delivery::CollectorUrl;
use trainmeter_agent::user;
use trainmeter_collector::access::TokenFile;
use trainmeter_collector::listener::{Listener, Tls};
use trainmeter_kubernetes::cluster::Cluster;
use trainmeter_kubernetes::inject::{
    self, DEFAULT_IMAGE, InjectSettings, Token, architecture, ca_for_pods, quantity,
};
use trainmeter_kubernetes::manifests::{self, PodTemplate};
use trainmeter_kubernetes::registry::Registries;
use trainmeter_kubernetes::{webhook, yaml};
use trainmeter_model::text::{plural, pretty_json};
use trainmeter_proto::limits::SETTINGS_BYTES;
use trainmeter_proto::text;

#[derive(clap::Args, Clone)]
struct InjectionFlags {
    /// The collector's address as pods reach it
    #[arg(long, value_name = "URL", env = "TRAINMETER_COLLECTOR")]
    collector: CollectorUrl,
    /// The agent's image
    #[arg(long, env = "TRAINMETER_IMAGE", default_value = DEFAULT_IMAGE)]
    image: String,
    /// Those that it is built for, such as amd64,arm64; a pod that may run on another is left unmeasured
    #[arg(long, value_name = "NAMES", env = "TRAINMETER_ARCHITECTURES", value_delimiter = ',')]
    #[arg(default_value = architecture::own())]
    architectures: Vec<String>,
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    pull_policy: String,
    /// A Secret in the job's namespace for pulling that image; may be repeated
    #[arg(long, value_name = "NAME")]
    pull_secret: Vec<String>,
    /// The certificates that pods trust for an https:// collector, as PEM
    #[arg(long, value_name = "FILE", env = "TRAINMETER_CA_FILE")]
    ca_file: Option<PathBuf>,
    /// A Secret in the job's namespace whose key `token` the collector accepts [default: the pod's service account]
    #[arg(long, value_name = "NAME")]
    token_secret: Option<String>,
    /// Deliver from the training container, as clusters before Kubernetes 1.29 need
    #[arg(long)]
    no_sidecar: bool,
    /// What each of our containers requests, and is limited to
    #[arg(long, value_name = "QUANTITY", default_value = inject::DEFAULT_CPU, value_parser = quantity)]
    cpu: String,
    #[arg(long, value_name = "QUANTITY", default_value = inject::DEFAULT_MEMORY, value_parser = quantity)]
    memory: String,
    #[command(flatten)]
    registries: Registries,
}

impl InjectionFlags {
    fn settings(&self) -> Result<InjectSettings> {
        let read_ca = |path: &PathBuf| ca_for_pods(text::decode(&crate::read_input(path, SETTINGS_BYTES)?));
        Ok(InjectSettings {
            image: self.image.clone(),
            architectures: self.architectures.clone(),
            pull_policy: self.pull_policy.clone(),
            pull_secrets: self.pull_secret.clone(),
            collector: self.collector.clone(),
            ca: self.ca_file.as_ref().map(read_ca).transpose()?,
            token: self.token_secret.clone().map_or(Token::ServiceAccount, Token::Secret),
            sidecar: !self.no_sidecar,
            cpu: self.cpu.clone(),
            memory: self.memory.clone(),
        })
    }
}

#[derive(clap::Args)]
pub struct Inject {
    /// Manifests in YAML or JSON, or - for standard input
    #[arg(long, short, value_name = "FILE", alias = "filename")]
    file: PathBuf,
    #[command(flatten)]
    flags: InjectionFlags,
    /// Print JSON: the one manifest, or a List
    #[arg(long)]
    json: bool,
}

/// A file's documents and the pod templates in them.
pub fn read_jobs(path: &Path) -> Result<(Vec<Value>, Vec<PodTemplate>)> {
    let documents = yaml::read(&crate::read_input(path, SETTINGS_BYTES)?)
        .with_context(|| format!("cannot read {}", path.display()))?;
    let targets = manifests::targets(&documents)?;
    ensure!(
        !targets.is_empty(),
        "{} has no Pod, Job, CronJob, JobSet, MPIJob, PyTorchJob, TFJob, LeaderWorkerSet or other job to measure; \
         `submit --dry-run` makes such of a benchmark file",
        path.display()
    );
    Ok((documents, targets))
}

impl Inject {
    pub async fn run(self) -> Result<()> {
        let (settings, (mut documents, targets)) = (self.flags.settings()?, read_jobs(&self.file)?);
        let mut failures = 0;
        for target in &targets {
            if let Err(reason) = architecture::check_wishes(&target.template, &settings.architectures) {
                user::say(&format!("warning: {} is left unmeasured: {reason}", target.title));
                continue;
            }
            let image = target.entrypoint(&self.flags.registries).await;
            if let Err(error) =
                image.and_then(|image| target.inject(&mut documents, &settings, image.as_ref()))
            {
                user::say(&format!("{}: {error:#}", target.title));
                failures += 1;
            }
        }
        ensure!(
            failures == 0,
            "{} cannot be injected, so nothing is printed",
            plural(failures, "pod template")
        );
        if self.flags.image == DEFAULT_IMAGE {
            user::say(&format!(
                "note: the pods start only on nodes that have {DEFAULT_IMAGE}; --image names your registry's copy"
            ));
        }
        print_manifests(&documents, self.json)
    }
}

pub fn print_manifests(documents: &[Value], as_json: bool) -> Result<()> {
    print_raw(&match documents {
        [one] if as_json => pretty_json(one),
        several if as_json => pretty_json(&json!({"apiVersion": "v1", "kind": "List", "items": several})),
        all => yaml::write(all)?,
    })
}

#[derive(clap::Args)]
pub struct Webhook {
    /// Where the API server connects; the path is /mutate, or /mutate-by-namespace for pods with no label
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443", value_parser = address)]
    listen: SocketAddr,
    /// The PEM certificate chain, which is read again when it changes
    #[arg(long, value_name = "FILE")]
    tls_cert: PathBuf,
    /// The certificate's PEM key
    #[arg(long, value_name = "FILE")]
    tls_key: PathBuf,
    /// Use a pod's pull secrets to find its image's entry point
    #[arg(long)]
    read_pull_secrets: bool,
    /// Pull secrets are used only for calls to /mutate/TOKEN, with a token of this file
    #[arg(long, value_name = "FILE", requires = "read_pull_secrets")]
    caller_token_file: Option<PathBuf>,
    #[command(flatten)]
    flags: InjectionFlags,
}

impl Webhook {
    pub async fn run(self) -> Result<()> {
        let (stop, flags) = (become_a_service()?, self.flags);
        flags.settings()?;
        if self.read_pull_secrets && self.caller_token_file.is_none() {
            tracing::warn!(
                "pull secrets are not used, since anybody could ask with them; add --caller-token-file"
            );
        }
        let caller_tokens = self.caller_token_file.map(TokenFile::open).transpose()?;
        let cluster = Cluster::connect().await;
        let cluster = cluster
            .inspect_err(|error| {
                tracing::warn!("{error:#}; going on without counts of pods, and without Events")
            })
            .ok();
        let listener = Listener::bind(self.listen, Some(Tls::open(self.tls_cert, self.tls_key)?)).await?;
        tracing::info!("injecting {}; listening on {}", flags.image, listener.address);
        let registries = flags.registries.clone();
        webhook::Webhook::new(move || flags.settings(), cluster, registries, caller_tokens)
            .serve(listener, stop)
            .await
    }
}
