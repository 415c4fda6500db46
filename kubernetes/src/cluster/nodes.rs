//! Looks for nodes on which the agent's image would not run.

use super::Cluster;
use super::objects::escaped;
use crate::Json;
use crate::inject::architecture::{self, LABEL, Unserved};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

const NODES_IN_A_PAGE: usize = 250;
const DEADLINE: Duration = Duration::from_secs(4);

impl Cluster {
    /// Only what scheduling goes by, since a whole node is large.
    async fn outlines_of_nodes(&self, selector: &str) -> Result<Arc<[Value]>> {
        let (mut nodes, mut next) = (Vec::new(), String::new());
        loop {
            let path =
                format!("/api/v1/nodes?limit={NODES_IN_A_PAGE}&labelSelector={selector}&continue={next}");
            let page = self.read(&path).await?.unwrap_or_default();
            nodes.extend(page["items"].items().iter().map(|node| {
                let metadata = json!({"name": node["metadata"]["name"], "labels": node["metadata"]["labels"]});
                json!({"metadata": metadata, "spec": node["spec"], "status": {"capacity": node["status"]["capacity"]}})
            }));
            next = escaped(page["metadata"]["continue"].text());
            if next.is_empty() {
                return Ok(nodes.into());
            }
        }
    }

    /// Those whose architecture is `in` or `notin` the served ones, and that have the labels which the pod selects.
    async fn nodes_for(&self, pod: &Value, relation: &str, served: &[String]) -> Result<Arc<[Value]>> {
        let own =
            String::from_iter(architecture::selector(pod).map(|(key, value)| format!(",{key}={value}")));
        let selector = escaped(&format!("{LABEL},{LABEL} {relation} ({}){own}", served.join(",")));
        let nodes =
            timeout(DEADLINE, self.nodes.get(selector.clone(), self.outlines_of_nodes(&selector))).await;
        nodes.context("the API server does not answer")?
    }

    /// Fails unless the pod is sure to run where the image does. For that it may have to be pinned to the answer.
    pub async fn architecture_for(&self, pod: &Value, served: &[String]) -> Result<Option<String>> {
        architecture::check_wishes(pod, served)?;
        if architecture::is_pinned(pod) {
            return Ok(None);
        }
        let of = |node: &Value| node["metadata"]["labels"][LABEL].text().to_owned();
        let check = |foreign: &[Value]| match foreign.iter().find(|node| architecture::may_run_on(pod, node))
        {
            Some(node) => Err(Unserved::new(&of(node), served)),
            None => Ok(()),
        };
        let foreign = self.nodes_for(pod, "notin", served);
        if architecture::are_all_usual(served) {
            check(&foreign.await.unwrap_or_default())?;
            return Ok(None);
        }
        let (foreign, own) = tokio::try_join!(foreign, self.nodes_for(pod, "in", served))
            .with_context(|| Unserved::new("any node, since the nodes cannot be listed", served))?;
        check(&foreign)?;
        // An autoscaler may add a node of any architecture for it.
        let node = own.iter().find(|node| architecture::fits(pod, node));
        Ok(Some(of(node.ok_or_else(|| Unserved::new("a new node, since none fits it now", served))?)))
    }
}
