//! How the loss and other metrics went over the run.

use crate::buckets::{Buckets, Merge, Spread, series};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use trainmeter_model::{Series, StepRow};
use trainmeter_proto::metrics::is_training_loss;

const MOST_CURVES: usize = 96;
/// Losses have room beyond that.
const MOST_WITH_LOSSES: usize = MOST_CURVES + 32;
const MOST_CHARTED: usize = 24;

/// Which of the two is charted is known only at the end.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Curve {
    by_time: Buckets<Spread, 256>,
    by_step: Buckets<Spread, 256>,
}

/// All ranks and attempts of one counter share its curves.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Curves {
    /// By counter and metric. Shared, so that a live result does not copy them.
    curves: BTreeMap<String, BTreeMap<String, Arc<Curve>>>,
    count: usize,
    is_full: bool,
}

impl Curves {
    pub fn add_step(&mut self, counter: &str, row: &StepRow, at_s: Option<f64>) {
        row.step
            .metrics
            .iter()
            .for_each(|(name, value)| self.add(counter, name, *value, at_s, Some(row.number)));
    }

    pub fn add(&mut self, counter: &str, name: &str, value: f64, at_s: Option<f64>, step: Option<i64>) {
        if !(value as f32).is_finite() {
            return;
        }
        if self.curves.get(counter).is_none_or(|curves| !curves.contains_key(name)) {
            if self.count >= if is_training_loss(name) { MOST_WITH_LOSSES } else { MOST_CURVES } {
                self.is_full = true;
                return;
            }
            self.count += 1;
            self.curves.entry(counter.into()).or_default().insert(name.into(), Arc::default());
        }
        if let Some(curve) = self.curves.get_mut(counter).and_then(|curves| curves.get_mut(name)) {
            let (curve, spread) = (Arc::make_mut(curve), Spread::of(value, 1.0));
            at_s.inspect(|at_s| curve.by_time.add(*at_s, &spread));
            step.inspect(|step| curve.by_step.add(*step as f64, &spread));
        }
    }

    /// Those of the counters, the best first, over seconds since `started_s` or else over steps.
    /// Also returns whether some are left out.
    pub fn series<'a>(
        &self,
        counters: impl Iterator<Item = &'a str>,
        started_s: Option<f64>,
    ) -> (Vec<Series>, bool) {
        let mut chosen = BTreeMap::new();
        for (name, curve) in counters.filter_map(|counter| self.curves.get(counter)).flatten() {
            chosen.entry((!is_training_loss(name), !name.contains("loss"), name)).or_insert(curve);
        }
        let charted = chosen.into_iter().filter_map(|((.., name), curve)| {
            let mut whole = Spread::default();
            let points = match started_s {
                Some(started_s) => {
                    Vec::from_iter(curve.by_time.iter().map(|(at_s, one)| (at_s - started_s, *one)))
                }
                None => Vec::from_iter(curve.by_step.iter().map(|(step, one)| (step.floor(), *one))),
            };
            points.iter().for_each(|(_, spread)| whole.merge(spread));
            // The table of metrics says all of one that never changed.
            (whole.least < whole.most || is_training_loss(name))
                .then(|| series(name.clone(), points.into_iter()))
        });
        let mut charted = Vec::from_iter(charted.filter(|series| series.points.len() > 1));
        let has_more = self.is_full || charted.len() > MOST_CHARTED;
        charted.truncate(MOST_CHARTED);
        (charted, has_more)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loss_comes_first_and_has_room_and_a_constant_has_no_chart() {
        let mut curves = Curves::default();
        for step in 1..=3 {
            curves.add("events", "batch", 8.0, None, Some(step));
            (0..200)
                .for_each(|index| curves.add("events", &format!("a{index}"), step as f64, None, Some(step)));
            curves.add("events", "loss", 6.0 / step as f64, None, Some(step));
        }
        let (series, has_more) = curves.series(["events"].into_iter(), None);
        assert_eq!(
            (series.len(), has_more, &*series[0].title, &*series[1].title),
            (MOST_CHARTED, true, "loss", "a0")
        );
        assert_eq!(series[0].points, [[1.0, 6.0, 6.0, 6.0], [2.0, 3.0, 3.0, 3.0], [3.0, 2.0, 2.0, 2.0]]);
    }
}
