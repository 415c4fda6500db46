//! A result in a few lines, for a person.

use serde_json::{Map, Value};
use trainmeter_model::GpuFigure::*;
use trainmeter_model::text::{duration, ending, number, plural, rate};
use trainmeter_model::{Finding, FindingKind, GpuResult, INSIDE, RunResult, Status, Throughput};
use trainmeter_proto::text::printable;

const MOST_LISTED: usize = 5;

/// Such as `bert, version 3`, for an evaluation.
fn model(result: &RunResult) -> Option<String> {
    let version =
        result.labels.get("model_version").map_or(String::new(), |version| format!(", version {version}"));
    Some(format!("{}{version}", result.labels.get("model")?))
}

/// The first few that are single values, and the losses before the others.
pub fn metrics(metrics: &Map<String, Value>) -> Option<String> {
    const MOST: usize = 8;
    let mut metrics = trainmeter_proto::json::leaves(metrics);
    metrics.sort_by_key(|(name, _)| (name != "loss", !name.to_lowercase().ends_with("loss")));
    let shown = metrics.iter().filter_map(|(name, value)| match value {
        Value::Number(value) if value.is_f64() => Some(format!("{name} {}", number(value.as_f64()?))),
        Value::Number(_) | Value::Bool(_) => Some(format!("{name} {value}")),
        Value::String(text) => Some(format!("{name} {text:.40}")),
        _ => None,
    });
    let shown = Vec::from_iter(shown.take(MOST));
    let more =
        Some(metrics.len() - shown.len()).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    (!shown.is_empty()).then(|| Vec::from_iter(shown.into_iter().chain(more)).join(", "))
}

/// `location` says where the run's files are, if it has any.
pub fn render(result: &RunResult, location: Option<&str>) -> String {
    render_with(result, Vec::new(), location)
}

/// Also what whoever has just started the job knows already.
pub fn render_in_full(result: &RunResult, location: Option<&str>) -> String {
    render_with(result, crate::circumstances::of(result), location)
}

fn render_with(result: &RunResult, more: Vec<(&str, String)>, location: Option<&str>) -> String {
    let mut text = printable(&headline(result));
    let mut section = |title: &str, lines: Vec<String>| {
        let more = lines.len().checked_sub(MOST_LISTED).filter(|&more| more > 0);
        let shown = lines.into_iter().take(MOST_LISTED).chain(more.map(|more| format!("and {more} more")));
        for (index, line) in shown.enumerate() {
            text += &format!("\n  {:<11} {}", if index == 0 { title } else { "" }, printable(&line));
        }
    };
    section("crash", Vec::from_iter(result.crash().map(|crash| crash.message.clone())));
    section("throughput", throughput(result));
    section("steps", steps(result).into_iter().collect());
    section("a step", breakdown(result).into_iter().collect());
    section("inside", result.missing.get(INSIDE).cloned().into_iter().collect());
    section("time", time(result).into_iter().collect());
    section("model", model(result).into_iter().collect());
    section(
        "metrics",
        metrics(&result.metrics).into_iter().chain(result.missing.get("metrics").cloned()).collect(),
    );
    section(
        "baseline",
        Vec::from_iter(
            result
                .accepted
                .iter()
                .map(|accepted| format!("accepted on {:.10}: {}", accepted.at, accepted.reason)),
        ),
    );
    section("GPUs", gpus(result));
    section("efficiency", efficiency(result).into_iter().collect());
    section("findings", findings(result).split_off(result.crash().iter().len()));
    section(
        "next",
        result
            .findings
            .iter()
            .take(1)
            .map(|first| first.next_step.clone())
            .filter(|step| !step.is_empty())
            .collect(),
    );
    section("not checked", not_checked(result).into_iter().filter(|_| !result.gpus.is_empty()).collect());
    section("gaps", gaps(result));
    more.into_iter()
        .filter(|(_, line)| !line.is_empty())
        .for_each(|(title, line)| section(title, vec![line]));
    section("files", location.map(str::to_owned).into_iter().collect());
    text
}

pub fn headline(result: &RunResult) -> String {
    let took = result.duration_s.map_or(String::new(), |seconds| {
        let word = match result.status {
            Status::Succeeded => "in",
            Status::Running => "for",
            _ => "after",
        };
        format!(" {word} {}", duration(seconds))
    });
    let details = ending(result).map_or(String::new(), |ending| format!(" ({ending})"));
    let status = match result.status {
        Status::Unknown if result.completeness.records == 0 => {
            "(damaged: none of its records can be read)".into()
        }
        Status::Unknown => "(a saved log; how the job ended is not known)".into(),
        Status::Running => "has been running".into(),
        Status::Lost => "was lost".into(),
        Status::Preempted => "was stopped by the cluster".into(),
        status => status.to_string(),
    };
    format!("{} {status}{took}{details}", result.id)
}

pub fn cost(finding: &Finding) -> Option<String> {
    let cost = finding.cost.as_ref().filter(|cost| cost.share >= 0.005)?;
    let hours = cost
        .gpu_hours
        .filter(|&hours| hours >= 0.05)
        .map_or(String::new(), |hours| format!(", or {hours:.1} GPU-hours"));
    Some(format!(
        "{} {:.0}% of the run{hours}",
        if finding.kind == FindingKind::SLOW_GPU { "up to" } else { "about" },
        100.0 * cost.share
    ))
}

pub fn findings(result: &RunResult) -> Vec<String> {
    let line = |finding: &Finding| {
        format!(
            "{}: {}{}",
            finding.kind.as_str(),
            finding.message,
            cost(finding).map_or(String::new(), |cost| format!("; it costs {cost}"))
        )
    };
    result.findings.iter().map(line).collect()
}

/// What nccl-tests' rate is.
pub fn of_a_sweep(entry: &Throughput) -> String {
    match (entry.steady, entry.reported) {
        (Some(_), Some(average)) => format!("the best of all sizes; their average is {}", number(average)),
        (Some(_), None) => "the best of all sizes".into(),
        (None, _) => "the average of all sizes".into(),
    }
}

fn throughput(result: &RunResult) -> Vec<String> {
    let line = |(index, entry): (usize, &Throughput)| {
        let mut line = rate(entry)?;
        if let (0, Some([low, high])) = (index, entry.ci95) {
            line += &format!(" (95%: {} to {})", number(low), number(high));
        }
        if let (0, Some(recent)) = (index, result.live.as_ref().and_then(|live| live.recent_rate)) {
            line += &format!(" (now {})", number(recent));
        }
        if index == 0 && result.steps.is_steady == Some(false) {
            line += " (not steady)";
        }
        if index == 0 || entry.source != result.throughput[0].source {
            line += &format!(", from {}", entry.source);
        }
        match (entry.steady, entry.reported) {
            _ if entry.is_of_a_sweep() => line += &format!(": {}", of_a_sweep(entry)),
            (Some(_), Some(reported)) => line += &format!("; the job reported {}", number(reported)),
            (None, _) => line += ", as the job reported it",
            _ => {}
        }
        Some(line)
    };
    // One scope of each unit is enough here.
    let entries = &result.throughput;
    let is_first_of_unit = |(index, entry): &(usize, &Throughput)| {
        entries[..*index].iter().all(|earlier| earlier.unit != entry.unit)
    };
    let lines = Vec::from_iter(entries.iter().enumerate().filter(is_first_of_unit).filter_map(line));
    if lines.is_empty() { vec![none(result, "throughput")] } else { lines }
}

fn none(result: &RunResult, key: &str) -> String {
    result.missing.get(key).map_or("none".into(), |reason| format!("none: {reason}"))
}

fn steps(result: &RunResult) -> Option<String> {
    let steps = &result.steps;
    let mut line = format!("{} to {}", steps.first?, steps.last?);
    if let Some(warmup) = steps.warmup {
        line += &format!(", {warmup} of them warm-up");
    }
    if let Some(times) = &steps.time_s {
        line += &format!("; median {} ms", number(times.p50 * 1e3));
    }
    if let Some(fraction) = result.goodput.as_ref().and_then(|goodput| goodput.fraction) {
        line += &format!("; goodput {:.0}%", fraction * 100.0);
    }
    Some(line)
}

/// The parts that take a hundredth of the step or more.
fn breakdown(result: &RunResult) -> Option<String> {
    let parts = result.breakdown.as_ref()?;
    let step_s: f64 = parts.named().map(|(_, seconds)| seconds).sum();
    let large = parts.named().filter(|(_, seconds)| *seconds >= 0.01 * step_s);
    let told = Vec::from_iter(large.map(|(name, seconds)| format!("{} ms {name}", number(seconds * 1e3))));
    Some(format!("{}; the mean of {}", told.join(", "), plural(result.ranks.len(), "rank")))
}

/// Where the time went, if much of it did not go into training.
fn time(result: &RunResult) -> Option<String> {
    const LEAST_SHARE: f64 = 0.1;
    /// Below this, every job is mostly its start.
    const SHORTEST_S: f64 = 10.0;
    let (goodput, restarts) = (result.goodput.as_ref()?, result.restarts.clone().unwrap_or_default());
    let known = |seconds: Option<f64>| seconds.unwrap_or(0.0);
    let mut parts = [
        ("starting", known(goodput.startup_s)),
        ("warming up", goodput.warmup_s),
        ("evaluating or saving", goodput.evaluation_s),
        ("in stalls", goodput.stalls_s),
        ("waiting between attempts", known(restarts.queued_s)),
        ("restarting", known(goodput.restarts_s) - known(restarts.queued_s)),
        ("redoing steps", goodput.redone_s),
        ("after the last step", known(goodput.shutdown_s)),
    ];
    let total_s = goodput.training_s + parts.iter().map(|(_, seconds)| seconds).sum::<f64>();
    parts.sort_by(|a, b| b.1.total_cmp(&a.1));
    let large =
        parts.iter().filter(|(_, seconds)| total_s >= SHORTEST_S && *seconds >= LEAST_SHARE * total_s);
    let large =
        Vec::from_iter(large.map(|(what, seconds)| {
            format!("{} ({:.0}%) {what}", duration(*seconds), 100.0 * seconds / total_s)
        }));
    let lost = Vec::from_iter(restarts.lost_steps.iter().take(2 * MOST_LISTED).map(i64::to_string));
    let more = if lost.len() < restarts.lost_steps.len() { ", …" } else { "" };
    let lost = restarts
        .lost_steps
        .iter()
        .any(|steps| *steps > 0)
        .then(|| format!("steps lost at each restart: {}{more}", lost.join(", ")));
    let told = Vec::from_iter((!large.is_empty()).then(|| large.join(", ")).into_iter().chain(lost));
    (!told.is_empty()).then(|| told.join("; "))
}

fn gpus(result: &RunResult) -> Vec<String> {
    let mut gpus: Vec<&GpuResult> = result.gpus.iter().collect();
    gpus.sort_by_key(|gpu| &gpu.name);
    let line = |model: &[&GpuResult]| {
        // A mean or a sum over only some of them would mislead.
        let each = |key| model.iter().map(|gpu| gpu.figures.number(key)).collect::<Option<Vec<f64>>>();
        let sum = |key| each(key).map(|values| values.iter().sum::<f64>());
        let mean = |key| sum(key).map(|sum| sum / model.len() as f64);
        let memory = each(MemoryUsedBytesMax).map(|values| values.into_iter().fold(0.0, f64::max));
        let parts = [
            mean(UtilizationPctMean).map(|pct| format!("{pct:.0}% busy")),
            mean(TensorActivePctMean).map(|pct| format!("{pct:.0}% tensor activity")),
            memory.map(|bytes| format!("up to {:.1} GiB", bytes / f64::from(1 << 30))),
            mean(PowerWMean).map(|watts| format!("{watts:.0} W each")),
            sum(EnergyJ).map(|joules| format!("{} kJ in all", number(joules / 1e3))),
        ];
        let name = format!("{} x {}", model.len(), model[0].name.as_deref().unwrap_or("unnamed GPU"));
        Vec::from_iter([name].into_iter().chain(parts.into_iter().flatten())).join(", ")
    };
    let mut lines = Vec::from_iter(gpus.chunk_by(|a, b| a.name == b.name).map(line));
    let at_once = result.gpus_at_once();
    lines.extend((at_once < gpus.len()).then(|| format!("only {at_once} at once, since the job has moved")));
    for gpu in &result.gpus {
        lines.extend(
            (gpu.figures.get(Shared) == true).then(|| format!("{} was shared with another job", gpu.title())),
        );
        if let Value::Object(counts) = gpu.figures.get(ReadingsLeftOut) {
            let counts = Vec::from_iter(counts.iter().map(|(name, count)| format!("{count} of {name}")));
            lines.push(format!("impossible readings of {} are left out: {}", gpu.title(), counts.join(", ")));
        }
    }
    lines.extend(result.missing.get("gpus.others").cloned());
    if lines.is_empty() { vec![none(result, "gpus")] } else { lines }
}

fn efficiency(result: &RunResult) -> Option<String> {
    let efficiency = &result.efficiency;
    let parts = [
        efficiency
            .mfu
            .zip(efficiency.peak_tflops)
            .map(|(mfu, peak)| format!("MFU {:.1}% of {peak} TFLOP/s", mfu * 100.0)),
        efficiency.joules_per_token.map(|joules| format!("{} J a token", number(joules))),
        efficiency.joules_per_sample.map(|joules| format!("{} J a sample", number(joules))),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten());
    (!parts.is_empty()).then(|| parts.join(", "))
}

/// The kinds of finding that could not be looked for, by their reasons.
pub fn not_checked(result: &RunResult) -> Vec<String> {
    let mut by_reason = std::collections::BTreeMap::<_, Vec<_>>::new();
    result
        .not_checked
        .iter()
        .for_each(|(kind, reason)| by_reason.entry(reason).or_default().push(kind.as_str()));
    by_reason.iter().map(|(reason, kinds)| format!("{}: {reason}", kinds.join(", "))).collect()
}

pub fn gaps(result: &RunResult) -> Vec<String> {
    let completeness = &result.completeness;
    let expected = completeness.agents_expected.filter(|&expected| expected > completeness.agents_seen);
    let absent =
        expected.map(|expected| format!("{} of {expected} agents have reported", completeness.agents_seen));
    let gaps = completeness.gaps.iter().map(|gap| match gap.member.as_str() {
        "" => gap.reason.clone(),
        member => format!("{} of {member}: {}", gap.kind, gap.reason),
    });
    let mut lines = Vec::from_iter(absent.into_iter().chain(gaps));
    lines.dedup();
    lines
}

/// For one of many agents that write to a store themselves, when another of them works out the result.
pub fn of_one_agent(id: &str, location: &str) -> String {
    let lines = format!(
        "{id}: this agent's records are stored, and another agent writes the result\n  files       {location}"
    );
    trainmeter_proto::text::printable_lines(&lines)
}
