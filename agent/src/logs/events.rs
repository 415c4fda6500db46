//! Reads the lines that a job appends to `$TRAINMETER_EVENTS`.

use super::Observation;
use super::lines::{Piece, Splitter};
use serde_json::Value;
use trainmeter_proto::{Kind, Step, json};

pub const SOURCE: &str = "events";
const MOST_METRICS: usize = 64;
/// In the year 5138. A larger time is in milliseconds or finer.
const LATEST_UNIX_S: f64 = 1e11;

#[derive(Default)]
pub struct EventReader {
    splitter: Splitter,
    lines: Lines,
}

#[derive(Default)]
struct Lines {
    number: u64,
    rejected: Option<Rejected>,
}

pub struct Rejected {
    lines: u64,
    pub first_problem: String,
    pub first_ns: i64,
    pub last_ns: i64,
}

impl Rejected {
    pub fn summary(&self) -> String {
        let plural = if self.lines == 1 { "" } else { "s" };
        format!("{} line{plural} left out; {}", self.lines, self.first_problem)
    }
}

impl EventReader {
    pub fn push(&mut self, bytes: &[u8], arrived_ns: i64) -> Vec<Observation> {
        let mut found = Vec::new();
        self.splitter.push(bytes, 0, arrived_ns, |piece| found.extend(self.lines.read(&piece)));
        found
    }

    pub fn finish(&mut self) -> Vec<Observation> {
        let mut found = Vec::new();
        std::mem::take(&mut self.splitter).finish(|piece| found.extend(self.lines.read(&piece)));
        found
    }

    pub fn rejected(&self) -> Option<&Rejected> {
        self.lines.rejected.as_ref()
    }
}

impl Lines {
    fn read(&mut self, piece: &Piece<'_>) -> Option<Observation> {
        let (number, at_ns) = (self.number + 1, piece.stamp.arrived_ns);
        self.number += u64::from(piece.ends_line);
        if piece.text.trim().is_empty() {
            return None;
        }
        let reject = |problem| {
            let rejected = self.rejected.get_or_insert_with(|| Rejected {
                lines: 0,
                first_problem: format!(r#"line {number} of $TRAINMETER_EVENTS: {problem}, where {{"step": 7, "samples": 512}} is expected"#),
                first_ns: at_ns,
                last_ns: at_ns,
            });
            (rejected.lines, rejected.last_ns) = (rejected.lines + 1, at_ns);
        };
        Some((at_ns, Kind::Step(parse(piece.text).map_err(reject).ok()?)))
    }
}

fn parse(line: &str) -> Result<Step, String> {
    let mut object = json::object(line.as_bytes())?;
    let mut take = |key: &str, is_valid: fn(f64) -> bool, expected: &str| match object.shift_remove(key) {
        None | Some(Value::Null) => Ok(None),
        Some(value) => match json::number(&value) {
            Some(number) if number.is_finite() && number >= 0.0 && is_valid(number) => Ok(Some(number)),
            _ => Err(format!("\"{key}\" is {:.40} and not {expected}", value.to_string())),
        },
    };
    let step = take("step", |step| step.fract() == 0.0 && step < 1e15, "a whole number")?;
    let step = Step {
        source: SOURCE.into(),
        step: step.ok_or("it has no \"step\"")? as i64,
        samples: take("samples", |_| true, "a count")?,
        tokens: take("tokens", |_| true, "a count")?,
        unix_time_s: take("time", |time| time < LATEST_UNIX_S, "Unix seconds")?,
        ..Step::default()
    };
    let numbers = object.iter().filter_map(|(name, value)| Some((name.clone(), json::number(value)?)));
    Ok(Step {
        epoch: object.get("epoch").and_then(json::number).map(|epoch| epoch as i64),
        metrics: numbers.take(MOST_METRICS).collect(),
        ..step
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_line_is_named_and_costs_only_itself() {
        let mut reader = EventReader::default();
        let file = "\u{feff}{\"step\": 1, \"loss\": NaN}\r\n\r\n{'step': 2}\n{\"step\": -1}\n{\"step\": \"3.0\", \"tokens\": \"8\"}";
        let mut found = reader.push(file.as_bytes(), 0);
        found.extend(reader.finish());
        let [(_, Kind::Step(first)), (_, Kind::Step(last))] = &found[..] else {
            panic!("{found:?}");
        };
        assert!(first.metrics["loss"].is_nan());
        assert_eq!((last.step, last.tokens), (3, Some(8.0)));
        let rejected = reader.rejected().unwrap();
        assert!(rejected.summary().starts_with("2 lines left out; line 3 of"));
    }

    #[test]
    fn a_time_in_milliseconds_is_refused() {
        assert!(parse(r#"{"step": 1, "time": 1736240401000}"#).unwrap_err().contains("Unix seconds"));
    }
}
