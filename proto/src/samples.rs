//! Short cuts for samples, which are nearly all that a collector receives.

use crate::varint::{take_shortest, unzigzag};
use crate::{Metric, Record, Sample};

/// The keys of `gpu_sample`, `host_sample` and `rdma_sample` in a payload.
const SAMPLES: [u8; 3] = [9 << 3 | 2, 10 << 3 | 2, 11 << 3 | 2];
// The keys of a sample's fields.
const SUBJECT: u8 = 1 << 3 | 2;
const METRICS: u8 = 2 << 3 | 2;
pub const VALUES: u8 = 3 << 3 | 2;

/// The key and the content of the next field, if it has a length and is written as prost would write it.
#[inline]
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let key = *bytes.split_off_first().filter(|key| *key & 0x87 == 2)?;
    let length = take_shortest(bytes)?;
    Some((key, bytes.split_off(..usize::try_from(length).ok()?)?))
}

/// Of a payload that is a sample and ends with its values: the sample's bytes before them, and theirs.
#[inline]
pub fn take_apart(mut payload: &[u8]) -> Option<(&[u8], &[u8])> {
    let (_, sample) =
        take_field(&mut payload).filter(|(key, _)| SAMPLES.contains(key) && payload.is_empty())?;
    let mut rest = sample;
    loop {
        let opening = &sample[..sample.len() - rest.len()];
        if let (VALUES, values) = take_field(&mut rest)?
            && rest.is_empty()
        {
            return Some((opening, values));
        }
    }
}

/// A sample's values, each at the place that its metric's number gives it. A GPU's and a host's share the places.
#[derive(Clone)]
pub struct Readings {
    /// A bit for each place that has a value.
    pub present: u64,
    pub values: [i64; PLACES],
}

pub const PLACES: usize = 64;

pub const fn place(metric: Metric) -> usize {
    metric as usize % PLACES
}

/// The places of the bits that are set, from the lowest.
#[inline]
pub fn places(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (bits != 0).then(|| bits.trailing_zeros() as usize % PLACES);
        bits &= bits.wrapping_sub(1);
        place
    })
}

impl Default for Readings {
    fn default() -> Self {
        Self { present: 0, values: [0; PLACES] }
    }
}

impl Readings {
    pub fn of_gpu(sample: &Sample) -> Self {
        Self::of(sample, |metric| (metric as usize) < PLACES)
    }

    pub fn of_host(sample: &Sample) -> Self {
        Self::of(sample, |metric| metric as usize / PLACES == 1)
    }

    fn of(sample: &Sample, belongs: impl Fn(Metric) -> bool) -> Self {
        let mut readings = Self::default();
        for (metric, value) in sample.readings().filter(|&(metric, _)| belongs(metric)) {
            readings.set(metric, readings.get(metric).unwrap_or(value));
        }
        readings
    }

    #[inline]
    pub fn get(&self, metric: Metric) -> Option<i64> {
        (self.present >> place(metric) & 1 == 1).then_some(self.values[place(metric)])
    }

    pub fn set(&mut self, metric: Metric, value: i64) {
        (self.present, self.values[place(metric)]) = (self.present | 1 << place(metric), value);
    }
}

impl Record {
    /// If it is a GPU's sample as agents write them, reads it and returns the GPU's UUID. For any other
    /// record, [`Record::kind`] is needed.
    #[inline]
    pub fn read_gpu_sample(&self, readings: &mut Readings) -> Option<&str> {
        let (mut opening, mut values) =
            take_apart(&self.payload).filter(|_| self.payload[0] == SAMPLES[0])?;
        let ((SUBJECT, subject), (METRICS, metrics), []) =
            (take_field(&mut opening)?, take_field(&mut opening)?, opening)
        else {
            return None;
        };
        let mut present = 0_u64;
        for &metric in metrics {
            *readings.values.get_mut(usize::from(metric))? = unzigzag(take_shortest(&mut values)?);
            present |= 1 << metric;
        }
        readings.present = present;
        let is_usual = values.is_empty() && present.count_ones() as usize == metrics.len();
        str::from_utf8(subject).ok().filter(|_| is_usual)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;

    #[test]
    fn the_short_cut_reads_any_payload_as_prost_does() {
        let (mut rng, mut readings, mut usual) = (fastrand::Rng::with_seed(1), Readings::default(), 0);
        for _ in 0..20_000 {
            let values = Vec::from_iter((0..rng.usize(..9)).map(|_| rng.i64(..) >> rng.u32(..64)));
            let metrics = values.iter().map(|_| rng.i32(..) >> rng.u32(23..32) & 0x4f).collect();
            let mut payload =
                Kind::GpuSample(Sample { subject: "é".repeat(rng.usize(..70)), metrics, values })
                    .into_payload_bytes();
            if rng.bool() {
                let at = rng.usize(..payload.len());
                payload[at] = *rng.choice(&[0, 0x80, VALUES, rng.clone().u8(..)]).unwrap();
            }
            let record = Record { payload: payload.into(), ..Record::default() };
            let Some(uuid) = record.read_gpu_sample(&mut readings) else { continue };
            let Some(Kind::GpuSample(sample)) = record.kind() else { panic!("{record:?}") };
            assert_eq!(uuid, sample.subject);
            for metric in (0..PLACES as i32).filter_map(|number| Metric::try_from(number).ok()) {
                assert_eq!(readings.get(metric), Readings::of_gpu(&sample).get(metric));
            }
            usual += 1;
        }
        assert!(usual > 500, "{usual}");
    }
}
