//! GPUs that differ from their peers, or that report errors.
//!
//! Step times cannot name a slow GPU, since the others wait for it. Nor does power capping count:
//! it is normal under load.

use super::{Facts, GpuFacts, percent, xid};
use crate::hardware::BUSY_PCT;
use crate::progress::median;
use crate::result::{Cost, Finding, tidy};
use crate::summary::{duration, number};
use serde_json::{Map, json};
use std::collections::BTreeMap;

/// Healthy GPUs under a power cap differ by a few percent, and the more there are, the further the last one lies.
const LEAST_CLOCK_DEFICIT: f64 = 0.1;
const CLOCK_DEVIATIONS: f64 = 5.0;
const LEAST_PEERS_FOR_A_SPREAD: usize = 8;
/// The share of the time for which a clock must be low.
const PERSISTENCE: f64 = 0.7;
const LEAST_STRETCHES: usize = 4;
const LEAST_SLOWED_SHARE: f64 = 0.05;
const IDLE_PCT: f64 = 2.0;
const STARVED_PCT: f64 = 70.0;
const SHORTEST_SPAN_S: f64 = 5.0;
const MANY_CORRECTED_ERRORS: f64 = 1000.0;
/// No job has loaded this much so soon.
const BEFORE_THE_JOB_S: f64 = 1.0;
const OCCUPIED_GIB: f64 = 2.0;

impl GpuFacts<'_> {
    fn figure(&self, key: &str) -> Option<f64> {
        self.result.figures.get(key).as_f64()
    }

    fn finding(&self, kind: &str, what: &str, evidence: serde_json::Value) -> Finding {
        let (uuid, node) = (&self.result.uuid, &self.result.node);
        Finding::new(kind, uuid, format!("{uuid} on {node} {what}"), evidence).on(node)
    }

    fn busy_clock_mhz(&self) -> Option<f64> {
        self.at_work.clock_mhz().filter(|_| self.at_work.clocks_mhz.len() >= LEAST_STRETCHES)
    }
}

/// What is usual among the GPUs of one model.
struct Peers {
    clock_mhz: Option<f64>,
    least_deficit: f64,
    figures: BTreeMap<&'static str, f64>,
}

/// Of two, the higher is the healthy one.
fn upper_median(values: impl Iterator<Item = f64>) -> Option<f64> {
    median(values.map(|value| -value).collect()).map(|value| -value)
}

impl Peers {
    fn of(gpus: &[&GpuFacts<'_>]) -> Self {
        let clocks = Vec::from_iter(gpus.iter().filter_map(|gpu| gpu.busy_clock_mhz()));
        let clock_mhz = upper_median(clocks.iter().copied());
        let deviation = clock_mhz.filter(|_| clocks.len() >= LEAST_PEERS_FOR_A_SPREAD).and_then(|usual| {
            median(clocks.iter().map(|clock| (clock / usual - 1.0).abs()).collect())
                .map(|absolute| 1.4826 * absolute)
        });
        let usual = |key| Some((key, upper_median(gpus.iter().filter_map(|gpu| gpu.figure(key)))?));
        Self {
            clock_mhz,
            least_deficit: LEAST_CLOCK_DEFICIT
                .max(CLOCK_DEVIATIONS * deviation.unwrap_or(0.0))
                .min(2.0 * LEAST_CLOCK_DEFICIT),
            figures: ["power_limit_w", "pcie_width", "pcie_generation", "nvlinks_up_min"]
                .into_iter()
                .filter_map(usual)
                .collect(),
        }
    }

    /// Its own figure and theirs, if its own is lower.
    fn shortfall(&self, gpu: &GpuFacts<'_>, key: &str) -> Option<(f64, f64)> {
        gpu.figure(key).zip(self.figures.get(key).copied()).filter(|(own, usual)| *own < 0.97 * usual)
    }
}

pub fn find(facts: &Facts<'_>) -> Vec<Finding> {
    let mut gpus = Vec::from_iter(&facts.gpus);
    gpus.sort_by_key(|gpu| &gpu.result.name);
    let (mut findings, mut began_s) = (Vec::new(), BTreeMap::new());
    for attempt in facts.attempts {
        let first_s = began_s.entry(&attempt.source.node).or_insert(attempt.started_s);
        *first_s = attempt.started_s.min(*first_s);
    }
    for model in gpus.chunk_by(|a, b| a.result.name == b.result.name) {
        let peers = Peers::of(model);
        for gpu in model {
            findings.extend(
                [
                    slow(gpu, &peers, facts),
                    dead_link(gpu, &peers),
                    xids(gpu),
                    memory_errors(gpu),
                    began_s.get(&gpu.result.node).and_then(|&began_s| busy_before(gpu, began_s)),
                ]
                .into_iter()
                .flatten(),
            );
        }
    }
    findings.extend(unused(facts));
    findings.extend(mixed_drivers(facts));
    findings
}

fn slow(gpu: &GpuFacts<'_>, peers: &Peers, facts: &Facts<'_>) -> Option<Finding> {
    let (mut signs, mut evidence, mut cost) = (Vec::new(), Map::new(), None);
    if let Some((own, usual)) = gpu.busy_clock_mhz().zip(peers.clock_mhz) {
        let (deficit, clocks) = (1.0 - own / usual, &gpu.at_work.clocks_mhz);
        let low = clocks.iter().filter(|&&clock| clock < usual * (1.0 - peers.least_deficit / 2.0)).count();
        if deficit > peers.least_deficit && low as f64 >= PERSISTENCE * clocks.len() as f64 {
            signs.push(format!(
                "ran at {} MHz, {} below its peers' {}",
                number(own),
                percent(deficit),
                number(usual)
            ));
            evidence
                .extend([("sm_clock_mhz".into(), own.into()), ("peers_sm_clock_mhz".into(), usual.into())]);
            cost = facts.cost(deficit * facts.span_s());
        }
    }
    let total = |keys: &[&str]| keys.iter().filter_map(|key| gpu.figure(key)).reduce(f64::max);
    let (heat_s, brake_s) =
        (total(&["throttle_sw_thermal_s", "throttle_hw_thermal_s"]), total(&["throttle_power_brake_s"]));
    let either_s = Some(gpu.digest.history.slowed_s).filter(|_| heat_s.is_none());
    let least_s = (LEAST_SLOWED_SHARE * facts.result.duration_s.unwrap_or(0.0)).max(2.0);
    for (key, cause, seconds) in [
        ("thermal_s", "heat", heat_s),
        ("power_brake_s", "the power brake", brake_s),
        ("slowed_s", "heat or the power brake", either_s),
    ] {
        if let Some(seconds) = seconds.filter(|&seconds| seconds > least_s) {
            signs.push(format!("was slowed by {cause} for {}", duration(seconds)));
            evidence.insert(key.into(), seconds.into());
        }
    }
    // An idle GPU lowers its link.
    let keys = [
        ("power_limit_w", "a power limit of ", " W"),
        ("pcie_width", "a PCIe link of x", ""),
        ("pcie_generation", "PCIe generation ", ""),
    ];
    for (key, before, after) in
        keys.into_iter().filter(|(key, ..)| !key.starts_with("pcie") || gpu.busy_clock_mhz().is_some())
    {
        if let Some((own, usual)) = peers.shortfall(gpu, key) {
            signs.push(format!("has {before}{own}{after} where its peers have {usual}"));
            evidence.extend([(key.into(), own.into()), (format!("peers_{key}"), usual.into())]);
        }
    }
    (!signs.is_empty())
        .then(|| Finding { cost, ..gpu.finding("slow_gpu", &signs.join(", and "), evidence.into()) })
}

fn dead_link(gpu: &GpuFacts<'_>, peers: &Peers) -> Option<Finding> {
    let up = gpu.figure("nvlinks_up_min")?;
    let usual = peers
        .figures
        .get("nvlinks_up_min")
        .copied()
        .into_iter()
        .chain(gpu.figure("nvlinks_up_max"))
        .fold(up, f64::max);
    let what = format!("had {up} NVLinks up, where {usual} are usual");
    (up < usual)
        .then(|| gpu.finding("nvlink_down", &what, json!({"nvlinks_up": up, "usual_nvlinks_up": usual})))
}

fn xids(gpu: &GpuFacts<'_>) -> Option<Finding> {
    let codes = std::collections::BTreeSet::from_iter(&gpu.result.xids);
    let told = codes.iter().map(|code| {
        format!("Xid {}: {}", code.map_or("unknown".into(), |code| code.to_string()), xid::meaning(**code))
    });
    (!codes.is_empty()).then(|| {
        gpu.finding(
            "xid",
            &format!("reported {}", Vec::from_iter(told).join("; ")),
            json!({"xids": gpu.result.xids}),
        )
    })
}

fn memory_errors(gpu: &GpuFacts<'_>) -> Option<Finding> {
    let signs = [
        ("ecc_uncorrected", 1.0, "had uncorrectable memory errors, so its results may be wrong"),
        ("remap_failed", 1.0, "could not remap a faulty memory row, and needs replacing"),
        ("remap_pending", 1.0, "has a faulty memory row that stays in use until it is reset"),
        (
            "ecc_corrected",
            MANY_CORRECTED_ERRORS,
            "corrected very many memory errors, which often comes before worse",
        ),
    ];
    let found = Vec::from_iter(signs.into_iter().filter(|(key, least, _)| gpu.figure(key) >= Some(*least)));
    let evidence = found.iter().map(|(key, ..)| (*key, gpu.result.figures.get(key))).collect();
    (!found.is_empty()).then(|| {
        gpu.finding("ecc", &Vec::from_iter(found.iter().map(|(.., what)| *what)).join(", and "), evidence)
    })
}

fn busy_before(gpu: &GpuFacts<'_>, began_s: f64) -> Option<Finding> {
    let (at_s, utilization_pct, used_gib) = gpu.digest.history.first?;
    let used_gib = used_gib.filter(|&gib| gib > OCCUPIED_GIB && at_s - began_s <= BEFORE_THE_JOB_S)?;
    // Only then has the job shared it.
    let has_grown = gpu.figure("memory_used_bytes_max")? / f64::from(1 << 30) > used_gib + 0.25;
    let what = format!(
        "already had {used_gib:.1} GiB in use when the job began, so its figures include another process's"
    );
    has_grown.then(|| {
        gpu.finding(
            "gpu_busy_before",
            &what,
            json!({"memory_used_gib": used_gib, "utilization_pct": utilization_pct}),
        )
    })
}

/// GPUs that did nothing, and a job that could not keep the others busy.
fn unused(facts: &Facts<'_>) -> Vec<Finding> {
    let known = facts.gpus.iter().filter_map(|gpu| Some((gpu, gpu.at_work.utilization_pct()?)));
    let (idle, working): (Vec<_>, Vec<_>) = known.partition(|(_, pct)| *pct < IDLE_PCT);
    let (goodput, span_s) = (facts.result.goodput.as_ref(), facts.span_s());
    let has_trained = !facts.report.windows.is_empty();
    let usual_pct = median(working.iter().map(|(_, pct)| *pct).collect());
    if span_s < SHORTEST_SPAN_S || (!has_trained && usual_pct < Some(BUSY_PCT)) {
        return Vec::new();
    }
    let idle_cost = |count: usize| {
        let gpu_hours = Some(tidy(count as f64 * facts.result.duration_s? / 3600.0));
        Some(Cost { share: tidy(count as f64 / facts.gpus.len() as f64), gpu_hours })
    };
    let Some(usual_pct) = usual_pct else {
        let message = format!("none of the {} GPUs did any work while the job trained", idle.len());
        let all = Finding {
            cost: idle_cost(idle.len()),
            ..Finding::new("idle_gpu", "all", message, json!({"gpus": idle.len()}))
        };
        return Vec::from_iter((!idle.is_empty()).then_some(all));
    };
    let mut findings = Vec::from_iter(idle.iter().map(|(gpu, pct)| Finding {
        cost: idle_cost(1),
        ..gpu.finding(
            "idle_gpu",
            "did no work while the others did",
            json!({"utilization_pct": pct, "peers_utilization_pct": usual_pct}),
        )
    }));
    // Stalls, saving and restarts leave GPUs idle too, and are accounted for elsewhere.
    let training_s = goodput.map_or(0.0, |goodput| goodput.training_s.min(span_s));
    let training_pct = usual_pct * span_s / training_s;
    if has_trained && training_pct < STARVED_PCT {
        let message = format!(
            "the GPUs were busy for only {training_pct:.0}% of the training, so they wait for data or for the CPU"
        );
        let cores = facts
            .result
            .hosts
            .iter()
            .filter_map(|host| host.figures.get("cpu_cores_mean")?.as_f64())
            .reduce(f64::max);
        let finding = Finding::new(
            "input_bound",
            "job",
            message,
            json!({"utilization_pct": training_pct, "cpu_cores_used": cores}),
        );
        findings.push(Finding { cost: facts.cost(training_s * (1.0 - training_pct / 100.0)), ..finding });
    }
    findings
}

fn mixed_drivers(facts: &Facts<'_>) -> Option<Finding> {
    let mut nodes = BTreeMap::<String, std::collections::BTreeSet<&str>>::new();
    for gpu in facts.gpus_together() {
        if let serde_json::Value::String(version) = gpu.figures.get("driver_version") {
            nodes.entry(version).or_default().insert(&gpu.node);
        }
    }
    let each = nodes.iter().map(|(version, nodes)| match nodes.first() {
        Some(only) if nodes.len() == 1 => format!("{version} on {only}"),
        _ => format!("{version} on {} nodes", nodes.len()),
    });
    let message = format!("the nodes have different drivers: {}", Vec::from_iter(each).join(", "));
    (nodes.len() > 1).then(|| Finding::new("mixed_drivers", "job", message, json!(nodes)))
}
