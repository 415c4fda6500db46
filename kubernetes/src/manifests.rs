//! Injection into the jobs of a file, for clusters with no webhook.

use crate::inject::{self, Entrypoint, InjectSettings};
use crate::kinds::{self, Place};
use crate::registry::Registries;
use crate::{INJECT_LABEL, Json};
use anyhow::{Result, bail};
use serde_json::{Value, json};

/// A pod template in a file.
pub struct PodTemplate {
    /// Such as `MPIJob bert, worker`.
    pub title: String,
    pub place: Place,
    pub pods: Option<u64>,
    pub template: Value,
    may_have_sidecar: bool,
    /// Volcano refuses a task with a topology policy in which any container asks for part of a CPU.
    needs_whole_cpus: bool,
    document: usize,
    pointer: String,
}

/// Every template that is not labelled `"false"`.
pub fn targets(documents: &[Value]) -> Result<Vec<PodTemplate>> {
    let mut targets = Vec::new();
    for (index, document) in documents.iter().enumerate() {
        match document["items"].as_array().filter(|_| document["kind"].text().ends_with("List")) {
            Some(items) => {
                for (position, item) in items.iter().enumerate() {
                    targets.extend(targets_in(item, index, &format!("/items/{position}"))?);
                }
            }
            None => targets.extend(targets_in(document, index, "")?),
        }
    }
    Ok(targets)
}

/// Whether its operator writes the pods' commands, over any that we would give them.
pub fn needs_webhook(job: &Value) -> bool {
    let has_rays_plugin = job["spec"]["plugins"].get("ray").is_some();
    let group = job["apiVersion"].text().split('/').next().unwrap_or("");
    ["ray.io", "trainer.kubeflow.org"].contains(&group) || job["kind"] == "TrainJob" || has_rays_plugin
}

fn targets_in(object: &Value, document: usize, at: &str) -> Result<Vec<PodTemplate>> {
    let name = object["metadata"]["name"].as_str().unwrap_or(object["metadata"]["generateName"].text());
    let title = format!("{} {name}", object["kind"].text());
    let others = targets_of_any_kind(object, &title, document, at);
    let (kind, job, within) = match (kinds::of_manifest(object), object["kind"].text()) {
        (None, kind) if kind != "TrainJob" && kind != "CronJob" && others.is_empty() => return Ok(others),
        _ if needs_webhook(object) => bail!(
            "{title}: its operator writes the pods' commands, so only the webhook can wrap them; label its pods {INJECT_LABEL}=true"
        ),
        (Some(kind), _) => (kind, object, ""),
        (None, "CronJob") => (kinds::JOB, &object["spec"]["jobTemplate"], "/spec/jobTemplate"),
        (None, _) => return Ok(others),
    };
    let of = |pointer: &str| job.pointer(pointer).cloned().unwrap_or_default();
    let mut templates = kind.templates(job);
    if templates.is_empty() {
        bail!("{title} has no pod template where {} keeps them", object["apiVersion"].text());
    }
    templates.retain(|template| of(&template.pointer)["metadata"]["labels"][INJECT_LABEL] != "false");
    let target = |found: &crate::kinds::Template| {
        let mut template = of(&found.pointer);
        if let Some(first) = template.pointer_mut("/spec/containers/0").filter(|first| first.is_object())
            && (kind, &*found.role) == (kinds::MPI_JOB, "worker")
        {
            give_mpi_workers_command(first, object["apiVersion"].text());
        }
        PodTemplate {
            title: if templates.len() > 1 { format!("{title}, {}", found.role) } else { title.clone() },
            place: Place::new(kind, &found.role, &templates),
            pods: found.pods,
            may_have_sidecar: keeps_native_sidecars(object),
            needs_whole_cpus: !["", "none"]
                .contains(&of(&found.pointer.replace("/template", "/topologyPolicy")).text()),
            template,
            document,
            pointer: format!("{at}{within}{}", found.pointer),
        }
    };
    Ok(templates.iter().map(target).collect())
}

/// The operator would give the worker its command, but only while it has none.
fn give_mpi_workers_command(container: &mut Value, api_version: &str) {
    match (container["command"].items(), container["args"].items()) {
        ([], []) if api_version == "kubeflow.org/v2beta1" => {
            container["command"] = json!(["/usr/sbin/sshd", "-De"])
        }
        ([], _) if api_version != "kubeflow.org/v2beta1" => {
            (container["command"], container["args"]) = (json!(["sleep"]), json!(["365d"]))
        }
        _ => {}
    }
}

/// An operator that was built before native sidecars refuses one, or makes it an init container that never ends.
/// A file does not say how old its operator is.
fn keeps_native_sidecars(object: &Value) -> bool {
    let group = object["apiVersion"].text().split_once('/').map_or("", |(group, _)| group);
    ["", "apps", "batch", "jobset.x-k8s.io", "leaderworkerset.x-k8s.io"].contains(&group)
}

/// A file may hold a database beside the job, so only templates that have the label or ask for GPUs count.
fn targets_of_any_kind(object: &Value, title: &str, document: usize, at: &str) -> Vec<PodTemplate> {
    let (mut unseen, mut targets) = (vec![(at.to_owned(), object)], Vec::new());
    while let Some((pointer, value)) = unseen.pop() {
        let label = &value["metadata"]["labels"][INJECT_LABEL];
        match value {
            _ if !value["spec"]["containers"][0]["image"].is_string() => {}
            _ if label == "true" || (label != "false" && inject::wants_gpus(value)) => {
                targets.push(PodTemplate {
                    title: format!("{title}, {}", &pointer[at.len()..]),
                    place: Place::new(kinds::POD, "worker", &[]),
                    pods: None,
                    template: value.clone(),
                    needs_whole_cpus: false,
                    may_have_sidecar: keeps_native_sidecars(object),
                    document,
                    pointer,
                });
                continue;
            }
            _ => continue,
        }
        let fields = value
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, inner)| (key.replace('~', "~0").replace('/', "~1"), inner));
        let items = value.items().iter().enumerate().map(|(index, inner)| (index.to_string(), inner));
        unseen.extend(fields.chain(items).rev().map(|(key, inner)| (format!("{pointer}/{key}"), inner)));
    }
    targets
}

impl PodTemplate {
    /// Asks the registry, if the container has no command of its own.
    pub async fn entrypoint(&self, registries: &Registries) -> Result<Option<Entrypoint>> {
        let Some(image) = inject::image_to_look_up(&self.template, self.place.kind)? else {
            return Ok(None);
        };
        match registries.look_up(image).await {
            Ok(found) => Ok(Some(found)),
            Err(error) => bail!(
                "its container has no command, and we {error:#}; set command or the annotation trainmeter.dev/entrypoint, or log in with `docker login`"
            ),
        }
    }

    pub fn label_for_webhook(&self, documents: &mut [Value]) {
        documents[self.document].pointer_mut(&self.pointer).map(inject::label_for_webhook);
    }

    pub fn inject(
        &self,
        documents: &mut [Value],
        settings: &InjectSettings,
        image: Option<&Entrypoint>,
    ) -> Result<()> {
        let cpu = if self.needs_whole_cpus { "1".into() } else { settings.cpu.clone() };
        let settings =
            InjectSettings { sidecar: settings.sidecar && self.may_have_sidecar, cpu, ..settings.clone() };
        let patched = inject::patch(&self.template, &self.place, &settings, image)?.document;
        documents[self.document]
            .pointer_mut(&self.pointer)
            .into_iter()
            .for_each(|template| *template = patched.clone());
        Ok(())
    }
}
