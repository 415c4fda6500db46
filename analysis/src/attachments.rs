//! The files that jobs have written for us.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use trainmeter_proto::{Attachment, json, names};

const MOST_BYTES: usize = 256 << 20;

/// A member's name, and which of its attempts it is, from 1.
pub type Author<'a> = (&'a str, usize);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Attachments {
    /// By path in the run's folder, each with the attempt that wrote it.
    files: BTreeMap<String, (usize, ByteBuf)>,
    /// The JSON objects among them, by their writers in order of arrival.
    objects: Vec<((String, usize), Objects)>,
    /// Files of which more pieces are to come.
    unfinished: BTreeMap<String, ByteBuf>,
    bytes: usize,
}

/// By the file's name.
type Objects = BTreeMap<String, Map<String, Value>>;

/// Many jobs give the same ending to a file with an object on each line.
fn was_meant_as_an_object(name: &str, file: &[u8]) -> bool {
    name.ends_with(".json") && {
        let text = trainmeter_proto::text::decode(file);
        let has_an_object = text.lines().any(|line| line.starts_with('{'));
        text.trim_start().lines().next().is_none_or(|first| {
            !first.starts_with('[')
                && (has_an_object || first.starts_with('{'))
                && json::object_in(first).is_err()
        })
    }
}

impl Attachments {
    /// An error says why the file is not kept, or gives no metrics.
    pub fn push(
        &mut self,
        (member, attempt): Author<'_>,
        Attachment { name, data, size, offset }: Attachment,
    ) -> Result<(), String> {
        self.bytes += data.len();
        if self.bytes > MOST_BYTES {
            return Err(format!(
                "{name:.200} is only in the records, since the run's files are past 256 MiB in all"
            ));
        }
        let (path, name) = match name.split_once('/').filter(|_| size.is_some()) {
            Some((folder @ ("config" | "output" | "result"), rest)) => {
                (format!("{folder}/{member}/{}", names::storable_path(rest)), rest)
            }
            _ => {
                let file_name = format!("{member}.{}", name.replace('/', "-"));
                (format!("result/{}", names::storable_path(&file_name)), name.as_str())
            }
        };
        let mut file = self.unfinished.remove(&path).filter(|_| offset > 0).unwrap_or_default();
        if file.len() as u64 != offset {
            return Err(format!("part of {name:.200} is missing"));
        }
        file.extend(data);
        if size.is_some_and(|size| (file.len() as u64) < size) {
            self.unfinished.insert(path, file);
            return Ok(());
        }
        let object = path.starts_with("result/").then(|| json::object(&file));
        let outcome = match &object {
            Some(Err(fault)) if was_meant_as_an_object(name, &file) => {
                Err(format!("{name:.200} is kept, but gives no metrics: {fault}"))
            }
            _ => Ok(()),
        };
        if let Some(Ok(object)) = object {
            let writer = (member.to_owned(), attempt);
            let index = self.objects.iter().rposition(|(known, _)| *known == writer).unwrap_or_else(|| {
                self.objects.push((writer, Objects::new()));
                self.objects.len() - 1
            });
            self.objects[index].1.insert(name.into(), test_results(&object).unwrap_or(object));
        }
        self.make_way(&path, member, &file);
        self.files.insert(path, (attempt, file));
        outcome
    }

    /// Moves aside what an earlier attempt left at this path, above it or below it.
    fn make_way(&mut self, path: &str, member: &str, new: &[u8]) {
        let below = self.files.range(format!("{path}/")..format!("{path}0")).map(|(other, _)| other.as_str());
        let above = path.match_indices('/').map(|(end, _)| &path[..end]);
        for other in Vec::from_iter(below.chain(above).chain([path]).map(str::to_owned)) {
            if let Some((attempt, old)) =
                self.files.remove(&other).filter(|(_, old)| other != path || old[..] != *new)
            {
                let aside = other.replacen(&format!("/{member}"), &format!("/{member}.attempt-{attempt}"), 1);
                self.files.insert(names::storable_path(&aside), (attempt, old));
            }
        }
    }

    /// A later writer's value replaces an earlier one's. Where one writer's files disagree on a key,
    /// each value is also there under its file's name, so that none goes unjudged.
    pub fn metrics(&self) -> Map<String, Value> {
        let mut metrics = Map::new();
        for (_, objects) in &self.objects {
            let last: Map<String, Value> =
                objects.values().flatten().map(|(key, value)| (key.clone(), value.clone())).collect();
            let differing = objects.values().flatten().filter(|(key, value)| last[*key] != **value);
            let differing = std::collections::BTreeSet::from_iter(differing.map(|(key, _)| key));
            metrics.extend(last);
            for (name, object) in objects {
                let own = object.iter().filter(|(key, _)| differing.contains(key));
                let stem = name.strip_suffix(".json").unwrap_or(name);
                metrics.extend(own.map(|(key, value)| (format!("{stem}.{key}"), value.clone())));
            }
        }
        metrics
    }

    pub fn files(&self) -> impl Iterator<Item = (String, Vec<u8>)> {
        self.files.iter().map(|(path, (_, content))| (path.clone(), content.to_vec()))
    }
}

/// TensorFlow's `TestResults`, whose `wallTime` holds any figure.
fn test_results(object: &Map<String, Value>) -> Option<Map<String, Value>> {
    let entries = object.get("entries")?["entry"].as_array()?.iter();
    entries
        .map(|entry| Some((entry["name"].as_str()?.into(), json::number(&entry["wallTime"])?.into())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn collected(files: &[(usize, &str, &str)]) -> Attachments {
        let mut attachments = Attachments::default();
        for &(attempt, name, text) in files {
            let file =
                Attachment { name: name.into(), data: text.into(), size: Some(text.len() as u64), offset: 0 };
            attachments.push(("w-0", attempt), file).unwrap();
        }
        attachments
    }

    #[test]
    fn no_file_replaces_another() {
        let files = [(1, "output/a", "1"), (1, "output/b", "2"), (1, "output/c", "3")];
        let again = [(2, "output/a", "4"), (2, "output/b/inner", "5"), (2, "output/c", "3")];
        let paths = Vec::from_iter(collected(&[files, again].concat()).files().map(|(path, _)| path));
        let expected = ["w-0.attempt-1/a", "w-0.attempt-1/b", "w-0/a", "w-0/b/inner", "w-0/c"];
        assert_eq!(paths, expected.map(|path| format!("output/{path}")));
    }

    #[test]
    fn a_key_that_two_files_share_keeps_both_values() {
        let files =
            [(1, "result/b.json", r#"{"f1": 2, "n": 9}"#), (1, "result/a.json", r#"{"f1": 1, "n": 9}"#)];
        assert_eq!(Value::from(collected(&files).metrics()), json!({"f1": 2, "n": 9, "a.f1": 1, "b.f1": 2}));
    }
}
