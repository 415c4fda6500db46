//! Every combination of some values, on some nodes and several times over. `sweep` and `submit` both run one.

use indexmap::IndexMap;

/// Labels of each run. A series is resumed by the first two.
pub const SERIES_LABEL: &str = "series";
pub const CASE_LABEL: &str = "case";
pub const REPEAT_LABEL: &str = "repeat";
/// The nodes that the run was given, with blanks between them.
pub const NODES_LABEL: &str = "nodes";
const MOST_CASES: usize = 10_000;

pub type Matrix = IndexMap<String, Vec<String>>;
/// A value for each of the matrix's names.
pub type Cell = Vec<(String, String)>;

/// One run of a series.
#[derive(Clone)]
pub struct Case {
    pub cell: Cell,
    /// None if it may run anywhere.
    pub nodes: Vec<String>,
    /// From 1.
    pub repeat: u32,
}

impl Case {
    /// What tells it from the other cases, for a person.
    pub fn labels(&self, repeats: u32) -> Cell {
        let nodes = (!self.nodes.is_empty()).then(|| (NODES_LABEL.into(), self.nodes.join(" ")));
        let repeat = (repeats > 1).then(|| (REPEAT_LABEL.into(), self.repeat.to_string()));
        self.cell.iter().cloned().chain(nodes).chain(repeat).collect()
    }
}

pub fn check_size(matrix: &Matrix, repeats: u32) -> Result<(), String> {
    let count =
        matrix.values().map(|values| values.len().max(1)).fold(repeats as usize, usize::saturating_mul);
    if count > MOST_CASES { Err(format!("that is more than {MOST_CASES} jobs")) } else { Ok(()) }
}

/// What is wrong with one of a matrix's names and its values.
pub fn check_parameter(name: &str, values: &[String], has_nodes: bool) -> Result<(), String> {
    if ["job", REPEAT_LABEL, SERIES_LABEL, CASE_LABEL].contains(&name) || (has_nodes && name == NODES_LABEL) {
        Err(format!("the name `{name}` is taken; choose another"))
    } else if std::collections::HashSet::<_>::from_iter(values).len() < values.len() {
        Err(format!("`{name}` has a value twice; `repeats` runs a job several times"))
    } else {
        Ok(())
    }
}

pub fn cells(matrix: &Matrix) -> Vec<Cell> {
    // A list that is wrong has been told; the rest of its file is still to be checked.
    let stand_in = &vec!["1".to_owned()];
    matrix.iter().fold(vec![Vec::new()], |cells, (name, values)| {
        let values = if values.is_empty() { stand_in } else { values };
        let extended = |cell: Cell| {
            values.iter().map(move |value| [&cell[..], &[(name.clone(), value.clone())]].concat())
        };
        cells.into_iter().flat_map(extended).collect()
    })
}

/// Repeats are outermost, so that a drift of the machines touches every cell alike.
pub fn cases(matrix: &Matrix, groups: &[Vec<String>], repeats: u32) -> Vec<Case> {
    let (cells, mut cases) = (cells(matrix), Vec::new());
    for (repeat, cell) in (1..=repeats).flat_map(|repeat| cells.iter().map(move |cell| (repeat, cell))) {
        cases.extend(groups.iter().map(|nodes| Case { cell: cell.clone(), nodes: nodes.clone(), repeat }));
    }
    cases
}

/// Each node with both its neighbours in a ring, since one slow pair cannot tell which of its nodes is at fault.
/// Pairs that can run side by side come together.
pub fn pairs(nodes: &[String]) -> Vec<Vec<String>> {
    let count = if nodes.len() > 2 { nodes.len() } else { nodes.len() / 2 };
    let firsts = (0..count).step_by(2).chain((1..count).step_by(2));
    firsts.map(|first| vec![nodes[first].clone(), nodes[(first + 1) % nodes.len()].clone()]).collect()
}

/// Whether a parameter of this name is likely to change the work of a step.
pub fn sets_the_work(name: &str) -> bool {
    const WORDS: [&str; 9] = ["bs", "bsz", "mbs", "gbs", "seq", "seqlen", "accum", "accumulation", "gas"];
    let name = name.to_lowercase();
    name.contains("batch") || name.split(|c: char| !c.is_alphabetic()).any(|word| WORDS.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_has_two_partners_if_there_are_that_many() {
        let ring = |count: usize| {
            let nodes = Vec::from_iter((1..=count).map(|number| number.to_string()));
            Vec::from_iter(pairs(&nodes).iter().map(|pair| pair.concat())).join(" ")
        };
        assert_eq!([1, 2, 3, 4].map(ring), ["", "12", "12 31 23", "12 34 23 41"]);
    }
}
