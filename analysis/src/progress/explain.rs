//! Why a figure of the job's progress is missing.

use super::measurement::Measurement;
use super::{Declarations, ProgressSummary};
use trainmeter_model::{Missing, RateScope, Throughput};

const DESCRIBE_IT: &str = r#"describe its lines with --pattern, or have it append {"step": 7, "samples": 512} to $TRAINMETER_EVENTS"#;

/// Why none of these counters was used.
pub fn no_counter(counters: &[String], declared: &Declarations) -> Option<String> {
    let counters = Some(counters.join(", ")).filter(|counters| !counters.is_empty())?;
    Some(match declared.counter.as_str() {
        "" => format!(
            "nothing was recognised as the training; if one of {counters} is, name it with --counter; otherwise {DESCRIBE_IT}"
        ),
        chosen => format!("--counter {chosen} names none of the counters, which are {counters}"),
    })
}

/// `refusal` says why there is no measurement, where there were counters.
pub fn explain(
    report: &ProgressSummary<'_>,
    measurement: Option<&Measurement<'_>>,
    declared: &Declarations,
    refusal: Option<String>,
    missing: &mut Missing,
) {
    let mut add = |key: &str, is_missing: bool, reason: &str| {
        if is_missing {
            missing.insert(key.into(), reason.into());
        }
    };
    let has_window = declared.first_step.is_some() || declared.last_step.is_some();
    let nothing = format!("nothing was recognised in the job's output: {DESCRIBE_IT}");
    let no_rate = match measurement {
        None => refusal.as_deref().unwrap_or(if report.throughput.is_empty() {
            &nothing
        } else {
            "the job reported no steps"
        }),
        Some(measurement) if measurement.segments.is_empty() => {
            r#"the steps' "time" keeps going back; it must be a clock, not a duration"#
        }
        Some(measurement) if report.steps.observed < 2 && measurement.tracks[0].summary.lines_behind > 2 => {
            "the steps only go down; if the log is newest first, turn it round with tac"
        }
        Some(_) if report.steps.observed < 2 => "one step is too few for a rate",
        Some(measurement) if measurement.tracks.iter().any(|track| track.summary.is_one_burst()) => {
            r#"the steps carry no time and did not arrive apart: flush after each, or add "time" to them"#
        }
        Some(_) if has_window => "no whole interval between two reports lies within --steps",
        Some(_) => "the lines have no timestamps; if they say how long a step took, --pattern can read that",
    };
    let has_rate = measurement.is_some_and(|measurement| !measurement.steady.is_empty());
    let unless_no_rate = |reason| if has_rate { reason } else { "there is no steady throughput" };
    add("throughput", report.throughput.is_empty(), no_rate);
    let entries = || report.throughput.iter();
    add(
        "throughput.steady",
        entries().any(|entry| entry.steady.is_none()),
        if has_rate { "only a final figure was printed in that unit" } else { no_rate },
    );
    add(
        "throughput.reported",
        entries().any(|entry| entry.reported.is_none()),
        "the job printed no final figure in that unit",
    );
    let no_interval = if report.steps.is_steady == Some(false) {
        "the speed is not steady"
    } else {
        "the steady window has too few reports, or they vary too much"
    };
    add("throughput.ci95", entries().any(|entry| entry.ci95.is_none()), unless_no_rate(no_interval));
    let unplaced = "the steps cannot be placed between the job's start and end";
    add("throughput.end_to_end", entries().any(|entry| entry.end_to_end.is_none()), unless_no_rate(unplaced));
    let lacks_job = |entry: &Throughput| {
        entry.scope == RateScope::Device
            && !entries().any(|other| other.unit == entry.unit && other.scope == RateScope::Job)
    };
    add(
        "throughput.job",
        entries().any(lacks_job),
        "the job printed one device's figure and not its world size: pass --gpus",
    );
    add(
        "steps.time_s",
        report.steps.time_s.is_none(),
        unless_no_rate("the job printed rates and no step times"),
    );
    add("steps.time_to_first_step_s", report.steps.time_to_first_step_s.is_none(), unless_no_rate(unplaced));
    let unaccounted = match report.has_doubtful_restarts {
        true => {
            "its steps come several times, and buffered ranks cannot be told from restarts: print a rank or a time on each line"
        }
        false => "the job's reports do not account for its time",
    };
    add("goodput", report.goodput.is_none(), unless_no_rate(unaccounted));
    add(
        "goodput.fraction",
        report.goodput.as_ref().is_some_and(|goodput| goodput.fraction.is_none()),
        unplaced,
    );
}
