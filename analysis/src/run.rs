//! Makes the run's result and text files from a fold's state.

use crate::attempt::Attempt;
use crate::efficiency;
use crate::ending::{self, RunEnding};
use crate::findings::{self, Facts, GpuFacts};
use crate::fold::{Fold, FoldState};
use crate::progress::LinesRead;
use crate::progress::{Declarations, ProgressSummary};
use crate::ranks::{Compared, Places};
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::text::{fine_timestamp, pretty_json, timestamp};
use trainmeter_model::{Details, Lease, RowSink, *};

/// All that a result depends on besides the records: whether silence has lasted too long.
#[derive(Clone, Copy)]
pub struct Now {
    pub unix_s: f64,
    pub lease: Lease,
}

pub struct Run {
    pub result: RunResult,
    pub details: Details,
    pub lines_read: Vec<LinesRead>,
    pub outputs: Vec<crate::Printed>,
    /// The other files that come from the records, tables aside, by path in the run's folder.
    pub files: BTreeMap<String, Vec<u8>>,
}

/// How a run stands. It costs far less than its result.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Outline {
    pub has_ended: bool,
    /// Agents that are still alive may stop sampling.
    pub lead_succeeded: bool,
    pub records: u64,
    /// How many starts, exits, owners' verdicts and attached files there are. Only these and silence end a run or reopen it.
    pub edges: usize,
    /// When a collector last received anything, in Unix seconds.
    pub received_s: f64,
}

impl Outline {
    /// Whether an agent has started or ended since, or silence has ended the run.
    pub fn has_turned_since(&self, earlier: &Self) -> bool {
        (self.edges, self.has_ended) != (earlier.edges, earlier.has_ended)
    }
}

impl Fold {
    pub fn outline(&self, now: Now) -> Outline {
        let drained = self.is_waiting().then(|| self.clone().drain(&mut |_| {}));
        let FoldState { attempts, records, .. } = drained.as_ref().unwrap_or(&self.state);
        let ending = ending::decide(attempts, now);
        Outline {
            has_ended: ending.status != Status::Running,
            lead_succeeded: (ending.by_lead || ending.by_owner_s.is_some())
                && ending.status == Status::Succeeded,
            records: *records,
            edges: attempts.len()
                + attempts.iter().filter(|attempt| attempt.exit.is_some()).count()
                + attempts.iter().filter(|attempt| attempt.observed.verdict.is_some()).count()
                + self.addenda_count(),
            received_s: attempts.iter().map(|attempt| attempt.received_s).fold(0.0, f64::max),
        }
    }

    /// A run that has not ended gets no files.
    pub fn finish(self, id: &str, now: Now, sink: &mut RowSink<'_>) -> Run {
        let sequences = self.sequences();
        let mut state = self.drain(sink);
        let ending = ending::decide(&state.attempts, now);
        name_silences(&mut state, &ending);

        let mut in_order: Vec<&Attempt> = state.attempts.iter().collect();
        in_order.sort_by(|a, b| a.started_s.total_cmp(&b.started_s));
        let is_live = in_order.iter().any(|attempt| !attempt.start.saved_log);
        let span = in_order.first().filter(|_| is_live).map(|first| (first.started_s, ending.last_s));

        let mut missing = Missing::new();
        let (mut declared, scales) = (Declarations::of(&in_order), state.ranks.scales(&state.attempts));
        state.edits.iter().for_each(|(_, edit)| declared.amend(&crate::edits::as_declared(edit)));
        let uncounted = scales.map(|scales| declared.scales = scales).err();
        let report = state.progress.report(&state.attempts, &declared, span, &mut missing);
        state.gpus.settle_owners(declared.gpus.map(f64::from).or(report.world_size), &mut missing);
        let gpus = state.gpus.results(&state.attempts, ending.last_s, &mut missing);
        let all_came = ending.agents_seen >= ending.agents_expected.unwrap_or(0);
        let efficiency =
            efficiency::derive(&report, &declared, &state.gpus, &state.attempts, all_came, &mut missing);
        let hosts = in_order
            .iter()
            .filter_map(|attempt| {
                attempt.host.result(
                    &attempt.member,
                    &attempt.source.node,
                    attempt.last_s() - attempt.started_s,
                    &mut missing,
                )
            })
            .collect();

        let has_ended = ending.status != Status::Running;
        let mut files = has_ended.then(|| config_files(&state, &in_order));
        let attempts = attempt_results(&state, &in_order, &report, files.as_mut());
        let mut metrics = report.metrics.clone();
        for attached in [&state.attachments, &state.addenda] {
            metrics.extend(attached.metrics());
            files.iter_mut().for_each(|files| files.extend(attached.files()));
        }

        if span.is_none() {
            missing.insert(
                "duration_s".into(),
                "a saved log does not say when the job started and ended".into(),
            );
        }
        let namer = in_order.iter().find(|attempt| attempt.start.lead).or(in_order.first());
        let stored = in_order.first().filter(|first| !is_live && first.received_s > 0.0);
        let places = Places::new(&state.ranks, &state.attempts, &state.gpus);
        let ranks = Compared::of(&places);
        let mut result = RunResult {
            schema_version: SCHEMA_VERSION,
            id: id.into(),
            name: namer.map_or(id, |attempt| &attempt.source.run_name).into(),
            namespace: None,
            labels: labels(&in_order),
            status: ending.status,
            end_reason: ending.reason.clone(),
            exit_code: ending.exit_code,
            started_at: span.and_then(|(start_s, _)| timestamp(start_s)),
            ended_at: span.filter(|_| has_ended).and_then(|(_, end_s)| timestamp(end_s)),
            duration_s: span.map(|(start_s, end_s)| ((end_s - start_s) * 1e3).round() / 1e3),
            stored_at: stored.and_then(|attempt| fine_timestamp(attempt.started_s)),
            started_unix_ms: in_order.first().filter(|_| is_live).map(|first| (first.started_s * 1e3) as i64),
            accepted: state.accepted.clone(),
            note: None,
            excluded: false,
            command: namer.map_or(Vec::new(), |attempt| attempt.start.command.clone()),
            provenance: crate::provenance::of(&in_order),
            logged_nodes: report.logged_nodes.clone(),
            world_size: report.world_size.map(|size| size as u32).or(places.world_size()),
            attempts,
            steps: report.steps.clone(),
            throughput: report.throughput.clone(),
            goodput: report.goodput.clone(),
            restarts: report
                .goodput
                .as_ref()
                .map(|goodput| Restarts {
                    queued_s: queued_s(goodput, &in_order),
                    lost_steps: report.lost_steps.clone(),
                })
                .filter(|restarts| *restarts != Restarts::default()),
            breakdown: ranks.breakdown(),
            ranks: ranks.results(),
            efficiency,
            gpus,
            hosts,
            collectives: report.collectives.clone(),
            metrics,
            findings: Vec::new(),
            not_checked: BTreeMap::new(),
            missing,
            completeness: Completeness {
                complete: has_ended && all_came && state.gaps.is_empty() && !in_order.is_empty(),
                agents_seen: ending.agents_seen,
                agents_expected: ending.agents_expected,
                gaps: state.gaps.clone(),
                records: state.records,
                sequences,
            },
            live: (!has_ended).then(|| live(&state, &report, &ending)),
            other: report.kubebench.clone(),
        };
        crate::holdings::name_attempts(&mut result.gpus, &in_order);
        state.edits.iter().for_each(|(_, edit)| crate::edits::apply(edit, &mut result));
        let (run_span, attempts) = (span.unwrap_or_default(), &state.attempts[..]);
        let span = working_span(&report, run_span);
        let gpus = result.gpus.iter().zip(state.gpus.in_order());
        let gpus = gpus
            .map(|(result, state)| GpuFacts { result, state, at_work: state.history.within(span) })
            .collect();
        let facts = Facts {
            result: &result,
            progress: &report,
            log: &state.progress,
            lost_before: &state.gpus.lost_before,
            attempts,
            gpus,
            gpu_count: crate::holdings::last_gpu_count(&result, attempts),
            rank_table: &state.ranks,
            places: &places,
            ranks: &ranks,
            step_s: ranks.step_s(&result.steps),
            span,
        };
        let found = findings::all(&facts);
        let details = crate::details::of(&facts, &found, &state.gpus.fleet, &state.hosts, run_span.0);
        (result.findings, result.not_checked) = (found, findings::not_checked(&facts));
        crate::advice::add(&mut result, attempts, &state.ranks, uncounted);
        Run {
            result,
            details,
            outputs: crate::output::of_each_attempt(&places),
            lines_read: state.progress.lines_read(&report),
            files: files.unwrap_or_default(),
        }
    }
}

/// An agent inside another's job inherits the variable and the file, which its parent's flags outrank.
fn labels(in_order: &[&Attempt]) -> BTreeMap<String, String> {
    let of = |nested: bool| in_order.iter().filter(move |attempt| attempt.start.nested == nested);
    of(true).chain(of(false)).flat_map(|attempt| attempt.start.labels.clone()).collect()
}

/// An attempt with no exit has a gap at its end, unless it is alive or saw the job out.
fn name_silences(state: &mut FoldState, ending: &RunEnding) {
    // Batches of live agents reach the store a few seconds apart.
    const LAG_S: f64 = 30.0;
    let mut starts = BTreeMap::<Member, Vec<f64>>::new();
    for attempt in &state.attempts {
        starts.entry(attempt.member.clone()).or_default().push(attempt.started_s);
    }
    starts.values_mut().for_each(|starts| starts.sort_by(f64::total_cmp));
    for index in 0..state.attempts.len() {
        let attempt = &state.attempts[index];
        if attempt.exit.is_some() {
            continue;
        }
        let starts = &starts[&attempt.member];
        let until_s = match starts.get(starts.partition_point(|&at_s| at_s <= attempt.started_s)).copied() {
            Some(replaced_s) => replaced_s,
            None if ending.status == Status::Running => continue,
            None if ending.by_lead && attempt.heard_s + LAG_S > ending.last_s => continue,
            None if ending.by_owner_s.is_some_and(|at_s| attempt.heard_s >= at_s) => continue,
            None => ending.by_owner_s.unwrap_or(ending.last_s),
        };
        let heard_s = attempt.heard_s;
        let span = (attempt.loss_began_s(heard_s).unwrap_or(heard_s), until_s.max(heard_s));
        state.add_gap(index, GapKind::Records, span, "the agent went silent");
    }
}

/// Also writes each member's output file.
fn attempt_results(
    state: &FoldState,
    in_order: &[&Attempt],
    report: &ProgressSummary<'_>,
    mut files: Option<&mut BTreeMap<String, Vec<u8>>>,
) -> Vec<AttemptResult> {
    let mut results = Vec::new();
    let own_gpus = BTreeSet::from_iter(state.gpus.all().into_iter().map(|gpu| &gpu.described.uuid));
    for attempt in in_order {
        let timestamp = |unix_s| timestamp(unix_s).filter(|_| !attempt.start.saved_log);
        let exit = attempt.exit.as_ref();
        let output_bytes = exit.and_then(|(_, exit)| exit.output_bytes);
        let (text, kept) = files.is_some().then(|| attempt.output.render(output_bytes)).unzip();
        if let Some((files, text)) = files.as_mut().zip(text).filter(|_| attempt.start.max_output_bytes > 0) {
            let file = files.entry(format!("output/{}.log", attempt.member));
            file.and_modify(|file| file.extend(b"\n[trainmeter: a new attempt]\n")).or_default().extend(text);
        }
        let mut result = AttemptResult {
            member: attempt.member.clone(),
            node: attempt.source.node.clone(),
            pod: attempt.source.pod.as_ref().map(|pod| pod.name.clone()),
            image: container(attempt)["image"].as_str().map(str::to_owned),
            started_at: timestamp(attempt.started_s),
            gpus: attempt
                .has_inventory
                .then(|| attempt.gpu_uuids.iter().filter(|uuid| own_gpus.contains(uuid)).count()),
            ..AttemptResult::default()
        };
        let mut from_s = attempt.started_s;
        let mut span_until = |to_s: f64| {
            let span = [std::mem::replace(&mut from_s, to_s), to_s];
            (!attempt.start.saved_log)
                .then(|| span.map(|at_s| ((at_s - in_order[0].started_s) * 1e3).round() / 1e3))
        };
        // A launcher that restarts its workers makes several attempts of one command.
        let is_its = |index: usize| std::ptr::eq(&state.attempts[index], *attempt);
        for restart in report.restarts.iter().filter(|restart| is_its(restart.attempt)) {
            let at = restart.after_s.and_then(timestamp);
            results.push(AttemptResult {
                ended_at: at.clone(),
                span_s: span_until(restart.after_s.unwrap_or(attempt.started_s)),
                end_reason: Some(EndReason::Restarted),
                ..result.clone()
            });
            result.started_at = at;
        }
        results.push(AttemptResult {
            ended_at: exit.and_then(|(at_s, _)| timestamp(*at_s)),
            span_s: span_until(attempt.last_s()),
            exit_code: attempt.exit_code(),
            end_reason: attempt.outcome().map(|(_, reason)| reason),
            output_bytes,
            output_bytes_kept: kept,
            ..result
        });
    }
    results
}

#[derive(serde::Serialize)]
struct Hardware<Gpus> {
    hosts: Value,
    gpus: Gpus,
}

fn config_files(state: &FoldState, in_order: &[&Attempt]) -> BTreeMap<String, Vec<u8>> {
    let file =
        |name: &str, content: Value| (format!("config/{name}.json"), pretty_json(&content).into_bytes());
    let per_attempt = |describe: &dyn Fn(&Attempt) -> Value| {
        let entry = |attempt: &&Attempt| {
            let mut entry = Map::new();
            entry.insert("member".into(), attempt.member.as_str().into());
            entry.insert("node".into(), attempt.source.node.clone().into());
            entry.extend(describe(attempt).as_object().cloned().unwrap_or_default());
            Value::Object(entry)
        };
        in_order.iter().map(entry).collect::<Value>()
    };
    let commands = per_attempt(
        &|Attempt { start, .. }| json!({"command": start.command, "working_directory": start.working_directory}),
    );
    let software = per_attempt(&|attempt| {
        let machine = attempt.machine.as_ref();
        json!({
            "agent_version": attempt.start.agent_version,
            "operating_system": machine.map(|machine| &machine.operating_system),
            "kernel": machine.map(|machine| &machine.kernel),
            "environment": attempt.start.environment,
        })
    });
    let hosts = per_attempt(&|attempt| {
        let machine = attempt.machine.as_ref();
        json!({
            "architecture": machine.map(|machine| &machine.architecture),
            "cpu": machine.map(|machine| &machine.cpu),
            "cpu_cores": machine.and_then(|machine| machine.cpu_cores),
            "memory_bytes": machine.and_then(|machine| machine.memory_bytes),
        })
    });
    // Not as a `Value`, which for thousands of GPUs would take more memory than their result.
    let hardware = pretty_json(&Hardware { hosts, gpus: state.gpus.inventory() });
    let mut files = BTreeMap::from([file("command", commands), file("software", software)]);
    files.insert("config/hardware.json".into(), hardware.into_bytes());
    if in_order.iter().any(|attempt| attempt.source.pod.is_some()) {
        files.extend([file("pods", per_attempt(&|attempt| {
            let pod = attempt.source.pod.clone().unwrap_or_default();
            json!({"namespace": pod.namespace, "name": pod.name, "uid": pod.uid, "container": container(attempt)})
        }))]);
    }
    let manifest = in_order
        .iter()
        .rev()
        .find_map(|attempt| serde_json::from_str(&attempt.observed.job_manifest_json).ok());
    files.extend(manifest.map(|manifest| file("job", manifest)));
    files
}

fn queued_s(goodput: &Goodput, in_order: &[&Attempt]) -> Option<f64> {
    let (mut queued_s, mut busy_until_s) = (0.0, in_order.first()?.started_s);
    // The wait before the first step is the start-up, however many attempts it took.
    let first_step_s = busy_until_s + goodput.startup_s?;
    for attempt in in_order {
        queued_s += (attempt.started_s - busy_until_s.max(first_step_s)).max(0.0);
        busy_until_s = busy_until_s.max(attempt.last_s());
    }
    Some(((queued_s * 1e3).round() / 1e3).min(goodput.restarts_s?)).filter(|seconds| *seconds > 0.0)
}

fn container(attempt: &Attempt) -> Value {
    serde_json::from_str(&attempt.start.container_json).unwrap_or_default()
}

/// From the first steady step to the last, or without steps the middle half of the run.
fn working_span(report: &ProgressSummary<'_>, run: (f64, f64)) -> (f64, f64) {
    let quarter_s = (run.1 - run.0) / 4.0;
    let steady = report.windows.first().zip(report.windows.last());
    steady.map_or((run.0 + quarter_s, run.1 - quarter_s), |(first, last)| (first.0, last.1))
}

fn live(state: &FoldState, report: &ProgressSummary<'_>, ending: &RunEnding) -> Live {
    let last_step_s =
        state.attempts.iter().filter_map(|attempt| attempt.activity.last_step_s).reduce(f64::max);
    Live {
        heard_at: timestamp(ending.last_s),
        last_step_age_s: last_step_s.map(|at_s| ((ending.last_s - at_s).max(0.0) * 1e3).round() / 1e3),
        recent_rate: report.rate_history.recent_rate,
        gpus: state.gpus.in_order().iter().map(|gpu| gpu.now(&state.attempts)).collect(),
    }
}
