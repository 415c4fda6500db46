//! The verdicts on a cluster's nodes, for a terminal and as a document to sign.

use crate::list::some_names;
use crate::{grid, report};
use maud::{Markup, html};
use std::collections::BTreeMap;
use trainmeter_analysis::accept::{ClusterVerdict, Fitness, NodeRate, NodeVerdict};
use trainmeter_model::text::{number, plural};
use trainmeter_proto::text::printable;

fn headline(cluster: &ClusterVerdict) -> String {
    let count = |verdict| cluster.nodes.iter().filter(|node| node.verdict == verdict).count();
    let [passed, failed, unchecked] = [Fitness::Pass, Fitness::Fail, Fitness::Unchecked].map(count);
    let lacking = [
        (&cluster.faults, "fault", "with no node to blame"),
        (&cluster.doubts, "doubt", "about the whole"),
        (&cluster.left_out, "run", "left out"),
    ];
    let lacking = lacking.iter().filter(|(reasons, ..)| !reasons.is_empty());
    let lacking = String::from_iter(
        lacking.map(|(reasons, noun, rest)| format!("; {} {rest}", plural(reasons.len(), noun))),
    );
    format!(
        "of {}, {passed} passed, {failed} failed and {unchecked} could not be checked{lacking}",
        plural(cluster.nodes.len(), "node")
    )
}

fn rate(rate: &NodeRate) -> String {
    let beside = rate.against_peers.map_or(String::new(), |share| format!(" ({:+.1}%)", 100.0 * share));
    format!("{} {}{beside}", number(rate.rate), rate.unit)
}

/// Each thing that could not be looked for, and on which nodes.
fn not_checked(cluster: &ClusterVerdict, most_nodes: usize) -> Vec<String> {
    let mut nodes = BTreeMap::<&String, Vec<&String>>::new();
    for node in &cluster.nodes {
        node.not_checked.iter().for_each(|what| nodes.entry(what).or_default().push(&node.node));
    }
    let place = |nodes: &[&String]| {
        if nodes.len() == cluster.nodes.len() { "every node".into() } else { some_names(nodes, most_nodes) }
    };
    nodes.iter().map(|(what, nodes)| format!("{what}, on {}", place(nodes))).collect()
}

pub fn text(cluster: &ClusterVerdict) -> String {
    let row = |node: &NodeVerdict| {
        let slowest = node
            .rates
            .iter()
            .min_by(|a, b| a.against_peers.unwrap_or(0.0).total_cmp(&b.against_peers.unwrap_or(0.0)));
        [
            ("NODE", Some(node.node.clone())),
            ("VERDICT", Some(node.verdict.to_string())),
            ("GPUS", (!node.gpus.is_empty()).then(|| node.gpus.len().to_string())),
            ("THROUGHPUT", slowest.map(rate)),
            (
                "REASONS",
                Some(node.reasons.join("; "))
                    .map(|all| if all.len() > 300 { format!("{all:.300}…") } else { all }),
            ),
        ]
    };
    let mut lines = Vec::from_iter(not_checked(cluster, 5).iter().map(|what| format!("not checked: {what}")));
    for (kind, reasons) in
        [("note", &cluster.left_out), ("doubt", &cluster.doubts), ("fault", &cluster.faults)]
    {
        lines.extend(reasons.iter().map(|reason| format!("{kind}: {reason}")));
    }
    lines.push(format!("{}: {}", cluster.verdict.to_string().to_uppercase(), headline(cluster)));
    lines.extend((!cluster.exclude.is_empty()).then(|| format!("--exclude={}", cluster.exclude)));
    grid::aligned(cluster.nodes.iter().map(row))
        + &String::from_iter(lines.iter().map(|line| printable(line) + "\n"))
}

fn class(verdict: Fitness) -> &'static str {
    match verdict {
        Fitness::Pass => "pass",
        Fitness::Unchecked => "inconclusive",
        Fitness::Fail => "failed",
    }
}

fn method(cluster: &ClusterVerdict) -> Markup {
    let shown = |figure: Option<f64>| figure.map_or("–".into(), number);
    let percent = 100.0 * cluster.tolerance;
    html! {
        h2 { "Method" }
        p { "Each node is held against its peers, which are the nodes that did the same work. A node fails if any of these holds:" }
        ol {
            li {
                "Its median rate is below the limit in the table. The limit is four standard deviations below the peers' median, but at least "
                (format!("{percent:.1}% and at most {:.1}%", 3.0 * percent)) " below it."
                @if let Some(min) = cluster.min { " It also fails if any run is below the minimum of " (min) "." }
            }
            li { "It was slow in two or more groups and in none good, and the other nodes of one of those groups were good elsewhere." }
            li { "A run found a fault in its hardware: a lost GPU, an Xid or a memory error, a GPU held back by heat or power, a link down, or network errors." }
            li { "It has fewer GPUs or NVLinks than its peers, less GPU memory, a lower power limit, a slower PCIe link, or another GPU model or driver. Or a GPU reached 85 °C and was 15 °C above its peers." }
        }
        p { "A node is unchecked if its last run failed, if it had nothing to be held against, or if it was in a slow group and the runs do not tell which node is at fault." }
        div.wide { table {
            tr { th { "Work" } th.number { "Runs" } th { "Unit" } th.number { "Peers' median" } th.number { "Limit" } th { "Command of one run" } }
            @for level in &cluster.workloads {
                tr {
                    td { (level.workload) } td.number { (level.runs) } td.whole { (level.unit.as_deref().unwrap_or("–")) }
                    td.number { (shown(level.usual)) } td.number { (shown(level.limit)) } td { code { (format!("{:.600}", level.command.join(" "))) } }
                }
            }
        } }
    }
}

fn inventory(cluster: &ClusterVerdict) -> Markup {
    html! {
        h2 { "Inventory" }
        @if cluster.nodes.iter().all(|node| node.gpus.is_empty()) { p { "No GPU was observed." } } @else {
            div.wide { table.small {
                tr { th { "Node" } th { "GPU" } th { "Model" } th { "Serial" } th { "UUID" } th { "PCI address" } th { "Driver" } }
                @for node in &cluster.nodes { @for gpu in &node.gpus {
                    tr {
                        td.whole { (node.node) }
                        @for text in [&gpu.index.map(|index| index.to_string()), &gpu.name, &gpu.serial, &Some(gpu.uuid.clone()), &gpu.pci_address, &gpu.driver_version] {
                            td { (text.as_deref().unwrap_or("not reported")) }
                        }
                    }
                } }
            } }
        }
    }
}

/// `subject` says which runs these are, and `made_at` when they were judged.
pub fn document(cluster: &ClusterVerdict, subject: &str, made_at: &str) -> String {
    let body = html! {
        main {
            h1 { "Cluster acceptance" }
            p.hint { (subject) " · " (made_at) " · trainmeter " (env!("CARGO_PKG_VERSION")) }
            h2 class=(class(cluster.verdict)) { (cluster.verdict.to_string().to_uppercase()) ": " (headline(cluster)) }
            @if !cluster.exclude.is_empty() { pre { "--exclude=" (cluster.exclude) } }
            @for fault in &cluster.faults { p.failed { "Fault: " (fault) } }
            h2 { "Verdicts" }
            div.wide { table {
                tr { th { "Node" } th { "Verdict" } th.number { "Rate, beside its peers" } th { "Reasons" } }
                @for node in &cluster.nodes {
                    tr {
                        td.whole { (node.node) } td class={ "whole " (class(node.verdict)) } { (node.verdict) }
                        td.number { @for one in &node.rates { div title=(one.workload) { (rate(one)) } } }
                        td { @for reason in &node.reasons { div { (reason) } } }
                    }
                }
            } }
            h2 { "What could not be checked" }
            ol {
                @for what in not_checked(cluster, usize::MAX).iter().chain(&cluster.left_out).chain(&cluster.doubts) { li { (what) } }
                li { "Whatever these runs did not use, such as disks, or the network where nodes ran alone." }
                @if cluster.min.is_none() { li { "A slowness that most nodes share, since no minimum was given." } }
            }
            (method(cluster))
            (inventory(cluster))
            h2 { "Runs" }
            table.small { @for node in &cluster.nodes { tr { td.whole { (node.node) } td { (node.runs.join(", ")) } } } }
            h2 { "Signatures" }
            table.signatures {
                tr { th {} th { "Name" } th { "Date" } th { "Signature" } }
                @for party in ["For the supplier", "For the customer"] { tr { th { (party) } td {} td {} td {} } }
            }
        }
    };
    report::page("Cluster acceptance", "", body)
}
