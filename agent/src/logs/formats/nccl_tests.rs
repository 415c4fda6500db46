//! `134217728  33554432  float  sum  -1  1342.2  100.00  175.00  0  1340.0  100.16  175.28  0`
//!
//! Columns come and go between versions, so the header says where they are.

use super::prelude::*;
use trainmeter_proto::{Collective, CollectiveTiming, Kind};

pub const FORMAT: Format = Format {
    name: "nccl_tests",
    hints: &[
        "busbw",
        " Pid ",
        "Avg bus bandwidth",
        "Out of bounds values",
        " float",
        " half",
        " bfloat16",
        " double",
        " int8",
        " int32",
        " int64",
        " uint",
        " f8e",
    ],
    new: || Box::new(NcclTests::default()),
};

#[derive(Default)]
struct NcclTests {
    /// The header's names from the first time column on, and how many come before.
    header: Option<(usize, Vec<String>)>,
}

impl Parser for NcclTests {
    fn read(&mut self, line: &str, found: &mut Observer<'_>) {
        found.reported(after(line, "Avg bus bandwidth").map(|rate| rate.figure(GbPerS, Job)));
        if let Some(errors) = after(line, "Out of bounds values") {
            found.metric("out_of_bounds_values", errors.value);
        }
        if let Some(host) = host_of_a_rank(line) {
            found.text(FactKind::Host, host, "");
        } else if line.contains("busbw") {
            let names =
                Vec::from_iter(line.split_whitespace().skip_while(|&name| name != "size").map(str::to_owned));
            let first_time = names.iter().position(|name| name.ends_with("time"));
            self.header = first_time.map(|index| (index, names[index..].to_vec()));
        } else if let Some(row) = self.read_row(line) {
            found.record(Kind::Collective(row));
        }
    }
}

/// `#  Rank  0 Group  0 Pid  4242 on  gpu-01 device  0 [0x1b] NVIDIA H100 80GB HBM3`
fn host_of_a_rank(line: &str) -> Option<&str> {
    let mut words = line.split_once(" Rank ")?.1.split_once(" Pid ")?.1.split_whitespace();
    match [words.nth(1)?, words.next()?, words.next()?] {
        ["on", host, "device"] if host != "localhost" => Some(host),
        _ => None,
    }
}

impl NcclTests {
    fn read_row(&self, line: &str) -> Option<Collective> {
        let cells: Vec<&str> = line.split_whitespace().collect();
        let is_type = |cell: &&str| {
            ["float", "half", "bfloat", "double", "int", "uint", "f8e"]
                .iter()
                .any(|name| cell.starts_with(name))
        };
        // Counting from the type survives a prefix that was not recognised.
        let cells = cells.get(cells.iter().position(is_type)?.checked_sub(2)?..)?;
        cells[1].parse::<u64>().ok()?;
        let usual = ["time", "algbw", "busbw", "#wrong"].repeat(2);
        let (first_time, names) = match &self.header {
            // Some collectives leave the operation's or the root's cell blank.
            Some((index, names)) => {
                let blanks = (index + names.len()).saturating_sub(cells.len());
                (index.checked_sub(blanks)?.max(3), Vec::from_iter(names.iter().map(String::as_str)))
            }
            None => (cells.len().checked_sub(usual.len()).filter(|index| (3..=5).contains(index))?, usual),
        };
        let timing = |half: usize| {
            let cell = |wanted: &[&str]| {
                let (column, name) =
                    names.iter().enumerate().filter(|(_, name)| wanted.contains(name)).nth(half)?;
                Some((*name, cells.get(first_time + column)?.parse::<f64>().ok()?))
            };
            // The old `error` column is the largest difference, which rounding makes non-zero.
            let wrong = cell(&["#wrong", "error"]).filter(|(name, _)| *name == "#wrong");
            Some(CollectiveTiming {
                time_us: cell(&["time", "cputime"])?.1,
                algorithm_gb_per_s: cell(&["algbw"])?.1,
                bus_gb_per_s: cell(&["busbw"])?.1,
                wrong: wrong.map(|(_, count)| count),
            })
        };
        let operation = cells.get(3).filter(|cell| cell.starts_with(char::is_alphabetic));
        Some(Collective {
            size_bytes: cells[0].parse().ok()?,
            data_type: cells[2].into(),
            operation: operation.map_or("", |name| name).into(),
            out_of_place: Some(timing(0)?),
            in_place: timing(1),
        })
    }
}
