//! What each action of the plan does.

use super::driver::{Closing, Worker};
use super::folds::HeldFold;
use super::plan::{Action, CaughtUp, Written};
use anyhow::{Result, ensure};
use std::time::Duration;
use trainmeter_analysis::Outline;
use trainmeter_model::{RunResult, Status};
use trainmeter_render::summary;
use trainmeter_store::backend::layout;
use trainmeter_store::derive::{self, Derivation, Writes};
use trainmeter_store::records::{Listing, pack};
use trainmeter_store::result_file::{self, Stored};
use trainmeter_store::survey::{Since, Survey};
use trainmeter_store::{now_unix_s, report_csv};

const CHANCE_FOR_OTHERS: Duration = Duration::from_millis(200);

impl Worker {
    /// Returns whether others may have acted meanwhile in a way that the plan must know.
    pub(super) async fn carry_out(
        &mut self,
        action: Action,
        survey: &Survey,
        held: &mut HeldFold,
    ) -> Result<bool> {
        let (crew, id, now) = (self.crew.clone(), &self.id.clone(), self.now());
        let (store, run) = (&crew.store, &mut self.run);
        match action {
            Action::Wait | Action::Close => {}
            Action::Check => run.is_behind = Some(derive::is_behind(store, id).await?),
            Action::TakeTurn => {
                run.turn = survey.take_turn(store, id).await?;
                (run.turns_tried, run.claims_turn, run.fold) = (run.turns_tried + 1, false, None);
                return Ok(true);
            }
            Action::StepDown | Action::Leave => {
                if let Some(turn) = run.turn.filter(|_| action == Action::Leave) {
                    turn.give_back(store, id).await?;
                    // While agents end one after another, the next of them should get the turn.
                    tokio::time::sleep(CHANCE_FOR_OTHERS * u32::from(run.is_crowded)).await;
                }
                run.turn = None;
                held.derivation.iter_mut().for_each(Derivation::stop_writing);
                self.fold.inbox.set_open(false);
                return Ok(action == Action::Leave);
            }
            Action::Fold => {
                run.claims_turn = false;
                self.catch_up(survey, held).await?;
            }
            Action::Seal => held.derivation()?.seal().await?,
            Action::Publish => {
                let (derivation, outline) = (held.derivation()?, run.fold.unwrap_or_default().outline);
                let result = derivation.publish(survey, &mut self.result_tag, now).await?;
                self.note_written(outline, &result);
                self.tell(&result).await?;
                // Another replica may have written a result that knows more. One that leaves looks afterwards.
                let is_leaving = self.run.is_leaving(&crew.settings);
                return Ok(!is_leaving && now.unix_s - self.shared_at_s < crew.settings.lease.as_secs_f64());
            }
            Action::Finish => {
                let derivation = held.derivation()?;
                let result = derivation.conclude(now).await?;
                self.note_written(derivation.outline(now), &result);
                self.result_tag = None;
                self.tell(&result).await?;
            }
        }
        if let (Action::Fold | Action::Seal | Action::Finish, Some(derivation)) = (action, &held.derivation) {
            self.run.fold = Some(CaughtUp {
                outline: derivation.outline(if action == Action::Finish { now } else { self.now() }),
                started_s: derivation.segments().oldest_unix_s(),
                unsealed_since_s: derivation.unsealed_since_s(),
            });
        }
        Ok(false)
    }

    async fn catch_up(&mut self, survey: &Survey, held: &mut HeldFold) -> Result<()> {
        let writes = self.run.turn.map_or(Writes::Nothing, Writes::All);
        if let Some(derivation) = held.derivation.as_mut().filter(|derivation| derivation.writes() == writes)
        {
            derivation.read(&survey.segments, survey.since, true).await?;
        } else {
            self.fold.clear(held);
            let _permit = if self.run.is_large { self.crew.takeover().await } else { None };
            let (derivation, listing) =
                Derivation::resume(&self.crew.store, &self.id, writes, self.fold.inbox.clone()).await?;
            let derivation = held.derivation.insert(derivation);
            derivation.read(&listing, Since::START, true).await?;
            derivation.has_fetched = listing.0.len() > 1;
        }
        if std::mem::take(&mut held.derivation()?.has_fetched) {
            self.shared_at_s = now_unix_s();
        }
        self.fold.note_caught_up(held);
        Ok(())
    }

    pub(super) async fn close(&mut self, held: &mut HeldFold) -> Result<Closing> {
        let (crew, id) = (self.crew.clone(), &self.id.clone());
        let store = &crew.store;
        // Whoever wrote the files may have died before the report, or before telling anybody.
        let needs_report = self.reported.take() != Some(self.results)
            && (self.run.turn.is_some() || store.exists(&layout::open_marker(id)).await?);
        if needs_report
            && !self.has_told_the_end
            && crew.outlets.get().is_some()
            && let Some(Stored::Ours(result)) = result_file::stored(store, id).await?
        {
            self.tell(&result).await?;
        }
        if needs_report && !self.crew.settings.is_embedded && report_csv::is_large(store).await? {
            return Ok(Closing::AwaitsReport);
        }
        let read = held.derivation.as_ref().map(|derivation| derivation.segments().clone());
        self.fold.clear(held);
        self.run.fold = None;
        // The report reads the result, which for a wide run would come on top of what its fold has just freed.
        #[cfg(target_env = "gnu")]
        if self.run.is_large {
            // SAFETY: it takes the allocator's own locks.
            unsafe { nix::libc::malloc_trim(0) };
        }
        if needs_report {
            self.crew.report(id).await?;
        }
        if let Some(turn) = self.run.turn {
            turn.give_back(store, id).await?;
            self.run.turn = None;
        }
        if derive::close(store, id).await? {
            self.crew.announce(id);
            self.has_told_the_end = false;
            return Ok(Closing::Done);
        }
        self.run.is_behind = Some(true);
        let listing = Listing::of(store, id).await?;
        Ok(match read {
            Some(read) if listing.has_edge_beyond(&read) => Closing::NewEdge,
            Some(read)
                if listing.0.keys().any(|name| pack::level(name) == 0 && !read.0.contains_key(name)) =>
            {
                Closing::MoreRecords
            }
            _ => {
                self.run.written = None;
                Closing::FilesSpoilt
            }
        })
    }

    async fn tell(&mut self, result: &RunResult) -> Result<()> {
        self.has_told_the_end = false;
        if let Some(outlets) = self.crew.outlets.get() {
            outlets.note(&self.crew.store, result, &mut self.told).await?;
        }
        self.has_told_the_end = result.status != Status::Running;
        Ok(())
    }

    fn note_written(&mut self, outline: Outline, result: &RunResult) {
        (self.run.written, self.results) =
            (Some(Written { outline, ..Written::default() }), self.results + 1);
        if self.summary.as_ref().map(|(_, status, _)| *status) != Some(result.status) {
            tracing::info!("{}: {}", self.id, result.status);
        }
        self.note_summary(outline, result);
    }

    fn note_summary(&mut self, outline: Outline, result: &RunResult) {
        let summary = summary::render(result, Some(&self.crew.store.locate(&self.id)));
        self.summary = Some((outline, result.status, summary));
    }

    /// For a run whose result another worker writes.
    pub(super) async fn bring_summary_up(&mut self, held: &mut HeldFold) -> Result<()> {
        match self.run.fold {
            Some(fold) if self.summary.as_ref().is_some_and(|(outline, ..)| *outline == fold.outline) => {}
            Some(fold) => {
                let run = held.derivation()?.run(self.now(), &mut |_| {}).await?;
                self.note_summary(fold.outline, &run.result);
            }
            None if self.run.is_crowded => self.summary = None,
            None => ensure!(self.summary.is_some(), "other collectors keep taking the run over"),
        }
        Ok(())
    }
}
