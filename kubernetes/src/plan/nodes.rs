//! Runs a benchmark once on each node, or on each pair of them.

use super::{Job, TAG_LABEL};
use crate::Json;
use crate::file::{File, child};
use crate::inject::wants_gpus;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};
use trainmeter_model::matrix;

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(serde::Serialize))]
#[serde(default)]
pub struct Nodes {
    each: Option<String>,
    pub selector: IndexMap<String, String>,
    pub names: Vec<String>,
}

/// Why a job could not run there.
fn defect(node: &Value, needs_gpus: bool) -> Option<&'static str> {
    let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    let mut offered = node["status"]["allocatable"].as_object().into_iter().flatten();
    let has_gpus = offered.any(|(name, amount)| name.starts_with("nvidia.com/") && amount != "0");
    let defects = [
        (!node["status"]["conditions"].items().iter().any(is_ready), "is not ready"),
        (node["spec"]["unschedulable"] == true, "is cordoned"),
        (needs_gpus && !has_gpus, "offers no GPU"),
    ];
    defects.into_iter().find(|(has_it, _)| *has_it).map(|(_, defect)| defect)
}

impl Nodes {
    pub fn group_size(&self, file: &File, at: &str) -> usize {
        if !matches!(self.each.as_deref(), None | Some("node" | "pair")) {
            file.mistake(&child(at, "each"), "`each` must be node or pair");
        }
        if self.each.as_deref() == Some("pair") { 2 } else { 1 }
    }

    /// Before the cluster's nodes are known, the names in the file or two made-up ones stand in.
    pub fn groups(
        &self,
        cluster: Option<&[Value]>,
        needs_gpus: bool,
        file: &File,
        at: &str,
        notes: &mut Vec<String>,
    ) -> Vec<Vec<String>> {
        let size = self.group_size(file, at);
        let names = match cluster {
            Some(cluster) => self.choose(cluster, needs_gpus, file, at, notes),
            None if self.names.is_empty() => vec!["first-node".into(), "second-node".into()],
            None => self.names.clone(),
        };
        if names.len() < size {
            file.mistake(
                at,
                format!("it needs {size} usable nodes that match, and there are {}", names.len()),
            );
        }
        if size == 2 { matrix::pairs(&names) } else { names.into_iter().map(|name| vec![name]).collect() }
    }

    fn choose(
        &self,
        cluster: &[Value],
        needs_gpus: bool,
        file: &File,
        at: &str,
        notes: &mut Vec<String>,
    ) -> Vec<String> {
        let name_of = |node: &Value| node["metadata"]["name"].text().to_owned();
        let named = self.names.iter().enumerate().filter_map(|(index, name)| {
            let node = cluster.iter().find(|node| name_of(node) == *name);
            node.is_none().then(|| {
                file.mistake(&format!("{at}/names/{index}"), format!("the cluster has no node {name}"))
            });
            node
        });
        let mut nodes = if self.names.is_empty() { Vec::from_iter(cluster) } else { named.collect() };
        nodes.retain(|node| {
            self.selector.iter().all(|(key, value)| node["metadata"]["labels"][key] == *value)
        });
        let usable = nodes.into_iter().filter(|node| {
            let told = defect(node, needs_gpus)
                .map(|defect| format!("the node {} is left out: it {defect}", name_of(node)));
            told.map(|note| notes.push(note)).is_none()
        });
        usable.map(name_of).collect()
    }
}

/// Keeps the job's pods on its nodes, and in a pair, apart. A launcher with no GPU may be anywhere.
pub fn pin(job: &mut Job) {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    const PINNED: &str = "trainmeter.dev/pinned";
    let (nodes, tag, has_gpus) =
        (job.nodes.clone(), job.tag.clone(), job.templates().any(|(template, _)| wants_gpus(template)));
    job.patch_templates(|_, patch| {
        if nodes.is_empty() || (has_gpus && !wants_gpus(&patch.document)) {
            return;
        }
        // Terms are alternatives, and one may name only one node.
        let own = patch.document["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
            .items()
            .to_vec();
        let own = if own.is_empty() { vec![json!({})] } else { own };
        let terms = own.iter().flat_map(|term| {
            nodes.iter().map(|node| {
                let mut term = crate::inject::Patch::of(term);
                term.add(
                    &["matchFields", "-"],
                    json!({"key": "metadata.name", "operator": "In", "values": [node]}),
                );
                term.document
            })
        });
        patch.add(&["spec", "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms"], terms.collect());
        if nodes.len() > 1 {
            let selector = json!({"matchLabels": {TAG_LABEL: tag, PINNED: "true"}});
            let apart = json!({"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"});
            patch.add(&["metadata", "labels", PINNED], "true".into());
            patch.add(&["spec", "affinity", "podAntiAffinity", REQUIRED, "-"], apart);
        }
    });
}
