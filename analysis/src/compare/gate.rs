//! The nightly gate: the newest run of a series against the [level](super::level) of those before it.

use super::level::{Judgement, Level};
use super::{
    Check, Comparison, Rules, Side, Verdict, WORK_TOLERANCE, WORK_UNITS, differences, entry, measured,
    origins, work_per_step,
};
use trainmeter_model::text::{number, tidy};
use trainmeter_model::{RateUnit, RunSummary, Throughput};

/// Of a level's runs, those whose metrics and setup the candidate's are held against.
const MOST_COMPARED: usize = 5;

/// What the series' summaries say. [`Self::conclude`] then needs the whole results of a few runs.
pub struct NightlyGate<'a> {
    candidate: &'a RunSummary,
    /// The earlier runs that can be held against each other, oldest first.
    history: Vec<&'a RunSummary>,
    accepted: Option<&'a RunSummary>,
    /// The run and the rate that say which rates are alike.
    pub(super) founder: Option<(&'a RunSummary, &'a Throughput)>,
    /// If the runs have a rate.
    speed: Option<Speed>,
}

struct Speed {
    unit: String,
    shown_unit: String,
    level: Level,
    /// The candidate's rate, if it has one that is like the history's.
    judged: Option<(f64, Judgement)>,
}

/// The run's rate and its error, if it is of the same kind and the same work as `like`.
pub(super) fn rate_like(run: &RunSummary, (founder, like): (&RunSummary, &Throughput)) -> Option<(f64, f64)> {
    let own = entry(&run.throughput, &like.unit, &like.scope)?;
    let differs = |unit: &RateUnit| {
        let works = work_per_step(&run.throughput, unit).zip(work_per_step(&founder.throughput, unit));
        works.is_some_and(|(own, usual)| (own / usual - 1.0).abs() > WORK_TOLERANCE)
    };
    let is_alike = own.steady.is_some() == like.steady.is_some() && !WORK_UNITS.iter().any(differs);
    measured(&[own]).filter(|_| is_alike)?.pop()
}

pub(super) fn founder<'a>(run: &'a RunSummary, rules: &Rules) -> Option<(&'a RunSummary, &'a Throughput)> {
    Some((run, run.throughput.iter().find(|entry| entry.rate() > Some(0.0) && rules.allows(&entry.unit))?))
}

/// What the candidate's rate came to.
pub(super) struct Night<'a> {
    pub unit: String,
    pub level: f64,
    /// The first of the runs that the level rests on.
    pub founder: &'a RunSummary,
    pub verdict: Verdict,
    pub first_slow: Option<&'a RunSummary>,
}

impl<'a> NightlyGate<'a> {
    /// `series` is oldest first, and its last run is the candidate.
    pub fn of(series: &'a [RunSummary], rules: &Rules) -> Option<Self> {
        let (candidate, earlier) = series.split_last()?;
        let accepted = series.iter().filter(|run| run.accepted.is_some() && run.fits_a_baseline());
        let accepted = accepted.max_by_key(|run| run.accepted.as_ref().map(|accepted| &accepted.at));
        let is_accepted = |run: &RunSummary| accepted.is_some_and(|accepted| accepted.id == run.id);
        let mut history = Vec::from_iter(earlier.iter().filter(|run| run.fits_a_baseline()));
        history.extend(is_accepted(candidate).then_some(candidate));
        let has_rate = |run: &&'a RunSummary| founder(run, rules);
        let Some(founder) = accepted.map_or_else(|| history.iter().find_map(has_rate), |run| has_rate(&run))
        else {
            history.drain(..history.iter().position(|run| is_accepted(run)).unwrap_or(0));
            return Some(Self { candidate, history, accepted, founder: None, speed: None });
        };
        let rated = history.into_iter().filter_map(|run| Some((run, rate_like(run, founder)?.0)));
        let (history, rates): (Vec<_>, Vec<_>) = rated.unzip();
        let speed = Level::of(&rates, history.iter().position(|run| is_accepted(run))).map(|level| {
            let judge = |(rate, error)| {
                let judgement = level.judge(&rates, rate, error, rules.tolerance);
                let verdict = if is_accepted(candidate) { Verdict::Pass } else { judgement.verdict };
                (rate, Judgement { verdict, ..judgement })
            };
            let (unit, shown_unit) = (founder.1.unit.to_string(), founder.1.scoped_unit());
            Speed { unit, shown_unit, judged: rate_like(candidate, founder).map(judge), level }
        });
        Some(Self { candidate, history, accepted, founder: Some(founder), speed })
    }

    pub(super) fn night(&self) -> Option<Night<'a>> {
        let speed = self.speed.as_ref()?;
        Some(Night {
            unit: speed.shown_unit.clone(),
            level: speed.level.rate,
            founder: self.history[speed.level.members[0]],
            verdict: speed.judged.as_ref()?.1.verdict,
            first_slow: self.onset().map(|[_, first]| first),
        })
    }

    /// The runs that the baseline rests on.
    fn members(&self) -> Vec<&'a RunSummary> {
        match &self.speed {
            Some(speed) => speed.level.members.iter().map(|&index| self.history[index]).collect(),
            None => self.history.iter().copied().take(if self.accepted.is_some() { 1 } else { 3 }).collect(),
        }
    }

    /// The last run before a slowdown, and the first in it.
    fn onset(&self) -> Option<[&'a RunSummary; 2]> {
        let first = self.speed.as_ref()?.judged.as_ref()?.1.first_slow?;
        Some([self.history[first - 1], self.history.get(first).copied().unwrap_or(self.candidate)])
    }

    /// The ids of the baseline, of the candidate and of the onset, whose results `conclude` takes.
    pub fn wanted(&self) -> [Vec<String>; 3] {
        let members = self.members();
        let groups = [
            members[members.len().saturating_sub(MOST_COMPARED)..].to_vec(),
            vec![self.candidate],
            self.onset().map_or(Vec::new(), Vec::from),
        ];
        groups.map(|runs| runs.iter().map(|run| run.id.clone()).collect())
    }

    pub fn conclude(&self, [baseline, candidate, onset]: &[Vec<Side>; 3], rules: &Rules) -> Comparison {
        let unit = self.speed.as_ref().map(|speed| speed.unit.clone()).or(rules.unit.clone());
        let compared = super::judge(baseline, candidate, &Rules { unit, ..rules.clone() });
        let mut comparison = compared
            .unwrap_or_else(|reason| Comparison::undecided(rules, vec![self.candidate.id.clone()], reason));
        comparison.baseline = self.members().iter().map(|run| run.id.clone()).collect();
        if let Some(speed) = &self.speed {
            let check = comparison.checks.iter_mut().find(|check| check.compares_rates());
            match (check, &speed.judged) {
                (Some(check), Some((rate, judgement))) => {
                    *check = speed.check(*rate, judgement, check.verdict.is_some())
                }
                (check, _) => {
                    check.into_iter().for_each(|check| check.verdict = None);
                    let advice = "its rate cannot be held against the level; if its work or its log has changed on purpose, `--accept` starts a new level";
                    comparison.checks.extend(
                        self.candidate
                            .is_good()
                            .then(|| Check::said("level", Verdict::Inconclusive, advice.into())),
                    );
                }
            }
            let rates = speed.level.lone_first.zip(speed.judged.as_ref());
            if let Some((first, (rate, _))) =
                rates.filter(|(first, (rate, _))| rate / first - 1.0 < -rules.tolerance)
            {
                let (id, by) = (&self.history[0].id, 100.0 * (1.0 - rate / first));
                let message = format!(
                    "it is {by:.1}% slower than the first run, {id}, which no other has matched; if that one was luck, `--accept` settles the level"
                );
                comparison.checks.push(Check::said("level", Verdict::Inconclusive, message));
            }
        } else if baseline.is_empty() {
            let message =
                "there is no earlier good run to hold it against; this one starts the history".into();
            comparison.checks.push(Check::said("baseline", Verdict::Inconclusive, message));
        }
        let sides = match &onset[..] {
            [before, first] => {
                let (before_id, first_id) = (&before.result.id, &first.result.id);
                comparison.notes.insert(0, format!("the first slow run is {first_id}; what differs is between it and {before_id}, the run before"));
                comparison.differences = differences(&onset[..1], &onset[1..], &[&before.result]);
                comparison.first_slow = Some(first_id.clone());
                Some((before, first))
            }
            _ => baseline.last().zip(candidate.first()),
        };
        comparison.differences.splice(
            ..0,
            sides
                .into_iter()
                .flat_map(|(before, after)| origins::differences(&[&before.result], &[&after.result])),
        );
        if let Some((id, accepted)) = self.accepted.and_then(|run| Some((&run.id, run.accepted.as_ref()?))) {
            comparison.notes.push(format!("{id} was accepted on {:.10}: {}", accepted.at, accepted.reason));
        }
        comparison.verdict =
            comparison.checks.iter().filter_map(|check| check.verdict).max().unwrap_or(Verdict::Inconclusive);
        comparison
    }
}

impl Speed {
    /// The figures of a run with a flaw are only shown.
    fn check(&self, rate: f64, judgement: &Judgement, is_judged: bool) -> Check {
        let (level, [low, high]) = (self.level.rate, judgement.bounds.map(|share| 100.0 * share));
        let (change, unit) = (100.0 * judgement.change, &self.shown_unit);
        Check {
            name: "throughput".into(),
            verdict: is_judged.then_some(judgement.verdict),
            message: format!(
                "{} to {} {unit}: {change:+.1}% ({low:+.1}% to {high:+.1}%)",
                number(level),
                number(rate)
            ),
            unit: Some(unit.clone()),
            baseline: Some(tidy(level)),
            candidate: Some(tidy(rate)),
            change: Some(tidy(judgement.change)),
            bounds: Some(judgement.bounds.map(tidy)),
            spread: Some(tidy(self.level.spread)),
        }
    }
}
