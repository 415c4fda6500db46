//! Holds each rank against the ranks of its group, over the same stretches of steps.

use super::places::Places;
use super::times::{RankState, Sums};
use crate::buckets::{Merge, rounded};
use crate::progress::median;
use std::collections::BTreeMap;
use std::rc::Rc;
use trainmeter_model::text::tidy;
use trainmeter_model::{RankMap, RankResult, StepParts, Steps};

const MOST_MAPPED_RANKS: usize = 64;

/// Some steps of one rank. The times are means of one step.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub first_step: i64,
    pub steps: f64,
    pub data_s: f64,
    pub work_s: f64,
    pub all_s: f64,
    /// The medians of its group, itself included.
    pub usual_data_s: f64,
    pub usual_work_s: f64,
}

pub struct ComparedRank<'a> {
    pub result: RankResult,
    pub state: &'a RankState,
    norm: Rc<Norm>,
}

impl ComparedRank<'_> {
    /// They are made when asked for, since those of 16,384 ranks would take 30 MB.
    pub fn stretches(&self) -> Vec<Stretch> {
        let mut stretches = own_stretches(self.state, self.norm.width);
        for stretch in &mut stretches {
            [stretch.usual_data_s, stretch.usual_work_s] = self.norm.times_s[&stretch.first_step];
        }
        stretches
    }

    /// The median over its stretches.
    pub fn usually(&self, figure: impl Fn(&Stretch) -> f64) -> f64 {
        median(self.stretches().iter().map(figure).collect()).unwrap_or(0.0)
    }
}

/// The ranks that have times, by group.
pub struct Compared<'a>(pub BTreeMap<&'a str, Vec<ComparedRank<'a>>>);

impl<'a> Compared<'a> {
    pub fn of(places: &Places<'a>) -> Self {
        let timed = || places.ranks.iter().filter(|(_, state)| state.steps > 0);
        let width = timed().map(|(_, state)| state.history.width_s()).fold(1.0, f64::max);
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (&rank, &state) in timed() {
            groups.entry(state.group.as_str()).or_default().push((rank, state));
        }
        let compare = |group: Vec<(u32, &'a RankState)>| {
            let norm = Rc::new(Norm::of(group.iter().map(|(_, state)| *state), width));
            Vec::from_iter(group.into_iter().map(|(rank, state)| {
                let result = RankResult {
                    place: places.of(Some(rank), state.attempt),
                    group: Some(state.group.clone()).filter(|group| !group.is_empty()),
                    steps: state.steps,
                    parts: StepParts::of(
                        state.parts_s.map(|sum| sum.map(|sum| tidy(sum / state.steps as f64))),
                    ),
                };
                ComparedRank { result, state, norm: norm.clone() }
            }))
        };
        Self(groups.into_iter().map(|(name, group)| (name, compare(group))).collect())
    }

    pub fn all(&self) -> impl Iterator<Item = &ComparedRank<'a>> + Clone {
        self.0.values().flatten()
    }

    pub fn results(&self) -> Vec<RankResult> {
        let mut results = Vec::from_iter(self.all().map(|rank| rank.result.clone()));
        results.sort_by_key(|result| result.place.rank);
        results
    }

    /// How long a step takes. Ranks that do not report their waits tell only a part of that.
    pub fn step_s(&self, steps: &Steps) -> f64 {
        let own = self.all().map(|rank| rank.usually(|stretch| stretch.all_s));
        own.chain(steps.time_s.as_ref().map(|times| times.p50)).fold(0.0, f64::max)
    }

    /// A part that only some ranks report is absent.
    pub fn breakdown(&self) -> Option<StepParts> {
        let count = Some(self.all().count()).filter(|count| *count > 0)?;
        Some(StepParts::of(std::array::from_fn(|part| {
            let means = self.all().map(|rank| Some(rank.state.parts_s[part]? / rank.state.steps as f64));
            Some(tidy(means.sum::<Option<f64>>()? / count as f64))
        })))
    }

    /// Of a large job, the ranks that stand out most.
    pub fn map(&self) -> Option<RankMap> {
        let excess = |stretch: &Stretch| {
            (stretch.data_s + stretch.work_s) / (stretch.usual_data_s + stretch.usual_work_s) - 1.0
        };
        let mut ranks = Vec::from_iter(self.0.values().filter(|group| group.len() > 1).flatten());
        ranks.sort_by_cached_key(|rank| {
            (-1e4 * rank.stretches().iter().map(|stretch| excess(stretch).max(0.0)).sum::<f64>()) as i64
        });
        ranks.truncate(MOST_MAPPED_RANKS);
        ranks.sort_by_key(|rank| rank.result.place.rank);
        let mut steps =
            Vec::from_iter(ranks.iter().flat_map(|rank| rank.stretches()).map(|stretch| stretch.first_step));
        steps.sort_unstable();
        steps.dedup();
        let row = |rank: &&ComparedRank<'_>| {
            let stretches = rank.stretches();
            let cell = |step: &i64| stretches.iter().find(|stretch| stretch.first_step == *step).map(excess);
            let cells = steps
                .iter()
                .map(|step| cell(step).filter(|share| share.is_finite()).map(|share| rounded(share) as f32));
            Some((rank.result.place.rank?, cells.collect()))
        };
        let rows = Vec::from_iter(ranks.iter().filter_map(row));
        (!rows.is_empty()).then_some(RankMap { steps, rows })
    }
}

/// Its usual times are still zero.
fn own_stretches(state: &RankState, width: f64) -> Vec<Stretch> {
    let mut sums = Vec::<(i64, Sums)>::new();
    for (middle, bucket) in state.history.iter().filter(|(_, bucket)| bucket.steps > 0.0) {
        let first_step = ((middle / width).floor() * width) as i64;
        match sums.last_mut().filter(|(last, _)| *last == first_step) {
            Some((_, sums)) => sums.merge(bucket),
            None => sums.push((first_step, *bucket)),
        }
    }
    let stretch = |(first_step, sums): (i64, Sums)| {
        let [data_s, work_s, all_s] =
            [sums.data_s, sums.work_s, sums.all_s].map(|sum| f64::from(sum / sums.steps));
        Stretch {
            first_step,
            steps: sums.steps.into(),
            data_s,
            work_s,
            all_s,
            usual_data_s: 0.0,
            usual_work_s: 0.0,
        }
    };
    sums.into_iter().map(stretch).collect()
}

/// What is usual in a group.
struct Norm {
    /// How many steps a stretch has.
    width: f64,
    /// By a stretch's first step, the median wait for data and the median work.
    times_s: BTreeMap<i64, [f64; 2]>,
}

impl Norm {
    /// Of two ranks, the faster is taken for the healthy one.
    fn of<'a>(group: impl Iterator<Item = &'a RankState>, width: f64) -> Self {
        let mut times = BTreeMap::<i64, [Vec<f64>; 2]>::new();
        for stretch in group.flat_map(|state| own_stretches(state, width)) {
            let [data_s, work_s] = times.entry(stretch.first_step).or_default();
            data_s.push(stretch.data_s);
            work_s.extend(Some(stretch.work_s).filter(|seconds| *seconds > 0.0));
        }
        let medians = |(step, times): (i64, [_; 2])| (step, times.map(|times| median(times).unwrap_or(0.0)));
        Self { width, times_s: times.into_iter().map(medians).collect() }
    }
}
