//! The name and unit under which each raw metric is published.

use trainmeter_proto::Metric::{self, *};
use trainmeter_proto::samples::place;

pub struct Column {
    pub metric: Metric,
    pub name: &'static str,
    /// What the raw value is divided by. With 1, the column holds integers.
    pub divisor: f64,
}

const fn column(metric: Metric, name: &'static str, divisor: f64) -> Column {
    Column { metric, name, divisor }
}

const fn whole(metric: Metric, name: &'static str) -> Column {
    column(metric, name, 1.0)
}

/// Names that end in `_total` are counters: only their differences mean anything.
pub const GPU: [Column; 34] = [
    whole(GpuUtilizationPct, "utilization_pct"),
    whole(GpuMemoryBusyPct, "memory_busy_pct"),
    whole(GpuMemoryUsedBytes, "memory_used_bytes"),
    column(GpuPowerMw, "power_w", 1e3),
    column(GpuPowerLimitMw, "power_limit_w", 1e3),
    column(GpuEnergyMj, "energy_j_total", 1e3),
    whole(GpuSmClockMhz, "sm_clock_mhz"),
    whole(GpuMemoryClockMhz, "memory_clock_mhz"),
    whole(GpuTemperatureC, "temperature_c"),
    whole(GpuMemoryTemperatureC, "memory_temperature_c"),
    whole(GpuThrottleReasons, "throttle_reasons_mask"),
    column(GpuThrottlePowerCapNs, "throttle_power_cap_s_total", 1e9),
    column(GpuThrottleSyncBoostNs, "throttle_sync_boost_s_total", 1e9),
    column(GpuThrottleSwThermalNs, "throttle_sw_thermal_s_total", 1e9),
    column(GpuThrottleHwThermalNs, "throttle_hw_thermal_s_total", 1e9),
    column(GpuThrottlePowerBrakeNs, "throttle_power_brake_s_total", 1e9),
    whole(GpuEccCorrected, "ecc_corrected_total"),
    whole(GpuEccUncorrected, "ecc_uncorrected_total"),
    whole(GpuRemappedRowsCorrectable, "remapped_rows_correctable"),
    whole(GpuRemappedRowsUncorrectable, "remapped_rows_uncorrectable"),
    whole(GpuRemapPending, "remap_pending"),
    whole(GpuRemapFailed, "remap_failed"),
    whole(GpuPcieGeneration, "pcie_generation"),
    whole(GpuPcieWidth, "pcie_width"),
    whole(GpuPcieReplays, "pcie_replays_total"),
    whole(GpuPcieTxBytesPerS, "pcie_tx_bytes_per_s"),
    whole(GpuPcieRxBytesPerS, "pcie_rx_bytes_per_s"),
    whole(GpuNvlinkTxBytes, "nvlink_tx_bytes_total"),
    whole(GpuNvlinkRxBytes, "nvlink_rx_bytes_total"),
    whole(GpuNvlinksUp, "nvlinks_up"),
    column(GpuSmActivePpm, "sm_active_pct", 1e4),
    column(GpuSmOccupancyPpm, "sm_occupancy_pct", 1e4),
    column(GpuTensorActivePpm, "tensor_active_pct", 1e4),
    column(GpuDramActivePpm, "dram_active_pct", 1e4),
];

/// The `rdma_` columns are sums over the node's ports.
pub const HOST: [Column; 21] = [
    column(HostCpuNs, "cpu_s_total", 1e9),
    column(HostCpuLimitMillicores, "cpu_limit_cores", 1e3),
    whole(HostCpuPeriods, "cpu_periods_total"),
    whole(HostCpuThrottledPeriods, "cpu_throttled_periods_total"),
    column(HostCpuThrottledNs, "cpu_throttled_s_total", 1e9),
    whole(HostProcesses, "processes"),
    whole(HostRssBytes, "rss_bytes"),
    whole(HostMemoryUsedBytes, "memory_used_bytes"),
    whole(HostMemoryLimitBytes, "memory_limit_bytes"),
    whole(HostOomKills, "oom_kills_total"),
    whole(HostDiskReadBytes, "disk_read_bytes_total"),
    whole(HostDiskWrittenBytes, "disk_written_bytes_total"),
    whole(HostNetworkRxBytes, "network_rx_bytes_total"),
    whole(HostNetworkTxBytes, "network_tx_bytes_total"),
    whole(HostNetworkErrors, "network_errors_total"),
    whole(HostShmUsedBytes, "shm_used_bytes"),
    whole(HostShmSizeBytes, "shm_size_bytes"),
    whole(RdmaRxBytes, "rdma_rx_bytes_total"),
    whole(RdmaTxBytes, "rdma_tx_bytes_total"),
    whole(RdmaErrors, "rdma_errors_total"),
    whole(RdmaLinkDowns, "rdma_link_downs_total"),
];

/// A bit at the place of each counter.
pub const fn counters(mut columns: &[Column]) -> u64 {
    let mut bits = 0;
    while let [column, rest @ ..] = columns {
        let is_counter = matches!(column.name.as_bytes(), [.., b'_', b't', b'o', b't', b'a', b'l']);
        (bits, columns) = (bits | (is_counter as u64) << place(column.metric), rest);
    }
    bits
}

#[inline]
pub fn of(metric: Metric) -> &'static Column {
    // `GPU` is in the order of the metrics' numbers, so the search usually ends at once.
    let mut columns = GPU.get((metric as usize).wrapping_sub(1)).into_iter().chain(&HOST);
    columns.find(|column| column.metric == metric).expect("every metric has a column")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_metric_has_a_column() {
        let metrics = Vec::from_iter((1..1000).filter_map(|number| Metric::try_from(number).ok()));
        assert_eq!(metrics.len(), GPU.len() + HOST.len());
        assert!(metrics.into_iter().all(|metric| of(metric).metric == metric));
        for columns in [&GPU[..], &HOST] {
            let places =
                std::collections::BTreeSet::from_iter(columns.iter().map(|column| place(column.metric)));
            assert_eq!(places.len(), columns.len());
        }
    }
}
