//! KubeRay's RayJob and RayCluster.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "RayJob",
    manifests: &[("ray.io", "RayJob"), ("ray.io", "RayCluster")],
    role_of: |pod| match label(pod, "ray.io/node-type") {
        Some("head") => Some("head".into()),
        _ if label(pod, "ray.io/cluster").is_some() => Some(role(pod, "ray.io/group")),
        _ => (label(pod, "ray.io/originated-from-crd")? == "RayJob").then(|| "submitter".into()),
    },
    job_fields: |role| match role {
        "submitter" => ("metadata.labels['ray.io/originated-from-cr-name']", None),
        _ => ("metadata.labels['ray.io/cluster']", None),
    },
    index_fields: (
        Some("metadata.labels['ray.io/worker-group-replica-index']"),
        Some("metadata.labels['ray.io/replica-host-index']"),
    ),
    leads: &["submitter"],
    templates,
    ..Kind::PLAIN
};

fn templates(job: &Value) -> Vec<Template> {
    let spec = &job["spec"];
    let at = if spec["rayClusterSpec"].is_object() { "/spec/rayClusterSpec" } else { "/spec" };
    let cluster = job.pointer(at).unwrap_or(spec);
    let workers = cluster["workerGroupSpecs"].items().iter().enumerate().map(|(index, group)| {
        let pods = times(group["replicas"].as_u64(), count(&group["numOfHosts"]));
        let pods = pods.filter(|_| cluster["enableInTreeAutoscaling"] != true);
        let template =
            KIND.template(format!("{at}/workerGroupSpecs/{index}/template"), group["groupName"].text(), pods);
        Template { is_grouped: count(&group["numOfHosts"]) != Some(1), ..template }
    });
    let others = [
        (format!("{at}/headGroupSpec/template"), "head"),
        ("/spec/submitterPodTemplate".into(), "submitter"),
    ];
    // Only this mode makes a pod of the submitter's template.
    let count = if ["", "K8sJobMode"].contains(&spec["submissionMode"].text()) { 2 } else { 1 };
    others
        .into_iter()
        .take(count)
        .map(|(pointer, role)| KIND.template(pointer, role, Some(1)))
        .chain(workers)
        .collect()
}

/// A RayJob's driver writes to a file on the head. A submitter prints it too, but seconds late and in bursts.
pub fn driver_logs(job: &Value, role: &str) -> Option<&'static str> {
    (job["kind"] == "RayJob" && role == "head").then_some("/tmp/ray/session_latest/logs/job-driver-*.log")
}

/// KubeRay copies the head's labels to the pod that empties Redis afterwards.
pub fn is_a_chore(pod: &Value) -> bool {
    label(pod, "ray.io/node-type") == Some("redis-cleanup")
}
