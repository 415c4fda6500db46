//! Makes records of an experiment that kubebench or the EKS runner left. No I/O.
//!
//! The same files always give the same records, so importing twice stores nothing twice.

use crate::{redacted, yaml};
use anyhow::Result;
use serde_json::Value;
use std::collections::BTreeMap;
use trainmeter_agent::recorder::{SavedLog, collect, redact};
use trainmeter_agent::run::Description;
use trainmeter_collector::sha256_of;
use trainmeter_proto::{Batch, Fact, FactKind, Figure, Kind, Reported, Scope, Unit, fact, json, names};

const OLD_RATE: &str = "total_images/sec";
const OLD_RESULT: &str = "result/result.json";
const LARGEST_LOG_BYTES: u64 = 1 << 30;
const LARGEST_OTHER_BYTES: u64 = 32 << 20;

pub struct Experiment {
    pub id: String,
    pub warnings: Vec<String>,
    logs: BTreeMap<String, Vec<u8>>,
    /// By their paths in the run.
    others: BTreeMap<String, Vec<u8>>,
    old_result: serde_json::Map<String, Value>,
}

pub fn is_wanted(path: &str, size_bytes: u64) -> bool {
    let is_hidden = path.split('/').any(|part| part.starts_with('.'));
    match path.split_once('/').filter(|_| !is_hidden) {
        Some(("output", _)) => size_bytes <= LARGEST_LOG_BYTES,
        Some(("config" | "result", _)) => size_bytes <= LARGEST_OTHER_BYTES,
        _ => false,
    }
}

/// By its name or its content, since it holds a cluster's keys.
fn is_kubeconfig(path: &str, content: &[u8]) -> bool {
    let text = yaml::decode(&content[..content.len().min(1 << 20)]).unwrap_or_default();
    // YAML and JSON alike.
    let text = text.replace(['"', '\'', ' '], "");
    let has = |key: &str| text.contains(&format!("{key}:"));
    let is_a_config = text.split(['\r', '\n', ',', '{', '}']).any(|entry| entry == "kind:Config");
    path.to_lowercase().contains("kubeconfig")
        || has("client-key-data")
        || (has("users") && (is_a_config || (has("clusters") && has("contexts"))))
}

/// As it is, unless it has a secret.
fn without_secrets(content: Vec<u8>) -> Vec<u8> {
    let documents = yaml::read(&content).unwrap_or_default();
    let cleaned = Vec::from_iter(documents.iter().cloned().map(redacted));
    let content =
        if cleaned == documents { content } else { yaml::write(&cleaned).unwrap_or_default().into() };
    String::from_utf8(content)
        .map_or_else(|binary| binary.into_bytes(), |text| redact::by_name("", &text, &[]).into())
}

/// The name and the minute in `NAME-YYYYMMDDHHMM-XXXX`, or in the same with a year of two digits.
fn name_and_minute(id: &str) -> Option<(&str, String)> {
    let (name, digits) = id.rsplit_once('-')?.0.rsplit_once('-')?;
    let digits = if digits.len() == 10 { format!("20{digits}") } else { digits.into() };
    let minute =
        jiff::civil::DateTime::strptime("%Y%m%d%H%M", &digits).ok().filter(|_| digits.len() == 12)?;
    Some((name, minute.strftime("%FT%R").to_string()))
}

impl Experiment {
    pub fn new(folder_name: &str) -> Self {
        let id = names::check_run_id(folder_name)
            .map_or_else(|_| names::stem(folder_name, "experiment"), |()| folder_name.into());
        Self {
            id,
            warnings: Vec::new(),
            logs: BTreeMap::new(),
            others: BTreeMap::new(),
            old_result: Default::default(),
        }
    }

    pub fn add(&mut self, path: &str, content: Vec<u8>) {
        let is_text = !content[..content.len().min(4096)].contains(&0) || content.starts_with(b"\xff\xfe");
        if is_kubeconfig(path, &content) {
            self.warnings.push(format!("{path} looks like a kubeconfig, and is left out"));
        } else if path == OLD_RESULT {
            let text = yaml::decode(&content).map_or(content.clone(), String::into_bytes);
            self.old_result = json::object(&text)
                .map_err(|reason| self.warnings.push(format!("{path} adds no keys: {reason}")))
                .unwrap_or_default();
            self.others.insert("config/result.json".into(), content);
        } else if path.starts_with("config/") {
            self.others.insert(path.into(), without_secrets(content));
        } else if let Some(name) = path.strip_prefix("output/").filter(|_| is_text) {
            self.logs.insert(name.into(), content);
        } else if content.len() as u64 <= LARGEST_OTHER_BYTES {
            self.others.insert(path.into(), content);
        } else {
            self.warnings.push(format!("{path} is large and not text, and is left out"));
        }
    }

    pub fn digest(&self) -> String {
        let each = self
            .logs
            .iter()
            .chain(&self.others)
            .map(|(path, content)| format!("{path} {}\n", sha256_of(content)));
        format!("{:.16}", sha256_of(String::from_iter(each).as_bytes()))
    }

    /// Text stays at the top of the result, where kubebench had it. The rest become metrics.
    fn kept(&self) -> Vec<Kind> {
        let (mut facts, mut rest) = (Vec::new(), serde_json::Map::new());
        let rate = self.old_result.get(OLD_RATE).and_then(json::number);
        for (name, value) in self.old_result.clone() {
            let Some(text) = value.as_str().filter(|text| text.len() < 4096) else {
                rest.insert(name, value);
                continue;
            };
            // tf_cnn_benchmarks' other keys are settings; any other post-processor's figures are results.
            rest.extend(
                json::number(&value).filter(|_| rate.is_none()).map(|number| (name.clone(), number.into())),
            );
            let value = Some(fact::Value::Text(text.into()));
            facts.push(Kind::Fact(Fact {
                source: "import".into(),
                kind: FactKind::Kubebench.into(),
                name,
                value,
            }));
        }
        if let Some(value) = rate.filter(|rate| rate.is_normal() && *rate > 0.0 && self.logs.is_empty()) {
            let figure = Figure::new(Unit::SamplesPerS, Scope::Job, value, 0.01);
            facts.push(Kind::Reported(Reported { source: "tf_cnn_benchmarks".into(), figure: Some(figure) }));
        }
        let metrics = (!rest.is_empty()).then(|| Value::from(rest).to_string());
        let files = self.others.iter().map(|(path, content)| (path.as_str(), &content[..]));
        let files = files.chain(metrics.as_ref().map(|metrics| ("result/values.json", metrics.as_bytes())));
        facts.into_iter().chain(files.flat_map(|(path, content)| collect::pieces(path, content))).collect()
    }

    pub fn batches(mut self) -> Result<Vec<Batch>> {
        let (digest, mut kept) = (self.digest(), self.kept());
        let (name, minute) =
            name_and_minute(&self.id).map_or((&*self.id, None), |(name, minute)| (name, Some(minute)));
        let labels = [(names::IMPORTED_LABEL.into(), digest.clone())]
            .into_iter()
            .chain(minute.map(|minute| ("created".into(), minute)));
        let description = Description {
            name: Some(name.into()),
            run_id: Some(self.id.clone()),
            label: vec![labels.collect()],
            ..Description::default()
        };
        if self.logs.is_empty() {
            self.logs.insert("log".into(), Vec::new());
        }
        let mut batches = Vec::new();
        for (index, (path, content)) in std::mem::take(&mut self.logs).into_iter().enumerate().rev() {
            let identity = u64::from_str_radix(&sha256_of(format!("{digest} {path}").as_bytes())[..16], 16)?;
            let stem = path.strip_suffix(".log").unwrap_or(&path);
            let role = stem.trim_end_matches(|last: char| last.is_ascii_digit());
            let (role, rank) = match stem[role.len()..].parse() {
                Ok(rank) if ["worker", "ps", "master", "chief"].contains(&role) => (role, Some(rank)),
                _ => (stem, None),
            };
            let log = SavedLog::open(Box::new(std::io::Cursor::new(content)), &description, name, true)?;
            // Last of all, so that the old result's keys outrank the logs'.
            let closing = if index == 0 { std::mem::take(&mut kept) } else { Vec::new() };
            for batch in log.of_member(role, rank, identity, closing) {
                batches.push(batch?);
            }
        }
        Ok(batches)
    }
}
