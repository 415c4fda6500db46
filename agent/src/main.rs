//! The agent without a collector or a store client, for training containers.

use clap::{Args, Parser};
use std::process::ExitCode;
use trainmeter_agent::delivery::{self, CollectorUrl, ShipOptions};
use trainmeter_agent::gpu::probe::{self, ProbeOptions};
use trainmeter_agent::run::{self, Destination, RunOptions};
use trainmeter_agent::{cli, recorder};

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
    /// Deliver records that a run could not
    Ship {
        #[command(flatten)]
        to: Collector,
        #[command(flatten)]
        options: ShipOptions,
    },
    #[command(hide = true)]
    Record(Collector),
    #[command(hide = true)]
    Probe(ProbeOptions),
}

#[derive(Args)]
struct Collector {
    /// The collector's address, such as http://collector:7447
    #[arg(long, value_name = "URL", env = "TRAINMETER_COLLECTOR")]
    collector: CollectorUrl,
}

fn main() -> ExitCode {
    match cli::parse().0 {
        Command::Run { to, options } => run::run(*options, Destination::collector(&to.collector)),
        Command::Ship { to, options } => {
            cli::exit(delivery::ship(&options, async || Ok(to.collector.link())))
        }
        Command::Record(to) => cli::exit(recorder::record(async move || Ok(to.collector.link()))),
        Command::Probe(options) => cli::exit(probe::serve(&options)),
    }
}
