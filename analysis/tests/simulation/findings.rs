//! Planted faults are named, healthy runs are not accused, and the report shows it.

use crate::cluster::{Fault, Job, uuid};
use crate::runs;
use trainmeter_model::{Member, Series};
use trainmeter_render::report;

/// Each with its finding's kind, and whether that must name the GPU.
pub const FAULTS: [(Fault, &str, bool); 21] = [
    (Fault::LowClock, "slow_gpu", true),
    (Fault::Heat, "slow_gpu", true),
    (Fault::PowerBrake, "slow_gpu", true),
    (Fault::LowPowerLimit, "slow_gpu", true),
    (Fault::NarrowLink, "slow_gpu", true),
    (Fault::IdleGpu, "idle_gpu", true),
    (Fault::Starved, "input_bound", false),
    (Fault::CpuQuota, "cpu_throttled", false),
    (Fault::FullMemory, "memory_pressure", false),
    (Fault::OomKill, "oom_kill", false),
    (Fault::Xid, "xid", true),
    (Fault::Ecc, "ecc", true),
    (Fault::DeadNvlink, "nvlink_down", true),
    (Fault::LinkErrors, "network_errors", false),
    (Fault::BusyBefore, "gpu_busy_before", true),
    (Fault::NanLoss, "nan_loss", false),
    (Fault::Stalls, "periodic_stalls", false),
    (Fault::Drift, "not_steady", false),
    (Fault::Sockets, "nccl_sockets", false),
    (Fault::OldDriver, "mixed_drivers", false),
    (Fault::Hang, "hang", true),
];

#[test]
fn planted_faults_are_named() {
    let (runs, mut all_named) = (runs(15), 0);
    for (fault, kind, names_the_gpu) in FAULTS {
        let (mut named, mut strays) = (0, Vec::new());
        for seed in 0..runs {
            let mut job = Job::new(seed, Some(fault));
            let findings = job.run().result.findings;
            let (right, wrong): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| {
                finding.kind.as_str() == kind && (!names_the_gpu || finding.subject == uuid(job.victim))
            });
            assert!(
                findings.iter().all(|finding| !finding.evidence.is_empty() && !finding.next_step.is_empty())
            );
            named += u64::from(!right.is_empty());
            strays.extend(wrong.first().map(|finding| finding.kind.as_str().to_owned()));
        }
        println!(
            "{fault:?}: {named} of {runs} named, {} with another finding {:?}",
            strays.len(),
            strays.first()
        );
        assert!(named as f64 >= 0.85 * runs as f64, "{fault:?}");
        all_named += named;
    }
    let share = all_named as f64 / (runs * FAULTS.len() as u64) as f64;
    println!("{:.1}% of all named", 100.0 * share);
    assert!(share >= 0.95);
}

#[test]
fn healthy_runs_are_not_accused_while_they_run_or_after() {
    let runs = 10 * runs(20);
    for is_live in [false, true] {
        let accusation = |seed| {
            let mut job = Job::new(seed, None);
            job.seen_at = is_live.then(|| fastrand::Rng::with_seed(!seed).f64());
            Some((seed, job.run().result.findings.into_iter().next()?.message))
        };
        let accused = Vec::from_iter((0..runs).filter_map(accusation));
        println!(
            "live {is_live}: {} of {runs} accused {:?}",
            accused.len(),
            &accused[..accused.len().min(6)]
        );
        assert!(accused.len() as u64 * 100 <= runs);
    }
}

#[test]
fn a_report_is_small_and_its_one_bad_gpu_stands_out() {
    let mut job = Job::new(49, Some(Fault::LowClock));
    let mut run = job.run();
    let page = report::render(&run.result, &run.details);
    let deepest =
        Vec::from_iter(page.split("<i class=\"s-").skip(1).filter(|cell| cell.starts_with(['3', '4'])));
    assert_eq!((run.result.gpus.len(), deepest.len()), (512, 1));
    assert!(deepest[0].contains(&format!("node-{} GPU {}:", job.victim.0, job.victim.1)));

    // The most that anything can be, in the characters that grow most when escaped.
    let (long, result) = ("\"".repeat(4096), &mut run.result);
    result.gpus = Vec::from_iter(result.gpus.iter().cycle().take(16_384).cloned());
    result.gpus.iter_mut().enumerate().for_each(|(index, gpu)| gpu.node = format!("{}{long}", index / 8));
    result.findings[0].message.clone_from(&long);
    result.findings = vec![result.findings[0].clone(); 1000];
    result.labels.extend((0..256).map(|index| (format!("{index}{long}"), long.clone())));
    result.metrics.extend((0..1000).map(|index| (format!("{index}{long}"), long.clone().into())));
    run.details.gpu_means = Vec::from_iter(run.details.gpu_means.iter().cycle().take(16_384).copied());
    run.details.marks = Vec::from_iter(run.details.marks.iter().cycle().take(300).cloned());
    run.details.setup.extend((0..200).map(|index| (format!("NCCL_{index}"), [long.clone()].into())));
    run.details.outputs = vec![(Member::new("worker", 0), long.repeat(2)); 3];
    let wide = |title: &str, count: u32| Series {
        title: title.into(),
        points: (0..count)
            .map(|index| [14_285.71 + f64::from(index), 1.2345e-5, 23_456.7 * f64::from(index % 2), 34_567.8])
            .collect(),
    };
    run.details.rate = Some(wide("rate", 512));
    run.details.gpu_series = vec![wide("gpu", 512); 6];
    (run.details.metric_series, run.details.host_series) =
        (vec![wide(&long, 256); 24], vec![wide("host", 256); 6]);
    let bytes = report::render(&run.result, &run.details).len();
    assert!(bytes < 2_000_000, "{bytes}");
}
