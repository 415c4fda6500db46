//! Ranks the sources, and takes each rate from the best one that has it.

use super::interval::{SLOTS, STEPS, Slot};
use super::measurement::Measurement;
use super::rates::{self, Rates, Shape};
use super::{Declarations, Progress, collectives};
use crate::attempt::Attempt;
use trainmeter_model::text::tidy;
use trainmeter_model::{INSIDE, NCCL_TESTS, RateScope, RateUnit, Throughput};
use trainmeter_proto::{FactKind, Scope, Unit};

/// Best first: what the job reports itself, then lines that time whole steps, then progress bars.
/// A source that is not listed comes after these and before plain tqdm bars.
const SOURCES: &[&str] = &[
    "events",
    "pattern",
    "megatron",
    "megatron_bridge",
    "nemo",
    "verl",
    "automodel",
    "olmo",
    "nanotron",
    "torchtune",
    "torchtitan",
    "maxtext",
    "tf_cnn_benchmarks",
    "horovod",
    "composer",
    "fairseq",
    "timm",
    "llm.c",
    "nanogpt",
    "paddle",
    "mmengine",
    "litgpt",
    "detectron2",
    "espnet",
    "metric_logger",
    "stable_baselines3",
    "dllogger",
    "mllog",
    INSIDE,
    "keras",
    "hf_trainer",
    "lightning",
    "deepspeed",
    "deepspeed_timer",
];

/// These are used only where no other source has a rate, or where the only other is a bar that has gone stale.
pub const LAST_RESORTS: [&str; 3] = ["mllog_counts", "general", "tensorboard"];

/// Every entry that `throughput` can have, the likeliest headline first.
pub static ENTRIES: [(Slot, RateUnit, RateScope); 8] = [
    ((Unit::TokensPerS, Scope::Job), RateUnit::Tokens, RateScope::Job),
    ((Unit::SamplesPerS, Scope::Job), RateUnit::Samples, RateScope::Job),
    ((Unit::TokensPerS, Scope::Device), RateUnit::Tokens, RateScope::Device),
    ((Unit::SamplesPerS, Scope::Device), RateUnit::Samples, RateScope::Device),
    (STEPS, RateUnit::Steps, RateScope::Job),
    ((Unit::TflopPerS, Scope::Device), RateUnit::Tflop, RateScope::Device),
    ((Unit::TflopPerS, Scope::Job), RateUnit::Tflop, RateScope::Job),
    ((Unit::GbPerS, Scope::Job), RateUnit::Gigabytes, RateScope::Job),
];

pub struct RateSource<'a> {
    pub name: &'a str,
    pub measurement: Option<Measurement<'a>>,
    pub rates: Rates,
}

impl RateSource<'_> {
    /// Its steps are not to be used. What the framework has reported stays.
    pub fn withdraw(&mut self) {
        (self.measurement, self.rates) = Default::default();
    }
}

pub fn rank(source: &str) -> usize {
    let last_resort = LAST_RESORTS.iter().position(|&known| known == source).map(|place| place + 2);
    let unlisted = SOURCES.len() + last_resort.unwrap_or(usize::from(source == "tqdm"));
    SOURCES.iter().position(|&known| known == source).unwrap_or(unlisted)
}

impl Progress {
    /// Sources that give a rate come first. Within each group they keep the order of `names`.
    pub(super) fn sources<'a>(
        &'a self,
        names: &[&'a str],
        attempts: &[Attempt],
        declared: &Declarations,
        world_size: Option<f64>,
    ) -> Vec<RateSource<'a>> {
        let mut sources: Vec<RateSource<'_>> = Vec::new();
        for &name in names {
            let tracks = self.tracks.iter().filter(|track| track.source == name).collect();
            let measurement = Measurement::choose(tracks, attempts, declared);
            let leader = sources.iter().find(|source| !source.rates.is_empty());
            let leader = leader.and_then(|source| source.measurement.as_ref());
            let trains =
                |measurement: &&Measurement<'_>| leader.is_none_or(|leader| measurement.runs_beside(leader));
            let rates = |measurement| self.rates(name, measurement, declared, world_size, leader.is_none());
            let rates = measurement.as_ref().filter(trains).map(rates).unwrap_or_default();
            sources.push(RateSource { name, measurement, rates });
        }
        sources.sort_by_key(|source| (source.rates.is_empty(), source.measurement.is_none()));
        sources
    }

    /// The user's flags describe the steps of the source that leads.
    fn rates(
        &self,
        name: &str,
        measurement: &Measurement<'_>,
        declared: &Declarations,
        world_size: Option<f64>,
        leads: bool,
    ) -> Rates {
        let mut rates: Rates =
            SLOTS.into_iter().filter_map(|slot| Some((slot, measurement.estimate(slot)?))).collect();
        if name == INSIDE {
            let rank = measurement.tracks.last().and_then(|track| track.summary.last.as_ref()?.rank);
            let scales = rank.and_then(|rank| declared.scales.get(&rank));
            for (index, unit) in [Unit::SamplesPerS, Unit::TokensPerS].into_iter().enumerate() {
                let (own, scale) = (rates.remove(&(unit, Scope::Job)), scales.map(|scales| scales[index]));
                let whole =
                    own.zip(scale.filter(|scale| scale.is_finite())).map(|(own, scale)| own.times(scale));
                rates.extend(whole.map(|whole| ((unit, Scope::Job), whole)));
            }
        }
        let world_size = declared.gpus.map(f64::from).or(world_size);
        let is_alone = measurement.ranks == 1 && world_size.is_none_or(|size| size == 1.0);
        let mut shape = Shape {
            samples_per_step: self.number_of(name, FactKind::SamplesPerStep),
            tokens_per_step: self.number_of(name, FactKind::TokensPerStep),
            sequence_length: self.number_of(name, FactKind::SequenceLength),
            world_size,
            processes: self.number_of(name, FactKind::Processes).or(is_alone.then_some(1.0)),
        };
        let flags = [
            (Unit::SamplesPerS, declared.samples_per_step, &mut shape.samples_per_step),
            (Unit::TokensPerS, declared.tokens_per_step, &mut shape.tokens_per_step),
        ];
        for (unit, flag, per_step) in flags.into_iter().filter(|(_, flag, _)| leads && flag.is_some()) {
            *per_step = flag;
            if name != "events" && rates.contains_key(&STEPS) {
                rates.remove(&(unit, Scope::Job));
            }
        }
        if let (Some(per_step), Some(steps)) =
            (declared.tokens_per_step.filter(|_| leads), rates.get(&STEPS).copied())
        {
            rates.entry((Unit::TokensPerS, Scope::Job)).or_insert(steps.times(per_step));
        }
        rates::complete(rates, &shape)
    }

    pub(super) fn throughput(&self, sources: &[RateSource<'_>]) -> Vec<Throughput> {
        let mut entries = Vec::new();
        for (slot, unit, scope) in ENTRIES.clone() {
            // One unit comes from one source, so that its scopes agree.
            let giver = sources.iter().find(|source| source.rates.keys().any(|(unit, _)| *unit == slot.0));
            let estimate = giver.and_then(|source| Some((source.name, *source.rates.get(&slot)?)));
            let peak = collectives::peak_gb_per_s(&self.collectives).filter(|_| slot.0 == Unit::GbPerS);
            let steady = estimate
                .map(|(name, estimate)| (name, estimate.rate))
                .or(peak.map(|peak| (NCCL_TESTS, peak)));
            let reported_by =
                |name: &str| Some((name.to_owned(), *self.reported.get(&(name.to_owned(), slot.0, slot.1))?));
            let names =
                steady.map(|(name, _)| name).into_iter().chain(sources.iter().map(|source| source.name));
            let (reporter, reported) = names.into_iter().find_map(reported_by).unzip();
            if let Some(source) = steady.map(|(name, _)| name.to_owned()).or(reporter.clone()) {
                entries.push(Throughput {
                    unit,
                    scope,
                    steady: steady.map(|(_, rate)| tidy(rate)),
                    ci95: estimate.and_then(|(_, estimate)| estimate.ci95()).map(|ends| ends.map(tidy)),
                    end_to_end: None,
                    reported,
                    reported_source: reporter.filter(|reporter| *reporter != source),
                    source,
                });
            }
        }
        let leader = sources.first().map(|source| source.name);
        entries.sort_by_key(|entry| (entry.steady.is_none(), Some(entry.source.as_str()) != leader));
        entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jobs_own_events_lead_and_a_new_format_outranks_only_plain_bars() {
        let mut names = ["general", "tqdm", "new", "hf_trainer", "megatron", "pattern", "events"];
        names.sort_by_key(|name| rank(name));
        assert_eq!(names, ["events", "pattern", "megatron", "hf_trainer", "new", "tqdm", "general"]);
    }
}
