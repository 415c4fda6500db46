//! Puts one instance's records in order, each once, however they were stored.

use std::collections::BTreeMap;
use trainmeter_proto::Record;

#[derive(Default)]
pub struct Sequencer {
    last: u64,
    /// Records that were stored before an earlier one.
    early: BTreeMap<u64, Record>,
}

impl Sequencer {
    pub fn push(&mut self, record: Record, mut accept: impl FnMut(Record)) {
        if record.sequence > self.last.saturating_add(1) {
            self.early.entry(record.sequence).or_insert(record);
            return;
        }
        let mut next = (record.sequence > self.last).then_some(record);
        while let Some(record) = next {
            self.last = record.sequence;
            accept(record);
            next = self.early.remove(&self.last.saturating_add(1));
        }
    }

    /// The records that still wait, each with how many are missing just before it.
    pub fn finish(self) -> impl Iterator<Item = (u64, Record)> {
        let mut last = self.last;
        self.early.into_values().map(move |record| {
            let missing = record.sequence - last - 1;
            last = record.sequence;
            (missing, record)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_count_once_and_holes_are_counted() {
        let (mut sequencer, mut accepted) = (Sequencer::default(), Vec::new());
        for sequence in [1, 3, 1, 2, 3, 0, 7, 6, 7] {
            let record = Record { sequence, ..Record::default() };
            sequencer.push(record, |record| accepted.push(record.sequence));
        }
        assert_eq!(accepted, [1, 2, 3]);
        let rest = sequencer.finish().map(|(missing, record)| (missing, record.sequence));
        assert_eq!(Vec::from_iter(rest), [(2, 6), (0, 7)]);
    }
}
