//! Speed-up and scaling efficiency, where rows differ in their GPUs or ranks.

use super::TableRow;
use std::collections::{BTreeSet, HashMap};
use trainmeter_model::text::tidy;
use trainmeter_model::{RateScope, RateUnit};

/// A parameter of such a name gives the size, where nothing has shown it.
const SIZES: [&str; 7] = ["gpus", "ranks", "nproc", "nproc_per_node", "np", "world_size", "nodes"];

/// Each row's GPUs, or else its ranks, if they vary.
fn sizes(rows: &[TableRow]) -> Option<Vec<Option<u64>>> {
    let seen = [|row: &TableRow| row.gpus, |row: &TableRow| row.ranks]
        .map(|size| Vec::from_iter(rows.iter().map(size)));
    let said = SIZES.map(|key| {
        Vec::from_iter(rows.iter().map(|row| row.parameters.get(key)?.parse().ok().filter(|size| *size > 0)))
    });
    let is_whole = |sizes: &Vec<Option<u64>>| {
        rows.iter().zip(sizes).all(|(row, size)| row.mean.is_none() || size.is_some())
    };
    seen.into_iter()
        .chain(said)
        .filter(is_whole)
        .find(|sizes| BTreeSet::from_iter(sizes.iter().flatten()).len() > 1)
}

/// What a row is but for these parameters.
fn apart_from<'a>(row: &'a TableRow, keys: &[&String]) -> (Vec<&'a String>, &'a [String]) {
    (
        row.parameters.iter().filter(|(key, _)| !keys.contains(key)).map(|(_, value)| value).collect(),
        &row.nodes,
    )
}

/// Returns a note if the rate is not one that can scale.
pub fn add(rows: &mut [TableRow]) -> Option<String> {
    let sizes = sizes(rows)?;
    let sized = || rows.iter().zip(&sizes).filter_map(|(row, size)| Some((row, (*size)?)));
    let sets_the_size = |key: &&String| {
        let mut seen = HashMap::new();
        sized().any(|(row, size)| *seen.entry(apart_from(row, &[key])).or_insert(size) != size)
    };
    let keys = Vec::from_iter(rows[0].parameters.keys().filter(sets_the_size));
    let mut smallest = HashMap::new();
    for (row, size) in sized().filter(|(row, _)| row.mean.is_some()) {
        let known = smallest.entry(apart_from(row, &keys)).or_insert((row, size));
        *known = if size < known.1 { (row, size) } else { *known };
    }
    // Steps and bytes a second do not grow with the GPUs, even when scaling is perfect.
    let grows = |row: &TableRow| !matches!(row.unit, Some(RateUnit::Steps | RateUnit::Gigabytes));
    let scaled = |(row, size): (&TableRow, &Option<u64>)| {
        let (base, base_size) =
            *smallest.get(&apart_from(row, &keys)).filter(|(base, _)| row.has_rate_like(base))?;
        let (growth, ratio) = ((*size)? as f64 / base_size as f64, row.mean? / base.mean?);
        let speedup = if row.scope == Some(RateScope::Device) { ratio * growth } else { ratio };
        (grows(row) && !keys.is_empty()).then(|| (tidy(speedup), tidy(speedup / growth)))
    };
    let all = Vec::from_iter(rows.iter().zip(&sizes).map(scaled));
    rows.iter_mut().zip(all).for_each(|(row, scaled)| (row.speedup, row.scaling_efficiency) = scaled.unzip());
    let is_in_steps = rows.iter().any(|row| row.unit == Some(RateUnit::Steps));
    is_in_steps
        .then(|| "steps a second say nothing of scaling; give --samples-per-step or --tokens-per-step".into())
}
