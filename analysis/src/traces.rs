//! Single GPUs and ranks over the run, for charts that pick one out from its peers.

use crate::buckets::{Merge, Spread, rounded, series};
use crate::findings::Facts;
use crate::progress::median;
use crate::ranks::Compared;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::text::tidy;
use trainmeter_model::{Finding, OF_EACH, RankMap, Series, Trace};

const MOST_GPUS: usize = 64;

fn small(value: f64) -> f32 {
    rounded(value) as f32
}

/// Of many, those that findings name, and then those that differ most.
pub fn of_gpus(facts: &Facts<'_>, findings: &[Finding], started_s: f64) -> Vec<Trace> {
    let gpus = &facts.gpus;
    let mut named = BTreeMap::new();
    for (place, finding) in findings.iter().enumerate() {
        let uuid = finding.evidence.get("gpu").and_then(|uuid| uuid.as_str()).unwrap_or(&finding.subject);
        named.entry(uuid).or_insert(place);
    }
    let usual: [_; OF_EACH] = std::array::from_fn(|series| {
        median(gpus.iter().filter_map(|gpu| gpu.at_work.means[series]).collect())
    });
    let mut chosen = Vec::from_iter((0..gpus.len()).filter(|_| gpus.len() > 1));
    chosen.sort_by_cached_key(|&index| {
        let pairs = gpus[index].at_work.means.into_iter().zip(usual);
        let distance = pairs.filter_map(|(own, usual)| Some((own? - usual?).abs() / usual?.max(1.0)));
        (
            named.get(&*gpus[index].result.uuid).copied().unwrap_or(usize::MAX),
            (-1e4 * distance.sum::<f64>()) as i64,
        )
    });
    chosen.truncate(MOST_GPUS);
    chosen.sort_unstable();
    let trace = |index: usize| {
        let all = || gpus[index].state.history.means();
        Trace {
            index,
            positions: all().map(|(at_s, _)| tidy(at_s - started_s)).collect(),
            means: (0..OF_EACH)
                .map(|series| all().map(|(_, means)| means[series].map(small)).collect())
                .collect(),
        }
    };
    chosen.into_iter().map(trace).collect()
}

/// All ranks together, and by themselves those of the map.
pub fn of_ranks(ranks: &Compared<'_>, map: Option<&RankMap>) -> (Option<Series>, Vec<Trace>) {
    let mapped = BTreeSet::from_iter(map.iter().flat_map(|map| &map.rows).map(|(rank, _)| *rank));
    let (mut together, mut traces) = (BTreeMap::<i64, Spread>::new(), Vec::new());
    for rank in ranks.all() {
        let stretches = rank.stretches();
        let work_ms = || stretches.iter().map(|one| (one.first_step, 1e3 * (one.data_s + one.work_s)));
        work_ms().for_each(|(step, ms)| together.entry(step).or_default().merge(&Spread::of(ms, 1.0)));
        traces.extend(rank.result.place.rank.filter(|rank| mapped.contains(rank)).map(|number| Trace {
            index: number as usize,
            positions: work_ms().map(|(step, _)| step as f64).collect(),
            means: vec![work_ms().map(|(_, ms)| Some(small(ms))).collect()],
        }));
    }
    traces.sort_by_key(|trace| trace.index);
    let points = together.into_iter().map(|(step, spread)| (step as f64, spread));
    let all = series("A rank's own work in a step, ms".into(), points);
    (Some(all).filter(|all| all.points.len() > 1), traces)
}
