//! A series over time, with what the [gate](super::gate) made of each run on its night.

use super::gate::NightlyGate;
use super::{Rules, Verdict};
use std::collections::BTreeMap;
use trainmeter_model::RunSummary;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum LevelChange {
    Slower,
    Recovered,
    Faster,
    Accepted,
}

pub struct TrendPoint<'a> {
    pub run: &'a RunSummary,
    pub rate: f64,
    pub ci95: Option<[f64; 2]>,
    /// What it was held against. The first run has none.
    pub level: Option<f64>,
    pub change: Option<LevelChange>,
}

#[derive(Default)]
pub struct Trend<'a> {
    pub unit: String,
    pub points: Vec<TrendPoint<'a>>,
    /// The runs that did their work, but have no such rate or took steps of another size.
    pub unlike: Vec<&'a RunSummary>,
}

/// Of the runs from `first` on. Those before it still set the level.
pub fn trend<'a>(series: &'a [RunSummary], first: usize, rules: &Rules) -> Trend<'a> {
    let Some(whole) = NightlyGate::of(series, rules) else { return Trend::default() };
    let Some(founder) = whole.founder.or_else(|| super::gate::founder(series.last()?, rules)) else {
        return Trend::default();
    };
    let mut trend = Trend { unit: founder.1.scoped_unit(), ..Trend::default() };
    let (mut changes, mut is_slow, mut level_began) = (BTreeMap::new(), false, None);
    for (index, run) in series.iter().enumerate().skip(first).filter(|(_, run)| run.fits_a_baseline()) {
        let Some((rate, _)) = super::gate::rate_like(run, founder) else {
            trend.unlike.push(run);
            continue;
        };
        let gate = NightlyGate::of(&series[..=index], rules);
        let night = gate.as_ref().and_then(NightlyGate::night).filter(|night| night.unit == trend.unit);
        if let Some(night) = &night {
            if level_began.replace(&night.founder.id).is_some_and(|before| *before != night.founder.id) {
                changes.insert(&night.founder.id, LevelChange::Faster);
            }
            match (night.verdict, night.first_slow) {
                (Verdict::Regression, Some(first_slow)) if !is_slow => {
                    changes.insert(&first_slow.id, LevelChange::Slower);
                    is_slow = true;
                }
                (Verdict::Pass, _) if std::mem::take(&mut is_slow) => {
                    changes.insert(&run.id, LevelChange::Recovered);
                }
                _ => {}
            }
        }
        let ci95 =
            super::entry(&run.throughput, &founder.1.unit, &founder.1.scope).and_then(|entry| entry.ci95);
        trend.points.push(TrendPoint {
            run,
            rate,
            ci95,
            level: night.map(|night| night.level),
            change: None,
        });
    }
    for point in &mut trend.points {
        let accepted = point.run.accepted.as_ref().map(|_| LevelChange::Accepted);
        point.change = accepted.or(changes.get(&point.run.id).copied());
    }
    trend
}

#[cfg(test)]
mod tests {
    use super::*;
    use trainmeter_model::{RateScope, RateUnit, Status, Throughput};

    fn run((index, rate): (usize, &f64)) -> RunSummary {
        let unit = if *rate < 10.0 { RateUnit::Steps } else { RateUnit::Tokens };
        let throughput =
            vec![Throughput { unit, scope: RateScope::Job, steady: Some(*rate), ..Default::default() }];
        RunSummary { id: index.to_string(), status: Status::Succeeded, throughput, ..RunSummary::default() }
    }

    #[test]
    fn it_marks_a_drop_its_repair_and_a_speed_up_and_names_what_is_unlike() {
        let rates = [100.0, 100.0, 100.0, 90.0, 90.0, 5.0, 100.0, 120.0, 120.0, 120.0, 120.0];
        let series = Vec::from_iter(rates.iter().enumerate().map(run));
        let trend = trend(&series, 0, &Rules::default());
        let changes =
            Vec::from_iter(trend.points.iter().filter_map(|point| Some((&*point.run.id, point.change?))));
        assert_eq!(
            changes,
            [("3", LevelChange::Slower), ("6", LevelChange::Recovered), ("7", LevelChange::Faster)]
        );
        assert_eq!((trend.points.len(), &*trend.unlike[0].id, trend.points[9].level), (10, "5", Some(120.0)));
    }
}
