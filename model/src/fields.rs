//! The named values of a run, by which runs are chosen, sorted, grouped and listed.

use crate::{RunSummary, Throughput};
use serde_json::{Value, json};
use std::cmp::Ordering;
use trainmeter_proto::json;

type Read = fn(&RunSummary) -> Value;

/// Every run has these, though their values may be null.
pub const FIELDS: [(&str, Read); 25] = [
    ("id", |run| json!(run.id)),
    ("name", |run| json!(run.name)),
    ("status", |run| json!(run.status)),
    ("started", |run| json!(run.started_at)),
    ("duration", |run| json!(run.duration_s)),
    ("throughput", |run| json!(run.throughput.first().and_then(Throughput::rate))),
    ("unit", |run| json!(run.throughput.first().map(Throughput::scoped_unit))),
    ("mfu", |run| json!(run.efficiency.mfu)),
    ("steps", |run| json!(run.steps.last)),
    ("gpus", |run| json!(Some(run.gpu_count).filter(|count| *count > 0))),
    ("gpu", |run| json!(run.gpu_names)),
    ("ranks", |run| json!(run.world_size)),
    ("node", |run| json!(run.nodes)),
    ("nodes", |run| json!(run.nodes)),
    ("finding", |run| json!(run.finding_kinds)),
    ("findings", |run| json!(run.finding_kinds)),
    ("crash", |run| json!(run.crash)),
    ("labels", |run| run.labels.iter().map(|(key, value)| format!("{key}={value}")).collect()),
    ("note", |run| json!(run.note)),
    ("excluded", |run| json!(run.excluded)),
    ("namespace", |run| json!(run.namespace)),
    ("user", |run| json!(run.provenance.user)),
    ("job", |run| json!(run.provenance.slurm_job.as_ref().or(run.provenance.kubernetes_job.as_ref()))),
    ("commit", |run| json!(run.provenance.git_commit)),
    ("dirty", |run| json!(run.provenance.git_dirty)),
];

/// A label of one of these names must be written as `label.NAME`.
const NEVER_LABELS: [&str; 3] = ["id", "name", "status"];

pub fn key_of_label(label: &str) -> String {
    format!("{}{label}", if NEVER_LABELS.contains(&label) { "label." } else { "" })
}

/// What a key has been found to mean in one run.
#[derive(Clone, Copy, PartialEq)]
pub enum Meaning<'a> {
    Label,
    Field(&'a str),
    Version,
    Metric,
}

impl RunSummary {
    /// A key is a label's, or else a field's, a version's or a metric's. `label.`, `run.`, `version.` or `metric.`
    /// before it leaves no doubt.
    pub fn look_up<'a>(&self, key: &'a str) -> Option<(Meaning<'a>, Value)> {
        let label = |key: &str| Some((Meaning::Label, json!(self.labels.get(key)?)));
        let field = |key: &'a str| {
            FIELDS.iter().find(|(name, _)| *name == key).map(|(_, read)| (Meaning::Field(key), read(self)))
        };
        let version = |key: &str| Some((Meaning::Version, json!(self.provenance.versions.get(key)?)));
        let metric = |key: &str| {
            let (_, value) = json::leaves(&self.metrics).into_iter().find(|(name, _)| name == key)?;
            Some((Meaning::Metric, value.clone()))
        };
        let said = match key.split_once('.') {
            Some(("label", key)) => return label(key),
            Some(("run", key)) => field(key),
            Some(("version", key)) => version(key),
            Some(("metric", key)) => metric(key),
            _ => field(key).filter(|_| NEVER_LABELS.contains(&key)),
        };
        said.or_else(|| label(key)).or_else(|| field(key)).or_else(|| version(key)).or_else(|| metric(key))
    }

    /// Null if the run has none.
    pub fn value(&self, key: &str) -> Value {
        self.look_up(key).map_or(Value::Null, |(_, value)| value)
    }
}

/// A value as one text, which is empty if there is none.
pub fn plain_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain_text)).join(","),
        other => other.to_string(),
    }
}

/// Numbers by their size, so that 64 comes before 128, and after them the other texts.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    let number = |text: &str| text.parse::<f64>().ok().filter(|number| !number.is_nan());
    match (number(a), number(b)) {
        (Some(first), Some(second)) => first.total_cmp(&second).then(a.cmp(b)),
        (first, second) => first.is_none().cmp(&second.is_none()).then(a.cmp(b)),
    }
}

/// Fails for a key that means nothing in any of these runs, which is most often a slip.
pub fn check_key(key: &str, runs: &[RunSummary]) -> Result<(), String> {
    if runs.is_empty() || runs.iter().any(|run| run.look_up(key).is_some()) {
        return Ok(());
    }
    let own = runs.iter().rev().take(100).flat_map(|run| {
        let metrics = json::leaves(&run.metrics).into_iter().map(|(name, _)| name);
        run.labels.keys().chain(run.provenance.versions.keys()).cloned().chain(metrics)
    });
    let known = FIELDS.iter().map(|(name, _)| (*name).to_owned()).chain(["since", "last"].map(Into::into));
    let nearest = known.chain(own).min_by_key(|known| strsim::osa_distance(key, known)).unwrap_or_default();
    Err(format!("no run has a label, a metric or a field `{key}`; the nearest is `{nearest}`"))
}

/// `order` is a key, with `-` before it for the highest first. Runs that lack it come last either way.
pub fn sort_runs(runs: &mut Vec<RunSummary>, order: &str) {
    let (key, is_falling) = order.strip_prefix('-').map_or((order, false), |key| (key, true));
    if is_falling {
        runs.reverse();
    }
    // They come by their starts, which saved logs have too.
    if ["", "started"].contains(&key) {
        return;
    }
    // Figures in unlike units say nothing of each other.
    let unit =
        |run: &RunSummary| plain_text(&if key == "throughput" { run.value("run.unit") } else { Value::Null });
    let mut keyed = Vec::from_iter(runs.drain(..).map(|run| (unit(&run), plain_text(&run.value(key)), run)));
    keyed.sort_by(|(unit_a, a, _), (unit_b, b, _)| {
        let order = unit_a.cmp(unit_b).then_with(|| natural_order(a, b));
        a.is_empty().cmp(&b.is_empty()).then(if is_falling { order.reverse() } else { order })
    });
    runs.extend(keyed.into_iter().map(|(.., run)| run));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_sort_by_size_and_runs_without_one_come_last() {
        let run = |size: &str| RunSummary {
            id: size.into(),
            labels: (!size.is_empty()).then(|| ("bs".into(), size.into())).into_iter().collect(),
            ..RunSummary::default()
        };
        for (order, expected) in [("bs", ["9", "64", "128", ""]), ("-bs", ["128", "64", "9", ""])] {
            let mut runs = Vec::from(["64", "", "128", "9"].map(run));
            sort_runs(&mut runs, order);
            assert_eq!(Vec::from_iter(runs.iter().map(|run| run.id.as_str())), expected);
        }
        assert!(check_key("bz", &[run("1")]).is_err_and(|error| error.ends_with("the nearest is `bs`")));
    }
}
