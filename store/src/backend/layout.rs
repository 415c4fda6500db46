//! The names in a store. They are the same on every back end.

pub const REPORT: &str = "report.csv";
/// An empty file for each run whose derived files may be behind its records.
pub const OPEN_RUNS: &str = ".trainmeter/open";
/// A file for each run key, holding the id that it is bound to.
pub const RUN_KEYS: &str = ".trainmeter/keys";
/// A folder for each launcher's job and each scheduler's, saying which runs it has had.
pub const LAUNCHES: &str = ".trainmeter/launches";
/// A file for each command that is moving, deleting or rebuilding a run.
pub const HOLDS: &str = ".trainmeter/holds";
/// By name, the main figures of runs that have been pruned or moved away.
pub const HISTORY: &str = ".trainmeter/history";
pub const INDEX: &str = ".trainmeter/index.v1.jsonl.zst";
/// In a bucket, a file for each run that changes whenever its result has.
pub const STAMPS: &str = ".trainmeter/stamps";
/// In a large store, a note for each recent rewriting of the report, by which its writers notice each other.
pub const REPORT_NOTES: &str = ".trainmeter/reported";
/// By destination, what is still to be sent there.
pub const OUTBOX: &str = ".trainmeter/outbox";
/// By run, a file for each event that has been put in an outbox.
pub const TOLD: &str = ".trainmeter/told";
pub const WRITE_CHECKS: &str = ".trainmeter/checks";
pub const COMMON: &str = ".trainmeter";
pub const COMMON_FOLDERS: [&str; 10] =
    [COMMON, REPORT_NOTES, HISTORY, OPEN_RUNS, RUN_KEYS, LAUNCHES, HOLDS, OUTBOX, TOLD, WRITE_CHECKS];

// Within a run's folder.
pub const RECORDS: &str = "records";
/// Lists of the names in the folder that are ours.
pub const CLAIMS: &str = "records/claims";
/// The namespace that the run belongs to, or empty.
pub const NAMESPACE: &str = "records/namespace";
/// A note for each segment that has been lost or altered.
pub const LOSSES: &str = "records/lost";
/// What a worker leaves for the next one. It sorts between the records and the result, so one listing has all three.
pub const RECOVERY: &str = "recovery";
pub const CHECKPOINT: &str = "recovery/checkpoint.trainmeter.zst";
/// Followed by a number. The highest is that of the worker that writes the run's files.
pub const TURN: &str = "recovery/turn.trainmeter.";
/// The sequence numbers that were deleted while an agent added to the run. A result may still cover them.
pub const PARTLY_DELETED: &str = "recovery/deleted.trainmeter";
pub const TABLES: &str = "metrics";
pub const RESULT: &str = "result/result.json";
pub const REPORT_PAGE: &str = "result/report.html";
pub const DETAILS: &str = "result/report.json";
pub const MANIFEST: &str = "manifest.json";

/// Whether the writers of all runs write this.
pub fn is_common(path: &str) -> bool {
    path == REPORT || path.starts_with(COMMON)
}

/// Whether this path in a run's folder is only a worker's, and no part of the run.
pub fn is_recovery(path: &str) -> bool {
    path == CHECKPOINT || path == PARTLY_DELETED || path.starts_with(TURN)
}

/// A part of a table. One that is written before the run's end has the start of its SHA-256 in its name, so that
/// two workers never write over each other's.
pub fn part(table: &str, number: usize, sha256: Option<&str>) -> String {
    let mark = sha256.map_or(String::new(), |sha256| format!("-{sha256:.16}"));
    format!("{TABLES}/{table}/part-{number:05}{mark}.parquet")
}

/// Whether this is a [`part`] with a hash in its name. Such a name needs no claim.
pub fn is_sealed_part(path: &str) -> bool {
    let [TABLES, "gpu" | "host" | "steps" | "ranks", name] = Vec::from_iter(path.split('/'))[..] else {
        return false;
    };
    let marks = name.strip_prefix("part-").and_then(|name| name.strip_suffix(".parquet")?.split_once('-'));
    marks.is_some_and(|(number, hash)| {
        number.parse::<u32>().is_ok() && hash.len() == 16 && u64::from_str_radix(hash, 16).is_ok()
    })
}

pub fn open_marker(id: &str) -> String {
    format!("{OPEN_RUNS}/{id}")
}

/// Our name for a file whose usual one is taken by somebody else's.
pub fn beside_foreign(path: &str) -> String {
    match path.rsplit_once('.') {
        Some((stem, extension)) => format!("{stem}.trainmeter.{extension}"),
        None => format!("{path}.trainmeter"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_a_part_is_not_ours() {
        let ours = part("gpu", 7, Some(&"ab".repeat(32)));
        assert!(is_sealed_part(&ours) && !is_sealed_part(&part("gpu", 7, None)));
        for (own, other) in
            [("metrics", "metrics.bak"), ("metrics", "metrics/old"), ("gpu", "gpu-old"), ("00007", "copy")]
        {
            assert!(!is_sealed_part(&ours.replace(own, other)), "{other}");
        }
    }
}
