//! Tells a collector which job a pod is of, and what became of it.

use super::Cluster;
use crate::inject::{self, KEY_PREFIX};
use crate::{INJECT_LABEL, Json, kinds, state};
use anyhow::Result;
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::Duration;
use trainmeter_collector::jobs::{Jobs, OwnerState};
use trainmeter_proto::{Fate, Observed, Pod, Verdict, now_unix_ns};

/// The kubelet tells of a container's death a moment after the sidecar has seen it.
const DEATH_POLLS: u32 = 12;
const DEATH_POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Cluster {
    async fn pod(&self, pod: &Pod) -> Result<Option<Value>> {
        let found = self.get("v1", "Pod", &pod.namespace, &pod.name).await?;
        Ok(found.filter(|found| found["metadata"]["uid"] == pod.uid))
    }

    async fn referred_to(&self, namespace: &str, reference: &Value) -> Result<Option<Value>> {
        let [api_version, kind, name] = ["apiVersion", "kind", "name"].map(|key| reference[key].text());
        let found = self.get(api_version, kind, namespace, name).await?;
        Ok(found.filter(|found| found["metadata"]["uid"] == reference["uid"]))
    }
}

#[tonic::async_trait]
impl Jobs for Cluster {
    async fn run_key(&self, pod: &Pod, key: &str) -> Result<String> {
        let uid = match key.strip_prefix(KEY_PREFIX).and_then(|rest| rest.rsplit_once('/')) {
            None => None,
            Some((_, "")) => match self.pod(pod).await? {
                Some(found) => self
                    .top_owner(&found, &pod.namespace)
                    .await?
                    .map(|top| top.reference["uid"].text().to_owned()),
                None => None,
            },
            Some((_, uid)) => Some(uid.to_owned()),
        };
        Ok(uid.map_or(key.into(), |uid| format!("{KEY_PREFIX}{uid}")))
    }

    async fn describe(&self, pod: &Pod) -> Result<Observed> {
        let Some(found) = self.pod(pod).await? else {
            return Ok(Observed::default());
        };
        let job = self.top_owner(&found, &pod.namespace).await?.and_then(|top| top.object);
        Ok(Observed {
            job_manifest_json: crate::redacted(job.as_deref().unwrap_or(&found).clone()).to_string(),
            ..Observed::default()
        })
    }

    async fn explain_end(&self, pod: &Pod, was_killed: bool) -> Result<Observed> {
        let mut polls = 0;
        while let Some(found) = self.pod(pod).await? {
            let death = death(&found, &pod.container).filter(|_| was_killed);
            polls += 1;
            if death.is_some() || !was_killed || polls == DEATH_POLLS {
                // Ask the API server and not the cache, which may be older than the suspension.
                let job = match self.top_owner(&found, &pod.namespace).await? {
                    Some(top) => self.referred_to(&pod.namespace, &top.reference).await?,
                    None => None,
                };
                let exit_code = death.and_then(|death| death["exitCode"].as_i64()).map(|code| code as i32);
                return Ok(Observed {
                    fate: fate(&found, death, job.as_ref()).into(),
                    exit_code,
                    ..Observed::default()
                });
            }
            tokio::time::sleep(DEATH_POLL_INTERVAL).await;
        }
        Ok(Observed::default())
    }

    async fn owner(&self, pod: &Pod) -> Result<Option<Value>> {
        let Some(found) = self.pod(pod).await? else { return Ok(None) };
        let top = self.top_owner(&found, &pod.namespace).await?;
        Ok(top
            .filter(|top| top.object.as_deref().is_some_and(|job| !state::never_ends(job)))
            .map(|top| top.reference))
    }

    async fn state(&self, namespace: &str, owner: &Value) -> Result<OwnerState> {
        let Some(job) = self.referred_to(namespace, owner).await? else { return Ok(OwnerState::Gone) };
        Ok(state::ending(&job).map_or(OwnerState::Active, |ending| {
            OwnerState::Ended(Verdict {
                has_succeeded: Some(ending.is_ok()),
                seen_unix_ns: now_unix_ns(),
                agents: agents(&job),
            })
        }))
    }

    async fn report_unmeasured(&self) -> Result<BTreeMap<String, usize>> {
        self.report_pods_with_no_agent().await
    }
}

/// How many of the job's pods have an agent, if its manifest says so of every template.
fn agents(job: &Value) -> Option<u32> {
    let mut count = 0_u64;
    for found in kinds::of_manifest(job)?.templates(job) {
        let template = job.pointer(&found.pointer)?;
        if inject::is_injected(template) || template["metadata"]["labels"][INJECT_LABEL].as_str()? == "true" {
            count = count.checked_add(found.pods?)?;
        }
    }
    count.try_into().ok().filter(|&count| count > 0)
}

/// How the container last ended, unless it still seems to be at its first run.
fn death<'a>(pod: &'a Value, container: &str) -> Option<&'a Value> {
    let status =
        pod["status"]["containerStatuses"].items().iter().find(|status| status["name"] == container)?;
    // While it seems to run, its last state may be of an earlier death than this one.
    let last = Some(&status["lastState"]["terminated"]).filter(|_| status["state"]["waiting"].is_object());
    [Some(&status["state"]["terminated"]), last].into_iter().flatten().find(|state| state.is_object())
}

fn fate(pod: &Value, death: Option<&Value>, job: Option<&Value>) -> Fate {
    let is_disruption =
        |condition: &&Value| condition["type"] == "DisruptionTarget" && condition["status"] == "True";
    let disruption = pod["status"]["conditions"].items().iter().find(is_disruption);
    let is_suspended =
        job.is_some_and(|job| job["spec"]["suspend"] == true || job["spec"]["runPolicy"]["suspend"] == true);
    match disruption.map(|condition| condition["reason"].text()) {
        _ if death.is_some_and(|death| death["reason"] == "OOMKilled") => Fate::OomKilled,
        Some("PreemptionByScheduler") => Fate::Preempted,
        Some(_) => Fate::Evicted,
        None if pod["status"]["reason"] == "Evicted" => Fate::Evicted,
        None if is_suspended => Fate::Suspended,
        None => Fate::Unspecified,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_this_death_of_this_container_is_an_oom_kill() {
        let oom = json!({"terminated": {"reason": "OOMKilled", "exitCode": 137}});
        let fate_of = |status: Value| {
            let pod = json!({"status": {"containerStatuses": [status]}});
            fate(&pod, death(&pod, "main"), None)
        };
        assert_eq!(fate_of(json!({"name": "main", "state": oom})), Fate::OomKilled);
        assert_eq!(
            fate_of(json!({"name": "main", "state": {"waiting": {}}, "lastState": oom})),
            Fate::OomKilled
        );
        assert_eq!(
            fate_of(json!({"name": "main", "state": {"running": {}}, "lastState": oom})),
            Fate::Unspecified
        );
        assert_eq!(fate_of(json!({"name": "other", "state": oom})), Fate::Unspecified);
    }
}
