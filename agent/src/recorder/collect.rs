//! Gathers what the job has written under `--collect`, which is laid out as a kubebench experiment.

use super::gap;
use crate::user::{self, Topic};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use trainmeter_proto::{Attachment, Kind};

const PIECE_BYTES: usize = 1 << 20;
const MOST_BYTES: u64 = 32 << 20;
const MOST_FILES: usize = 1000;

/// Call it before the job starts.
pub fn prepare(root: &Path) {
    for folder in ["config", "output", "result"] {
        if let Err(error) = fs::create_dir_all(root.join(folder)) {
            user::warn_once(
                Topic::ResultFile,
                &format!("cannot make {}: {error}", root.join(folder).display()),
            );
        }
    }
}

fn files_in(folder: &Path, files: &mut Vec<(u64, PathBuf)>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(10 * MOST_FILES) {
        match entry.metadata() {
            Ok(found) if found.is_dir() && files.len() < 10 * MOST_FILES => files_in(&entry.path(), files),
            Ok(found) if found.is_file() => files.push((found.len(), entry.path())),
            _ => {}
        }
    }
}

/// A file as records that are small enough.
pub fn pieces(path: &str, data: &[u8]) -> impl Iterator<Item = Kind> {
    (0..data.len().max(1)).step_by(PIECE_BYTES).map(move |offset| {
        Kind::Attachment(Attachment {
            name: path.into(),
            data: data[offset..data.len().min(offset + PIECE_BYTES)].to_vec(),
            offset: offset as u64,
            size: Some(data.len() as u64),
        })
    })
}

/// The smallest first, so that a checkpoint costs no result.
pub fn gather(root: &Path, at_ns: i64, mut record: impl FnMut(Kind)) {
    let (mut files, mut budget, mut left_out) = (Vec::new(), MOST_BYTES, Vec::new());
    ["output", "result"].into_iter().for_each(|folder| files_in(&root.join(folder), &mut files));
    files.sort();
    for (index, (size, path)) in files.into_iter().enumerate() {
        let (name, mut data) =
            (path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into_owned(), Vec::new());
        let fits = size <= budget && index < MOST_FILES;
        if !fits || File::open(&path).and_then(|file| file.take(size).read_to_end(&mut data)).is_err() {
            left_out.push(name);
            continue;
        }
        budget -= size;
        pieces(&name, &data).for_each(&mut record);
    }
    if let [first, others @ ..] = &left_out[..] {
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        let reason = format!(
            "not collected, being unreadable or past 32 MiB or {MOST_FILES} files in all: {first}{others}"
        );
        user::warn_once(Topic::ResultFile, &reason);
        record(gap("files", at_ns, at_ns, &reason));
    }
}
