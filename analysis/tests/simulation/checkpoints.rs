//! Resuming from any checkpoint equals folding from zero.

use crate::cluster::Job;
use crate::findings::FAULTS;
use crate::{batches, runs};
use fastrand::Rng;
use trainmeter_analysis::{Fold, Now};
use trainmeter_model::{Lease, Row, RowData};
use trainmeter_proto::samples::places;
use trainmeter_proto::{Batch, StoredBatch};

/// All that comes out of a fold, which is saved and restored wherever `is_saved` says.
fn outcome(batches: &[Batch], mut is_saved: impl FnMut() -> bool) -> (String, Vec<String>) {
    let (mut fold, mut rows) = (Fold::default(), Vec::new());
    let mut sink = |Row { member, unix_s, data, .. }: Row<'_>| {
        let data = match data {
            RowData::Gpu { readings, .. } | RowData::Host(readings) => {
                format!(
                    "{:?}",
                    Vec::from_iter(places(readings.present).map(|place| (place, readings.values[place])))
                )
            }
            RowData::Step(row) => format!("{} {:?}", row.number, row.step_time_s),
            RowData::Rank(times) => format!("{times:?}"),
        };
        rows.push(format!("{member} {unix_s:?} {data}"));
    };
    for batch in batches {
        fold.push(StoredBatch { batch: Some(batch.clone()), ..StoredBatch::default() }, &mut sink);
        if is_saved() {
            fold = rmp_serde::from_slice(&rmp_serde::to_vec(&fold).unwrap()).unwrap();
        }
    }
    let run = fold.finish("it", Now { unix_s: 0.0, lease: Lease::Expired }, &mut sink);
    (serde_json::to_string(&(run.result, run.details, run.files)).unwrap(), rows)
}

#[test]
fn resuming_from_any_checkpoint_equals_folding_from_zero() {
    for seed in 0..runs(2 * FAULTS.len() as u64) {
        let (mut rng, mut pieces) = (Rng::with_seed(seed), Vec::new());
        for whole in batches(Job::new(seed, Some(FAULTS[seed as usize % FAULTS.len()].0)).agents()) {
            let piece = |records: &[_]| Batch {
                source: whole.source.clone(),
                records: records.into(),
                ..Batch::default()
            };
            pieces.extend(whole.records.chunks(rng.usize(10..60)).map(piece));
        }
        // As collectors store them: by time, with some late, some twice and some never.
        pieces.sort_by_cached_key(|piece| {
            piece.records[0].monotonic_ns + i64::from(rng.u8(..30) == 0) * 20_000_000_000
        });
        let pieces = Vec::from_iter(pieces.into_iter().flat_map(|piece| {
            std::iter::repeat_n(piece, [0, 2].get(rng.usize(..200)).copied().unwrap_or(1))
        }));
        assert!(
            outcome(&pieces, || rng.usize(..pieces.len()) < 8) == outcome(&pieces, || false),
            "seed {seed}"
        );
    }
}
