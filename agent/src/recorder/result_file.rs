//! Picks up the file named by `--result-file` when the job has ended.

use crate::user::{self, Topic};
use anyhow::{bail, ensure};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use trainmeter_proto::{Attachment, json};

const LARGEST_BYTES: u64 = 1 << 20;
/// File times are coarse, and on NFS they come from another clock.
const CLOCK_SLACK_S: i64 = 2;

pub fn read(path: &str, job_started_unix_ns: i64) -> Option<Attachment> {
    let warn = |problem: String| {
        user::warn_once(Topic::ResultFile, &format!("--result-file {path} {problem}"));
    };
    let data = read_if_fresh(path, job_started_unix_ns / 1_000_000_000)
        .inspect_err(|error| warn(format!("is left out: {error}")))
        .ok()?;
    let name = Path::new(path).file_name()?.to_string_lossy().into_owned();
    let attachment = Attachment { name, data };
    if let Err(problem) = json::object(&attachment.data) {
        warn(format!("is kept, but adds no metrics: {problem}"));
    }
    Some(attachment)
}

fn read_if_fresh(path: &str, job_started_unix_s: i64) -> anyhow::Result<Vec<u8>> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => bail!("the job did not write it"),
        other => other?,
    };
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(metadata.len() <= LARGEST_BYTES, "it is larger than 1 MiB");
    let is_fresh = metadata.ctime() >= job_started_unix_s - CLOCK_SLACK_S;
    ensure!(is_fresh, "it is older than this job, so it holds another job's figures");
    Ok(fs::read(path)?)
}
