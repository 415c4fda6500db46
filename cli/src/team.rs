//! `trainmeter.toml`, which holds the store and the labels of a project or a person.

use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use trainmeter_proto::{limits, text};
use trainmeter_store::backend::Location;

const FILE: &str = "trainmeter.toml";

#[derive(Default)]
pub struct TeamSettings {
    store: Option<Location>,
    pub labels: Vec<(String, String)>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    store: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, toml::Value>,
}

/// In a folder like /tmp, anybody could leave a file that sends results to them.
fn is_trusted(path: &Path) -> bool {
    let is_open = path
        .parent()
        .and_then(|folder| folder.metadata().ok())
        .is_some_and(|folder| folder.mode() & 0o002 != 0);
    let is_ours =
        path.symlink_metadata().is_ok_and(|file| [0, nix::unistd::geteuid().as_raw()].contains(&file.uid()));
    path.is_file() && (is_ours || !is_open)
}

/// The home folder's, and then the nearest in or above the working directory.
fn files() -> impl Iterator<Item = PathBuf> {
    let here = std::env::current_dir().unwrap_or_default();
    let project = here.ancestors().map(|folder| folder.join(FILE)).find(|path| is_trusted(path));
    let home = std::env::home_dir()
        .map(|home| home.join(FILE))
        .filter(|path| is_trusted(path) && Some(path) != project.as_ref());
    home.into_iter().chain(project)
}

impl TeamSettings {
    pub fn read() -> Result<Self> {
        let mut settings = Self::default();
        for path in files() {
            settings.add(&path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(settings)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let written: Written = toml::from_str(&text::read_settings(path)?)?;
        if let Some(store) = written.store {
            self.store = Some(match store.parse().map_err(anyhow::Error::msg).context("`store`")? {
                Location::Directory(folder) => Location::Directory(path.with_file_name("").join(folder)),
                bucket => bucket,
            });
        }
        for (key, value) in written.labels {
            let value = match value {
                toml::Value::String(text) => text,
                toml::Value::Integer(number) => number.to_string(),
                toml::Value::Boolean(truth) => truth.to_string(),
                _ => anyhow::bail!("the label `{key}` must be text; put its value in quotes"),
            };
            limits::check_name(&key).and(limits::check_name(&value)).map_err(anyhow::Error::msg)?;
            self.labels.push((key, value));
        }
        Ok(())
    }

    /// Makes the store the default wherever `TRAINMETER_STORE` would be.
    pub fn as_defaults(&self, command: clap::Command) -> clap::Command {
        let Some(store) = &self.store else { return command };
        let store = &*store.to_string().leak();
        let is_the_store = |flag: &clap::Arg| flag.get_env().is_some_and(|name| name == "TRAINMETER_STORE");
        command.mut_subcommands(|own| {
            own.mut_args(|flag| if is_the_store(&flag) { flag.default_value(store) } else { flag })
        })
    }
}
