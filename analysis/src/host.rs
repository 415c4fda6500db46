//! One attempt's use of its machine.

use crate::buckets::{Buckets, Spread};
use crate::tally::HostTallies;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use trainmeter_model::Aggregate::*;
use trainmeter_model::text::tidy;
use trainmeter_model::{HostFigure, HostResult, Member, Missing};
use trainmeter_proto::Metric::{self, *};
use trainmeter_proto::Sample;
use trainmeter_proto::samples::Readings;

const NO_PROC: &str = "/proc does not show it for the job's processes";

/// What is charted, with its title, what its readings are divided by, and whether they are a counter's.
pub const CHARTED: [(Metric, &str, f64, bool); 6] = [
    (HostCpuNs, "CPU, cores", 1e9, true),
    (HostRssBytes, "Memory, GiB", (1 << 30) as f64, false),
    (HostDiskReadBytes, "Read from disk, MB/s", 1e6, true),
    (HostDiskWrittenBytes, "Written to disk, MB/s", 1e6, true),
    (HostNetworkRxBytes, "Received from the network, MB/s", 1e6, true),
    (RdmaRxBytes, "Received by RDMA, MB/s", 1e6, true),
];
/// CPU time comes in hundredths of a second.
const SHORTEST_RATE_S: f64 = 0.09;

pub type Hosts = Buckets<[Spread; CHARTED.len()], 256>;

fn why_absent(metric: Metric) -> &'static str {
    match metric {
        HostCpuLimitMillicores | HostCpuPeriods | HostCpuThrottledPeriods | HostCpuThrottledNs => {
            "the job has no CPU quota"
        }
        HostRssBytes => "the job was not running at any sample",
        HostOomKills => "no memory cgroup is visible",
        HostNetworkRxBytes | HostNetworkTxBytes | HostNetworkErrors => {
            "no network interface besides loopback"
        }
        HostShmUsedBytes | HostShmSizeBytes => "there is no /dev/shm",
        RdmaRxBytes | RdmaTxBytes | RdmaErrors | RdmaLinkDowns => "no InfiniBand or EFA port reports it",
        _ => NO_PROC,
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HostState {
    tallies: HostTallies,
    ports: BTreeMap<String, HostTallies>,
    pub last_oom_kill_s: Option<f64>,
    /// The time and the readings from which the next rates are taken.
    last_charted: (f64, [Option<f64>; CHARTED.len()]),
}

impl HostState {
    pub fn port(&mut self, sample: &Sample) {
        self.ports.entry(sample.subject.clone()).or_default().add(&Readings::of_host(sample), 0.0);
    }

    /// Returns the sample's readings with the ports' sums added. Those count from the
    /// attempt's start, so that one port's reset cannot make them fall.
    pub fn sample(&mut self, sample: &Sample, at_s: f64) -> Readings {
        let mut readings = Readings::of_host(sample);
        for metric in [RdmaRxBytes, RdmaTxBytes, RdmaErrors, RdmaLinkDowns] {
            let ports = self.ports.values().filter(|port| port.has(metric));
            let sum = ports.map(|port| port.get(metric, Rise).unwrap_or(0.0)).reduce(|a, b| a + b);
            sum.into_iter().for_each(|sum| readings.set(metric, sum as i64));
        }
        let kills = |tallies: &HostTallies| tallies.get(HostOomKills, Rise).unwrap_or(0.0);
        let kills_before = kills(&self.tallies);
        self.tallies.add(&readings, 0.0);
        if kills(&self.tallies) > kills_before {
            self.last_oom_kill_s = Some(at_s);
        }
        readings
    }

    /// A counter gives its rate since the last sample.
    pub fn charted(&mut self, readings: &Readings, at_s: f64) -> [Spread; CHARTED.len()] {
        let now = CHARTED.map(|(metric, _, unit, _)| readings.get(metric).map(|value| value as f64 / unit));
        let (then_s, then) = std::mem::replace(&mut self.last_charted, (at_s, now));
        let elapsed_s = Some(at_s - then_s).filter(|seconds| *seconds >= SHORTEST_RATE_S);
        std::array::from_fn(|index| {
            let rate = || Some((now[index]? - then[index]?) / elapsed_s?).filter(|rate| *rate >= 0.0);
            let value = if CHARTED[index].3 { rate() } else { now[index] };
            value.map_or_else(Spread::default, |value| Spread::of(value, 1.0))
        })
    }

    pub fn result(
        &self,
        member: &Member,
        node: &str,
        duration_s: f64,
        missing: &mut Missing,
    ) -> Option<HostResult> {
        if self.tallies.is_empty() {
            return None;
        }
        let mut figures = Vec::new();
        // CPU time comes in hundredths of a second.
        let duration_s = Some(duration_s).filter(|&seconds| seconds >= 1.0);
        let cores =
            self.tallies.get(HostCpuNs, Max).zip(duration_s).map(|(cpu_s, wall_s)| tidy(cpu_s / wall_s));
        let mut add = |key: HostFigure, value: Value, reason: &str| {
            if value.is_null() {
                missing.entry(format!("hosts.{key}")).or_insert_with(|| reason.into());
            }
            figures.push((key, value));
        };
        add(
            HostFigure::CpuCoresMean,
            cores.into(),
            if duration_s.is_some() { NO_PROC } else { "the job ran for under a second" },
        );
        for &(key, metric, how) in HostFigure::SAMPLED {
            let reason =
                if self.tallies.has(metric) { "it was sampled only once" } else { why_absent(metric) };
            add(key, self.tallies.json(metric, how), reason);
        }
        Some(HostResult { member: member.clone(), node: node.into(), figures: figures.into_iter().collect() })
    }
}
