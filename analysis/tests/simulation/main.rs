//! Seeded runs whose truth is known, through the whole fold.
//!
//! `--nocapture` prints the tables in the docs, and `RUNS` sets the runs in each of their cells.

mod accept;
mod checkpoints;
mod cluster;
mod compare;
mod findings;
mod gate;
mod throughput;

use fastrand::Rng;
use trainmeter_analysis::{Fold, Now, Run};
use trainmeter_model::Lease;
use trainmeter_proto::{Batch, Kind, Record, Source, StoredBatch};

const STARTED_S: f64 = 1.8e9;

/// What each agent recorded, and when, in seconds from the start.
type Agent = (Source, Vec<(f64, Kind)>);

fn batches(agents: impl IntoIterator<Item = Agent>) -> impl Iterator<Item = Batch> {
    let record = |((at_s, kind), sequence): ((f64, Kind), u64)| Record {
        sequence,
        monotonic_ns: (at_s * 1e9) as i64,
        unix_ns: ((STARTED_S + at_s) * 1e9) as i64,
        payload: kind.into_payload_bytes().into(),
    };
    agents.into_iter().map(move |(source, kinds)| Batch {
        source: Some(source),
        records: kinds.into_iter().zip(1..).map(record).collect(),
        ..Batch::default()
    })
}

fn fold(agents: impl IntoIterator<Item = Agent>) -> Run {
    let mut fold = Fold::default();
    for batch in batches(agents) {
        fold.push(StoredBatch { batch: Some(batch), ..StoredBatch::default() }, &mut |_| {});
    }
    fold.finish("simulated", Now { unix_s: 0.0, lease: Lease::Suspended }, &mut |_| {})
}

fn gaussian(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
}

fn runs(usual: u64) -> u64 {
    std::env::var("RUNS").map_or(usual, |runs| runs.parse().unwrap())
}
