//! Chooses which of the job's output to record.
//!
//! The head goes out whole. After it, each tick sends only the newest few
//! lines, so that even a job killed together with its agent leaves its last
//! words; the end of the job sends what else the tail holds.

use std::collections::VecDeque;
use trainmeter_proto::{Kind, Output};
use trainmeter_supervisor::feed::Chunk;

const BYTES_PER_TICK: u64 = 32 << 10;
/// Small writes are joined, so that the tail's memory stays near its size.
const JOINED_BYTES: usize = 4 << 10;

pub struct OutputKeeper {
    head_bytes: u64,
    tail_bytes: u64,
    tail: VecDeque<Chunk>,
    /// The end of what the last tick sent.
    sent_to: u64,
}

fn end(chunk: &Chunk) -> u64 {
    chunk.offset + chunk.data.len() as u64
}

/// The part of `chunk` within `from..to`, as a record.
fn piece(chunk: &Chunk, from: u64, to: u64) -> Option<(i64, Kind)> {
    let (from, to) = (from.max(chunk.offset), to.min(end(chunk)));
    let range = (from < to).then(|| (from - chunk.offset) as usize..(to - chunk.offset) as usize)?;
    let output = Output { offset: from, data: chunk.data[range].to_vec(), stderr: chunk.stderr };
    Some((chunk.monotonic_ns, Kind::Output(output)))
}

impl OutputKeeper {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            head_bytes: max_bytes / 2,
            tail_bytes: max_bytes - max_bytes / 2,
            tail: VecDeque::new(),
            sent_to: 0,
        }
    }

    pub fn push(&mut self, chunk: Chunk, found: &mut Vec<(i64, Kind)>) {
        found.extend(piece(&chunk, 0, self.head_bytes));
        let chunk_end = end(&chunk);
        if chunk_end <= self.head_bytes {
            return;
        }
        match self.tail.back_mut() {
            Some(last)
                if (end(last), last.stderr) == (chunk.offset, chunk.stderr)
                    && last.data.len() < JOINED_BYTES =>
            {
                last.data.extend(chunk.data);
            }
            _ => self.tail.push_back(chunk),
        }
        let tail_start = chunk_end.saturating_sub(self.tail_bytes);
        while self.tail.pop_front_if(|first| end(first) <= tail_start).is_some() {}
    }

    pub fn tick(&mut self, found: &mut Vec<(i64, Kind)>) {
        let (Some(first), Some(last)) = (self.tail.front(), self.tail.back()) else {
            return;
        };
        let newest = end(last).saturating_sub(BYTES_PER_TICK.min(self.tail_bytes));
        let from = newest.max(self.sent_to).max(self.head_bytes);
        let holds_nothing_unsent = from <= first.offset.max(self.head_bytes);
        self.sent_to = end(last);
        self.send_from(from, found);
        if holds_nothing_unsent {
            self.tail.clear();
        }
    }

    pub fn finish(self, found: &mut Vec<(i64, Kind)>) {
        let tail_start = self.tail.back().map_or(0, end).saturating_sub(self.tail_bytes);
        self.send_from(tail_start.max(self.head_bytes), found);
    }

    fn send_from(&self, from: u64, found: &mut Vec<(i64, Kind)>) {
        found.extend(self.tail.iter().filter_map(|chunk| piece(chunk, from, u64::MAX)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ranges recorded when the job prints these amounts, with a tick after each.
    fn recorded(max_bytes: u64, amounts: &[usize]) -> Vec<(u64, u64)> {
        let (mut keeper, mut found, mut offset) = (OutputKeeper::new(max_bytes), Vec::new(), 0);
        for &amount in amounts {
            let chunk = Chunk { monotonic_ns: 0, offset, stderr: false, data: vec![b'x'; amount] };
            offset += amount as u64;
            keeper.push(chunk, &mut found);
            keeper.tick(&mut found);
        }
        keeper.finish(&mut found);
        let range = |(_, kind)| match kind {
            Kind::Output(output) => (output.offset, output.offset + output.data.len() as u64),
            _ => unreachable!(),
        };
        found.into_iter().map(range).collect()
    }

    #[test]
    fn a_quiet_job_is_recorded_once_as_it_goes() {
        assert_eq!(recorded(200, &[80, 40, 30]), [(0, 80), (80, 100), (100, 120), (120, 150)]);
    }

    #[test]
    fn a_flood_leaves_its_head_its_newest_lines_and_at_the_end_its_tail() {
        assert_eq!(
            recorded(200_000, &[1_000_000]),
            [(0, 100_000), (1_000_000 - BYTES_PER_TICK, 1_000_000), (900_000, 1_000_000)]
        );
    }

    #[test]
    fn a_cap_of_zero_records_nothing() {
        assert_eq!(recorded(0, &[10, 100_000]), []);
    }
}
