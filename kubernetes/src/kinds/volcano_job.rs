//! Volcano's Job.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "VolcanoJob",
    manifests: &[("batch.volcano.sh", "Job")],
    role_of: |pod| label(pod, "volcano.sh/job-name").map(|_| role(pod, "volcano.sh/task-spec")),
    job_fields: |_| ("metadata.labels['volcano.sh/job-name']", None),
    index_fields: (Some("metadata.annotations['volcano.sh/task-index']"), None),
    templates,
    ..Kind::PLAIN
};

fn templates(job: &Value) -> Vec<Template> {
    let spec = &job["spec"];
    Vec::from_iter(spec["tasks"].items().iter().enumerate().map(|(index, task)| {
        let ends_job = |policy: &Value| {
            let is_on_completion = policy["event"] == "TaskCompleted"
                || policy["events"].items().contains(&"TaskCompleted".into());
            is_on_completion && policy["action"] == "CompleteJob"
        };
        let template = KIND.template(
            format!("/spec/tasks/{index}/template"),
            task["name"].text(),
            task["replicas"].as_u64(),
        );
        let lead = match spec["minSuccess"].as_u64() {
            _ if task["policies"].items().iter().any(ends_job) => Lead::All,
            _ if spec["policies"].items().iter().any(ends_job) => {
                template.pods.map_or(Lead::None, Lead::Enough)
            }
            least => least.map_or(Lead::None, Lead::Enough),
        };
        Template { lead, ..template }
    }))
}
