use super::nodes::{NodeHistory, nodes};
use super::summary_with_usage;
use super::usage::UsageQuestion;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use trainmeter_model::RunSummary;

const HOUR_S: f64 = 3600.0;

/// Two hours on two GPUs of node `a`, from the start of 1970, with these keys changed.
fn run(id: &str, changes: Value) -> RunSummary {
    let mut result = json!({
        "id": id, "name": "bench", "status": "succeeded", "labels": {"team": "nlp"},
        "started_at": "1970-01-01T00:00:00Z", "started_unix_ms": 0, "duration_s": 2.0 * HOUR_S,
        "attempts": [attempt("a", 0.0, 2.0)], "gpus": [gpu("a", 0), gpu("a", 1)],
        "goodput": {"startup_s": 360.0, "stalls_s": 720.0, "restarts_s": 0.0},
    });
    changes.as_object().unwrap().iter().for_each(|(key, value)| result[key] = value.clone());
    summary_with_usage(&serde_json::from_value(result).unwrap())
}

fn attempt(node: &str, from_h: f64, to_h: f64) -> Value {
    json!({"member": "worker-0", "exit_code": 1, "node": node, "started_at": "", "span_s": [from_h * HOUR_S, to_h * HOUR_S], "gpus": 2})
}

fn gpu(node: &str, index: u32) -> Value {
    json!({"uuid": format!("{node}{index}"), "name": "H100", "node": node, "energy_j": 3.6e6, "serial": "77"})
}

fn usage(runs: &[RunSummary], by: &str, since_h: f64, prices: &[&str]) -> Value {
    let prices = prices.iter().map(|price| price.parse().unwrap()).collect();
    json!(UsageQuestion { by: vec![by.into()], period: since_h * HOUR_S..f64::MAX, prices }.answer(runs))
}

#[test]
fn only_the_part_in_the_period_counts() {
    let row = |since_h| usage(&[run("one", json!({}))], "team", since_h, &["2.5"])["rows"][0].clone();
    let expected = json!({
        "team": "nlp", "runs": 1, "gpu_hours": 4.0, "startup_gpu_hours": 0.2, "stalls_gpu_hours": 0.4,
        "restarts_gpu_hours": 0.0, "idle_gpu_hours": 0.0, "failed_gpu_hours": 0.0, "energy_kwh": 2.0, "cost": 10.0,
        "not_measured": {},
    });
    assert_eq!(row(0.0), expected);
    let late = row(1.5);
    assert_eq!([&late["gpu_hours"], &late["startup_gpu_hours"], &late["energy_kwh"]], [1.0, 0.0, 0.5]);
    assert_eq!(row(3.0), Value::Null);
}

#[test]
fn waits_between_attempts_hold_nothing_and_agents_that_see_the_same_gpus_count_them_once() {
    let moved = json!({
        "duration_s": 12.0 * HOUR_S, "gpus": [gpu("a", 0), gpu("a", 1), gpu("b", 0), gpu("b", 1)],
        "attempts": [attempt("a", 0.0, 1.0), attempt("a", 0.0, 1.0), attempt("b", 11.0, 12.0)],
        "goodput": {"startup_s": 0.0, "restarts_s": 10.25 * HOUR_S, "redone_s": 900.0}, "restarts": {"queued_s": 10.0 * HOUR_S},
    });
    let total = &usage(&[run("moved", moved)], "name", 0.0, &[])["total"];
    assert_eq!([&total["gpu_hours"], &total["restarts_gpu_hours"]], [4.0, 1.0]);
}

#[test]
fn a_run_that_moved_has_the_gpus_that_it_had_at_one_time() {
    let of = |member: &str, node, from_h, to_h| {
        let mut attempt = attempt(node, from_h, to_h);
        attempt["member"] = member.into();
        attempt
    };
    let count = |attempts: &[Value], gpus_of_a_node: u32| {
        let nodes = BTreeSet::from_iter(attempts.iter().filter_map(|attempt| attempt["node"].as_str()));
        let gpus = nodes.into_iter().flat_map(|node| (0..gpus_of_a_node).map(move |index| gpu(node, index)));
        run("one", json!({"attempts": attempts, "gpus": Vec::from_iter(gpus)})).gpu_count
    };
    let (first, second) = ("worker-0", "worker-1");
    let cases = [
        ("to another node", vec![of(first, "a", 0.0, 1.0), of(first, "b", 2.0, 3.0)], 2, 2),
        ("to other GPUs of its node", vec![of(first, "a", 0.0, 1.0), of(first, "a", 2.0, 3.0)], 4, 2),
        ("before the old pod had ended", vec![of(first, "a", 0.0, 2.0), of(first, "b", 1.0, 3.0)], 2, 2),
        (
            "and grew",
            vec![of(first, "a", 0.0, 1.0), of(first, "b", 2.0, 3.0), of(second, "c", 2.0, 3.0)],
            2,
            4,
        ),
        (
            "and shrank",
            vec![of(first, "a", 0.0, 1.0), of(second, "b", 0.0, 1.0), of(first, "c", 2.0, 3.0)],
            2,
            4,
        ),
        (
            "with a launcher",
            vec![of(first, "a", 0.0, 1.0), of("launcher-0", "a", 0.0, 1.0), of(first, "b", 2.0, 3.0)],
            2,
            2,
        ),
        (
            "in an earlier release",
            Vec::from(["a", "b"].map(|node| json!({"member": first, "node": node}))),
            2,
            2,
        ),
        ("nowhere", vec![of(first, "a", 0.0, 1.0), of(second, "b", 2.0, 3.0)], 2, 4),
    ];
    for (moved, attempts, gpus_of_a_node, expected) in cases {
        assert_eq!(count(&attempts, gpus_of_a_node), expected, "it moved {moved}");
    }
}

#[test]
fn an_earlier_releases_attempt_that_died_ends_with_its_silence() {
    let at = |hour: u32| format!("1970-01-01T0{hour}:00:00Z");
    let old = json!({
        "duration_s": 5.0 * HOUR_S, "ended_at": at(5),
        "attempts": [
            {"member": "worker-0", "node": "a", "started_at": at(0)},
            {"member": "worker-0", "node": "a", "started_at": at(4), "ended_at": at(5)},
        ],
        "completeness": {"gaps": [{"member": "worker-0", "kind": "records", "from": at(1), "reason": "the agent went silent"}]},
    });
    assert_eq!(usage(&[run("old", old)], "name", 0.0, &[])["total"]["gpu_hours"], 4.0);
}

#[test]
fn no_hour_is_lost_twice_and_what_was_not_measured_is_no_zero() {
    let idle = json!({"kind": "idle_gpu", "subject": "a1", "message": "idle", "cost": {"share": 0.5, "gpu_hours": 2.0}});
    let runs = [
        run("failed", json!({"status": "failed", "labels": {"team": "a"}})),
        run("idle", json!({"findings": [idle], "labels": {"team": "b"}})),
        run("blind", json!({"gpus": [], "labels": {}})),
    ];
    let usage = usage(&runs, "team", 0.0, &["A100=1"]);
    let [failed, idle, blind] = [0, 1, 2].map(|index| &usage["rows"][index]);
    assert_eq!([&failed["failed_gpu_hours"], &failed["stalls_gpu_hours"]], [4.0, 0.0]);
    assert_eq!([&idle["idle_gpu_hours"], &idle["stalls_gpu_hours"]], [2.0, 0.2]);
    assert!(
        [&blind["team"], &blind["gpu_hours"], &blind["energy_kwh"], &idle["cost"]]
            .iter()
            .all(|one| one.is_null())
    );
    assert_eq!(usage["total"]["not_measured"]["gpu_hours"], 1);
    assert_eq!(
        usage["costliest_findings"],
        json!([{"run": "idle", "kind": "idle_gpu", "message": "idle", "gpu_hours": 2.0}])
    );
    assert_eq!(usage["notes"].as_array().unwrap().len(), 2);
}

#[test]
fn a_run_on_two_models_is_shared_out_and_each_has_its_price() {
    let mixed = json!({"gpus": [gpu("a", 0), {"uuid": "x", "name": "NVIDIA A100", "node": "a"}]});
    let usage = usage(&[run("mixed", mixed)], "gpu", 0.0, &["1", "h100=3"]);
    let rows = usage["rows"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| json!([row["gpu"], row["gpu_hours"], row["cost"]]));
    assert_eq!(Vec::from_iter(rows), [json!(["H100", 2.0, 6.0]), json!(["NVIDIA A100", 2.0, 2.0])]);
    assert_eq!(
        (&usage["total"]["runs"], &usage["total"]["not_measured"]),
        (&json!(1), &json!({"energy_kwh": 1}))
    );
}

fn on(node: &str, rate: f64, changes: Value) -> RunSummary {
    let mut all = json!({
        "attempts": [attempt(node, 0.0, 2.0)], "gpus": [gpu(node, 0)],
        "throughput": [{"unit": "steps/s", "scope": "job", "steady": rate}],
    });
    changes.as_object().unwrap().iter().for_each(|(key, value)| all[key] = value.clone());
    run(&format!("{node}-{rate}"), all)
}

#[test]
fn a_node_is_blamed_only_for_what_points_at_it() {
    let failing = |node: &str, xid: u64, other: &str| {
        let mut faulty = gpu(node, 0);
        faulty["xids"] = json!([xid]);
        let findings = json!([
            {"kind": "xid", "subject": format!("{node}0"), "node": node},
            {"kind": "crash", "node": other, "evidence": {"cause": "lost_peer"}},
            {"kind": "idle_gpu", "subject": format!("{other}0"), "node": other},
            {"kind": "hang", "node": other},
        ]);
        let attempts = json!([attempt(node, 0.0, 1.0), attempt(other, 0.0, 1.0)]);
        on(
            node,
            1.0,
            json!({"status": "failed", "findings": findings, "attempts": attempts, "gpus": [faulty, gpu(other, 0)]}),
        )
    };
    let runs = [failing("z", 79, "b"), failing("c", 31, "b")];
    let rows = nodes(&runs);
    let rows =
        Vec::from_iter(rows.iter().map(|row| (&*row.node, row.runs, row.runs_with_findings, row.failures)));
    assert_eq!(rows, [("z", 1, 1, 1), ("b", 2, 0, 0), ("c", 1, 0, 0)]);
    let gpu = &NodeHistory::of("z", &runs).unwrap().gpus[0];
    assert_eq!((&*gpu.uuid, gpu.serial.as_deref(), gpu.runs_with_findings), ("z0", Some("77"), 1));
}

#[test]
fn speed_is_held_only_against_like_work() {
    let script = |size: &str| json!({"command": ["python", "train.py", size]});
    let rank = |node: &str, compute_s: f64| json!({"node": node, "compute_s": compute_s, "wait_s": 0.0});
    let runs = [
        on("a", 100.0, json!({})),
        on("b", 100.0, json!({})),
        on("c", 80.0, json!({})),
        on("d", 10.0, json!({"labels": {"bs": "64"}})),
        on("e", 10.0, script("large")),
        on("f", 50.0, script("small")),
        on(
            "g",
            5.0,
            json!({"attempts": [attempt("g", 0.0, 1.0), attempt("h", 0.0, 1.0)], "ranks": [rank("g", 0.1), rank("h", 0.2)]}),
        ),
    ];
    let rows = nodes(&runs);
    let speeds = Vec::from_iter(rows.iter().filter_map(|row| Some((&*row.node, row.speed?))));
    assert_eq!(speeds, [("h", 0.5), ("c", 0.8), ("a", 1.0), ("b", 1.0), ("g", 1.0)]);
}

#[test]
fn after_a_move_a_failure_is_its_attempts_and_an_idle_gpu_costs_only_its_own_time() {
    let moved = |first_code: i32, status: &str| {
        let (mut first, mut faulty) = (attempt("a", 0.0, 3.0), gpu("a", 0));
        (first["exit_code"], faulty["xids"]) = (first_code.into(), json!([48]));
        let findings = json!([{"kind": "xid", "subject": "a0", "node": "a"}, {"kind": "idle_gpu", "subject": "a1", "node": "a"}]);
        let (attempts, gpus) =
            (json!([first, attempt("b", 5.0, 6.0)]), json!([faulty, gpu("a", 1), gpu("b", 0), gpu("b", 1)]));
        [run("moved", json!({"status": status, "attempts": attempts, "gpus": gpus, "findings": findings}))]
    };
    assert_eq!([moved(1, "succeeded"), moved(0, "failed")].map(|runs| nodes(&runs)[0].failures), [1, 0]);
    let total = &usage(&moved(1, "succeeded"), "name", 0.0, &[])["total"];
    assert_eq!([&total["gpu_hours"], &total["idle_gpu_hours"]], [8.0, 3.0]);
}
