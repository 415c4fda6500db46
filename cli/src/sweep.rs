//! `trainmeter sweep`

use crate::accept::{AcceptFlags, exit_by};
use crate::destination::Target;
use crate::format::RowFormat;
use crate::results::{Results, directly};
use crate::table::TableFlags;
use crate::{Exit, interruption, print};
use anyhow::{Result, ensure};
use serde_json::json;
use std::path::PathBuf;
use std::time::Duration;
use trainmeter_agent::{cli, user};
use trainmeter_analysis::table::{Trial, table};
use trainmeter_collector::ingest::Collector;
use trainmeter_kubernetes::file::File;
use trainmeter_model::matrix::SERIES_LABEL;
use trainmeter_model::text::plural;
use trainmeter_render::acceptance;
use trainmeter_sweep::{Options, Plan, Series};

/// A trial's run is read when its agents have gone, so one that is silent for this long has ended.
const LEASE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(
    after_help = "It exits with 1 if a trial failed for another reason than memory. With --each, it exits as `accept` does."
)]
pub struct Sweep {
    /// A benchmark file, as for `submit`; flags outrank it
    #[arg(long, short, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Only print each trial's command
    #[arg(long, conflicts_with = "resume")]
    dry_run: bool,
    #[command(flatten)]
    output: TableFlags,
    #[command(flatten)]
    pub target: Target,
    /// With --collector, its --http address, from which the results are read
    #[arg(long, value_name = "URL", env = "TRAINMETER_SERVER")]
    server: Option<url::Url>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    judging: AcceptFlags,
}

impl Sweep {
    async fn open_results(&self) -> Result<Results> {
        match (self.target.remote(), &self.server) {
            (None, _) => Ok(Collector::reader(self.target.store.for_writing().await?, LEASE)),
            (Some(_), None) => cli::refuse(
                "with a collector, give --server too, from which the results are read; or give --store",
            ),
            (Some(_), Some(url)) => {
                let results = directly(url, &self.target.pass).await?;
                results.running().await.map(|_| results)
            }
        }
    }

    pub async fn run(mut self) -> Result<()> {
        if let Some(path) = &self.file {
            let content = crate::read_input(path, trainmeter_proto::limits::SETTINGS_BYTES)?;
            self.options.add_file(&File::parse(&path.display().to_string(), &content)?)?;
        }
        if self.judging.is_given() && self.options.each.is_none() {
            cli::refuse("--min, --tolerance and --output are for the verdicts of --each");
        }
        let plan = Plan::of(&self.options).unwrap_or_else(|reason| cli::refuse(&reason));
        if self.dry_run {
            return print(&String::from_iter(plan.trials.iter().map(|trial| trial.shell_line() + "\n")));
        }
        let results = self.open_results().await?;
        let mut series = Series::open(&plan, &self.options, &*results).await?;
        let interrupted = interruption("interrupted; ending the trials that run", "stopped".into())?;
        series.run(&self.target.destination().recorder_args, interrupted.clone()).await?;

        let ended = || {
            plan.trials
                .iter()
                .zip(&series.outcomes)
                .filter_map(|(trial, outcome)| Some((trial, outcome.as_ref()?)))
        };
        let trials = ended().map(|(trial, outcome)| Trial {
            name: String::new(),
            parameters: trial.case.cell.clone(),
            nodes: trial.case.nodes.clone(),
            has_succeeded: outcome.failure.is_none(),
            gpus: None,
            result: outcome.result.as_ref(),
        });
        let (unit, subject) = (&self.output.unit, format!("{SERIES_LABEL}={}", series.id));
        let table = table(&Vec::from_iter(trials), unit.as_deref());
        let runs = Vec::from_iter(ended().filter_map(|(_, outcome)| outcome.result.as_ref()));
        let is_judged = !plan.nodes.is_empty() && !*interrupted.borrow();
        let cluster = is_judged.then(|| {
            self.judging.judge(&runs, &self.judging.criteria(unit.clone(), plan.nodes.clone()), &subject)
        });
        let judged = cluster.as_ref().and_then(|cluster| cluster.as_ref().ok());
        self.output.print(
            &table,
            &json!({"series": series.id, "rows": table.rows, "notes": table.notes, "acceptance": judged}),
        )?;
        if let Some(cluster) = judged.filter(|_| self.output.format.get() == RowFormat::Text) {
            print(&format!("\n{}", acceptance::text(cluster)))?;
        }

        let failed =
            Vec::from_iter(ended().map(|(_, outcome)| outcome).filter(|outcome| outcome.failure.is_some()));
        let is_wrong =
            failed.len() == plan.trials.len() || !failed.iter().all(|outcome| outcome.ran_out_of_memory());
        if is_wrong || *interrupted.borrow() {
            user::say(&format!("to go on with this series, add --resume {}", series.id));
        }
        ensure!(!*interrupted.borrow(), Exit::INTERRUPTED);
        if let Some(cluster) = cluster {
            exit_by(cluster?.verdict)?;
        }
        ensure!(!is_wrong, "{} of {} failed", failed.len(), plural(plan.trials.len(), "trial"));
        Ok(())
    }
}
