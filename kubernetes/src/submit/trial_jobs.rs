//! A tiny job of each kind, for `doctor --cluster`. None asks for a GPU.

use crate::inject::{AGENT, InjectSettings};
use crate::plan::{Job, Object, TAG_LABEL};
use crate::{INJECT_LABEL, Json};
use serde_json::{Value, json};
use trainmeter_agent::doctor::TRIAL_STEPS;

pub struct Trial {
    /// Its tag is its run's name too. It has no run id, so that its pods must find each other as a user's do.
    pub job: Job,
    pub pods: usize,
}

/// The makings of one trial.
struct Maker<'a> {
    name: String,
    settings: &'a InjectSettings,
    ray_image: &'a str,
}

type Spec = fn(&Maker<'_>) -> Value;

const KUBEFLOW: &str = "kubeflow.org/v1";
const TRAINER: &str = "trainer.kubeflow.org/v1alpha1";

/// Each one's title, API version, kind and spec.
const TRIALS: [(&str, &str, &str, Spec); 13] = [
    ("Job", "batch/v1", "Job", |maker| maker.indexed("main")),
    ("MPIJob", "kubeflow.org/v2beta1", "MPIJob", |maker| maker.mpi()),
    ("MPIJob v1", KUBEFLOW, "MPIJob", |maker| maker.mpi()),
    (
        "PyTorchJob",
        KUBEFLOW,
        "PyTorchJob",
        // With a master, a worker would wait for its name, which is gone again in seconds.
        |maker| json!({"pytorchReplicaSpecs": {"Worker": maker.replicas(2, "pytorch", false)}}),
    ),
    ("TFJob", KUBEFLOW, "TFJob", |maker| json!({"tfReplicaSpecs": maker.led_by("Chief", "tensorflow")})),
    (
        "JAXJob",
        KUBEFLOW,
        "JAXJob",
        |maker| json!({"jaxReplicaSpecs": {"Worker": maker.replicas(2, "jax", false)}}),
    ),
    (
        "PaddleJob",
        KUBEFLOW,
        "PaddleJob",
        |maker| json!({"paddleReplicaSpecs": maker.led_by("Master", "paddle")}),
    ),
    (
        "XGBoostJob",
        KUBEFLOW,
        "XGBoostJob",
        |maker| json!({"xgbReplicaSpecs": maker.led_by("Master", "xgboost")}),
    ),
    (
        "JobSet",
        "jobset.x-k8s.io/v1alpha2",
        "JobSet",
        |maker| json!({"replicatedJobs": [{"name": "node", "template": {"spec": maker.indexed("node")}}]}),
    ),
    (
        "TrainJob",
        TRAINER,
        "TrainJob",
        |maker| json!({"runtimeRef": {"kind": "TrainingRuntime", "name": maker.name}}),
    ),
    ("LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", |maker| {
        let mut template = maker.template("main", true);
        template["spec"]["restartPolicy"] = "Always".into();
        json!({"replicas": 1, "leaderWorkerTemplate": {"size": 2, "workerTemplate": template}})
    }),
    ("Volcano Job", "batch.volcano.sh/v1alpha1", "Job", |maker| {
        let task = json!({"name": "worker", "replicas": 2, "template": maker.template("main", false)});
        json!({"minAvailable": 2, "schedulerName": "volcano", "tasks": [task]})
    }),
    ("RayJob", "ray.io/v1", "RayJob", |maker| maker.ray()),
];

pub fn all(settings: &InjectSettings, ray_image: &str, namespace: &str) -> Vec<Trial> {
    let trial = |(title, version, kind, spec): (&str, &str, &str, Spec)| {
        let name = format!("doctor-{}-{}", kind.to_lowercase(), trainmeter_store::random_word(4));
        let maker = Maker { name: name.clone(), settings, ray_image };
        let metadata = json!({"name": name, "namespace": namespace, "labels": {TAG_LABEL: name}});
        let object = |kind: &str, spec: Value, decides| {
            Object::new(
                json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}),
                decides,
            )
        };
        let runtime = (version == TRAINER).then(|| object("TrainingRuntime", maker.runtime(), false));
        let objects = runtime.into_iter().chain([object(kind, spec(&maker), true)]).collect();
        let job =
            Job { title: title.into(), tag: name.clone(), run_id: name.clone(), objects, ..Job::default() };
        Trial { job, pods: if kind == "RayJob" { 3 } else { 2 } }
    };
    TRIALS.map(trial).into()
}

impl Maker<'_> {
    /// It passes Pod Security `restricted`, and has the requests and limits that a quota may ask for.
    fn template(&self, container: &str, stays: bool) -> Value {
        let InjectSettings { image, pull_policy, pull_secrets, cpu, memory, .. } = self.settings;
        let command = Vec::from_iter([AGENT, "trial-job"].into_iter().chain(stays.then_some("--stays")));
        let security = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        json!({
            "metadata": {
                "labels": {INJECT_LABEL: "true", TAG_LABEL: self.name},
                "annotations": {"trainmeter.dev/name": self.name, "trainmeter.dev/labels": "doctor=true"},
            },
            "spec": {
                "restartPolicy": "Never",
                "imagePullSecrets": Vec::from_iter(pull_secrets.iter().map(|name| json!({"name": name}))),
                "containers": [{
                    "name": container,
                    "image": image,
                    "imagePullPolicy": pull_policy,
                    "command": command,
                    "resources": {"limits": {"cpu": cpu, "memory": memory}},
                    "securityContext": security,
                }],
            },
        })
    }

    fn indexed(&self, container: &str) -> Value {
        let template = self.template(container, false);
        json!({"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0, "template": template})
    }

    fn replicas(&self, count: u32, container: &str, stays: bool) -> Value {
        let mut template = self.template(container, stays);
        // Kubeflow's operators warn of one in the template.
        template["spec"].as_object_mut().map(|spec| spec.remove("restartPolicy"));
        json!({"replicas": count, "restartPolicy": "Never", "template": template})
    }

    fn led_by(&self, lead: &str, container: &str) -> Value {
        json!({lead: self.replicas(1, container, false), "Worker": self.replicas(1, container, false)})
    }

    fn mpi(&self) -> Value {
        json!({"mpiReplicaSpecs": {"Launcher": self.replicas(1, "mpi", false), "Worker": self.replicas(1, "mpi", true)}})
    }

    fn runtime(&self) -> Value {
        let labels = json!({"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"});
        let job = json!({"metadata": {"labels": labels}, "spec": {"template": self.template("node", false)}});
        json!({"mlPolicy": {"numNodes": 2}, "template": {"spec": {"replicatedJobs": [{"name": "node", "replicas": 1, "template": job}]}}})
    }

    /// The operator writes these pods' commands.
    fn ray(&self) -> Value {
        let template = |name: &str, memory: &str| {
            let mut template = self.template(name, false);
            let security = &template["spec"]["containers"].items()[0]["securityContext"];
            let resources = json!({"requests": {"cpu": "250m", "memory": "1Gi"}, "limits": {"cpu": "1", "memory": memory}});
            let mut container = json!({"name": name, "image": self.ray_image, "resources": resources, "securityContext": security});
            container["securityContext"]["runAsUser"] = 1000.into();
            template["spec"]["containers"] = json!([container]);
            template
        };
        let steps =
            format!("[print('step', n + 1, 'loss', 0.5) or time.sleep(0.2) for n in range({TRIAL_STEPS})]");
        let workers = json!({
            "groupName": "worker", "replicas": 1, "minReplicas": 1, "maxReplicas": 1, "rayStartParams": {},
            "template": template("ray-worker", "2Gi"),
        });
        json!({
            "entrypoint": format!("python -u -c \"import time; {steps}\""),
            "submitterPodTemplate": template("ray-job-submitter", "1Gi"),
            "rayClusterSpec": {
                "headGroupSpec": {"rayStartParams": {}, "template": template("ray-head", "4Gi")},
                "workerGroupSpecs": [workers],
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::{self, KINDS};

    #[test]
    fn every_kind_of_job_has_a_trial_with_as_many_pods_as_it_expects() {
        let trials = all(&crate::inject::tests::settings(), "ray", "default");
        let mut untried = Vec::from_iter(KINDS.iter().map(|kind| kind.name));
        for Trial { job, pods } in trials.iter().filter(|trial| trial.job.title != "TrainJob") {
            untried.retain(|name| {
                kinds::of_manifest(&job.objects[0].manifest).is_none_or(|kind| kind.name != *name)
            });
            assert_eq!(
                job.templates().map(|(_, pods)| pods).sum::<Option<u64>>(),
                Some(*pods as u64),
                "{}",
                job.title
            );
        }
        assert_eq!(untried, ["Pod"]);
    }
}
