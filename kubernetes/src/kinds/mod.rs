//! The kinds of job: where their pod templates are, how their pods are labelled, and who leads.
//! Each is a file with a [`Kind`].

mod kind;

pub use kind::{Kind, Lead, Template};
pub use pod::gang;
pub use ray_job::{driver_logs, is_a_chore};
pub use {job::KIND as JOB, mpi_job::KIND as MPI_JOB, pod::KIND as POD, ray_job::KIND as RAY_JOB};

use crate::Json;
use serde_json::Value;
use trainmeter_model::registry;

registry! {
    /// A pod is of the first kind that knows it. Operators' pods often have a Job's labels too.
    pub static KINDS: [Kind] = KIND of [
        mpi_job,
        pytorch_job,
        tf_job,
        jax_job,
        paddle_job,
        xgboost_job,
        job_set,
        leader_worker_set,
        volcano_job,
        ray_job,
        job,
        pod,
    ];
}

pub fn of_manifest(object: &Value) -> Option<Kind> {
    let group = object["apiVersion"].text().split('/').next()?;
    KINDS.iter().copied().find(|kind| kind.manifests.contains(&(group, object["kind"].text())))
}

/// The kind and the role that an operator's labels give a pod.
pub fn of_pod(pod: &Value) -> (Kind, String) {
    KINDS.iter().find_map(|kind| Some((*kind, (kind.role_of)(pod)?))).unwrap_or((POD, "worker".into()))
}

/// A pod's place in its job.
#[derive(Clone)]
pub struct Place {
    pub kind: Kind,
    pub role: String,
    pub lead: Lead,
    pub is_grouped: bool,
    pub agents: Option<u64>,
    /// The name and UID of the top owner, where the cluster has told us.
    pub job: Option<(String, String)>,
    /// The files in which the job's output is, where the pod does not print it.
    pub logs: Option<&'static str>,
}

impl Place {
    /// `templates` are those of the job that get an agent, and may be none if the job cannot be read.
    pub fn new(kind: Kind, role: &str, templates: &[Template]) -> Self {
        let own = templates.iter().find(|template| template.role == role);
        let agents = templates.iter().try_fold(0, |sum: u64, template| sum.checked_add(template.pods?));
        Self {
            kind,
            role: role.into(),
            lead: own.map_or(kind.lead_of(role), |own| own.lead),
            // Without a template, assume several groups, or their ranks would collide.
            is_grouped: own
                .or(templates.first())
                .map_or(kind.index_fields.1.is_some() && kind != RAY_JOB, |own| own.is_grouped),
            agents: agents.filter(|&agents| agents > 0),
            job: None,
            logs: None,
        }
    }
}
