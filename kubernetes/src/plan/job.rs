//! One run's objects, marked so that its pods and its result can be found.

use super::{Options, Post, new_id};
use crate::inject::{self, Patch};
use crate::kinds::{self, Kind};
use crate::{INJECT_LABEL, Json};
use serde_json::{Value, json};
use trainmeter_analysis::table::Trial;
use trainmeter_proto::names;

/// The label that every object of a job has, and its pods too.
pub const TAG_LABEL: &str = "trainmeter.dev/job";
const RUN_ID: &str = "trainmeter.dev/run-id";
const RUN_ID_VARIABLE: &str = "TRAINMETER_RUN_ID";

#[derive(Clone)]
pub struct Object {
    pub manifest: Value,
    /// The JSON pointer to the object in the file, if it stands there.
    pub origin: Option<String>,
    /// The job has succeeded when all these have, and failed when one has.
    pub decides: bool,
}

impl Object {
    pub fn new(manifest: Value, decides: bool) -> Self {
        Self { manifest, origin: None, decides }
    }

    pub fn title(&self) -> String {
        let metadata = &self.manifest["metadata"];
        format!(
            "{} {}",
            self.manifest["kind"].text(),
            metadata["name"].as_str().unwrap_or(metadata["generateName"].text())
        )
    }

    pub fn label_for_webhook(&mut self) {
        for (_, pointer, _) in self.templates() {
            self.manifest.pointer_mut(&pointer).map(inject::label_for_webhook);
        }
    }

    /// Each pod template, with its kind of job and how many pods it makes.
    fn templates(&self) -> impl Iterator<Item = (Kind, String, Option<u64>)> + use<> {
        let found = kinds::of_manifest(&self.manifest).map(|kind| (kind, kind.templates(&self.manifest)));
        found
            .into_iter()
            .flat_map(|(kind, all)| all.into_iter().map(move |one| (kind, one.pointer, one.pods)))
    }
}

#[derive(Clone, Default)]
pub struct Job {
    /// What messages call the job.
    pub title: String,
    /// The value of [`TAG_LABEL`]. It is the run's id too, unless the manifest names one.
    pub tag: String,
    pub run_id: String,
    pub objects: Vec<Object>,
    pub post: Option<Post>,
    /// The values of the matrix, which decide the job's row in the table.
    pub parameters: Vec<(String, String)>,
    /// The nodes that the job must have to itself.
    pub nodes: Vec<String>,
    /// The same whenever the same benchmark file is read.
    pub case: String,
}

fn variable<'a>(container: &'a Value, name: &str) -> Option<(usize, &'a Value)> {
    container["env"].items().iter().enumerate().find(|(_, variable)| variable["name"] == name)
}

fn gpus_of(template: &Value) -> u64 {
    let amounts = template["spec"]["containers"].items().iter().filter_map(inject::gpus_of);
    amounts.filter_map(trainmeter_proto::json::number).sum::<f64>() as u64
}

impl Job {
    /// For the table. The jobs of a benchmark go by their values, and others by their titles.
    pub fn trial<'a>(
        &self,
        has_succeeded: bool,
        result: Option<&'a trainmeter_model::RunResult>,
    ) -> Trial<'a> {
        let name = if self.case.is_empty() { self.title.clone() } else { String::new() };
        let (parameters, nodes) = (self.parameters.clone(), self.nodes.clone());
        Trial { name, parameters, nodes, has_succeeded, gpus: self.gpus(), result }
    }

    pub fn measure_inside(&mut self) {
        self.patch_templates(|_, patch| patch.annotate("trainmeter.dev/inside", "true"));
        // A TrainJob's pods come from a runtime, whose templates we do not see.
        for object in self.objects.iter_mut().filter(|object| object.manifest["kind"] == "TrainJob") {
            let mut patch = Patch::of(&object.manifest);
            patch
                .add(&["spec", "trainer", "env", "-"], json!({"name": "TRAINMETER_INSIDE", "value": "true"}));
            object.manifest = patch.document;
        }
    }

    pub fn named(name: &str, options: &Options) -> Self {
        let (id, post) = (new_id(name), options.post.clone());
        Self { title: name.into(), tag: id.clone(), run_id: id, post, ..Self::default() }
    }

    pub fn templates(&self) -> impl Iterator<Item = (&Value, Option<u64>)> {
        self.objects.iter().flat_map(|object| {
            object
                .templates()
                .filter_map(|(_, pointer, pods)| Some((object.manifest.pointer(&pointer)?, pods)))
        })
    }

    /// How many GPUs the manifests ask for, if they say.
    pub fn gpus(&self) -> Option<u64> {
        let total: Option<u64> =
            self.templates().map(|(template, pods)| Some(pods? * gpus_of(template))).sum();
        total.filter(|&gpus| gpus > 0)
    }

    pub fn patch_templates(&mut self, mut change: impl FnMut(Kind, &mut Patch)) {
        for object in &mut self.objects {
            for (kind, pointer, _) in object.templates() {
                let Some(template) = object.manifest.pointer_mut(&pointer) else { continue };
                let mut patch = Patch::of(template);
                change(kind, &mut patch);
                *template = patch.document;
            }
        }
    }

    pub(super) fn own_run_id(&self) -> Option<String> {
        let mut named = self.templates().flat_map(|(template, _)| {
            let containers = template["spec"]["containers"].items().iter();
            let set =
                containers.filter_map(|container| Some(&variable(container, RUN_ID_VARIABLE)?.1["value"]));
            set.chain([&template["metadata"]["annotations"][RUN_ID]]).map(Json::text)
        });
        named.find(|id| names::check_run_id(id).is_ok()).map(str::to_owned)
    }

    /// Applies the flags, and tells the agents their run.
    pub fn finish(mut self, name: Option<&str>, labels: &[(String, String)], options: &Options) -> Self {
        let line = |(key, value): &(String, String)| format!("{key}={value}");
        let labels = Vec::from_iter(labels.iter().chain(&options.label).map(line));
        let (tag, run_id) = (self.tag.clone(), self.run_id.clone());
        self.patch_templates(|kind, patch| {
            patch.add(&["metadata", "labels", TAG_LABEL], tag.clone().into());
            let template = patch.document.clone();
            if template["metadata"]["labels"][INJECT_LABEL] == "false" {
                return;
            }
            let own = |annotation: &str| template["metadata"]["annotations"][annotation].as_str();
            patch.annotate(RUN_ID, &run_id);
            for (annotation, value) in [("name", name), ("entrypoint", options.entrypoint.as_deref())] {
                let annotation = format!("trainmeter.dev/{annotation}");
                value
                    .filter(|_| own(&annotation).is_none())
                    .inspect(|value| patch.annotate(&annotation, value));
            }
            if !labels.is_empty() || !options.team_labels.is_empty() {
                let own = own("trainmeter.dev/labels").map(|lines| lines.trim().to_owned());
                let lines = options.team_labels.iter().map(line).chain(own).chain(labels.clone());
                patch.annotate("trainmeter.dev/labels", &Vec::from_iter(lines).join("\n"));
            }
            if let Ok((index, container)) = inject::target(&template, kind) {
                apply_to_container(patch, index, container, &run_id, options);
            }
        });
        for object in &mut self.objects {
            let mut patch = Patch::of(&object.manifest);
            patch.add(&["metadata", "labels", TAG_LABEL], tag.clone().into());
            // A TrainJob's pods come from a runtime, whose templates we do not see.
            if object.manifest["kind"] == "TrainJob" {
                for (name, value) in [(RUN_ID_VARIABLE, &run_id), ("TRAINMETER_LABEL", &labels.join(","))] {
                    patch.add(&["spec", "trainer", "env", "-"], json!({"name": name, "value": value}));
                }
                options
                    .image
                    .as_deref()
                    .inspect(|image| patch.add(&["spec", "trainer", "image"], (*image).into()));
            }
            object.manifest = patch.document;
        }
        self
    }
}

fn apply_to_container(patch: &mut Patch, index: usize, container: &Value, run_id: &str, options: &Options) {
    let index = index.to_string();
    let mut add = |path: &[&str], value| patch.add(&[&["spec", "containers", &index], path].concat(), value);
    if let Some((position, _)) = variable(container, RUN_ID_VARIABLE) {
        add(&["env", &position.to_string(), "value"], run_id.into());
    }
    if let Some(image) = &options.image {
        add(&["image"], image.clone().into());
    }
    let volumes =
        || options.data.iter().enumerate().map(|(number, data)| (format!("trainmeter-data-{number}"), data));
    for (name, (_, path)) in volumes() {
        add(&["volumeMounts", "-"], json!({"name": name, "mountPath": path}));
    }
    for (name, (claim, _)) in volumes() {
        patch.add(
            &["spec", "volumes", "-"],
            json!({"name": name, "persistentVolumeClaim": {"claimName": claim}}),
        );
    }
}
