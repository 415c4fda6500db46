//! Why a run was not faster, and what was wrong with its machines.
//!
//! Each kind of finding is a file with a [`Rule`]; `mixed_drivers.rs` is a short one to copy.

mod facts;
mod hosts;
mod not_checked;
mod peers;
mod rule;
mod stragglers;

pub use facts::{Facts, GpuFacts};
pub use not_checked::not_checked;
pub use xid::is_the_jobs_own;

use facts::finding;
use rule::Rule;
use serde_json::json;
use trainmeter_model::{Finding, registry};

/// Past this, the rest of a kind are only counted.
const MOST_OF_A_KIND: usize = 32;

registry! {
    /// The gravest first, which is their order in a result.
    static RULES: [Rule] = RULE of [
        crash,
        gpu_lost,
        hang,
        oom_kill,
        xid,
        ecc,
        wrong_values,
        nan_loss,
        ended_early,
        slow_gpu,
        slow_rank,
        slowdown,
        nccl_sockets,
        nvlink_down,
        fewer_gpus,
        gpu_busy_before,
        idle_gpu,
        cpu_throttled,
        input_bound,
        uneven_stages,
        uneven_work,
        unsynced_gc,
        periodic_stalls,
        memory_pressure,
        network_errors,
        mixed_drivers,
        not_steady,
        setup_changed,
        independent_copies,
        sources_disagree,
        includes_evaluation,
        one_report,
        few_digits,
    ];
}

pub fn finding_kinds() -> impl Iterator<Item = &'static str> {
    RULES.iter().map(|rule| rule.kind.as_str())
}

pub fn all(facts: &Facts<'_>) -> Vec<Finding> {
    let share = |finding: &Finding| finding.cost.as_ref().map_or(0.0, |cost| cost.share);
    let apply = |rule: &'static Rule| {
        let mut found = (rule.find)(facts);
        found.sort_by(|a, b| share(b).total_cmp(&share(a)));
        if found.len() > MOST_OF_A_KIND {
            let rest = Vec::from_iter(found.drain(MOST_OF_A_KIND..).map(|finding| finding.subject));
            found.push(finding(
                "others",
                format!("and {} more of this kind", rest.len()),
                json!({"subjects": rest}),
            ));
        }
        found.into_iter().map(|found| Finding {
            kind: rule.kind.clone(),
            next_step: if found.next_step.is_empty() { rule.next_step.into() } else { found.next_step },
            ..found
        })
    };
    RULES.iter().flat_map(apply).collect()
}
