//! The parts of a step, a map of the ranks over the steps, and their stacks.

use super::cut;
use crate::charts::Timeline;
use crate::charts::of_run::RunCharts;
use crate::stacks;
use maud::{Markup, html};
use trainmeter_model::text::{number, plural};
use trainmeter_model::{Details, INSIDE, RankMap, RunResult};

/// The difference from its peers that gives a rank the deepest colour.
const FULL_SCALE: f32 = 0.2;
const SHADES: f32 = 4.0;
const FEW_RANKS: usize = 16;
const MOST_STACKS: usize = 8;

pub fn times(run: &RunCharts<'_>, timeline: &Timeline) -> Markup {
    let RunCharts { result, details } = run;
    let note = result.missing.get(INSIDE);
    html! {
        @if result.breakdown.is_some() || note.is_some() {
            section #ranks {
                h2 { "Ranks" }
                @if let Some(note) = note { p.hint { "From inside the job: " (cut(note, 300)) "." } }
                @if let Some(parts) = &result.breakdown {
                    p.hint { "A step, as the mean of " (plural(result.ranks.len(), "rank")) }
                    table.pairs { @for (name, seconds) in parts.named() { tr { th { (name) } td { (number(seconds * 1e3)) " ms" } } } }
                }
                @if let Some(chart) = run.ranks() { (chart.render(timeline)) }
                @if let Some(rank_map) = &details.rank_map { (map(rank_map, result)) }
            }
        }
    }
}

fn map(map: &RankMap, result: &RunResult) -> Markup {
    let title = |rank: u32| {
        let found = result.ranks.iter().find(|one| one.place.rank == Some(rank));
        cut(&found.map_or(format!("rank {rank}"), |one| one.place.title()), 60)
    };
    let is_telling =
        map.rows.len() <= FEW_RANKS || result.findings.iter().any(|one| one.subject.starts_with("rank "));
    html! { details #rank-map open[is_telling] {
        summary { "Each rank's own work, against its peers'" }
        p.hint {
            "A row is a rank, and steps go from left to right. "
            span.key.low {} "faster, " span.key.high {} "slower."
            @if map.rows.len() < result.ranks.len() { " These are the " (map.rows.len()) " of " (result.ranks.len()) " ranks that lag most." }
        }
        table.map.ranks {
            @for (rank, cells) in &map.rows {
                tr {
                    th { (title(*rank)) }
                    td {
                        @for (step, cell) in map.steps.iter().zip(cells) {
                            @let shade = cell.map_or("none".into(), |share| format!("s{}", ((share / FULL_SCALE).clamp(-1.0, 1.0) * SHADES).trunc() as i32));
                            i class=(shade) title={ "from step " (step) ": " (cell.map_or("not timed".into(), |share| format!("{:+.0}%", 100.0 * share))) } {}
                        }
                    }
                }
            }
        }
    } }
}

/// Only while they explain something, since a long evaluation has its stacks read too.
pub fn stacks(result: &RunResult, details: &Details) -> Markup {
    let explains = result.findings.iter().any(|finding| finding.kind == trainmeter_model::FindingKind::HANG);
    html! {
        @if let Some(found) = details.stacks.as_ref().filter(|_| explains) {
            section #stacks {
                h2 { "Stacks" }
                @for (index, group) in found.groups.iter().take(MOST_STACKS).enumerate() {
                    details id={ "stack-" (index) } open[index == 0] { summary { (cut(&stacks::heading(group), 200)) } pre { (cut(&stacks::lines(group).join("\n"), 8000)) } }
                }
                (super::left_out(found.groups.len(), MOST_STACKS, "trainmeter stacks"))
            }
        }
    }
}
