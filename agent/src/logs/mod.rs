//! Recognises throughput in a job's output. No I/O: bytes in, records out.
//!
//! [`lines`] cuts the bytes into lines, [`launchers`] takes the prefixes off
//! and says which rank spoke, and each of the [`formats`] reads the lines that
//! contain one of its hints. What comes out does not depend on where the bytes
//! were cut.

mod by_rank;
pub mod events;
mod formats;
mod found;
mod hints;
mod inside;
mod launchers;
mod lines;
mod pattern;
mod rank_times;
mod scan;
pub mod tensorboard;
#[cfg(test)]
mod tests;

pub use by_rank::RankLines;
pub(crate) use found::LONGEST_TEXT_BYTES;
pub use pattern::Pattern;
pub(crate) use scan::timestamp_s;

use formats::{FIRST_FALLBACK, FORMATS, Parser, hinted_formats};
use found::{Observer, ParserState};
use launchers::{Line, Unwrapper};
use lines::Splitter;
use std::collections::BTreeMap;
use trainmeter_proto::Kind;

/// More ranks than this share one state.
const MOST_ORIGINS: usize = 4096;

/// A record, and when the line that it came from arrived.
pub type Observation = (i64, Kind);

/// What the user has said that bears on reading the log.
#[derive(Clone, Default)]
pub struct ParseOptions {
    pub pattern: Option<Pattern>,
    pub samples_per_step: Option<f64>,
}

#[derive(Default)]
pub struct Reader {
    streams: BTreeMap<usize, (Splitter, Unwrapper)>,
    /// Counts the bytes of all streams, and so orders their lines.
    position: u64,
    recognisers: Recognisers,
}

#[derive(Default)]
struct Recognisers {
    advice: ParseOptions,
    /// By origin: a bit for each format that wants its next line, hint or no hint.
    listeners: BTreeMap<String, u64>,
    origins: BTreeMap<String, Origin>,
}

/// What one rank has said so far.
#[derive(Default)]
struct Origin {
    formats: BTreeMap<usize, Box<dyn Parser>>,
    pattern_matches: i64,
    memory: ParserState,
}

impl Reader {
    pub fn new(advice: ParseOptions) -> Self {
        let mut reader = Self::default();
        reader.recognisers.advice = advice;
        reader
    }

    /// Reads more of one stream, such as stdout, stderr or a file.
    pub fn push(&mut self, stream: usize, bytes: &[u8], arrived_ns: i64, out: &mut Vec<Observation>) {
        let (splitter, unwrapper) = self.streams.entry(stream).or_default();
        splitter.push(bytes, self.position, arrived_ns, |piece| {
            unwrapper.push(piece, &mut |line| self.recognisers.read(line, out));
        });
        self.position += bytes.len() as u64;
    }

    /// After lost output: the halves of two lines must not be read as one.
    pub fn skip_to_next_line(&mut self) {
        for stream in [0, 1] {
            self.streams.insert(stream, (Splitter::mid_line(), Unwrapper::default()));
        }
    }

    pub fn finish(mut self, out: &mut Vec<Observation>) {
        for (splitter, mut unwrapper) in self.streams.into_values() {
            let mut read = |line: Line<'_>| self.recognisers.read(line, out);
            splitter.finish(|piece| unwrapper.push(piece, &mut read));
            unwrapper.finish(&mut read);
        }
    }
}

impl Recognisers {
    fn read(&mut self, line: Line<'_>, out: &mut Vec<Observation>) {
        let hinted = hinted_formats(line.whole) | self.listeners.remove(line.origin).unwrap_or(0);
        if hinted == 0 && self.advice.pattern.is_none() {
            return;
        }
        let has_room = self.origins.len() < MOST_ORIGINS;
        let name = if has_room || self.origins.contains_key(line.origin) { line.origin } else { "" };
        if !self.origins.contains_key(name) {
            let mut origin = Origin::default();
            origin.memory.declared_batch = self.advice.samples_per_step;
            self.origins.insert(name.to_owned(), origin);
        }
        let Some(origin) = self.origins.get_mut(name) else {
            return;
        };
        let (line, known) = (Line { origin: name, ..line }, out.len());
        if let Some(pattern) = &self.advice.pattern {
            let mut found = Observer::new(pattern::SOURCE, &line, &mut origin.memory, out);
            pattern.read(&line, &mut origin.pattern_matches, &mut found);
        }
        for (index, format) in FORMATS.iter().enumerate().filter(|(index, _)| hinted >> index & 1 == 1) {
            if index >= FIRST_FALLBACK
                && out[known..].iter().any(|(_, kind)| !matches!(kind, Kind::Fact(_) | Kind::Failure(_)))
            {
                break;
            }
            let state = origin.formats.entry(index).or_insert_with(format.new);
            state.read(line.text, &mut Observer::new(format.name, &line, &mut origin.memory, out));
            if state.wants_next_line() {
                *self.listeners.entry(name.to_owned()).or_default() |= 1 << index;
            }
        }
    }
}
