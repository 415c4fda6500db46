//! How figures and times are written, wherever they are shown.

use crate::{EndReason, RunResult, Status, Throughput};
use serde::Serialize;
use std::io;
use trainmeter_proto::text::is_unprintable;

/// The form of JSON in a run's files and in what `--json` prints.
pub fn pretty_json(value: &impl Serialize) -> String {
    let mut json = Vec::new();
    write_pretty_json(&mut json, value).ok().and_then(|()| String::from_utf8(json).ok()).unwrap_or_default()
}

/// The same, without all of it in memory.
pub fn write_pretty_json(mut to: impl io::Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(Escaping(&mut to), value)?;
    to.write_all(b"\n")
}

/// It counts on serde_json, which never writes a part of a character.
struct Escaping<W>(W);

impl<W: io::Write> io::Write for Escaping<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match bytes.iter().all(|byte| *byte <= b'~') {
            true => self.0.write_all(bytes)?,
            false => {
                self.0.write_all(escape_unprintable(String::from_utf8_lossy(bytes).into()).as_bytes())?
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// JSON allows some characters unescaped that would steer a terminal.
pub fn escape_unprintable(json: String) -> String {
    let is_raw = |character: char| character > '~' && is_unprintable(character);
    if (json.is_ascii() && !json.contains('\x7f')) || !json.contains(is_raw) {
        return json;
    }
    json.chars().map(|c| if is_raw(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

/// Four significant digits or the whole part, with thousands separated.
pub fn number(value: f64) -> String {
    // What rounds up to a power of ten has a digit more.
    let decimals =
        if value == 0.0 { 0.0 } else { (3.0 - (1.00005 * value.abs()).log10().floor()).clamp(0.0, 9.0) };
    let text = format!("{value:.*}", decimals as usize);
    let (sign, digits) = text.split_at(usize::from(value < 0.0));
    let (whole, fraction) = digits.split_at(digits.find('.').unwrap_or(digits.len()));
    let groups = whole.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    format!("{sign}{}{fraction}", Vec::from_iter(groups).join(","))
}

pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..60.0 => format!("{seconds:.1} s"),
        ..3600.0 => format!("{} min {} s", whole / 60, whole % 60),
        _ => format!("{} h {} min", whole / 3600, whole % 3600 / 60),
    }
}

/// Such as `98,304 tokens/s`.
pub fn rate(entry: &Throughput) -> Option<String> {
    Some(format!("{} {}", number(entry.rate()?), entry.scoped_unit()))
}

/// A status that is not known is a saved log's, unless no record could be read.
pub fn status(status: Status, records: u64) -> String {
    match (status, records) {
        (Status::Unknown, 0) => "damaged".into(),
        (Status::Unknown, _) => "saved log".into(),
        _ => status.to_string(),
    }
}

/// Such as `oom killed, exit code 137`, unless the job simply ended.
pub fn ending(result: &RunResult) -> Option<String> {
    let reason = result
        .end_reason
        .as_ref()
        .filter(|reason| !matches!(reason, EndReason::Exited | EndReason::LogEnded));
    let code = result.exit_code.filter(|&code| code != 0).map(|code| format!("exit code {code}"));
    let details =
        Vec::from_iter(reason.map(|reason| reason.to_string().replace('_', " ")).into_iter().chain(code));
    (!details.is_empty()).then(|| details.join(", "))
}

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// To the second, in UTC.
pub fn timestamp(unix_s: f64) -> Option<String> {
    Some(jiff::Timestamp::from_second(unix_s.floor() as i64).ok()?.to_string())
}

/// To the millisecond, since a script may store many logs in a second.
pub fn fine_timestamp(unix_s: f64) -> Option<String> {
    Some(format!("{:.3}", jiff::Timestamp::from_millisecond((unix_s * 1e3) as i64).ok()?))
}

/// Seven significant digits: more than any measurement has, and no `0.30000000000000004`.
pub fn tidy(value: f64) -> f64 {
    format!("{value:.6e}").parse::<f64>().unwrap_or(value) + 0.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_at_a_glance() {
        let shown = [1_234_567.8, 999.96, 98.7654, 0.039_147_6, 0.0, -123.4].map(number);
        assert_eq!(shown, ["1,234,568", "1,000", "98.77", "0.03915", "0", "-123.4"]);
    }
}
