//! A run's worker: it surveys the run and follows the plan, until that says to wait.

use super::crew::Crew;
use super::folds::{HeldFold, SharedFold};
use super::handover::Handover;
use super::plan::{self, Action, Ask, RunState, plan};
use crate::outlets::Told;
use anyhow::{Result, ensure};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use trainmeter_analysis::{Now, Outline};
use trainmeter_model::{Lease, Status};
use trainmeter_render::summary;
use trainmeter_store::backend::{layout, may_pass};
use trainmeter_store::derive::{Derivation, TurnLost};
use trainmeter_store::records::Listing;
use trainmeter_store::survey::{Since, Survey};
use trainmeter_store::{now_unix_s, report_csv};

/// On a disk that a job may share, this much is always left to it, or ten times what its records take.
pub const JOBS_ROOM_BYTES: u64 = 1 << 30;
/// So many agents with no service may each fold the run when they end.
const MOST_UNCROWDED: usize = 8;
/// A segment with an older name than we look for is found within this time, and always at the run's end.
const WHOLE_LISTINGS_APART_S: f64 = 3600.0;
/// Whatever is left after so many actions waits for the next tick.
const MOST_ACTIONS: usize = 48;

/// What came of closing a run: it is closed, or why its files are behind again.
pub(super) enum Closing {
    Done,
    AwaitsReport,
    NewEdge,
    MoreRecords,
    FilesSpoilt,
}

#[derive(PartialEq)]
pub enum RunPhase {
    Open,
    /// It needs nothing until more is stored.
    Closed,
    /// It needs its row in a large `report.csv`, for the result with this number. That is written outside the
    /// worker, which must stay free to answer agents.
    AwaitsReport(u64),
}

pub struct Worker {
    pub(super) id: String,
    pub(super) crew: Arc<Crew>,
    pub(super) fold: Arc<SharedFold>,
    pub(super) handover: Arc<Handover>,
    pub(super) run: RunState,
    opened: Instant,
    /// Overrides the collector's lease.
    lease: Option<Lease>,
    /// The segments of the last survey, and when one last had them all.
    surveyed: (Listing, f64),
    /// When it last fetched a segment that somebody else had written.
    pub(super) shared_at_s: f64,
    pub(super) result_tag: Option<String>,
    /// Of the last result that it has worked out.
    pub(super) summary: Option<(Outline, Status, String)>,
    /// How many results it has written, and which of them is in the report.
    pub(super) results: u64,
    pub reported: Option<u64>,
    pub(super) told: Told,
    /// The outlets have heard of the last result that it has written, and that was of the run's end.
    pub(super) has_told_the_end: bool,
    /// Closing has found its files spoilt, and it has not paused since.
    was_spoilt: bool,
    /// The last that it has answered, and when it began to.
    answered: Option<(Ask, Instant)>,
    /// For an agent that has ended: how many had started here by then.
    left_after: Option<u64>,
}

impl Worker {
    pub fn new(crew: Arc<Crew>, id: &str) -> Self {
        let fold = crew.folds.of(id);
        Self {
            id: id.into(),
            handover: Arc::new(Handover::new(fold.inbox.clone())),
            crew,
            fold,
            run: RunState::default(),
            opened: Instant::now(),
            lease: None,
            surveyed: (Listing::default(), now_unix_s()),
            shared_at_s: 0.0,
            result_tag: None,
            summary: None,
            results: 0,
            reported: None,
            told: Told::default(),
            has_told_the_end: false,
            was_spoilt: false,
            answered: None,
            left_after: None,
        }
    }

    pub fn handover(&self) -> Arc<Handover> {
        self.handover.clone()
    }

    /// Does what the run needs while nobody waits.
    pub async fn work(&mut self) -> Result<RunPhase> {
        let Crew { store, settings, .. } = &*self.crew;
        if settings.is_embedded && self.run.turn.is_none() {
            if self.left_after == Some(self.handover.starts.load(Relaxed)) {
                return Ok(RunPhase::Closed);
            }
            // Thousands of agents must not all list each other's segments.
            if !plan::is_free(&Survey::of(store, &self.id, Since::End).await?, now_unix_s(), settings) {
                return Ok(RunPhase::Open);
            }
        }
        self.act(Ask::Nothing, None).await
    }

    /// The run's summary. Those who asked while it was busy share one answer.
    pub async fn answer(&mut self, ask: Ask, asked: Instant, lease: Option<Lease>) -> Result<String> {
        if lease.is_some() || self.answered.is_none_or(|(answered, began)| answered < ask || began < asked) {
            let began = Instant::now();
            let phase = self.act(ask, lease).await?;
            self.answered = Some((ask, began));
            if self.crew.settings.is_embedded {
                self.left_after = Some(self.handover.starts.load(Relaxed));
            } else if phase != RunPhase::Closed && self.handover.has_ended.load(Relaxed) {
                self.handover.news.notify_one();
            }
        }
        let elsewhere = || summary::of_one_agent(&self.id, &self.crew.store.locate(&self.id));
        Ok(self.summary.as_ref().map_or_else(elsewhere, |(.., summary)| summary.clone()))
    }

    pub(super) fn now(&self) -> Now {
        trainmeter_store::now(self.lease.unwrap_or_else(|| self.crew.lease_in_force()))
    }

    async fn act(&mut self, ask: Ask, lease: Option<Lease>) -> Result<RunPhase> {
        let fold = self.fold.clone();
        let held = &mut *fold.held.lock().await;
        self.run = RunState { ask, turns_tried: 0, is_behind: None, fold: None, ..self.run.clone() };
        self.run.claims_turn |= self.handover.claims_turn.swap(false, Relaxed);
        self.lease = lease;
        let outcome = self.follow_plan(held).await;
        if outcome.is_err() {
            // It may have stopped halfway through a seal.
            fold.clear(held);
            (self.run.written, self.result_tag) = (None, None);
            // We may have taken the turn without learning so, and must not then leave the run to ourselves.
            self.run.claims_turn |= self.run.turn.is_none() && self.run.turns_tried > 0;
        }
        let is_as_we_left_it =
            self.run.is_behind != Some(false) || (self.run.is_summed_up && !self.run.has_new_edge);
        self.run.is_summed_up =
            matches!(outcome, Ok(RunPhase::Closed)) && self.summary.is_some() && is_as_we_left_it;
        self.was_spoilt &= matches!(outcome, Ok(RunPhase::AwaitsReport(_)));
        fold.tidy(held);
        outcome
    }

    async fn follow_plan(&mut self, held: &mut HeldFold) -> Result<RunPhase> {
        let (crew, id, starts) = (self.crew.clone(), &self.id.clone(), self.handover.starts.load(Relaxed));
        let (store, settings, is_asked) = (&crew.store, &crew.settings, self.run.ask != Ask::Nothing);
        let mut survey = self.survey(held).await?;
        // Nobody comes after the last agent of a run with no service, so it is told to ask again.
        let is_leaving = self.run.is_leaving(settings);
        for count in 0.. {
            if count == MOST_ACTIONS {
                ensure!(!is_leaving, "its agents keep ending");
                break;
            }
            if survey.segments.is_empty() {
                ensure!(!is_asked, "the run {id} has no records");
                return self.give_up_in_time().await;
            }
            let (began_s, action) = (now_unix_s(), plan(&self.run, &survey, now_unix_s(), settings));
            let done = match action {
                Action::Wait => {
                    let patient = RunState { turns_tried: 0, ..self.run.clone() };
                    ensure!(
                        !is_leaving || plan(&patient, &survey, began_s, settings) == Action::Wait,
                        "other agents keep taking its turn"
                    );
                    break;
                }
                // The agent need not wait for a large report.
                Action::Close if is_asked && !settings.is_embedded && report_csv::is_large(store).await? => {
                    break;
                }
                Action::Close => match self.close(held).await? {
                    Closing::Done => return Ok(RunPhase::Closed),
                    Closing::AwaitsReport => return Ok(RunPhase::AwaitsReport(self.results)),
                    // Its writer is alive, and its end will be an edge.
                    Closing::MoreRecords => return Ok(RunPhase::Open),
                    Closing::FilesSpoilt if std::mem::replace(&mut self.was_spoilt, true) && !is_leaving => {
                        return Ok(RunPhase::Open);
                    }
                    Closing::FilesSpoilt | Closing::NewEdge => Ok(true),
                },
                Action::Seal
                    if settings.is_embedded
                        && !is_asked
                        && store.free_bytes().await.is_some_and(|free| free < JOBS_ROOM_BYTES) =>
                {
                    break;
                }
                _ => self.carry_out(action, &survey, held).await,
            };
            let needs_survey = match done {
                Err(error) if error.is::<TurnLost>() => {
                    self.fold.clear(held);
                    true
                }
                done => done?,
            };
            if let (Action::Publish | Action::Finish, Some(written)) = (action, &mut self.run.written) {
                (written.at_s, written.cost_s) = (began_s, now_unix_s() - began_s);
            }
            // An agent that has started since has reopened the run.
            if let Some(fold) = self.run.fold.filter(|_| self.handover.starts.load(Relaxed) == starts) {
                self.handover.has_ended.store(fold.outline.has_ended, Relaxed);
                self.handover.lead_succeeded.store(fold.outline.lead_succeeded, Relaxed);
            }
            if needs_survey {
                survey = self.survey(held).await?;
            }
        }
        if is_asked {
            self.bring_summary_up(held).await?;
        }
        Ok(RunPhase::Open)
    }

    /// Lists what is new, and forgets what that has outdated.
    async fn survey(&mut self, held: &mut HeldFold) -> Result<Survey> {
        let (crew, id, began) = (self.crew.clone(), &self.id.clone(), Instant::now());
        let (store, lease_s) = (&crew.store, crew.settings.lease.as_secs_f64());
        let (earlier, whole_at_s) = std::mem::take(&mut self.surveyed);
        let is_waiting = held.derivation.as_ref().is_some_and(Derivation::is_waiting);
        let is_whole = now_unix_s() - whole_at_s > if is_waiting { lease_s } else { WHOLE_LISTINGS_APART_S };
        let since = match &held.derivation {
            _ if is_whole => Since::START,
            Some(derivation) => Since::after(derivation.segments(), lease_s),
            None => Since::after(&earlier, lease_s),
        };
        let survey = Survey::of(store, id, since).await;
        if began.elapsed() > crew.settings.lease / 2 || survey.as_ref().is_err_and(may_pass) {
            crew.note_outage();
        }
        let mut survey = survey?;
        let outdated = held.derivation.take_if(|derivation| derivation.is_outdated(&survey.segments, since));
        let is_outdated = outdated.is_some();
        if let Some(outdated) = outdated {
            self.fold.clear(held);
            self.run.written = None;
            // A deletion takes the result too. One that is left stays, to show what has been lost.
            outdated.account_for_gone_segments(false).await?;
        }
        if is_outdated || (survey.segments.is_empty() && since != Since::START) {
            survey = Survey::of(store, id, Since::START).await?;
        }

        let (run, segments) = (&mut self.run, &survey.segments);
        if held.derivation.as_ref().is_none_or(|derivation| segments.has_edge_beyond(derivation.segments())) {
            run.fold = None;
        }
        run.has_new_edge = segments.has_edge_beyond(&earlier);
        run.is_large |=
            !segments.is_small() || held.derivation.as_ref().is_some_and(|derivation| !derivation.is_small());
        let is_many = self.handover.job_size.load(Relaxed) as usize > MOST_UNCROWDED
            || segments.edges() > 2 * MOST_UNCROWDED;
        run.is_crowded = crew.settings.is_embedded
            && !self.handover.has_first.load(Relaxed)
            && (is_many || run.is_crowded);
        self.surveyed = (segments.clone(), if is_whole { now_unix_s() } else { whole_at_s });
        Ok(survey)
    }

    /// An id was claimed and nothing came of it, or the run was removed.
    async fn give_up_in_time(&mut self) -> Result<RunPhase> {
        self.run = RunState::default();
        if !self.now().lease.is_over(self.opened.elapsed().as_secs_f64()) {
            return Ok(RunPhase::Open);
        }
        self.crew.store.delete(&layout::open_marker(&self.id)).await.map(|()| RunPhase::Closed)
    }
}
