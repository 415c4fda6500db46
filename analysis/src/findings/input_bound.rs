//! A rank that waits for its data, or a job that cannot keep its GPUs busy.

use super::rule::*;
use super::stragglers::LEAST_STEPS;
use crate::ranks::ComparedRank;
use trainmeter_model::HostFigure;

pub const RULE: Rule = Rule {
    kind: FindingKind::new("input_bound"),
    next_step: "Try synthetic data: if that is faster, add data-loader workers or cache the dataset; if not, raise the batch.",
    find,
};

const STARVED_PCT: f64 = 70.0;
/// Of the step: by how much a rank must wait longer than its peers, and how long all ranks must wait.
const LEAST_EXCESS_SHARE: f64 = 0.1;
const LEAST_COMMON_SHARE: f64 = 0.25;
const LEAST_WAIT_S: f64 = 0.005;
const SPEED_UP_THE_LOADER: &str = "Add data-loader workers or cache the dataset. If only some ranks wait, check their shards, disks and processors.";

fn find(facts: &Facts<'_>) -> Vec<Finding> {
    let (step_s, data_s) = (facts.step_s, |rank: &ComparedRank<'_>| rank.usually(|stretch| stretch.data_s));
    let timed = || facts.ranks.all().filter(|rank| rank.result.steps as f64 >= LEAST_STEPS);
    let waits = |rank: &ComparedRank<'_>, lost_s: f64, others: String| {
        let place = &rank.result.place;
        let message = format!(
            "{} waits {} a step for its data, {} of the step{others}",
            place.title(),
            duration(data_s(rank)),
            percent(data_s(rank) / step_s)
        );
        let evidence = json!({"data_s": data_s(rank), "peers_data_s": rank.usually(|stretch| stretch.usual_data_s), "step_s": step_s});
        Finding {
            cost: facts.cost_of_share(lost_s / step_s),
            next_step: SPEED_UP_THE_LOADER.into(),
            ..of_rank(place, message, evidence)
        }
    };
    let longer_than_its_peers = |rank: &ComparedRank<'_>| {
        let excess_s = rank.usually(|stretch| stretch.data_s - stretch.usual_data_s);
        let others = format!(", and its peers {}", duration(rank.usually(|stretch| stretch.usual_data_s)));
        (excess_s > LEAST_WAIT_S.max(LEAST_EXCESS_SHARE * step_s)).then(|| waits(rank, excess_s, others))
    };
    let mut found = Vec::from_iter(timed().filter_map(longer_than_its_peers));
    let hungry = || timed().filter(|rank| data_s(rank) > LEAST_WAIT_S.max(LEAST_COMMON_SHARE * step_s));
    if let (true, Some(worst)) = (found.is_empty(), hungry().max_by(|a, b| data_s(a).total_cmp(&data_s(b)))) {
        let (count, all) = (hungry().count(), timed().count());
        let others = if count > 1 {
            format!(", and {count} of the {all} ranks wait about as long")
        } else {
            String::new()
        };
        let finding = waits(worst, data_s(worst), others);
        found.push(if count > 1 { Finding { subject: "job".into(), ..finding } } else { finding });
    }
    if found.is_empty() {
        found.extend(starved(facts));
    }
    found
}

fn starved(facts: &Facts<'_>) -> Option<Finding> {
    // Stalls, saving and restarts leave GPUs idle too, and are accounted for elsewhere.
    let training_s = facts.result.goodput.as_ref()?.training_s.min(facts.span_s());
    let training_pct = facts.idle_gpus()?.1? * facts.span_s() / training_s;
    let message = format!(
        "the GPUs were busy for only {training_pct:.0}% of the training, so they wait for data or for the CPU"
    );
    let cores = facts.result.hosts.iter().filter_map(|host| host.figures.number(HostFigure::CpuCoresMean));
    let evidence = json!({"utilization_pct": training_pct, "cpu_cores_used": cores.reduce(f64::max)});
    let cost = facts.cost(training_s * (1.0 - training_pct / 100.0));
    (!facts.progress.windows.is_empty() && training_pct < STARVED_PCT)
        .then(|| Finding { cost, ..finding("job", message, evidence) })
}
