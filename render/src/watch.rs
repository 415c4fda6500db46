//! A running run on one screen.

use crate::{grid, summary};
use std::collections::BTreeMap;
use trainmeter_model::text::{self, duration, number};
use trainmeter_model::{GpuNow, RateUnit, RunResult};
use trainmeter_proto::text::printable;

const BAR_WIDTH: usize = 24;
/// A larger job shows only this many members: those whose GPUs are least busy.
const MOST_MEMBERS: usize = 16;
const MOST_FINDINGS: usize = 4;
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

fn progress(result: &RunResult) -> Option<String> {
    let (steps, mut parts) = (&result.steps, Vec::new());
    let last = steps.last?;
    match steps.total.filter(|&total| total >= last.max(1)) {
        Some(total) => {
            let done = (BAR_WIDTH as f64 * last.max(0) as f64 / total as f64) as usize;
            parts.push(format!(
                "{}{} step {last} of {total}",
                "█".repeat(done),
                "░".repeat(BAR_WIDTH - done)
            ));
            let steps_per_s = result
                .throughput
                .iter()
                .find(|entry| entry.unit == RateUnit::Steps)
                .and_then(|entry| entry.steady);
            parts
                .extend(steps_per_s.map(|rate| {
                    format!("about {} left", duration(total.saturating_sub(last) as f64 / rate))
                }));
        }
        None => parts.push(format!("step {last}")),
    }
    parts.extend(
        result.live.as_ref()?.last_step_age_s.map(|age_s| format!("the last one {} ago", duration(age_s))),
    );
    Some(parts.join(", "))
}

fn members(result: &RunResult, gpus: &[GpuNow]) -> String {
    let mut members = BTreeMap::<(&str, &str), Vec<&GpuNow>>::new();
    for (gpu, now) in result.gpus.iter().zip(gpus) {
        members.entry((now.member.as_str(), &gpu.node)).or_default().push(now);
    }
    let mut members = Vec::from_iter(members);
    let left_out = members.len().saturating_sub(MOST_MEMBERS);
    if left_out > 0 {
        members
            .sort_by_key(|(_, gpus)| gpus.iter().filter_map(|gpu| Some(gpu.utilization_pct? as i64)).min());
    }
    let row = |((member, node), gpus): &((&str, &str), Vec<&GpuNow>)| {
        let range = |reading: fn(&GpuNow) -> Option<f64>, unit: &str| {
            let values = || gpus.iter().filter_map(|gpu| Some(reading(gpu)?.round() as i64));
            values().min().zip(values().max()).map(|(low, high)| {
                if low == high { format!("{low}{unit}") } else { format!("{low}-{high}{unit}") }
            })
        };
        let level =
            |gpu: &&GpuNow| gpu.utilization_pct.map_or('?', |pct| LEVELS[((pct / 12.5) as usize).min(7)]);
        [
            ("MEMBER", Some((*member).to_owned())),
            ("NODE", Some((*node).to_owned())),
            ("GPUS", Some(gpus.iter().take(16).map(level).collect())),
            ("BUSY", range(|gpu| gpu.utilization_pct, "%")),
            ("CLOCK", range(|gpu| gpu.sm_clock_mhz, " MHz")),
            ("POWER", range(|gpu| gpu.power_w, " W")),
            ("TEMP", range(|gpu| gpu.temperature_c, " °C")),
            ("MEMORY", range(|gpu| Some(gpu.memory_used_bytes? / f64::from(1 << 30)), " GiB")),
        ]
    };
    let more =
        if left_out > 0 { format!("and {left_out} more, which are no less busy\n") } else { String::new() };
    grid::aligned(members.iter().take(MOST_MEMBERS).map(row)) + &more
}

pub fn frame(result: &RunResult) -> String {
    let live = result.live.clone().unwrap_or_default();
    let rate = result.throughput.first().and_then(text::rate).map(|steady| match live.recent_rate {
        Some(recent) => format!("{steady}; {} of late", number(recent)),
        None => steady,
    });
    let findings =
        summary::findings(result).into_iter().take(MOST_FINDINGS).map(|line| ("finding", Some(line)));
    let lines = [
        ("throughput", rate.or(Some("none yet".into()))),
        ("progress", progress(result)),
        ("metrics", summary::metrics(&result.metrics)),
    ];
    let lines = lines
        .into_iter()
        .chain(findings)
        .filter_map(|(title, line)| Some(format!("  {title:<11} {}\n", printable(&line?))));
    format!(
        "{}\n{}\n{}",
        printable(&summary::headline(result)),
        String::from_iter(lines),
        members(result, &live.gpus)
    )
    .trim_end()
    .to_owned()
        + "\n"
}
