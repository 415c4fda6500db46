//! Gathers what a report shows beyond the result.

use crate::buckets::{rounded, series};
use crate::findings::Facts;
use crate::hardware::{CHARTED, Fleet};
use crate::ranks::{Grouped, standstills};
use trainmeter_model::{Details, EndReason, Finding, FindingKind, Status};

const MOST_OUTPUTS: usize = 3;
const OUTPUT_LINES: usize = 30;

pub fn of(facts: &Facts<'_>, findings: &[Finding], fleet: &Fleet, started_s: f64) -> Details {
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
    Details {
        rate: facts.progress.rate_history.rate.clone(),
        is_by_step: facts.progress.windows.is_empty(),
        marks: facts.progress.rate_history.marks.clone(),
        gpu_series: gpu_series.collect(),
        gpu_means: facts
            .gpus
            .iter()
            .map(|gpu| gpu.at_work.means.map(|mean| mean.map(|mean| rounded(mean) as f32)))
            .collect(),
        rank_map: facts.ranks.map(),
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
