//! A JobSet, which is also what a TrainJob makes.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "JobSet",
    manifests: &[("jobset.x-k8s.io", "JobSet")],
    role_of: |pod| {
        label(pod, "jobset.sigs.k8s.io/jobset-name")
            .map(|_| role(pod, "jobset.sigs.k8s.io/replicatedjob-name"))
    },
    job_fields: |_| {
        (
            "metadata.labels['jobset.sigs.k8s.io/jobset-name']",
            Some("metadata.labels['jobset.sigs.k8s.io/jobset-uid']"),
        )
    },
    index_fields: (Some(COMPLETION_INDEX), Some("metadata.labels['jobset.sigs.k8s.io/job-index']")),
    main_container: Some("node"),
    leads: &["launcher"],
    templates,
};

fn templates(job: &Value) -> Vec<Template> {
    let spec = &job["spec"];
    Vec::from_iter(spec["replicatedJobs"].items().iter().enumerate().map(|(index, child)| {
        let (jobs, targets) =
            (count(&child["replicas"]), spec["successPolicy"]["targetReplicatedJobs"].items());
        let pointer = format!("/spec/replicatedJobs/{index}/template/spec/template");
        let template = KIND.template(
            pointer,
            child["name"].text(),
            times(jobs, pods_of_job(&child["template"]["spec"])),
        );
        let lead = match (
            targets.is_empty() || targets.contains(&child["name"]),
            spec["successPolicy"]["operator"] == "Any",
        ) {
            (false, _) => Lead::None,
            (true, true) => pods_of_job(&child["template"]["spec"]).map_or(Lead::None, Lead::Enough),
            (true, false) if targets.is_empty() => template.lead,
            (true, false) => Lead::All,
        };
        Template { lead, is_grouped: jobs != Some(1), ..template }
    }))
}
