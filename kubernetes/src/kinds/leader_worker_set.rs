//! A LeaderWorkerSet.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "LeaderWorkerSet",
    manifests: &[("leaderworkerset.x-k8s.io", "LeaderWorkerSet")],
    role_of: |pod| {
        label(pod, "leaderworkerset.sigs.k8s.io/name")?;
        // The set's own webhook, which numbers the workers, may come after ours.
        let is_worker = pod["metadata"]["annotations"]["leaderworkerset.sigs.k8s.io/leader-name"].is_string();
        let is_leader = label(pod, "leaderworkerset.sigs.k8s.io/worker-index") == Some("0") && !is_worker;
        Some(if is_leader { "leader" } else { "worker" }.into())
    },
    job_fields: |_| ("metadata.labels['leaderworkerset.sigs.k8s.io/name']", None),
    index_fields: (
        Some("metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"),
        Some("metadata.labels['leaderworkerset.sigs.k8s.io/group-index']"),
    ),
    leads: &["leader"],
    templates,
    ..Kind::PLAIN
};

fn templates(job: &Value) -> Vec<Template> {
    let spec = &job["spec"];
    let (groups, group) = (count(&spec["replicas"]), &spec["leaderWorkerTemplate"]);
    let has_leader = group["leaderTemplate"].is_object();
    let workers = count(&group["size"]).map(|size| size.saturating_sub(has_leader.into()));
    let parts = [("leader", groups), ("worker", times(groups, workers))];
    let templates = Vec::from_iter(parts.map(|(role, pods)| Template {
        is_grouped: groups != Some(1),
        ..KIND.template(format!("/spec/leaderWorkerTemplate/{role}Template"), role, pods)
    }));
    // With one template, the first of each group is its leader.
    or_led_by_workers(templates.into_iter().skip((!has_leader).into()).collect(), Lead::Rank(0))
}
