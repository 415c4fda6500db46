//! Makes records of an experiment that kubebench or the EKS runner left. No I/O.
//!
//! The same files always give the same records, so importing twice stores nothing twice.

use anyhow::Result;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use trainmeter_agent::job::Description;
use trainmeter_agent::recorder::{SavedLog, collect};
use trainmeter_agent::redact::{Secrets, Withheld};
use trainmeter_kubernetes::{redacted, yaml};
use trainmeter_proto::Draw;
use trainmeter_proto::{Batch, Fact, FactKind, Figure, Kind, Reported, Scope, Unit, fact, json, names, text};
use trainmeter_store::sha256_of;

const OLD_RATE: &str = "total_images/sec";
const OLD_RESULT: &str = "result/result.json";
const LARGEST_LOG_BYTES: u64 = 1 << 30;
const LARGEST_OTHER_BYTES: u64 = 32 << 20;
/// Text in these formats is kept as a file, and not read as a log.
const DATA_FORMATS: [&str; 12] =
    ["csv", "tsv", "json", "yaml", "yml", "xml", "html", "svg", "md", "pbtxt", "py", "sh"];

pub struct Experiment {
    pub id: String,
    pub warnings: Vec<String>,
    logs: BTreeMap<String, Vec<u8>>,
    /// By their paths in the run.
    others: BTreeMap<String, Vec<u8>>,
    old_result: serde_json::Map<String, Value>,
    /// The SHA-256 of each file: first the text in `output/`, then the others.
    hashes: BTreeMap<(bool, String), String>,
}

/// Why a file is not even read.
pub fn why_left_out(path: &str, size_bytes: u64) -> Option<&'static str> {
    match path.split_once('/') {
        _ if path.split('/').any(|part| part.starts_with('.')) => Some("it is hidden"),
        Some(("output", _)) => (size_bytes > LARGEST_LOG_BYTES).then_some("it is larger than 1 GiB"),
        Some(("config" | "result", _)) => {
            (size_bytes > LARGEST_OTHER_BYTES).then_some("it is larger than 32 MiB")
        }
        _ => Some("it is not in config/, output/ or result/"),
    }
}

fn opening_of(content: &[u8], bytes: usize) -> String {
    text::decode(&content[..content.len().min(bytes)])
}

/// A log that was written over NFS may have holes.
fn is_text(path: &str, content: &[u8]) -> bool {
    path.ends_with(".log") || !opening_of(content, 4096).contains('\0')
}

/// The role and the rank that a log's name gives.
fn member_of(name: &str) -> (String, Option<u32>) {
    let stem = name.strip_suffix(".log").unwrap_or(name);
    let role = stem.trim_end_matches(|last: char| last.is_ascii_digit());
    match stem[role.len()..].parse() {
        Ok(rank) if ["worker", "ps", "master", "chief"].contains(&role) => (role.into(), Some(rank)),
        _ => (names::stem(stem, "log"), None),
    }
}

/// By its name or its content, since it holds a cluster's keys.
fn is_kubeconfig(path: &str, content: &[u8]) -> bool {
    let text = opening_of(content, 1 << 20);
    // YAML and JSON alike.
    let text = text.replace(['"', '\'', ' '], "");
    let has = |key: &str| text.contains(&format!("{key}:"));
    let is_a_config = text.split(['\r', '\n', ',', '{', '}']).any(|entry| entry == "kind:Config");
    path.to_lowercase().contains("kubeconfig")
        || has("client-key-data")
        || (has("users") && (is_a_config || (has("clusters") && has("contexts"))))
}

/// The file with its secrets taken out.
fn without_secrets(path: &str, content: Vec<u8>) -> Result<Vec<u8>, Withheld> {
    let may_be_a_manifest = path.starts_with("config/") || path.ends_with(".yaml") || path.ends_with(".yml");
    let documents = if may_be_a_manifest { yaml::read(&content).unwrap_or_default() } else { Vec::new() };
    let cleaned = Vec::from_iter(documents.iter().cloned().map(redacted));
    let content =
        if cleaned == documents { content } else { yaml::write(&cleaned).unwrap_or_default().into() };
    Secrets::default().file(content)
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
        let id = match names::check_run_id(folder_name) {
            Ok(()) => folder_name.into(),
            Err(_) if folder_name.is_ascii() => names::stem(folder_name, "experiment"),
            // Names in another script would all become the same.
            Err(_) => {
                format!("{}-{:.6}", names::stem(folder_name, "experiment"), sha256_of(folder_name.as_bytes()))
            }
        };
        Self {
            id,
            warnings: Vec::new(),
            logs: BTreeMap::new(),
            others: BTreeMap::new(),
            old_result: Default::default(),
            hashes: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, path: &str, content: Vec<u8>) {
        if is_kubeconfig(path, &content) {
            self.warnings.push(format!("{path} is left out: it looks like a kubeconfig"));
        } else if let Err(why) = self.keep(path, content) {
            self.warnings.push(format!("{path} is left out: {why}"));
        }
    }

    fn keep(&mut self, path: &str, content: Vec<u8>) -> Result<(), Withheld> {
        let (path, content) = match path {
            OLD_RESULT => {
                let warn = |reason| self.warnings.push(format!("{path} adds no keys: {reason}"));
                self.old_result = json::object(&content).map_err(warn).unwrap_or_default();
                ("config/result.json", content)
            }
            "config/result.json" => ("config/config.result.json", without_secrets(path, content)?),
            _ if path.starts_with("config/") => (path, without_secrets(path, content)?),
            _ => (path, content),
        };
        let name = path.strip_prefix("output/").filter(|_| is_text(path, &content));
        self.hashes.insert((name.is_none(), name.unwrap_or(path).into()), sha256_of(&content));
        let is_data = |name: &str| {
            name.rsplit_once('.')
                .is_some_and(|(_, format)| DATA_FORMATS.contains(&format.to_lowercase().as_str()))
        };
        let log = name.filter(|name| !is_data(name));
        // A log is kept under its member's name, and only up to a size.
        let is_kept_as_log = log.is_some_and(|name| {
            let (role, rank) = member_of(name);
            (rank.is_some() || name.strip_suffix(".log").unwrap_or(name) == role)
                && content.len() as u64 <= SavedLog::MAX_OUTPUT_BYTES
        });
        if !is_kept_as_log && content.len() as u64 <= LARGEST_OTHER_BYTES {
            self.others.insert(
                path.into(),
                if path.starts_with("config/") {
                    content.clone()
                } else {
                    without_secrets(path, content.clone())?
                },
            );
        } else if !is_kept_as_log {
            let fate = if log.is_some() {
                "is read whole, but only its start and its end are kept"
            } else {
                "is left out"
            };
            self.warnings.push(format!("{path} {fate}: it is larger than 32 MiB"));
        }
        if let Some(name) = log {
            self.logs.insert(name.into(), content);
        }
        Ok(())
    }

    pub fn digest(&self) -> String {
        let each = self.hashes.iter().map(|((_, path), sha256)| format!("{path} {sha256}\n"));
        format!("{:.16}", sha256_of(String::from_iter(each).as_bytes()))
    }

    /// How many logs there are. Each becomes an attempt of the run.
    pub fn log_count(&self) -> usize {
        self.logs.len().max(1)
    }

    fn logs_have_a_rate(&self) -> bool {
        self.logs.values().any(|content| {
            let log = SavedLog::open(
                Box::new(std::io::Cursor::new(content.clone())),
                &Description::default(),
                "",
                false,
                Secrets::default(),
            );
            let mut kinds = log
                .into_iter()
                .flatten()
                .flatten()
                .flat_map(|batch| batch.records)
                .filter_map(|record| record.kind());
            kinds.any(|kind| {
                matches!(kind, Kind::Reported(_))
                    || matches!(kind, Kind::Step(step) | Kind::Draw(Draw { step: Some(step), .. }) if !step.figures.is_empty())
            })
        })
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
        if let Some(value) = rate.filter(|rate| rate.is_normal() && *rate > 0.0 && !self.logs_have_a_rate()) {
            let figure = Figure::new(Unit::SamplesPerS, Scope::Job, value, 0.01);
            facts.push(Kind::Reported(Reported { source: "tf_cnn_benchmarks".into(), figure: Some(figure) }));
        }
        let metrics = (!rest.is_empty()).then(|| Value::from(rest).to_string());
        let files = self.others.iter().map(|(path, content)| (path.as_str(), &content[..]));
        let name = if self.others.contains_key("result/values.json") {
            "result/values.trainmeter.json"
        } else {
            "result/values.json"
        };
        let files = files.chain(metrics.as_ref().map(|metrics| (name, metrics.as_bytes())));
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
        let (mut batches, mut members) = (Vec::new(), BTreeSet::new());
        for (index, (path, content)) in std::mem::take(&mut self.logs).into_iter().enumerate().rev() {
            let identity = u64::from_str_radix(&sha256_of(format!("{digest} {path}").as_bytes())[..16], 16)?;
            let (mut role, rank) = member_of(&path);
            if !members.insert(rank.map_or(role.clone(), |rank| format!("{role}-{rank}"))) {
                role = format!("{role:.30}-{:.6}", sha256_of(path.as_bytes()));
            }
            let log = SavedLog::open(
                Box::new(std::io::Cursor::new(content)),
                &description,
                name,
                true,
                Secrets::default(),
            )?;
            // Last of all, so that the old result's keys outrank the logs'.
            let closing = if index == 0 { std::mem::take(&mut kept) } else { Vec::new() };
            for batch in log.of_member(&role, rank, identity, closing) {
                batches.push(batch?);
            }
        }
        Ok(batches)
    }
}
