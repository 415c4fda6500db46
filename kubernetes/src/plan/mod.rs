//! From a file to the jobs that it asks for. No I/O.

mod benchmark;
mod job;
mod manifest;
mod nodes;
#[cfg(test)]
mod tests;

pub use benchmark::Benchmark;
pub use job::{Job, Object, TAG_LABEL};
pub use nodes::Nodes;

use trainmeter_model::key_value;

use crate::Json;
use crate::cluster::Chart;
use crate::file::File;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

/// What the command line adds to a file.
#[derive(clap::Args, Default)]
pub struct Options {
    /// The training container's image, in place of the file's
    #[arg(long)]
    pub image: Option<String>,
    /// That image's entry point, so that its registry is not asked
    #[arg(long, value_name = "WORDS")]
    pub entrypoint: Option<String>,
    /// Mount a claim, by default at /kubebench/data; may be repeated
    #[arg(long, short, value_name = "PVC:PATH", value_parser = mount)]
    pub data: Vec<(String, String)>,
    /// A label for each run; may be repeated
    #[arg(long, value_name = "K=V", value_parser = key_value)]
    pub label: Vec<(String, String)>,
    /// Those of `trainmeter.toml`, which all others outrank.
    #[arg(skip)]
    pub team_labels: Vec<(String, String)>,
    /// For each job that names none of its own.
    #[arg(skip)]
    pub post: Option<Post>,
    /// The id of the series to go on with.
    #[arg(skip)]
    pub series: Option<String>,
    /// The cluster's nodes, once they are known.
    #[arg(skip)]
    pub nodes: Option<Vec<serde_json::Value>>,
}

pub fn mount(text: &str) -> Result<(String, String), String> {
    match text.split_once(':').unwrap_or((text, trainmeter_compat_names::DATA)) {
        (claim, path) if !claim.is_empty() && !claim.contains('/') && path.starts_with('/') => {
            Ok((claim.into(), path.into()))
        }
        _ => Err("expected a claim and an absolute path, such as imagenet:/data".into()),
    }
}

/// What is done with a job's output when it has succeeded.
#[derive(Clone)]
pub enum Post {
    /// A command on this machine.
    Command(Vec<String>),
    /// A job in the cluster.
    Job(Rc<MakePostJob>),
}

/// From the job that has succeeded, the job that processes its output.
type MakePostJob = dyn Fn(&Job, &Chart) -> Job;

#[derive(Default)]
pub struct Plan {
    /// Of a benchmark file: its name, and the id of this series of its runs.
    pub series: Option<(String, String)>,
    pub namespace: Option<String>,
    /// Made before the first job, and removed after the last.
    pub shared: Vec<Object>,
    pub jobs: Vec<Job>,
    /// How many jobs may run at once. Without a limit, all do.
    pub at_once: Option<usize>,
    pub timeout: Option<Duration>,
    pub needs_nodes: bool,
    /// Whether the file only names other files, from which the jobs are still to be read.
    pub awaits_other_files: bool,
    /// What the user should know.
    pub notes: Vec<String>,
}

impl Plan {
    /// The mistakes are left with the file. `other` reads each document that is neither a benchmark nor a manifest.
    pub fn read(file: &File, options: &Options, mut other: impl FnMut(&str, &mut Self)) -> Self {
        let mut plan = Self::default();
        for at in file.items("") {
            let document = file.at(&at);
            if benchmark::is_one(document["kind"].text(), document) {
                benchmark::read(file, &at, options, &mut plan);
            } else if document.get("kind").or(document.get("apiVersion")).is_some() {
                manifest::read(file, &at, options, &mut plan);
            } else {
                other(&at, &mut plan);
            }
        }
        if plan.jobs.is_empty() && !plan.awaits_other_files && file.mistakes().is_empty() {
            file.mistake("", "there is no job in it");
        }
        plan.settle_namespace(file);
        plan.check_names(file);
        let repeated =
            |line| format!("{}:{line}: this key is given twice, and only the last counts", file.name);
        plan.notes.extend(file.repeated_key_line.map(repeated));
        plan
    }

    fn check_names(&self, file: &File) {
        let mut seen = BTreeSet::new();
        for object in self.shared.iter().chain(self.jobs.iter().flat_map(|job| &job.objects)) {
            if let (Some(origin), true) = (&object.origin, object.manifest["metadata"]["name"].is_string())
                && !seen.insert(object.title())
                && self.series.is_none()
            {
                file.mistake(
                    &format!("{origin}/metadata/name"),
                    format!("the file has {} twice", object.title()),
                );
            }
        }
    }

    /// Files and flags together may mount two volumes at one path, which no cluster accepts.
    pub fn check_mounts(&self) -> Result<(), String> {
        for job in &self.jobs {
            for container in job.templates().flat_map(|(template, _)| template["spec"]["containers"].items())
            {
                let mut seen = BTreeSet::new();
                let mut paths =
                    container["volumeMounts"].items().iter().map(|mount| mount["mountPath"].text());
                if let Some(path) = paths.find(|path| !seen.insert(path.trim_end_matches('/'))) {
                    return Err(format!(
                        "{} would mount two volumes at {path}; give each a path of its own",
                        job.title
                    ));
                }
            }
        }
        Ok(())
    }

    fn settle_namespace(&mut self, file: &File) {
        for object in self.shared.iter().chain(self.jobs.iter().flat_map(|job| &job.objects)) {
            let Some(own) = object.manifest["metadata"]["namespace"].as_str() else { continue };
            if self.namespace.get_or_insert(own.into()) != own {
                let at = format!("{}/metadata/namespace", object.origin.as_deref().unwrap_or(""));
                file.mistake(&at, "all objects of a file must be in one namespace");
            }
        }
    }

    pub fn objects_mut(&mut self) -> impl Iterator<Item = &mut Object> {
        self.shared.iter_mut().chain(self.jobs.iter_mut().flat_map(|job| &mut job.objects))
    }
}

/// Any text as the start of a name that a Service may have.
pub fn dns_name(text: &str, longest: usize) -> String {
    let name = text.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let name = name.trim_start_matches('-');
    let start = if name.starts_with(|first: char| first.is_ascii_alphabetic()) { "" } else { "job-" };
    format!("{:.longest$}", format!("{start}{name}")).trim_end_matches('-').into()
}

/// Short enough for a label, and for a job's name with what operators add to it.
fn new_id(name: &str) -> String {
    trainmeter_store::new_run_id(&dns_name(name, 30))
}
