//! Whether a pod may come to run on a processor that the agent's image is not built for.
//!
//! A pod has no node yet when it is injected, and with our containers it would not start on such a one.

use super::Patch;
use super::room::amount;
use crate::Json;
use serde_json::Value;

pub const LABEL: &str = "kubernetes.io/arch";
const LABELS: [&str; 2] = [LABEL, "beta.kubernetes.io/arch"];
/// Those that machines with GPUs have.
pub const USUAL: [&str; 2] = ["amd64", "arm64"];
/// In the names of GPUs and of instance types that come with NVIDIA's arm64 processors.
const GRACE_NAMES: [&str; 4] = ["gh200", "gb200", "gb300", "a4x-"];

/// In the keys of those that a new node has, and of the one for which a toleration may yet be added.
const PASSING_TAINTS: [&str; 6] =
    ["node.kubernetes.io/", "uninitialized", "not-ready", "unregistered", "startup", "nvidia.com/"];

#[derive(Debug, thiserror::Error)]
#[error(
    "it may run on {wanted}, and the agent's image is known only for {served}; build the images for both and name them \
     in the chart's image.architectures or with --architectures, or give the pod a nodeSelector for {LABEL}"
)]
pub struct Unserved {
    wanted: String,
    served: String,
}

impl Unserved {
    pub fn new(wanted: &str, served: &[String]) -> Self {
        Self { wanted: wanted.into(), served: served.join(" and ") }
    }
}

/// As Kubernetes names it.
pub fn own() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn terms(pod: &Value) -> &[Value] {
    pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"].items()
}

pub fn selector(pod: &Value) -> impl Iterator<Item = (&str, &str)> {
    pod["spec"]["nodeSelector"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| (key.as_str(), value.text()))
}

/// `label` gives a node's label or field, or `None` if it is not known whether the node has it.
fn selects<'a>(pod: &Value, label: impl Fn(&str) -> Option<Option<&'a str>>) -> bool {
    let holds = |rule: &Value| {
        let Some(value) = label(rule["key"].text()) else { return true };
        let is_listed = rule["values"].items().iter().any(|listed| listed.as_str() == value);
        match rule["operator"].text() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "DoesNotExist" => value.is_none(),
            _ => value.is_some(),
        }
    };
    let all_hold = |term: &Value| {
        ["matchExpressions", "matchFields"].iter().flat_map(|key| term[key].items()).all(holds)
    };
    selector(pod).all(|(key, wanted)| label(key).is_none_or(|value| value == Some(wanted)))
        && (terms(pod).is_empty() || terms(pod).iter().any(all_hold))
}

fn allows(pod: &Value, architecture: &str) -> bool {
    selects(pod, |key| LABELS.contains(&key).then_some(Some(architecture)))
}

pub fn are_all_usual(served: &[String]) -> bool {
    USUAL.iter().all(|usual| served.iter().any(|one| one == usual))
}

/// Keeps the pod off nodes of another architecture that join the cluster later.
pub fn pin(patch: &mut Patch, architecture: Option<&str>) {
    if let Some(architecture) = architecture {
        patch.add(&["spec", "nodeSelector", LABEL], architecture.into());
    }
}

/// Whether the pod itself rules out all but the architectures that it names.
pub fn is_pinned(pod: &Value) -> bool {
    !allows(pod, "any other")
}

/// Goes by what the pod asks for, which counts also while the cluster has no such node.
pub fn check_wishes(pod: &Value, served: &[String]) -> Result<(), Unserved> {
    let rules = || terms(pod).iter().flat_map(|term| term["matchExpressions"].items());
    let listed = rules().flat_map(|rule| match rule["operator"].text() {
        "In" => Vec::from_iter(rule["values"].items().iter().map(|value| (rule["key"].text(), value.text()))),
        _ => USUAL.map(|architecture| (rule["key"].text(), architecture)).into(),
    });
    let tolerated =
        pod["spec"]["tolerations"].items().iter().map(|own| (own["key"].text(), own["value"].text()));
    let mut named = selector(pod).chain(listed).chain(tolerated).filter_map(|(key, value)| {
        let is_grace = GRACE_NAMES.iter().any(|name| value.to_lowercase().contains(name));
        if is_grace { Some("arm64") } else { (LABELS.contains(&key) && !value.is_empty()).then_some(value) }
    });
    let unserved = named.find(|name| !served.iter().any(|one| one == name) && allows(pod, name));
    unserved.map_or(Ok(()), |name| Err(Unserved::new(name, served)))
}

pub fn may_run_on(pod: &Value, node: &Value) -> bool {
    let (spec, name) = (&pod["spec"], node["metadata"]["name"].text());
    if let Some(chosen) = spec["nodeName"].as_str().filter(|chosen| !chosen.is_empty()) {
        return chosen == name;
    }
    let repels = |taint: &Value| {
        let (key, effect) = (taint["key"].text(), taint["effect"].text());
        let tolerates = |own: &Value| {
            ["", key].contains(&own["key"].text())
                && ["", effect].contains(&own["effect"].text())
                && (own["operator"] == "Exists" || own["value"].text() == taint["value"].text())
        };
        let is_lasting = !PASSING_TAINTS.iter().any(|word| key.contains(word));
        is_lasting && effect != "PreferNoSchedule" && !spec["tolerations"].items().iter().any(tolerates)
    };
    let mut asked = spec["containers"].items().iter().filter_map(super::gpus_of);
    let needs_gpus = asked.any(|gpus| amount(gpus) != Some(0.0));
    let label = |key: &str| {
        Some(if key == "metadata.name" { Some(name) } else { node["metadata"]["labels"][key].as_str() })
    };
    selects(pod, label)
        && !node["spec"]["taints"].items().iter().any(repels)
        && (!needs_gpus || has_gpus(node))
}

/// A new node has its labels and taints before it offers its GPUs.
fn has_gpus(node: &Value) -> bool {
    let signs = [&node["status"]["capacity"], &node["metadata"]["labels"], &node["spec"]["taints"]];
    signs.iter().any(|sign| sign.to_string().contains("nvidia"))
}

/// Whether the node also has the devices that the pod asks for, so that the pod needs no other kind of node.
pub fn fits(pod: &Value, node: &Value) -> bool {
    let limits =
        pod["spec"]["containers"].items().iter().filter_map(|one| one["resources"]["limits"].as_object());
    let devices = Vec::from_iter(limits.flatten().filter(|(name, _)| name.contains('/')));
    let has_enough = |name: &String| {
        let asked = devices.iter().filter(|(other, _)| *other == name).filter_map(|(_, count)| amount(count));
        asked.sum::<f64>() <= amount(&node["status"]["capacity"][name]).unwrap_or(0.0)
    };
    may_run_on(pod, node)
        && devices.iter().all(|(name, _)| has_enough(name))
        && (pod["spec"]["resourceClaims"].items().is_empty() || has_gpus(node))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn affinity(operator: &str, values: &[&str]) -> Value {
        let terms = json!([{"matchExpressions": [{"key": LABEL, "operator": operator, "values": values}]}]);
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
    }

    #[test]
    fn a_pod_that_asks_for_arm64_needs_an_image_for_it() {
        let tolerations = json!([{"key": LABEL, "value": "arm64"}]);
        let cases = [
            (json!({}), true),
            (json!({"nodeSelector": {LABEL: "amd64"}, "tolerations": tolerations}), true),
            (affinity("NotIn", &["arm64"]), true),
            (json!({"nodeSelector": {LABEL: "arm64"}}), false),
            (json!({"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-GH200-480GB"}}), false),
            (json!({"tolerations": tolerations}), false),
            (affinity("In", &["amd64", "arm64"]), false),
            (affinity("NotIn", &["amd64"]), false),
        ];
        for (spec, is_served_by_amd64) in cases {
            let pod = json!({"spec": spec});
            assert_eq!(check_wishes(&pod, &["amd64".into()]).is_ok(), is_served_by_amd64, "{spec}");
            assert!(check_wishes(&pod, &USUAL.map(Into::into)).is_ok(), "{spec}");
        }
    }

    #[test]
    fn a_pod_fits_only_a_node_with_all_its_devices() {
        let node = |capacity: Value| json!({"metadata": {"name": "n"}, "status": {"capacity": capacity}});
        let (plain, large) =
            (node(json!({"cpu": "8"})), node(json!({"nvidia.com/gpu": "4", "rdma/hca": "1k"})));
        let asking = |gpus: u32| json!({"resources": {"limits": {"cpu": "1", "nvidia.com/gpu": gpus}}});
        let cases = [
            (json!({}), [true, true]),
            (json!({"containers": [asking(0)]}), [true, true]),
            (json!({"containers": [asking(4)]}), [false, true]),
            (json!({"containers": [asking(4), asking(1)]}), [false, false]),
            (json!({"containers": [{"resources": {"limits": {"rdma/hca": 1}}}]}), [false, true]),
            (json!({"resourceClaims": [{"name": "gpu"}]}), [false, true]),
            (json!({"nodeSelector": {"pool": "empty"}}), [false, false]),
        ];
        for (spec, expected) in cases {
            assert_eq!([&plain, &large].map(|node| fits(&json!({"spec": spec}), node)), expected, "{spec}");
        }
    }

    #[test]
    fn selectors_taints_and_gpus_keep_a_pod_off_a_node() {
        let node = |taint: &str| json!({"metadata": {"name": "n", "labels": {LABEL: "arm64", "pool": "a"}}, "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]}});
        let may = |spec: Value, taint| may_run_on(&json!({"spec": spec}), &node(taint));
        let passing = "node.kubernetes.io/not-ready";
        assert!(may(json!({"nodeSelector": {"pool": "a"}}), passing));
        assert!(may(json!({"tolerations": [{"operator": "Exists"}]}), "reserved"));
        assert!(may(json!({"nodeName": "n"}), "reserved"));
        assert!(!may(json!({}), "reserved"));
        assert!(!may(json!({"nodeSelector": {"pool": "b"}}), passing));
        assert!(!may(affinity("In", &["amd64"]), passing));
        assert!(!may(json!({"containers": [{"resources": {"limits": {"nvidia.com/gpu": 1}}}]}), passing));
    }
}
