//! Line charts. Each is a picture that needs no script, and data from which `charts.js` draws one to explore.

pub mod of_run;
pub mod of_runs;
mod picture;

use maud::{Markup, PreEscaped, html};
use serde::Serialize;
use std::collections::BTreeMap;
use trainmeter_model::text::escape_unprintable;

pub const SCRIPT: &str = include_str!("charts.js");
/// They can be told apart on a light and on a dark page.
const COLOURS: [&str; 8] =
    ["#3b82f6", "#e0562b", "#14a096", "#a855f7", "#c99a06", "#e5499a", "#65a30d", "#8a94a0"];

/// Charts with the same axis are zoomed together.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Axis {
    Seconds,
    Steps,
    /// Steps as ranks count them, where that may not be how the job's log does.
    RankSteps,
    /// A position is the logarithm of a size, to the base 2.
    Bytes,
    Runs,
}

#[derive(Serialize)]
pub struct Chart {
    #[serde(skip)]
    id: String,
    #[serde(skip)]
    title: String,
    /// So that noise does not look like trouble. A loss has no natural zero.
    from_zero: bool,
    is_tall: bool,
    /// Its points come with steps, so a long wait for one is a stall and no gap.
    is_of_steps: bool,
    lines: Vec<Line>,
    /// The positions and values of single GPUs or ranks, by their values in the controls.
    picks: BTreeMap<String, Vec<(f64, f32)>>,
}

#[derive(Serialize)]
struct Line {
    name: String,
    colour: &'static str,
    axis: Axis,
    /// The place of its run among the timelines.
    timeline: usize,
    /// A position, and the least, the mean and the most there.
    points: Vec<[f64; 4]>,
    /// One for each point, or none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    links: Vec<Link>,
    /// It is no measurement, but what those are held against.
    is_level: bool,
}

#[derive(Serialize)]
struct Link {
    text: String,
    href: String,
    /// Its label on the axis.
    tick: String,
}

/// What all charts of one run share.
#[derive(Default, Serialize)]
pub struct Timeline {
    duration_s: Option<f64>,
    steps_at: Vec<Vec<[f64; 2]>>,
    phases: Vec<Phase>,
    flags: Vec<Flag>,
}

#[derive(Serialize)]
struct Phase {
    name: &'static str,
    colour: &'static str,
    axis: Axis,
    from: f64,
    to: f64,
}

/// A moment, such as that of a finding.
#[derive(Serialize)]
struct Flag {
    name: String,
    axis: Axis,
    at: f64,
}

fn json(value: &impl Serialize) -> String {
    escape_unprintable(serde_json::to_string(value).unwrap_or_default())
}

impl Line {
    fn new(name: &str, number: usize, axis: Axis, points: Vec<[f64; 4]>) -> Self {
        let colour = COLOURS[number % COLOURS.len()];
        Self { name: name.into(), colour, axis, timeline: 0, points, links: Vec::new(), is_level: false }
    }
}

impl Chart {
    fn new(id: String, title: &str, mut lines: Vec<Line>) -> Self {
        lines.retain(|line| !line.points.is_empty());
        Self {
            id,
            title: crate::cut(title, 80),
            from_zero: true,
            is_tall: false,
            is_of_steps: false,
            lines,
            picks: BTreeMap::new(),
        }
    }

    /// The picture marks the phases and flags of `timeline`.
    pub fn render(&self, timeline: &Timeline) -> Markup {
        html! {
            @if !self.lines.is_empty() {
                figure.chart id={ "chart-" (self.id) } data-chart=(json(self)) {
                    figcaption {
                        strong { (self.title) }
                        @for line in self.lines.iter().filter(|line| !line.name.is_empty()) { " " (key(line.colour, &line.name)) }
                    }
                    div.plot.tall[self.is_tall] data-scripted tabindex="0" role="group" aria-label=(self.title) {
                        (PreEscaped(picture::svg(self, timeline)))
                    }
                    p.readout data-scripted {}
                }
            }
        }
    }
}

fn key(colour: &str, name: &str) -> Markup {
    html! { span.part { span.key style={ "background:" (colour) } {} (name) } }
}

/// Some charts, below the controls that they share. `pickers` are further controls.
pub fn group(timelines: &[Timeline], pickers: Markup, charts: Markup) -> Markup {
    let can_switch = timelines.iter().any(|timeline| !timeline.steps_at.is_empty());
    let phases =
        BTreeMap::from_iter(timelines.iter().flat_map(|one| &one.phases).map(|one| (one.name, one.colour)));
    html! {
        div #charts data-timelines=(json(&timelines)) {
            @if charts.0.contains("<figure") {
                div #chart-controls {
                    @if can_switch {
                        select #axis aria-label="Axis" autocomplete="off" { option value="seconds" { "By time" } option value="steps" { "By step" } }
                    }
                    (pickers)
                    button #zoom-out type="button" { "Zoom out" }
                }
                p.hint #chart-help { "Drag across a chart to zoom. By keyboard: ← and → read values, + and − zoom, and 0 shows all." }
                p.hint #phases { @for (name, colour) in phases { span.soft { (key(colour, name)) } " " } }
            }
            (charts)
        }
    }
}
