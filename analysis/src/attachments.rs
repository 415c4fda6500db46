//! The files that jobs have written for us.

use serde_json::{Map, Value};
use std::collections::BTreeMap;
use trainmeter_proto::{Attachment, json, names};

const MOST_BYTES: usize = 256 << 20;

#[derive(Clone, Default)]
pub struct Attachments {
    /// By path in the run's folder. A later attempt's file replaces an earlier one's.
    pub files: BTreeMap<String, Vec<u8>>,
    pub metrics: Map<String, Value>,
    /// Files of which more pieces are to come.
    unfinished: BTreeMap<String, Vec<u8>>,
    bytes: usize,
}

impl Attachments {
    /// An error says why the file is not kept.
    pub fn push(
        &mut self,
        member: &str,
        Attachment { name, data, size, offset }: Attachment,
    ) -> Result<(), &'static str> {
        self.bytes += data.len();
        if self.bytes > MOST_BYTES {
            return Err("the run's files are past 256 MiB in all, and the rest are only in its records");
        }
        let path = match name.split_once('/').filter(|_| size.is_some()) {
            Some((folder @ ("config" | "output" | "result"), rest)) => {
                format!(
                    "{folder}/{member}/{}",
                    Vec::from_iter(rest.split('/').take(16).map(|part| names::stem(part, "file"))).join("/")
                )
            }
            _ => format!("result/{member}.{}", names::stem(&name, "file")),
        };
        let mut file = self.unfinished.remove(&path).filter(|_| offset > 0).unwrap_or_default();
        if file.len() as u64 != offset {
            return Err("part of a collected file is missing");
        }
        file.extend(data);
        if size.is_some_and(|size| (file.len() as u64) < size) {
            self.unfinished.insert(path, file);
            return Ok(());
        }
        // No store can hold a file and a folder of one name.
        let is_below =
            |path: &str, folder: &str| path.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'));
        self.files.retain(|other, _| !is_below(other, &path) && !is_below(&path, other));
        if path.starts_with("result/") {
            let object = json::object(&file).unwrap_or_default();
            self.metrics.extend(test_results(&object).unwrap_or(object));
        }
        self.files.insert(path, file);
        Ok(())
    }
}

/// TensorFlow's `TestResults`, whose `wallTime` holds any figure.
fn test_results(object: &Map<String, Value>) -> Option<Map<String, Value>> {
    let entries = object.get("entries")?["entry"].as_array()?.iter();
    entries
        .map(|entry| Some((entry["name"].as_str()?.into(), json::number(&entry["wallTime"])?.into())))
        .collect()
}
