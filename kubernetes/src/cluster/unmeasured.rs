//! Pods that should have an agent and have none.

use super::Cluster;
use super::objects::escaped;
use crate::{INJECT_LABEL, INJECTED_LABEL, Json, inject};
use anyhow::Result;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const NOT_SEEN: &str = "the webhook did not see it; check that the webhook is up, and start the job again";

impl Cluster {
    /// Raises an Event about an object, given as a reference, unless the same has lately been raised.
    pub async fn say_not_measured(
        &self,
        namespace: &str,
        about: &Value,
        why: &str,
        component: &str,
    ) -> Result<()> {
        let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": "trainmeter-"},
            "involvedObject": {"apiVersion": about["apiVersion"], "kind": about["kind"], "name": about["name"], "uid": about["uid"], "namespace": namespace},
            "type": "Warning",
            "reason": "NotMeasured",
            "message": format!("trainmeter leaves a pod unmeasured: {why:.900}"),
            "source": {"component": component},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let path = format!("/api/v1/namespaces/{}/events", escaped(namespace));
        self.events
            .get(format!("{namespace} {about} {why}"), async { self.create(&path, &event).await.map(drop) })
            .await
    }

    async fn pods_with_no_agent(&self) -> Result<Vec<Value>> {
        let asks = format!("{INJECT_LABEL}=true");
        let mut pods =
            self.list("/api/v1/pods", "labelSelector", &format!("{asks},!{INJECTED_LABEL}")).await?;
        for namespace in self.list("/api/v1/namespaces", "labelSelector", &asks).await? {
            let others = self
                .pods(namespace["metadata"]["name"].text(), &format!("!{INJECT_LABEL},!{INJECTED_LABEL}"))
                .await?;
            pods.extend(others.into_iter().filter(inject::wants_gpus));
        }
        // Earlier versions gave their pods no label.
        pods.retain(|pod| {
            ["Pending", "Running"].contains(&pod["status"]["phase"].text())
                && !inject::is_injected(pod)
                && !crate::kinds::is_a_chore(pod)
        });
        Ok(pods)
    }

    pub(super) async fn report_pods_with_no_agent(&self) -> Result<BTreeMap<String, usize>> {
        let mut counts = BTreeMap::new();
        for pod in self.pods_with_no_agent().await? {
            let (metadata, namespace) = (&pod["metadata"], pod["metadata"]["namespace"].text());
            *counts.entry(namespace.to_owned()).or_default() += 1;
            // Otherwise the webhook has already said why.
            if metadata["annotations"][inject::STATUS].is_null() {
                let itself = json!({"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]});
                // On the owner, so that a job of a thousand pods gets one Event.
                let about = metadata["ownerReferences"].get(0).unwrap_or(&itself);
                if let Err(error) =
                    self.say_not_measured(namespace, about, NOT_SEEN, "trainmeter-collector").await
                {
                    tracing::warn!("cannot make an Event: {error:#}");
                }
            }
        }
        Ok(counts)
    }
}
