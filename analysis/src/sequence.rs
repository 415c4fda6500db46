//! Puts one instance's records in order, each once, however they were stored.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use trainmeter_proto::Record;

/// What a record costs while it waits, besides its payload.
const OVERHEAD_BYTES: usize = 128;

/// A set of sequence numbers, as the first and the last of each unbroken stretch.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Stretches(BTreeMap<u64, u64>);

impl Stretches {
    /// Returns whether it is new.
    fn insert(&mut self, sequence: u64) -> bool {
        if let Some(mut newest) =
            self.0.last_entry().filter(|newest| newest.get().checked_add(1) == Some(sequence))
        {
            newest.insert(sequence);
            return true;
        }
        let before = self.0.range(..=sequence).next_back().map(|(&first, &last)| (first, last));
        if before.is_some_and(|(_, last)| sequence <= last) {
            return false;
        }
        let last = sequence.checked_add(1).and_then(|next| self.0.remove(&next)).unwrap_or(sequence);
        let first = before.filter(|(_, last)| last + 1 == sequence).map_or(sequence, |(first, _)| first);
        self.0.insert(first, last);
        true
    }

    /// The first that comes after `sequence`.
    fn after(&self, sequence: u64) -> Option<u64> {
        let next = sequence.checked_add(1)?;
        let is_within = self.0.range(..=next).next_back().is_some_and(|(_, &last)| next <= last);
        if is_within { Some(next) } else { self.0.range(next..).next().map(|(&first, _)| first) }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sequencer {
    last: u64,
    /// Records that were stored before an earlier one.
    early: BTreeMap<u64, Record>,
    pub early_bytes: usize,
    /// When the collector received the first of those.
    pub waiting_since_s: Option<f64>,
    seen: Stretches,
    /// The sequence numbers that exist, if an earlier reading of the records has found them out.
    foreseen: Stretches,
    pub has_given_up: bool,
    /// A record has come after the later ones had been passed on without it.
    pub has_missed: bool,
}

impl Sequencer {
    /// For reading the same records again, without waiting for those that never came.
    pub fn again(&self) -> Self {
        Self { foreseen: self.seen.clone(), ..Self::default() }
    }

    fn expected(&self) -> u64 {
        self.foreseen.after(self.last).unwrap_or(self.last.saturating_add(1))
    }

    /// The sequence numbers that it has been given, as in `1-500,502-600`.
    pub fn seen(&self) -> String {
        Vec::from_iter(self.seen.0.iter().map(|(first, last)| format!("{first}-{last}"))).join(",")
    }

    /// Whether it has been given all of these, which are written as by [`Self::seen`].
    pub fn has_seen(&self, stretches: &str) -> bool {
        let bounds = |stretch: &str| {
            let (first, last) = stretch.split_once('-')?;
            first.parse::<u64>().ok().zip(last.parse::<u64>().ok())
        };
        stretches.split(',').filter_map(bounds).all(|(first, last)| {
            self.seen.0.range(..=first).next_back().is_some_and(|(_, &seen_last)| last <= seen_last)
        })
    }

    /// Whether it waits for a record that may never come.
    pub fn is_in_doubt(&self) -> bool {
        !self.early.is_empty() && self.foreseen.after(self.last).is_none()
    }

    /// `accept` gets each record with how many are missing just before it.
    pub fn push(&mut self, record: Record, mut accept: impl FnMut(u64, Record)) {
        if record.sequence == 0 || !self.seen.insert(record.sequence) {
            return;
        }
        if record.sequence <= self.last {
            self.has_missed = true;
            return;
        }
        if record.sequence > self.expected() {
            self.early_bytes += record.payload.len() + OVERHEAD_BYTES;
            // A copy, since a slice would keep its whole segment in memory.
            self.early.insert(record.sequence, Record { payload: record.payload.to_vec().into(), ..record });
            return;
        }
        let mut next = Some(record);
        while let Some(record) = next {
            accept(record.sequence - std::mem::replace(&mut self.last, record.sequence) - 1, record);
            if self.early.is_empty() {
                return;
            }
            next = self.early.remove(&self.expected());
            self.early_bytes -= next.as_ref().map_or(0, |next| next.payload.len() + OVERHEAD_BYTES);
        }
    }

    /// Passes on the records that wait, without the ones before them.
    pub fn give_up(&mut self, mut accept: impl FnMut(u64, Record)) {
        self.has_given_up |= !self.early.is_empty();
        for record in std::mem::take(&mut self.early).into_values() {
            accept(record.sequence - std::mem::replace(&mut self.last, record.sequence) - 1, record);
        }
        self.early_bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(sequencer: &mut Sequencer) -> Vec<(u64, u64)> {
        let mut accepted = Vec::new();
        for sequence in [1, 3, 1, 2, 3, 0, 7, 6, 7, u64::MAX] {
            let record = Record { sequence, ..Record::default() };
            sequencer.push(record, |missing, record| accepted.push((missing, record.sequence)));
        }
        accepted
    }

    #[test]
    fn repeats_count_once_and_a_second_reading_waits_for_no_hole() {
        let mut first = Sequencer::default();
        let mut accepted = feed(&mut first);
        assert_eq!(accepted, [(0, 1), (0, 2), (0, 3)]);
        let mut second = first.again();
        first.give_up(|missing, record| accepted.push((missing, record.sequence)));
        assert_eq!(accepted[3..], [(2, 6), (0, 7), (u64::MAX - 8, u64::MAX)]);
        assert_eq!((feed(&mut second), second.early_bytes), (accepted, 0));
        assert!(!first.has_missed);
        assert_eq!(first.seen(), format!("1-3,6-7,{0}-{0}", u64::MAX));
        assert_eq!(
            ["2-3,6-6", "1-4", "3-6", "1-3,8-8"].map(|some| first.has_seen(some)),
            [true, false, false, false]
        );
        first.push(Record { sequence: 4, ..Record::default() }, |_, _| panic!("it is out of order"));
        assert!(first.has_missed);
    }
}
