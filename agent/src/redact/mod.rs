//! Takes secrets out of everything that leaves the job, before it reaches the spool.
//!
//! A value is a secret by the [`names`] beside it, by its [`shapes`], or because the job's
//! [`command`] or [`environment`] has it as one. Output is masked as a [`StreamRedactor`].

mod command;
mod environment;
mod files;
mod names;
mod shapes;
mod spellings;
mod stream;

pub use files::Withheld;
pub use names::is_secret_name;
pub use stream::StreamRedactor;

use memchr::memmem::Finder;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use trainmeter_proto::Draw;
use trainmeter_proto::{Kind, fact};

const REDACTED: &str = "[redacted]";
/// Shorter values, such as `1`, would match all over.
const SHORTEST_SECRET_BYTES: usize = 6;
/// So much of a known secret at the end of a read is taken for its start.
const SHORTEST_START_BYTES: usize = 4;
/// This many bytes from either end of a random key count as the key.
const END_BYTES: usize = 12;
const LONGEST_VALUE_BYTES: usize = 16 << 10;
/// For the command and for the environment, so that the record fits a batch.
const BUDGET_BYTES: usize = 512 << 10;

/// The values that one job is known to have as secrets.
#[derive(Default)]
pub struct Secrets(Vec<Known>);

struct Known {
    value: Vec<u8>,
    /// What is searched for, each with its offset in the value.
    pieces: Vec<(usize, Finder<'static>)>,
}

impl Known {
    /// A random key is also found by its two ends, since a traceback may wrap it over two lines.
    fn of(value: &str) -> Self {
        let (value, end) = (value.as_bytes(), value.len().saturating_sub(END_BYTES));
        let is_a_key = value.len() >= 2 * END_BYTES
            && shapes::looks_random(value)
            && value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-+/=".contains(byte));
        let pieces = if is_a_key {
            vec![0..END_BYTES, end..value.len()]
        } else {
            std::iter::once(0..value.len()).collect()
        };
        Self {
            value: value.into(),
            pieces: pieces
                .into_iter()
                .map(|piece| (piece.start, Finder::new(&value[piece]).into_owned()))
                .collect(),
        }
    }

    /// Each place where a piece is, and as much of the value as is around it.
    fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
        self.pieces.iter().flat_map(move |(offset, finder)| {
            finder.find_iter(text).map(move |at| {
                let ((text_before, text_after), (before, after)) =
                    (text.split_at(at), self.value.split_at(*offset));
                let back =
                    text_before.iter().rev().zip(before.iter().rev()).take_while(|(a, b)| a == b).count();
                at - back..at + text_after.iter().zip(after).take_while(|(a, b)| a == b).count()
            })
        })
    }
}

/// Cuts a text down to what is left of `budget`.
fn fit(mut text: String, budget: &mut usize) -> String {
    let allowed = LONGEST_VALUE_BYTES.min(*budget);
    if text.len() > allowed {
        text.truncate(text.floor_char_boundary(allowed));
        text.push('…');
    }
    *budget = budget.saturating_sub(text.len() + 4);
    text
}

/// Sorts the spans, and joins those that overlap.
fn joined(mut spans: Vec<Range<usize>>) -> Vec<Range<usize>> {
    spans.retain(|span| !span.is_empty());
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, kept| {
        let overlaps = next.start <= kept.end;
        kept.end = if overlaps { kept.end.max(next.end) } else { kept.end };
        overlaps
    });
    spans
}

fn replaced(text: &[u8], spans: Vec<Range<usize>>) -> Vec<u8> {
    let (mut kept, mut copied_to) = (Vec::with_capacity(text.len()), 0);
    for span in joined(spans) {
        kept.extend_from_slice(&text[copied_to..span.start]);
        kept.extend_from_slice(REDACTED.as_bytes());
        copied_to = span.end;
    }
    kept.extend_from_slice(&text[copied_to..]);
    kept
}

fn is_secret_variable(name: &str, value: &str) -> bool {
    let is_unexplained = !environment::bears_on_training(name, value) && !names::names_an_identifier(name);
    let is_one_word = !value.contains([' ', ':']) && !value.starts_with(['/', '.', '~']);
    is_secret_name(name)
        || names::mentions_a_password(name)
        || (is_unexplained && is_one_word && shapes::looks_random(value.as_bytes()))
}

impl Secrets {
    pub fn of(command: &[String], environment: &BTreeMap<String, String>) -> Self {
        let variables = environment.iter().filter(|(name, value)| is_secret_variable(name, value));
        let mut values = Vec::from_iter(
            variables.map(|(_, value)| value.as_str()).chain(command::secret_arguments(command)),
        );
        for text in command.iter().chain(environment.values()) {
            let mut within = Vec::new();
            shapes::find(text.as_bytes(), false, &mut within);
            values.extend(within.into_iter().filter_map(|span| text.get(span)));
        }
        let is_a_path = |value: &str| {
            value.starts_with('/')
                && std::path::Path::new(value).parent().is_some_and(|folder| folder != "/" && folder.exists())
        };
        let is_plain = |value: &str| shapes::is_plain(value.as_bytes()) && value.len() < 8;
        let lines = values.into_iter().filter(|value| !is_a_path(value)).flat_map(str::lines).map(str::trim);
        let lines = lines.filter(|line| {
            line.len() >= SHORTEST_SECRET_BYTES && !is_plain(line) && !line.starts_with("-----")
        });
        let spellings = lines.flat_map(spellings::of);
        Self(BTreeSet::<String>::from_iter(spellings).iter().map(|value| Known::of(value)).collect())
    }

    /// The secrets in this process's own environment.
    pub fn of_this_process() -> Self {
        Self::of(&[], &crate::process::environment())
    }

    fn find_known(&self, text: &[u8], may_go_on: bool) -> Vec<Range<usize>> {
        let mut spans = Vec::new();
        for known in &self.0 {
            let secret = &known.value;
            // A password of digits must not be found within a figure.
            let is_in_a_number = |span: &Range<usize>| {
                let beside = [span.start.checked_sub(1), Some(span.end)].map(|at| text.get(at?));
                secret.iter().all(u8::is_ascii_digit)
                    && (beside[0] == Some(&b'.') || beside.into_iter().flatten().any(u8::is_ascii_digit))
            };
            spans.extend(known.find(text).filter(|span| !is_in_a_number(span)));
            let lengths = (SHORTEST_START_BYTES..secret.len().min(text.len() + 1)).rev();
            let may_end_so = may_go_on && !text.ends_with(b"\n");
            let begun = lengths.take_while(|_| may_end_so).find(|&length| text.ends_with(&secret[..length]));
            spans.extend(begun.map(|length| text.len() - length..text.len()));
        }
        spans
    }

    /// With `may_go_on`, the text may have been cut within a secret.
    fn find(&self, text: &[u8], may_go_on: bool) -> Vec<Range<usize>> {
        let mut spans = self.find_known(text, may_go_on);
        shapes::find(text, may_go_on, &mut spans);
        spans
    }

    fn without_known(&self, text: &str) -> String {
        String::from_utf8_lossy(&replaced(text.as_bytes(), self.find_known(text.as_bytes(), false)))
            .into_owned()
    }

    /// Returns the text without its secrets, if it has any.
    fn cleaned(&self, text: &str) -> Option<String> {
        if text.len() < SHORTEST_SECRET_BYTES {
            return None;
        }
        let may_be_cut = text.len() + 4 > crate::logs::LONGEST_TEXT_BYTES;
        let spans = Some(self.find(text.as_bytes(), may_be_cut)).filter(|spans| !spans.is_empty())?;
        Some(String::from_utf8_lossy(&replaced(text.as_bytes(), spans)).into_owned())
    }

    /// Cleans the texts in what was read from the job's lines. Figures are read before that, so none is changed.
    pub fn clean(&self, kind: &mut Kind) {
        let clean = |text: &mut String| self.cleaned(text).map(|cleaned| *text = cleaned);
        kind.origin_mut().map(clean);
        if let Kind::Draw(draw) = kind {
            let _ = (clean(&mut draw.label), clean(&mut draw.unit));
        }
        match kind {
            Kind::Step(step) | Kind::Draw(Draw { step: Some(step), .. }) => {
                clean(&mut step.series);
                let renamed = Vec::from_iter(
                    step.metrics.keys().filter_map(|name| Some((name.clone(), self.cleaned(name)?))),
                );
                for (name, cleaned) in renamed {
                    step.metrics.remove(&name).map(|value| step.metrics.insert(cleaned, value));
                }
                step.null_metrics.iter_mut().for_each(|name| _ = clean(name));
            }
            Kind::Fact(fact) => {
                clean(&mut fact.name);
                if let Some(fact::Value::Text(text)) = &mut fact.value {
                    clean(text);
                }
            }
            Kind::Failure(failure) => {
                _ = [&mut failure.text, &mut failure.location, &mut failure.node].map(clean)
            }
            Kind::Standstill(standstill) => {
                let frames = standstill.processes.iter_mut().flat_map(|process| &mut process.frames);
                frames.for_each(|frame| _ = [&mut frame.file, &mut frame.function].map(clean));
            }
            Kind::Inside(inside) => _ = clean(&mut inside.fault),
            Kind::RankTimes(times) => _ = clean(&mut times.group),
            Kind::Gap(gap) => _ = clean(&mut gap.reason),
            Kind::Attachment(file) => _ = clean(&mut file.name),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secrets(command: &str, variables: &[(&str, &str)]) -> Secrets {
        let environment = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Secrets::of(&Vec::from_iter(command.split(' ').map(str::to_owned)), &environment)
    }

    #[test]
    fn a_secret_of_the_command_or_the_environment_is_found_with_no_name_beside_it() {
        let variables = [
            ("DATABASE_URL", "pg://me:of-url@db"),
            ("ACME", "a1b2c3d4e5f6g7h8i9"),
            ("PGPASSWORD", "a&b\"c d"),
        ];
        let secrets = secrets("train --api-key=joined --password hunter2", &variables);
        let text = r#"joined hunter2 of-url a1b2c3d4e5f6g7h8i9 a&b\"c d a%26b%22c+d"#;
        assert_eq!(secrets.cleaned(text).unwrap(), [REDACTED; 6].join(" "));
    }

    #[test]
    fn a_result_file_stays_json_with_its_figures() {
        let secrets = secrets("train --password 12345678", &[("GIT_COMMIT", "a1b2c3d4e5f6a1b2c3d4")]);
        let file =
            r#"{"hf_token": "a b", "pass": 0.12345678, "first_token": 2e-3, "at": "a1b2c3d4e5f6a1b2c3d4"}"#;
        assert_eq!(secrets.file(file.into()).unwrap(), file.replace("a b", REDACTED).as_bytes());
    }
}
