//! How often `accept` fails a healthy node, and how often it finds a slow one.

use crate::throughput::{noisy, timed};
use crate::{gaussian, runs};
use fastrand::Rng;
use trainmeter_analysis::accept::{Criteria, Fitness, accept};
use trainmeter_model::RunResult;
use trainmeter_model::matrix::pairs;

/// Runs on one node differ by so much from chance alone.
const OF_A_RUN: f64 = 0.005;

fn on(nodes: &[String], speed: f64, rng: &mut Rng) -> RunResult {
    let speed = speed * (1.0 + OF_A_RUN * gaussian(rng));
    let labels = [("nodes".into(), nodes.join(" "))].into();
    RunResult { labels, ..timed(noisy(rng, 0.5, 0.03).take(60).map(|time| time / speed)) }
}

/// Of each node, by its number. A group is as slow as its slowest node.
fn verdicts(speeds: &[f64], in_pairs: bool, rng: &mut Rng) -> Vec<Fitness> {
    let names = Vec::from_iter((0..speeds.len()).map(|number| format!("n{number}")));
    let groups = if in_pairs { pairs(&names) } else { names.chunks(1).map(Vec::from).collect() };
    let speed = |name: &String| speeds[name[1..].parse::<usize>().unwrap()];
    let results = Vec::from_iter(
        groups.iter().map(|group| on(group, group.iter().map(speed).fold(9.0, f64::min), rng)),
    );
    let mut nodes = accept(&Vec::from_iter(&results), &Criteria::default()).unwrap().nodes;
    nodes.sort_by_key(|node| node.node[1..].parse::<usize>().unwrap());
    nodes.iter().map(|node| node.verdict).collect()
}

#[test]
fn healthy_nodes_pass_and_a_slow_one_fails() {
    let settings = [(1000, 0.01), (1000, 0.02), (16, 0.01), (16, 0.02)];
    for (in_pairs, (size, spread)) in
        [false, true].into_iter().flat_map(|in_pairs| settings.map(|one| (in_pairs, one)))
    {
        let (rng, mut healthy, mut slow) = (&mut Rng::with_seed(size), Vec::new(), Vec::new());
        for _ in 0..(runs(1) * 1000).div_ceil(size) {
            let mut speeds = Vec::from_iter((0..size).map(|_| 1.0 + spread * gaussian(rng)));
            healthy.extend(verdicts(&speeds, in_pairs, rng));
            speeds.iter_mut().step_by(16).for_each(|speed| *speed = 0.85);
            slow.extend(verdicts(&speeds, in_pairs, rng).into_iter().step_by(16));
        }
        let share = |all: &[Fitness], wanted| {
            100.0 * all.iter().filter(|one| **one == wanted).count() as f64 / all.len() as f64
        };
        let (accused, unchecked, caught) = (
            share(&healthy, Fitness::Fail),
            share(&healthy, Fitness::Unchecked),
            share(&slow, Fitness::Fail),
        );
        println!(
            "{size} nodes that differ by {spread}, in pairs {in_pairs}: healthy fail {accused:.2}%, unchecked {unchecked:.2}%; 15% slower fail {caught:.1}%, pass {:.1}%",
            share(&slow, Fitness::Pass)
        );
        assert!(accused <= if spread < 0.015 { 0.0 } else { 1.0 } && caught >= 90.0);
    }
}

#[test]
fn of_a_slow_pair_only_the_node_that_others_single_out_is_blamed() {
    let judged = |groups: &str| {
        let rng = &mut Rng::with_seed(1);
        let run = |group: &str| {
            let nodes = Vec::from_iter(group.chars().filter(char::is_ascii_alphabetic).map(String::from));
            on(&nodes, if group.ends_with('!') { 0.6 } else { 1.0 }, rng)
        };
        let results = Vec::from_iter(groups.split(' ').map(run));
        let mut nodes = accept(&Vec::from_iter(&results), &Criteria::default()).unwrap().nodes;
        nodes.sort_by_key(|node| node.node.clone());
        String::from_iter(nodes.iter().map(|node| ['.', '?', 'X'][node.verdict as usize]))
    };
    assert_eq!(judged("ab! cd ef"), "??....");
    assert_eq!(judged("ab! bc cd de"), "?....");
    assert_eq!(judged("ab! ca! bc"), "X..");
    assert_eq!(judged("ab! bc cd da"), "....", "both are good with others");
    assert_eq!(judged("ab! bc! cd! de! ef fg gh ha"), ".X?X....", "c has only slow partners");
    assert_eq!(judged("ab! ac! bc cd a b c d"), "X...", "alone it does not use the network");
    assert_eq!(judged("a"), "?");
}
