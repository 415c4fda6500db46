//! Which of a table's rows is the best, and which nodes are the slowest.

use super::{TableRow, mean};
use crate::compare::ASSUMED_SPREAD;
use trainmeter_model::RateUnit;
use trainmeter_model::matrix::sets_the_work;

/// Healthy GPUs differ by a few percent.
const OUTLIER_SHARE: f64 = 0.05;
/// Student's t at 97.5%, for 1 to 10 degrees of freedom.
const T_QUANTILES: [f64; 10] = [12.71, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];
const Z_QUANTILE: f64 = 1.96;

/// The variance of a row's repeats, as a share of its mean.
fn variance(row: &TableRow) -> Option<f64> {
    Some((row.standard_deviation? / row.mean?).powi(2))
}

/// Returns a note if none can be named.
pub fn mark_the_best(rows: &mut [TableRow]) -> Option<String> {
    let rated = Vec::from_iter(rows.iter().filter(|row| row.mean.is_some() && row.nodes.is_empty()));
    let first = *rated.first().filter(|_| rows.len() > 1)?;
    if !rated.iter().all(|row| row.has_rate_like(first)) {
        return Some("the rows have no rate in common, so none is marked as the best".into());
    }
    let varies =
        |key: &&String| rated.iter().any(|row| row.parameters.get(*key) != first.parameters.get(*key));
    if first.unit == Some(RateUnit::Steps)
        && let Some(key) = first.parameters.keys().filter(varies).find(|key| sets_the_work(key))
    {
        return Some(format!(
            "none is marked as the best, since steps of different {key} differ in their work; give --samples-per-step or --tokens-per-step"
        ));
    }
    let freedom: usize = rated.iter().map(|row| row.rates.len() - 1).sum();
    let squares: f64 =
        rated.iter().filter_map(|row| Some(variance(row)? * (row.rates.len() - 1) as f64)).sum();
    let (quantile, pooled) = match freedom {
        0 => (Z_QUANTILE, ASSUMED_SPREAD.powi(2)),
        _ => (
            T_QUANTILES.get(freedom - 1).copied().unwrap_or(Z_QUANTILE + 2.6 / freedom as f64),
            squares / freedom as f64,
        ),
    };
    // Repeats may agree by luck, and one setting may be noisier than the others.
    let variance_of_mean = |row: &TableRow| {
        let within = mean(row.rates.iter().map(|(_, error)| error.powi(2))).unwrap_or(0.0);
        pooled.max(within).max(variance(row).unwrap_or(0.0)) / row.rates.len() as f64
    };
    let rate = |row: &TableRow| row.whole_rate().unwrap_or(0.0);
    let best = (0..rows.len()).rev().max_by(|&a, &b| rate(&rows[a]).total_cmp(&rate(&rows[b])))?;
    let (best_rate, best_variance) = (rate(&rows[best]), variance_of_mean(&rows[best]));
    for (index, row) in rows.iter_mut().enumerate().filter(|(_, row)| row.mean.is_some()) {
        let margin = quantile * (best_variance + variance_of_mean(row)).sqrt();
        (row.is_best, row.is_tied) = (index == best, index != best && (best_rate / rate(row)).ln() <= margin);
    }
    None
}

/// Within each cell of the matrix, those that failed come first, and then the slowest.
pub fn rank_nodes(rows: &mut [TableRow]) {
    for cell in rows.chunk_by_mut(|a, b| !a.nodes.is_empty() && a.parameters == b.parameters) {
        cell.sort_by(|a, b| a.mean.unwrap_or(0.0).total_cmp(&b.mean.unwrap_or(0.0)));
        let Some(fastest) = cell.last() else { continue };
        let alike = Vec::from_iter(cell.iter().map(|row| row.mean.filter(|_| row.has_rate_like(fastest))));
        let means = Vec::from_iter(alike.iter().flatten());
        if means.len() > 1 {
            let median = (means[(means.len() - 1) / 2] + means[means.len() / 2]) / 2.0;
            for (row, mean) in cell.iter_mut().zip(&alike) {
                row.against_median = mean.map(|mean| mean / median - 1.0);
                row.is_outlier = row.against_median.is_some_and(|share| share < -OUTLIER_SHARE);
            }
        }
    }
}
