//! Decides what a run needs next. It is pure, so that every race can be a unit test.

use crate::settings::Settings;
use trainmeter_analysis::Outline;
use trainmeter_store::survey::{Survey, Turn};

/// The time between live results, and how many times their cost it is at least.
const LIVE_RESULTS: (f64, f64) = (10.0, 10.0);
/// In a job's own process, where the time is the job's.
const EMBEDDED_LIVE_RESULTS: (f64, f64) = (30.0, 100.0);
/// A result that costs less is written at once when an agent starts or ends.
const CHEAP_S: f64 = 0.5;
/// With more starts and ends, a result for each would cost the square of the agents.
const FEW_EDGES: usize = 64;
/// The tables are at most this far behind.
const LONGEST_UNSEALED_S: f64 = 900.0;
const MOST_TRIES_FOR_A_TURN: u32 = 4;

/// What somebody waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Ask {
    #[default]
    Nothing,
    /// To tell an agent that has ended how its run stands.
    Summary,
    /// The run's files, with all that has been stored.
    Files,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    pub outline: Outline,
    pub at_s: f64,
    pub cost_s: f64,
}

/// Of a fold that has read all that the survey shows.
#[derive(Clone, Copy, Debug, Default)]
pub struct CaughtUp {
    pub outline: Outline,
    pub started_s: f64,
    pub unsealed_since_s: Option<f64>,
}

#[derive(Clone, Debug, Default)]
pub struct RunState {
    pub ask: Ask,
    /// The turn that we have taken, which we may have lost since.
    pub turn: Option<Turn>,
    pub turns_tried: u32,
    /// There is a sign that the worker whose turn it is has gone.
    pub claims_turn: bool,
    /// Folding it from zero would take a while.
    pub is_large: bool,
    /// It has so many collectors, one in each agent, that they must not all fold it.
    pub is_crowded: bool,
    /// The survey shows a start or an end that the one before did not.
    pub has_new_edge: bool,
    /// Whether the files are behind the records, if that has been looked at.
    pub is_behind: Option<bool>,
    /// We have closed the run, and still have its summary.
    pub is_summed_up: bool,
    pub fold: Option<CaughtUp>,
    pub written: Option<Written>,
}

impl RunState {
    /// Whether it is asked by an agent with no service, whose process ends next.
    pub fn is_leaving(&self, settings: &Settings) -> bool {
        settings.is_embedded && self.ask != Ask::Nothing
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Wait,
    /// Find out whether the files are behind the records.
    Check,
    TakeTurn,
    /// Another worker has taken the turn.
    StepDown,
    /// Our process is about to end, so give the turn back.
    Leave,
    /// Read the new segments.
    Fold,
    /// Write the live result.
    Publish,
    /// Write the tables' parts, a pack and a checkpoint.
    Seal,
    /// Write all the files of a run that has ended.
    Finish,
    /// Put the run in `report.csv`, and remove its open marker.
    Close,
}

pub fn plan(run: &RunState, survey: &Survey, now_s: f64, settings: &Settings) -> Action {
    match run.turn {
        None => without_turn(run, survey, now_s, settings),
        Some(turn) if survey.turn != Some(turn) => Action::StepDown,
        Some(_) => match run.fold {
            None => Action::Fold,
            Some(fold) if fold.outline.has_ended => after_the_end(run, fold.outline, now_s, settings),
            Some(fold) => while_live(run, fold, now_s, settings),
        },
    }
}

pub fn is_free(survey: &Survey, now_s: f64, settings: &Settings) -> bool {
    survey.turn.is_none() || now_s - survey.worked_unix_s > settings.lease.as_secs_f64() / 2.0
}

fn without_turn(run: &RunState, survey: &Survey, now_s: f64, settings: &Settings) -> Action {
    let is_written = run.fold.zip(run.written).is_some_and(|(fold, written)| fold.outline == written.outline);
    // A service can leave a large run to the replica that has it in memory. An agent cannot know that another lives.
    let insists = match run.ask {
        Ask::Nothing => false,
        Ask::Summary => !run.is_crowded && (settings.is_embedded || !run.is_large),
        Ask::Files => true,
    };
    let wants_turn = insists || run.claims_turn || is_free(survey, now_s, settings);
    let needs_fold = match run.ask {
        // Its agents must be told when the lead has succeeded.
        Ask::Nothing => run.has_new_edge && !settings.is_embedded,
        _ => !run.is_crowded,
    };
    // The last agents of a wide run ask when it has been closed, and that is not worth another fold.
    let may_need_nothing =
        run.ask == Ask::Nothing || (run.ask == Ask::Summary && run.is_summed_up && !run.has_new_edge);
    match run.is_behind {
        _ if is_written => Action::Wait,
        None if may_need_nothing && survey.turn.is_none() => Action::Check,
        Some(false) => Action::Close,
        _ if wants_turn && run.turns_tried < MOST_TRIES_FOR_A_TURN => Action::TakeTurn,
        _ if needs_fold && run.fold.is_none() => Action::Fold,
        _ => Action::Wait,
    }
}

/// An agent may outlive the lead, and the files are not written again for each of its batches.
fn after_the_end(run: &RunState, outline: Outline, now_s: f64, settings: &Settings) -> Action {
    let Some(written) = run.written else { return Action::Finish };
    let is_quiet = now_s - outline.received_s > 2.0 * settings.tick().as_secs_f64();
    match () {
        () if written.outline == outline => Action::Close,
        () if outline.has_turned_since(&written.outline) || run.ask != Ask::Nothing => Action::Finish,
        () if is_quiet || now_s - written.at_s > LONGEST_UNSEALED_S => Action::Finish,
        () => Action::Wait,
    }
}

fn while_live(run: &RunState, fold: CaughtUp, now_s: f64, settings: &Settings) -> Action {
    let (interval_s, duty) = if settings.is_embedded { EMBEDDED_LIVE_RESULTS } else { LIVE_RESULTS };
    let is_due = |written: Written| {
        let has_news = written.outline.has_ended
            || (fold.outline.edges <= FEW_EDGES && fold.outline.has_turned_since(&written.outline));
        let is_urgent = written.cost_s < CHEAP_S && has_news;
        // The result is also our sign of life, without which another worker takes the turn.
        let apart_s = interval_s.max(duty * written.cost_s).min(settings.lease.as_secs_f64() / 3.0);
        is_urgent || run.ask != Ask::Nothing || now_s - written.at_s >= apart_s
    };
    // Often while the run is young, so that its tables can soon be queried, and then seldom, for few files.
    let is_ripe = |since_s: f64| {
        now_s - since_s
            >= (since_s - fold.started_s).max(settings.lease.as_secs_f64()).min(LONGEST_UNSEALED_S)
    };
    let is_leaving = run.is_leaving(settings);
    // So that the next worker reads one pack, and not each segment again.
    let hands_over = is_leaving && (run.is_large || run.is_crowded);
    match () {
        () if run.written.is_none_or(|written| written.outline != fold.outline && is_due(written)) => {
            Action::Publish
        }
        () if fold.unsealed_since_s.is_some_and(|since_s| hands_over || is_ripe(since_s)) => Action::Seal,
        () if is_leaving => Action::Leave,
        () => Action::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::*;
    use trainmeter_store::survey::Since;

    const SERVICE: Settings = Settings { is_embedded: false, ..Settings::EMBEDDED };
    const TURN: Turn = Turn { number: 1, taken_unix_s: 0.0 };
    const NOW_S: f64 = 10_000.0;

    fn survey(turn: Option<Turn>, idle_s: f64) -> Survey {
        let worked_unix_s = NOW_S - idle_s;
        Survey { since: Since::START, segments: Default::default(), turn, worked_unix_s, result_tag: None }
    }

    /// We have the turn, and have written what we know.
    fn holder(has_ended: bool) -> RunState {
        let outline = Outline { has_ended, received_s: NOW_S, ..Outline::default() };
        RunState {
            turn: Some(TURN),
            fold: Some(CaughtUp { outline, ..CaughtUp::default() }),
            written: Some(Written { outline, at_s: NOW_S, cost_s: 0.0 }),
            ..RunState::default()
        }
    }

    fn changed(mut run: RunState, change: impl Fn(&mut CaughtUp)) -> RunState {
        run.fold.iter_mut().for_each(change);
        run
    }

    fn later(run: &RunState, seconds: f64) -> Action {
        plan(run, &survey(Some(TURN), 0.0), NOW_S + seconds, &SERVICE)
    }

    #[test]
    fn a_turn_is_taken_only_from_a_worker_that_seems_gone() {
        let next = |run: &RunState, idle_s| plan(run, &survey(Some(TURN), idle_s), NOW_S, &SERVICE);
        let idle = RunState::default();
        assert_eq!([next(&idle, 59.0), next(&idle, 61.0)], [Wait, TakeTurn]);
        assert_eq!(next(&RunState { claims_turn: true, ..idle.clone() }, 0.0), TakeTurn);
        assert_eq!(next(&RunState { turns_tried: MOST_TRIES_FOR_A_TURN, ..idle }, 61.0), Wait);
    }

    #[test]
    fn a_turn_that_was_given_back_and_taken_again_is_not_ours() {
        let theirs = Turn { taken_unix_s: 5.0, ..TURN };
        assert_eq!(plan(&holder(false), &survey(Some(theirs), 0.0), NOW_S, &SERVICE), StepDown);
    }

    #[test]
    fn a_marker_that_a_killed_collector_left_costs_no_fold() {
        let next = |is_behind| {
            plan(&RunState { is_behind, ..RunState::default() }, &survey(None, 0.0), NOW_S, &SERVICE)
        };
        assert_eq!([None, Some(false), Some(true)].map(next), [Check, Close, TakeTurn]);
    }

    #[test]
    fn an_agent_that_asks_after_the_close_costs_no_fold() {
        let next = |has_new_edge| {
            let run = RunState { ask: Ask::Summary, is_summed_up: true, has_new_edge, ..RunState::default() };
            plan(&run, &survey(None, 0.0), NOW_S, &SERVICE)
        };
        assert_eq!([false, true].map(next), [Check, TakeTurn]);
    }

    #[test]
    fn an_agents_end_takes_the_turn_unless_that_would_be_costly() {
        let next = |is_large, is_crowded, settings: Settings| {
            let run = RunState { ask: Ask::Summary, is_large, is_crowded, ..RunState::default() };
            plan(&run, &survey(Some(TURN), 0.0), NOW_S, &settings)
        };
        assert_eq!([next(false, false, SERVICE), next(true, false, SERVICE)], [TakeTurn, Fold]);
        assert_eq!(
            [next(true, false, Settings::EMBEDDED), next(true, true, Settings::EMBEDDED)],
            [TakeTurn, Wait]
        );
    }

    #[test]
    fn an_agent_that_leaves_takes_the_turn_again_for_an_end_that_came_meanwhile() {
        let leaving = RunState { ask: Ask::Summary, is_crowded: true, ..holder(false) };
        let next = |run: &RunState, turn| plan(run, &survey(turn, 0.0), NOW_S, &Settings::EMBEDDED);
        assert_eq!(
            next(&changed(leaving.clone(), |fold| fold.unsealed_since_s = Some(NOW_S)), Some(TURN)),
            Seal
        );
        assert_eq!(next(&leaving, Some(TURN)), Leave);
        assert_eq!(next(&RunState { turn: None, ..leaving.clone() }, None), Wait);
        assert_eq!(next(&RunState { turn: None, fold: None, ..leaving }, None), TakeTurn);
    }

    #[test]
    fn live_results_take_a_tenth_of_the_time_but_come_before_the_turn_is_lost() {
        let mut run = changed(holder(false), |fold| fold.outline.records += 1);
        assert_eq!([later(&holder(false), 99.0), later(&run, 9.0), later(&run, 10.0)], [Wait, Wait, Publish]);
        run = changed(run, |fold| fold.outline.edges += 1);
        assert_eq!(later(&run, 0.0), Publish);
        let wide = changed(run.clone(), |fold| fold.outline.edges += FEW_EDGES);
        assert_eq!([later(&wide, 9.0), later(&wide, 10.0)], [Wait, Publish]);
        run.written.iter_mut().for_each(|written| written.cost_s = 3.0);
        assert_eq!([later(&run, 29.0), later(&run, 30.0)], [Wait, Publish]);
        run.written.iter_mut().for_each(|written| written.cost_s = 9.0);
        assert_eq!([later(&run, 39.0), later(&run, 40.0)], [Wait, Publish]);
    }

    #[test]
    fn seals_grow_apart_from_a_lease_to_a_quarter_of_an_hour() {
        for (age_s, apart_s) in [(0.0, 120.0), (400.0, 400.0), (9000.0, 900.0)] {
            let run = changed(holder(false), |fold| {
                (fold.started_s, fold.unsealed_since_s) = (NOW_S - age_s, Some(NOW_S))
            });
            assert_eq!([later(&run, apart_s - 1.0), later(&run, apart_s)], [Wait, Seal]);
        }
    }

    #[test]
    fn an_agent_that_outlives_the_lead_does_not_have_the_files_written_again_and_again() {
        assert_eq!(later(&holder(true), 0.0), Close);
        let heard = |seconds| changed(holder(true), |fold| fold.outline.received_s += seconds);
        assert_eq!([later(&heard(899.0), 899.0), later(&heard(901.0), 901.0)], [Wait, Finish]);
        assert_eq!([later(&heard(1.0), 30.0), later(&heard(1.0), 32.0)], [Wait, Finish]);
        assert_eq!(later(&changed(holder(true), |fold| fold.outline.edges += 1), 0.0), Finish);
    }
}
