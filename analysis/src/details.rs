//! Gathers what a report shows beyond the result.

use crate::buckets::{rounded, series};
use crate::findings::Facts;
use crate::hardware::{CHARTED, Fleet};
use crate::host::{self, Hosts};
use crate::ranks::{Grouped, standstills};
use crate::traces;
use trainmeter_model::{DETAILS_VERSION, Details, EndReason, Finding, FindingKind, Status};

const MOST_OUTPUTS: usize = 3;
const OUTPUT_LINES: usize = 30;

pub fn of(facts: &Facts<'_>, findings: &[Finding], fleet: &Fleet, hosts: &Hosts, started_s: f64) -> Details {
    let gpu_series = CHARTED.iter().enumerate().map(|(index, (_, title, _))| {
        series((*title).into(), fleet.iter().map(|(at_s, bucket)| (at_s - started_s, bucket[index])))
    });
    // The member that failed first usually printed the cause. After it come members that printed steps.
    let mut attempts = crate::attempt::latest_of_each_member(facts.attempts);
    attempts.retain(|attempt| attempt.output.held_bytes > 0);
    let crash = findings.iter().find(|finding| finding.kind == FindingKind::CRASH);
    let key = |attempt: &crate::attempt::Attempt| {
        let has_failed = attempt
            .outcome()
            .is_some_and(|(status, reason)| status == Status::Failed && reason != EndReason::Terminated);
        (
            crash.is_none_or(|crash| crash.evidence["member"] != attempt.member.as_str()),
            !has_failed,
            if has_failed { attempt.last_s() as i64 } else { 0 },
            attempt.activity.last_step_s.is_none(),
        )
    };
    attempts.sort_by_key(|attempt| key(attempt));
    let host_series = host::CHARTED.iter().enumerate().map(|(index, (_, title, ..))| {
        series((*title).into(), hosts.iter().map(|(at_s, bucket)| (at_s - started_s, bucket[index])))
    });
    let is_by_step = facts.progress.windows.is_empty();
    let (metric_series, has_more_metrics) =
        facts.log.metric_series(facts.progress, (!is_by_step).then_some(started_s));
    let rank_map = facts.ranks.map();
    let (rank_series, rank_traces) = traces::of_ranks(facts.ranks, rank_map.as_ref());
    Details {
        version: DETAILS_VERSION,
        steps_at: facts.progress.rate_history.steps_at.clone(),
        metric_series,
        has_more_metrics,
        host_series: host_series.filter(|series| series.points.len() > 1).collect(),
        rank_series,
        rank_traces,
        gpu_traces: traces::of_gpus(facts, findings, started_s),
        rate: facts.progress.rate_history.rate.clone(),
        is_by_step,
        marks: facts.progress.rate_history.marks.clone(),
        gpu_series: gpu_series.collect(),
        gpu_means: facts
            .gpus
            .iter()
            .map(|gpu| gpu.at_work.means.map(|mean| mean.map(|mean| rounded(mean) as f32)))
            .collect(),
        rank_map,
        stacks: [true, false].into_iter().find_map(|is_current| {
            Grouped::of(&standstills(facts.places, is_current), facts.places).stacks()
        }),
        setup: crate::setup::of(facts.result, facts.attempts),
        outputs: attempts
            .iter()
            .take(MOST_OUTPUTS)
            .map(|attempt| (attempt.member.clone(), attempt.output.last_lines(OUTPUT_LINES)))
            .collect(),
    }
}
