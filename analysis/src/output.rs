//! Rebuilds an attempt's output from its pieces: the head and the tail.

use std::collections::BTreeMap;
use trainmeter_proto::Output;

#[derive(Default)]
pub struct OutputLog {
    /// By offset; they may overlap.
    head: BTreeMap<u64, Vec<u8>>,
    tail: BTreeMap<u64, Vec<u8>>,
    end: u64,
}

impl OutputLog {
    pub fn push(&mut self, output: Output, max_bytes: u64) {
        self.end = self.end.max(output.offset.saturating_add(output.data.len() as u64));
        let pieces = if output.offset < max_bytes / 2 { &mut self.head } else { &mut self.tail };
        let held = pieces.entry(output.offset).or_default();
        if output.data.len() > held.len() {
            *held = output.data;
        }
        let tail_start = self.tail_start(max_bytes);
        while let Some(first) = self.tail.first_entry()
            && first.key().saturating_add(first.get().len() as u64) <= tail_start
        {
            first.remove();
        }
    }

    fn tail_start(&self, max_bytes: u64) -> u64 {
        self.end.saturating_sub(max_bytes - max_bytes / 2)
    }

    /// The text, with a note wherever something is left out, and how many bytes of it are the job's.
    pub fn render(&self, max_bytes: u64, printed_bytes: Option<u64>) -> (Vec<u8>, u64) {
        let (mut text, mut position, mut kept) = (Vec::new(), 0, 0);
        let note = |text: &mut Vec<u8>, bytes: u64| {
            if bytes > 0 {
                text.extend(format!("\n[trainmeter: {bytes} bytes left out]\n").as_bytes());
            }
        };
        for (pieces, start) in [(&self.head, 0), (&self.tail, self.tail_start(max_bytes))] {
            for (&offset, data) in pieces {
                let from = offset.max(position).max(start);
                if let Some(new @ [_, ..]) = data.get((from - offset) as usize..) {
                    note(&mut text, from - position);
                    text.extend(new);
                    position = from.saturating_add(new.len() as u64);
                    kept += new.len() as u64;
                }
            }
        }
        note(&mut text, printed_bytes.unwrap_or(0).saturating_sub(position));
        (text, kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_pieces_count_once_and_the_middle_is_noted() {
        let mut log = OutputLog::default();
        for (offset, data) in [(0, "abcd"), (4, "efg"), (24, "yz"), (20, "uvwxyz")] {
            let data = data.into();
            log.push(Output { offset, data, stderr: false }, 8);
        }
        let expected = "abcd\n[trainmeter: 18 bytes left out]\nwxyz";
        assert_eq!(log.render(8, Some(26)), (expected.into(), 8));
    }
}
