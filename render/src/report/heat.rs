//! A cell for each GPU, coloured by how far it is from the others.

use super::{Details, cut};
use maud::{Markup, html};
use trainmeter_analysis::median;
use trainmeter_model::text::number;
use trainmeter_model::{GpuFigure, OF_EACH, RunResult};

/// Past this, only the nodes that stand out most are shown.
const MOST_CELLS: usize = 1024;
/// Past this, a map in which nothing stands out is folded away.
const FEW_CELLS: usize = 64;
const MOST_NAMED: usize = 3;
/// For each series, the difference from the median that gets the deepest colour, as a share of it.
const FULL_SCALE: [f64; OF_EACH] = [0.5, 0.16, 0.4, 0.3];
const SHADES: f64 = 4.0;
/// The order in which the series are shown, the clock first.
const ORDER: [usize; OF_EACH] = [1, 0, 2, 3];

struct NodeRow<'a> {
    name: &'a str,
    /// Indexes into the result's GPUs.
    gpus: std::ops::Range<usize>,
}

pub fn maps(result: &RunResult, details: &Details) -> Markup {
    let value = |gpu: usize, series: usize| details.gpu_means.get(gpu)?[series].map(f64::from);
    let medians: [_; OF_EACH] = std::array::from_fn(|series| {
        median((0..result.gpus.len()).filter_map(|gpu| value(gpu, series).map(|value| -value)).collect())
            .map(|value| -value)
    });
    // How far a GPU is from the median, scaled to lie between -1 and 1.
    let deviation = |gpu: usize, series: usize| {
        Some(
            ((value(gpu, series)? / medians[series]?.max(1.0) - medians[series]?.min(1.0))
                / FULL_SCALE[series])
                .clamp(-1.0, 1.0),
        )
    };
    let oddness = |gpu: usize, series: usize| {
        deviation(gpu, series).map_or(0, |deviation| (deviation.abs() * 1e3) as i64)
    };

    let mut start = 0;
    let mut nodes = Vec::from_iter(result.gpus.chunk_by(|a, b| a.node == b.node).map(|gpus| {
        start += gpus.len();
        NodeRow { name: &gpus[0].node, gpus: start - gpus.len()..start }
    }));
    let (all_nodes, mut cells) = (nodes.len(), 0);
    if result.gpus.len() > MOST_CELLS {
        nodes.sort_by_cached_key(|node| {
            std::cmp::Reverse(
                node.gpus.clone().flat_map(|gpu| ORDER.map(|series| oddness(gpu, series))).max(),
            )
        });
        nodes.retain(|node| {
            cells += node.gpus.len();
            cells <= MOST_CELLS
        });
    }
    // A result of an older agent lacks nvidia-smi's number.
    let index = |node: &NodeRow<'_>, gpu: usize| {
        result.gpus[gpu]
            .figures
            .number(GpuFigure::Index)
            .map_or(gpu - node.gpus.start, |index| index as usize)
    };
    let named = |series: usize| {
        let mut odd = Vec::from_iter(
            nodes
                .iter()
                .flat_map(|node| node.gpus.clone().map(move |gpu| (node, gpu)))
                .filter(|(_, gpu)| oddness(*gpu, series) >= 600),
        );
        odd.sort_by_key(|(_, gpu)| -oddness(*gpu, series));
        let more = Some(odd.len().saturating_sub(MOST_NAMED))
            .filter(|&more| more > 0)
            .map(|more| format!("{more} more"));
        let told = odd.iter().take(MOST_NAMED).map(|(node, gpu)| {
            format!(
                "{} GPU {}: {}",
                cut(node.name, 40),
                index(node, *gpu),
                value(*gpu, series).map_or(String::new(), number)
            )
        });
        Vec::from_iter(told.chain(more)).join(" · ")
    };
    html! {
        h3 { "Each GPU while the job worked" }
        p.hint {
            "A cell is a GPU, and a group is a node. "
            span.key.low {} "below the median, " span.key.high {} "above it."
            @if nodes.len() < all_nodes { " These are the " (nodes.len()) " of " (all_nodes) " nodes that differ most." }
        }
        div.maps.few[result.gpus.len() <= FEW_CELLS] {
            @for series in ORDER {
                @if let Some((usual, titled)) = medians[series].zip(details.gpu_series.get(series)) {
                    @let odd = named(series);
                    details id={ "map-" (series) } open[series == ORDER[0] || !odd.is_empty() || result.gpus.len() <= FEW_CELLS] {
                        summary { (titled.title) span.hint { " median " (number(usual)) } }
                        div.map {
                            @for node in &nodes {
                                div {
                                    @for gpu in node.gpus.clone() {
                                        @let shade = deviation(gpu, series).map_or("none".into(), |deviation| format!("s{}", (deviation * SHADES).trunc() as i32));
                                        i class=(shade) data-pick=[details.gpu_traces.iter().any(|trace| trace.index == gpu).then(|| format!("gpu-{gpu}"))] title={ (cut(node.name, 24).replace(['"', '&', '<', '>'], "?")) " GPU " (index(node, gpu)) ": " (value(gpu, series).map_or("no reading".into(), number)) } {}
                                    }
                                }
                            }
                        }
                        p.odd { (odd) }
                    }
                }
            }
        }
    }
}
