//! How a job stands, from its objects, its pods and the namespace's warnings. No I/O.

use crate::{INJECT_LABEL, Json, inject, kinds};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    /// The job has not been admitted, so its timeout does not run yet.
    Queued(String),
    Pending(String),
    /// The job cannot go on until there is room, or until somebody helps.
    Stuck(String),
    /// A retry may get through, but rarely does.
    CannotStart(String),
    Running,
    Succeeded,
    Failed(String),
}

/// A container that has ended badly.
#[derive(Debug, PartialEq)]
pub struct ContainerCrash {
    pub pod: String,
    pub container: String,
    pub cause: String,
    /// Whether the container has been started again since.
    pub is_previous: bool,
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].text()
}

fn condition<'a>(object: &'a Value, types: &[&str], status: &str) -> Option<&'a Value> {
    object["status"]["conditions"]
        .items()
        .iter()
        .find(|found| types.contains(&found["type"].text()) && found["status"] == status)
}

fn explained(status: &Value) -> String {
    let parts = ["reason", "message"].map(|key| status[key].text().trim());
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(": ")
}

fn statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    ["initContainerStatuses", "containerStatuses"].into_iter().flat_map(|key| pod["status"][key].items())
}

pub fn crashes(pods: &[Value]) -> Vec<ContainerCrash> {
    let crash = |pod: &Value, status: &Value| {
        let (state, key) = ["state", "lastState"]
            .into_iter()
            .map(|key| (&status[key]["terminated"], key))
            .find(|(state, _)| state.is_object())?;
        let code = state["exitCode"].as_i64().filter(|&code| code != 0)?;
        let reason = state["reason"]
            .as_str()
            .filter(|reason| *reason != "Error")
            .map_or(String::new(), |reason| format!(" ({reason})"));
        Some(ContainerCrash {
            pod: name(pod).into(),
            container: status["name"].text().into(),
            cause: format!("{} in the pod {} exited with {code}{reason}", status["name"].text(), name(pod)),
            is_previous: key == "lastState" && status["state"]["running"].is_object(),
        })
    };
    let alive = pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    alive.flat_map(|pod| statuses(pod).filter_map(move |status| crash(pod, status))).collect()
}

/// Whether any agent has had the chance to report.
pub fn has_started(pod: &Value) -> bool {
    let has_run = |status: &Value| !status["state"]["waiting"].is_object() || status["restartCount"] != 0;
    pod["status"]["containerStatuses"].items().iter().any(has_run)
}

pub fn lacks_room(pod: &Value) -> bool {
    condition(pod, &["PodScheduled"], "False").is_some()
}

/// The pod and the container whose log most likely has the job's output.
pub fn most_telling(pods: &[Value]) -> Option<(&str, &str)> {
    let leads = |pod: &&Value| ["launcher", "master", "chief"].iter().any(|role| name(pod).contains(role));
    let mut started = pods.iter().filter(|pod| has_started(pod));
    let pod = started
        .clone()
        .find(leads)
        .or(started.clone().find(|pod| name(pod).contains("worker")))
        .or(started.next())?;
    Some((name(pod), inject::target(pod, kinds::of_pod(pod).0).ok()?.1["name"].text()))
}

/// Kubernetes starts its containers again whenever they end, so only the run can tell.
pub fn never_ends(object: &Value) -> bool {
    let restarts =
        object["kind"] == "Pod" && !["Never", "OnFailure"].contains(&object["spec"]["restartPolicy"].text());
    restarts || ["LeaderWorkerSet", "RayCluster"].contains(&object["kind"].text())
}

/// `None` while it has not ended, and an error with the cause if it failed.
pub(crate) fn ending(object: &Value) -> Option<Result<(), String>> {
    let status = &object["status"];
    let failure = |reason: &str| {
        Some(Err(format!("{} {} failed: {reason}", object["kind"].text(), name(object))
            .trim_end_matches([':', ' '])
            .into()))
    };
    if let Some(failed) = condition(object, &["Failed", "FailureTarget"], "True") {
        return failure(&explained(failed));
    }
    // A pod's, Volcano's and Ray's.
    match [&status["phase"], &status["state"]["phase"], &status["jobDeploymentStatus"]]
        .into_iter()
        .find_map(Value::as_str)
    {
        Some("Failed" | "Aborted" | "Terminated" | "ValidationFailed") => {
            failure(&(explained(status) + &explained(&status["state"])))
        }
        Some("Complete") if status["jobStatus"] != "SUCCEEDED" => failure(status["jobStatus"].text()),
        Some("Succeeded" | "Completed" | "Complete") => Some(Ok(())),
        _ => condition(object, &["Complete", "Completed", "Succeeded"], "True").map(|_| Ok(())),
    }
}

fn queue_reason(object: &Value, has_nodes: bool) -> Option<String> {
    let spec = &object["spec"];
    let queue = object["metadata"]["labels"]["kueue.x-k8s.io/queue-name"].as_str();
    let is_held = spec["suspend"] == true
        || spec["runPolicy"]["suspend"] == true
        || !spec["schedulingGates"].items().is_empty();
    // Volcano calls a job pending until its pods run, also when they have their nodes and cannot start.
    let in_volcano = object["status"]["state"]["phase"] == "Pending" && !has_nodes;
    match queue.or(spec["queue"].as_str()) {
        _ if !is_held && !in_volcano => None,
        Some(queue) => Some(format!("in the queue {queue}")),
        None => Some(format!("{} {} is not admitted yet", object["kind"].text(), name(object))),
    }
}

fn latest_warning(warnings: &[Value], is_about: impl Fn(&Value) -> bool) -> Option<String> {
    let own = warnings.iter().filter(|event| is_about(&event["involvedObject"]));
    own.max_by_key(|event| event["lastTimestamp"].as_str().or(event["eventTime"].as_str())).map(explained)
}

fn obstacle(pod: &Value, warnings: &[Value]) -> Option<JobState> {
    let labels = &pod["metadata"]["labels"];
    // A TrainJob's initializers only fetch its data and its model.
    let only_fetches = labels["jobset.sigs.k8s.io/replicatedjob-name"].text().ends_with("initializer");
    if labels[INJECT_LABEL] != "false" && !only_fetches && !inject::is_injected(pod) {
        let why =
            pod["metadata"]["annotations"][inject::STATUS].as_str().unwrap_or("the webhook did not see it");
        return Some(JobState::Failed(format!("the pod {} would not be measured: {why}", name(pod))));
    }
    if let Some(refusal) = condition(pod, &["PodScheduled"], "False") {
        return Some(JobState::Stuck(format!(
            "the pod {} cannot be scheduled: {}",
            name(pod),
            refusal["message"].text()
        )));
    }
    for status in statuses(pod) {
        let waiting = &status["state"]["waiting"];
        let cause = |what: &str| format!("the pod {} {what}: {}", name(pod), waiting["message"].text());
        let pulling = format!("cannot pull the image {}", status["image"].text());
        return Some(match waiting["reason"].text() {
            "InvalidImageName" | "ErrImageNeverPull" => JobState::Failed(cause(&pulling)),
            "ErrImagePull" | "ImagePullBackOff" => JobState::CannotStart(cause(&pulling)),
            "CreateContainerConfigError" | "CreateContainerError" => {
                JobState::CannotStart(cause("cannot be started"))
            }
            "CrashLoopBackOff" => JobState::Stuck(cause("keeps crashing")),
            _ => continue,
        });
    }
    // A warning from before its first container ran has been overcome.
    let is_untouched = statuses(pod).all(|status| status["state"]["waiting"].is_object());
    let is_about_it = |object: &Value| is_untouched && object["uid"] == pod["metadata"]["uid"];
    let warning = latest_warning(warnings, is_about_it).filter(|warning| {
        warning.starts_with("FailedMount") || warning.starts_with("FailedCreatePodSandBox")
    });
    warning.map(|warning| JobState::Stuck(format!("the pod {} cannot be set up: {warning}", name(pod))))
}

/// `deciders` are the objects whose end is the job's.
pub fn of(deciders: &[Value], pods: &[Value], warnings: &[Value]) -> JobState {
    let endings = Vec::from_iter(deciders.iter().map(ending));
    if let Some(cause) = endings.iter().flatten().find_map(|ending| ending.clone().err()) {
        return JobState::Failed(cause);
    }
    if endings.iter().all(Option::is_some) {
        return JobState::Succeeded;
    }
    let is_live = |pod: &&Value| ending(pod).is_none() && pod["metadata"]["deletionTimestamp"].is_null();
    let live = Vec::from_iter(pods.iter().filter(is_live));
    let has_nodes = live.iter().any(|pod| pod["spec"]["nodeName"].is_string());
    if let Some(reason) =
        deciders.iter().chain(live.iter().copied()).find_map(|object| queue_reason(object, has_nodes))
    {
        return JobState::Queued(reason);
    }
    if let Some(state) = live.iter().find_map(|pod| obstacle(pod, warnings)) {
        return state;
    }
    let waiting = live.iter().filter(|pod| pod["status"]["phase"] != "Running").count();
    // An operator's own Jobs are named after the job, and it is they that a quota refuses.
    let is_about_job = |object: &Value| {
        deciders.iter().any(|own| {
            object["uid"] == own["metadata"]["uid"]
                || (object["kind"] == "Job" && object["name"].text().starts_with(&format!("{}-", name(own))))
        })
    };
    match (pods.len(), waiting) {
        (0, _) => match latest_warning(warnings, is_about_job) {
            Some(warning) => JobState::Stuck(format!("its pods cannot be made: {warning}")),
            None if deciders.iter().any(|job| job["status"].is_null()) => {
                JobState::Stuck("no operator has taken it up yet".into())
            }
            None => JobState::Pending("it has no pods yet".into()),
        },
        (_, 0) => JobState::Running,
        _ => JobState::Pending(format!("{waiting} of {} pods are starting", live.len())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn job(kind: &str, spec: Value, status: Value) -> Value {
        json!({"kind": kind, "metadata": {"name": "j", "uid": "u"}, "spec": spec, "status": status})
    }

    #[test]
    fn each_operator_says_in_its_own_way_that_a_job_has_ended() {
        let said = |kind: &str| json!({"conditions": [{"type": "Created", "status": "True"}, {"type": kind, "status": "True", "reason": "R"}]});
        let state = |status: Value| of(&[job("X", json!({}), status)], &[], &[]);
        let ray = |outcome: &str| json!({"jobDeploymentStatus": "Complete", "jobStatus": outcome});
        for status in [
            said("Complete"),
            said("Completed"),
            said("Succeeded"),
            json!({"state": {"phase": "Completed"}}),
            ray("SUCCEEDED"),
        ] {
            assert_eq!(state(status), JobState::Succeeded);
        }
        for status in [said("Failed"), json!({"state": {"phase": "Aborted", "reason": "R"}}), ray("R")] {
            assert_eq!(state(status), JobState::Failed("X j failed: R".into()));
        }
        assert!(matches!(
            state(json!({"conditions": [{"type": "Failed", "status": "False"}]})),
            JobState::Pending(_)
        ));
    }

    #[test]
    fn a_job_that_waits_for_its_queue_is_not_stuck() {
        let volcano = job("Job", json!({"queue": "q"}), json!({"state": {"phase": "Pending"}}));
        assert_eq!(of(&[volcano], &[], &[]), JobState::Queued("in the queue q".into()));
        assert!(matches!(
            of(&[job("MPIJob", json!({"runPolicy": {"suspend": true}}), Value::Null)], &[], &[]),
            JobState::Queued(_)
        ));
        assert!(matches!(of(&[job("MPIJob", json!({}), Value::Null)], &[], &[]), JobState::Stuck(_)));
    }

    #[test]
    fn a_pod_with_no_agent_is_not_left_to_spend_gpu_hours() {
        let pod = json!({"metadata": {"name": "p"}, "status": {"phase": "Running"}});
        assert!(
            matches!(of(&[job("RayJob", json!({}), json!({}))], &[pod], &[]), JobState::Failed(cause) if cause.contains("webhook"))
        );
    }

    #[test]
    fn a_volcano_job_whose_pod_has_its_node_is_no_longer_queued() {
        let volcano = job("Job", json!({"queue": "q"}), json!({"state": {"phase": "Pending"}}));
        let pod = json!({
            "metadata": {"labels": {INJECT_LABEL: "false"}},
            "spec": {"nodeName": "n"},
            "status": {"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}]},
        });
        assert!(matches!(of(&[volcano], &[pod], &[]), JobState::CannotStart(_)));
    }

    #[test]
    fn a_train_jobs_initializer_needs_no_agent() {
        let labels = json!({"jobset.sigs.k8s.io/replicatedjob-name": "dataset-initializer"});
        let pod = json!({"metadata": {"labels": labels}, "status": {"phase": "Running"}});
        assert_eq!(of(&[job("TrainJob", json!({}), json!({}))], &[pod], &[]), JobState::Running);
    }
}
