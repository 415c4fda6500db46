//! What `usage` and `nodes` show. A sheet is laid out once, for a terminal, a pull request or a page.

use crate::grid::{self, GridRow};
use serde_json::{Value, json};
use trainmeter_analysis::fleet::nodes::{NodeHistory, NodeRow};
use trainmeter_analysis::fleet::usage::{Usage, UsageRow};
use trainmeter_model::text::number;
use trainmeter_proto::text::printable;

/// Some tables, each under its title, and notes.
pub struct Sheet {
    pub tables: Vec<(&'static str, Vec<GridRow>)>,
    pub notes: Vec<String>,
}

impl Sheet {
    fn new(mut tables: Vec<(&'static str, Vec<GridRow>)>, notes: &[String]) -> Self {
        tables.retain(|(_, rows)| !rows.is_empty());
        Self { tables, notes: notes.into() }
    }

    pub fn text(&self) -> String {
        let tables = self.tables.iter().map(|(title, rows)| {
            format!(
                "{}{}",
                if title.is_empty() { String::new() } else { format!("\n{title}\n") },
                grid::aligned(rows.clone())
            )
        });
        tables.chain(self.notes.iter().map(|note| format!("note: {}\n", printable(note)))).collect()
    }

    pub fn markdown(&self) -> String {
        let tables = self.tables.iter().map(|(title, rows)| {
            format!(
                "{}{}",
                if title.is_empty() { String::new() } else { format!("\n**{title}**\n\n") },
                grid::markdown(rows)
            )
        });
        tables
            .chain(self.notes.iter().map(|note| format!("\nNote: {}.\n", grid::markdown_text(note))))
            .collect()
    }
}

fn row<const N: usize>(cells: [(&str, Option<String>); N]) -> GridRow {
    cells.map(|(title, cell)| (title.into(), cell)).into()
}

fn minute(at: &Option<String>) -> Option<String> {
    at.as_ref().map(|at| format!("{:.16}", at.replace('T', " ")))
}

fn usage_cells(row: &UsageRow, group: GridRow) -> GridRow {
    let figures = row.figures.iter().map(|(key, figure)| {
        let title = match *key {
            "gpu_hours" => "GPU-HOURS".into(),
            "startup_gpu_hours" => "START-UP".into(),
            "energy_kwh" => "KWH".into(),
            other => other.trim_end_matches("_gpu_hours").to_uppercase(),
        };
        let at_least = if row.not_measured.contains_key(key) { "≥ " } else { "" };
        (title, Some(figure.map_or("unknown".into(), |figure| format!("{at_least}{}", number(figure)))))
    });
    group.into_iter().chain([("RUNS".into(), Some(row.runs.to_string()))]).chain(figures).collect()
}

pub fn usage(usage: &Usage) -> Sheet {
    let group = |row: &UsageRow, name: Option<&str>| {
        let cell = |value: &Option<String>| name.or(value.as_deref()).unwrap_or("(none)").to_owned();
        Vec::from_iter(row.group.iter().map(|(key, value)| (key.to_uppercase(), Some(cell(value)))))
    };
    let mut rows = Vec::from_iter(usage.rows.iter().map(|row| usage_cells(row, group(row, None))));
    rows.extend(usage.rows.get(1).map(|any| usage_cells(&usage.total, group(any, Some("(all)")))));
    let findings = usage.costliest_findings.iter().map(|found| {
        row([
            ("GPU-HOURS", Some(number(found.gpu_hours))),
            ("RUN", Some(found.run.clone())),
            ("KIND", Some(found.kind.as_str().into())),
            ("FINDING", Some(found.message.clone())),
        ])
    });
    Sheet::new(vec![("", rows), ("The costliest findings", findings.collect())], &usage.notes)
}

/// Its columns are named as in JSON.
fn csv(rows: impl IntoIterator<Item = Value>, usual_titles: &[&str]) -> String {
    let rows = Vec::from_iter(rows.into_iter().filter_map(|row| row.as_object().cloned()));
    let titles = rows.first().map_or(usual_titles.iter().map(|title| (*title).into()).collect(), |row| {
        Vec::from_iter(row.keys().cloned())
    });
    let flat = |value: &Value| match value.as_object() {
        Some(counts) => {
            Vec::from_iter(counts.iter().map(|(key, count)| format!("{key}={count}"))).join(" ").into()
        }
        None => value.clone(),
    };
    grid::csv(&titles, rows.iter().map(|row| row.values().map(flat).collect()))
}

pub fn usage_csv(usage: &Usage) -> String {
    csv(usage.rows.iter().map(|row| json!(row)), &["runs", "gpu_hours"])
}

fn speed(speed: Option<f64>) -> Option<String> {
    speed.map(|speed| format!("{:+.1}%", 100.0 * (speed - 1.0)))
}

fn node_cells(node: &NodeRow) -> GridRow {
    let kinds = node.findings.iter().map(|(kind, runs)| format!("{} ({runs})", kind.as_str()));
    row([
        ("NODE", Some(node.node.clone())),
        ("RUNS", Some(node.runs.to_string())),
        ("WITH FINDINGS", Some(node.runs_with_findings.to_string())),
        ("FAILURES", Some(node.failures.to_string())),
        ("SPEED VS PEERS", speed(node.speed).or(Some("no peers".into()))),
        ("FINDINGS", Some(Vec::from_iter(kinds).join(", "))),
        ("LAST RUN, UTC", minute(&node.last_run_at)),
    ])
}

pub fn nodes(nodes: &[NodeRow], notes: &[String]) -> Sheet {
    Sheet::new(vec![("", nodes.iter().map(node_cells).collect())], notes)
}

pub fn nodes_csv(nodes: &[NodeRow]) -> String {
    csv(nodes.iter().map(|row| json!(row)), &["node", "runs", "runs_with_findings", "failures", "speed"])
}

pub fn node(node: &NodeHistory) -> Sheet {
    let gpus = node.gpus.iter().map(|gpu| {
        row([
            ("GPU", gpu.index.map(|index| index.to_string())),
            ("MODEL", gpu.name.clone()),
            ("UUID", Some(gpu.uuid.clone())),
            ("SERIAL", gpu.serial.clone().or(Some("not told".into()))),
            ("PCI ADDRESS", gpu.pci_address.clone()),
            ("DRIVER", gpu.driver_version.clone()),
            ("RUNS WITH FINDINGS", Some(gpu.runs_with_findings.to_string())),
            ("LAST SEEN IN", Some(gpu.last_run.clone())),
        ])
    });
    let faults = node.history.iter().flat_map(|run| run.findings.iter().map(move |fault| (run, fault)));
    let faults = faults.map(|(run, fault)| {
        row([
            ("STARTED, UTC", minute(&run.started_at)),
            ("RUN", Some(run.id.clone())),
            ("KIND", Some(fault.kind.as_str().into())),
            ("UUID", fault.gpu_uuid.clone()),
            ("SERIAL", fault.gpu_serial.clone()),
            ("FINDING", Some(fault.message.clone())),
        ])
    });
    let runs = node.history.iter().map(|run| {
        row([
            ("STARTED, UTC", minute(&run.started_at)),
            ("RUN", Some(run.id.clone())),
            ("STATUS", Some(run.status.to_string())),
            ("NODES", Some(run.nodes.to_string())),
            ("THROUGHPUT", run.throughput.clone()),
            ("SPEED VS PEERS", speed(run.speed)),
        ])
    });
    let tables = vec![
        ("", vec![node_cells(&node.row)]),
        ("Its GPUs", gpus.collect()),
        ("The findings that point at it", faults.collect()),
        ("Its runs", runs.collect()),
    ];
    Sheet::new(tables, &node.notes)
}

/// A row for each finding, and one for each run that has none.
pub fn node_csv(node: &NodeHistory) -> String {
    let rows = node.history.iter().flat_map(|run| {
        let faults = run.findings.iter().map(Some).chain(run.findings.is_empty().then_some(None));
        faults.map(|fault| {
            json!({
                "node": node.row.node, "run": run.id, "started_at": run.started_at, "status": run.status, "speed": run.speed,
                "kind": fault.map(|one| &one.kind), "gpu_uuid": fault.map(|one| &one.gpu_uuid),
                "gpu_serial": fault.map(|one| &one.gpu_serial), "message": fault.map(|one| &one.message),
            })
        })
    });
    csv(rows, &[])
}
