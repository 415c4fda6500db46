//! Which runs one side of a comparison is.

use crate::Brief;
use crate::result::Status;
use std::str::FromStr;

/// Terms with commas between them: ids, or any of `name=NAME`, `LABEL=VALUE` and `last=N`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector {
    pub text: String,
    pub ids: Vec<String>,
    name: Option<String>,
    labels: Vec<(String, String)>,
    last: Option<usize>,
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut selector = Self { text: text.into(), ..Self::default() };
        for term in text.split(',').map(str::trim) {
            match term.split_once('=') {
                Some(("name", name)) => selector.name = Some(name.into()),
                Some(("last", count)) => {
                    selector.last = Some(
                        count.parse().ok().filter(|&count| count > 0).ok_or("`last` must be 1 or more")?,
                    )
                }
                Some((key, value)) => {
                    selector.labels.push((key.strip_prefix("label.").unwrap_or(key).into(), value.into()))
                }
                None => {
                    let id = term.trim_end_matches('/');
                    trainmeter_proto::names::check_run_id(id).map_err(|reason| {
                        format!("expected a run's id, or such as name=bert,last=5: {reason}")
                    })?;
                    selector.ids.extend((!selector.ids.iter().any(|known| known == id)).then(|| id.into()));
                }
            }
        }
        let has_filter = selector.name.is_some() || selector.last.is_some() || !selector.labels.is_empty();
        if has_filter && !selector.ids.is_empty() {
            Err("give ids or a selection, not both".into())
        } else {
            Ok(selector)
        }
    }
}

impl Selector {
    pub fn matches(&self, run: &Brief) -> bool {
        self.name.as_ref().is_none_or(|name| run.name == *name)
            && self.labels.iter().all(|(key, value)| run.labels.get(key) == Some(value))
    }

    fn latest<'a>(&self, runs: impl DoubleEndedIterator<Item = &'a Brief>) -> Vec<String> {
        let mut ids = Vec::from_iter(
            runs.rev()
                .filter(|run| self.matches(run))
                .take(self.last.unwrap_or(usize::MAX))
                .map(|run| run.id.clone()),
        );
        ids.reverse();
        ids
    }

    /// `runs` are oldest first. A failure must not be passed over for an older success.
    pub fn candidates(&self, runs: &[Brief]) -> Vec<String> {
        if self.ids.is_empty() { self.latest(runs.iter()) } else { self.ids.clone() }
    }

    /// Only good runs, and none that is a candidate. If one is in this series, `last` counts back from it.
    pub fn baselines(&self, runs: &[Brief], candidates: &[String]) -> Vec<String> {
        let is_own = |run: &Brief| self.last.is_some() && self.matches(run) && candidates.contains(&run.id);
        let runs = &runs[..runs.iter().rposition(is_own).unwrap_or(runs.len())];
        let is_fit =
            |run: &&Brief| run.is_good() && run.status != Status::Running && !candidates.contains(&run.id);
        if self.ids.is_empty() { self.latest(runs.iter().filter(is_fit)) } else { self.ids.clone() }
    }
}
