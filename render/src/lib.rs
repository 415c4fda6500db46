//! Turns results and comparisons into HTML, SVG, Markdown, CSV, JUnit and text for a terminal. No I/O.

pub mod acceptance;
pub mod charts;
mod circumstances;
pub mod comparison;
pub mod fleet;
pub mod grid;
pub mod lines_read;
pub mod list;
pub mod mlflow;
pub mod plot;
pub mod report;
pub mod slack;
pub mod stacks;
pub mod summary;
pub mod table;
pub mod watch;

/// So that a page stays small, whatever a job has put in its names.
pub fn cut(text: &str, longest: usize) -> String {
    let more = if text.chars().nth(longest).is_some() { "…" } else { "" };
    format!("{text:.longest$}{more}")
}
