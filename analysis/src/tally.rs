//! Running means, extremes and totals of a subject's metrics.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainmeter_model::text::tidy;
use trainmeter_model::{Aggregate, columns};
use trainmeter_proto::Metric;
use trainmeter_proto::samples::{Readings, place, places};

pub type GpuTallies = Tallies<{ columns::counters(&columns::GPU) }>;
pub type HostTallies = Tallies<{ columns::counters(&columns::HOST) }>;

/// `COUNTERS` has a bit at the place of each counter.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tallies<const COUNTERS: u64> {
    /// A bit at the place of each metric that has been read. Both lists are in the order of the places.
    known: u64,
    tallies: Vec<Tally>,
    rises: Vec<Rise>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Tally {
    weighted_sum: f64,
    weight_s: f64,
    min: i64,
    max: i64,
    last: i64,
}

/// What a counter has gained.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Rise {
    /// Whether the next reading continues the last, and whether one has.
    is_chained: bool,
    has_risen: bool,
    total: i64,
    /// The reading before the last, and what the last added to the total.
    before_last: (i64, i64),
}

impl Rise {
    fn add(&mut self, last: i64, value: i64) {
        if !std::mem::replace(&mut self.is_chained, true) {
            return;
        }
        let rise = if value >= last { value.saturating_sub(last) } else { value };
        // A reading that is out of order with both its neighbours was garbage, and no reset.
        let (before, last_rise) = self.before_last;
        let was_garbage = self.has_risen
            && value >= before
            && (last < before || (last > value && (before > 0 || last >= 1 << 16)));
        let rise = if was_garbage { value.saturating_sub(before).saturating_sub(last_rise) } else { rise };
        (self.total, self.has_risen) = (self.total.saturating_add(rise), true);
        self.before_last = if was_garbage { (value, 0) } else { (last, rise) };
    }
}

/// How many of the bits are below that place.
fn index(bits: u64, place: usize) -> usize {
    (bits & ((1 << place) - 1)).count_ones() as usize
}

impl<const COUNTERS: u64> Tallies<COUNTERS> {
    /// `weight_s` is the time that the readings stand for.
    pub fn add(&mut self, readings: &Readings, weight_s: f64) {
        if readings.present & !self.known != 0 {
            self.make_room(readings);
        }
        let mut rises = self.rises.iter_mut();
        for (place, tally) in places(self.known).zip(&mut self.tallies) {
            let rise = if COUNTERS >> place & 1 == 1 { rises.next() } else { None };
            if readings.present >> place & 1 == 1 {
                let value = readings.values[place];
                rise.into_iter().for_each(|rise| rise.add(tally.last, value));
                tally.weighted_sum += value as f64 * weight_s;
                tally.weight_s += weight_s;
                (tally.min, tally.max, tally.last) = (tally.min.min(value), tally.max.max(value), value);
            }
        }
    }

    #[cold]
    fn make_room(&mut self, readings: &Readings) {
        let new = readings.present & !self.known;
        self.known |= new;
        self.tallies.reserve_exact(new.count_ones() as usize);
        self.rises.reserve_exact((new & COUNTERS).count_ones() as usize);
        for place in places(new) {
            let tally = Tally { weighted_sum: 0.0, weight_s: 0.0, min: i64::MAX, max: i64::MIN, last: 0 };
            self.tallies.insert(index(self.known, place), tally);
        }
        places(new & COUNTERS)
            .for_each(|place| self.rises.insert(index(self.known & COUNTERS, place), Rise::default()));
    }

    /// What counters gain before the next sample is not this run's.
    pub fn unchain(&mut self) {
        self.rises.iter_mut().for_each(|rise| rise.is_chained = false);
    }

    pub fn has(&self, metric: Metric) -> bool {
        self.known >> place(metric) & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        self.known == 0
    }

    /// The figure, in the unit of the metric's column.
    pub fn get(&self, metric: Metric, how: Aggregate) -> Option<f64> {
        let tally = self.has(metric).then(|| &self.tallies[index(self.known, place(metric))])?;
        let raw = match how {
            Aggregate::Mean => (tally.weight_s > 0.0).then(|| tally.weighted_sum / tally.weight_s)?,
            Aggregate::Min => tally.min as f64,
            Aggregate::Max => tally.max as f64,
            Aggregate::Last => tally.last as f64,
            Aggregate::Rise => {
                let rise = self.rises.get(index(self.known & COUNTERS, place(metric)))?;
                rise.has_risen.then_some(rise.total)? as f64
            }
        };
        Some(raw / columns::of(metric).divisor)
    }

    pub fn json(&self, metric: Metric, how: Aggregate) -> Value {
        let is_whole = columns::of(metric).divisor == 1.0 && !matches!(how, Aggregate::Mean);
        match self.get(metric, how) {
            Some(value) if is_whole => (value as i64).into(),
            value => value.map(tidy).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn means_weigh_time_and_a_reset_counter_grows_from_zero() {
        let mut tallies = GpuTallies::default();
        for (weight_s, utilization, errors) in [(0.0, 0, 50), (3.0, 100, 53), (1.0, 20, 2)] {
            let mut sample = Readings::default();
            sample.set(Metric::GpuUtilizationPct, utilization);
            sample.set(Metric::GpuEccCorrected, errors);
            tallies.add(&sample, weight_s);
        }
        assert_eq!(tallies.get(Metric::GpuUtilizationPct, Aggregate::Mean), Some(80.0));
        assert_eq!(tallies.get(Metric::GpuEccCorrected, Aggregate::Rise), Some(5.0));
        assert_eq!(tallies.get(Metric::GpuPowerMw, Aggregate::Mean), None);
    }

    #[test]
    fn one_garbage_reading_of_a_counter_adds_nothing() {
        for readings in [[50, 51, 0, 52], [50, 51, 1 << 40, 52], [0, 1 << 30, 0, 2]] {
            let mut tallies = GpuTallies::default();
            for errors in readings {
                let mut sample = Readings::default();
                sample.set(Metric::GpuEccCorrected, errors);
                tallies.add(&sample, 1.0);
            }
            assert_eq!(tallies.get(Metric::GpuEccCorrected, Aggregate::Rise), Some(2.0), "{readings:?}");
        }
    }

    #[test]
    fn every_figure_that_is_a_rise_is_of_a_counter() {
        use trainmeter_model::{GpuFigure, HostFigure};
        let of_gpus = GpuFigure::SAMPLED.iter().map(|&(_, metric, how)| (metric, how));
        for (metric, how) in of_gpus.chain(HostFigure::SAMPLED.iter().map(|&(_, metric, how)| (metric, how)))
        {
            assert!(
                !matches!(how, Aggregate::Rise) || columns::of(metric).name.ends_with("_total"),
                "{metric:?}"
            );
        }
    }
}
