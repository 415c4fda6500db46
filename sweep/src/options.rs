//! The flags of `sweep`, and what a benchmark file adds to them.

use crate::run_flags::RunFlags;
use anyhow::{Result, ensure};
use std::time::Duration;
use trainmeter_agent::cli;
use trainmeter_kubernetes::file::File;
use trainmeter_kubernetes::plan::Benchmark;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Each {
    Node,
    /// Each node with two others
    Pair,
}

#[derive(clap::Args)]
pub struct Options {
    /// The name of each run [default: the script's name]
    #[arg(long, env = "TRAINMETER_NAME", value_parser = trainmeter_agent::job::options::name)]
    pub name: Option<String>,
    /// A name and its values, for {NAME} in the command; may be repeated, and every combination is run
    #[arg(long = "parameter", short = 'p', value_name = "NAME=A,B", value_parser = parameter)]
    pub matrix: Vec<(String, Vec<String>)>,
    /// How often each combination is run [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub repeats: Option<u32>,
    /// The longest that a trial may take; it then fails [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = cli::duration)]
    pub timeout: Option<Duration>,
    /// How many trials may run at once [default: 1, and with --each as many as there are nodes for]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub concurrency: Option<u32>,
    /// Go on with a series: keep the trials that succeeded, and run the rest [default: the latest of this name]
    #[arg(long, value_name = "SERIES")]
    pub resume: Option<Option<String>>,
    /// Pass the trials' output on to standard error; `trainmeter logs` has it anyway
    #[arg(long)]
    pub show_output: bool,

    /// Run on each node or each pair of the Slurm allocation, side by side, and give each node a verdict
    #[arg(long, help_heading = "On Slurm")]
    pub each: Option<Each>,
    /// Only these nodes, as Slurm writes them
    #[arg(long, value_name = "NODES", help_heading = "On Slurm")]
    pub nodelist: Option<String>,
    /// How often the command is started on each node of a trial
    #[arg(long, value_name = "N", default_value = "1", help_heading = "On Slurm")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub tasks_per_node: u32,
    /// More flags for srun, such as '--mpi=pmix --gpus-per-node=8'
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, help_heading = "On Slurm")]
    pub srun: Option<String>,

    #[command(flatten)]
    pub run_flags: RunFlags,
    /// The job
    #[arg(trailing_var_arg = true)]
    pub command: Vec<String>,
}

fn parameter(text: &str) -> Result<(String, Vec<String>), String> {
    let is_a_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
    let given = text.split_once('=').filter(|(name, values)| is_a_name(name) && !values.is_empty());
    let (name, values) = given.ok_or("expected a name and its values, such as bs=32,64,128")?;
    Ok((name.into(), values.split(',').map(|value| value.trim().into()).collect()))
}

impl Options {
    /// Flags outrank the file.
    pub fn add_file(&mut self, file: &File) -> Result<()> {
        let benchmark = Benchmark::for_a_sweep(file);
        self.timeout = self.timeout.or(benchmark.timeout(file, "/0"));
        if let Some(nodes) = &benchmark.nodes {
            self.each.get_or_insert(if nodes.group_size(file, "/0/nodes") == 2 {
                Each::Pair
            } else {
                Each::Node
            });
            self.nodelist = self.nodelist.take().or((!nodes.names.is_empty()).then(|| nodes.names.join(",")));
        }
        if self.command.is_empty() && !benchmark.command.is_null() {
            self.command = match benchmark.command.as_str() {
                Some(line) => ["sh", "-c", line].map(Into::into).into(),
                None => file.read("/0/command"),
            };
        }
        ensure!(file.mistakes().is_empty(), "nothing was run:\n{}", file.mistakes().join("\n"));
        self.name = self.name.take().or(Some(benchmark.name).filter(|name| !name.is_empty()));
        (self.repeats, self.concurrency) =
            (self.repeats.or(benchmark.repeats), self.concurrency.or(benchmark.concurrency));
        let own = benchmark
            .matrix
            .into_iter()
            .filter(|(name, _)| self.matrix.iter().all(|(given, _)| given != name));
        self.matrix.splice(..0, Vec::from_iter(own));
        let (flags, inside) = (&mut self.run_flags.0, String::from("--inside"));
        flags.splice(..0, benchmark.labels.iter().map(|(key, value)| format!("--label={key}={value}")));
        flags.extend((benchmark.inside && !flags.contains(&inside)).then_some(inside));
        Ok(())
    }
}
