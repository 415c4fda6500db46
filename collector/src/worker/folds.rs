//! The one fold that a process has of each open run. Its worker and all its readers share it.

use anyhow::{Context, Result};
use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use trainmeter_analysis::{Now, Outline, Run};
use trainmeter_store::backend::Store;
use trainmeter_store::derive::{Derivation, Writes};
use trainmeter_store::locked;
use trainmeter_store::records::Inbox;
use trainmeter_store::survey::{Since, Survey};

/// A fold that only readers use is dropped after this time without one.
const LONGEST_UNUSED: Duration = Duration::from_secs(300);
/// A view that costs more is kept, and readers take at most one part in `DUTY` of the time with new ones.
const CHEAP: Duration = Duration::from_millis(20);
const DUTY: u32 = 10;

#[derive(Default)]
pub struct Folds(Mutex<HashMap<String, Arc<SharedFold>>>);

#[derive(Default)]
pub struct SharedFold {
    pub inbox: Arc<Inbox>,
    /// Whether it has read the run's history, so that a reader has not long to wait.
    is_warm: AtomicBool,
    pub(super) held: tokio::sync::Mutex<HeldFold>,
}

#[derive(Default)]
pub(super) struct HeldFold {
    pub derivation: Option<Derivation>,
    used_at: Option<Instant>,
    /// With how the run stood, and until when it will do for one that stands nearly so.
    view: Option<(Arc<Run>, Outline, Instant)>,
}

impl HeldFold {
    pub fn derivation(&mut self) -> Result<&mut Derivation> {
        self.derivation.as_mut().context("the run has not been folded")
    }

    fn is_unused(&self) -> bool {
        self.used_at.is_none_or(|at| at.elapsed() > LONGEST_UNUSED)
    }
}

impl Folds {
    pub fn of(&self, id: &str) -> Arc<SharedFold> {
        locked(&self.0, |folds| {
            if !folds.contains_key(id) {
                folds.retain(|_, fold| {
                    Arc::strong_count(fold) > 1 || fold.held.try_lock().is_ok_and(|held| !held.is_unused())
                });
            }
            folds.entry(id.into()).or_default().clone()
        })
    }

    pub fn is_warm(&self, id: &str) -> bool {
        locked(&self.0, |folds| folds.get(id).is_some_and(|fold| fold.is_warm.load(Relaxed)))
    }
}

impl SharedFold {
    pub(super) fn note_caught_up(&self, held: &mut HeldFold) {
        held.used_at = Some(Instant::now());
        self.is_warm.store(true, Relaxed);
        self.inbox.set_open(
            held.derivation.as_ref().is_some_and(|derivation| matches!(derivation.writes(), Writes::All(_))),
        );
    }

    pub(super) fn clear(&self, held: &mut HeldFold) {
        *held = HeldFold::default();
        self.is_warm.store(false, Relaxed);
        self.inbox.set_open(false);
    }

    /// Frees what nobody has needed for a while.
    pub(super) fn tidy(&self, held: &mut HeldFold) {
        held.view.take_if(|(.., until)| until.elapsed() > LONGEST_UNUSED / 5);
        if held.is_unused()
            && held.derivation.as_ref().is_some_and(|derivation| derivation.writes() == Writes::Nothing)
        {
            self.clear(held);
        }
    }

    /// The run as its records stand, or `None` if it has none. Writes nothing.
    pub async fn view(
        &self,
        store: &Store,
        id: &str,
        margin: Duration,
        now: Now,
    ) -> Result<Option<Arc<Run>>> {
        let held = &mut *self.held.lock().await;
        let mut news = None;
        if let Some(derivation) = &held.derivation {
            let is_behind = !self.is_warm.load(Relaxed) || derivation.is_waiting();
            let since = if is_behind {
                Since::START
            } else {
                Since::after(derivation.segments(), margin.as_secs_f64())
            };
            let listing = Survey::of(store, id, since).await?.segments;
            news = (!derivation.is_outdated(&listing, since)).then_some((listing, since));
        }
        if news.is_none() {
            self.clear(held);
            let (derivation, listing) =
                Derivation::resume(store, id, Writes::Nothing, self.inbox.clone()).await?;
            (held.derivation, held.used_at) =
                ((!listing.is_empty()).then_some(derivation), Some(Instant::now()));
            news = Some((listing, Since::START));
        }
        let Some((derivation, (listing, since))) = held.derivation.as_mut().zip(news) else {
            return Ok(None);
        };
        derivation.read(&listing, since, false).await?;

        let (began, outline) = (Instant::now(), derivation.outline(now));
        let will_do = |(_, then, until): &(_, Outline, Instant)| {
            *then == outline || (began < *until && !outline.has_turned_since(then))
        };
        let run = match held.view.take().filter(will_do) {
            Some(view) => held.view.insert(view).0.clone(),
            None => {
                let run =
                    Arc::new(Run { files: Default::default(), ..derivation.run(now, &mut |_| {}).await? });
                held.view =
                    (began.elapsed() > CHEAP).then(|| (run.clone(), outline, began + DUTY * began.elapsed()));
                run
            }
        };
        self.note_caught_up(held);
        Ok(Some(run))
    }
}
