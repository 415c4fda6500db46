//! The variables that tell an injected agent who it is.

use super::{Annotations, literal};
use crate::kinds::{Lead, Place};
use serde_json::{Value, json};
use trainmeter_compat_names as kubebench;

/// Starts a run key `k8s:NAMESPACE/KIND/NAME/UID`, whose UID the pod may not know, or `k8s:UID`.
pub const KEY_PREFIX: &str = "k8s:";

pub fn plain(name: &str, value: impl Into<Value>) -> Value {
    json!({"name": name, "value": value.into()})
}

fn field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}})
}

/// The variables that tell an agent its run and rank, ordered so that each refers only to earlier ones.
pub fn identity(place: &Place, annotations: &Annotations, container: &Value) -> Vec<Value> {
    let ((name_field, uid_field), (rank_field, group_field)) =
        ((place.kind.job_fields)(&place.role), place.kind.index_fields);
    let group_field = group_field.filter(|_| place.is_grouped);
    let run_key = match (&annotations.run_id, &place.job) {
        (Some(id), _) => literal(id),
        (_, Some((_, uid))) => format!("{KEY_PREFIX}{uid}"),
        _ => {
            let uid = uid_field.map_or("", |_| "$(TRAINMETER_JOB_UID)");
            format!("{KEY_PREFIX}$(TRAINMETER_POD_NAMESPACE)/{}/$(TRAINMETER_NAME)/{uid}", place.kind.name)
        }
    };
    let described =
        json!({"name": container["name"], "image": container["image"], "resources": container["resources"]});
    let variables = [
        Some(field("TRAINMETER_NODE", "spec.nodeName")),
        Some(field("TRAINMETER_POD_NAMESPACE", "metadata.namespace")),
        Some(field("TRAINMETER_POD_NAME", "metadata.name")),
        Some(field("TRAINMETER_POD_UID", "metadata.uid")),
        Some(plain("TRAINMETER_CONTAINER", literal(&described.to_string()))),
        Some(
            place
                .job
                .as_ref()
                .map_or(field("TRAINMETER_NAME", name_field), |(name, _)| plain("TRAINMETER_NAME", &**name)),
        ),
        uid_field.map(|path| field("TRAINMETER_JOB_UID", path)),
        Some(plain("TRAINMETER_RUN_ID", run_key)),
        group_field.map(|path| field("TRAINMETER_GROUP", path)),
        Some(plain(
            "TRAINMETER_ROLE",
            place.role.clone() + group_field.map_or("", |_| "-$(TRAINMETER_GROUP)"),
        )),
        rank_field.map(|path| field("TRAINMETER_RANK", path)),
        match place.lead {
            Lead::None | Lead::Enough(0) => None,
            Lead::All => Some(plain("TRAINMETER_LEAD", "true")),
            Lead::Rank(rank) => Some(plain("TRAINMETER_LEAD_RANK", rank.to_string())),
            Lead::Enough(count) => Some(plain("TRAINMETER_ENOUGH", count.to_string())),
        },
        place.logs.map(|files| plain("TRAINMETER_FOLLOW", files)),
        // Separate pods that name one run are not a job of one.
        place
            .agents
            .filter(|&agents| agents > 1)
            .map(|agents| plain("TRAINMETER_AGENTS", agents.to_string())),
    ];
    variables.into_iter().flatten().collect()
}

/// What kubebench gave its jobs. Those that the job's own variables refer to must come before them.
pub fn kubebench(place: &Place, annotations: &Annotations) -> Vec<Value> {
    let id = match &annotations.run_id {
        Some(id) => plain(kubebench::ID_VARIABLE, literal(id)),
        None => field(kubebench::ID_VARIABLE, (place.kind.job_fields)(&place.role).0),
    };
    [id].into_iter().chain(kubebench::PATH_VARIABLES.map(|(name, path)| plain(name, path))).collect()
}
