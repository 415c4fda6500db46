//! Takes a run's batches and hands each record, once and in order, to the part of the state that it belongs to.

use crate::attachments::Attachments;
use crate::attempt::Attempt;
use crate::clocks;
use crate::hardware::Gpus;
use crate::host::Hosts;
use crate::progress::Progress;
use crate::ranks::RankTable;
use crate::sequence::Sequencer;
use crate::troubles::LastStandstill;
use prost::Message;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use trainmeter_model::text::{fine_timestamp, timestamp};
use trainmeter_model::{Acceptance, Edit, GapKind, GapResult, RowData, RowSink, Sequences};
use trainmeter_proto::samples::Readings;
use trainmeter_proto::{Attachment, FailureKind, Kind, MarkerKind, Record, StoredBatch, json, names};

/// Past this, an attempt's gaps of one kind and reason are joined into one.
const MOST_GAPS: usize = 100;
/// Records wait for an earlier one until they take this much memory, or for this long. A collector holds as
/// many bytes that are not yet stored, so one failed write does not overrun it.
const MOST_EARLY_BYTES: usize = 64 << 20;
const LONGEST_WAIT_S: f64 = 600.0;
/// Past this, the longest outputs of a run are cut further.
const MOST_OUTPUT_BYTES: u64 = 128 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Fold {
    /// By instance: its attempt, and its order.
    instances: BTreeMap<u64, (u64, Sequencer)>,
    attempt_indexes: BTreeMap<u64, usize>,
    /// The instances of the addenda that have been taken, so that none counts twice.
    addenda: BTreeSet<u64>,
    early_bytes: usize,
    /// The clock that all times are on, by how far the store's is ahead of it.
    clock_ns: Option<i64>,
    pub(crate) state: FoldState,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct FoldState {
    pub attempts: Vec<Attempt>,
    pub gpus: Gpus,
    pub progress: Progress,
    pub ranks: RankTable,
    pub hosts: Hosts,
    pub gaps: Vec<GapResult>,
    /// Shared, as are the outputs, so that a live result does not copy the files.
    pub attachments: Arc<Attachments>,
    /// Files from outside the job, which outrank its own.
    pub addenda: Arc<Attachments>,
    pub accepted: Option<Acceptance>,
    /// In the order of their times.
    pub edits: Vec<(f64, Edit)>,
    stopped_s: Option<f64>,
    is_timed_out: bool,
    pub records: u64,
    /// When the lead succeeded, unless it has started again since.
    lead_ended_s: Option<f64>,
    output_bytes: u64,
    #[serde(skip)]
    readings: Readings,
}

impl Fold {
    pub fn push(&mut self, stored: StoredBatch, sink: &mut RowSink<'_>) {
        let Some((source, first)) =
            stored.batch.as_ref().and_then(|batch| Some((batch.source.as_ref()?, batch.records.first()?)))
        else {
            return;
        };
        if source.is_addendum {
            if let (Some(Kind::Attachment(file)), true) = (first.kind(), self.addenda.insert(source.instance))
            {
                self.state.attach(file, first.unix_ns as f64 / 1e9, self.addenda.len());
                self.state.records += 1;
            }
            return;
        }
        let attempts = &mut self.state.attempts;
        let index = *self.attempt_indexes.entry(source.attempt).or_insert_with(|| {
            self.clock_ns =
                self.clock_ns.or(stored.observed.as_ref().and_then(|observed| observed.store_clock_ahead_ns));
            let mut attempt = Attempt::new(source, first, &stored, self.clock_ns);
            if let Some(Kind::Start(start)) = first.kind() {
                attempt.start = start;
            }
            (attempt.index, attempt.member) = (attempts.len(), attempt.choose_member(attempts));
            (attempt.stopped_s, attempt.is_timed_out) = (self.state.stopped_s, self.state.is_timed_out);
            attempts.push(attempt);
            attempts.len() - 1
        });
        if let Some(observed) = &stored.observed {
            // Decoding one message over another merges them.
            let _ = attempts[index].observed.merge(&observed.encode_to_vec()[..]);
        }
        let received_s = stored.received_unix_ns as f64 / 1e9;
        attempts[index].received_s = received_s.max(attempts[index].received_s);

        let instance = source.instance;
        let (attempt, sequencer) =
            self.instances.entry(instance).or_insert((source.attempt, Sequencer::default()));
        let index = self.attempt_indexes.get(attempt).copied().unwrap_or(index);
        let records = stored.batch.into_iter().flat_map(|batch| batch.records);
        let mut accept = |missing, record| self.state.take(index, instance, missing, &record, sink);
        self.early_bytes -= sequencer.early_bytes;
        records.for_each(|record| sequencer.push(record, &mut accept));
        let since_s = sequencer.waiting_since_s.unwrap_or(received_s);
        if sequencer.is_in_doubt()
            && (received_s - since_s > LONGEST_WAIT_S
                || self.early_bytes + sequencer.early_bytes > MOST_EARLY_BYTES)
        {
            sequencer.give_up(accept);
        }
        sequencer.waiting_since_s = sequencer.is_in_doubt().then_some(since_s);
        self.early_bytes += sequencer.early_bytes;
    }

    fn sequencers(&self) -> impl Iterator<Item = &Sequencer> {
        self.instances.values().map(|(_, sequencer)| sequencer)
    }

    /// Whether records wait for earlier ones.
    pub fn is_waiting(&self) -> bool {
        self.early_bytes > 0
    }

    /// Whether some records came too late to be counted. Only [`Fold::again`] counts them.
    pub fn has_missed_records(&self) -> bool {
        self.sequencers().any(|sequencer| sequencer.has_missed)
    }

    fn usual_clock_ns(&self) -> Option<i64> {
        clocks::usual_ns(
            self.state.attempts.iter().filter_map(|attempt| attempt.observed.store_clock_ahead_ns).collect(),
        )
    }

    /// Whether its times are on the clock of a node that turned out to be off. Only [`Fold::again`] changes that.
    pub fn has_an_odd_clock(&self) -> bool {
        clocks::skew_by_the_store_ns(self.clock_ns, self.usual_clock_ns()) != 0
    }

    /// If it has an odd clock or has waited for records in vain, a fold that must be given all batches again.
    /// That one knows the holes, so what follows a hole is counted in its turn.
    pub fn again(&self) -> Option<Self> {
        let again = |(&instance, (attempt, sequencer)): (_, &(u64, Sequencer))| {
            (instance, (*attempt, sequencer.again()))
        };
        let has_waited =
            |sequencer: &Sequencer| sequencer.is_in_doubt() || sequencer.has_given_up || sequencer.has_missed;
        (self.sequencers().any(has_waited) || self.has_an_odd_clock()).then(|| Self {
            instances: self.instances.iter().map(again).collect(),
            clock_ns: self.usual_clock_ns(),
            ..Self::default()
        })
    }

    pub fn record_count(&self) -> u64 {
        self.state.records
    }

    pub fn sequences(&self) -> Sequences {
        let agents = self.instances.iter().map(|(instance, (_, sequencer))| (instance, sequencer.seen()));
        let addenda = self.addenda.iter().map(|instance| (instance, "1-1".to_owned()));
        agents.chain(addenda).map(|(instance, seen)| (format!("{instance:016x}"), seen)).collect()
    }

    /// Those of these instances of which it has not been given every record.
    pub fn lacking(&self, sequences: &Sequences) -> Sequences {
        let has_all = |instance: u64, stretches: &str| {
            self.addenda.contains(&instance)
                || self.instances.get(&instance).is_some_and(|(_, sequencer)| sequencer.has_seen(stretches))
        };
        let mut lacking = sequences.clone();
        lacking.retain(|instance, stretches| {
            u64::from_str_radix(instance, 16).is_ok_and(|instance| !has_all(instance, stretches))
        });
        lacking
    }

    pub fn gpu_count(&self) -> usize {
        self.state.gpus.count()
    }

    pub(crate) fn addenda_count(&self) -> usize {
        self.addenda.len()
    }

    /// Takes the records that still wait.
    pub(crate) fn drain(mut self, sink: &mut RowSink<'_>) -> FoldState {
        for (instance, (attempt, mut sequencer)) in self.instances {
            if let Some(&index) = self.attempt_indexes.get(&attempt) {
                sequencer.give_up(|missing, record| self.state.take(index, instance, missing, &record, sink));
            }
        }
        self.state.progress.flush(&self.state.attempts, sink);
        self.state
    }
}

impl FoldState {
    fn take(&mut self, index: usize, instance: u64, missing: u64, record: &Record, sink: &mut RowSink<'_>) {
        if missing > 0 {
            let attempt = &self.attempts[index];
            let (heard_s, to_s) = (attempt.heard_s, attempt.time_s(record.monotonic_ns));
            let from_s = attempt.loss_began_s(heard_s).unwrap_or(heard_s);
            let reason = match self.gaps.len() < MOST_GAPS {
                true => format!("{missing} records never reached the store"),
                false => "some records never reached the store".into(),
            };
            let has_heartbeats = !attempt.recorded_until_s.is_empty();
            let gap = self.add_gap(index, GapKind::Records, (from_s.min(to_s), to_s), &reason);
            self.attempts[index].open_gap = has_heartbeats.then_some(gap);
        }
        self.records += 1;
        let attempt = &mut self.attempts[index];
        let at_s = attempt.time_s(record.monotonic_ns);
        attempt.heard_s = attempt.heard_s.max(at_s);
        // A worker that outlives the lead measures an idle machine, not the run.
        let outlived = |ended_s: f64| attempt.started_s < ended_s && at_s > ended_s + attempt.interval_s();
        let is_after_the_run = !attempt.start.lead && self.lead_ended_s.is_some_and(outlived);
        if let Some(uuid) = record.read_gpu_sample(&mut self.readings).filter(|_| !is_after_the_run) {
            return self.take_gpu_sample(uuid, at_s, index, sink);
        }
        let Some(kind) = record.kind() else { return };
        // The record after a hole may be of output that was read late, and so be older than those that are missing.
        if matches!(kind, Kind::Heartbeat(_) | Kind::Exit(_))
            && let Some(gap) = attempt.open_gap.take().and_then(|at| self.gaps.get_mut(at))
        {
            gap.to = gap.to.take().max(timestamp(at_s));
        }
        match kind {
            Kind::Heartbeat(beat) => {
                attempt.recorded_until_s.insert(instance, at_s - f64::from(beat.behind_ms) / 1e3);
            }
            Kind::Start(start) => {
                self.lead_ended_s.take_if(|ended_s| start.lead && at_s > *ended_s);
                attempt.started_s = attempt.started_s.min(at_s);
                attempt.start = start;
            }
            // An exit with no code is a later guess by `ship`, and never replaces what the agent saw.
            Kind::Exit(exit) if exit.code.is_none() && attempt.exit.is_some() => {}
            Kind::Exit(exit) => {
                if attempt.start.lead && exit.code == Some(0) {
                    self.lead_ended_s = Some(at_s);
                }
                attempt.exit = Some((at_s, exit));
            }
            Kind::Gap(gap) => {
                let mut span = (attempt.time_s(gap.from_monotonic_ns), attempt.time_s(gap.to_monotonic_ns));
                if gap.follows_a_death {
                    span.0 = attempt.loss_began_s(span.0).unwrap_or(attempt.started_s);
                }
                self.add_gap(index, gap.kind.parse().unwrap_or_default(), span, &gap.reason);
            }
            Kind::Output(output) => {
                // Without its first record, an attempt's cap is not known.
                let cap = Some(attempt.start.max_output_bytes).filter(|&cap| cap > 0);
                let cap = cap.unwrap_or(8 << 20);
                attempt.start.max_output_bytes = cap;
                self.output_bytes -= attempt.output.held_bytes;
                attempt.activity.last_output_s = at_s;
                Arc::make_mut(&mut attempt.output).push(output, cap);
                self.output_bytes += attempt.output.held_bytes;
                if self.output_bytes > MOST_OUTPUT_BYTES.max(cap.saturating_mul(2)) {
                    self.halve_longest_outputs();
                }
            }
            Kind::Attachment(attachment) => {
                let member = attempt.member.clone();
                let number = self.attempts[..=index].iter().filter(|other| other.member == member).count();
                if let Err(reason) =
                    Arc::make_mut(&mut self.attachments).push((member.as_str(), number), attachment)
                {
                    let is_one_of_many = self.gaps.len() >= MOST_GAPS;
                    self.add_gap(
                        index,
                        GapKind::Files,
                        (at_s, at_s),
                        if is_one_of_many { "more files are left out" } else { &reason },
                    );
                }
            }
            Kind::Machine(machine) => attempt.machine = Some(machine),
            Kind::Provenance(news) => {
                if !news.versions.is_empty() {
                    attempt.provenance.versions.clear();
                }
                let _ = attempt.provenance.merge(&news.encode_to_vec()[..]);
            }
            Kind::Stop(stop) => {
                (self.stopped_s, self.is_timed_out) = (Some(at_s), stop.is_timed_out);
                for attempt in self.attempts.iter_mut().filter(|attempt| attempt.started_s < at_s) {
                    let earlier_s = attempt.stopped_s.filter(|earlier_s| attempt.started_s < *earlier_s);
                    if earlier_s.is_none_or(|earlier_s| at_s < earlier_s) {
                        attempt.is_timed_out = stop.is_timed_out;
                    }
                    attempt.stopped_s = Some(at_s.min(earlier_s.unwrap_or(at_s)));
                }
            }
            Kind::GpuSample(_) | Kind::HostSample(_) | Kind::RdmaSample(_) if is_after_the_run => {}
            Kind::GpuInventory(inventory) => {
                attempt.has_inventory = true;
                attempt.gpu_uuids = inventory.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
                self.gpus.describe(inventory, attempt);
            }
            Kind::GpuSample(sample) => {
                self.readings = Readings::of_gpu(&sample);
                self.take_gpu_sample(&sample.subject, at_s, index, sink);
            }
            Kind::Unavailable(unavailable) => self.gpus.explain(unavailable, at_s),
            Kind::GpuUse(signs) => self.gpus.note_use(&signs, attempt),
            Kind::Xid(xid) => self.gpus.xid(xid, at_s, index),
            Kind::RdmaSample(sample) => attempt.host.port(&sample),
            Kind::HostSample(sample) => {
                let readings = attempt.host.sample(&sample, at_s);
                self.hosts.widen_to(attempt.interval_s());
                self.hosts.add(at_s, &attempt.host.charted(&readings, at_s));
                sink(attempt.row(Some(at_s), RowData::Host(&readings)));
            }
            Kind::Step(step) => {
                attempt.note_step(at_s);
                self.progress.step(step, at_s, index, attempt, sink);
            }
            Kind::Draw(draw) => {
                if self.progress.draw(draw, at_s, index, attempt, sink) {
                    attempt.note_step(at_s);
                }
            }
            Kind::Marker(marker) if marker.kind() == MarkerKind::RayJobFailed => {
                attempt.note_end_in_ray(true)
            }
            Kind::Marker(marker) if marker.kind() == MarkerKind::RayJobSucceeded => {
                attempt.note_end_in_ray(false)
            }
            Kind::Marker(marker) => self.progress.marker(marker, index),
            Kind::Fact(fact) => {
                self.progress.chart(&fact, at_s, index);
                self.progress.fact(fact, index)
            }
            Kind::Reported(reported) => self.progress.reported(reported),
            Kind::Collective(collective) => self.progress.collective(collective),
            Kind::Rank(rank) if rank.has_ended => self.progress.rank_ended(index),
            Kind::Rank(rank) => {
                rank.pid.inspect(|pid| self.progress.rank(rank.rank, *pid, index));
                self.ranks.describe(&rank, index, &self.attempts)
            }
            Kind::RankTimes(times) => {
                sink(attempt.row(Some(at_s).filter(|_| !attempt.start.saved_log), RowData::Rank(&times)));
                self.ranks.add(&times, index, &self.attempts);
            }
            Kind::Inside(inside) if inside.fault.is_empty() => self.ranks.is_meter_loaded = true,
            Kind::Inside(inside) => {
                // The steps have stopped because the meter has, and that is no hang.
                (attempt.activity.steps, attempt.activity.last_step_s) = (0, None);
                self.ranks.meter_fault.get_or_insert(inside.fault);
            }
            Kind::Failure(failure) => {
                if failure.kind() != FailureKind::Mention {
                    self.progress.crash(&failure.text, index);
                }
                attempt.failures.push(failure, at_s);
            }
            Kind::Standstill(record) => {
                LastStandstill::follow(&mut attempt.standstill, record, at_s, attempt.activity.last_step_s)
            }
        }
    }

    /// Of the readings that have just been decoded.
    fn take_gpu_sample(&mut self, uuid: &str, at_s: f64, index: usize, sink: &mut RowSink<'_>) {
        let readings = &self.readings;
        if let Some(number) = self.gpus.sample(uuid, readings, at_s, index, &self.attempts) {
            sink(self.attempts[index].row(Some(at_s), RowData::Gpu { number, uuid, readings }));
        }
    }

    /// `number` counts the run's attachments from 1.
    fn attach(&mut self, file: Attachment, at_s: f64, number: usize) {
        if file.name == names::ACCEPTANCE_FILE {
            let reason =
                json::object(&file.data).ok().and_then(|object| Some(object.get("reason")?.as_str()?.into()));
            self.accepted = Some(Acceptance {
                at: fine_timestamp(at_s).unwrap_or_default(),
                reason: reason.unwrap_or_default(),
            });
        } else if file.name == names::EDIT_FILE {
            let place = self.edits.partition_point(|(earlier_s, _)| *earlier_s <= at_s);
            self.edits.splice(place..place, Edit::read(&file.data).map(|edit| (at_s, edit)));
        } else {
            let _ = Arc::make_mut(&mut self.addenda).push(("attached", number), file);
        }
    }

    fn halve_longest_outputs(&mut self) {
        let longest = self.attempts.iter().map(|attempt| attempt.output.held_bytes).max().unwrap_or(0);
        self.attempts.iter_mut().for_each(|attempt| Arc::make_mut(&mut attempt.output).limit(longest / 2));
        self.output_bytes = self.attempts.iter().map(|attempt| attempt.output.held_bytes).sum();
    }

    /// Returns its place among the gaps.
    pub fn add_gap(
        &mut self,
        index: usize,
        kind: GapKind,
        (from_s, to_s): (f64, f64),
        reason: &str,
    ) -> usize {
        let attempt = &self.attempts[index];
        let timestamp = |unix_s| timestamp(unix_s).filter(|_| !attempt.start.saved_log);
        let (from, to) = (timestamp(from_s), timestamp(to_s));
        let is_full = self.gaps.len() >= MOST_GAPS;
        let alike =
            |gap: &GapResult| (&gap.member, &gap.kind, &*gap.reason) == (&attempt.member, &kind, reason);
        let joins = |&at: &usize| is_full || (self.gaps[at].from <= from && from <= self.gaps[at].to);
        let at = self.gaps.iter().rposition(alike).filter(joins).unwrap_or(self.gaps.len());
        match self.gaps.get_mut(at) {
            Some(gap) => gap.to = to.max(gap.to.take()),
            None => self.gaps.push(GapResult {
                member: attempt.member.clone(),
                kind,
                from,
                to,
                reason: reason.into(),
            }),
        }
        at
    }
}
