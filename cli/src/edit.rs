//! `trainmeter edit`

use crate::read::print_in_full;
use crate::results::RunArgument;
use anyhow::{Context, Result, ensure};
use trainmeter_agent::job::options::{Labels, labels, name, positive};
use trainmeter_agent::redact::Secrets;
use trainmeter_model::{self as model, PRECISIONS};
use trainmeter_proto::{limits, names};

const LONGEST_NOTE: usize = 2000;

#[derive(clap::Args)]
pub struct Edit {
    /// Print the whole result
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    changes: Changes,
    #[command(flatten)]
    run: RunArgument,
}

#[derive(clap::Args)]
#[group(required = true)]
struct Changes {
    /// A new name; the id stays
    #[arg(long, value_parser = name)]
    name: Option<String>,
    /// Add a label, or change its value; may be repeated
    #[arg(long, value_name = "K=V", value_parser = labels)]
    label: Vec<Labels>,
    /// Remove a label; may be repeated
    #[arg(long, value_name = "K")]
    remove_label: Vec<String>,
    /// A few words about the run; an empty note removes it
    #[arg(long, value_name = "TEXT", value_parser = note)]
    note: Option<String>,
    /// Keep the run out of the baselines of `gate` and `compare`
    #[arg(long, conflicts_with = "include")]
    exclude: bool,
    /// Let it into them again
    #[arg(long)]
    include: bool,
    /// Samples in one step of the whole job
    #[arg(long, value_name = "N", value_parser = positive)]
    samples_per_step: Option<f64>,
    /// Tokens in one step of the whole job
    #[arg(long, value_name = "N", value_parser = positive)]
    tokens_per_step: Option<f64>,
    /// Floating-point operations for one token, forward and backward
    #[arg(long, value_name = "F", value_parser = positive)]
    flops_per_token: Option<f64>,
    /// The model's active parameters
    #[arg(long, value_name = "N", value_parser = positive)]
    parameters: Option<f64>,
    /// The number format that picks the GPU's peak
    #[arg(long, value_parser = PRECISIONS)]
    precision: Option<String>,
    /// The dense peak of one GPU
    #[arg(long, value_name = "TFLOPS", value_parser = positive)]
    peak_tflops: Option<f64>,
    /// How many GPUs did the work
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    gpus: Option<u32>,
}

fn note(text: &str) -> Result<String, String> {
    (text.chars().count() <= LONGEST_NOTE)
        .then(|| text.into())
        .ok_or(format!("a note has at most {LONGEST_NOTE} characters"))
}

impl Changes {
    fn into_edit(self, secrets: &Secrets) -> model::Edit {
        let set =
            self.label.iter().flatten().map(|(key, value)| (key.clone(), Some(secrets.by_name(key, value))));
        model::Edit {
            labels: self.remove_label.into_iter().map(|key| (key, None)).chain(set).collect(),
            name: self.name,
            note: self.note.map(|note| secrets.by_name("", &note)),
            excluded: (self.exclude || self.include).then_some(self.exclude),
            samples_per_step: self.samples_per_step,
            tokens_per_step: self.tokens_per_step,
            flops_per_token: self.flops_per_token,
            parameters: self.parameters,
            peak_tflops: self.peak_tflops,
            gpus: self.gpus,
            precision: self.precision,
        }
    }
}

impl Edit {
    pub async fn run(self) -> Result<()> {
        let (results, id) = self.run.in_its_store().await?;
        let (edit, mut labels) =
            (self.changes.into_edit(&Secrets::of_this_process()), results.show(&id).await?.labels);
        for (key, value) in &edit.labels {
            ensure!(labels.remove(key).is_some() || value.is_some(), "{id} has no label `{key}`");
        }
        limits::check_label_count(labels.len() + edit.labels.values().flatten().count())
            .map_err(anyhow::Error::msg)?;
        let edited =
            results.attach(&id, names::EDIT_FILE, serde_json::to_vec(&edit)?, &Default::default()).await;
        let edited = edited.with_context(|| format!("cannot edit {id}"))?;
        let is_for_mfu = edit.parameters.or(edit.flops_per_token).or(edit.peak_tflops).is_some();
        if let Some(reason) = edited.missing.get("efficiency.mfu").filter(|_| is_for_mfu) {
            trainmeter_agent::user::say(&format!("there is still no MFU: {reason}"));
        }
        print_in_full(&edited, &results.locate(&id), self.json)
    }
}
