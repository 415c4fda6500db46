//! Sends runs to an MLflow server.

mod client;

pub use client::{Outage, URI_VARIABLE};

use crate::reader::View;
use anyhow::{Context, Result, ensure};
use client::{Client, variable};
use serde::Serialize;
use serde_json::{Value, json};
use trainmeter_model::Status;
use trainmeter_model::text::pretty_json;
use trainmeter_render::mlflow::{Content, IDENTITY_TAG};
use trainmeter_render::report;

const USUAL_EXPERIMENT: &str = "trainmeter";
const CHECKSUM_TAG: &str = "trainmeter.checksum";
/// MLflow takes 1,000 metrics or 100 of the others in a request, and a megabyte.
const BATCHES: [usize; 3] = [25, 25, 1000];
const NO_FILES: &str = "the report is not sent, since this experiment's artifacts do not go through the server; start that with --serve-artifacts, and use a new experiment";

pub struct Mlflow {
    client: Client,
    experiment: Experiment,
}

enum Experiment {
    Named(String),
    Numbered(String),
}

#[derive(Serialize)]
pub struct Exported {
    pub id: String,
    pub mlflow_run_id: String,
    pub url: String,
    pub warning: Option<&'static str>,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

/// Where files go, below the server's route for them.
fn served_path(artifact_uri: &Value) -> Option<String> {
    let uri = url::Url::parse(text(artifact_uri)).ok()?;
    let path = match uri.scheme() {
        "mlflow-artifacts" => uri.path(),
        _ => uri.path().split_once("/mlflow-artifacts/artifacts")?.1,
    };
    Some(path.trim_matches('/').into())
}

impl Mlflow {
    pub fn from_environment(experiment: Option<String>) -> Result<Self> {
        let experiment =
            match (experiment.or(variable("MLFLOW_EXPERIMENT_NAME")), variable("MLFLOW_EXPERIMENT_ID")) {
                (None, Some(number)) => Experiment::Numbered(number),
                (name, _) => Experiment::Named(name.unwrap_or(USUAL_EXPERIMENT.into())),
            };
        Ok(Self { client: Client::from_environment()?, experiment })
    }

    /// `None` for a name that is still free.
    async fn find_experiment(&self) -> Result<Option<Value>> {
        let client = &self.client;
        let found = match &self.experiment {
            Experiment::Named(name) => {
                client.get("experiments/get-by-name", &[("experiment_name", name)]).await?
            }
            Experiment::Numbered(number) => {
                Some((client.get("experiments/get", &[("experiment_id", number)]).await?).with_context(
                    || format!("{client} has no experiment {number}; check MLFLOW_EXPERIMENT_ID"),
                )?)
            }
        };
        let Some(found) = found.map(|mut answer| answer["experiment"].take()) else { return Ok(None) };
        ensure!(found.is_object(), "{client} does not answer as MLflow does; check {URI_VARIABLE}");
        let name = text(&found["name"]);
        ensure!(
            found["lifecycle_stage"] != "deleted",
            "the experiment {name} is deleted; restore it, or set MLFLOW_EXPERIMENT_NAME"
        );
        Ok(Some(found))
    }

    /// Changes nothing. It says how things stand, and what would not work.
    pub async fn check(&self) -> Result<(String, Option<&'static str>)> {
        let client = &self.client;
        Ok(match self.find_experiment().await? {
            Some(found) => (
                format!("{client} has the experiment {}", text(&found["name"])),
                served_path(&found["artifact_location"]).is_none().then_some(NO_FILES),
            ),
            None => (format!("{client} answers, and the first export makes the experiment"), None),
        })
    }

    async fn experiment_id(&self) -> Result<Value> {
        match (self.find_experiment().await?, &self.experiment) {
            (None, Experiment::Named(name)) => {
                match self.client.post("experiments/create", json!({"name": name})).await {
                    Ok(mut made) => Ok(made["experiment_id"].take()),
                    // Another replica may have made it meanwhile.
                    Err(error) => Ok(self.find_experiment().await?.ok_or(error)?["experiment_id"].take()),
                }
            }
            (found, _) => Ok(found.unwrap_or_default()["experiment_id"].take()),
        }
    }

    /// Those of this run, as their ids, their checksums and where their files go. The order is the same for all who ask.
    async fn copies(
        &self,
        experiment: &Value,
        identity: &str,
    ) -> Result<Vec<(String, String, Option<String>)>> {
        let asked = json!({"experiment_ids": [experiment], "filter": format!("tags.`{IDENTITY_TAG}` = '{identity}'")});
        let found = self.client.post("runs/search", asked).await?;
        let mut copies = Vec::from_iter(found["runs"].as_array().into_iter().flatten().map(|run| {
            let tag =
                run["data"]["tags"].as_array().into_iter().flatten().find(|tag| tag["key"] == CHECKSUM_TAG);
            let checksum = tag.map_or("", |tag| text(&tag["value"]));
            (text(&run["info"]["run_id"]).into(), checksum.into(), served_path(&run["info"]["artifact_uri"]))
        }));
        copies.sort();
        Ok(copies)
    }

    /// MLflow ignores what it has already, but cannot change a parameter or drop a point. So a run that has
    /// changed gets a new copy, and the old one is deleted when that is whole.
    pub async fn export(&self, View { result, details }: &View) -> Result<Exported> {
        ensure!(
            result.status != Status::Running,
            "{} is still running; export it when it has ended",
            result.id
        );
        let (client, content, experiment) =
            (&self.client, Content::of(result, details), self.experiment_id().await?);
        let checksum = format!(
            "{:.16}",
            trainmeter_store::sha256_of(
                json!([content.params, content.tags, content.metrics]).to_string().as_bytes()
            )
        );
        let mut copies = self.copies(&experiment, &content.identity).await?;
        if copies.iter().all(|(_, own, _)| *own != checksum) {
            let tags = json!([{"key": IDENTITY_TAG, "value": content.identity}, {"key": CHECKSUM_TAG, "value": checksum}]);
            let new = json!({"experiment_id": experiment, "run_name": result.id, "start_time": content.started_unix_ms, "tags": tags});
            client.post("runs/create", new).await?;
            copies = self.copies(&experiment, &content.identity).await?;
        }
        let (run_id, _, files) =
            copies.iter().find(|(_, own, _)| *own == checksum).context("MLflow has not kept the new run")?;
        let parts = [("params", &content.params), ("tags", &content.tags), ("metrics", &content.metrics)];
        for ((key, all), size) in parts.into_iter().zip(BATCHES) {
            for some in all.chunks(size) {
                client.post("runs/log-batch", json!({"run_id": run_id, key: some})).await?;
            }
        }
        if let Some(folder) = files {
            client.put_artifact(&format!("{folder}/report.html"), report::render(result, details)).await?;
            client.put_artifact(&format!("{folder}/result.json"), pretty_json(result)).await?;
        }
        client
            .post(
                "runs/update",
                json!({"run_id": run_id, "status": content.status, "end_time": content.ended_unix_ms}),
            )
            .await?;
        for (other, ..) in copies.iter().filter(|(other, ..)| other != run_id) {
            client.post("runs/delete", json!({"run_id": other})).await?;
        }
        Ok(Exported {
            id: result.id.clone(),
            mlflow_run_id: run_id.clone(),
            url: format!("{}/#/experiments/{}/runs/{run_id}", client.address(), text(&experiment)),
            warning: files.is_none().then_some(NO_FILES),
        })
    }
}
