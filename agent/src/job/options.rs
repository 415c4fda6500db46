//! The flags of `run`. Each is also read from `TRAINMETER_<FLAG>`.

use crate::cli::{self, duration};
use crate::logs::{ParseOptions, Pattern};
use crate::redact::Secrets;
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use trainmeter_proto::{Declared, Start, limits, names};

const SMALLEST_SPOOL: ByteSize = ByteSize::kib(64);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args, Serialize, Deserialize)]
pub struct RunOptions {
    #[command(flatten)]
    pub description: Description,

    /// How many agents the run has [default: the launcher's count]
    #[arg(long, value_name = "N", env = "TRAINMETER_AGENTS", help_heading = "Runs of several agents")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub agents: Option<u32>,
    /// The run ends when this command does, and takes its status
    #[arg(long, env = "TRAINMETER_LEAD", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = "Runs of several agents")]
    pub lead: bool,
    /// As --lead, for the member with this rank only
    #[arg(long, value_name = "N", env = "TRAINMETER_LEAD_RANK", help_heading = "Runs of several agents")]
    pub lead_rank: Option<u32>,
    /// The run has succeeded once so many members of this role have
    #[arg(long, value_name = "N", env = "TRAINMETER_ENOUGH", help_heading = "Runs of several agents")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub enough: Option<u32>,
    /// This member's role [default: worker, or launcher]
    #[arg(long, env = "TRAINMETER_ROLE", value_parser = name, help_heading = "Runs of several agents")]
    pub role: Option<String>,
    /// This member's rank in its role [default: the launcher's]
    #[arg(long, value_name = "N", env = "TRAINMETER_RANK", help_heading = "Runs of several agents")]
    pub rank: Option<u32>,

    /// Time each rank's steps from inside its PyTorch process, to find slow ranks and the rate of a silent job
    #[arg(long, env = "TRAINMETER_INSIDE", value_parser = BoolishValueParser::new(), help_heading = "Ranks and hangs")]
    pub inside: bool,
    /// The job hangs when it has not got on for this long [default: by its pace]
    #[arg(long, value_name = "DURATION", env = "TRAINMETER_HANG_AFTER", value_parser = duration)]
    #[arg(help_heading = "Ranks and hangs")]
    pub hang_after: Option<Duration>,
    /// What to do with a job that hangs
    #[arg(long, value_name = "ACTION", env = "TRAINMETER_ON_HANG", default_value = "report")]
    #[arg(help_heading = "Ranks and hangs")]
    pub on_hang: OnHang,

    /// End the job once its steady rate is known this closely, such as 2%; the run then counts as a success
    #[arg(long, value_name = "PERCENT", env = "TRAINMETER_UNTIL", value_parser = share, help_heading = "Ending early")]
    pub until: Option<f64>,
    /// End the job after so many steps; the run then counts as a success
    #[arg(long, value_name = "N", env = "TRAINMETER_MAX_STEPS", help_heading = "Ending early")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    pub max_steps: Option<u64>,
    /// When a sweep's trial times out. It is a variable, so that the agents on other nodes get it too.
    #[arg(long, hide = true, env = "TRAINMETER_DEADLINE_UNIX_S")]
    pub deadline_unix_s: Option<f64>,

    /// A JSON file that the job writes; it is kept, and its values join the result's metrics
    #[arg(long, value_name = "FILE", env = "TRAINMETER_RESULT_FILE", help_heading = "Recording")]
    pub result_file: Option<String>,
    /// A folder whose output/ and result/ the job writes to; they are made for it, and kept with the run
    #[arg(long, value_name = "DIR", env = "TRAINMETER_COLLECT", help_heading = "Recording")]
    pub collect: Option<String>,
    /// An empty file that gets the result's headline, as Kubernetes provides
    #[arg(long, value_name = "FILE", env = "TRAINMETER_TERMINATION_LOG", help_heading = "Recording")]
    pub termination_log: Option<String>,
    /// Also read throughput from these log files, or from the TensorBoard files in a folder; may be repeated
    #[arg(long, value_name = "GLOB", env = "TRAINMETER_FOLLOW", help_heading = "Recording")]
    #[arg(value_parser = glob)]
    pub follow: Vec<String>,
    /// Time between samples of the GPUs and the host
    #[arg(long, value_name = "DURATION", env = "TRAINMETER_INTERVAL", help_heading = "Recording")]
    #[arg(default_value = "1s", value_parser = interval)]
    pub interval: Duration,
    /// The most output to keep of an attempt: half from its start, half from its end
    #[arg(long, value_name = "SIZE", env = "TRAINMETER_MAX_OUTPUT", help_heading = "Recording")]
    #[arg(default_value = "8MiB", value_parser = size)]
    pub max_output: u64,
    /// Keep none of the job's output; throughput is still read from it
    #[arg(long, env = "TRAINMETER_NO_OUTPUT", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = "Recording")]
    pub no_output: bool,
    /// A local folder for records that are not yet stored [default: $TMPDIR if it is local, or /tmp]
    #[arg(long, value_name = "DIR", env = "TRAINMETER_SPOOL", help_heading = "Recording")]
    spool: Option<String>,
    /// The most that the spool holds; past half of it output is shed, and then measurements
    #[arg(long, value_name = "SIZE", env = "TRAINMETER_SPOOL_SIZE", help_heading = "Recording")]
    #[arg(default_value = "512MiB", value_parser = spool_size)]
    pub spool_size: u64,
    /// Only write the spool, and leave its delivery to `ship --follow`
    #[arg(long, env = "TRAINMETER_SIDECAR", value_parser = BoolishValueParser::new(), requires = "spool")]
    #[arg(help_heading = "Recording")]
    pub sidecar: bool,
    /// The longest wait for delivery after the job has ended
    #[arg(long, value_name = "DURATION", env = "TRAINMETER_FLUSH_TIMEOUT", help_heading = "Recording")]
    #[arg(default_value = "10s", value_parser = duration)]
    pub flush_timeout: Duration,
    /// Exit with 1 if the job succeeded and its result was not stored
    #[arg(long, env = "TRAINMETER_REQUIRE_STORED", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = "Recording")]
    pub require_stored: bool,
    /// Print no summary, only warnings
    #[arg(long, env = "TRAINMETER_QUIET", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = "Recording")]
    pub quiet: bool,
    /// The words that start the recorder and the probe [default: this program]
    #[arg(long, value_name = "ARGV", env = "TRAINMETER_HELPER", help_heading = "Recording")]
    pub helper: Option<String>,

    /// Exit once the flags are found valid
    #[arg(long, hide = true)]
    pub check_only: bool,

    /// The job
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum OnHang {
    /// Record its stacks, and leave it alone
    Report,
    /// Record its stacks, and end it to free its GPUs
    Terminate,
}

/// What the user can say about a job, whether it runs now or left a log.
#[derive(Args, Default, Serialize, Deserialize)]
pub struct Description {
    /// The run's name, and the start of its id [default: the script's name]
    #[arg(long, env = "TRAINMETER_NAME", value_parser = name)]
    pub name: Option<String>,
    /// The run's id; agents with the same id join one run [default: a new one]
    #[arg(long, value_name = "ID", env = "TRAINMETER_RUN_ID", value_parser = run_key)]
    pub run_id: Option<String>,
    /// A label for the run; may be repeated, and adds to those of TRAINMETER_LABEL
    #[arg(long, value_name = "K=V", value_parser = labels)]
    pub label: Vec<Labels>,
    #[arg(long, hide = true, value_name = "TRAINMETER_LABEL", env = "TRAINMETER_LABEL", value_parser = labels)]
    pub label_variable: Option<Labels>,
    /// Those of `trainmeter.toml`, which the others outrank.
    #[arg(skip)]
    pub team_labels: Labels,

    /// A regular expression with named groups, for a log format of your own
    #[arg(long, value_name = "REGEX", env = "TRAINMETER_PATTERN", help_heading = "The job's work")]
    pub pattern: Option<Pattern>,
    /// The counter that is the training, by part of its name as `parse --explain` lists it [default: worked out]
    #[arg(long, value_name = "NAME", env = "TRAINMETER_COUNTER", help_heading = "The job's work")]
    pub counter: Option<String>,
    /// Samples in one step of the whole job
    #[arg(long, value_name = "N", env = "TRAINMETER_SAMPLES_PER_STEP", value_parser = positive)]
    #[arg(help_heading = "The job's work")]
    pub samples_per_step: Option<f64>,
    /// Tokens in one step of the whole job
    #[arg(long, value_name = "N", env = "TRAINMETER_TOKENS_PER_STEP", value_parser = positive)]
    #[arg(help_heading = "The job's work")]
    pub tokens_per_step: Option<f64>,
    /// Floating-point operations for one token, forward and backward; gives MFU
    #[arg(long, value_name = "F", env = "TRAINMETER_FLOPS_PER_TOKEN", value_parser = positive)]
    #[arg(help_heading = "The job's work")]
    pub flops_per_token: Option<f64>,
    /// The model's active parameters; gives MFU at 6 operations each
    #[arg(long, value_name = "N", env = "TRAINMETER_PARAMETERS", value_parser = positive)]
    #[arg(help_heading = "The job's work")]
    pub parameters: Option<f64>,
    /// The number format that picks the GPU's peak [default: the log's, or bf16]
    #[arg(long, env = "TRAINMETER_PRECISION", value_parser = trainmeter_model::PRECISIONS)]
    #[arg(help_heading = "The job's work")]
    pub precision: Option<String>,
    /// The dense peak of one GPU [default: by its model]
    #[arg(long, value_name = "TFLOPS", env = "TRAINMETER_PEAK_TFLOPS", value_parser = positive)]
    #[arg(help_heading = "The job's work")]
    pub peak_tflops: Option<f64>,
    /// How many GPUs do the work, in the whole job
    #[arg(long, value_name = "N", env = "TRAINMETER_GPUS", help_heading = "The job's work")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub gpus: Option<u32>,
    /// Measure these steps, both ends included, and do not look for the warm-up
    #[arg(long, value_name = "A..B", env = "TRAINMETER_STEPS", value_parser = step_window)]
    #[arg(help_heading = "The job's work")]
    pub steps: Option<StepWindow>,
}

pub type Labels = Vec<(String, String)>;
type StepWindow = (Option<i64>, Option<i64>);

impl Description {
    /// Exits with 2 on what no single flag shows.
    pub fn check(&self) {
        if let Err(reason) = limits::check_label_count(self.labels().len()) {
            cli::refuse(&reason);
        }
    }

    pub fn advice(&self) -> ParseOptions {
        ParseOptions { pattern: self.pattern.clone(), samples_per_step: self.samples_per_step }
    }

    pub(super) fn labels(&self) -> BTreeMap<&String, &String> {
        let all = [&self.team_labels].into_iter().chain(&self.label_variable).chain(&self.label);
        all.flatten().map(|(name, value)| (name, value)).collect()
    }

    /// The part of a run's first record that the user supplies.
    pub fn start(&self, secrets: &Secrets) -> Start {
        let (first_step, last_step) = self.steps.unwrap_or_default();
        Start {
            agent_version: env!("CARGO_PKG_VERSION").into(),
            labels: self
                .labels()
                .into_iter()
                .map(|(name, value)| (name.clone(), secrets.by_name(name, value)))
                .collect(),
            declared: Some(Declared {
                samples_per_step: self.samples_per_step,
                tokens_per_step: self.tokens_per_step,
                flops_per_token: self.flops_per_token,
                parameters: self.parameters,
                peak_tflops: self.peak_tflops,
                gpus: self.gpus,
                first_step,
                last_step,
                precision: self.precision.clone().unwrap_or_default(),
                counter: self.counter.clone().unwrap_or_default(),
            }),
            ..Start::default()
        }
    }
}

impl RunOptions {
    pub fn spool(&self) -> Option<PathBuf> {
        self.spool.as_ref().map(PathBuf::from)
    }

    pub fn hang_after_s(&self) -> Option<f64> {
        self.hang_after.map(|limit| limit.as_secs_f64())
    }

    pub fn max_output_bytes(&self) -> u64 {
        if self.no_output { 0 } else { self.max_output }
    }
}

fn run_key(text: &str) -> Result<String, String> {
    names::check_run_key(text).map(|()| text.to_owned())
}

/// `a=1,b=2` is two labels, since a variable cannot be repeated; `gpus=0,1` is one.
pub fn labels(text: &str) -> Result<Labels, String> {
    let pair = |text: &str| {
        let (key, value) = text.split_once('=')?;
        (!key.trim().is_empty()).then(|| (key.trim().to_owned(), value.to_owned()))
    };
    let several: Option<Labels> = text.split(',').map(pair).collect();
    let labels = several.or_else(|| Some(vec![pair(text)?])).ok_or("expected KEY=VALUE, such as team=nlp")?;
    labels.iter().try_for_each(|(key, value)| limits::check_name(key).and(limits::check_name(value)))?;
    Ok(labels)
}

pub fn positive(text: &str) -> Result<f64, String> {
    let number = text.replace('_', "").parse::<f64>().ok();
    number
        .filter(|number| number.is_finite() && *number > 0.0)
        .ok_or_else(|| "expected a number above zero, such as 512 or 4.8e10".into())
}

/// A bare number is refused, since 0.5 could be meant either way.
fn share(text: &str) -> Result<f64, String> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let share = percent.map(|percent| percent / 100.0).filter(|share| *share > 0.0 && *share < 0.5);
    share.ok_or_else(|| "expected a share between 0% and 50% with its sign, such as 2%".into())
}

fn interval(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        interval if interval < SHORTEST_INTERVAL => {
            Err(format!("sampling more often than every {SHORTEST_INTERVAL:?} could slow the job"))
        }
        interval => Ok(interval),
    }
}

fn glob(text: &str) -> Result<String, String> {
    let pattern = glob::Pattern::new(text);
    pattern.map(|_| text.to_owned()).map_err(|error| error.to_string())
}

fn size(text: &str) -> Result<u64, String> {
    let size = text.parse::<ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| "expected a size, such as 512KiB or 64MB".into())
}

fn spool_size(text: &str) -> Result<u64, String> {
    let size = Some(size(text)?).filter(|size| *size >= SMALLEST_SPOOL.as_u64());
    size.ok_or_else(|| format!("a spool needs at least {SMALLEST_SPOOL}"))
}

pub fn name(text: &str) -> Result<String, String> {
    limits::check_name(text).map(|()| text.to_owned())
}

fn step_window(text: &str) -> Result<StepWindow, String> {
    let end = |text: &str| match text.trim() {
        "" => Some(None),
        number => number.parse().ok().map(Some),
    };
    let ends = text.split_once("..");
    match ends.and_then(|(first, last)| Some((end(first)?, end(last)?))) {
        Some((Some(first), Some(last))) if first > last => Err("the first step comes after the last".into()),
        Some((None, None)) | None => Err("expected FIRST..LAST, such as 35..44 or 100..".into()),
        Some(window) => Ok(window),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_separates_labels_only_between_pairs() {
        let pair = |key: &str, value: &str| (key.to_owned(), value.to_owned());
        assert_eq!(labels("a=1,b=2"), Ok(vec![pair("a", "1"), pair("b", "2")]));
        assert_eq!(labels("gpus=0,1"), Ok(vec![pair("gpus", "0,1")]));
        assert!(labels("=x").is_err() && labels("x").is_err());
    }

    #[test]
    fn a_step_window_may_be_open_at_one_end() {
        assert_eq!(step_window("35..44"), Ok((Some(35), Some(44))));
        assert_eq!(step_window("100.."), Ok((Some(100), None)));
        for wrong in ["..", "9..3", "5", "a..b"] {
            assert!(step_window(wrong).is_err(), "{wrong}");
        }
    }
}
