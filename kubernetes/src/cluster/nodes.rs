//! Looks for nodes on which the agent's image would not run.

use super::Cluster;
use super::objects::escaped;
use crate::Json;
use crate::inject::architecture::{self, LABEL, Unserved};
use anyhow::Result;
use serde_json::{Value, json};
use std::sync::Arc;

const NODES_IN_A_PAGE: usize = 250;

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

    /// The outer error means that the nodes cannot be seen.
    pub async fn check_architecture(&self, pod: &Value, served: &[String]) -> Result<Result<(), Unserved>> {
        if architecture::is_pinned(pod) {
            return Ok(Ok(()));
        }
        let own =
            String::from_iter(architecture::selector(pod).map(|(key, value)| format!(",{key}={value}")));
        let selector = escaped(&format!("{LABEL},{LABEL} notin ({}){own}", served.join(",")));
        let nodes = self.foreign_nodes.get(selector.clone(), self.outlines_of_nodes(&selector)).await?;
        let found = nodes.iter().find(|node| architecture::may_run_on(pod, node));
        Ok(found.map_or(Ok(()), |node| Err(Unserved::new(node["metadata"]["labels"][LABEL].text(), served))))
    }
}
