//! Who else hears of runs: a webhook of their events, and a tracker of those that have ended.
//!
//! A worker only puts a letter in the store's outbox. A courier sends it, so no receiver can hold a run up.

mod courier;
mod webhook;

pub use courier::Courier;
pub use webhook::Webhook;

use anyhow::Result;
use std::collections::HashSet;
use trainmeter_analysis::events::{Event, events};
use trainmeter_model::{RunResult, Status, unix_ms};
use trainmeter_render::slack;
use trainmeter_store::backend::{Store, layout};
use trainmeter_store::now_unix_s;

/// Events of a run that ended longer ago are no news, though an edit writes its result again.
const NEWS_S: f64 = 86_400.0;
const LONGEST_OUTAGE_OF_A_TRACKER_S: f64 = 30.0 * 86_400.0;

#[derive(Default)]
pub struct Outlets {
    webhook: Option<(Webhook, Courier)>,
    /// Its letters are empty, since the run is read when it is sent.
    pub exports: Option<Courier>,
}

/// What one worker knows of its run's events.
#[derive(Default)]
pub struct Told {
    keys: HashSet<String>,
    /// They are ours to tell, and the store has not yet taken their letter.
    unsent: Vec<Event>,
}

impl Outlets {
    pub fn new(store: &Store, webhook: Option<Webhook>, exports: bool) -> Self {
        let with_courier = |webhook: Webhook| {
            let courier = Courier::new(store, webhook.destination(), NEWS_S);
            (webhook, courier)
        };
        let exports = exports.then(|| Courier::new(store, "mlflow".into(), LONGEST_OUTAGE_OF_A_TRACKER_S));
        Self { webhook: webhook.map(with_courier), exports }
    }

    /// Of a result that has just been written.
    pub async fn note(&self, store: &Store, result: &RunResult, told: &mut Told) -> Result<()> {
        let (id, has_ended) = (&result.id, result.status != Status::Running);
        let ended_s = result.ended_at.as_deref().and_then(unix_ms).map(|ms| ms as f64 / 1e3);
        let is_recent = !has_ended || ended_s.is_some_and(|ended_s| now_unix_s() - ended_s < NEWS_S);
        if let Some((webhook, courier)) = self.webhook.as_ref().filter(|_| is_recent) {
            for event in events(result) {
                let (key, is_known) = (event.key.clone(), told.keys.contains(&event.key));
                if !is_known && courier.outbox.is_news(id, &key).await? {
                    told.unsent.push(event);
                }
                told.keys.insert(key);
            }
            if !told.unsent.is_empty() {
                let files = store.locate(&if has_ended {
                    format!("{id}/{}", layout::REPORT_PAGE)
                } else {
                    id.clone()
                });
                let message = slack::message(result, &told.unsent, &webhook.page_of(id).unwrap_or(files));
                courier.post(id, message.to_string().into()).await?;
                told.unsent.clear();
            }
            if has_ended {
                // The run may be deleted, and its id taken again.
                told.keys.clear();
                courier.wake();
            }
        }
        match self.exports.as_ref().filter(|_| has_ended) {
            Some(courier) => courier.post(id, Default::default()).await,
            None => Ok(()),
        }
    }

    /// `looks_out` is for a service, which also takes over the letters of others.
    pub async fn keep_telling(&self, looks_out: Option<std::time::Duration>) {
        if let Some((webhook, courier)) = &self.webhook {
            courier.keep_sending(looks_out, |letter, body| webhook.post(letter.name, body)).await
        }
    }

    /// For a process that is about to end. Returns why some event of its own has not been told.
    pub async fn settle(&self) -> Option<String> {
        self.webhook.as_ref()?.1.settle().await
    }
}
