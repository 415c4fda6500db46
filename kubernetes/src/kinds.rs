//! The kinds of job: where their pod templates are, how their pods are labelled, and who leads.

use crate::Json;
use serde_json::Value;

const REPLICA_INDEX: &str = "metadata.labels['training.kubeflow.org/replica-index']";
const COMPLETION_INDEX: &str = "metadata.annotations['batch.kubernetes.io/job-completion-index']";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Pod,
    Job,
    /// Also what a TrainJob makes.
    JobSet,
    MpiJob,
    PyTorchJob,
    TfJob,
    LeaderWorkerSet,
    VolcanoJob,
    RayJob,
}

/// One of a job's pod templates.
pub struct Template {
    /// A JSON pointer into the job.
    pub pointer: String,
    pub role: String,
    /// How many pods it makes, if that is fixed.
    pub pods: Option<u64>,
    /// The job has ended when these pods have.
    pub is_lead: bool,
    /// It makes several groups of pods, which are each numbered from 0.
    pub is_grouped: bool,
}

/// A pod's place in its job.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub kind: Kind,
    pub role: String,
    pub is_lead: bool,
    pub is_grouped: bool,
    pub agents: Option<u64>,
    /// The name and UID of the top owner, where the cluster has told us.
    pub job: Option<(String, String)>,
}

impl Kind {
    /// Of a manifest.
    pub fn of(object: &Value) -> Option<Self> {
        let group = object["apiVersion"].text().split('/').next().unwrap_or("");
        Some(match (group, object["kind"].text()) {
            ("v1", "Pod") => Self::Pod,
            ("batch", "Job") => Self::Job,
            ("jobset.x-k8s.io", "JobSet") => Self::JobSet,
            ("kubeflow.org", "MPIJob") => Self::MpiJob,
            ("kubeflow.org", "PyTorchJob") => Self::PyTorchJob,
            ("kubeflow.org", "TFJob") => Self::TfJob,
            ("leaderworkerset.x-k8s.io", "LeaderWorkerSet") => Self::LeaderWorkerSet,
            ("batch.volcano.sh", "Job") => Self::VolcanoJob,
            ("ray.io", "RayJob" | "RayCluster") => Self::RayJob,
            _ => return None,
        })
    }

    /// The kind and the role that an operator's labels give a pod. Many have a plain Job's too, so that comes last.
    pub fn of_pod(pod: &Value) -> (Self, String) {
        let label = |name: &str| pod["metadata"]["labels"][name].as_str();
        let role = |name: &str| label(name).unwrap_or("worker").to_lowercase();
        match label("training.kubeflow.org/operator-name") {
            Some("mpi-operator") => (Self::MpiJob, role("training.kubeflow.org/job-role")),
            Some("mpijob-controller") => (Self::MpiJob, role("training.kubeflow.org/replica-type")),
            Some("pytorchjob-controller") => (Self::PyTorchJob, role("training.kubeflow.org/replica-type")),
            Some("tfjob-controller") => (Self::TfJob, role("training.kubeflow.org/replica-type")),
            _ if label("jobset.sigs.k8s.io/jobset-name").is_some() => {
                (Self::JobSet, role("jobset.sigs.k8s.io/replicatedjob-name"))
            }
            _ if label("leaderworkerset.sigs.k8s.io/name").is_some() => {
                // The set's own webhook, which numbers the workers, may come after ours.
                let is_worker =
                    pod["metadata"]["annotations"]["leaderworkerset.sigs.k8s.io/leader-name"].is_string();
                let is_leader = label("leaderworkerset.sigs.k8s.io/worker-index") == Some("0") && !is_worker;
                (Self::LeaderWorkerSet, if is_leader { "leader" } else { "worker" }.into())
            }
            _ if label("volcano.sh/job-name").is_some() => (Self::VolcanoJob, role("volcano.sh/task-spec")),
            _ if label("ray.io/node-type") == Some("head") => (Self::RayJob, "head".into()),
            _ if label("ray.io/cluster").is_some() => (Self::RayJob, role("ray.io/group")),
            _ if label("ray.io/originated-from-crd") == Some("RayJob") => (Self::RayJob, "submitter".into()),
            _ if label("batch.kubernetes.io/job-name").or(label("job-name")).is_some() => {
                (Self::Job, "worker".into())
            }
            _ => (Self::Pod, "worker".into()),
        }
    }

    /// The pod's fields that hold its job's name and, where there is one, UID.
    pub fn job_fields(self, role: &str) -> (&'static str, Option<&'static str>) {
        match self {
            Self::Pod => ("metadata.name", Some("metadata.uid")),
            Self::Job => ("metadata.labels['job-name']", Some("metadata.labels['controller-uid']")),
            Self::JobSet => (
                "metadata.labels['jobset.sigs.k8s.io/jobset-name']",
                Some("metadata.labels['jobset.sigs.k8s.io/jobset-uid']"),
            ),
            Self::MpiJob | Self::PyTorchJob | Self::TfJob => {
                ("metadata.labels['training.kubeflow.org/job-name']", None)
            }
            Self::LeaderWorkerSet => ("metadata.labels['leaderworkerset.sigs.k8s.io/name']", None),
            Self::VolcanoJob => ("metadata.labels['volcano.sh/job-name']", None),
            Self::RayJob if role == "submitter" => {
                ("metadata.labels['ray.io/originated-from-cr-name']", None)
            }
            Self::RayJob => ("metadata.labels['ray.io/cluster']", None),
        }
    }

    /// The pod's fields that hold its rank and its group. A pod that lacks one reads it as empty.
    pub fn index_fields(self) -> (Option<&'static str>, Option<&'static str>) {
        match self {
            Self::Pod => (None, None),
            Self::Job => (Some(COMPLETION_INDEX), None),
            Self::JobSet => (Some(COMPLETION_INDEX), Some("metadata.labels['jobset.sigs.k8s.io/job-index']")),
            Self::MpiJob | Self::PyTorchJob | Self::TfJob => (Some(REPLICA_INDEX), None),
            Self::LeaderWorkerSet => (
                Some("metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"),
                Some("metadata.labels['leaderworkerset.sigs.k8s.io/group-index']"),
            ),
            Self::VolcanoJob => (Some("metadata.annotations['volcano.sh/task-index']"), None),
            Self::RayJob => (
                Some("metadata.labels['ray.io/worker-group-replica-index']"),
                Some("metadata.labels['ray.io/replica-host-index']"),
            ),
        }
    }

    /// The container that the operator takes for the job's: by name, or the first.
    pub fn main_container(self) -> Option<&'static str> {
        match self {
            Self::PyTorchJob => Some("pytorch"),
            Self::TfJob => Some("tensorflow"),
            Self::JobSet => Some("node"),
            _ => None,
        }
    }

    /// Roles that lead whatever else the job has.
    fn always_leads(self, role: &str) -> bool {
        matches!(
            (self, role),
            (Self::MpiJob | Self::JobSet, "launcher")
                | (Self::PyTorchJob | Self::TfJob, "master" | "chief")
                | (Self::LeaderWorkerSet, "leader")
                | (Self::RayJob, "submitter")
        )
    }

    pub fn templates(self, job: &Value) -> Vec<Template> {
        let spec = &job["spec"];
        let count = |value: &Value| value.as_u64().or(value.is_null().then_some(1));
        let of_job = |spec: &Value| spec["completions"].as_u64().or(count(&spec["parallelism"]));
        let times = |a: Option<u64>, b: Option<u64>| a?.checked_mul(b?);
        let template = |pointer: String, role: &str, pods| {
            let role = role.to_lowercase();
            Template { pointer, is_lead: self.always_leads(&role), role, pods, is_grouped: false }
        };
        let replicas = |key: &str| {
            let specs = spec[key].as_object().into_iter().flatten();
            Vec::from_iter(specs.map(|(role, spec)| {
                template(format!("/spec/{key}/{role}/template"), role, count(&spec["replicas"]))
            }))
        };
        let mut templates = match self {
            Self::Pod => vec![template(String::new(), "worker", Some(1))],
            Self::Job => vec![template("/spec/template".into(), "worker", of_job(spec))],
            Self::MpiJob => replicas("mpiReplicaSpecs"),
            Self::PyTorchJob if spec["elasticPolicy"].is_object() => Vec::from_iter(
                replicas("pytorchReplicaSpecs")
                    .into_iter()
                    .map(|template| Template { pods: None, ..template }),
            ),
            Self::PyTorchJob => replicas("pytorchReplicaSpecs"),
            Self::TfJob => {
                // Parameter servers never exit, so without a chief the workers decide.
                let mut templates = replicas("tfReplicaSpecs");
                let has_chief = templates.iter().any(|template| template.is_lead);
                templates
                    .iter_mut()
                    .for_each(|template| template.is_lead |= !has_chief && template.role == "worker");
                templates
            }
            Self::JobSet => {
                Vec::from_iter(spec["replicatedJobs"].items().iter().enumerate().map(|(index, child)| {
                    let (jobs, targets) =
                        (count(&child["replicas"]), spec["successPolicy"]["targetReplicatedJobs"].items());
                    let pointer = format!("/spec/replicatedJobs/{index}/template/spec/template");
                    let template = template(
                        pointer,
                        child["name"].text(),
                        times(jobs, of_job(&child["template"]["spec"])),
                    );
                    let is_lead =
                        if targets.is_empty() { template.is_lead } else { targets.contains(&child["name"]) };
                    Template { is_lead, is_grouped: jobs != Some(1), ..template }
                }))
            }
            Self::LeaderWorkerSet => {
                let (groups, group) = (count(&spec["replicas"]), &spec["leaderWorkerTemplate"]);
                let has_leader = group["leaderTemplate"].is_object();
                let workers = count(&group["size"]).map(|size| size.saturating_sub(has_leader.into()));
                let parts = [("leader", groups), ("worker", times(groups, workers))];
                Vec::from_iter(parts.map(|(role, pods)| Template {
                    is_grouped: groups != Some(1),
                    ..template(format!("/spec/leaderWorkerTemplate/{role}Template"), role, pods)
                }))
            }
            Self::VolcanoJob => {
                Vec::from_iter(spec["tasks"].items().iter().enumerate().map(|(index, task)| {
                    let ends_job = |policy: &Value| {
                        let is_on_completion = policy["event"] == "TaskCompleted"
                            || policy["events"].items().contains(&"TaskCompleted".into());
                        is_on_completion && policy["action"] == "CompleteJob"
                    };
                    let template = template(
                        format!("/spec/tasks/{index}/template"),
                        task["name"].text(),
                        task["replicas"].as_u64(),
                    );
                    Template { is_lead: task["policies"].items().iter().any(ends_job), ..template }
                }))
            }
            Self::RayJob => {
                let at = if spec["rayClusterSpec"].is_object() { "/spec/rayClusterSpec" } else { "/spec" };
                let cluster = job.pointer(at).unwrap_or(spec);
                let workers = cluster["workerGroupSpecs"].items().iter().enumerate().map(|(index, group)| {
                    let pods = times(group["replicas"].as_u64(), count(&group["numOfHosts"]));
                    let pods = pods.filter(|_| cluster["enableInTreeAutoscaling"] != true);
                    let template = template(
                        format!("{at}/workerGroupSpecs/{index}/template"),
                        group["groupName"].text(),
                        pods,
                    );
                    Template { is_grouped: count(&group["numOfHosts"]) != Some(1), ..template }
                });
                let others = [
                    (format!("{at}/headGroupSpec/template"), "head"),
                    ("/spec/submitterPodTemplate".into(), "submitter"),
                ];
                others
                    .into_iter()
                    .map(|(pointer, role)| template(pointer, role, Some(1)))
                    .chain(workers)
                    .collect()
            }
        };
        templates.retain(|template| job.pointer(&template.pointer).is_some_and(Value::is_object));
        templates
    }
}

impl Place {
    /// `templates` are those of the job that get an agent, and may be none if the job cannot be read.
    pub fn new(kind: Kind, role: &str, templates: &[Template]) -> Self {
        let own = templates.iter().find(|template| template.role == role);
        let agents = templates.iter().try_fold(0, |sum: u64, template| sum.checked_add(template.pods?));
        Self {
            kind,
            role: role.into(),
            is_lead: own.map_or(kind.always_leads(role), |own| own.is_lead),
            // In doubt, two groups must not pass for one.
            is_grouped: own
                .or(templates.first())
                .map_or(kind.index_fields().1.is_some() && kind != Kind::RayJob, |own| own.is_grouped),
            agents: agents.filter(|&agents| agents > 0),
            job: None,
        }
    }
}
