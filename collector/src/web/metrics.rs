//! `/metrics` for Prometheus. The series grow with the runs that are live, up to a limit, and never with their size.

use super::WebApp;
use crate::access::{Caller, Refusal};
use crate::ingest::Health;
use anyhow::Result;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use trainmeter_model::{FindingKind, GpuNow, RunResult};

const MOST_RUNS: usize = 200;

type GpuGauge = fn(&GpuNow) -> Option<f64>;

const GPU_READINGS: [(&str, &str, GpuGauge); 5] = [
    ("utilization_ratio", "The share of time in which a kernel runs", |gpu| {
        Some(gpu.utilization_pct? / 100.0)
    }),
    ("sm_clock_hertz", "The SM clock", |gpu| Some(gpu.sm_clock_mhz? * 1e6)),
    ("power_watts", "Power", |gpu| gpu.power_w),
    ("temperature_celsius", "Temperature", |gpu| gpu.temperature_c),
    ("memory_used_bytes", "Memory in use", |gpu| gpu.memory_used_bytes),
];

#[derive(Default)]
struct Scrape {
    registry: Registry,
    gauges: HashMap<String, GaugeVec>,
}

impl Scrape {
    /// A figure that is absent has no series.
    fn set(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: Option<f64>) -> Result<()> {
        let (Some(value), (keys, values)): (_, (Vec<_>, Vec<_>)) = (value, labels.iter().copied().unzip())
        else {
            return Ok(());
        };
        if !self.gauges.contains_key(name) {
            let gauge = GaugeVec::new(Opts::new(format!("trainmeter_{name}"), help), &keys)?;
            self.registry.register(Box::new(gauge.clone()))?;
            self.gauges.insert(name.into(), gauge);
        }
        let values = Vec::from_iter(values.into_iter().map(trainmeter_proto::text::printable));
        self.gauges[name].with_label_values(&values).set(value);
        Ok(())
    }

    fn health(&mut self, health: &Health, caller: &Caller) -> Result<()> {
        let counters = [
            ("records_total", "Records stored", &health.records),
            ("store_errors_total", "Batches that the store did not take", &health.store_errors),
            ("refusals_total", "Streams that were refused or broke off", &health.refusals),
        ];
        for (name, help, count) in counters {
            let counter = CounterVec::new(Opts::new(format!("trainmeter_collector_{name}"), help), &[])?;
            counter.with_label_values::<&str>(&[]).inc_by(count.load(Relaxed) as f64);
            self.registry.register(Box::new(counter))?;
        }
        let unmeasured = trainmeter_store::locked(&health.unmeasured_pods, |counts| counts.clone());
        for (namespace, count) in
            unmeasured.into_iter().flatten().filter(|(namespace, _)| caller.may_use(Some(namespace)))
        {
            let help = "Live pods that should have an agent and have none";
            self.set("unmeasured_pods", help, &[("pod_namespace", &namespace)], Some(count as f64))?;
        }
        self.set(
            "collector_streams",
            "Agents connected to this replica",
            &[],
            Some(health.streams.load(Relaxed) as f64),
        )?;
        self.set(
            "collector_waiting_bytes",
            "Received and not yet stored",
            &[],
            Some(health.waiting_bytes() as f64),
        )
    }

    fn run(&mut self, run: &RunResult, now_s: i64) -> Result<()> {
        let live = run.live.clone().unwrap_or_default();
        let name = format!("{:.100}", run.name);
        let own =
            [("run", &*run.id), ("name", &name), ("run_namespace", run.namespace.as_deref().unwrap_or(""))];
        let mut set = |metric: &str, help: &str, more: &[(&str, &str)], value| {
            self.set(&format!("run_{metric}"), help, &[&own, more].concat(), value)
        };
        if let Some(entry) = run.throughput.first() {
            for (window, rate) in [("steady", entry.steady), ("recent", live.recent_rate)] {
                set(
                    "throughput",
                    "The headline rate",
                    &[
                        ("unit", &entry.unit.to_string()),
                        ("scope", &entry.scope.to_string()),
                        ("window", window),
                    ],
                    rate,
                )?;
            }
        }
        let heard = live.heard_at.and_then(|at| at.parse::<jiff::Timestamp>().ok());
        set("step", "The last step", &[], run.steps.last.map(|step| step as f64))?;
        set(
            "last_step_age_seconds",
            "From the last step until an agent was last heard",
            &[],
            live.last_step_age_s,
        )?;
        set(
            "silence_seconds",
            "Since an agent was last heard",
            &[],
            heard.map(|heard| (now_s - heard.as_second()).max(0) as f64),
        )?;
        set("gpus", "The most GPUs at one time", &[], Some(run.gpus_at_once() as f64))?;
        for alike in run.findings.chunk_by(|a, b| a.kind == b.kind) {
            set(
                "findings",
                "Findings of one kind",
                &[("kind", alike[0].kind.as_str())],
                Some(alike.len() as f64),
            )?;
        }
        for (metric, help, reading) in GPU_READINGS {
            let values = || live.gpus.iter().filter_map(reading);
            let mean = values().reduce(|a, b| a + b).map(|sum| sum / values().count() as f64);
            for (stat, value) in
                [("min", values().reduce(f64::min)), ("mean", mean), ("max", values().reduce(f64::max))]
            {
                set(
                    &format!("gpu_{metric}"),
                    &format!("{help}, over the run's GPUs"),
                    &[("stat", stat)],
                    value,
                )?;
            }
        }
        Ok(())
    }
}

pub async fn scrape(State(site): State<WebApp>, caller: Caller) -> Result<Response, Refusal> {
    let (mut scrape, running) = (Scrape::default(), site.reader.running().await);
    scrape.set("store_up", "Whether the store can be read", &[], Some(u8::from(running.is_ok()).into()))?;
    site.health.as_deref().map(|health| scrape.health(health, &caller)).transpose()?;
    if let Ok(mut runs) = running {
        runs.retain(|run| caller.may_use(run.namespace.as_deref()));
        // A hang must not be among those that are left out.
        runs.sort_by_key(|run| {
            (
                run.findings.iter().all(|finding| finding.kind != FindingKind::HANG),
                std::cmp::Reverse(run.gpus.len()),
            )
        });
        scrape.set("live_runs", "Runs that have not ended", &[], Some(runs.len() as f64))?;
        runs.iter()
            .take(MOST_RUNS)
            .try_for_each(|run| scrape.run(run, jiff::Timestamp::now().as_second()))?;
    }
    let text = TextEncoder::new().encode_to_string(&scrape.registry.gather()).map_err(anyhow::Error::from)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}
