//! Signs of a crash, which `job | tee log` hides behind exit code 0.

use super::prelude::*;

pub const ENTRY: Entry = Entry {
    name: "crash",
    hints: &[
        "Traceback (most",
        "Error",
        "Exception",
        "KeyboardInterrupt",
        "Segmentation fault",
        "terminate called",
        "exited on signal",
        " Killed ",
        "(core dumped)",
    ],
    new: || Box::new(Crash::default()),
};

const LAST_WORDS: [&str; 5] =
    ["Segmentation fault", "terminate called after", "exited on signal", " Killed  ", "(core dumped)"];

#[derive(Default)]
struct Crash {
    in_traceback: bool,
    /// Python has said that it goes on after the next traceback.
    harmless: bool,
}

impl Format for Crash {
    fn read(&mut self, line: &str, found: &mut Found<'_>) {
        self.harmless |= line.contains("Exception ignored");
        if line.contains("Traceback (most recent call last)") {
            self.in_traceback = true;
            return;
        }
        // Source lines are indented; a prefix leaves at most one space.
        let unindented = line.strip_prefix(' ').unwrap_or(line);
        let class = unindented.split(':').next().unwrap_or("").trim_end();
        let is_exception = class.chars().all(|c| c.is_alphanumeric() || c == '.' || c == '_')
            && ["Error", "Exception", "Interrupt"].iter().any(|end| class.ends_with(end));
        let ends_traceback = is_exception && std::mem::take(&mut self.in_traceback);
        if (ends_traceback && !std::mem::take(&mut self.harmless))
            || LAST_WORDS.iter().any(|words| line.contains(words))
        {
            found.memory.expects_restart = true;
            found.text(FactKind::Crash, "", line.trim());
        }
    }
}
