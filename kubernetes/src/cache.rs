//! Remembers answers for a while, so that a job's thousand pods ask once.

use anyhow::Result;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::OnceCell;

const MOST_ENTRIES: usize = 1 << 16;

type Entries<T> = HashMap<String, Arc<OnceCell<T>>>;

pub struct Cache<T> {
    lifetime: Duration,
    /// With when it was last emptied.
    entries: Mutex<(Instant, Entries<T>)>,
}

impl<T: Clone> Cache<T> {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, entries: Mutex::new((Instant::now(), HashMap::new())) }
    }

    /// Errors are not remembered.
    pub async fn get(&self, key: String, ask: impl Future<Output = Result<T>>) -> Result<T> {
        let cell = {
            let (cleared, entries) = &mut *self.entries.lock().unwrap_or_else(PoisonError::into_inner);
            if cleared.elapsed() > self.lifetime || entries.len() >= MOST_ENTRIES {
                (*cleared, *entries) = (Instant::now(), HashMap::new());
            }
            entries.entry(key).or_default().clone()
        };
        cell.get_or_try_init(|| ask).await.cloned()
    }
}
