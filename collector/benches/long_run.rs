//! The peak heap of a live result and of the final one, as one run of 8 GPUs grows from an hour to three weeks.
//!
//!     cargo bench -p trainmeter-collector --bench long_run [-- HOURS...]
//!
//! The records are synthetic and go through a real collector, which compacts them, into a directory.

use anyhow::Result;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use trainmeter_analysis::columns;
use trainmeter_collector::ingest::{Collector, Settings};
use trainmeter_collector::store::{Access, Location, Store};
use trainmeter_collector::{DEFAULT_LEASE, archive, catalog};
use trainmeter_proto::{Batch, Exit, Kind, Metric, Record, Sample, Source, Start, Step, StoredBatch};

const SECONDS_IN_A_BATCH: u64 = 60;

struct Counting;

static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it only counts what it passes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK_BYTES.fetch_max(HELD_BYTES.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: as our caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as our caller promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The peak in MiB above what was held before, and the seconds.
async fn measure<T>(work: impl Future<Output = Result<T>>) -> Result<(f64, f64)> {
    let (before, began) = (HELD_BYTES.load(Relaxed), Instant::now());
    PEAK_BYTES.store(before, Relaxed);
    work.await?;
    Ok(((PEAK_BYTES.load(Relaxed) - before) as f64 / f64::from(1 << 20), began.elapsed().as_secs_f64()))
}

fn one_second(second: u64, random: &mut fastrand::Rng) -> Vec<Kind> {
    let gpu = |index: u32| {
        let mut sample = Sample::of(format!("GPU-{index}"));
        for column in &columns::GPU {
            sample.add(
                column.metric,
                match column.metric {
                    Metric::GpuEnergyMj => second as i64 * 600_000 + random.i64(0..50_000),
                    Metric::GpuPowerMw | Metric::GpuSmActivePpm => random.i64(550_000..650_000),
                    Metric::GpuTemperatureC => random.i64(60..65),
                    _ => 100,
                },
            );
        }
        Kind::GpuSample(sample)
    };
    let step = Step { source: "events".into(), step: second as i64, tokens: Some(1e6), ..Step::default() };
    (0..8).map(gpu).chain([Kind::Step(step)]).collect()
}

async fn one_run(hours: u64) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let store = Store::open(&Location::Directory(folder.path().into()), false, Access::Write).await?;
    // A short lease makes the sweep, and so compaction, keep up with records that come this fast.
    let collector =
        Collector::new(store.clone(), Settings { lease: Duration::from_secs(2), ..Settings::EMBEDDED });
    let sweep = tokio::spawn(collector.clone().sweep(None));
    // The second record is lost, so every later one would have to wait for it.
    let mut sequences = (1..).filter(|&sequence| sequence != 2);
    let mut send = async |observations: Vec<(u64, Kind)>, urgent| {
        let record = |((second, kind), sequence): ((u64, Kind), u64)| {
            let at_ns = second as i64 * 1_000_000_000;
            Record {
                sequence,
                monotonic_ns: at_ns,
                unix_ns: at_ns,
                payload: kind.into_payload_bytes().into(),
            }
        };
        let records = observations.into_iter().zip(&mut sequences).map(record).collect();
        let source = Some(Source { run_key: "it".into(), ..Source::default() });
        collector
            .submit(StoredBatch::of(Batch { source, records, urgent, sent_unix_ns: 0 }), &Default::default())
            .await
    };
    send(vec![(0, Kind::Start(Start::default()))], true).await?.await?;
    let (mut random, end) = (fastrand::Rng::with_seed(1), hours * 3600);
    for first in (1..end).step_by(SECONDS_IN_A_BATCH as usize) {
        let seconds =
            (first..first + SECONDS_IN_A_BATCH).map(|second| (second, one_second(second, &mut random)));
        let observations =
            seconds.flat_map(|(second, kinds)| kinds.into_iter().map(move |kind| (second, kind)));
        let is_last = first + SECONDS_IN_A_BATCH >= end;
        let stored = send(observations.collect(), is_last).await?;
        if is_last {
            sweep.abort();
            stored.await?;
        }
    }
    // Whatever the sweep had begun must end before we measure.
    collector.derive("it").await?;
    std::fs::remove_file(folder.path().join("it/result/result.json"))?;
    let (live_mib, live_s) = measure(catalog::look_up(&store, "it", Duration::MAX)).await?;
    send(vec![(end, Kind::Exit(Exit { code: Some(0), ..Exit::default() }))], true).await?.await?;
    let (final_mib, final_s) = measure(catalog::show(&store, "it", DEFAULT_LEASE)).await?;
    let mib = archive::size_bytes(&store, "it").await? >> 20;
    Ok(format!("{hours:>5} {live_mib:>9.1} {live_s:>7.1} {final_mib:>10.1} {final_s:>8.1} {mib:>10}"))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let asked = Vec::from_iter(std::env::args().filter_map(|word| word.parse().ok()));
    println!("hours  live MiB  live s  final MiB  final s  store MiB");
    for hours in if asked.is_empty() { vec![1, 24, 21 * 24] } else { asked } {
        println!("{}", one_run(hours).await?);
    }
    Ok(())
}
