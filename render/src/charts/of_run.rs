//! The charts of one run.

use super::{Axis, Chart, Flag, Line, Phase, Timeline};
use crate::cut;
use maud::{Markup, html};
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_model::{
    CollectiveResult, CollectiveTiming, Details, Finding, INSIDE, MarkKind, RunResult, Series,
};
use trainmeter_model::{Trace, unix_ms};

const MOST_FLAGS: usize = 8;
const MOST_SWEEPS: usize = 4;

pub struct RunCharts<'a> {
    pub result: &'a RunResult,
    pub details: &'a Details,
}

fn picks(kind: &str, traces: &[Trace], series: usize) -> BTreeMap<String, Vec<(f64, f32)>> {
    let pick = |trace: &Trace| {
        let points = trace
            .positions
            .iter()
            .zip(trace.means.get(series)?)
            .filter_map(|(at, mean)| Some((*at, (*mean)?)));
        Some((format!("{kind}-{}", trace.index), points.collect()))
    };
    traces.iter().filter_map(pick).collect()
}

impl RunCharts<'_> {
    fn axis_of_steps(&self) -> Axis {
        if self.details.is_by_step { Axis::Steps } else { Axis::Seconds }
    }

    fn flag(&self, finding: &Finding) -> Option<Flag> {
        let evidence = |key: &str| finding.evidence.get(key);
        let since_start_s =
            || Some((unix_ms(evidence("time")?.as_str()?)? - self.result.started_unix_ms?) as f64 / 1e3);
        let step = ["step", "first_step", "last_step"].into_iter().find_map(|key| evidence(key)?.as_f64());
        let at_the_end =
            self.result.duration_s.filter(|_| finding.kind == trainmeter_model::FindingKind::CRASH);
        // A time in evidence has only whole seconds.
        let (axis, at) = match (step, since_start_s().or(at_the_end)) {
            (Some(step), _) => {
                self.seconds_at(step).map_or((Axis::Steps, step), |at_s| (Axis::Seconds, at_s))
            }
            (None, at_s) => (Axis::Seconds, at_s?.max(0.0)),
        };
        Some(Flag { name: cut(finding.kind.as_str(), 40), axis, at })
    }

    /// When the job last reached that step.
    fn seconds_at(&self, step: f64) -> Option<f64> {
        let pairs = self.details.steps_at.iter().flat_map(|stretch| stretch.array_windows());
        let [[from_s, from], [to_s, to]] =
            pairs.rev().find(|[[_, from], [_, to]]| *from < step && step <= *to)?;
        Some(from_s + (to_s - from_s) * (step - from) / (to - from))
    }

    pub fn timeline(&self) -> Timeline {
        let phase = |mark: &trainmeter_model::Mark| {
            let (name, colour) = match mark.kind {
                MarkKind::Warmup => ("warm-up", "#d9a514"),
                MarkKind::Stall => ("stall", "#e0562b"),
                MarkKind::Pause => ("evaluation or saving", "#14a096"),
                MarkKind::Restart => ("restart", "#8e5bd9"),
            };
            Phase { name, colour, axis: self.axis_of_steps(), from: mark.from, to: mark.to }
        };
        let (mut kinds, flags) =
            (BTreeSet::new(), self.result.findings.iter().filter_map(|one| self.flag(one)));
        Timeline {
            duration_s: self.result.duration_s,
            steps_at: self.details.steps_at.clone(),
            phases: self.details.marks.iter().map(phase).collect(),
            flags: flags.filter(|flag| kinds.insert(flag.name.clone())).take(MOST_FLAGS).collect(),
        }
    }

    fn chart(id: String, series: &Series, axis: Axis) -> Chart {
        Chart::new(id, &series.title, vec![Line::new("", 0, axis, series.points.clone())])
    }

    pub fn rate(&self) -> Option<Chart> {
        Some(Chart {
            is_tall: true,
            is_of_steps: true,
            ..Self::chart("rate".into(), self.details.rate.as_ref()?, self.axis_of_steps())
        })
    }

    pub fn metrics(&self) -> Vec<Chart> {
        let chart = |(index, series)| Self::chart(format!("metric-{index}"), series, self.axis_of_steps());
        self.details
            .metric_series
            .iter()
            .enumerate()
            .map(|one| Chart { from_zero: false, is_of_steps: true, ..chart(one) })
            .collect()
    }

    pub fn gpus(&self) -> Vec<Chart> {
        let chart = |(index, series)| Chart {
            picks: picks("gpu", &self.details.gpu_traces, index),
            ..Self::chart(format!("gpu-{index}"), series, Axis::Seconds)
        };
        self.details.gpu_series.iter().enumerate().map(chart).collect()
    }

    pub fn hosts(&self) -> Vec<Chart> {
        let chart = |(index, series)| Self::chart(format!("host-{index}"), series, Axis::Seconds);
        self.details.host_series.iter().enumerate().map(chart).collect()
    }

    pub fn ranks(&self) -> Option<Chart> {
        let counts_alike = self.details.steps_at.len() <= 1
            && self
                .result
                .throughput
                .first()
                .is_some_and(|entry| [INSIDE, "events"].contains(&&*entry.source));
        let axis = if counts_alike { Axis::Steps } else { Axis::RankSteps };
        let chart = Self::chart("ranks".into(), self.details.rank_series.as_ref()?, axis);
        Some(Chart { picks: picks("rank", &self.details.rank_traces, 0), ..chart })
    }

    /// With how many of its sweeps, by type and operation, have no line.
    pub fn collectives(&self) -> (Chart, usize) {
        let mut sweeps = BTreeMap::<_, Vec<&CollectiveResult>>::new();
        for row in self.result.collectives.iter().filter(|row| row.size_bytes > 0) {
            sweeps.entry(cut(&format!("{} {}", row.data_type, row.operation), 40)).or_default().push(row);
        }
        type Timing = fn(&CollectiveResult) -> &Option<CollectiveTiming>;
        let places: [(_, Timing); 2] =
            [("out of place", |row| &row.out_of_place), ("in place", |row| &row.in_place)];
        let mut lines = Vec::new();
        for ((sweep, rows), (place, timing)) in
            sweeps.iter().take(MOST_SWEEPS).flat_map(|one| places.map(|at| (one, at)))
        {
            let mut sizes = BTreeMap::<u64, Vec<f64>>::new();
            for (row, timing) in rows.iter().filter_map(|row| Some((row, timing(row).as_ref()?))) {
                sizes.entry(row.size_bytes).or_default().push(timing.busbw_gb_per_s);
            }
            let point = |(size, rates): (&u64, &Vec<f64>)| {
                let (all, mean) = (|| rates.iter().copied(), rates.iter().sum::<f64>() / rates.len() as f64);
                [(*size as f64).log2(), all().fold(mean, f64::min), mean, all().fold(mean, f64::max)]
            };
            let name = if sweeps.len() > 1 { format!("{sweep}, {place}") } else { place.into() };
            lines.push(Line::new(&name, lines.len(), Axis::Bytes, sizes.iter().map(point).collect()));
        }
        let chart = Chart::new("collectives".into(), "Bus bandwidth by message size, GB/s", lines);
        (Chart { is_tall: true, ..chart }, sweeps.len().saturating_sub(MOST_SWEEPS))
    }

    /// The value in the controls that picks out what a finding is about.
    pub fn pick_of(&self, finding: &Finding) -> Option<String> {
        let is_its =
            |trace: &&Trace| self.result.gpus.get(trace.index).is_some_and(|gpu| gpu.uuid == finding.subject);
        let gpu = self.details.gpu_traces.iter().find(is_its).map(|trace| format!("gpu-{}", trace.index));
        let rank =
            self.details.rank_traces.iter().find(|trace| finding.subject == format!("rank {}", trace.index));
        gpu.or(rank
            .filter(|_| self.details.rank_series.is_some())
            .map(|trace| format!("rank-{}", trace.index)))
    }

    pub fn pickers(&self) -> Markup {
        let Self { result, details } = self;
        let gpus = details
            .gpu_traces
            .iter()
            .filter_map(|trace| Some((trace.index, result.gpus.get(trace.index)?.title())));
        let ranks = details.rank_traces.iter().filter(|_| details.rank_series.is_some()).map(|trace| {
            let found = result.ranks.iter().find(|one| one.place.rank == Some(trace.index as u32));
            (trace.index, found.map_or(format!("rank {}", trace.index), |one| one.place.title()))
        });
        let picker = |kind: &str, noun: &str, all: usize, choices: Vec<(usize, String)>| {
            html! {
                @if !choices.is_empty() {
                    select.picker id={ "pick-" (kind) } aria-label={ "Pick out a " (noun) } autocomplete="off" {
                        option value="" { "All " (noun) "s" }
                        @for (index, title) in &choices { option value={ (kind) "-" (index) } { (cut(title, 50)) } }
                        @if choices.len() < all { option disabled { "These are the " (choices.len()) " of " (all) " that differ most" } }
                    }
                }
            }
        };
        html! { (picker("gpu", "GPU", result.gpus.len(), gpus.collect())) (picker("rank", "rank", result.ranks.len(), ranks.collect())) }
    }
}
