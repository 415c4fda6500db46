//! Kubeflow's PyTorchJob.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "PyTorchJob",
    manifests: &[("kubeflow.org", "PyTorchJob")],
    role_of: |pod| replica_type(pod, "pytorchjob-controller"),
    main_container: Some("pytorch"),
    leads: &["master", "chief"],
    templates: |job| elastic(job, KIND.replica_templates(job, "pytorchReplicaSpecs")),
    ..Kind::KUBEFLOW
};
