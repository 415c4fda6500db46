//! A change to a run from outside its job. It is kept as a record, and later ones outrank earlier ones.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const PRECISIONS: [&str; 5] = ["bf16", "fp16", "fp8", "tf32", "fp32"];

/// What is not set stays as it was.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Edit {
    pub name: Option<String>,
    /// A label with no value is removed.
    pub labels: BTreeMap<String, Option<String>>,
    /// An empty one removes the note.
    pub note: Option<String>,
    pub excluded: Option<bool>,
    pub samples_per_step: Option<f64>,
    pub tokens_per_step: Option<f64>,
    pub flops_per_token: Option<f64>,
    pub parameters: Option<f64>,
    pub peak_tflops: Option<f64>,
    pub gpus: Option<u32>,
    pub precision: Option<String>,
}

impl Edit {
    pub fn read(file: &[u8]) -> Result<Self, String> {
        use trainmeter_proto::limits::{check_label_count, check_name};
        let edit: Self = serde_json::from_slice(file).map_err(|error| format!("it is no edit: {error}"))?;
        let mut texts = edit.labels.keys().chain(edit.labels.values().flatten()).chain(&edit.name);
        texts.try_for_each(|text| check_name(text)).and(check_label_count(edit.labels.len()))?;
        let amounts = [edit.samples_per_step, edit.tokens_per_step, edit.flops_per_token, edit.parameters];
        let mut amounts = amounts.into_iter().chain([edit.peak_tflops, edit.gpus.map(f64::from)]).flatten();
        match amounts.all(|amount| amount > 0.0) {
            true => Ok(edit),
            false => Err("the amounts of an edit must be above zero".into()),
        }
    }
}
