use super::*;

/// Each run is its two values, its ranks and its rate, which is zero for one that failed.
fn table_of(keys: [&str; 2], unit: RateUnit, runs: &[([u32; 2], u32, f64)]) -> Table {
    let result = |&(_, ranks, rate): &(_, u32, f64)| RunResult {
        world_size: Some(ranks),
        throughput: vec![Throughput {
            unit: unit.clone(),
            scope: RateScope::Job,
            steady: Some(rate),
            ..Throughput::default()
        }],
        ..RunResult::default()
    };
    let results = Vec::from_iter(runs.iter().map(result));
    let trials = runs.iter().zip(&results).map(|((values, _, rate), result)| Trial {
        name: String::new(),
        parameters: keys.iter().zip(values).map(|(key, value)| ((*key).into(), value.to_string())).collect(),
        nodes: Vec::new(),
        has_succeeded: *rate > 0.0,
        gpus: None,
        result: Some(result),
    });
    table(&Vec::from_iter(trials), None)
}

fn marks(table: &Table) -> String {
    table
        .rows
        .iter()
        .map(|row| {
            if row.is_best {
                '*'
            } else if row.is_tied {
                '='
            } else {
                '.'
            }
        })
        .collect()
}

#[test]
fn a_row_within_the_noise_of_the_best_is_tied_with_it() {
    let rates =
        [(1, [100.0, 102.0, 98.0]), (2, [200.0, 204.0, 196.0]), (3, [198.0, 202.0, 194.0]), (4, [0.0; 3])];
    let runs = Vec::from_iter(rates.iter().flat_map(|(size, rates)| rates.map(|rate| ([*size, 0], 1, rate))));
    let table = table_of(["bs", "x"], RateUnit::Samples, &runs);
    assert_eq!(marks(&table), ".*=.");
    assert_eq!((table.rows[1].mean, table.rows[1].standard_deviation), (Some(200.0), Some(4.0)));
    assert_eq!((table.rows[3].failures, table.rows[3].mean), (3, None));
}

#[test]
fn steps_of_different_batches_name_no_best() {
    let runs = [([32, 0], 1, 10.0), ([64, 0], 1, 6.0)];
    assert_eq!(marks(&table_of(["batch_size", "x"], RateUnit::Steps, &runs)), "..");
    assert_eq!(marks(&table_of(["workers", "x"], RateUnit::Steps, &runs)), "*.");
}

#[test]
fn scaling_is_against_the_like_row_with_the_fewest_ranks() {
    let runs = [([1, 0], 2, 100.0), ([1, 1], 2, 300.0), ([2, 0], 4, 150.0), ([2, 1], 4, 600.0)];
    let scaled = |unit| {
        let rows = table_of(["size", "x"], unit, &runs).rows;
        Vec::from_iter(rows.iter().map(|row| row.speedup.zip(row.scaling_efficiency)))
    };
    assert_eq!(scaled(RateUnit::Tokens), [(1.0, 1.0), (1.0, 1.0), (1.5, 0.75), (2.0, 1.0)].map(Some));
    assert_eq!(scaled(RateUnit::Steps), [None; 4]);
}
