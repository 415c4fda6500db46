//! The commit of the job's checkout, and whether that has been changed.

use crate::stop::{Stop, Woken, first_readable};
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use trainmeter_proto::Provenance;

const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Once the job has ended, git may hold up its exit for this long.
const LAST_WAIT: Duration = Duration::from_millis(150);
const MOST_BYTES: usize = 16 << 10;

struct Git<'a> {
    folder: &'a Path,
    stop: &'a Stop,
    last_deadline: Option<Instant>,
}

impl Git<'_> {
    /// The start of what it prints. `None` if it fails with no word, or takes too long.
    fn ask(&mut self, settings: &[String], words: &[&str]) -> Option<String> {
        let mut git = Command::new("git");
        // A checkout's settings can name programs for git to run, and a lock could fail the job's own git.
        for setting in
            ["core.fsmonitor=", "safe.directory=*"].into_iter().chain(settings.iter().map(String::as_str))
        {
            git.args(["-c", setting]);
        }
        git.args(words).envs([
            ("GIT_OPTIONAL_LOCKS", "0"),
            ("GIT_NO_LAZY_FETCH", "1"),
            ("GIT_ALLOW_PROTOCOL", ""),
        ]);
        let git =
            git.current_dir(self.folder).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut git = git.spawn().ok()?;
        let (mut output, mut text, mut piece) = (git.stdout.take()?, Vec::new(), [0; 1024]);
        let has_answered = loop {
            let is_ready = match self.stop.wait(Some(output.as_fd()), LONGEST_WAIT) {
                Woken::Stop => {
                    let deadline = *self.last_deadline.get_or_insert(Instant::now() + LAST_WAIT);
                    first_readable([output.as_fd()], deadline.saturating_duration_since(Instant::now()))
                        .is_some()
                }
                woken => woken == Woken::Input,
            };
            match is_ready.then(|| output.read(&mut piece)) {
                Some(Ok(0)) => break git.wait().is_ok_and(|status| status.success()),
                Some(Ok(_)) if text.len() > MOST_BYTES => break true,
                Some(Ok(count)) => text.extend(&piece[..count]),
                _ => break false,
            }
        };
        let _ = git.kill().and_then(|()| git.wait());
        has_answered.then(|| String::from_utf8_lossy(&text).into())
    }

    /// Files that git does not track are left out, since jobs write their output into their checkouts.
    fn is_dirty(&mut self) -> Option<bool> {
        let names =
            self.ask(&[], &["config", "--name-only", "--list"]).filter(|names| names.len() <= MOST_BYTES)?;
        let filters = Vec::from_iter(
            names.lines().filter(|name| name.starts_with("filter.")).map(|name| format!("{name}=")),
        );
        // Such a name cannot be switched off from the command line.
        if filters.iter().any(|setting| setting.matches('=').count() > 1) {
            return None;
        }
        let status =
            ["status", "--porcelain", "--untracked-files=no", "--ignore-submodules=dirty", "--no-renames"];
        if self.ask(&filters, &status)?.is_empty() {
            return Some(false);
        }
        // Without its filter, a file of Git LFS looks changed as soon as it has been touched.
        let unfiltered = [&status[..], &["--", ":(top,attr:!filter)"]].concat();
        (filters.is_empty() || !self.ask(&filters, &unfiltered)?.is_empty()).then_some(true)
    }
}

/// Of the checkout that holds the job's script, or else of the working directory.
pub fn describe(command: &[String], stop: &Stop, record: impl Fn(Provenance)) {
    let is_script = |word: &&String| word.ends_with(".py") || word.ends_with(".sh");
    let script = command.iter().filter(is_script).find_map(|word| Path::new(word).canonicalize().ok());
    let here = std::env::current_dir().unwrap_or_default();
    let mut folders = script.iter().filter_map(|script| script.parent()).chain([here.as_path()]);
    let Some(folder) = folders.find(|folder| folder.ancestors().any(|level| level.join(".git").exists()))
    else {
        return;
    };
    let mut git = Git { folder, stop, last_deadline: None };
    if let Some(commit) = git.ask(&[], &["rev-parse", "--verify", "HEAD"]) {
        record(Provenance { git_commit: Some(format!("{:.64}", commit.trim())), ..Provenance::default() });
        record(Provenance { git_dirty: git.is_dirty(), ..Provenance::default() });
    }
}
