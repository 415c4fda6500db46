//! The agent without a collector or a store client, for training containers.

use clap::{Args, CommandFactory, Parser};
use std::process::ExitCode;
use trainmeter_agent::delivery::{self, CollectorCredentials, CollectorUrl, Link, ShipOptions};
use trainmeter_agent::doctor::{self, Diagnosis, Severity};
use trainmeter_agent::gpu::probe::{self, ProbeOptions};
use trainmeter_agent::job::{RunOptions, sshd};
use trainmeter_agent::run::{self, Destination};
use trainmeter_agent::{cli, hang, recorder};
use trainmeter_analysis::{headline, stopping_rule};

/// Measures a training job and streams its records to a trainmeter collector.
#[derive(Parser)]
#[command(name = "trainmeter-agent", version)]
enum Command {
    /// Run a command and measure it
    Run {
        #[command(flatten)]
        to: Collector,
        #[command(flatten)]
        options: Box<RunOptions>,
    },
    /// Deliver a spool that a job writes or has left behind
    Ship {
        #[command(flatten)]
        to: Collector,
        #[command(flatten)]
        options: ShipOptions,
    },
    /// Say which GPUs and metrics are visible here, and whether the collector lets us in
    Doctor {
        #[command(flatten)]
        to: Collector,
        /// Print the checks as JSON
        #[arg(long)]
        json: bool,
    },
    /// Start sshd so that its sessions can report to this agent; `run` does so itself where it sees sshd started
    Sshd {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<std::ffi::OsString>,
    },
    #[command(hide = true)]
    Record(Collector),
    #[command(hide = true)]
    Probe(ProbeOptions),
    #[command(hide = true)]
    ReadStack { pid: i32 },
    #[command(hide = true)]
    TrialJob {
        #[arg(long)]
        stays: bool,
    },
}

#[derive(Args)]
struct Collector {
    /// The collector's address, such as http://collector:7447, or several replicas' with commas between
    #[arg(long, value_name = "URL", env = "TRAINMETER_COLLECTOR")]
    collector: Option<CollectorUrl>,
    #[command(flatten)]
    pass: CollectorCredentials,
}

impl Collector {
    fn url(&self) -> &CollectorUrl {
        self.collector.as_ref().unwrap_or_else(|| {
            cli::refuse("--collector URL is needed; `trainmeter` can also write to a store")
        })
    }

    fn link(&self) -> Link {
        Link::Remote(self.url().clone(), self.pass.clone())
    }
}

fn examine(to: &Collector) -> anyhow::Result<Vec<Diagnosis>> {
    let mut checks = doctor::machine()?;
    match to.collector {
        Some(_) => checks.extend(doctor::collector(&to.link())?),
        None => checks.push(Diagnosis::new(
            "collector",
            Severity::Note,
            "not checked; pass --collector, or in a pod ask in the container trainmeter-ship",
        )),
    }
    Ok(checks)
}

fn main() -> ExitCode {
    match cli::parse(Command::command()).0 {
        Command::Run { options, .. } if options.sidecar => run::run(*options, Destination::default()),
        Command::Run { to, options } => run::run(*options, Destination::collector(to.url(), &to.pass)),
        Command::Ship { to, options } => {
            let link = to.link();
            cli::exit(delivery::ship(&options, async || Ok(link.clone()), headline))
        }
        Command::Doctor { to, json } => {
            cli::exit(examine(&to).and_then(|checks| doctor::report(&checks, json)))
        }
        Command::Sshd { command } => sshd::become_it(&command),
        Command::TrialJob { stays } => cli::exit(doctor::trial_job(stays)),
        Command::Record(to) => recorder::record(async move || Ok(to.link()), headline, stopping_rule),
        Command::ReadStack { pid } => cli::exit(hang::stacks::serve(pid)),
        Command::Probe(options) => cli::exit(probe::serve(&options)),
    }
}
