//! GPUs that did no work.

use super::rule::*;
use trainmeter_model::Cost;

pub const RULE: Rule =
    Rule { kind: FindingKind::IDLE_GPU, next_step: "Start a process for each GPU, or ask for fewer.", find };

fn find(facts: &Facts<'_>) -> Vec<Finding> {
    let Some((idle, usual_pct)) = facts.idle_gpus() else { return Vec::new() };
    let cost = |count: usize| {
        let gpu_hours = Some(tidy(count as f64 * facts.result.duration_s? / 3600.0));
        Some(Cost { share: tidy(count as f64 / facts.gpus.len() as f64), gpu_hours })
    };
    if usual_pct.is_none() && !idle.is_empty() {
        let message = format!("none of the {} GPUs did any work while the job trained", idle.len());
        return vec![Finding {
            cost: cost(idle.len()),
            ..finding("all", message, json!({"gpus": idle.len()}))
        }];
    }
    Vec::from_iter(idle.iter().map(|gpu| {
        let evidence =
            json!({"utilization_pct": gpu.at_work.utilization_pct(), "peers_utilization_pct": usual_pct});
        Finding { cost: cost(1), ..gpu.finding("did no work while the others did", evidence) }
    }))
}
