use super::*;
use serde_json::{Value, json};
use trainmeter_analysis::table::{Table, TableRow, table};
use trainmeter_model::{RateScope, RunResult, Throughput};

const BENCHMARK: &str = "
kind: Benchmark
name: B
matrix: {pods: [1, '2', 4], lr: [1e-4, 0.10]}
template:
  apiVersion: batch/v1
  kind: Job
  spec:
    parallelism: ${{ pods }}
    template:
      spec:
        containers:
          - {name: a, image: i, args: ['${{pods}}', '--lr=${{ lr }}', '${HOME}'], resources: {limits: {nvidia.com/gpu: 8}}}
";

fn read(text: &str, options: &Options) -> (Plan, Vec<String>) {
    let file = File::parse("f", text.as_bytes()).unwrap();
    (Plan::read(&file, options, |at, _| file.mistake(at, "not a plan")), file.mistakes())
}

fn plan(text: &str, options: &Options) -> Plan {
    let (plan, mistakes) = read(text, options);
    assert_eq!(mistakes, [""; 0]);
    plan
}

fn rows(plan: &Plan, unit: &str, rate: impl Fn(&Job) -> f64) -> Vec<TableRow> {
    let result = |job| {
        let entry = Throughput {
            unit: unit.parse().unwrap(),
            scope: RateScope::Job,
            steady: Some(rate(job)),
            ..Throughput::default()
        };
        RunResult { throughput: vec![entry], ..RunResult::default() }
    };
    let results = Vec::from_iter(plan.jobs.iter().map(result));
    let trials = plan.jobs.iter().zip(&results).map(|(job, result)| job.trial(rate(job) > 0.0, Some(result)));
    table(&Vec::from_iter(trials), None).rows
}

fn nodes(count: usize) -> Options {
    let node = |index| {
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "allocatable": {"nvidia.com/gpu": if index == 0 { "0" } else { "8" }}});
        json!({"metadata": {"name": format!("n{index}")}, "status": status})
    };
    Options { nodes: Some((0..=count).map(node).collect()), ..Options::default() }
}

#[test]
fn a_value_is_a_number_or_text_as_its_place_wants_and_keeps_its_spelling() {
    let plan = plan(BENCHMARK, &Options::default());
    let spec = |index: usize| &plan.jobs[index].objects[0].manifest["spec"];
    assert_eq!((plan.jobs.len(), &spec(3)["parallelism"]), (6, &json!(2)));
    assert_eq!(spec(0)["template"]["spec"]["containers"][0]["args"], json!(["1", "--lr=1e-4", "${HOME}"]));
    assert_eq!(spec(3)["template"]["spec"]["containers"][0]["args"], json!(["2", "--lr=0.10", "${HOME}"]));
}

#[test]
fn inside_becomes_the_annotation_of_every_pod() {
    for (line, expected) in [("inside: true", json!("true")), ("", Value::Null)] {
        let plan = plan(&format!("{line}{BENCHMARK}"), &Options::default());
        let pod = &plan.jobs[0].objects[0].manifest["spec"]["template"];
        assert_eq!(pod["metadata"]["annotations"]["trainmeter.dev/inside"], expected);
    }
}

#[test]
fn all_mistakes_are_told_with_their_lines() {
    let wrong = BENCHMARK
        .replace("name: B", "name: B\nrepeat: 2\nconcurrency: many")
        .replace("{{ lr }}", "{{ rl }}")
        .replace("parallelism", "paralelism");
    let expected = [
        "f:4: `repeat` is not a key here; the nearest is `repeats`",
        "f:5: `concurrency` must be a whole number from 0 to 4294967295",
        "f:6: the template does not use ${{ lr }}, so its jobs would all be the same",
        "f:11: `paralelism` is not a key here; the nearest is `parallelism`",
        "f:15: `rl` is not in the matrix; the nearest is `lr`",
    ];
    assert_eq!(read(&wrong, &Options::default()).1, expected);
    let saved = format!("\u{feff}---\n---\n{wrong}").replace('\n', "\r\n");
    assert_eq!(read(&saved, &Options::default()).1[0], expected[0].replace(":4:", ":6:"));
}

#[test]
fn a_case_changes_with_its_template_and_not_with_the_rest_of_the_matrix() {
    let first = |text: &str| plan(text, &Options::default()).jobs.remove(0).case;
    assert_eq!(first(BENCHMARK), first(&BENCHMARK.replace(", 4]", "]")));
    assert_ne!(first(BENCHMARK), first(&BENCHMARK.replace("image: i", "image: j")));
}

#[test]
fn scaling_is_against_the_like_row_with_the_fewest_gpus() {
    let plan = plan(BENCHMARK, &Options::default());
    let rate = |job: &Job| {
        (job.gpus().unwrap() as f64).sqrt() * if job.parameters[1].1 == "1e-4" { 1.0 } else { 3.0 }
    };
    let efficiencies = |unit| {
        Vec::from_iter(
            rows(&plan, unit, rate)
                .iter()
                .map(|row| row.scaling_efficiency.map(|share| (share * 100.0).round())),
        )
    };
    assert_eq!(efficiencies("tokens/s"), [100.0, 100.0, 71.0, 71.0, 50.0, 50.0].map(Some));
    assert_eq!(efficiencies("steps/s"), [None; 6]);
}

#[test]
fn nodes_are_ranked_with_the_failed_and_the_slow_first() {
    let text = BENCHMARK.replace(
        "matrix: {pods: [1, '2', 4], lr: [1e-4, 0.10]}",
        "matrix: {pods: [1], lr: [1]}\nrepeats: 2\nnodes: {}",
    );
    let plan = plan(&text, &nodes(5));
    assert_eq!(plan.notes, ["the node n0 is left out: it offers no GPU"]);
    let rows = rows(&plan, "samples/s", |job| {
        [0.0, 100.0, 90.0, 0.0, 102.0, 100.0][job.nodes[0][1..].parse::<usize>().unwrap()]
    });
    let ranked = Vec::from_iter(rows.iter().map(|row| (&*row.nodes[0], row.succeeded, row.is_outlier)));
    assert_eq!(
        ranked,
        [("n3", 0, false), ("n2", 2, true), ("n1", 2, false), ("n5", 2, false), ("n4", 2, false)]
    );
    assert!(trainmeter_render::table::text(&Table { rows, notes: Vec::new() }).contains("-10.0% OUTLIER"));
}

#[test]
fn a_pairs_workers_are_kept_on_it_and_apart() {
    let plan = plan(include_str!("../../../examples/nccl-tests.yaml"), &nodes(3));
    assert_eq!(Vec::from_iter(plan.jobs.iter().map(|job| job.nodes.join(" "))), ["n1 n2", "n3 n1", "n2 n3"]);
    let [launcher, worker] = ["Launcher", "Worker"].map(|role| {
        &plan.jobs[1].objects[0].manifest["spec"]["mpiReplicaSpecs"][role]["template"]["spec"]["affinity"]
    });
    assert!(launcher.is_null() && worker["podAntiAffinity"].to_string().contains(&plan.jobs[1].tag));
    assert!(worker["nodeAffinity"].to_string().contains(r#""values":["n3"]}]},{"matchFields""#));
}

#[test]
fn a_pair_that_claims_its_gpus_leaves_its_launcher_free_too() {
    let mut file = crate::yaml::read(include_bytes!("../../../examples/nccl-tests.yaml")).unwrap().remove(0);
    let worker =
        &mut file["template"]["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0];
    worker["resources"] = json!({"claims": [{"name": "gpus"}]});
    let plan = plan(&file.to_string(), &nodes(3));
    let is_pinned = ["Launcher", "Worker"].map(|role| {
        plan.jobs[0].objects[0].manifest["spec"]["mpiReplicaSpecs"][role]["template"]["spec"]["affinity"]
            .is_object()
    });
    assert_eq!(is_pinned, [false, true]);
}

#[test]
fn the_published_schema_has_the_keys_that_are_read() {
    let keys = |object: &Value| Vec::from_iter(object.as_object().unwrap().keys().cloned());
    let schema: Value = include_str!("../../benchmark.schema.json").parse().unwrap();
    assert_eq!(keys(&schema["properties"]), keys(&json!(benchmark::Benchmark::default())));
    assert_eq!(keys(&schema["properties"]["nodes"]["properties"]), keys(&json!(nodes::Nodes::default())));
}
