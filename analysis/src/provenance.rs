//! Gathers where a run came from out of what its agents saw.

use crate::attempt::Attempt;
use serde_json::Value;
use trainmeter_model::Provenance;

/// `attempts` are in the order of their starts, and the latest that knows a thing has the word.
pub fn of(attempts: &[&Attempt]) -> Provenance {
    let latest =
        |read: &dyn Fn(&Attempt) -> Option<String>| attempts.iter().rev().find_map(|attempt| read(attempt));
    let git = attempts.iter().rev().map(|attempt| &attempt.provenance).find(|own| own.git_commit.is_some());
    Provenance {
        user: latest(&|attempt| attempt.provenance.user.clone()),
        slurm_job: latest(&|attempt| {
            attempt.start.environment.get("SLURM_JOB_ID").filter(|id| !id.is_empty()).cloned()
        }),
        kubernetes_job: latest(&|attempt| {
            let job: Value = serde_json::from_str(&attempt.observed.job_manifest_json).ok()?;
            Some(format!("{}/{}", job["kind"].as_str()?, job["metadata"]["name"].as_str()?))
        }),
        git_commit: git.and_then(|git| git.git_commit.clone()),
        git_dirty: git.and_then(|git| git.git_dirty),
        versions: attempts.iter().flat_map(|attempt| attempt.provenance.versions.clone()).collect(),
    }
}
