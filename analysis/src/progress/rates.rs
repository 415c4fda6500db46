//! From the rates that a source gives to those that follow from them.

use super::interval::{STEPS, Slot};
use super::statistics::Estimate;
use std::collections::BTreeMap;
use trainmeter_proto::Scope::{Device, Job, Process};
use trainmeter_proto::Unit::{SamplesPerS, TflopPerS, TokensPerS};

pub type Rates = BTreeMap<Slot, Estimate>;

/// What is known of the job's shape.
#[derive(Default)]
pub struct Shape {
    pub samples_per_step: Option<f64>,
    pub tokens_per_step: Option<f64>,
    pub sequence_length: Option<f64>,
    pub world_size: Option<f64>,
    pub processes: Option<f64>,
}

pub fn complete(mut rates: Rates, shape: &Shape) -> Rates {
    for unit in [SamplesPerS, TokensPerS] {
        // With an unknown number of processes, the usual one has one device.
        if let Some(rate) = rates.remove(&(unit, Process)) {
            let (scope, factor) = shape.processes.map_or((Device, 1.0), |processes| (Job, processes));
            rates.entry((unit, scope)).or_insert(rate.times(factor));
        }
    }
    // In each, the second rate is the first times the factor.
    let relations = [
        ((SamplesPerS, Device), (SamplesPerS, Job), shape.world_size),
        ((TokensPerS, Device), (TokensPerS, Job), shape.world_size),
        ((TflopPerS, Device), (TflopPerS, Job), shape.world_size),
        (STEPS, (SamplesPerS, Job), shape.samples_per_step),
        (STEPS, (TokensPerS, Job), shape.tokens_per_step),
        ((SamplesPerS, Job), (TokensPerS, Job), shape.sequence_length),
        ((SamplesPerS, Device), (TokensPerS, Device), shape.sequence_length),
    ];
    let next = |rates: &Rates| {
        relations.iter().find_map(|&(from, to, factor)| match (rates.get(&from), rates.get(&to)) {
            (Some(rate), None) => Some((to, rate.times(factor?))),
            (None, Some(rate)) => Some((from, rate.times(1.0 / factor?))),
            _ => None,
        })
    };
    while let Some((slot, rate)) = next(&rates) {
        rates.insert(slot, rate);
    }
    rates
}

#[cfg(test)]
mod tests {
    use super::*;

    fn completed(slot: Slot, rate: f64, shape: &Shape) -> Vec<(Slot, f64)> {
        let rates = complete([(slot, Estimate { rate, margin: None })].into(), shape);
        rates.into_iter().map(|(slot, estimate)| (slot, estimate.rate)).collect()
    }

    #[test]
    fn a_devices_rate_becomes_the_jobs_only_with_the_world_size() {
        let mut shape = Shape { tokens_per_step: Some(400.0), ..Shape::default() };
        let device = (TokensPerS, Device);
        assert_eq!(completed(device, 100.0, &shape), [(device, 100.0)]);
        shape.world_size = Some(8.0);
        assert_eq!(
            completed(device, 100.0, &shape),
            [(STEPS, 2.0), ((TokensPerS, Job), 800.0), (device, 100.0)]
        );
    }
}
