//! Kubeflow's XGBoostJob.

use super::kind::*;

pub const KIND: Kind = Kind {
    name: "XgboostJob",
    manifests: &[("kubeflow.org", "XGBoostJob")],
    role_of: |pod| replica_type(pod, "xgboostjob-controller"),
    main_container: Some("xgboost"),
    leads: &["master"],
    templates: |job| KIND.replica_templates(job, "xgbReplicaSpecs"),
    ..Kind::KUBEFLOW
};
