//! Kubeflow's JAXJob.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "JaxJob",
    manifests: &[("kubeflow.org", "JAXJob")],
    role_of: |pod| replica_type(pod, "jaxjob-controller"),
    main_container: Some("jax"),
    templates: |job| KIND.replica_templates(job, "jaxReplicaSpecs"),
    ..Kind::KUBEFLOW
};
