//! `trainmeter compare`

use crate::results::ResultsFlags;
use crate::{Exit, print};
use anyhow::Result;
use trainmeter_agent::cli;
use trainmeter_analysis::compare::{self, Comparison, Rules, Verdict};
use trainmeter_collector::reader::{self, ComparisonRequest, Selection};
use trainmeter_model::text::pretty_json;
use trainmeter_render::comparison as render;

#[derive(Clone, Copy, clap::ValueEnum)]
enum OutputFormat {
    Text,
    Json,
    Markdown,
    Junit,
}

#[derive(clap::Args)]
#[command(after_help = "It exits with 0 for a pass, 3 if it is inconclusive, and 4 for a regression.")]
pub struct Compare {
    /// Ids with commas between them, or a selection such as name=bert,last=5 or branch=main
    #[arg(value_name = "BASELINE")]
    first: Selection,
    /// The same. With --min it may stand alone, with no baseline
    #[arg(value_name = "CANDIDATE")]
    second: Option<Selection>,
    /// The least throughput that passes, for each run
    #[arg(long, value_name = "RATE", value_parser = rate)]
    min: Option<f64>,
    #[command(flatten)]
    judging: Judging,
    #[command(flatten)]
    results: ResultsFlags,
}

/// The flags that `compare` and `gate` share.
#[derive(clap::Args)]
pub struct Judging {
    /// How much worse still passes
    #[arg(long, value_name = "PERCENT", default_value = "5%", value_parser = compare::tolerance)]
    tolerance: f64,
    /// Such as samples/s, which `compare` then judges also across batch sizes [default: the baseline's headline]
    #[arg(long)]
    unit: Option<String>,
    /// Also judge this metric; may be repeated
    #[arg(long, value_name = "NAME[:higher|lower]", value_parser = metric)]
    metric: Vec<(String, Option<bool>)>,
    #[arg(long, value_enum, default_value = "text")]
    format: OutputFormat,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

pub fn rate(text: &str) -> Result<f64, String> {
    let rate = text.replace('_', "").parse::<f64>().ok().filter(|rate| rate.is_finite() && *rate > 0.0);
    rate.ok_or_else(|| "expected a number above zero; --unit gives its unit".into())
}

fn metric(text: &str) -> Result<(String, Option<bool>), String> {
    Ok(match text.rsplit_once(':') {
        Some((name, direction @ ("higher" | "lower"))) => (name.into(), Some(direction == "higher")),
        _ => (text.into(), None),
    })
}

impl Compare {
    pub async fn run(self) -> Result<()> {
        let (mut baseline, mut candidate) = match self.second {
            Some(second) => (Some(self.first), second),
            None if self.min.is_some() && self.judging.metric.is_empty() => (None, self.first),
            None => cli::refuse("give a baseline and a candidate, or a candidate and --min"),
        };
        let rules = Rules { min: self.min, ..self.judging.rules() };
        let results = match &mut baseline {
            Some(baseline) => self.results.open_selections([baseline, &mut candidate]).await?,
            None => self.results.open_selections([&mut candidate]).await?,
        };
        let question = ComparisonRequest { baseline, candidate, rules };
        let comparison = reader::compare(&*results, &question, &Default::default()).await?;
        self.judging.pronounce(&comparison)
    }
}

impl Judging {
    pub fn rules(&self) -> Rules {
        Rules {
            tolerance: self.tolerance,
            unit: self.unit.clone(),
            metrics: self.metric.clone(),
            ..Rules::default()
        }
    }

    pub fn wants_json(&self) -> bool {
        self.json || matches!(self.format, OutputFormat::Json)
    }

    /// Prints it, and gives its verdict as the exit code.
    pub fn pronounce(&self, comparison: &Comparison) -> Result<()> {
        print(&match if self.json { OutputFormat::Json } else { self.format } {
            OutputFormat::Text => render::text(comparison),
            OutputFormat::Json => pretty_json(comparison),
            OutputFormat::Markdown => render::markdown(comparison),
            OutputFormat::Junit => render::junit(comparison),
        })?;
        match comparison.verdict {
            Verdict::Pass => Ok(()),
            Verdict::Inconclusive => anyhow::bail!(Exit(3)),
            Verdict::Regression => anyhow::bail!(Exit(4)),
        }
    }
}
