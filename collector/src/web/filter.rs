//! Which runs a list shows, and in what order.

use serde::Deserialize;
use trainmeter_model::{RunQuery, key_value, status};

/// A request's parameters, as they came. An empty one allows anything.
#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct ListForm(pub Vec<(String, String)>);

impl ListForm {
    pub fn get(&self, name: &str) -> &str {
        self.0.iter().rfind(|(own, _)| own == name).map_or("", |(_, value)| value)
    }

    /// Those that are not empty, other than these.
    pub fn without<'a>(&'a self, names: &'a [&str]) -> impl Iterator<Item = (&'a str, &'a str)> {
        let all = self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        all.filter(|(name, value)| !value.is_empty() && !names.contains(name))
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
                "label" => query.labels.extend(parts.map(key_value).collect::<Result<Vec<_>, _>>()?),
                "where" => parts.try_for_each(|term| query.add_term(term.trim()))?,
                "q" => {
                    let (terms, words): (Vec<_>, Vec<_>) =
                        value.split_whitespace().partition(|word| RunQuery::is_term(word));
                    terms
                        .iter()
                        // A label's value may have commas, as `gpus=0,1` has.
                        .flat_map(|terms| match terms.split_terminator(',').all(RunQuery::is_term) {
                            true => terms.split_terminator(',').collect(),
                            false => vec![*terms],
                        })
                        .try_for_each(|term| query.add_term(term))?;
                    query.words.extend(words.into_iter().map(Into::into));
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
