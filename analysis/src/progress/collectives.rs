//! nccl-tests: a sweep over message sizes, not a series in time.

use trainmeter_model::{CollectiveResult, CollectiveTiming};
use trainmeter_proto::Collective;

/// The best out-of-place bus bandwidth, which unlike the average does not depend on the sweep.
pub fn peak_gb_per_s(rows: &[Collective]) -> Option<f64> {
    let rates = rows.iter().filter_map(|row| Some(row.out_of_place?.bus_gb_per_s));
    rates.filter(|rate| rate.is_finite()).max_by(f64::total_cmp)
}

pub fn table(rows: &[Collective]) -> Vec<CollectiveResult> {
    let timing = |timing: trainmeter_proto::CollectiveTiming| CollectiveTiming {
        time_us: timing.time_us,
        algbw_gb_per_s: timing.algorithm_gb_per_s,
        busbw_gb_per_s: timing.bus_gb_per_s,
        wrong: timing.wrong,
    };
    let is_finite = |timing: &CollectiveTiming| {
        (timing.time_us + timing.algbw_gb_per_s + timing.busbw_gb_per_s).is_finite()
    };
    let result = |row: &Collective| CollectiveResult {
        size_bytes: row.size_bytes,
        data_type: row.data_type.clone(),
        operation: row.operation.clone(),
        out_of_place: row.out_of_place.map(timing).filter(is_finite),
        in_place: row.in_place.map(timing).filter(is_finite),
    };
    rows.iter().map(result).collect()
}
