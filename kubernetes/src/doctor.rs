//! Says what would be measured of a job's pods.

use crate::kinds::Lead;
use crate::registry::Registries;
use crate::{INJECT_LABEL, inject, manifests};
use anyhow::Result;
use serde_json::Value;
use trainmeter_agent::doctor::{Diagnosis, Severity};
use trainmeter_agent::redact::Secrets;
use trainmeter_model::text::plural;

pub async fn explain(target: &manifests::PodTemplate, registries: &Registries) -> Result<Vec<Diagnosis>> {
    let (template, place) = (&target.template, &target.place);
    let image = target.entrypoint(registries).await?;
    let (_, container) = inject::target(template, place.kind)?;
    let command = inject::job_command(template, place.kind, image.as_ref())?;
    let command = Secrets::of(&command, &Default::default()).command(&command);
    let pods = target.pods.map_or("a changing number of pods".into(), |pods| plural(pods as usize, "pod"));
    let of_all = place.agents.map_or(String::new(), |agents| format!(" of the run's {agents}"));
    let lead = match place.lead {
        Lead::None => String::new(),
        Lead::All => "; the run ends with them".into(),
        Lead::Rank(rank) => format!("; the run ends with rank {rank}"),
        Lead::Enough(count) => format!("; the run has succeeded once {count} of them have"),
    };
    let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let gpus = match inject::gpus_of(container) {
        Some(amount) => (Severity::Ok, format!("GPUs in each pod: {}", text(amount))),
        None if container["resources"]["claims"].is_array() => {
            (Severity::Ok, "the GPUs of its resource claims".into())
        }
        None => (Severity::Note, "it asks for no GPU, so only its output and its host are measured".into()),
    };
    let way = match template["metadata"]["labels"][INJECT_LABEL] == "true" {
        _ if inject::is_injected(template) => (Severity::Ok, "it is injected already".into()),
        true => (Severity::Ok, "it has the label for the webhook".into()),
        false => (
            Severity::Note,
            format!(
                "its pod template lacks the label {INJECT_LABEL}: \"true\", so only `trainmeter inject` would measure it"
            ),
        ),
    };
    let lines = [
        (Severity::Ok, format!("{pods}{of_all}, as {}{lead}", place.role)),
        (Severity::Ok, format!("the container {} runs: {}", text(&container["name"]), command.join(" "))),
        gpus,
        way,
    ];
    Ok(Vec::from_iter(lines.map(|(verdict, detail)| Diagnosis::new(&target.title, verdict, detail))))
}
