//! GPUs that did no work.

use super::rule::*;
use crate::holdings;
use trainmeter_model::Cost;

pub const RULE: Rule =
    Rule { kind: FindingKind::IDLE_GPU, next_step: "Start a process for each GPU, or ask for fewer.", find };

fn find(facts: &Facts<'_>) -> Vec<Finding> {
    let Some((idle, usual_pct)) = facts.idle_gpus().filter(|(idle, _)| !idle.is_empty()) else {
        return Vec::new();
    };
    let all_hours = holdings::gpu_hours(&holdings::of(facts.result), f64::MIN..f64::MAX);
    let hours_of_each = holdings::hours_of_gpus(facts.result);
    let cost = |gpus: &[&GpuFacts<'_>]| {
        let hours: f64 = gpus.iter().filter_map(|gpu| hours_of_each.get(&*gpu.result.uuid)).sum();
        let hours = hours.min(all_hours);
        (hours > 0.0).then(|| Cost { share: tidy(hours / all_hours), gpu_hours: Some(tidy(hours)) })
    };
    if usual_pct.is_none() {
        let message = format!("none of the {} GPUs did any work while the job trained", idle.len());
        return vec![Finding { cost: cost(&idle), ..finding("all", message, json!({"gpus": idle.len()})) }];
    }
    Vec::from_iter(idle.iter().map(|gpu| {
        let evidence =
            json!({"utilization_pct": gpu.at_work.utilization_pct(), "peers_utilization_pct": usual_pct});
        Finding { cost: cost(&[gpu]), ..gpu.finding("did no work while the others did", evidence) }
    }))
}
