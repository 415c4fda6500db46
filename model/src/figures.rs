//! The figures that a result gives for each GPU and each host.

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use std::borrow::Cow;
use std::str::FromStr;
use trainmeter_proto::Metric;

/// How a figure of the result is made from a metric's readings.
#[derive(Clone, Copy)]
pub enum Aggregate {
    Mean,
    Min,
    Max,
    Last,
    /// How much a counter grew. After a fall, it grew from zero.
    Rise,
}

/// An enum whose variants are keys of the result, in snake case. Most are an aggregate of one metric.
macro_rules! figures {
    ($name:ident { $($figure:ident $(= $how:ident($metric:ident))?,)* }) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString, strum::IntoStaticStr)]
        #[strum(serialize_all = "snake_case")]
        pub enum $name { $($figure),* }

        impl $name {
            pub const SAMPLED: &[(Self, Metric, Aggregate)] =
                &[$($((Self::$figure, Metric::$metric, Aggregate::$how),)?)*];
        }
    };
}

figures! {
    GpuFigure {
        Index, Shared, ReadingsLeftOut,
        PciAddress, Serial, DriverVersion, CudaVersion, MemoryTotalBytes, PowerLimitW, SmClockMaxMhz,
        PcieGenerationMax, PcieWidthMax, Nvlinks, MigParentUuid, BoardPowerWMean, BoardPowerWMax,
        EnergyJ, EnergySource, EnergyCounterResets,
        UtilizationPctMean = Mean(GpuUtilizationPct),
        SmActivePctMean = Mean(GpuSmActivePpm),
        TensorActivePctMean = Mean(GpuTensorActivePpm),
        DramActivePctMean = Mean(GpuDramActivePpm),
        MemoryUsedBytesMax = Max(GpuMemoryUsedBytes),
        PowerWMean = Mean(GpuPowerMw),
        PowerWMax = Max(GpuPowerMw),
        SmClockMhzMean = Mean(GpuSmClockMhz),
        MemoryClockMhzMean = Mean(GpuMemoryClockMhz),
        TemperatureCMax = Max(GpuTemperatureC),
        MemoryTemperatureCMax = Max(GpuMemoryTemperatureC),
        ThrottlePowerCapS = Rise(GpuThrottlePowerCapNs),
        ThrottleSyncBoostS = Rise(GpuThrottleSyncBoostNs),
        ThrottleSwThermalS = Rise(GpuThrottleSwThermalNs),
        ThrottleHwThermalS = Rise(GpuThrottleHwThermalNs),
        ThrottlePowerBrakeS = Rise(GpuThrottlePowerBrakeNs),
        EccCorrected = Rise(GpuEccCorrected),
        EccUncorrected = Rise(GpuEccUncorrected),
        RemappedRowsCorrectable = Last(GpuRemappedRowsCorrectable),
        RemappedRowsUncorrectable = Last(GpuRemappedRowsUncorrectable),
        RemapPending = Max(GpuRemapPending),
        RemapFailed = Max(GpuRemapFailed),
        // An idle GPU lowers its link, so the highest reading is the one that it worked with.
        PcieGeneration = Max(GpuPcieGeneration),
        PcieWidth = Max(GpuPcieWidth),
        PcieReplays = Rise(GpuPcieReplays),
        PcieTxBytesPerSMean = Mean(GpuPcieTxBytesPerS),
        PcieRxBytesPerSMean = Mean(GpuPcieRxBytesPerS),
        NvlinkTxBytes = Rise(GpuNvlinkTxBytes),
        NvlinkRxBytes = Rise(GpuNvlinkRxBytes),
        NvlinksUpMin = Min(GpuNvlinksUp),
        NvlinksUpMax = Max(GpuNvlinksUp),
    }
}

figures! {
    HostFigure {
        CpuCoresMean,
        CpuS = Max(HostCpuNs),
        CpuLimitCores = Last(HostCpuLimitMillicores),
        CpuPeriods = Rise(HostCpuPeriods),
        CpuThrottledPeriods = Rise(HostCpuThrottledPeriods),
        CpuThrottledS = Rise(HostCpuThrottledNs),
        RssBytesMax = Max(HostRssBytes),
        MemoryUsedBytesMax = Max(HostMemoryUsedBytes),
        MemoryLimitBytes = Last(HostMemoryLimitBytes),
        OomKills = Rise(HostOomKills),
        DiskReadBytes = Max(HostDiskReadBytes),
        DiskWrittenBytes = Max(HostDiskWrittenBytes),
        NetworkRxBytes = Rise(HostNetworkRxBytes),
        NetworkTxBytes = Rise(HostNetworkTxBytes),
        NetworkErrors = Rise(HostNetworkErrors),
        ShmUsedBytesMax = Max(HostShmUsedBytes),
        ShmSizeBytes = Last(HostShmSizeBytes),
        RdmaRxBytes = Rise(RdmaRxBytes),
        RdmaTxBytes = Rise(RdmaTxBytes),
        RdmaErrors = Rise(RdmaErrors),
        RdmaLinkDowns = Rise(RdmaLinkDowns),
    }
}

/// A JSON object in the order of its keys' arrival. It takes a tenth of the memory of a map,
/// which matters in a run with thousands of GPUs.
#[derive(Debug, Clone)]
pub struct Figures<Key>(Vec<Figure<Key>>);

#[derive(Debug, Clone)]
enum Figure<Key> {
    Null(Key),
    Whole(Key, i64),
    Real(Key, f64),
    Other(Key, Box<Value>),
    /// Of a later version.
    Unknown(Box<(String, Value)>),
}

impl<Key> Figure<Key> {
    fn new(key: Key, value: Value) -> Self {
        match (value.as_i64(), value.as_f64()) {
            _ if value.is_null() => Self::Null(key),
            (Some(whole), _) => Self::Whole(key, whole),
            (_, Some(real)) if value.is_f64() => Self::Real(key, real),
            _ => Self::Other(key, value.into()),
        }
    }
}

impl<Key: Copy + Into<&'static str>> Figure<Key> {
    fn entry(&self) -> (&str, Cow<'_, Value>) {
        match *self {
            Self::Null(key) => (key.into(), Cow::Owned(Value::Null)),
            Self::Whole(key, whole) => (key.into(), Cow::Owned(whole.into())),
            Self::Real(key, real) => (key.into(), Cow::Owned(real.into())),
            Self::Other(key, ref value) => (key.into(), Cow::Borrowed(value)),
            Self::Unknown(ref entry) => (&entry.0, Cow::Borrowed(&entry.1)),
        }
    }
}

impl<Key: Copy + PartialEq + Into<&'static str>> Figures<Key> {
    /// Null if there is none.
    pub fn get(&self, key: Key) -> Value {
        let is_it = |figure: &&Figure<Key>| matches!(figure, Figure::Whole(own, _) | Figure::Real(own, _) | Figure::Other(own, _) if *own == key);
        self.0.iter().find(is_it).map_or(Value::Null, |figure| figure.entry().1.into_owned())
    }

    pub fn number(&self, key: Key) -> Option<f64> {
        self.0.iter().find_map(|figure| match *figure {
            Figure::Whole(own, whole) if own == key => Some(whole as f64),
            Figure::Real(own, real) if own == key => Some(real),
            Figure::Other(own, ref value) if own == key => value.as_f64(),
            _ => None,
        })
    }
}

impl<Key> Default for Figures<Key> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Key> FromIterator<(Key, Value)> for Figures<Key> {
    fn from_iter<Pairs: IntoIterator<Item = (Key, Value)>>(pairs: Pairs) -> Self {
        // Collecting would reuse the larger memory of `pairs`, and shrinking that leaves the heap full of holes.
        let pairs = pairs.into_iter();
        let mut figures = Vec::with_capacity(pairs.size_hint().0);
        figures.extend(pairs.map(|(key, value)| Figure::new(key, value)));
        Self(figures)
    }
}

impl<'de, Key: FromStr> Deserialize<'de> for Figures<Key> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de, Key: FromStr> Visitor<'de> for Figures<Key> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Self, Map::Error> {
        let mut figures = Vec::new();
        while let Some((name, value)) = map.next_entry::<String, Value>()? {
            figures.push(match name.parse() {
                Ok(key) => Figure::new(key, value),
                Err(_) => Figure::Unknown((name, value).into()),
            });
        }
        figures.shrink_to_fit();
        Ok(Self(figures))
    }
}

impl<Key: Copy + Into<&'static str>> Serialize for Figures<Key> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(Figure::entry))
    }
}

#[cfg(test)]
mod tests {
    use crate::GpuResult;

    #[test]
    fn a_gpu_is_written_as_it_was_read() {
        let text = r#"{"uuid":"a","name":null,"node":"n","xids":[],"z":1,"b":null,"energy_j":2.0,"v":"5.1","later":[{}]}"#;
        let gpu: GpuResult = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_string(&gpu).unwrap(), text);
        assert_eq!(gpu.figures.number(super::GpuFigure::EnergyJ), Some(2.0));
    }
}
