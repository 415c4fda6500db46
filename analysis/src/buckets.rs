//! A series of any length in a few buckets, which widen as it grows.

use serde::{Deserialize, Serialize};
use trainmeter_model::Series;
use trainmeter_model::text::tidy;

const FIRST_WIDTH_S: f64 = 1.0 / 64.0;

pub trait Merge: Clone + Default {
    fn merge(&mut self, other: &Self);
}

/// The least, the mean and the most, so that no spike is lost.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Spread {
    pub least: f32,
    pub most: f32,
    sum: f64,
    weight: f64,
}

impl Spread {
    pub fn of(value: f64, weight: f64) -> Self {
        Self { least: value as f32, most: value as f32, sum: value * weight, weight }
    }

    pub fn mean(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

impl Merge for Spread {
    fn merge(&mut self, other: &Self) {
        if self.weight == 0.0 {
            *self = *other;
        } else if other.weight > 0.0 {
            (self.least, self.most) = (self.least.min(other.least), self.most.max(other.most));
            (self.sum, self.weight) = (self.sum + other.sum, self.weight + other.weight);
        }
    }
}

impl<T: Merge, const N: usize> Merge for [T; N]
where
    Self: Default,
{
    fn merge(&mut self, other: &Self) {
        self.iter_mut().zip(other).for_each(|(own, other)| own.merge(other));
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Buckets<T, const MOST: usize> {
    width_s: f64,
    /// Counted from time zero, so that series of one width line up.
    first: i64,
    buckets: Vec<T>,
}

impl<T, const MOST: usize> Default for Buckets<T, MOST> {
    fn default() -> Self {
        Self { width_s: FIRST_WIDTH_S, first: 0, buckets: Vec::new() }
    }
}

impl<T: Merge, const MOST: usize> Buckets<T, MOST> {
    pub fn add(&mut self, at_s: f64, value: &T) {
        // Most often it is in the last bucket.
        let (last, position) = (self.first + self.buckets.len() as i64 - 1, at_s / self.width_s);
        if let Some(bucket) =
            self.buckets.last_mut().filter(|_| (last as f64..last as f64 + 1.0).contains(&position))
        {
            return bucket.merge(value);
        }
        // Far from the ends of an i64, so that no difference overflows.
        let index = |width_s: f64| (at_s / width_s).floor().clamp(-1e18, 1e18) as i64;
        if self.buckets.is_empty() {
            self.first = index(self.width_s);
        }
        let index = loop {
            let index = index(self.width_s);
            if index.max(self.first + self.buckets.len() as i64 - 1) - index.min(self.first) < MOST as i64 {
                break index;
            }
            self.widen();
        };
        if index < self.first {
            self.buckets.splice(..0, (index..self.first).map(|_| T::default()));
            self.first = index;
        }
        let position = (index - self.first) as usize;
        if position >= self.buckets.len() {
            self.buckets.reserve_exact((position + 1).next_power_of_two() - self.buckets.len());
            self.buckets.resize(position + 1, T::default());
        }
        self.buckets[position].merge(value);
    }

    pub fn width_s(&self) -> f64 {
        self.width_s
    }

    /// So that each bucket has a reading of everything that is read this often.
    pub fn widen_to(&mut self, width_s: f64) {
        while self.width_s < width_s.min(1e9) {
            self.widen();
        }
    }

    fn widen(&mut self) {
        // In place, since thousands of GPUs widen at once and would leave the heap full of holes.
        let (first, mut count) = (self.first.div_euclid(2), 0);
        for at in 0..self.buckets.len() {
            let bucket = std::mem::take(&mut self.buckets[at]);
            count = ((self.first + at as i64).div_euclid(2) - first) as usize + 1;
            self.buckets[count - 1].merge(&bucket);
        }
        self.buckets.truncate(count);
        (self.width_s, self.first) = (2.0 * self.width_s, first);
    }

    /// The buckets, each with the time of its middle.
    pub fn iter(&self) -> impl Iterator<Item = (f64, &T)> {
        (self.first..).zip(&self.buckets).map(|(index, bucket)| ((index as f64 + 0.5) * self.width_s, bucket))
    }

    /// The buckets that lie wholly in the span.
    pub fn within(&self, (from_s, to_s): (f64, f64)) -> impl Iterator<Item = &T> {
        let middles = from_s + self.width_s / 2.0..=to_s - self.width_s / 2.0;
        self.iter().filter(move |(at_s, _)| middles.contains(at_s)).map(|(_, bucket)| bucket)
    }
}

/// Five significant digits, which keeps a report small.
pub fn rounded(value: f64) -> f64 {
    format!("{value:.4e}").parse().unwrap_or(value)
}

pub fn series(title: String, spreads: impl Iterator<Item = (f64, Spread)>) -> Series {
    let point = |(at, spread): (f64, Spread)| {
        let [least, mean, most] = [spread.least.into(), spread.mean()?, spread.most.into()].map(rounded);
        Some([tidy(at), least, mean, most]).filter(|point| point.iter().all(|value| value.is_finite()))
    };
    Series { title, points: spreads.filter_map(point).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spike_outlives_any_widening_in_any_order() {
        let mut buckets = Buckets::<Spread, 16>::default();
        for second in (50_000..100_000).chain(-7..50_000) {
            buckets.add(second.into(), &Spread::of(if second == 77_777 { 9.0 } else { 1.0 }, 1.0));
        }
        let spikes =
            Vec::from_iter(buckets.iter().filter(|(_, bucket)| bucket.most == 9.0).map(|(at_s, _)| at_s));
        assert!(buckets.iter().count() <= 16 && (spikes[0] - 77_777.0).abs() <= 4096.0 && spikes.len() == 1);
        assert_eq!(buckets.iter().map(|(_, bucket)| bucket.sum).sum::<f64>(), 100_015.0);
    }
}
