//! Kubernetes' own Job.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "Job",
    manifests: &[("batch", "Job")],
    role_of: |pod| {
        label(pod, "batch.kubernetes.io/job-name").or(label(pod, "job-name")).map(|_| "worker".into())
    },
    job_fields: |_| ("metadata.labels['job-name']", Some("metadata.labels['controller-uid']")),
    index_fields: (Some(COMPLETION_INDEX), None),
    templates,
    ..Kind::PLAIN
};

fn templates(job: &Value) -> Vec<Template> {
    let spec = &job["spec"];
    // Kueue may yet admit only some of its pods.
    let may_shrink = spec["suspend"] == true
        && job["metadata"]["annotations"]["kueue.x-k8s.io/job-min-parallelism"].is_string();
    let lead = |rule: &Value| match rule["succeededIndexes"].as_str() {
        Some(indexes) => indexes.parse().ok().map(Lead::Rank),
        None => rule["succeededCount"].as_u64().map(Lead::Enough),
    };
    let lead = spec["successPolicy"]["rules"].items().iter().find_map(lead).unwrap_or(Lead::None);
    vec![Template {
        lead,
        ..KIND.template("/spec/template".into(), "worker", pods_of_job(spec).filter(|_| !may_shrink))
    }]
}
