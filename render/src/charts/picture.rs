//! A chart as SVG, by plotters, for a reader with no scripts. No text of a job's gets into it.

use super::{Axis, Chart, Timeline};
use plotters::prelude::*;
use trainmeter_model::text::number;

const WIDTH: u32 = 760;
const MOST_POINTS: usize = 128;
const MOST_PHASES: usize = 40;
/// Points this many usual distances apart are not joined.
const BREAK_DISTANCES: f64 = 6.0;
// Stand-ins, which `style.css` replaces with the theme's colours.
const GRID: RGBColor = RGBColor(0, 0, 3);
const LABEL: RGBColor = RGBColor(0, 0, 4);

fn colour(hex: &str) -> RGBColor {
    let [_, red, green, blue] = u32::from_str_radix(&hex[1..], 16).unwrap_or(0).to_be_bytes();
    RGBColor(red, green, blue)
}

fn short(value: f64) -> String {
    let (unit, suffix) = match value.abs() {
        1e9.. => (1e9, "G"),
        1e6.. => (1e6, "M"),
        1e4.. => (1e3, "k"),
        _ => (1.0, ""),
    };
    let text = number(value / unit);
    format!(
        "{}{suffix}",
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { &text }
    )
}

/// What the axis is drawn in, and its name.
fn unit(axis: Axis, end: f64) -> (f64, &'static str) {
    match (axis, end) {
        (Axis::Seconds, ..300.0) => (1.0, " s"),
        (Axis::Seconds, ..18_000.0) => (60.0, " min"),
        (Axis::Seconds, ..432_000.0) => (3600.0, " h"),
        (Axis::Seconds, _) => (86_400.0, " d"),
        _ => (1.0, ""),
    }
}

/// It keeps the least and the most, so that a spike still shows.
fn thinned(points: &[[f64; 4]]) -> Vec<[f64; 4]> {
    let merged = |some: &[[f64; 4]]| {
        let all = |index: usize| some.iter().map(move |point| point[index]);
        let mean = |index| all(index).sum::<f64>() / some.len() as f64;
        [mean(0), all(1).fold(f64::MAX, f64::min), mean(2), all(3).fold(f64::MIN, f64::max)]
    };
    points.chunks(points.len().div_ceil(MOST_POINTS).max(1)).map(merged).collect()
}

fn draw(chart: &Chart, timeline: &Timeline, svg: &mut String) -> Result<(), Box<dyn std::error::Error>> {
    let axis = chart.lines[0].axis;
    let lines = || chart.lines.iter().filter(|line| line.axis == axis);
    let values = |index: usize| lines().flat_map(|line| &line.points).map(move |point| point[index]);
    let (mut from, mut to) = (values(0).fold(f64::MAX, f64::min), values(0).fold(f64::MIN, f64::max));
    if axis == Axis::Seconds {
        (from, to) = (0.0, to.max(timeline.duration_s.unwrap_or(0.0)));
    }
    let (unit, unit_name) = unit(axis, to);
    let (from, to) = (from / unit, if to > from { to / unit } else { from / unit + 1.0 });
    let bottom = values(1).fold(if chart.from_zero { 0.0 } else { f64::MAX }, f64::min);
    let height = values(3).fold(bottom, f64::max) - bottom;
    let top =
        bottom + if height > 1e-9 * bottom.abs().max(1.0) { 1.08 * height } else { bottom.abs().max(1.0) };
    let area =
        SVGBackend::with_string(svg, (WIDTH, if chart.is_tall { 200 } else { 130 })).into_drawing_area();
    let mut plot = ChartBuilder::on(&area)
        .margin_top(8)
        .margin_right(30)
        .x_label_area_size(26)
        .y_label_area_size(64)
        .build_cartesian_2d(from..to, bottom..top)?;
    let x = |at: f64| (at / unit).clamp(from, to);
    let least_width = 2.0 * (to - from) / f64::from(WIDTH);
    plot.draw_series(timeline.phases.iter().filter(|phase| phase.axis == axis).take(MOST_PHASES).map(
        |phase| {
            let corners = [(x(phase.from), bottom), (x(phase.to).max(x(phase.from) + least_width), top)];
            Rectangle::new(corners, colour(phase.colour).mix(0.28).filled())
        },
    ))?;
    let label = |at: &f64| match axis {
        Axis::Seconds => format!("{}{unit_name}", short(*at)),
        _ if at.fract() != 0.0 => String::new(),
        Axis::Bytes => format!("{} B", short(at.exp2())),
        Axis::Runs => format!("run {at}"),
        Axis::Steps | Axis::RankSteps => format!("step {}", short(*at)),
    };
    plot.configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .x_labels(7)
        .y_labels(4)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .label_style(("sans-serif", 17).into_font().color(&LABEL))
        .x_label_formatter(&label)
        .y_label_formatter(&|value| short(*value))
        .draw()?;
    let flags = timeline.flags.iter().filter(|flag| flag.axis == axis);
    plot.draw_series(flags.map(|flag| PathElement::new([(x(flag.at), bottom), (x(flag.at), top)], RED)))?;
    for line in lines() {
        let (points, colour) = (thinned(&line.points), colour(line.colour));
        let distances = Vec::from_iter(points.windows(2).map(|pair| pair[1][0] - pair[0][0]));
        let longest = BREAK_DISTANCES * trainmeter_analysis::median(distances).unwrap_or(0.0);
        for stretch in points
            .chunk_by(|a, b| b[0] - a[0] <= longest || (chart.is_of_steps && timeline.steps_at.len() <= 1))
        {
            let edge = |index: usize| stretch.iter().map(move |point| (x(point[0]), point[index]));
            plot.draw_series([Polygon::new(Vec::from_iter(edge(3).chain(edge(1).rev())), colour.mix(0.2))])?;
            plot.draw_series([PathElement::new(Vec::from_iter(edge(2)), colour.stroke_width(2))])?;
            if stretch.len() == 1 {
                plot.draw_series(edge(2).map(|point| Circle::new(point, 2, colour.filled())))?;
            }
        }
    }
    Ok(area.present()?)
}

pub fn svg(chart: &Chart, timeline: &Timeline) -> String {
    let mut svg = String::new();
    draw(chart, timeline, &mut svg).map_or(String::new(), |()| svg)
}
