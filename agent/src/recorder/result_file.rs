//! Picks up the file named by `--result-file` when the job has ended.

use crate::redact::Secrets;
use crate::user::{self, Topic};
use anyhow::ensure;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use trainmeter_proto::{Attachment, json, limits, text};

/// Changes whenever the file is written or replaced.
pub type Version = (u64, i64, i64);

pub(super) fn version(metadata: &Metadata) -> Version {
    (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
}

/// Call it before the job starts.
pub fn current_version(path: &str) -> Option<Version> {
    fs::metadata(path).ok().as_ref().map(version)
}

pub fn read(path: &str, before_the_job: Option<Version>, secrets: &Secrets) -> Option<Attachment> {
    let warn =
        |problem: String| user::warn_once(Topic::ResultFile, &format!("--result-file {path} {problem}"));
    let data =
        read_if_new(path, before_the_job).inspect_err(|error| warn(format!("is left out: {error}"))).ok()?;
    let data = secrets.file(data).inspect_err(|why| warn(format!("is left out: {why}"))).ok()?;
    let name = Path::new(path).file_name()?.to_string_lossy().into_owned();
    if let Err(problem) = json::object(&data) {
        warn(format!("is kept, but adds no metrics: {problem}"));
    }
    Some(Attachment { name, data, ..Attachment::default() })
}

fn read_if_new(path: &str, before_the_job: Option<Version>) -> anyhow::Result<Vec<u8>> {
    ensure!(current_version(path) != before_the_job, "this job did not write it");
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    Ok(text::read_at_most(fs::File::open(path)?, limits::ATTACHMENT_BYTES)?)
}
