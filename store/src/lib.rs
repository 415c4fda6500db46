//! Keeps runs in a directory or on S3. Commands use it with no collector.
//!
//! A run's [`records`] are the only truth. [`derive`] makes every other file from them, the [`catalog`] reads
//! runs back, and [`archive`] copies, checks and removes them. Each module uses only those listed before it.

// Bytes and names.
pub mod backend;
pub mod records;

// One run's folder.
mod hold;
pub mod outbox;
pub mod owner;
pub mod result_file;

pub mod folder;
pub mod survey;

// Whole stores.
pub mod history;
pub mod index;

pub mod report_csv;

pub mod derive;

pub mod catalog;

pub mod archive;

use std::time::Duration;
use trainmeter_model::Lease;

/// How long a run may be silent before it counts as lost.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(120);

pub fn now_unix_s() -> f64 {
    trainmeter_proto::now_unix_ns() as f64 / 1e9
}

pub fn now(lease: Lease) -> trainmeter_analysis::Now {
    trainmeter_analysis::Now { unix_s: now_unix_s(), lease }
}

pub fn locked<T, R>(mutex: &std::sync::Mutex<T>, work: impl FnOnce(&mut T) -> R) -> R {
    work(&mut mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner))
}

fn sha256_hex(hasher: sha2::Sha256) -> String {
    let digest = sha2::Digest::finalize(hasher);
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256_of(bytes: &[u8]) -> String {
    sha256_hex(sha2::Digest::new_with_prefix(bytes))
}

/// fastrand's own seed is the time, which replicas that start together share.
pub fn generator() -> fastrand::Rng {
    use std::hash::{BuildHasher, RandomState};
    fastrand::Rng::with_seed(RandomState::new().hash_one(0))
}

/// A random word of the characters `0-9a-z`.
pub fn random_word(length: usize) -> String {
    let mut generator = generator();
    (0..length).map(|_| generator.digit(36)).collect()
}

/// `<name>-<YYYYMMDDHHMM>-<4 of 0-9a-z>`
pub fn new_run_id(name: &str) -> String {
    let minute = jiff::Timestamp::now().strftime("%Y%m%d%H%M");
    format!("{}-{minute}-{}", trainmeter_proto::names::stem(name, "run"), random_word(4))
}

pub fn http_url(text: &str) -> Option<url::Url> {
    url::Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
}
