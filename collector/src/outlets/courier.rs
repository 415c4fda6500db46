//! Sends an outbox's letters, and keeps trying.

use anyhow::Result;
use bytes::Bytes;
use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use trainmeter_store::backend::Store;
use trainmeter_store::outbox::{Letter, Outbox};
use trainmeter_store::{locked, now_unix_s};

const LONGEST_PAUSE_S: u64 = 300;
/// Another's letter is taken over when its next try is overdue by this much. It is longer than a post may take.
const OVERDUE_S: f64 = 30.0;
/// A job that has ended is not held up for longer.
const LONGEST_SETTLING: Duration = Duration::from_secs(4);
const SETTLING_POLL: Duration = Duration::from_millis(20);

pub struct Courier {
    pub(super) outbox: Outbox,
    longest_kept_s: f64,
    news: Notify,
    /// How often it has been woken since its last whole round began.
    wakes: AtomicUsize,
    /// The letters that are ours to send: when each is due, and why its last try failed.
    own: Mutex<HashMap<String, (Instant, Option<String>)>>,
}

fn pause_after(tries: u32) -> Duration {
    Duration::from_secs(2u64.saturating_pow(tries.saturating_sub(1)).min(LONGEST_PAUSE_S))
}

impl Courier {
    pub(super) fn new(store: &Store, destination: String, longest_kept_s: f64) -> Self {
        Self {
            outbox: Outbox::new(store.clone(), destination),
            longest_kept_s,
            news: Notify::new(),
            wakes: AtomicUsize::new(0),
            own: Mutex::default(),
        }
    }

    pub(super) async fn post(&self, run: &str, content: Bytes) -> Result<()> {
        let name = Outbox::new_name(run);
        self.outbox.put(run, &name, content).await?;
        locked(&self.own, |own| own.insert(name, (Instant::now(), None)));
        self.wake();
        Ok(())
    }

    pub(super) fn wake(&self) {
        self.wakes.fetch_add(1, Relaxed);
        self.news.notify_one();
    }

    fn is_due(&self, letter: &Letter) -> bool {
        let is_overdue =
            now_unix_s() - letter.tried_unix_s > pause_after(letter.tries).as_secs_f64() + OVERDUE_S;
        locked(&self.own, |own| own.get(&letter.name).map_or(is_overdue, |(due, _)| *due <= Instant::now()))
    }

    async fn round<Sent: Future<Output = Result<()>>>(
        &self,
        send: &impl Fn(Letter, Bytes) -> Sent,
    ) -> Result<()> {
        let known = locked(&self.own, |own| Vec::from_iter(own.keys().cloned()));
        let letters = self.outbox.letters().await?;
        let is_gone =
            |name: &String| known.contains(name) && letters.iter().all(|letter| letter.name != *name);
        locked(&self.own, |own| own.retain(|name, _| !is_gone(name)));
        for letter in letters.iter().filter(|letter| self.is_due(letter)) {
            let Some(content) = self.outbox.take(letter).await? else {
                locked(&self.own, |own| own.remove(&letter.name));
                continue;
            };
            let is_the_last_try = now_unix_s() - letter.written_unix_s > self.longest_kept_s;
            match send(letter.clone(), content).await {
                Err(error) if !is_the_last_try => {
                    tracing::warn!("{}: {error:#}; it is tried again", letter.run);
                    let next = (Instant::now() + pause_after(letter.tries + 1), Some(format!("{error:#}")));
                    locked(&self.own, |own| own.insert(letter.name.clone(), next));
                    continue;
                }
                Err(error) => tracing::warn!("{}: {error:#}; it is given up", letter.run),
                Ok(()) => {}
            }
            // It must not be sent again only because the store is away for a moment.
            while self.outbox.remove(letter).await.is_err() {
                sleep(pause_after(1)).await;
            }
            locked(&self.own, |own| own.remove(&letter.name));
        }
        Ok(())
    }

    /// With `looks_out`, it also looks that often for letters that others have left.
    pub async fn keep_sending<Sent: Future<Output = Result<()>>>(
        &self,
        looks_out: Option<Duration>,
        send: impl Fn(Letter, Bytes) -> Sent,
    ) {
        loop {
            let until_due = |(due, _): &(Instant, _)| due.saturating_duration_since(Instant::now());
            let pause = locked(&self.own, |own| own.values().map(until_due).chain(looks_out).min());
            let _ = timeout(pause.unwrap_or(Duration::MAX), self.news.notified()).await;
            let wakes = self.wakes.load(Relaxed);
            let outcome = self.round(&send).await;
            self.wakes.fetch_sub(wakes, Relaxed);
            if let Err(error) = outcome {
                tracing::warn!("cannot read the outbox: {error:#}");
                sleep(pause_after(3)).await;
            }
        }
    }

    /// Waits a little for our own letters to go. Returns why one has not.
    pub(super) async fn settle(&self) -> Option<String> {
        let all_sent = async {
            while self.wakes.load(Relaxed) > 0 || locked(&self.own, |own| !own.is_empty()) {
                sleep(SETTLING_POLL).await;
            }
        };
        timeout(LONGEST_SETTLING, all_sent).await.err()?;
        locked(&self.own, |own| {
            own.values().next().map(|(_, why)| why.clone().unwrap_or("the webhook is slow to answer".into()))
        })
    }
}
