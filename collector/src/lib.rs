//! The service that receives records, and serves runs to their readers.
//!
//! It keeps nothing that the store lacks, so it can be killed and restarted at any time.

pub mod access;
pub mod ingest;
pub mod jobs;
pub mod listener;
pub mod mlflow;
pub mod outlets;
pub mod reader;
pub mod server;
mod settings;
#[cfg(test)]
mod tests;
mod watched;
pub mod web;
mod worker;

pub use settings::Settings;
