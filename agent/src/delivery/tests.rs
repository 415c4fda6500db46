//! The spool against a model of it, and against damage at every byte.

use super::backlog::{Backlog, Receipt};
use super::{AttemptFolder, Sharing, Spool};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use trainmeter_proto::{Batch, Exit, Heartbeat, Kind, Output, Record, Source};

const CAPACITY_BYTES: u64 = 64 << 10;
const HEARTBEAT: Kind = Kind::Heartbeat(Heartbeat { behind_ms: 0 });

fn open(root: &Path, instance: u64, has_sidecar: bool) -> Spool {
    let source = Source { run_key: "it".into(), instance, ..Source::default() };
    Spool::open(
        AttemptFolder::of(root, 0),
        source,
        CAPACITY_BYTES,
        Sharing { has_sidecar, shares_capacity: false },
    )
}

fn foreign(root: &Path) -> Arc<Backlog> {
    Arc::new(Backlog::open(AttemptFolder::of(root, 0), true))
}

fn output(bytes: usize) -> Kind {
    Kind::Output(Output { data: vec![b'x'; bytes], ..Output::default() })
}

fn drain(backlog: &Backlog) -> Vec<Record> {
    std::iter::from_fn(|| backlog.next_batch(1 << 20)).flat_map(|(batch, _)| batch.records).collect()
}

fn bytes_on_disk(root: &Path) -> u64 {
    AttemptFolder::of(root, 0).segments().iter().map(|path| fs::metadata(path).unwrap().len()).sum()
}

#[derive(Clone, Debug)]
enum Action {
    Output(usize),
    Measurements(usize),
    Send(u64),
    Acknowledge,
    /// The collector has stored the oldest batch, and its answer is lost.
    CutConnection,
    RestartShipper,
    RestartRecorder,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => (0..20_000usize).prop_map(Action::Output),
        4 => (1..400usize).prop_map(Action::Measurements),
        4 => (1..30_000u64).prop_map(Action::Send),
        3 => Just(Action::Acknowledge),
        1 => Just(Action::CutConnection),
        1 => Just(Action::RestartShipper),
        1 => Just(Action::RestartRecorder),
    ]
}

/// What a collector holds, by instance and sequence.
#[derive(Default)]
struct Stored(BTreeMap<(u64, u64), Record>);

impl Stored {
    fn add(&mut self, batch: &Batch) {
        for record in &batch.records {
            let key = (batch.source.as_ref().unwrap().instance, record.sequence);
            assert_eq!(self.0.entry(key).or_insert(record.clone()), record, "one number, two records");
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, cases: 200, ..Config::default() })]

    /// The model is a clock: every tick is one observation.
    #[test]
    fn every_observation_is_delivered_once_or_lies_in_a_gap(
        has_sidecar: bool,
        actions in prop::collection::vec(action(), 0..80),
    ) {
        let root = tempfile::tempdir().unwrap();
        let (root, mut instance, mut tick) = (root.path(), 1, 0);
        let mut spool = open(root, instance, has_sidecar);
        spool.record(tick, HEARTBEAT);
        let reader = |spool: &Spool| if has_sidecar { foreign(root) } else { spool.backlog.clone() };
        let mut backlog = reader(&spool);
        let (mut stored, mut in_flight) = (Stored::default(), VecDeque::<(Batch, Receipt)>::new());
        // A recorder's successor names the time in which it cannot know what was turned away.
        let mut restarts = Vec::new();
        for action in actions {
            let mut observe = |kind| {
                tick += 1;
                (tick, kind)
            };
            match action {
                Action::Output(bytes) => spool.record_all([observe(output(bytes))]),
                Action::Measurements(count) => spool.record_all((0..count).map(|_| observe(HEARTBEAT))),
                Action::Send(bytes) => {
                    backlog.refresh();
                    in_flight.extend(backlog.next_batch(bytes));
                }
                Action::Acknowledge => if let Some((batch, receipt)) = in_flight.pop_front() {
                    stored.add(&batch);
                    backlog.acknowledge(receipt);
                    spool.hand_over();
                },
                Action::CutConnection => {
                    in_flight.drain(..).take(1).for_each(|(batch, _)| stored.add(&batch));
                    backlog.rewind();
                }
                Action::RestartShipper | Action::RestartRecorder => {
                    if matches!(action, Action::RestartRecorder) {
                        restarts.extend(spool.unrecorded_gap());
                        instance += 1;
                        spool = open(root, instance, has_sidecar);
                        // As the supervisor does, this keeps the folder locked.
                        spool.record(observe(HEARTBEAT).0, Kind::Start(Default::default()));
                    }
                    in_flight.clear();
                    backlog.rewind();
                    backlog = reader(&spool);
                }
            }
            prop_assert!(bytes_on_disk(root) <= CAPACITY_BYTES + 512 * instance);
        }
        spool.record(tick + 1, Kind::Exit(Exit::default()));
        backlog.rewind();
        backlog.refresh();
        while let Some((batch, receipt)) = backlog.next_batch(9000) {
            stored.add(&batch);
            backlog.acknowledge(receipt);
        }
        prop_assert!(backlog.is_delivered());
        backlog.remove_segments();
        prop_assert_eq!(bytes_on_disk(root), 0);

        let (mut gaps, mut ticks) = (restarts, Vec::new());
        for (&(instance, sequence), record) in &stored.0 {
            prop_assert!(sequence == 1 || stored.0.contains_key(&(instance, sequence - 1)));
            match record.kind() {
                Some(Kind::Gap(gap)) => gaps.push(gap),
                _ => ticks.push(record.monotonic_ns),
            }
        }
        prop_assert!(ticks.is_sorted_by(|a, b| a < b));
        for tick in (0..=tick + 1).filter(|tick| ticks.binary_search(tick).is_err()) {
            prop_assert!(gaps.iter().any(|gap| (gap.from_monotonic_ns..=gap.to_monotonic_ns).contains(&tick)));
        }
    }
}

#[test]
fn a_flipped_byte_costs_at_most_its_record_and_a_torn_tail_only_what_follows() {
    let root = tempfile::tempdir().unwrap();
    let spool = open(root.path(), 1, true);
    spool.record_all([(1, output(40)), (2, HEARTBEAT), (3, output(9)), (4, HEARTBEAT)]);
    let path = AttemptFolder::of(root.path(), 0).segments().remove(0);
    let (whole, records) = (fs::read(&path).unwrap(), drain(&foreign(root.path())));
    let sizes = records.iter().map(super::segment::framed_bytes);
    let start = whole.len() as u64 - sizes.clone().sum::<u64>();
    let spans =
        Vec::from_iter(sizes.scan(start, |end, size| Some(std::mem::replace(end, *end + size)..*end)));
    assert_eq!(records.len(), 4);
    let read = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        drain(&foreign(root.path()))
    };
    for at in 0..whole.len() {
        let those = |survives: &dyn Fn(&std::ops::Range<u64>) -> bool| {
            Vec::from_iter(
                records
                    .iter()
                    .zip(&spans)
                    .filter(|(_, span)| survives(span))
                    .map(|(record, _)| record.clone()),
            )
        };
        let mut flipped = whole.clone();
        flipped[at] ^= 0x10;
        assert_eq!(read(&flipped), those(&|span| !span.contains(&(at as u64))), "flipped at {at}");
        assert_eq!(read(&whole[..at]), those(&|span| span.end <= at as u64), "torn at {at}");
    }
}

#[test]
fn a_spool_printed_by_the_job_is_not_taken_for_records() {
    let root = tempfile::tempdir().unwrap();
    let spool = open(root.path(), 1, true);
    spool.record(1, HEARTBEAT);
    let path = AttemptFolder::of(root.path(), 0).segments().remove(0);
    let data = fs::read(&path).unwrap();
    spool.record_all([(2, Kind::Output(Output { data: data.clone(), ..Output::default() })), (3, HEARTBEAT)]);
    let mut damaged = fs::read(&path).unwrap();
    damaged[data.len()] ^= 1;
    fs::write(&path, damaged).unwrap();
    assert_eq!(Vec::from_iter(drain(&foreign(root.path())).iter().map(|record| record.sequence)), [1, 3]);
}

#[test]
fn a_full_spool_sheds_output_before_any_measurement() {
    let spool = open(Path::new("/dev/null"), 1, false);
    for second in 0..40 {
        spool.record_all([(second, output(2000)), (second, HEARTBEAT)]);
    }
    spool.record(40, Kind::Exit(Exit::default()));
    let kinds = Vec::from_iter(drain(&spool.backlog).iter().filter_map(Record::kind));
    let count = |is: fn(&Kind) -> bool| kinds.iter().filter(|kind| is(kind)).count();
    assert_eq!((count(|kind| matches!(kind, Kind::Output(_))), count(|kind| *kind == HEARTBEAT)), (15, 40));
    let gaps = Vec::from_iter(kinds.iter().filter_map(|kind| match kind {
        Kind::Gap(gap) => Some((&*gap.kind, gap.from_monotonic_ns, gap.to_monotonic_ns)),
        _ => None,
    }));
    assert_eq!((gaps[0].0, gaps[0].1, gaps[gaps.len() - 1].2), ("output", 15, 39));
}

#[test]
fn a_spool_whose_writer_is_gone_is_given_an_end() {
    let root = tempfile::tempdir().unwrap();
    let spool = open(root.path(), 1, true);
    spool.record(1, HEARTBEAT);
    let backlog = foreign(root.path());
    assert_eq!((drain(&backlog).len(), backlog.is_closed()), (1, false));
    drop(spool);
    backlog.refresh();
    let kinds = Vec::from_iter(drain(&backlog).iter().filter_map(Record::kind));
    assert!(matches!(&kinds[..], [Kind::Gap(_), Kind::Exit(exit)] if exit.unseen));
}

#[test]
fn a_pods_attempts_share_one_capacity() {
    let root = tempfile::tempdir().unwrap();
    for attempt in 0..8 {
        let sharing = Sharing { has_sidecar: true, shares_capacity: true };
        let spool =
            Spool::open(AttemptFolder::of(root.path(), attempt), Source::default(), CAPACITY_BYTES, sharing);
        spool.record_all((0..5000).map(|tick| (tick, HEARTBEAT)));
    }
    assert!(
        (CAPACITY_BYTES - 512..CAPACITY_BYTES + 512)
            .contains(&AttemptFolder::of(root.path(), 9).neighbours_bytes())
    );
}
