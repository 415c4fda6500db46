//! A node's hardware findings, and how its GPUs, driver and links differ from its peers'.

use super::workloads::{Workload, as_seen};
use super::{Dossier, Evidence};
use crate::findings::is_the_jobs_own;
use crate::hardware::{BUSY_PCT, NOT_LOOKED_FOR};
use crate::median;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::GpuFigure::{self, *};
use trainmeter_model::text::plural;
use trainmeter_model::{Finding, GpuResult, RunResult};

const OF_HARDWARE: [&str; 7] =
    ["gpu_lost", "xid", "ecc", "slow_gpu", "nvlink_down", "fewer_gpus", "network_errors"];
/// A figure of which less is worse, what it is divided by, and the words before and after it.
const LEAST_OF_EACH: [(GpuFigure, f64, &str, &str); 5] = [
    (MemoryTotalBytes, (1 << 30) as f64, "", " GiB of memory"),
    (PowerLimitW, 1.0, "a power limit of ", " W"),
    (NvlinksUpMin, 1.0, "", " NVLinks up"),
    (PcieWidth, 1.0, "a PCIe link of x", ""),
    (PcieGeneration, 1.0, "PCIe generation ", ""),
];
/// A GPU is too hot from this temperature on, if it is also so far above its peers.
const HOT_C: (f64, f64) = (85.0, 15.0);

type Gpus<'a> = BTreeMap<&'a str, Vec<&'a GpuResult>>;

fn upper_median(values: impl Iterator<Item = f64>) -> Option<f64> {
    median(values.map(|value| -value).collect()).map(|value| -value)
}

fn is_of_hardware(finding: &Finding) -> bool {
    let codes = finding.evidence.get("xids").and_then(|codes| codes.as_array());
    OF_HARDWARE.contains(&finding.kind.as_str())
        && codes.is_none_or(|codes| !codes.iter().all(|code| is_the_jobs_own(code.as_u64())))
}

/// A result that has very many of a kind only lists the subjects of the rest.
fn is_about(finding: &Finding, node: &str) -> bool {
    let subjects =
        finding.evidence.get("subjects").and_then(|subjects| subjects.as_array()).into_iter().flatten();
    finding.node.as_deref() == Some(node)
        || subjects
            .filter_map(|subject| subject.as_str())
            .any(|subject| subject.rsplit(" on ").next() == Some(node))
}

/// `None` if no agent looked for GPUs there.
fn gpus_on<'a>(run: &'a RunResult, node: &str) -> Option<Vec<&'a GpuResult>> {
    let has_agent = run.attempts.iter().any(|attempt| attempt.node == node && attempt.started_at.is_some());
    let has_looked = has_agent && run.missing.get("gpus").is_none_or(|reason| reason != NOT_LOOKED_FOR);
    has_looked.then(|| run.gpus.iter().filter(|gpu| gpu.node == node).collect())
}

pub fn judge(workload: &Workload<'_>, dossier: &mut Dossier) {
    let mut gpus = Gpus::new();
    for (nodes, runs) in &workload.groups {
        for run in runs {
            let is_placed =
                |finding: &&Finding| nodes.iter().any(|node| is_about(finding, as_seen(run, nodes, node)));
            let unplaced =
                run.findings.iter().filter(|finding| is_of_hardware(finding) && !is_placed(finding));
            dossier.doubts.extend(unplaced.map(|finding| {
                format!("{} does not tell which of its nodes this is about: {}", run.id, finding.message)
            }));
        }
        for (node, run) in nodes.iter().flat_map(|node| runs.iter().map(move |run| (node, run))) {
            let (evidence, seen) = (dossier.of(node), as_seen(run, nodes, node));
            let own = gpus_on(run, seen);
            let findings =
                run.findings.iter().filter(|finding| is_of_hardware(finding) && is_about(finding, seen));
            evidence
                .faults
                .extend(findings.map(|finding| format!("{}: {}", finding.kind.as_str(), finding.message)));
            if own.as_ref().is_none_or(Vec::is_empty) {
                evidence.not_checked.insert("GPUs, driver and links: no GPU was observed".into());
            } else {
                let blind = run.not_checked.iter().filter(|(kind, _)| OF_HARDWARE.contains(&kind.as_str()));
                evidence
                    .not_checked
                    .extend(blind.map(|(kind, reason)| format!("{}: {reason}", kind.as_str())));
            }
            // A run that ends at once may not have seen them all.
            if let Some(own) =
                own.filter(|own| gpus.get(node.as_str()).is_none_or(|known| own.len() >= known.len()))
            {
                gpus.insert(node, own);
            }
        }
    }
    let usual = upper_median(gpus.values().map(|own| own.len() as f64)).unwrap_or(0.0);
    for (node, own) in gpus.iter().filter(|(_, own)| own.len() as f64 != usual) {
        // Where most nodes lack a GPU, the whole ones must not fail, and nobody should sign.
        let Evidence { faults, doubts, .. } = dossier.of(node);
        let reasons = if (own.len() as f64) < usual { faults } else { doubts };
        reasons.push(format!("it has {} where its peers have {usual}", plural(own.len(), "GPU")));
    }
    gpus.retain(|_, own| !own.is_empty());
    compare_texts("GPU model", |gpu| gpu.name.clone(), &gpus, dossier);
    compare_texts("driver", |gpu| gpu.figures.get(DriverVersion).as_str().map(Into::into), &gpus, dossier);
    compare_figures(&gpus, dossier);
}

fn compare_texts(what: &str, read: fn(&GpuResult) -> Option<String>, gpus: &Gpus<'_>, dossier: &mut Dossier) {
    let mut nodes = BTreeMap::<String, Vec<&str>>::new();
    for (node, own) in gpus {
        let texts = Vec::from_iter(BTreeSet::from_iter(own.iter().filter_map(|gpu| read(gpu))));
        nodes.entry(texts.join(" and ")).or_default().push(node);
    }
    nodes.remove("");
    let most = nodes.values().map(Vec::len).max().unwrap_or(0);
    let usual =
        Vec::from_iter(nodes.iter().filter(|(_, nodes)| nodes.len() == most).map(|(text, _)| text.as_str()));
    for (text, node) in nodes.iter().flat_map(|(text, nodes)| nodes.iter().map(move |node| (text, node))) {
        let evidence = dossier.of(node);
        if !usual.contains(&text.as_str()) {
            evidence.faults.push(format!("its {what} is {text} where its peers' is {}", usual.join(" or ")));
        } else if usual.len() > 1 {
            evidence.doubts.push(format!("its {what} is {text}, and as many nodes have another"));
        }
    }
}

fn compare_figures<'a>(gpus: &Gpus<'a>, dossier: &mut Dossier) {
    for (key, divisor, before, after) in LEAST_OF_EACH {
        // An idle GPU lowers its PCIe link.
        let is_judged = |gpu: &GpuResult| {
            ![PcieWidth, PcieGeneration].contains(&key)
                || gpu.figures.number(UtilizationPctMean) >= Some(BUSY_PCT)
        };
        let read =
            |gpu: &GpuResult| Some((gpu.figures.number(key).filter(|_| is_judged(gpu))? / divisor).round());
        let least_of = |own: &[&'a GpuResult]| {
            own.iter().filter_map(|gpu| Some((*gpu, read(gpu)?))).min_by(|a, b| a.1.total_cmp(&b.1))
        };
        // The GPUs of one healthy node may differ among themselves.
        let usual = upper_median(gpus.values().filter_map(|own| Some(least_of(own)?.1))).unwrap_or(0.0);
        for (node, own) in gpus {
            let least = least_of(own);
            let told = least.filter(|(_, figure)| *figure < 0.97 * usual).map(|(gpu, figure)| {
                format!("{} has {before}{figure}{after} where its peers have {usual}", gpu.short_name())
            });
            dossier.of(node).faults.extend(told);
            if own.iter().any(|gpu| !is_judged(gpu)) {
                dossier.of(node).not_checked.insert("PCIe links: a GPU was not busy".into());
            }
        }
    }
    let all = || gpus.iter().flat_map(|(node, own)| own.iter().map(move |gpu| (node, gpu)));
    let heats = || all().filter_map(|(node, gpu)| Some((node, gpu, gpu.figures.number(TemperatureCMax)?)));
    let usual_c = median(heats().map(|(.., heat_c)| heat_c).collect()).unwrap_or(0.0);
    for (node, gpu, heat_c) in heats().filter(|(.., heat_c)| *heat_c >= HOT_C.0.max(usual_c + HOT_C.1)) {
        dossier
            .of(node)
            .faults
            .push(format!("{} reached {heat_c} °C where its peers reach {usual_c}", gpu.short_name()));
    }
}
