//! Turns results and comparisons into HTML, SVG, Markdown, CSV, JUnit and text for a terminal. No I/O.

pub mod acceptance;
mod circumstances;
pub mod comparison;
pub mod grid;
pub mod lines_read;
pub mod list;
pub mod plot;
pub mod report;
pub mod stacks;
pub mod summary;
pub mod table;
pub mod watch;
