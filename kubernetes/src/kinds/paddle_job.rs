//! Kubeflow's PaddleJob.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "PaddleJob",
    manifests: &[("kubeflow.org", "PaddleJob")],
    role_of: |pod| replica_type(pod, "paddlejob-controller"),
    main_container: Some("paddle"),
    leads: &["master"],
    templates: |job| elastic(job, KIND.replica_templates(job, "paddleReplicaSpecs")),
    ..Kind::KUBEFLOW
};
