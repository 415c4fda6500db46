//! Reads a run's `result.json`, and tells ours from other people's, from newer ones and from damaged ones.

use crate::backend::{Store, layout};
use anyhow::{Context, Result};
use trainmeter_model::{RunResult, SCHEMA_VERSION};
use trainmeter_proto::{json, names};

pub enum Stored {
    Ours(Box<RunResult>),
    /// A result with no `schema_version`, which trainmeter did not write.
    Foreign,
    /// A result from a later version, with what to tell the user.
    Newer(String),
    Damaged(String),
}

/// Whether it is one that this version wrote, without building it all in memory.
pub fn is_plainly_ours(file: &[u8]) -> bool {
    #[derive(serde::Deserialize)]
    struct Signs {
        schema_version: u32,
        completeness: Option<serde::de::IgnoredAny>,
    }
    serde_json::from_slice(file)
        .is_ok_and(|signs: Signs| signs.schema_version == SCHEMA_VERSION && signs.completeness.is_some())
}

/// Whether it begins to the byte as this version's result of this run does.
pub fn opens_as_ours(file: &[u8], id: &str) -> bool {
    file.starts_with(
        format!("{{\n  \"schema_version\": {SCHEMA_VERSION},\n  \"id\": \"{id}\",\n  \"name\": ").as_bytes(),
    )
}

pub fn classify(file: &[u8]) -> Stored {
    if is_plainly_ours(file)
        && let Ok(result) = serde_json::from_slice(file)
    {
        return Stored::Ours(result);
    }
    let object = json::object(file).unwrap_or_default();
    match object.get("schema_version").map(serde_json::Value::as_u64) {
        // What is left of one of ours after a fault of the disk.
        None if file.starts_with(b"{\n  \"schema_version\"") => Stored::Damaged("it is cut short".into()),
        None | Some(None) => Stored::Foreign,
        Some(Some(version)) if version > SCHEMA_VERSION.into() => Stored::Newer(format!(
            "its result has schema version {version} and this trainmeter reads up to {SCHEMA_VERSION}; upgrade trainmeter"
        )),
        Some(Some(_)) if !object.contains_key("completeness") => Stored::Foreign,
        Some(Some(_)) => match serde_json::from_value(object.into()) {
            Ok(result) => Stored::Ours(result),
            Err(error) => Stored::Damaged(error.to_string()),
        },
    }
}

/// The result file of a run, which is beside the usual one if that is foreign.
pub async fn stored(store: &Store, id: &str) -> Result<Option<Stored>> {
    let read = async |path: &str| {
        Ok::<_, anyhow::Error>(store.get(&format!("{id}/{path}")).await?.map(|file| classify(&file)))
    };
    Ok(match read(layout::RESULT).await? {
        Some(Stored::Foreign) => {
            read(&layout::beside_foreign(layout::RESULT)).await?.or(Some(Stored::Foreign))
        }
        usual => usual,
    })
}

pub async fn run_folders(store: &Store, landmarks: &[String]) -> Result<Vec<String>> {
    let mut folders =
        store.folders_in("", landmarks).await.with_context(|| format!("cannot read the store {store}"))?;
    folders.retain(|folder| names::check_run_id(folder).is_ok());
    Ok(folders)
}
