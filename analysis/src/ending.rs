//! Whether a run has ended, and how. It is derived each time, so later records can revise it.

use crate::Now;
use crate::attempt::{Attempt, latest_of_each_member};
use std::collections::BTreeMap;
use trainmeter_model::{EndReason, Status};
use trainmeter_proto::{Verdict, names};

pub struct RunEnding {
    pub status: Status,
    pub reason: Option<EndReason>,
    pub exit_code: Option<i32>,
    /// When it ended, or when it was last heard.
    pub last_s: f64,
    pub by_lead: bool,
    /// If no lead has ended it, when its job's owner was seen to have.
    pub by_owner_s: Option<f64>,
    pub agents_seen: u32,
    pub agents_expected: Option<u32>,
}

/// A launcher's count of ranks leaves out the agent that wraps the launcher.
fn agents_expected(latest: &[&Attempt], of_the_owner: Option<u32>) -> Option<u32> {
    let declared = |nested: bool| {
        let alike = latest.iter().filter(|attempt| attempt.start.nested == nested);
        alike.filter_map(|attempt| attempt.start.agents).max()
    };
    let outer = latest.iter().filter(|attempt| !attempt.start.nested).count() as u32;
    match (of_the_owner.or(declared(false)), declared(true)) {
        (Some(outer), Some(inner)) if outer == inner => Some(outer),
        (outer_declared, inner) => outer_declared.max(inner.map(|inner| inner.saturating_add(outer))),
    }
}

/// The members whose end is the run's: the first of a role to succeed, if they are enough, or else the leads.
fn leads<'a>(latest: &[&'a Attempt]) -> Vec<&'a Attempt> {
    let has_finished = |attempt: &&Attempt| attempt.outcome() == Some((Status::Succeeded, EndReason::Exited));
    let mut finished = Vec::from_iter(
        latest.iter().copied().filter(|attempt| attempt.start.enough.is_some()).filter(has_finished),
    );
    finished.sort_by(|a, b| a.last_s().total_cmp(&b.last_s()));
    let mut by_role = BTreeMap::<_, Vec<_>>::new();
    for attempt in finished {
        let alike = by_role.entry(&attempt.source.role).or_default();
        alike.push(attempt);
        if attempt.start.enough <= Some(alike.len() as u32) {
            return std::mem::take(alike);
        }
    }
    latest.iter().copied().filter(|attempt| attempt.start.lead).collect()
}

/// What the job's owner in the cluster has said, unless the run has more to it than that job.
fn owners_verdict(attempts: &[Attempt], latest: &[&Attempt]) -> Option<Verdict> {
    let verdicts =
        attempts.iter().filter_map(|attempt| Some((attempt.observed.verdict?, &attempt.observed.owner_uid)));
    let (verdict, owner) = verdicts.max_by_key(|(verdict, _)| verdict.seen_unix_ns)?;
    let is_outdated = latest.iter().any(|attempt| attempt.started_s > verdict.seen_unix_ns as f64 / 1e9);
    // Several jobs can name one run.
    let mut named = latest.iter().filter(|attempt| !names::is_indirect_key(&attempt.source.run_key));
    let has_other_jobs = named.any(|attempt| owner.is_empty() || attempt.observed.owner_uid != *owner);
    (!is_outdated && !has_other_jobs).then_some(verdict)
}

pub fn decide(attempts: &[Attempt], now: Now) -> RunEnding {
    let latest = latest_of_each_member(attempts);
    let of_the_owner = owners_verdict(attempts, &latest);
    let expected = agents_expected(&latest, of_the_owner.and_then(|verdict| verdict.agents));
    let all_came = latest.len() as u32 >= expected.unwrap_or(1);
    let last_of = |group: &[&Attempt]| group.iter().map(|attempt| attempt.last_s()).fold(0.0, f64::max);
    let have_ended = |group: &[&Attempt]| group.iter().all(|attempt| attempt.exit.is_some());

    let leads = leads(&latest);
    let leads_ended_s = last_of(&leads);
    let reopens = |attempt: &&Attempt| attempt.exit.is_none() && attempt.started_s > leads_ended_s;
    let by_lead = !leads.is_empty() && have_ended(&leads) && !latest.iter().any(reopens);
    let heard_s = attempts.iter().map(|attempt| attempt.received_s).fold(0.0, f64::max);
    let expired = now.lease.is_over(now.unix_s - heard_s);
    let ended = by_lead || (all_came && have_ended(&latest)) || expired || of_the_owner.is_some();

    let deciders = if leads.is_empty() { &latest } else { &leads };
    let verdict = |attempt: &Attempt| match attempt.outcome() {
        Some(outcome) => outcome,
        // A launcher kills the ranks that are left, with their agents.
        None if attempt.stopped_s > Some(attempt.started_s) => attempt.outcome_of_a_stop(),
        None => (Status::Lost, EndReason::WentSilent),
    };
    // Of equally bad ends the first, since it usually caused the others.
    let worst = deciders.iter().max_by(|a, b| {
        let gravity = |attempt| {
            let (status, reason) = verdict(attempt);
            let is = |wanted| status == Status::Succeeded && reason == wanted;
            (status, is(EndReason::Terminated), is(EndReason::Stopped))
        };
        let by_status = gravity(a).cmp(&gravity(b));
        by_status.then(b.last_s().total_cmp(&a.last_s()))
    });
    let (status, reason) = match worst.filter(|_| ended).map(|attempt| verdict(attempt)) {
        Some((Status::Succeeded, _)) if !all_came && !by_lead => {
            (Status::Lost, Some(EndReason::AgentsMissing))
        }
        Some((status, reason)) => (status, Some(reason)),
        None if attempts.is_empty() => (Status::Unknown, None),
        None => (Status::Running, None),
    };
    let exit_code = worst.and_then(|attempt| attempt.exit_code()).filter(|_| ended && status != Status::Lost);
    let (status, reason, exit_code) = match (of_the_owner.map(|verdict| verdict.has_succeeded()), status) {
        (Some(true), Status::Succeeded) | (Some(false), Status::Failed | Status::Preempted) | (None, _) => {
            (status, reason, exit_code)
        }
        (Some(true), _) => (Status::Succeeded, Some(EndReason::Exited), Some(0)),
        (Some(false), _) => (Status::Failed, Some(EndReason::Exited), None),
    };
    let by_owner_s = of_the_owner.filter(|_| !by_lead).map(|verdict| verdict.seen_unix_ns as f64 / 1e9);
    // The code with which a job met our signal says nothing of it.
    let is_stopped = matches!(reason, Some(EndReason::Stopped | EndReason::TimedOut));
    RunEnding {
        status,
        reason,
        // Ray's client exits with 0 for a job that has failed.
        exit_code: exit_code.filter(|&code| (code != 0 || status != Status::Failed) && !is_stopped),
        last_s: if by_lead { leads_ended_s } else { last_of(&latest).min(by_owner_s.unwrap_or(f64::MAX)) },
        by_lead,
        by_owner_s,
        agents_seen: latest.len() as u32,
        agents_expected: expected,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::Fold;
    use trainmeter_model::Lease;
    use trainmeter_proto::{
        Batch, Exit, Kind, Marker, MarkerKind, Observed, Record, Source, Start, StoredBatch,
    };

    const SECOND_NS: i64 = 1_000_000_000;

    /// A pod with no rank, and its records at their seconds.
    fn pod(
        role: &str,
        start: Start,
        (from_s, to_s): (i64, i64),
        later: impl IntoIterator<Item = Kind>,
    ) -> StoredBatch {
        let kinds =
            [(from_s, Kind::Start(start))].into_iter().chain(later.into_iter().map(|kind| (to_s, kind)));
        let record = |(sequence, (at_s, kind)): (u64, (i64, Kind))| Record {
            sequence,
            monotonic_ns: at_s * SECOND_NS,
            unix_ns: at_s * SECOND_NS,
            payload: kind.into_payload_bytes().into(),
        };
        let (attempt, instance) = (from_s as u64, from_s as u64);
        let source = Some(Source {
            run_key: "k8s:u".into(),
            role: role.into(),
            attempt,
            instance,
            ..Source::default()
        });
        let batch =
            Some(Batch { source, records: (1..).zip(kinds).map(record).collect(), ..Batch::default() });
        StoredBatch { batch, ..StoredBatch::default() }
    }

    fn exit(code: i32) -> [Kind; 1] {
        [Kind::Exit(Exit { code: Some(code), stop_signal: (code == 143).then_some(15), ..Exit::default() })]
    }

    fn of(agents: u32) -> Start {
        Start { agents: Some(agents), ..Start::default() }
    }

    fn said(has_succeeded: bool, seen_s: i64, agents: u32, stored: StoredBatch) -> StoredBatch {
        let verdict = Verdict {
            has_succeeded: Some(has_succeeded),
            seen_unix_ns: seen_s * SECOND_NS,
            agents: Some(agents),
        };
        StoredBatch { observed: Some(Observed { verdict: Some(verdict), ..Observed::default() }), ..stored }
    }

    fn ending(pods: impl IntoIterator<Item = StoredBatch>) -> (Status, Option<i32>, u32) {
        let mut fold = Fold::default();
        pods.into_iter().for_each(|pod| fold.push(pod, &mut |_| {}));
        let ending = decide(&fold.state.attempts, Now { unix_s: 0.0, lease: Lease::Suspended });
        (ending.status, ending.exit_code, ending.agents_seen)
    }

    #[test]
    fn a_launcher_that_is_tried_again_before_its_workers_are_up_is_one_lead() {
        let launcher = |span, code| pod("launcher", Start { lead: true, ..of(3) }, span, exit(code));
        let workers = [5, 6].map(|at_s| pod("worker", of(3), (at_s, at_s), []));
        let pods = [launcher((1, 2), 255), launcher((3, 4), 255)]
            .into_iter()
            .chain(workers)
            .chain([launcher((7, 9), 0)]);
        assert_eq!(ending(pods), (Status::Succeeded, Some(0), 3));
    }

    #[test]
    fn enough_members_of_one_role_end_the_run() {
        let one = |role, from_s, code| {
            pod(role, Start { enough: Some(2), ..of(4) }, (from_s, 10 + from_s), exit(code))
        };
        let ended = |codes: [i32; 4]| {
            ending(
                (1..).zip(["a", "a", "b", "b"]).zip(codes).map(|((at_s, role), code)| one(role, at_s, code)),
            )
            .0
        };
        assert_eq!([ended([0, 0, 143, 143]), ended([0, 143, 0, 143])], [Status::Succeeded, Status::Failed]);
    }

    #[test]
    fn only_rays_own_client_is_believed_that_the_job_failed() {
        let ended = |script: &str| {
            let failed = Kind::Marker(Marker { kind: MarkerKind::RayJobFailed.into(), ..Marker::default() });
            let start = Start { command: vec!["sh".into(), "-c".into(), script.into()], ..of(1) };
            ending([pod("submitter", start, (1, 2), [failed].into_iter().chain(exit(0)))])
        };
        assert_eq!(ended("ray job logs --follow it"), (Status::Failed, None, 1));
        assert_eq!(ended("python sweep.py"), (Status::Succeeded, Some(0), 1));
    }

    #[test]
    fn the_owners_verdict_decides_for_the_attempts_that_it_has_seen() {
        let worker = |span, code| pod("worker", of(4), span, exit(code));
        assert_eq!(ending([worker((1, 5), 0), worker((2, 5), 0)]).0, Status::Running);
        assert_eq!(
            ending([worker((1, 5), 0), said(true, 6, 2, worker((2, 5), 143))]),
            (Status::Succeeded, Some(0), 2)
        );
        assert_eq!(ending([said(false, 6, 1, worker((1, 5), 0))]), (Status::Failed, None, 1));
        assert_eq!(ending([said(false, 6, 1, worker((1, 5), 3))]), (Status::Failed, Some(3), 1));
        assert_eq!(
            ending([said(false, 6, 1, worker((1, 5), 3)), pod("worker", of(4), (7, 7), [])]).0,
            Status::Running
        );
    }

    #[test]
    fn one_jobs_verdict_does_not_end_a_run_that_others_name_too() {
        let ended = |owners: [&str; 2]| {
            let mut pods = [said(true, 6, 2, pod("a", of(2), (1, 5), exit(0))), pod("b", of(2), (2, 2), [])];
            for (pod, owner) in pods.iter_mut().zip(owners) {
                pod.observed.get_or_insert_default().owner_uid = owner.into();
                pod.batch.as_mut().unwrap().source.as_mut().unwrap().run_key = "named".into();
            }
            ending(pods).0
        };
        assert_eq!(
            [["x", "x"], ["x", "y"], ["", ""]].map(ended),
            [Status::Succeeded, Status::Running, Status::Running]
        );
    }

    #[test]
    fn a_verdict_does_not_make_up_for_an_agent_that_went_silent_before_it() {
        let is_complete = |heard_s| {
            let mut fold = Fold::default();
            fold.push(
                said(true, 20, 1, pod("head", of(1), (1, heard_s), [Kind::Heartbeat(Default::default())])),
                &mut |_| {},
            );
            fold.finish("it", Now { unix_s: 0.0, lease: Lease::Suspended }, &mut |_| {})
                .result
                .completeness
                .complete
        };
        assert_eq!([19, 21].map(is_complete), [false, true]);
    }
}
