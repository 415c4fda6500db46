//! Tells the recorder's threads that the job has ended.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

/// A pipe, so that a thread can wait for it and for its own input at once.
#[derive(Clone)]
pub struct Stop(Arc<PipeReader>);

#[derive(PartialEq)]
pub enum Woken {
    Stop,
    Input,
    Timeout,
}

impl Stop {
    /// Dropping the writer gives the signal.
    pub fn new() -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self(Arc::new(reader)), writer))
    }

    pub fn wait(&self, input: Option<BorrowedFd<'_>>, timeout: Duration) -> Woken {
        match first_readable([self.0.as_fd()].into_iter().chain(input), timeout) {
            Some(0) => Woken::Stop,
            Some(_) => Woken::Input,
            None => Woken::Timeout,
        }
    }
}

/// The index of the first descriptor that has data or has ended.
pub fn first_readable<'a>(
    descriptors: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> Option<usize> {
    let watch = |descriptor| PollFd::new(descriptor, PollFlags::POLLIN);
    let mut watched: Vec<_> = descriptors.into_iter().map(watch).collect();
    let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
    poll(&mut watched, timeout).ok()?;
    watched.iter().position(|entry| entry.any() == Some(true))
}
