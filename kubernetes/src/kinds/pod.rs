//! A pod that belongs to no job, or to one of a kind that we do not know.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "Pod",
    manifests: &[("v1", "Pod")],
    role_of: |_| Some("worker".into()),
    templates: |_| vec![KIND.template(String::new(), "worker", Some(1))],
    ..Kind::PLAIN
};

/// Where gang schedulers and queues find the name of the pods that run together.
const GANG_KEYS: [&str; 4] = [
    "kueue.x-k8s.io/pod-group-name",
    "scheduling.x-k8s.io/pod-group",
    "scheduling.k8s.io/group-name",
    "pod-group-name",
];

/// The name of a pod's owner, and what the pod shares with those of its siblings that surely train with it.
/// An owner alone is not enough, since a workflow's pods are separate steps.
pub fn gang(pod: &Value) -> Option<(String, String)> {
    let metadata = &pod["metadata"];
    let owner = metadata["ownerReferences"].items().iter().find(|owner| owner["controller"] == true)?;
    let variables =
        || pod["spec"]["containers"].items().iter().flat_map(|container| container["env"].items());
    let value = |name: &str| {
        variables().find(|variable| variable["name"] == name).map_or("", |found| found["value"].text())
    };
    // Such an address means something else in each pod.
    let is_shared = |address: &&str| {
        !["", "localhost", "127.0.0.1", "0.0.0.0"].contains(address) && !address.contains("$(")
    };
    let meeting = ["MASTER_ADDR", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT", "JAX_COORDINATOR_ADDRESS"]
        .map(value)
        .into_iter();
    let named =
        GANG_KEYS.into_iter().filter_map(|key| label(pod, key).or(metadata["annotations"][key].as_str()));
    let shared = meeting
        .filter(|address| is_shared(&address.rsplit_once(':').map_or(*address, |(host, _)| host)))
        .chain(named)
        .next()?;
    Some((
        owner["name"].text().into(),
        format!("{}-{:08x}", owner["uid"].text(), crc32fast::hash(shared.as_bytes())),
    ))
}
