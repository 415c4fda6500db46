//! Kubeflow's TFJob.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "TfJob",
    manifests: &[("kubeflow.org", "TFJob")],
    role_of: |pod| replica_type(pod, "tfjob-controller"),
    main_container: Some("tensorflow"),
    leads: &["master", "chief"],
    templates,
    ..Kind::KUBEFLOW
};

fn templates(job: &Value) -> Vec<Template> {
    let lead = if job["spec"]["successPolicy"] == "AllWorkers" { Lead::All } else { Lead::Rank(0) };
    or_led_by_workers(KIND.replica_templates(job, "tfReplicaSpecs"), lead)
}
