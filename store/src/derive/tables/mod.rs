//! A run's tables: their columns, and the rows that are not yet in a part.

mod numbers;
mod pages;
mod table;

use anyhow::Result;
use table::{Cell, Table, Type};
use trainmeter_model::{Row, RowData, StepRow, columns};
use trainmeter_proto::{RankTimes, Scope, Unit};

const COMMON: [(&str, Type); 4] =
    [("run_id", Type::Text), ("member", Type::Text), ("node", Type::Text), ("time", Type::Time)];

const STEPS: [(&str, Type); 14] = [
    ("source", Type::Text),
    ("origin", Type::Text),
    ("series", Type::Text),
    ("step", Type::Integer),
    ("epoch", Type::Integer),
    ("step_time_s", Type::Real),
    ("samples", Type::Real),
    ("tokens", Type::Real),
    ("loss", Type::Real),
    ("printed_scope", Type::Text),
    ("printed_samples_per_s", Type::Real),
    ("printed_tokens_per_s", Type::Real),
    ("printed_tflop_per_s", Type::Real),
    ("metrics_json", Type::Text),
];

/// A row sums some consecutive steps of one rank.
const RANKS: [(&str, Type); 14] = [
    ("rank", Type::Integer),
    ("rank_group", Type::Text),
    ("first_step", Type::Integer),
    ("last_step", Type::Integer),
    ("timed_steps", Type::Integer),
    ("data_s", Type::Real),
    ("compute_s", Type::Real),
    ("wait_s", Type::Real),
    ("optimizer_s", Type::Real),
    ("gc_s", Type::Real),
    ("checkpoint_s", Type::Real),
    ("counted_steps", Type::Integer),
    ("samples", Type::Real),
    ("tokens", Type::Real),
];

#[derive(Clone)]
pub struct Tables {
    run_id: String,
    gpu: Table,
    host: Table,
    steps: Table,
    ranks: Table,
}

fn step_cells<'a>(row: &'a StepRow, metrics_json: Option<&'a str>) -> [Cell<'a>; STEPS.len()] {
    let step = &row.step;
    let mut rates =
        step.figures.iter().filter(|figure| !matches!(figure.unit(), Unit::StepsPerS | Unit::SecondsPerStep));
    let scope = rates.next().map(|figure| figure.scope());
    let printed = |unit: Unit| {
        let figure =
            step.figures.iter().find(|figure| (figure.unit(), Some(figure.scope())) == (unit, scope));
        Cell::Real(figure.map(|figure| figure.value))
    };
    let text = |text: &'a str| Cell::Text(Some(text).filter(|text| !text.is_empty()));
    [
        text(&step.source),
        text(&step.origin),
        text(&step.series),
        Cell::Integer(Some(row.number)),
        Cell::Integer(step.epoch),
        Cell::Real(row.step_time_s),
        // One rank's counts are in the table of ranks, since these columns are the whole job's.
        Cell::Real(step.samples.filter(|_| step.rank.is_none())),
        Cell::Real(step.tokens.filter(|_| step.rank.is_none())),
        Cell::Real(step.metrics.get("loss").copied()),
        Cell::Text(scope.map(|scope| match scope {
            Scope::Device => "device",
            Scope::Process => "process",
            Scope::Job | Scope::Unspecified => "job",
        })),
        printed(Unit::SamplesPerS),
        printed(Unit::TokensPerS),
        printed(Unit::TflopPerS),
        Cell::Text(metrics_json),
    ]
}

fn rank_cells(times: &RankTimes) -> impl Iterator<Item = Cell<'_>> {
    let whole = |number: i64| Cell::Integer(Some(number));
    let group = Cell::Text(Some(times.group.as_str()).filter(|group| !group.is_empty()));
    let which = [
        whole(times.rank.into()),
        group,
        whole(times.first_step),
        whole(times.last_step),
        whole(times.steps.into()),
    ];
    let counts = [whole(times.counted_steps.into()), Cell::Real(times.samples), Cell::Real(times.tokens)];
    which.into_iter().chain(times.parts_s().map(Cell::Real)).chain(counts)
}

impl Tables {
    pub fn new(run_id: &str) -> Self {
        Self {
            run_id: run_id.into(),
            gpu: Table::new("gpu", &[&COMMON[..], &[("uuid", Type::Text)]].concat(), &columns::GPU),
            host: Table::new("host", &COMMON, &columns::HOST),
            steps: Table::new("steps", &[&COMMON[..], &STEPS].concat(), &[]),
            ranks: Table::new("ranks", &[&COMMON[..], &RANKS].concat(), &[]),
        }
    }

    pub fn push(&mut self, row: &Row<'_>) {
        let microseconds = row.unix_s.map(|unix_s| (unix_s * 1e6).round() as i64);
        let common = [
            Cell::Numbered(0, &self.run_id),
            Cell::Numbered(row.attempt, row.member.as_str()),
            Cell::Numbered(row.attempt, row.node),
            Cell::Integer(microseconds),
        ]
        .into_iter();
        match row.data {
            RowData::Gpu { number, uuid, readings } => {
                self.gpu.push(common.chain([Cell::Numbered(number, uuid)]), Some(readings))
            }
            RowData::Host(readings) => self.host.push(common, Some(readings)),
            RowData::Rank(times) => self.ranks.push(common.chain(rank_cells(times)), None),
            RowData::Step(step) => {
                let has_others = step.step.metrics.keys().any(|name| name != "loss");
                let metrics_json =
                    has_others.then(|| serde_json::to_string(&step.step.metrics).unwrap_or_default());
                self.steps.push(common.chain(step_cells(step, metrics_json.as_deref())), None);
            }
        }
    }

    /// A Parquet file for each table that has rows, by the table's name.
    ///
    /// A table that `needs_a_file` gets one with no rows too, so that a query over all runs finds one.
    /// Only runs whose ranks are timed have a table of them.
    pub fn into_files(self, needs_a_file: impl Fn(&str) -> bool) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let ranks = Some(self.ranks).filter(|ranks| !ranks.is_empty());
        let tables = [self.gpu, self.host, self.steps].into_iter().chain(ranks);
        let tables = tables.filter(|table| !table.is_empty() || needs_a_file(table.name));
        tables.map(|table| Ok((table.name, table.into_parquet()?))).collect()
    }
}
