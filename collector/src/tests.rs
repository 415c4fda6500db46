//! Ingest, sealing and deriving together, on a real directory.

use crate::Settings;
use crate::access::Caller;
use crate::ingest::Collector;
use crate::reader::RunReader;
use bytes::Bytes;
use futures::FutureExt;
use parquet::file::reader::{FileReader, SerializedFileReader};
use std::collections::BTreeMap;
use trainmeter_model::{Lease, Status};
use trainmeter_proto::{Batch, Exit, Kind, Output, Record, Source, Start, Step, StoredBatch};
use trainmeter_store::backend::{Access, Location, Store, layout};
use trainmeter_store::derive::{self, Derivation, Writes};
use trainmeter_store::records::{self, Listing};
use trainmeter_store::survey::{Since, Survey};
use trainmeter_store::{archive, now};

const SERVICE: Settings = Settings { is_embedded: false, ..Settings::EMBEDDED };
const ID: &str = "it";

async fn store() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&Location::Directory(folder.path().into()), false, Access::Write).await.unwrap();
    (folder, store)
}

fn batch(records: impl IntoIterator<Item = (u64, Kind)>) -> Batch {
    let record = |(sequence, kind): (u64, Kind)| {
        let at_ns = sequence as i64 * 100_000_000;
        Record { sequence, monotonic_ns: at_ns, unix_ns: at_ns, payload: kind.into_payload_bytes().into() }
    };
    let source = Source { run_key: ID.into(), ..Source::default() };
    Batch { source: Some(source), records: records.into_iter().map(record).collect(), ..Batch::default() }
}

async fn write(store: &Store, records: impl IntoIterator<Item = (u64, Kind)>) {
    let stored = StoredBatch { batch: Some(batch(records)), received_unix_ns: 1, observed: None };
    let path = format!("{ID}/{}", records::path_of(&records::new_name(false)));
    store.put(&path, records::encode(&[stored]).unwrap().into()).await.unwrap();
}

fn step(sequence: u64) -> (u64, Kind) {
    (sequence, Kind::Step(Step { source: "events".into(), step: sequence as i64, ..Step::default() }))
}

fn exit(sequence: u64) -> (u64, Kind) {
    (sequence, Kind::Exit(Exit { code: Some(0), ..Exit::default() }))
}

/// Records 1 and 2: a start, and so much output that the run is large.
async fn begin_large_run(store: &Store) {
    let mut data = vec![0; 1100 << 10];
    fastrand::Rng::with_seed(1).fill(&mut data);
    write(
        store,
        [(1, Kind::Start(Start::default())), (2, Kind::Output(Output { data, ..Output::default() }))],
    )
    .await;
}

/// A start, steps and an exit. Each segment repeats the last one's final record, as after a lost answer.
async fn write_run(store: &Store, segments: u64, each: u64, is_lost: impl Fn(u64) -> bool) {
    let record = |sequence| match sequence {
        1 => (1, Kind::Start(Start::default())),
        _ if sequence == segments * each => exit(sequence),
        _ => step(sequence),
    };
    for segment in 0..segments {
        let sequences = (segment * each).max(1)..=(segment + 1) * each;
        write(store, sequences.filter(|&sequence| !is_lost(sequence)).map(record)).await;
    }
}

/// A worker that has taken the turn and read all that there is.
async fn take_over(store: &Store) -> Derivation {
    let turn = Survey::of(store, ID, Since::End).await.unwrap().take_turn(store, ID).await.unwrap().unwrap();
    let (mut worker, listing) =
        Derivation::resume(store, ID, Writes::All(turn), Default::default()).await.unwrap();
    worker.read(&listing, Since::START, true).await.unwrap();
    worker
}

async fn catch_up(store: &Store, derivation: &mut Derivation) {
    derivation.read(&Listing::of(store, ID).await.unwrap(), Since::START, false).await.unwrap();
}

/// The `step` of every row in every part of the table.
async fn steps_in_the_table(store: &Store) -> Vec<u64> {
    let (folder, mut steps) = (format!("{ID}/metrics/steps"), Vec::new());
    for name in store.files(&folder).await.unwrap() {
        let part = SerializedFileReader::new(store.get(&format!("{folder}/{name}")).await.unwrap().unwrap())
            .unwrap();
        for row in part.get_row_iter(None).unwrap().map(Result::unwrap) {
            steps.push(
                row.get_column_iter()
                    .find(|(name, _)| *name == "step")
                    .unwrap()
                    .1
                    .to_string()
                    .parse::<u64>()
                    .unwrap(),
            );
        }
    }
    steps.sort_unstable();
    steps
}

async fn derived_files(store: &Store) -> BTreeMap<String, Bytes> {
    derive::finalise(store, ID, now(Lease::Expired)).await.unwrap();
    assert!(archive::verify(store, ID, Lease::Expired, &|_| {}).await.unwrap().problems.is_empty());
    let mut files = BTreeMap::new();
    for path in store.files(ID).await.unwrap() {
        if !path.starts_with("records/") && path != "manifest.json" {
            files.insert(path.clone(), store.get(&format!("{ID}/{path}")).await.unwrap().unwrap());
        }
    }
    files
}

#[tokio::test]
async fn packing_changes_no_derived_file_and_leaves_a_damaged_segment_as_it_is() {
    let (_folder, store) = store().await;
    write_run(&store, 110, 5, |_| false).await;
    let damaged = format!(
        "{ID}/{}",
        records::path_of(Listing::of(&store, ID).await.unwrap().0.keys().nth(40).unwrap())
    );
    store.put(&damaged, "damaged".into()).await.unwrap();
    let before = derived_files(&store).await;
    take_over(&store).await.seal().await.unwrap();
    assert_eq!(Listing::of(&store, ID).await.unwrap().0.len(), 2);
    assert_eq!(store.get(&damaged).await.unwrap().unwrap(), "damaged");
    assert_eq!(derived_files(&store).await, before);
}

#[tokio::test]
async fn a_reader_whose_segments_vanish_finds_their_pack() {
    let (_folder, store) = store().await;
    write_run(&store, 70, 5, |_| false).await;
    let (mut reader, listing) =
        Derivation::resume(&store, ID, Writes::Nothing, Default::default()).await.unwrap();
    take_over(&store).await.seal().await.unwrap();
    reader.read(&listing, Since::START, false).await.unwrap();
    assert_eq!((reader.outline(now(Lease::Expired)).records, reader.segments().0.len()), (350, 1));
}

#[tokio::test]
async fn the_records_after_a_hole_are_all_counted() {
    let (_folder, store) = store().await;
    write_run(&store, 5, 10_000, |sequence| (10..13).contains(&sequence)).await;
    let result = derive::finalise(&store, ID, now(Lease::Expired)).await.unwrap();
    let reasons = Vec::from_iter(result.completeness.gaps.iter().map(|gap| gap.reason.as_str()));
    assert_eq!((result.completeness.records, result.exit_code), (49_997, Some(0)));
    assert_eq!(reasons, ["3 records never reached the store"]);
}

#[tokio::test]
async fn a_record_that_comes_long_after_its_turn_is_in_the_final_result() {
    let (_folder, store) = store().await;
    begin_large_run(&store).await;
    let write_at = async |minute: i64, record| {
        let stored = StoredBatch {
            batch: Some(batch([record])),
            received_unix_ns: minute * 60_000_000_000,
            observed: None,
        };
        let path = format!("{ID}/{}", records::path_of(&records::new_name(false)));
        store.put(&path, records::encode(&[stored]).unwrap().into()).await.unwrap();
    };
    write_at(1, step(4)).await;
    write_at(30, step(5)).await;
    let mut worker = take_over(&store).await;
    assert!(!worker.is_waiting());
    worker.seal().await.unwrap();
    write_at(31, step(3)).await;
    write_at(32, exit(6)).await;
    let completeness = worker.conclude(now(Lease::Suspended)).await.unwrap().completeness;
    assert_eq!((completeness.records, completeness.complete), (6, true));
    assert_eq!(steps_in_the_table(&store).await, [3, 4, 5]);
}

#[tokio::test]
async fn nobody_reads_what_a_checkpoint_covers_and_verify_still_checks_it() {
    let (_folder, store) = store().await;
    begin_large_run(&store).await;
    take_over(&store).await.seal().await.unwrap();
    // From here on, whoever reads the pack misses its records.
    let (pack, size_bytes) = Listing::of(&store, ID).await.unwrap().0.pop_first().unwrap();
    store
        .put(&format!("{ID}/{}", records::path_of(&pack)), vec![0; size_bytes as usize].into())
        .await
        .unwrap();
    write(&store, [step(3)]).await;
    let seen = async || {
        let result = Collector::new(store.clone(), SERVICE).view(ID).await.unwrap().unwrap().result;
        (result.status, result.completeness.records)
    };
    assert_eq!(seen().await, (Status::Running, 3));
    write(&store, [exit(4)]).await;
    assert_eq!(seen().await, (Status::Succeeded, 4));
    for late in [5, 6] {
        write(&store, [step(late)]).await;
        Collector::new(store.clone(), SERVICE).derive(ID).await.unwrap();
        assert_eq!(seen().await, (Status::Succeeded, late));
    }
    let altered = async || {
        let problems = archive::verify(&store, ID, Lease::Expired, &|_| {}).await.unwrap().problems;
        Vec::from_iter(problems.into_iter().map(|problem| problem.path))
    };
    assert_eq!(altered().await, [records::path_of(&pack)]);

    // The run goes on, so it has no manifest, and then it is folded from zero.
    store
        .delete_all([layout::MANIFEST, layout::CHECKPOINT].map(|path| format!("{ID}/{path}")).into())
        .await
        .unwrap();
    derive::finalise(&store, ID, now(Lease::Expired)).await.unwrap();
    // The pack's name shows the damage, and the old result that records are gone.
    assert_eq!(altered().await, [records::path_of(&pack), layout::RECORDS.into()]);
}

#[tokio::test]
async fn another_workers_last_part_is_not_taken_for_a_part_of_the_table() {
    let (_folder, store) = store().await;
    begin_large_run(&store).await;
    write(&store, [step(3), step(4), exit(5)]).await;
    derive::conclude(&store, ID, now(Lease::Expired)).await.unwrap();
    let last = store.get(&format!("{ID}/{}", layout::part("steps", 0, None))).await.unwrap().unwrap();
    let mut other = trainmeter_store::folder::RunFolder::open(&store, ID).await.unwrap();
    other.write_all([(layout::part("steps", 1, None), last.to_vec())]).await.unwrap();
    assert!(derive::is_behind(&store, ID).await.unwrap());
    derive::conclude(&store, ID, now(Lease::Expired)).await.unwrap();
    assert_eq!(steps_in_the_table(&store).await, [3, 4]);
}

/// Workers come and go, some are cut off in mid-seal, and checkpoints and parts are spoilt.
#[tokio::test]
async fn whatever_befalls_workers_and_checkpoints_each_row_is_there_once() {
    for seed in 0..30 {
        let ((_folder, store), mut rng) = (store().await, fastrand::Rng::with_seed(seed));
        let (checkpoint, mut older) = (format!("{ID}/{}", layout::CHECKPOINT), Bytes::new());
        begin_large_run(&store).await;
        let (mut workers, mut next) = (vec![take_over(&store).await], 3);
        for _ in 0..14 {
            write(&store, (next..next + 3).map(step)).await;
            next += 3;
            let worker = workers.last_mut().unwrap();
            catch_up(&store, worker).await;
            let saved = store.get(&checkpoint).await.unwrap().unwrap_or_default();
            match rng.u8(..10) {
                0 | 1 => workers.push(take_over(&store).await),
                2 => store.put(&checkpoint, saved.slice(..saved.len() / 2)).await.unwrap(),
                3 => store.put(&checkpoint, older.clone()).await.unwrap(),
                4 => store.delete(&checkpoint).await.unwrap(),
                5 => {
                    let parts = store.files(&format!("{ID}/metrics")).await.unwrap();
                    store
                        .delete_all(
                            rng.choice(parts).iter().map(|part| format!("{ID}/metrics/{part}")).collect(),
                        )
                        .await
                        .unwrap();
                }
                6 => {
                    // Cut off once it has written a part or a pack.
                    let before = store.files(ID).await.unwrap().len();
                    let changed =
                        async { while store.files(ID).await.unwrap().len() <= before + rng.usize(..2) {} };
                    tokio::select! { _ = worker.seal() => {}, () = changed => {} }
                    workers.push(take_over(&store).await);
                }
                _ => (older, _) = (saved, worker.seal().await.unwrap()),
            }
        }
        write(&store, [exit(next)]).await;
        // A worker that has lost its turn may not know it yet.
        let (stale, expired) = (rng.usize(..workers.len()), now(Lease::Expired));
        let mut stale = workers.swap_remove(stale);
        let _ = tokio::join!(stale.conclude(expired), derive::conclude(&store, ID, expired));
        if derive::is_behind(&store, ID).await.unwrap() {
            take_over(&store).await.conclude(expired).await.unwrap();
        }
        assert!(
            archive::verify(&store, ID, Lease::Expired, &|_| {}).await.unwrap().problems.is_empty(),
            "seed {seed}"
        );
        assert_eq!(steps_in_the_table(&store).await, Vec::from_iter(3..next), "seed {seed}");
        let result = async || store.get(&format!("{ID}/{}", layout::RESULT)).await.unwrap();
        let resumed = result().await;
        archive::rebuild(&store, ID, Lease::Expired, false).await.unwrap();
        assert_eq!(
            (result().await, steps_in_the_table(&store).await),
            (resumed, Vec::from_iter(3..next)),
            "seed {seed}"
        );
    }
}

#[tokio::test]
async fn a_run_with_no_records_is_given_up_only_when_its_lease_is_over() {
    let ((_folder, store), marker) = (store().await, layout::open_marker(ID));
    store.put(&marker, Default::default()).await.unwrap();
    for (lease_s, is_given_up) in [(60, false), (0, true)] {
        let settings = Settings { lease: std::time::Duration::from_secs(lease_s), ..SERVICE };
        let mut worker =
            crate::worker::Worker::new(crate::worker::Crew::new(store.clone(), settings).into(), ID);
        assert_eq!(worker.work().await.unwrap() == crate::worker::RunPhase::Closed, is_given_up);
        assert_eq!(store.exists(&marker).await.unwrap(), !is_given_up);
    }
}

/// On this one thread, the store gets nothing done until we wait for it.
#[tokio::test]
async fn a_store_that_lags_stops_the_intake_and_nothing_is_acknowledged_before_it() {
    let (_folder, store) = store().await;
    let (collector, caller) = (Collector::new(store, Settings::EMBEDDED), Caller::default());
    let mebibyte = |sequence| {
        let output = Kind::Output(Output { data: vec![0; (1 << 20) - 1000], ..Output::default() });
        tokio::task::unconstrained(
            collector.submit(StoredBatch::of(Batch { urgent: true, ..batch([(sequence, output)]) }), &caller),
        )
    };
    mebibyte(1).await.unwrap().await.unwrap();
    let mut waiting = Vec::from_iter(
        (2..200).map_while(|sequence| Some(mebibyte(sequence).now_or_never()?.unwrap().boxed())),
    );
    assert_eq!(waiting.len(), 64);
    assert!(waiting.iter_mut().all(|ack| ack.now_or_never().is_none()));
    assert_eq!(futures::future::try_join_all(waiting).await.unwrap().len(), 64);
    assert!(mebibyte(66).now_or_never().is_some());
}
