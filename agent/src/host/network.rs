//! Traffic of the network namespace.

use std::ffi::OsString;
use std::path::Path;
use sysinfo::{NetworkData, Networks};
use trainmeter_proto::{Metric, Sample};

pub struct Network {
    interfaces: Option<Networks>,
    counted: Vec<OsString>,
}

impl Network {
    pub fn new() -> Self {
        let interfaces = Networks::new_with_refreshed_list().ok();
        let names = interfaces.iter().flat_map(|interfaces| interfaces.keys());
        let mut counted: Vec<OsString> = names.filter(|name| *name != "lo").cloned().collect();
        // Bonds, bridges and VLANs carry the same bytes again. A pod's own `eth0` is virtual too.
        let is_physical = |name: &OsString| Path::new("/sys/class/net").join(name).join("device").exists();
        if counted.iter().any(is_physical) {
            counted.retain(|name| is_physical(name) || name == "eth0");
        }
        Self { interfaces, counted }
    }

    pub fn read(&mut self, sample: &mut Sample) {
        let Some(interfaces) = self.interfaces.as_mut().filter(|_| !self.counted.is_empty()) else {
            return;
        };
        // An interface that goes away keeps its last counts, so the sums never fall.
        interfaces.refresh(false);
        let sum = |count: fn(&NetworkData) -> u64| {
            let counted = self.counted.iter().filter_map(|name| interfaces.get(name));
            counted.map(count).sum::<u64>() as i64
        };
        sample.add(Metric::HostNetworkRxBytes, sum(NetworkData::total_received));
        sample.add(Metric::HostNetworkTxBytes, sum(NetworkData::total_transmitted));
        let errors = sum(|data| data.total_errors_on_received() + data.total_errors_on_transmitted());
        sample.add(Metric::HostNetworkErrors, errors);
    }
}
