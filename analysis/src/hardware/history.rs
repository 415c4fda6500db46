//! How GPUs went over time: each one coarsely, and all together finely.

use crate::buckets::{Buckets, Merge, Spread};
use serde::{Deserialize, Serialize};
use trainmeter_model::OF_EACH;
use trainmeter_proto::Metric::{self, *};
use trainmeter_proto::samples::Readings;

/// What is charted, with its title and what its readings are divided by.
pub const CHARTED: [(Metric, &str, f64); 6] = [
    (GpuUtilizationPct, "Utilisation, %", 1.0),
    (GpuSmClockMhz, "SM clock, MHz", 1.0),
    (GpuPowerMw, "Power, W", 1e3),
    (GpuTemperatureC, "Temperature, °C", 1.0),
    (GpuTensorActivePpm, "Tensor activity, %", 1e4),
    (GpuMemoryUsedBytes, "Memory used, GiB", (1 << 30) as f64),
];
const UTILIZATION: usize = 0;
const CLOCK: usize = 1;
const MEMORY: usize = 5;
/// NVML's bits for a software and a hardware thermal slowdown, and for the power brake.
const SLOWDOWNS: i64 = 0x20 | 0x40 | 0x80;
/// Below this a GPU chooses its own clock, which then says nothing of its speed.
pub const BUSY_PCT: f64 = 30.0;
/// The weight of the newest sample in a recent mean.
const RECENCY: f64 = 0.1;

/// A value for each of [`CHARTED`], in the unit of its title.
pub type Charted = [Option<f64>; CHARTED.len()];
pub type Fleet = Buckets<[Spread; CHARTED.len()], 512>;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Mean {
    sum: f32,
    count: f32,
}

impl Merge for Mean {
    fn merge(&mut self, other: &Self) {
        (self.sum, self.count) = (self.sum + other.sum, self.count + other.count);
    }
}

impl Mean {
    fn get(self) -> Option<f64> {
        (self.count > 0.0).then(|| f64::from(self.sum / self.count))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    buckets: Buckets<[Mean; OF_EACH], 64>,
    /// The first sample's time, utilisation and GiB used.
    pub first: Option<(f64, Option<f64>, Option<f64>)>,
    pub latest: Charted,
    pub recent_utilization_pct: Option<f64>,
    /// For drivers that tell the reasons for a slowdown and not its duration.
    pub slowed_s: f64,
}

/// One GPU's figures over the time in which the job worked.
pub struct AtWork {
    /// The means of the first few of [`CHARTED`].
    pub means: [Option<f64>; OF_EACH],
    /// A mean for each stretch of the time in which it was busy.
    pub clocks_mhz: Vec<f64>,
}

impl AtWork {
    pub fn utilization_pct(&self) -> Option<f64> {
        self.means[UTILIZATION]
    }

    pub fn clock_mhz(&self) -> Option<f64> {
        self.means[CLOCK]
    }
}

impl History {
    /// `weight_s` is the time that the sample stands for.
    pub fn add(&mut self, sample: &Readings, at_s: f64, weight_s: f64, fleet: Option<&mut Fleet>) {
        let readings: Charted = std::array::from_fn(|index| {
            sample.get(CHARTED[index].0).map(|value| value as f64 / CHARTED[index].2)
        });
        if let Some(fleet) = fleet {
            fleet.add(
                at_s,
                &readings.map(|value| value.map_or_else(Spread::default, |value| Spread::of(value, 1.0))),
            );
        }
        let one = |index: usize| {
            readings[index].map_or_else(Mean::default, |value| Mean { sum: value as f32, count: 1.0 })
        };
        let mut means = std::array::from_fn(one);
        if readings[UTILIZATION].is_some_and(|pct| pct < BUSY_PCT) {
            means[CLOCK] = Mean::default();
        }
        self.buckets.add(at_s, &means);
        self.first.get_or_insert((at_s, readings[UTILIZATION], readings[MEMORY]));
        if let Some(now) = readings[UTILIZATION] {
            let before = self.recent_utilization_pct.unwrap_or(now);
            self.recent_utilization_pct = Some(before + RECENCY * (now - before));
        }
        if sample.get(GpuThrottleReasons).is_some_and(|reasons| reasons & SLOWDOWNS != 0) {
            self.slowed_s += weight_s;
        }
        self.latest = readings;
    }

    /// Each stretch's middle, and the means of the first few of [`CHARTED`] in it.
    pub fn means(&self) -> impl Iterator<Item = (f64, [Option<f64>; OF_EACH])> {
        let all = self.buckets.iter().map(|(at_s, bucket)| (at_s, bucket.map(Mean::get)));
        all.filter(|(_, means)| means.iter().any(Option::is_some))
    }

    pub fn within(&self, span: (f64, f64)) -> AtWork {
        let mut total = <[Mean; OF_EACH]>::default();
        self.buckets.within(span).for_each(|bucket| total.merge(bucket));
        AtWork {
            means: total.map(Mean::get),
            clocks_mhz: self.buckets.within(span).filter_map(|bucket| bucket[CLOCK].get()).collect(),
        }
    }
}
