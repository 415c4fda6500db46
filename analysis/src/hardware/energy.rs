//! A GPU's energy and busy time as curves, so that any window can be read off later.

use serde::{Deserialize, Serialize};
use trainmeter_proto::Metric;
use trainmeter_proto::samples::Readings;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Point {
    at_s: f64,
    energy_j: f64,
    busy_s: f64,
}

/// An unbroken stretch of samples of one GPU.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Curve {
    first_s: f64,
    newest: Option<Point>,
    /// Some of the points before that: the seconds since the first, the energy and the busy time. Nothing is
    /// added to these, so seven digits are enough.
    earlier: Vec<[f32; 3]>,
    /// Grows as the run does, to keep the points few.
    spacing_s: f64,
    /// The last reading of the counter, in mJ, and the energy counted up to it.
    counter: Option<(i64, f64)>,
    power_w: Option<f64>,
    /// Time whose energy is not known, and how much of it the counter may yet make up.
    unknown_s: f64,
    bridgeable_s: f64,
    /// Time whose energy comes from power readings, and how much of it the counter may yet replace.
    integrated_s: f64,
    replaceable_s: f64,
    pub resets: u32,
    /// Readings of the counter that rose faster than the board can draw.
    pub glitches: u32,
    /// When the counter was last read, and whether it had then fallen or leapt.
    counted_s: f64,
    has_just_fallen: bool,
    has_just_leapt: bool,
}

impl Curve {
    /// `longest_step_s` is how long one reading of power may stand for.
    pub fn add(
        &mut self,
        sample: &Readings,
        at_s: f64,
        longest_step_s: f64,
        most_points: usize,
        most_w: f64,
    ) {
        let last = self.newest.unwrap_or(Point { at_s, ..Point::default() });
        let elapsed_s = at_s - last.at_s;
        let power_w = sample.get(Metric::GpuPowerMw).map(|mw| mw as f64 / 1e3);
        let reading = sample.get(Metric::GpuEnergyMj);
        // The counter moves in steps, and a first reading may be old.
        let most_mj = 1e3 * most_w * (at_s - self.counted_s + 1.0);
        let rise_mj =
            self.counter.zip(reading).map(|((before_mj, _), now_mj)| now_mj as f64 - before_mj as f64);
        let (has_fallen, has_leapt) = (rise_mj.is_some_and(|rise| rise < 0.0), rise_mj > Some(most_mj));
        // A fall and a leap next to each other are one bad reading, and no reset.
        let is_same_glitch = (has_leapt && self.has_just_fallen) || (has_fallen && self.has_just_leapt);
        self.glitches += u32::from(has_leapt);
        self.resets = (self.resets + u32::from(has_fallen)).saturating_sub(u32::from(is_same_glitch));
        let energy_j = match (self.counter, reading) {
            (Some((before_mj, before_j)), Some(now_mj)) if !has_fallen && !has_leapt => {
                self.unknown_s -= self.bridgeable_s;
                self.integrated_s -= self.replaceable_s;
                before_j + (now_mj as f64 - before_mj as f64) / 1e3
            }
            _ => {
                let mean_w = power_w.map(|now| (now + self.power_w.unwrap_or(now)) / 2.0);
                let mean_w = mean_w.filter(|_| elapsed_s <= longest_step_s);
                let (total, recent) = match mean_w {
                    Some(_) => (&mut self.integrated_s, &mut self.replaceable_s),
                    None => (&mut self.unknown_s, &mut self.bridgeable_s),
                };
                *total += elapsed_s;
                *recent += elapsed_s;
                last.energy_j + mean_w.unwrap_or(0.0) * elapsed_s
            }
        };
        if let Some(now_mj) = reading {
            (self.counter, self.counted_s) = (Some((now_mj, energy_j)), at_s);
            (self.has_just_fallen, self.has_just_leapt) =
                (has_fallen && !is_same_glitch, has_leapt && !is_same_glitch);
            (self.bridgeable_s, self.replaceable_s) = (0.0, 0.0);
        }
        self.power_w = power_w;
        let busy = sample.get(Metric::GpuUtilizationPct).unwrap_or(0) as f64 / 100.0;
        let busy_s = last.busy_s + busy * elapsed_s;
        self.append(Point { at_s, energy_j, busy_s }, most_points);
    }

    fn append(&mut self, point: Point, most_points: usize) {
        let Some(last) = self.newest.replace(point) else { return self.first_s = point.at_s };
        // A point stays only if it is far enough from the one before.
        let since_s = last.at_s - self.first_s;
        if self.earlier.last().is_none_or(|before| since_s - f64::from(before[0]) >= self.spacing_s) {
            self.earlier.push([since_s, last.energy_j, last.busy_s].map(|amount| amount as f32));
        }
        if self.earlier.len() >= most_points {
            let mut is_kept = [true, false].into_iter().cycle();
            self.earlier.retain(|_| is_kept.next() == Some(true));
            self.earlier.shrink_to(most_points + 2);
            self.spacing_s = (point.at_s - self.first_s) / (most_points / 2) as f64;
        }
    }

    pub fn first_s(&self) -> f64 {
        self.first_s
    }

    pub fn last_s(&self) -> f64 {
        self.newest.map_or(0.0, |point| point.at_s)
    }

    pub fn is_known_throughout(&self) -> bool {
        self.unknown_s < 1e-3
    }

    pub fn used_power_readings(&self) -> bool {
        self.integrated_s > 1e-3
    }

    pub fn has_counter(&self) -> bool {
        self.counter.is_some()
    }

    fn at(&self, at_s: f64) -> Point {
        let point = |&[since_s, energy_j, busy_s]: &[f32; 3]| Point {
            at_s: self.first_s + f64::from(since_s),
            energy_j: energy_j.into(),
            busy_s: busy_s.into(),
        };
        let index = self.earlier.partition_point(|earlier| point(earlier).at_s < at_s);
        let before = self.earlier.get(index.wrapping_sub(1)).map(point);
        match (before, self.earlier.get(index).map(point).or(self.newest)) {
            (_, Some(newest)) if newest.at_s < at_s => newest,
            (Some(before), Some(after)) => {
                let share = (at_s - before.at_s) / (after.at_s - before.at_s);
                Point {
                    at_s,
                    energy_j: before.energy_j + share * (after.energy_j - before.energy_j),
                    busy_s: before.busy_s + share * (after.busy_s - before.busy_s),
                }
            }
            (before, after) => before.or(after).unwrap_or_default(),
        }
    }

    /// The seconds of a window that the curve covers, and their energy and busy time.
    pub fn within(&self, (from_s, to_s): (f64, f64)) -> [f64; 3] {
        let (from, to) = (self.at(from_s), self.at(to_s));
        [to.at_s - from.at_s, to.energy_j - from.energy_j, to.busy_s - from.busy_s]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One sample a second, at 100 W.
    fn curve(counter_j: impl IntoIterator<Item = Option<i64>>, with_power: bool) -> Curve {
        let mut curve = Curve::default();
        for (second, reading) in counter_j.into_iter().enumerate() {
            let mut sample = Readings::default();
            reading.into_iter().for_each(|joules| sample.set(Metric::GpuEnergyMj, joules * 1000));
            if with_power {
                sample.set(Metric::GpuPowerMw, 100_000);
            }
            curve.add(&sample, second as f64, 3.0, 512, 1000.0);
        }
        curve
    }

    #[test]
    fn a_reset_is_bridged_by_power_or_else_admitted() {
        let readings = [Some(9000), Some(9100), Some(20), Some(120)];
        let bridged = curve(readings, true);
        assert_eq!((bridged.within((0.0, 3.0))[1], bridged.resets), (300.0, 1));
        assert!(bridged.is_known_throughout() && bridged.used_power_readings());
        assert!(!curve(readings, false).is_known_throughout());
    }

    #[test]
    fn the_counter_makes_up_for_readings_that_failed() {
        let curve = curve([Some(0), None, None, Some(330)], true);
        assert_eq!(curve.within((0.0, 3.0))[1], 330.0);
        assert!(curve.is_known_throughout() && !curve.used_power_readings());
    }

    #[test]
    fn a_long_run_keeps_few_points_and_its_total() {
        let curve = curve((0..=100_000).map(|second| Some(second * 100)), false);
        assert!(curve.earlier.len() <= 512);
        assert_eq!(curve.within((-5.0, 1e9)), [100_000.0, 1e7, 0.0]);
        assert!((curve.within((500.5, 600.5))[1] - 1e4).abs() < 1e-6);
    }
}
