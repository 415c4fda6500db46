//! What a GPU can physically read. Drivers now and then answer with garbage, and one such value would spoil a
//! mean or a peak.

use trainmeter_model::columns;
use trainmeter_proto::Gpu;
use trainmeter_proto::Metric::{self, *};
use trainmeter_proto::samples::{PLACES, Readings, place, places};

/// No board draws this much.
const MOST_POWER_MW: i64 = 5_000_000;

/// A board overshoots its limit for moments, and the limit may have been raised since it was read.
pub fn most_power_mw(gpu: &Gpu) -> i64 {
    gpu.power_limit_mw
        .filter(|&limit| limit > 0)
        .map_or(MOST_POWER_MW, |limit| (4 * i64::from(limit)).min(MOST_POWER_MW))
}

/// The least and the most on any board.
const fn of_any_gpu(metric: Metric) -> (i64, i64) {
    match metric {
        GpuUtilizationPct | GpuMemoryBusyPct => (0, 100),
        GpuSmActivePpm | GpuSmOccupancyPpm | GpuTensorActivePpm | GpuDramActivePpm => (0, 1_050_000),
        GpuTemperatureC | GpuMemoryTemperatureC => (1, 150),
        GpuPowerMw | GpuPowerLimitMw => (1, MOST_POWER_MW),
        GpuMemoryClockMhz => (0, 50_000),
        GpuMemoryUsedBytes => (0, 1 << 44),
        GpuPcieGeneration => (1, 10),
        GpuPcieWidth => (1, 32),
        GpuNvlinksUp => (0, 128),
        GpuRemapPending | GpuRemapFailed => (0, 1),
        GpuPcieTxBytesPerS | GpuPcieRxBytesPerS => (0, 1 << 40),
        // All 32 bits set is a driver's way of saying that it has no value.
        GpuEccCorrected
        | GpuEccUncorrected
        | GpuPcieReplays
        | GpuRemappedRowsCorrectable
        | GpuRemappedRowsUncorrectable => (0, u32::MAX as i64 - 1),
        _ => (0, i64::MAX),
    }
}

/// By place. A metric that is newer than this program can have any value.
const BOUNDS: [(i64, i64); PLACES] = {
    let (mut bounds, mut rest) = ([(i64::MIN, i64::MAX); PLACES], columns::GPU.as_slice());
    while let [column, others @ ..] = rest {
        (bounds[place(column.metric)], rest) = (of_any_gpu(column.metric), others);
    }
    bounds
};

/// A bit at the place of each reading that this GPU cannot have.
pub fn impossible(readings: &Readings, gpu: &Gpu) -> u64 {
    let is_outside = |&place: &usize| !(BOUNDS[place].0..=BOUNDS[place].1).contains(&readings.values[place]);
    // A branch that is never taken costs less here than a shift for each reading.
    let of_any = places(readings.present).filter(is_outside).fold(0, |bits, place| bits | cold_bit(place));
    let own_limits = [
        (GpuPowerMw, most_power_mw(gpu)),
        (
            GpuSmClockMhz,
            gpu.sm_clock_max_mhz.filter(|&most| most > 0).map_or(10_000, |most| 2 * i64::from(most)),
        ),
        (
            GpuMemoryUsedBytes,
            gpu.memory_total_bytes.filter(|&total| total > 0).unwrap_or(u64::MAX).min(1 << 44) as i64,
        ),
    ];
    let is_above = |(metric, most)| u64::from(readings.get(metric) > Some(most)) << place(metric);
    own_limits.into_iter().map(is_above).fold(of_any, |bits, bit| bits | bit)
}

#[cold]
#[inline(never)]
fn cold_bit(place: usize) -> u64 {
    1 << place
}
