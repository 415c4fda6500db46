//! Which runs a command or a request means. Flags, selections and a route's parameters are all the same terms.

use crate::{Meaning, RunSummary, Status, check_key, plain_text};
use serde_json::Value;
use std::cmp::Ordering;
use std::str::FromStr;
use std::time::Duration;
use strum::VariantNames;

/// A run must meet every field that is set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunQuery {
    pub ids: Vec<String>,
    pub name: Option<String>,
    pub labels: Vec<(String, String)>,
    /// Any one of these.
    pub statuses: Vec<Status>,
    /// Of the values that one key is to equal, any will do.
    pub conditions: Vec<Condition>,
    /// Each is part of the run's id or name, or of a label, a node, a GPU's name or a finding's kind.
    pub words: Vec<String>,
    /// Since the run ended. A run that still goes on has no age.
    pub older_than: Option<Duration>,
    /// It ended at this time or later, or still goes on.
    pub since: Option<Since>,
    /// Only so many of the newest runs that meet the other fields.
    pub last: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Since {
    Ago(Duration),
    UnixS(f64),
}

impl Since {
    pub fn unix_s(self, now_unix_s: f64) -> f64 {
        match self {
            Self::Ago(age) => now_unix_s - age.as_secs_f64(),
            Self::UnixS(at_s) => at_s,
        }
    }
}

/// Such as `loss<2`. [`RunSummary::look_up`] says what its key means.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub key: String,
    relation: Relation,
    pub value: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Relation {
    Equal,
    Unequal,
    /// The run's number compares so with the value, or, if that is allowed, is the same.
    Ordered(Ordering, bool),
}

/// The longer of two that begin alike comes first.
const RELATIONS: [(&str, Relation); 6] = [
    ("!=", Relation::Unequal),
    ("<=", Relation::Ordered(Ordering::Less, true)),
    (">=", Relation::Ordered(Ordering::Greater, true)),
    ("<", Relation::Ordered(Ordering::Less, false)),
    (">", Relation::Ordered(Ordering::Greater, false)),
    ("=", Relation::Equal),
];

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| !number.is_nan())
}

/// Whole words, since an A10 is no A100.
pub fn names_model(name: &str, model: &str) -> bool {
    let spaced = |text: &str| format!(" {} ", text.to_lowercase().replace(['-', '_'], " "));
    spaced(name).contains(&spaced(model))
}

impl Condition {
    fn is_equal(&self, meaning: Meaning<'_>, own: &Value) -> bool {
        let (text, wanted) = (plain_text(own), self.value.as_str());
        match (meaning, own) {
            (_, Value::Array(items)) => items.iter().any(|item| self.is_equal(meaning, item)),
            (_, Value::Number(own)) => own.as_f64() == number(wanted),
            (Meaning::Field("gpu"), _) => names_model(&text, wanted),
            (Meaning::Field("commit"), _) => !wanted.is_empty() && text.starts_with(wanted),
            (Meaning::Field("job"), _) => text == wanted || text.rsplit('/').next() == Some(wanted),
            (Meaning::Version, _) => text
                .strip_prefix(wanted)
                .is_some_and(|rest| !rest.starts_with(|next: char| next.is_ascii_digit())),
            _ => text == wanted,
        }
    }

    /// Fails for a value of another sort than its key has, which could only find nothing.
    fn check_value(&self, runs: &[RunSummary]) -> Result<(), String> {
        let Self { key, value, relation } = self;
        let known = || runs.iter().filter_map(|run| run.look_up(key)).filter(|(_, own)| !own.is_null());
        let why_not = |(meaning, own): (Meaning<'_>, Value)| match (meaning, own, relation) {
            (_, Value::Bool(_), _) if value.parse::<bool>().is_err() => Some("true or false"),
            (_, Value::Number(_), _) if number(value).is_none() => Some("a number"),
            (Meaning::Field(_), Value::String(_) | Value::Array(_), Relation::Ordered(..))
                if key != "job" =>
            {
                Some("text, which takes = or !=")
            }
            (_, own, _)
                if value.contains(' ')
                    && RunQuery::is_term(value)
                    && !RunQuery::is_term(&plain_text(&own)) =>
            {
                Some("one term; put commas between terms")
            }
            _ => None,
        };
        let reasons = known().map(why_not).collect::<Option<Vec<_>>>().unwrap_or_default();
        reasons
            .first()
            .map_or(Ok(()), |sort| Err(format!("`{key}` cannot be held against `{value}`: it is {sort}")))
    }

    fn holds(&self, run: &RunSummary) -> bool {
        let Some((meaning, own)) = run.look_up(&self.key) else { return self.relation == Relation::Unequal };
        let Relation::Ordered(wanted, may_be_equal) = self.relation else {
            return self.is_equal(meaning, &own) == (self.relation == Relation::Equal);
        };
        // A version is compared in as many parts as are given, and 2.10 comes after 2.9.
        let parts = |text: &str| {
            Vec::from_iter(text.split(['.', '+', 'a']).map_while(|part| part.parse::<u64>().ok()))
        };
        let order = match meaning {
            Meaning::Version => {
                let limit = parts(&self.value);
                Some(parts(&plain_text(&own)).into_iter().take(limit.len()).cmp(limit))
            }
            _ => number(&plain_text(&own))
                .zip(number(&self.value))
                .and_then(|(own, limit)| own.partial_cmp(&limit)),
        };
        order.is_some_and(|order| order == wanted || (may_be_equal && order.is_eq()))
    }
}

impl RunQuery {
    /// Whether this is a term, and not a run's id.
    pub fn is_term(text: &str) -> bool {
        text.contains(['=', '<', '>'])
    }

    /// Such as `name=bert`, `since=7d` or `loss<2`.
    pub fn add_term(&mut self, term: &str) -> Result<(), String> {
        let found = RELATIONS.iter().filter_map(|&(sign, relation)| Some((term.find(sign)?, sign, relation)));
        let (at, sign, relation) = found
            .min_by_key(|(at, ..)| *at)
            .filter(|(at, ..)| *at > 0)
            .ok_or(format!("`{term}` is no filter; expected such as name=bert, since=7d or loss<2"))?;
        let (key, value) = (term[..at].trim(), term[at + sign.len()..].trim());
        let has_second_sign = value.starts_with('=')
            || value.strip_prefix(['<', '>']).is_some_and(|rest| number(rest).is_some());
        if has_second_sign && relation == Relation::Equal {
            return Err(format!("in `{term}`, the sign is none of =, !=, <, <=, > and >="));
        }
        let is_number =
            || number(value).is_some() || value.split('.').all(|part| part.parse::<u64>().is_ok());
        match (key, relation) {
            ("name", Relation::Equal) => match self.name.take_if(|name| name != value) {
                None if self
                    .conditions
                    .iter()
                    .all(|known| known.key != key || known.relation != relation) =>
                {
                    self.name = Some(value.into())
                }
                first => {
                    self.conditions.extend(first.into_iter().chain([value.into()]).map(|value| Condition {
                        key: key.into(),
                        relation,
                        value,
                    }))
                }
            },
            ("older-than" | "older_than", Relation::Equal) => {
                set_once(key, &mut self.older_than, age(value)?)?
            }
            ("since", Relation::Equal) => set_once(key, &mut self.since, since(value)?)?,
            ("last", Relation::Equal) => set_once(key, &mut self.last, last(value)?)?,
            ("started" | "run.started", Relation::Ordered(..)) => {
                return Err(format!("for `{term}`, use since= or older-than="));
            }
            ("status", Relation::Equal) if status(value).is_ok() => self.statuses.push(status(value)?),
            // Any other `status` is a label of that name.
            ("status", _) if status(value).is_err() => {
                self.conditions.push(Condition { key: "label.status".into(), relation, value: value.into() })
            }
            (_, Relation::Ordered(..)) if !is_number() => {
                return Err(format!("in `{term}`, {sign} needs a number"));
            }
            _ => self.conditions.push(Condition { key: key.into(), relation, value: value.into() }),
        }
        Ok(())
    }

    /// Fails for a term that can mean nothing among these runs.
    pub fn check(&self, runs: &[RunSummary]) -> Result<(), String> {
        self.conditions.iter().try_for_each(|condition| match check_key(&condition.key, runs) {
            Err(_) if condition.key == "label.status" => status(&condition.value).map(drop),
            checked => checked.and_then(|()| condition.check_value(runs)),
        })
    }

    /// Leaves out `older_than`, `since` and `last`, which take a clock and the other runs.
    pub fn matches(&self, run: &RunSummary) -> bool {
        let has_word = |word: &String| {
            let texts = [&run.id, &run.name].into_iter().chain(run.labels.values()).chain(&run.gpu_names);
            let kinds = run.finding_kinds.iter().map(|kind| kind.as_str());
            let mut texts = texts.chain(&run.nodes).map(String::as_str).chain(kinds);
            texts.any(|text| text.to_lowercase().contains(&word.to_lowercase()))
        };
        let holds = |condition: &Condition| match condition.relation {
            Relation::Equal => {
                let is_alike =
                    |other: &&Condition| other.key == condition.key && other.relation == Relation::Equal;
                self.conditions.iter().filter(is_alike).any(|other| other.holds(run))
            }
            _ => condition.holds(run),
        };
        (self.ids.is_empty() || self.ids.contains(&run.id))
            && self.name.as_ref().is_none_or(|name| run.name == *name)
            && self.labels.iter().all(|(key, value)| run.labels.get(key) == Some(value))
            && (self.statuses.is_empty() || self.statuses.contains(&run.status))
            && self.conditions.iter().all(holds)
            && self.words.iter().all(has_word)
    }
}

/// Terms with commas between them, such as `name=bert,branch=main,last=5`.
impl FromStr for RunQuery {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut query = Self::default();
        text.split(',').try_for_each(|term| query.add_term(term.trim())).map(|()| query)
    }
}

/// A second value would silently undo the first.
pub fn set_once<T: PartialEq>(key: &str, known: &mut Option<T>, value: T) -> Result<(), String> {
    let is_new = known.as_ref().is_none_or(|known| *known == value);
    is_new.then(|| *known = Some(value)).ok_or(format!("`{key}` is given twice; give only one"))
}

/// Completing a folder's name in the shell adds a slash.
pub fn run_id(text: &str) -> Result<String, String> {
    let id = text.trim_end_matches('/');
    trainmeter_proto::names::check_run_id(id).map(|()| id.to_owned())
}

pub fn status(text: &str) -> Result<Status, String> {
    text.parse().map_err(|_| format!("a status is one of {}", Status::VARIANTS.join(", ")))
}

/// A bare number is refused: as seconds, `30` would select nearly every run.
pub fn age(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| "expected an age with its unit, such as 12h, 30d or 1y".into())
}

/// An age, or a date or a time, which is in UTC unless it says otherwise.
pub fn since(text: &str) -> Result<Since, String> {
    let in_utc = || {
        text.parse::<jiff::civil::DateTime>()
            .ok()
            .and_then(|time| jiff::tz::Offset::UTC.to_timestamp(time).ok())
    };
    match text.parse::<jiff::Timestamp>().ok().or_else(in_utc) {
        Some(time) => Ok(Since::UnixS(time.as_millisecond() as f64 / 1e3)),
        None => age(text)
            .map(Since::Ago)
            .map_err(|_| "expected an age such as 7d, or a date such as 2026-12-01".into()),
    }
}

pub fn last(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or_else(|| "`last` must be 1 or more".into())
}

pub fn key_value(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn run() -> RunSummary {
        let run = json!({
            "id": "a",
            "name": "bert",
            "status": "failed",
            "labels": {"branch": "main", "status": "draft", "bs": "64", "user": "team"},
            "nodes": ["n1", "n12"],
            "gpu_names": ["NVIDIA A100-SXM4-80GB"],
            "metrics": {"loss": 1.5, "eval": {"f1": 0.9}},
            "provenance": {"user": "root", "git_commit": "abc123", "versions": {"torch": "2.10.0+cu130"}},
        });
        serde_json::from_value(run).unwrap()
    }

    #[test]
    fn a_selection_must_match_in_every_term() {
        let matches = |text: &str| text.parse::<RunQuery>().map(|query| query.matches(&run()));
        let yes = "name=bert,branch=main status=lost,status=failed status=draft label.branch=main node=n12 \
            gpu=a100 gpu=A100-SXM4 loss<2 loss<=1.5 eval.f1>0.8 bs=32,bs=64 bs>9 bs!=32 commit=abc torch=2.10 \
            torch>2.9 torch>=2.10.0 name=x,name=bert,name=y user=team run.user=root status!=lost";
        yes.split_whitespace().for_each(|text| assert_eq!(matches(text), Ok(true), "{text}"));
        let no = "name=bert,branch=dev status=succeeded label.status=failed node=n gpu=A10 loss>1.5 bs=32 \
            loss>1,loss<1.2 commit=bc torch=2.1 torch>2.10 user=root absent<1";
        no.split_whitespace().for_each(|text| assert_eq!(matches(text), Ok(false), "{text}"));
        for text in [
            "a,name=bert",
            "last=0",
            "older-than=30",
            "since=7",
            "loss<low",
            "=1",
            "",
            "bs==32",
            "bs=>32",
            "last=1,last=2",
            "started>2020",
        ] {
            assert!(matches(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_key_that_no_run_has_is_an_error() {
        let check = |text: &str| text.parse::<RunQuery>().unwrap().check(&[run()]);
        assert_eq!([check("branch=dev"), check("note=x"), check("loss>9")], [Ok(()), Ok(()), Ok(())]);
        for text in ["excluded=yes", "loss=low", "node>3", "bs=32 repeat=1"] {
            assert!(check(text).is_err(), "{text}");
        }
        assert!(check("nmae=bert").is_err_and(|error| error.ends_with("the nearest is `name`")));
    }

    #[test]
    fn a_date_is_in_utc() {
        assert_eq!(since("1970-01-02"), Ok(Since::UnixS(86_400.0)));
        assert_eq!(since("1970-01-02T01:00+01:00"), Ok(Since::UnixS(86_400.0)));
    }
}
