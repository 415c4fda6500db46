//! Rebuilds an attempt's output from its pieces: the head and the tail.

use crate::ranks::Places;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::collections::BTreeMap;
use std::sync::Arc;
use trainmeter_model::{AttemptOutput, Member, OutputText};
use trainmeter_proto::Output;

/// Small pieces are joined up to this, so that memory stays near the text's size.
const JOINED_BYTES: usize = 16 << 10;
/// How far back the last lines are looked for.
const TAIL_BYTES: usize = 8 << 10;
const LONGEST_LINE: usize = 400;

#[derive(Clone, Serialize, Deserialize)]
pub struct OutputLog {
    /// By offset; they may overlap.
    pieces: BTreeMap<u64, ByteBuf>,
    end: u64,
    max_bytes: u64,
    pub held_bytes: u64,
}

impl Default for OutputLog {
    fn default() -> Self {
        Self { pieces: BTreeMap::new(), end: 0, max_bytes: u64::MAX, held_bytes: 0 }
    }
}

impl OutputLog {
    pub fn push(&mut self, Output { offset, data, .. }: Output, max_bytes: u64) {
        let Some(end) = offset.checked_add(data.len() as u64) else {
            return;
        };
        self.end = self.end.max(end);
        // A piece that begins within another, or where a small one ends, only extends it.
        let before = self.pieces.range(..=offset).next_back().filter(|(start, held)| {
            let held_end = **start + held.len() as u64;
            **start == offset || (offset <= held_end && held.len() < JOINED_BYTES)
        });
        let start = before.map_or(offset, |(start, _)| *start);
        let held = self.pieces.entry(start).or_default();
        let new = data.get(held.len() - (offset - start) as usize..).unwrap_or_default();
        held.extend_from_slice(new);
        self.held_bytes += new.len() as u64;
        self.limit(max_bytes);
    }

    /// From now on it keeps no more than this: half from the start and half from the end.
    pub fn limit(&mut self, max_bytes: u64) {
        self.max_bytes = self.max_bytes.min(max_bytes);
        let (head_end, tail_start) = (self.max_bytes / 2, self.tail_start());
        while let Some((&start, held)) = self.pieces.range(head_end..).next()
            && start + held.len() as u64 <= tail_start
        {
            self.held_bytes -= held.len() as u64;
            self.pieces.remove(&start);
        }
    }

    fn tail_start(&self) -> u64 {
        self.end.saturating_sub(self.max_bytes - self.max_bytes / 2)
    }

    /// As a terminal would have left them, without colours and empty lines.
    pub fn last_lines(&self, count: usize) -> String {
        let (mut tail, mut from) = (Vec::new(), self.end);
        for (&offset, data) in self.pieces.iter().rev() {
            let Some(part) = data.get(..(from - offset) as usize).filter(|_| tail.len() < TAIL_BYTES) else {
                break;
            };
            tail.splice(..0, part[part.len().saturating_sub(TAIL_BYTES)..].iter().copied());
            from = offset;
        }
        let text = String::from_utf8_lossy(&tail[tail.len().saturating_sub(TAIL_BYTES)..]);
        let lines =
            Vec::from_iter(text.lines().map(shown_line).filter(|line| !line.is_empty()).map(|line| {
                let more = line.chars().count().checked_sub(LONGEST_LINE).filter(|more| *more > 0);
                format!(
                    "{line:.LONGEST_LINE$}{}",
                    more.map_or(String::new(), |more| format!("… [{more} more characters]"))
                )
            }));
        lines[lines.len().saturating_sub(count)..].join("\n")
    }

    /// The text, with a note wherever something is left out, and how many bytes of it are the job's.
    pub fn render(&self, printed_bytes: Option<u64>) -> (Vec<u8>, u64) {
        self.render_from(0, printed_bytes)
    }

    fn render_from(&self, mut position: u64, printed_bytes: Option<u64>) -> (Vec<u8>, u64) {
        let (mut text, mut kept) = (Vec::new(), 0);
        let note = |text: &mut Vec<u8>, bytes: u64| {
            if bytes > 0 {
                text.extend(format!("\n[trainmeter: {bytes} bytes left out]\n").as_bytes());
            }
        };
        for (start, end) in [(0, self.max_bytes / 2), (self.tail_start(), u64::MAX)] {
            for (&offset, data) in self.pieces.range(..end) {
                let (from, to) = (offset.max(position).max(start), end.min(offset + data.len() as u64));
                if let Some(new @ [_, ..]) = data.get((from - offset) as usize..(to - offset) as usize) {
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

/// One attempt's output, which is copied only when it is asked for.
pub struct Printed {
    pub about: AttemptOutput,
    log: Arc<OutputLog>,
}

impl Printed {
    /// From that byte of the job's on, with a note wherever something is left out.
    pub fn text(&self, from: u64, is_running: bool) -> OutputText {
        let (mut bytes, _) = self.log.render_from(from, Some(self.about.end).filter(|_| self.about.is_kept));
        // The rest of a character may be on its way.
        let cut = bytes.utf8_chunks().last().filter(|_| is_running).map_or(0, |last| last.invalid().len());
        bytes.truncate(bytes.len() - cut);
        OutputText {
            text: String::from_utf8_lossy(&bytes).into(),
            end: self.about.end.saturating_sub(cut as u64),
        }
    }
}

pub(crate) fn of_each_attempt(places: &Places<'_>) -> Vec<Printed> {
    let (mut in_order, mut counts) = (Vec::from_iter(places.attempts), BTreeMap::<&Member, usize>::new());
    in_order.sort_by(|a, b| a.started_s.total_cmp(&b.started_s));
    let printed = in_order.into_iter().map(|attempt| {
        let (roster, printed_bytes) =
            (places.roster(attempt.index), attempt.exit.as_ref().and_then(|(_, exit)| exit.output_bytes));
        let about = AttemptOutput {
            member: attempt.member.clone(),
            attempt: *counts.entry(&attempt.member).and_modify(|count| *count += 1).or_insert(1),
            node: attempt.source.node.clone(),
            ranks: if roster.is_empty() {
                Vec::from_iter(places.only_rank(attempt.index))
            } else {
                roster.into()
            },
            is_kept: attempt.start.max_output_bytes > 0,
            end: attempt.output.end.max(printed_bytes.unwrap_or(0)),
        };
        Printed { about, log: attempt.output.clone() }
    });
    printed.collect()
}

/// As a terminal would have left it: its last draw, without colours.
pub fn shown_line(line: &str) -> String {
    let plain = |draw: &str| {
        let text = anstream::adapter::strip_str(draw).to_string();
        text.replace(|c: char| c.is_control() && c != '\t', "").trim_end().to_owned()
    };
    line.rsplit('\r').map(plain).find(|draw| !draw.is_empty()).unwrap_or_default()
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
        assert_eq!(log.render(Some(26)), (expected.into(), 8));
        log.limit(4);
        assert_eq!(log.render(Some(26)), ("ab\n[trainmeter: 22 bytes left out]\nyz".into(), 4));
    }
}
