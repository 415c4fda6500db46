//! The charts of several runs: laid over each other, or each as a point of a trend.

use super::of_run::RunCharts;
use super::{Axis, COLOURS, Chart, Flag, Line, Link, Timeline, group};
use maud::{Markup, html};
use trainmeter_analysis::compare::trend::Trend;
use trainmeter_model::RunSummary;

pub const MOST_OVERLAID: usize = COLOURS.len();
const MOST_CHARTS: usize = 40;

/// Each chart that any of the runs has. Rates in different units are different charts.
pub fn overlay(runs: &[RunCharts<'_>]) -> Markup {
    let mut charts = Vec::<Chart>::new();
    let kinds: [fn(&RunCharts<'_>) -> Vec<Chart>; 5] = [
        |run| Vec::from_iter(run.rate()),
        |run| vec![run.collectives().0],
        |run| run.metrics(),
        |run| run.gpus(),
        |run| run.hosts(),
    ];
    for (kind, (number, run)) in
        kinds.iter().flat_map(|kind| runs.iter().enumerate().map(move |run| (kind, run)))
    {
        for mut chart in kind(run).into_iter().filter(|chart| !chart.lines.is_empty()) {
            let first = std::mem::take(&mut chart.lines).swap_remove(0);
            let line = Line {
                name: run.result.id.clone(),
                colour: COLOURS[number % MOST_OVERLAID],
                timeline: number,
                ..first
            };
            match charts.iter_mut().find(|known| known.title == chart.title) {
                Some(known) => known.lines.push(line),
                None => charts.push(Chart {
                    id: charts.len().to_string(),
                    lines: vec![line],
                    picks: Default::default(),
                    ..chart
                }),
            }
        }
    }
    let timelines =
        runs.iter().map(|run| Timeline { phases: Vec::new(), flags: Vec::new(), ..run.timeline() });
    let lacking = |chart: &Chart| {
        let others = runs
            .iter()
            .map(|run| &*run.result.id)
            .filter(|id| chart.lines.iter().all(|line| line.name != *id));
        Vec::from_iter(others).join(", ")
    };
    let body = html! {
        @for chart in charts.iter().take(MOST_CHARTS) {
            (chart.render(&Timeline::default()))
            @if chart.lines.len() < runs.len() { p.hint { "With no such series: " (lacking(chart)) "." } }
        }
        @if charts.len() > MOST_CHARTS { p.hint { (charts.len() - MOST_CHARTS) " more charts are on the runs' own pages." } }
        @if charts.is_empty() { p.hint { "These runs have nothing to chart." } }
    };
    group(&Vec::from_iter(timelines), html! {}, body)
}

/// Such as `3f2a9c1d`, with a `+` if the tree had changes.
pub fn short_commit(run: &RunSummary) -> Option<String> {
    let commit = run.provenance.git_commit.as_ref().or(run.labels.get("commit"))?;
    Some(format!("{commit:.10}{}", if run.provenance.git_dirty == Some(true) { "+" } else { "" }))
}

pub fn trend(trend: &Trend<'_>) -> Markup {
    let numbered = || (1..).map(f64::from).zip(&trend.points);
    let rates = numbered().map(|(at, point)| {
        let [low, high] = point.ci95.unwrap_or([point.rate; 2]);
        [at, low, point.rate, high]
    });
    let links = trend.points.iter().map(|point| {
        let (run, commit) = (point.run, short_commit(point.run).map(|commit| format!(", commit {commit}")));
        let date = run
            .started_at
            .as_ref()
            .or(run.stored_at.as_ref())
            .map_or(String::new(), |at| format!("{at:.10}"));
        Link {
            text: format!("{}{}", run.id, commit.unwrap_or_default()),
            href: format!("/runs/{}", run.id),
            tick: date,
        }
    });
    let levels = numbered().filter_map(|(at, point)| point.level.map(|level| [at, level, level, level]));
    let lines = vec![
        Line { links: links.collect(), ..Line::new("runs", 0, Axis::Runs, rates.collect()) },
        Line {
            is_level: true,
            ..Line::new("the gate's level", COLOURS.len() - 1, Axis::Runs, levels.collect())
        },
    ];
    let flags = numbered()
        .filter_map(|(at, point)| Some(Flag { name: point.change?.to_string(), axis: Axis::Runs, at }));
    let timeline = [Timeline { flags: flags.collect(), ..Timeline::default() }];
    let chart = Chart::new("trend".into(), &format!("Throughput, {}", trend.unit), lines);
    group(&timeline, html! {}, Chart { is_tall: true, from_zero: false, ..chart }.render(&timeline[0]))
}
