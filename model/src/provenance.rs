//! Where a run came from.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What was not seen is left out.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm_job: Option<String>,
    /// Such as `MPIJob/bert`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes_job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub git_commit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub git_dirty: Option<bool>,
    /// Of the frameworks, `cuda` and `nccl`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<String, String>,
}

impl Provenance {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Each part that is known, under its name for a person.
    pub fn named(&self) -> impl Iterator<Item = (String, String)> {
        let tree = self.git_dirty.map(|is_dirty| if is_dirty { "dirty" } else { "clean" }.to_owned());
        let own = [
            ("user", self.user.clone()),
            ("Slurm job", self.slurm_job.clone()),
            ("Kubernetes job", self.kubernetes_job.clone()),
            ("git commit", self.git_commit.clone()),
            ("git tree", tree),
        ];
        own.into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?)))
            .chain(self.versions.clone())
    }
}
