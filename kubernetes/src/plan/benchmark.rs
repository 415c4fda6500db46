//! Our own benchmark file: a template, run for each cell of a matrix. `benchmark.schema.json` describes it.

use super::nodes::{self, Nodes};
use super::{Job, Options, Plan, Post, dns_name, manifest, new_id};
use crate::Json;
use crate::file::{File, child, nearest};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;
use std::time::Duration;
use trainmeter_model::matrix::{self, CASE_LABEL, Case, Cell, Matrix, SERIES_LABEL};

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(serde::Serialize))]
#[serde(default, rename_all = "camelCase")]
pub struct Benchmark {
    api_version: Option<String>,
    kind: String,
    pub name: String,
    namespace: Option<String>,
    pub labels: IndexMap<String, String>,
    pub matrix: Matrix,
    pub repeats: Option<u32>,
    pub concurrency: Option<u32>,
    timeout: Option<String>,
    pub nodes: Option<Nodes>,
    pub inside: bool,
    post: Option<String>,
    template: Value,
    /// What `sweep` runs in place of the template.
    pub command: Value,
}

pub fn is_one(kind: &str, document: &Value) -> bool {
    kind == "Benchmark"
        || (kind.is_empty() && ["template", "matrix"].iter().any(|key| document.get(key).is_some()))
}

pub fn read(file: &File, at: &str, options: &Options, plan: &mut Plan) {
    let benchmark: Benchmark = file.read(at);
    file.require(at, &["name", "template"]);
    benchmark.check(file, at);
    benchmark.check_template(file, at);
    if plan.series.is_some() {
        return file.mistake(at, "a file may have only one benchmark");
    }
    let series = options.series.clone().unwrap_or_else(|| new_id(&benchmark.name));
    plan.series = Some((benchmark.name.clone(), series.clone()));
    plan.namespace.clone_from(&benchmark.namespace);
    plan.at_once = Some(benchmark.concurrency.unwrap_or(1) as usize);
    plan.needs_nodes = benchmark.nodes.is_some();
    plan.timeout = benchmark.timeout(file, at);

    let repeats = benchmark.repeats.unwrap_or(1).max(1);
    if let Err(reason) = matrix::check_size(&benchmark.matrix, repeats) {
        return file.mistake(&child(at, "matrix"), reason);
    }
    let expansion = Expansion { benchmark: &benchmark, file, at: child(at, "template"), series, options };
    let groups = benchmark.nodes.as_ref().map_or(vec![Vec::new()], |nodes| {
        let needs_gpus =
            expansion.job(&matrix::cases(&benchmark.matrix, &[Vec::new()], 1)[0]).gpus().is_some();
        nodes.groups(options.nodes.as_deref(), needs_gpus, file, &child(at, "nodes"), &mut plan.notes)
    });
    plan.jobs
        .extend(matrix::cases(&benchmark.matrix, &groups, repeats).iter().map(|case| expansion.job(case)));
}

impl Benchmark {
    /// The file's first document. Its mistakes are left with the file.
    pub fn for_a_sweep(file: &File) -> Self {
        let benchmark: Self = file.read("/0");
        benchmark.check(file, "/0");
        if benchmark.post.is_some() {
            file.mistake(
                "/0/post",
                "only `submit` runs `post`; let the job write its scores for --result-file",
            );
        }
        if benchmark.nodes.as_ref().is_some_and(|nodes| !nodes.selector.is_empty()) {
            file.mistake(
                "/0/nodes/selector",
                "only Kubernetes has `selector`; give `names`, or allocate those nodes",
            );
        }
        benchmark
    }

    pub fn timeout(&self, file: &File, at: &str) -> Option<Duration> {
        let timeout = trainmeter_agent::cli::duration(self.timeout.as_ref()?);
        timeout.map_err(|reason| file.mistake(&child(at, "timeout"), format!("`timeout`: {reason}"))).ok()
    }

    fn check(&self, file: &File, at: &str) {
        let wrong = |key: &str, message: &str| file.mistake(&format!("{at}/{key}"), message);
        if self.api_version.as_ref().is_some_and(|version| version != "trainmeter.dev/v1") {
            wrong("apiVersion", "this trainmeter reads `apiVersion: trainmeter.dev/v1`");
        }
        for key in ["repeats", "concurrency"]
            .into_iter()
            .filter(|key| trainmeter_proto::json::number(&file.at(at)[key]) == Some(0.0))
        {
            wrong(key, &format!("`{key}` must be 1 or more"));
        }
        for (name, values) in &self.matrix {
            let (key, is_list) = (child("matrix", name), file.at(at)["matrix"][name].is_array());
            if let Err(reason) = matrix::check_parameter(name, values, self.nodes.is_some()) {
                wrong(&key, &reason);
            } else if values.is_empty() && (is_list || file.at(at)["matrix"][name].is_null()) {
                wrong(&key, &format!("`{name}` needs at least one value"));
            }
        }
    }

    fn check_template(&self, file: &File, at: &str) {
        let text = self.template.to_string();
        let is_unused =
            |name: &&String| !self.template.is_null() && !placeholders(&text).any(|(_, used)| used == *name);
        for name in self.matrix.keys().filter(is_unused) {
            let message =
                format!("the template does not use ${{{{ {name} }}}}, so its jobs would all be the same");
            file.mistake(&child(&child(at, "matrix"), name), message);
        }
    }
}

/// Each `${{ name }}`, whole, and its name.
fn placeholders(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.match_indices("${{").filter_map(|(start, _)| {
        let whole = &text[start..start + text[start..].find("}}")? + 2];
        Some((whole, whole[3..whole.len() - 2].trim()))
    })
}

struct Expansion<'a> {
    benchmark: &'a Benchmark,
    file: &'a File,
    at: String,
    series: String,
    options: &'a Options,
}

impl Expansion<'_> {
    fn job(&self, whole: &Case) -> Job {
        let Case { cell, nodes: group, repeat } = whole;
        let Self { benchmark, file, options, .. } = self;
        let described = format!(
            "{} {cell:?} {group:?} {repeat} {:?} {:?}",
            benchmark.template, options.image, options.data
        );
        let case = format!("{:.8}", trainmeter_store::sha256_of(described.as_bytes()));
        let name = format!(
            "{}-{}-{case}",
            dns_name(&benchmark.name, 24),
            self.series.rsplit('-').next().unwrap_or("")
        );
        let values =
            [&cell[..], &[("job".into(), name.clone()), ("repeat".into(), repeat.to_string())]].concat();

        let mut job = Job {
            parameters: cell.clone(),
            nodes: group.clone(),
            case,
            ..Job::named(&benchmark.name, options)
        };
        let places = if benchmark.template.is_array() { file.items(&self.at) } else { vec![self.at.clone()] };
        for at in places.iter().filter(|at| !file.at(at).is_null()) {
            let mut object = manifest::object(file, at, self.fill(file.at(at), at, &values), options);
            if object.decides {
                let mut patch = crate::inject::Patch::of(&object.manifest);
                patch.add(&["metadata", "name"], name.clone().into());
                object.manifest = patch.document;
            } else if !object.manifest["metadata"]["name"].text().contains(&name)
                && object.manifest["kind"] != ""
            {
                let message = "each job gets its own of these, so its name needs ${{ job }}; what all share goes in a document of its own";
                file.mistake(&format!("{at}/metadata/name"), message);
            }
            job.objects.push(object);
        }
        if job.objects.iter().filter(|object| object.decides).count() != 1 && !benchmark.template.is_null() {
            file.mistake(&self.at, "the template must have exactly one job");
        }
        nodes::pin(&mut job);
        if benchmark.inside {
            job.measure_inside();
        }
        job.post = benchmark
            .post
            .clone()
            .map(|line| Post::Command(vec!["sh".into(), "-c".into(), line]))
            .or(job.post);

        let mut labels = whole.labels(benchmark.repeats.unwrap_or(1));
        job.title = labels
            .iter()
            .fold(benchmark.name.clone(), |title, (key, value)| format!("{title} {key}={value}"));
        labels.extend([(SERIES_LABEL.into(), self.series.clone()), (CASE_LABEL.into(), job.case.clone())]);
        labels.extend(benchmark.labels.clone());
        job.finish(Some(&benchmark.name), &labels, options)
    }

    fn fill(&self, template: &Value, at: &str, values: &Cell) -> Value {
        match template {
            Value::Array(items) => items
                .iter()
                .enumerate()
                .map(|(index, item)| self.fill(item, &child(at, index), values))
                .collect(),
            Value::Object(object) => object
                .iter()
                .map(|(key, item)| (key.clone(), self.fill(item, &child(at, key), values)))
                .collect(),
            Value::String(text) => {
                let mut filled = text.clone();
                for (whole, name) in placeholders(text) {
                    let value =
                        values.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str());
                    if let (None, Some((_, near))) =
                        (value, nearest(name, values.iter().map(|(known, _)| &**known)))
                    {
                        self.file
                            .mistake(at, format!("`{name}` is not in the matrix; the nearest is `{near}`"));
                    }
                    filled = filled.replace(whole, value.unwrap_or("1"));
                }
                // Where Kubernetes wants text, it is turned back.
                let is_alone =
                    placeholders(text).any(|(whole, _)| whole == text) && !at.contains("/metadata/");
                let typed = filled
                    .parse::<Value>()
                    .ok()
                    .filter(|typed| is_alone && (typed.is_i64() || typed.is_boolean()));
                typed.unwrap_or(filled.into())
            }
            other => other.clone(),
        }
    }
}
