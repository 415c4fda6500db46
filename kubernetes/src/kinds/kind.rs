//! What describes a kind of job, and the parts that several kinds share.

pub(crate) use crate::Json;
pub use serde_json::Value;

pub const COMPLETION_INDEX: &str = "metadata.annotations['batch.kubernetes.io/job-completion-index']";
pub const OPERATOR: &str = "training.kubeflow.org/operator-name";

/// A path into a pod, as the downward API takes it.
type Field = &'static str;

#[derive(Clone, Copy)]
pub struct Kind {
    /// It is part of the key by which a job's pods find their run, so it never changes.
    pub name: &'static str,
    /// The API group and the `kind` of each manifest.
    pub manifests: &'static [(&'static str, &'static str)],
    /// The pod's role, if its labels say that it belongs to such a job.
    pub role_of: fn(&Value) -> Option<String>,
    /// For a role, the pod's fields that hold its job's name and, where there is one, UID.
    pub job_fields: fn(&str) -> (Field, Option<Field>),
    /// The pod's fields that hold its rank and its group. A pod that lacks one reads it as empty.
    pub index_fields: (Option<Field>, Option<Field>),
    /// The name of the container that the operator takes for the job's. Without one, it is the first.
    pub main_container: Option<&'static str>,
    /// The roles whose end is the job's end, whatever other roles it has.
    pub leads: &'static [&'static str],
    pub(super) templates: fn(&Value) -> Vec<Template>,
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// Which of a template's pods end their job, whatever its other pods do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lead {
    None,
    All,
    Rank(u64),
    /// Any so many of one group, if they succeed.
    Enough(u64),
}

/// One of a job's pod templates.
pub struct Template {
    /// A JSON pointer into the job.
    pub pointer: String,
    pub role: String,
    /// How many pods it makes, if that is fixed.
    pub pods: Option<u64>,
    pub lead: Lead,
    /// It makes several groups of pods, which are each numbered from 0.
    pub is_grouped: bool,
}

impl Kind {
    pub(super) const PLAIN: Self = Self {
        name: "",
        manifests: &[],
        role_of: |_| None,
        job_fields: |_| ("metadata.name", Some("metadata.uid")),
        index_fields: (None, None),
        main_container: None,
        leads: &[],
        templates: |_| Vec::new(),
    };
    pub(super) const KUBEFLOW: Self = Self {
        job_fields: |_| ("metadata.labels['training.kubeflow.org/job-name']", None),
        index_fields: (Some("metadata.labels['training.kubeflow.org/replica-index']"), None),
        ..Self::PLAIN
    };

    pub fn templates(self, job: &Value) -> Vec<Template> {
        let mut templates = (self.templates)(job);
        templates.retain(|template| job.pointer(&template.pointer).is_some_and(Value::is_object));
        templates
    }

    pub(super) fn template(self, pointer: String, role: &str, pods: Option<u64>) -> Template {
        let role = role.to_lowercase();
        Template { pointer, lead: self.lead_of(&role), role, pods, is_grouped: false }
    }

    pub(super) fn lead_of(self, role: &str) -> Lead {
        if self.leads.contains(&role) { Lead::All } else { Lead::None }
    }

    /// Kubeflow's jobs have a template for each role under `key`.
    pub(super) fn replica_templates(self, job: &Value, key: &str) -> Vec<Template> {
        let specs = job["spec"][key].as_object().into_iter().flatten();
        Vec::from_iter(specs.map(|(role, spec)| {
            self.template(format!("/spec/{key}/{role}/template"), role, count(&spec["replicas"]))
        }))
    }
}

/// Where no role leads, the workers do.
pub fn or_led_by_workers(mut templates: Vec<Template>, lead: Lead) -> Vec<Template> {
    if templates.iter().all(|template| template.lead == Lead::None) {
        templates
            .iter_mut()
            .filter(|template| template.role == "worker")
            .for_each(|workers| workers.lead = lead);
    }
    templates
}

/// An elastic job of Kubeflow's has no fixed size, and succeeds with its first worker.
pub fn elastic(job: &Value, templates: Vec<Template>) -> Vec<Template> {
    if !job["spec"]["elasticPolicy"].is_object() {
        return templates;
    }
    or_led_by_workers(
        templates.into_iter().map(|template| Template { pods: None, ..template }).collect(),
        Lead::Enough(1),
    )
}

pub fn label<'a>(pod: &'a Value, name: &str) -> Option<&'a str> {
    pod["metadata"]["labels"][name].as_str()
}

pub fn role(pod: &Value, label_name: &str) -> String {
    label(pod, label_name).unwrap_or("worker").to_lowercase()
}

/// The role of a pod that this one of Kubeflow's operators has made.
pub fn replica_type(pod: &Value, operator: &str) -> Option<String> {
    (label(pod, OPERATOR)? == operator).then(|| role(pod, "training.kubeflow.org/replica-type"))
}

/// A count that is left out is 1.
pub fn count(value: &Value) -> Option<u64> {
    value.as_u64().or(value.is_null().then_some(1))
}

pub fn pods_of_job(spec: &Value) -> Option<u64> {
    spec["completions"].as_u64().or(count(&spec["parallelism"]))
}

pub fn times(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a?.checked_mul(b?)
}
