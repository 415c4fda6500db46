//! What an agent works out from its own records. It reads only steps, so that the agent does not have to carry the
//! rest of the analysis.

use crate::attempt::Attempt;
use crate::progress::{Declarations, Progress};
use trainmeter_model::text::{duration, rate};
use trainmeter_model::{Steps, Throughput};
use trainmeter_proto::text::printable;
use trainmeter_proto::{Batch, FailureKind, Kind, Record, Source, StoredBatch};

/// A rate is asked after again and again, and would otherwise be taken at its first lucky moment. So it must have been
/// known closely enough for this share of the time since the first step, and for this long.
const HOLDING: (f64, f64) = (1.0 / 3.0, 2.0);

/// A bar with no loss may only be preparing the data. If it ends within this time, what follows is waited for.
const SHORT_BAR_S: f64 = 15.0;

type IsEnough = dyn FnMut(&[Record]) -> bool;

#[derive(Clone, Default)]
struct OwnSteps {
    progress: Progress,
    attempt: Option<Attempt>,
    has_start: bool,
}

impl OwnSteps {
    fn push(&mut self, source: &Source, record: &Record) {
        let Self { progress, attempt, has_start } = self;
        let attempt =
            attempt.get_or_insert_with(|| Attempt::new(source, record, &StoredBatch::default(), None));
        let at_s = attempt.time_s(record.monotonic_ns);
        attempt.heard_s = attempt.heard_s.max(at_s);
        match record.kind() {
            Some(Kind::Start(start)) => (attempt.start, *has_start) = (start, true),
            Some(Kind::Exit(exit)) if attempt.exit.is_none() => attempt.exit = Some((at_s, exit)),
            Some(Kind::Step(step)) => progress.step(step, at_s, 0, attempt, &mut |_| {}),
            Some(Kind::Draw(draw)) => _ = progress.draw(draw, at_s, 0, attempt, &mut |_| {}),
            Some(Kind::Marker(marker)) => progress.marker(marker, 0),
            Some(Kind::Fact(fact)) => progress.fact(fact, 0),
            Some(Kind::Reported(reported)) => progress.reported(reported),
            Some(Kind::Collective(collective)) => progress.collective(collective),
            Some(Kind::Failure(failure)) if failure.kind() != FailureKind::Mention => {
                progress.crash(&failure.text, 0)
            }
            _ => {}
        }
    }

    /// Also whether the job has logged a loss. No more records can follow.
    fn conclude(&mut self) -> Option<(Steps, Option<Throughput>, bool)> {
        let attempt = self.attempt.as_ref()?;
        let (attempts, span) = (std::slice::from_ref(attempt), (attempt.started_s, attempt.last_s()));
        self.progress.flush(attempts, &mut |_| {});
        let report = self.progress.report(
            attempts,
            &Declarations::of(&[attempt]),
            Some(span),
            &mut Default::default(),
        );
        Some((
            report.steps.clone(),
            report.throughput.first().cloned(),
            report.metrics.keys().any(|name| name.to_lowercase().contains("loss")),
        ))
    }
}

/// For when no collector can make the result. Such as `exit code 0 after 2.0 s; 512.0 samples/s in steps 1 to 40`.
/// It names the steps, since earlier ones may have been delivered and are then not among these.
pub fn headline(batches: &mut dyn Iterator<Item = Batch>) -> String {
    let mut own = OwnSteps::default();
    for Batch { source, records, .. } in batches {
        let source = source.unwrap_or_default();
        records.iter().for_each(|record| own.push(&source, record));
    }
    let Some(((steps, throughput, _), attempt)) = own.conclude().zip(own.attempt) else {
        return "there are no records".into();
    };
    let mut line =
        attempt.exit_code().map_or("the job's end was not seen".into(), |code| format!("exit code {code}"));
    line.extend(own.has_start.then(|| format!(" after {}", duration(attempt.last_s() - attempt.started_s))));
    let crash =
        own.progress.crashes.get(&0).filter(|crash| crash.is_last() && attempt.exit_code() != Some(0));
    line.extend(crash.map(|crash| format!("; {:.200}", crash.text)));
    line.extend(throughput.as_ref().and_then(rate).map(|rate| format!("; {rate}")));
    line.extend(steps.first.zip(steps.last).map(|(first, last)| format!(" in steps {first} to {last}")));
    printable(&line)
}

/// The function that it returns takes an attempt's next records, and says whether the job has been measured for as
/// long as its first record asked.
pub fn stopping_rule() -> Box<IsEnough> {
    let (mut own, mut holding) = (OwnSteps::default(), None);
    Box::new(move |records| {
        records.iter().for_each(|record| own.push(&Source::default(), record));
        let (
            Some((steps, Some(Throughput { steady: Some(rate), ci95, source, .. }), has_loss)),
            Some(attempt),
        ) = (own.clone().conclude(), &own.attempt)
        else {
            return false;
        };
        let steps_left = steps.total.zip(steps.last).map(|(total, last)| (total - last) as f64);
        let left_s = steps_left.zip(steps.time_s.as_ref()).map(|(left, time_s)| left * time_s.p50);
        if source == "tqdm" && !has_loss && left_s.is_some_and(|left_s| left_s < SHORT_BAR_S) {
            return false;
        }
        let done = steps.last.zip(steps.first).map_or(0, |(last, first)| last.abs_diff(first.max(1)) + 1);
        let is_close =
            |other: f64| attempt.start.until_share.is_some_and(|share| (other / rate - 1.0).abs() <= share);
        let is_known =
            steps.is_steady != Some(false) && ci95.is_some_and(|ends| ends.into_iter().all(is_close));
        holding =
            is_known.then(|| holding.filter(|&(_, then)| is_close(then)).unwrap_or((attempt.heard_s, rate)));
        let training_s = attempt.heard_s - attempt.started_s - steps.time_to_first_step_s.unwrap_or(0.0);
        attempt.start.max_steps.is_some_and(|most| done >= most)
            || holding.is_some_and(|(since_s, _)| {
                attempt.heard_s - since_s >= (HOLDING.0 * training_s).max(HOLDING.1)
            })
    })
}
