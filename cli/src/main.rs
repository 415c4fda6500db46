//! The `trainmeter` binary: the agent, the collector and the reader in one.

mod accept;
mod archive;
mod collect;
mod compare;
mod destination;
mod doctor;
mod edit;
mod files;
mod fleet;
mod format;
mod gate;
mod import;
mod kubernetes;
mod lease;
mod logs;
mod outlets;
mod pages;
mod parse;
mod read;
mod remove;
mod results;
mod selection;
mod submit;
mod sweep;
mod table;
mod team;
mod watch;

use clap::{CommandFactory, Parser};
use destination::Target;
use std::process::ExitCode;
use team::TeamSettings;
use tokio::sync::watch::Receiver;
use trainmeter_agent::delivery::{self, ShipOptions};
use trainmeter_agent::gpu::probe::{self, ProbeOptions};
use trainmeter_agent::job::{RunOptions, sshd};
use trainmeter_agent::{cli, hang, heap, recorder, run, user};
use trainmeter_analysis::{headline, stopping_rule};
use trainmeter_proto::text;

/// Tells how fast a training job really ran, and what its GPUs did meanwhile.
#[derive(Parser)]
#[command(name = "trainmeter", version)]
enum Command {
    /// Run a command and measure it
    Run {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        options: Box<RunOptions>,
    },
    /// Run a command for each combination of some values, or on each node of a Slurm allocation
    Sweep(Box<sweep::Sweep>),
    /// Put runs side by side, with a row for each setting
    Table(Box<table::Table>),
    /// Give each node a verdict from its runs, and write a document to sign
    Accept(Box<accept::Accept>),
    /// List the runs in a store
    List(Box<read::List>),
    /// Say who used the GPUs' hours, and what those were lost to
    Usage(Box<fleet::Usage>),
    /// Rank the nodes by their faults and their speed, or give one's history
    Nodes(Box<fleet::Nodes>),
    /// Show one run
    Show(read::Show),
    /// Print what a run's job has printed
    Logs(logs::Logs),
    /// Change a run's name, labels or note, or add what its flags forgot
    Edit(Box<edit::Edit>),
    /// Show where a run's ranks were when it last stood still
    Stacks(read::Stacks),
    /// Follow a run's rate, progress and GPUs until it ends
    Watch(watch::Watch),
    /// Say whether runs are worse than a baseline, and what differed
    Compare(Box<compare::Compare>),
    /// Hold the newest run of a name against the level of those before it
    Gate(Box<gate::Gate>),
    /// Write a run's report as one HTML page
    Report(pages::Report),
    /// Serve pages of the runs, live ones too
    Serve(Box<pages::Serve>),
    /// Get a result from a saved log
    Parse(Box<parse::Parse>),
    /// Copy a run's files to a folder
    Download(files::Download),
    /// Send a run to MLflow
    Export(outlets::Export),
    /// Add a JSON file's values to a run's metrics
    Attach(files::Attach),
    /// Run the jobs of a file on Kubernetes, wait for them, and print their results
    Submit(Box<submit::Submit>),
    /// Evaluate a model on Kubernetes, with the flags of `arena evaluate model`
    Evaluate(Box<submit::Evaluate>),
    /// Make runs of the results that kubebench or the EKS runner left
    Import(import::Import),
    /// Receive records from agents and write them to a store
    Collector(collect::Collect),
    /// Add the agent to the jobs in a file of Kubernetes manifests
    Inject(kubernetes::Inject),
    /// Add the agent to labelled pods as Kubernetes creates them
    Webhook(kubernetes::Webhook),
    /// Say what is visible and reachable from here, or what would be measured of a job
    Doctor(doctor::Doctor),
    /// Copy runs that have ended to another store
    Archive(archive::Archive),
    /// Check every file of a store's runs
    Verify(archive::Verify),
    /// Derive a run's files again from its records
    Rebuild(archive::Rebuild),
    /// Remove runs by their ids
    Delete(remove::Delete),
    /// Remove old runs
    Prune(remove::Prune),
    /// Deliver a spool that a job writes or has left behind
    Ship {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        options: ShipOptions,
    },
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Start sshd so that its sessions can report to this agent; `run` does so itself where it sees sshd started
    Sshd {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<std::ffi::OsString>,
    },
    #[command(hide = true)]
    Record(Target),
    #[command(hide = true)]
    Probe(ProbeOptions),
    #[command(hide = true)]
    ReadStack { pid: i32 },
}

impl Command {
    /// The others run beside a job that has started, and a file that is being edited must not stop them.
    fn needs_team_settings(&self) -> bool {
        !matches!(
            self,
            Self::Record(_)
                | Self::Probe(_)
                | Self::ReadStack { .. }
                | Self::Sshd { .. }
                | Self::Completions { .. }
        )
    }
}

fn main() -> ExitCode {
    let team = TeamSettings::read();
    let (command, matches) = cli::parse::<Command>(
        team.iter().fold(Command::command(), |command, team| team.as_defaults(command)),
    );
    let team_labels = match team {
        Ok(team) => team.labels,
        Err(error) if command.needs_team_settings() => {
            cli::refuse(&text::printable_lines(&format!("{error:#}")))
        }
        Err(_) => Vec::new(),
    };
    let outcome = match command {
        Command::Run { options, .. } if options.sidecar => return run::run(*options, Default::default()),
        Command::Run { target, mut options } => {
            options.description.team_labels = team_labels;
            return run::run(*options, target.settle_for_jobs(&matches).destination());
        }
        Command::Sweep(mut sweep) => {
            sweep.target = sweep.target.settle_for_jobs(&matches);
            block_on(sweep.run())
        }
        Command::Table(command) => block_on(command.run()),
        Command::Usage(command) => block_on(command.run()),
        Command::Nodes(command) => block_on(command.run()),
        Command::Accept(command) => block_on(command.run()),
        Command::Logs(command) => block_on(command.run()),
        Command::Edit(command) => block_on(command.run()),
        Command::Sshd { command } => return sshd::become_it(&command),
        Command::List(list) => block_on(list.run()),
        Command::Show(show) => block_on(show.run()),
        Command::Stacks(stacks) => block_on(stacks.run()),
        Command::Parse(parse) => block_on(parse.run(team_labels)),
        Command::Download(command) => block_on(command.run()),
        Command::Export(command) => block_on(command.run()),
        Command::Attach(command) => block_on(command.run()),
        Command::Submit(command) => block_on(command.run(team_labels)),
        Command::Evaluate(command) => block_on(command.run()),
        Command::Import(command) => block_on(command.run()),
        Command::Watch(command) => block_on(command.run()),
        Command::Compare(command) => block_on(command.run()),
        Command::Gate(command) => block_on(command.run()),
        Command::Report(command) => block_on(command.run()),
        Command::Serve(command) => block_on(command.run()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "trainmeter", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Collector(collect) => {
            heap::share_between_threads();
            heap::return_large_buffers_at_once();
            block_on(collect.run())
        }
        Command::Inject(inject) => block_on(inject.run()),
        Command::Webhook(webhook) => block_on(webhook.run()),
        Command::Doctor(mut doctor) => {
            doctor.target = doctor.target.settle(&matches);
            block_on(doctor.run())
        }
        Command::Archive(archive) => block_on(archive.run()),
        Command::Verify(verify) => block_on(verify.run()),
        Command::Rebuild(rebuild) => block_on(rebuild.run()),
        Command::Delete(delete) => block_on(delete.run()),
        Command::Prune(prune) => block_on(prune.run()),
        Command::Ship { target, options } => {
            let target = target.settle_for_jobs(&matches);
            delivery::ship(&options, async || target.link().await, headline)
        }
        Command::Record(target) => {
            let target = target.settle(&matches);
            return recorder::record(async move || target.link().await, headline, stopping_rule);
        }
        Command::Probe(options) => probe::serve(&options),
        Command::ReadStack { pid } => hang::stacks::serve(pid),
    };
    match outcome.as_ref().err().and_then(|error| error.downcast_ref()) {
        Some(Exit(code)) => ExitCode::from(*code),
        None => cli::exit(outcome),
    }
}

/// An error that is only an exit code, since all has been said.
#[derive(Debug)]
struct Exit(u8);

impl Exit {
    const INTERRUPTED: Self = Self(130);
}

impl std::fmt::Display for Exit {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "exit code {}", self.0)
    }
}

/// The wait for the next SIGTERM or SIGINT.
fn stop_signal() -> anyhow::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Becomes true at Ctrl-C. A second one is not held up by the cleaning. Each has its message.
fn interruption(at_first: &'static str, at_second: String) -> anyhow::Result<Receiver<bool>> {
    let (first, (raise, interrupted)) = (stop_signal()?, tokio::sync::watch::channel(false));
    tokio::spawn(async move {
        first.await;
        let second = stop_signal();
        user::say(at_first);
        raise.send_replace(true);
        second?.await;
        user::say(&at_second);
        std::process::exit(Exit::INTERRUPTED.0.into());
        #[expect(unreachable_code, reason = "it gives the block its type")]
        anyhow::Ok(())
    });
    Ok(interrupted)
}

/// `-` is standard input.
fn read_input(path: &std::path::Path, limit_bytes: usize) -> anyhow::Result<Vec<u8>> {
    let read = match path == "-" {
        true => text::read_at_most(std::io::stdin(), limit_bytes),
        false => std::fs::File::open(path).and_then(|file| text::read_at_most(file, limit_bytes)),
    };
    anyhow::Context::with_context(read, || format!("cannot read {}", path.display()))
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    // A call into a hung file system must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Data goes to stdout, with nothing in it that could steer a terminal.
fn print(text: &str) -> anyhow::Result<()> {
    print_raw(&text::printable_lines(text))
}

/// A reader that has seen enough, such as `head`, is no error.
fn print_raw(text: &str) -> anyhow::Result<()> {
    use std::io::{ErrorKind, Write};
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_flags_of_a_command_collide() {
        <super::Command as clap::CommandFactory>::command().debug_assert();
    }
}
