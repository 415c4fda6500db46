//! Messages on stderr, which we share with the job and so use sparingly.

use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};
use trainmeter_proto::text::printable_lines;

/// One write, so that the job's output cannot land inside it.
pub fn say(message: &str) {
    let _ = io::stderr().write_all(format!("trainmeter: {}\n", printable_lines(message)).as_bytes());
}

/// What a warning is about. Each gets one, however often it goes wrong.
#[derive(Clone, Copy, PartialEq)]
pub enum Topic {
    Collect,
    Delivery,
    Events,
    Follow,
    Gpu,
    Identity,
    ResultFile,
    Stale,
    Webhook,
    Spool,
}

pub fn warn_once(topic: Topic, message: &str) {
    static WARNED: Mutex<Vec<Topic>> = Mutex::new(Vec::new());
    let mut warned = WARNED.lock().unwrap_or_else(PoisonError::into_inner);
    if !warned.contains(&topic) {
        warned.push(topic);
        say(&format!("warning: {message}"));
    }
}
