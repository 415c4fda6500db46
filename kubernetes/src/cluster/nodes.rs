//! Looks for nodes on which the agent's image would not run.

use super::Cluster;
use super::objects::escaped;
use crate::Json;
use crate::inject::architecture::{self, LABEL, Unserved};
use anyhow::Result;
use serde_json::Value;
use std::sync::Arc;

/// A list of thousands would take longer than a webhook has.
const MOST_NODES: usize = 100;

impl Cluster {
    /// The outer error means that the nodes cannot be seen.
    pub async fn check_architecture(&self, pod: &Value, served: &[String]) -> Result<Result<(), Unserved>> {
        if architecture::is_pinned(pod) {
            return Ok(Ok(()));
        }
        let own =
            String::from_iter(architecture::selector(pod).map(|(key, value)| format!(",{key}={value}")));
        let selector = escaped(&format!("{LABEL},{LABEL} notin ({}){own}", served.join(",")));
        let path = format!("/api/v1/nodes?limit={MOST_NODES}&labelSelector={selector}");
        let list = self
            .foreign_nodes
            .get(selector, async { Ok(Arc::new(self.read(&path).await?.unwrap_or_default())) })
            .await?;
        let (nodes, has_more) = (list["items"].items(), !list["metadata"]["continue"].text().is_empty());
        let found = nodes.iter().find(|node| has_more || architecture::may_run_on(pod, node));
        Ok(found.map_or(Ok(()), |node| Err(Unserved::new(node["metadata"]["labels"][LABEL].text(), served))))
    }
}
