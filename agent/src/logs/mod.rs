//! Recognises throughput in a job's output. No I/O: bytes in, records out.
//!
//! [`lines`] cuts the bytes into lines, [`launchers`] takes the prefixes off
//! and says which rank spoke, and each of the [`formats`] reads the lines that
//! contain one of its hints. What comes out does not depend on where the bytes
//! were cut.

pub mod events;
mod formats;
mod found;
mod launchers;
mod lines;
mod pattern;
mod scan;
#[cfg(test)]
mod tests;

pub use pattern::Pattern;

use formats::{FORMATS, Format, hinted_formats};
use found::{Found, Memory};
use launchers::{Line, Unwrapper};
use lines::Splitter;
use std::collections::BTreeMap;
use trainmeter_proto::Kind;

/// More ranks than this share one state.
const MOST_ORIGINS: usize = 4096;

/// A record, and when the line that it came from arrived.
pub type Observation = (i64, Kind);

#[derive(Default)]
pub struct Reader {
    streams: BTreeMap<usize, (Splitter, Unwrapper)>,
    /// Counts the bytes of all streams, and so orders their lines.
    position: u64,
    recognisers: Recognisers,
}

#[derive(Default)]
struct Recognisers {
    pattern: Option<Pattern>,
    origins: BTreeMap<String, Origin>,
}

/// What one rank has said so far.
#[derive(Default)]
struct Origin {
    formats: BTreeMap<usize, Box<dyn Format>>,
    pattern_matches: i64,
    memory: Memory,
}

impl Reader {
    pub fn new(pattern: Option<Pattern>) -> Self {
        let mut reader = Self::default();
        reader.recognisers.pattern = pattern;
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
        let hinted = hinted_formats(line.whole);
        if hinted == 0 && self.pattern.is_none() {
            return;
        }
        let has_room = self.origins.len() < MOST_ORIGINS;
        let name = if has_room || self.origins.contains_key(line.origin) { line.origin } else { "" };
        if !self.origins.contains_key(name) {
            self.origins.insert(name.to_owned(), Origin::default());
        }
        let Some(origin) = self.origins.get_mut(name) else {
            return;
        };
        let line = Line { origin: name, ..line };
        if let Some(pattern) = &self.pattern {
            let mut found = Found::new(pattern::SOURCE, &line, &mut origin.memory, out);
            pattern.read(&line, &mut origin.pattern_matches, &mut found);
        }
        for (index, format) in FORMATS.iter().enumerate().filter(|(index, _)| hinted >> index & 1 == 1) {
            let state = origin.formats.entry(index).or_insert_with(format.new);
            state.read(line.text, &mut Found::new(format.name, &line, &mut origin.memory, out));
        }
    }
}
