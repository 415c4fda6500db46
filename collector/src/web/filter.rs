//! Which runs a list shows, and in what order.

use serde::{Deserialize, Serialize};
use std::cmp::Ordering;
use trainmeter_analysis::Brief;
use trainmeter_analysis::result::Status;

/// An empty field allows anything.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Filter {
    /// Words, each a `LABEL=VALUE` or a part of an id, a name, a label, a GPU's name or a finding's kind.
    pub q: String,
    pub name: String,
    pub status: String,
    /// A column, with `-` in front for the highest first.
    pub sort: String,
}

fn has_word(run: &Brief, word: &str) -> bool {
    if let Some((key, value)) = word.split_once('=') {
        return run.labels.get(key).is_some_and(|own| own == value);
    }
    let mut texts = [&run.id, &run.name]
        .into_iter()
        .chain(run.labels.values())
        .chain(&run.gpu_names)
        .chain(&run.finding_kinds);
    texts.any(|text| text.to_lowercase().contains(&word.to_lowercase()))
}

impl Filter {
    /// Without `sort`, the order stays.
    pub fn apply(&self, runs: &mut Vec<Brief>) -> Result<(), String> {
        if !self.status.is_empty() {
            serde_json::from_value::<Status>(self.status.as_str().into())
                .map_err(|error| format!("status: {error}"))?;
        }
        runs.retain(|run| {
            let fits = |wanted: &str, own: &str| wanted.is_empty() || wanted == own;
            fits(&self.name, &run.name)
                && fits(&self.status, &run.status.to_string())
                && self.q.split_whitespace().all(|word| has_word(run, word))
        });
        fn by_figure(a: Option<f64>, b: Option<f64>) -> Ordering {
            a.unwrap_or(f64::MIN).total_cmp(&b.unwrap_or(f64::MIN))
        }
        let order: fn(&Brief, &Brief) -> Ordering = match self.sort.trim_start_matches('-') {
            "" | "started" => |_, _| Ordering::Equal,
            "id" => |a, b| a.id.cmp(&b.id),
            "name" => |a, b| a.name.cmp(&b.name),
            "status" => |a, b| a.status.cmp(&b.status),
            "duration" => |a, b| by_figure(a.duration_s, b.duration_s),
            "gpus" => |a, b| a.gpu_count.cmp(&b.gpu_count),
            // Figures in unlike units say nothing of each other.
            "throughput" => |a, b| {
                let [a, b] = [a, b].map(|run| run.throughput.first());
                let by_unit = a
                    .map(|entry| (&entry.unit, &entry.scope))
                    .cmp(&b.map(|entry| (&entry.unit, &entry.scope)));
                by_unit.then(by_figure(a.and_then(|entry| entry.rate()), b.and_then(|entry| entry.rate())))
            },
            _ => {
                return Err(
                    "runs are sorted by id, name, status, started, duration, gpus or throughput".into()
                );
            }
        };
        runs.sort_by(order);
        if self.sort.starts_with('-') {
            runs.reverse();
        }
        Ok(())
    }
}
