//! Which runs a list shows, and in what order.

use serde::Deserialize;
use trainmeter_model::{RunQuery, key_value, status};

/// A request's parameters, as they came. An empty one allows anything.
#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct ListForm(pub Vec<(String, String)>);

/// A value may have commas too, as `gpus=0,1` has.
fn terms_in(text: &str) -> Vec<&str> {
    if text.split_terminator(',').all(RunQuery::is_term) {
        text.split_terminator(',').collect()
    } else {
        vec![text]
    }
}

fn words_in(text: &str) -> Vec<String> {
    let quoted = shlex::split(text).filter(|_| text.contains(['"', '\'']));
    quoted.unwrap_or_else(|| text.split_whitespace().map(Into::into).collect())
}

impl ListForm {
    pub fn get(&self, name: &str) -> &str {
        self.0.iter().rfind(|(own, _)| own == name).map_or("", |(_, value)| value)
    }

    /// Those that are not empty, other than these.
    pub fn without<'a>(&'a self, names: &'a [&str]) -> impl Iterator<Item = (&'a str, &'a str)> {
        let all = self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        all.filter(|(name, value)| !value.is_empty() && !names.contains(name))
    }

    /// The filters among them, where these others are a route's own.
    pub fn except(&self, names: &[&str]) -> Self {
        Self(self.without(names).map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// The values of a parameter that may be repeated, or have commas between them.
    pub fn list(&self, name: &str) -> Vec<String> {
        let parts = self.0.iter().filter(|(own, _)| own == name).flat_map(|(_, value)| value.split(','));
        parts.map(str::trim).filter(|part| !part.is_empty()).map(Into::into).collect()
    }

    /// Those of the search. Quotes keep a value with blanks together, as in a shell.
    pub fn words(&self) -> Vec<String> {
        words_in(self.get("q"))
    }

    pub fn query(&self) -> Result<RunQuery, String> {
        let mut query = RunQuery::default();
        for (name, value) in self.without(&["sort", "skip"]) {
            let mut parts = value.split_terminator(',');
            match name {
                "name" => query.name = Some(value.into()),
                "older_than" | "older-than" | "since" | "last" => {
                    query.add_term(&format!("{name}={value}"))?
                }
                "node" | "gpu" | "finding" => {
                    parts.try_for_each(|part| query.add_term(&format!("run.{name}={part}")))?
                }
                "status" => query.statuses.extend(parts.map(status).collect::<Result<Vec<_>, _>>()?),
                "label" => {
                    query
                        .labels
                        .extend(terms_in(value).into_iter().map(key_value).collect::<Result<Vec<_>, _>>()?)
                }
                "where" => terms_in(value).into_iter().try_for_each(|term| query.add_term(term.trim()))?,
                "q" => {
                    let (terms, words): (Vec<_>, Vec<_>) =
                        words_in(value).into_iter().partition(|word| RunQuery::is_term(word));
                    terms.iter().flat_map(|text| terms_in(text)).try_for_each(|term| query.add_term(term))?;
                    query.words.extend(words);
                }
                _ => {
                    return Err(format!(
                        "there is no filter `{name}`; there are name, label, status, node, gpu, finding, since, older_than, last, where and q"
                    ));
                }
            }
        }
        Ok(query)
    }
}
