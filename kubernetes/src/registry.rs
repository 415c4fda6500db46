//! Asks an image's registry how the image starts.

use crate::Json;
use crate::inject::Entrypoint;
use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use docker_credential::{CredentialRetrievalError as Missing, DockerCredential};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::ImageIndexEntry;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use serde_json::Value;
use std::time::Duration;

/// A user name and a password.
pub type Login = (String, String);

#[derive(clap::Args, Clone, Default)]
pub struct Registries {
    /// A registry that speaks plain HTTP, as HOST:PORT; may be repeated
    #[arg(long, value_name = "HOST")]
    insecure_registry: Vec<String>,
}

fn reference(image: &str) -> Result<Reference> {
    image.parse().map_err(|error| anyhow!("{image:?} is not an image's name: {error}"))
}

/// An image's entry point seldom differs between architectures.
fn any_linux(entries: &[ImageIndexEntry]) -> Option<String> {
    let platform = |entry: &ImageIndexEntry| {
        entry.platform.as_ref().map(|platform| (platform.os.to_string(), platform.architecture.to_string()))
    };
    let linux = entries.iter().filter(|entry| platform(entry).is_some_and(|(os, _)| os == "linux"));
    linux
        .min_by_key(|entry| platform(entry).is_none_or(|(_, architecture)| architecture != "amd64"))
        .map(|entry| entry.digest.clone())
}

impl Registries {
    /// Asks with the user's own logins.
    pub async fn look_up(&self, image: &str) -> Result<Entrypoint> {
        self.entrypoint(image, &own_logins(image)?, Duration::from_secs(20)).await
    }

    /// Tries each login, and then none.
    pub async fn entrypoint(&self, image: &str, logins: &[Login], deadline: Duration) -> Result<Entrypoint> {
        let reference = reference(image)?;
        let tries = async {
            let mut first_error = None;
            let logins =
                logins.iter().map(|(user, password)| RegistryAuth::Basic(user.clone(), password.clone()));
            for login in logins.chain([RegistryAuth::Anonymous]) {
                let protocol = ClientProtocol::HttpsExcept(self.insecure_registry.clone());
                let config = ClientConfig {
                    protocol,
                    platform_resolver: Some(Box::new(any_linux)),
                    ..ClientConfig::default()
                };
                match Client::try_from(config)?.pull_manifest_and_config(&reference, &login).await {
                    Ok((.., config)) => return Ok(serde_json::from_str::<Value>(&config)?),
                    Err(error) => drop(first_error.get_or_insert(plainly(error))),
                }
            }
            Err(first_error.unwrap_or_else(|| anyhow!("it was not asked")))
        };
        let config = tokio::time::timeout(deadline, tries)
            .await
            .unwrap_or_else(|_| Err(anyhow!("no answer within {deadline:?}")));
        let config = config.with_context(|| format!("cannot read {image} from its registry"))?;
        let words =
            |key: &str| config["config"][key].items().iter().map(|word| word.text().to_owned()).collect();
        Ok(Entrypoint { entrypoint: words("Entrypoint"), cmd: words("Cmd") })
    }
}

fn plainly(error: OciDistributionError) -> anyhow::Error {
    match error {
        OciDistributionError::UnauthorizedError { .. } | OciDistributionError::AuthenticationFailure(_) => {
            anyhow!("it wants a login, or has no such image")
        }
        error => anyhow!("{}", anyhow::Error::from(error).root_cause()),
    }
}

/// What `docker login` or `podman login` has stored, in a file or a credential helper.
fn own_logins(image: &str) -> Result<Vec<Login>> {
    let reference = reference(image)?;
    let mut logins = Vec::new();
    for host in [reference.resolve_registry(), reference.registry()] {
        for found in [docker_credential::get_credential(host), docker_credential::get_podman_credential(host)]
        {
            match found {
                Ok(DockerCredential::UsernamePassword(user, password)) => logins.push((user, password)),
                // Azure takes its refresh tokens as this user's password.
                Ok(DockerCredential::IdentityToken(token)) => {
                    logins.push(("00000000-0000-0000-0000-000000000000".into(), token))
                }
                Err(Missing::HelperCommunicationError) => trainmeter_agent::user::say(&format!(
                    "warning: the credential helper for {host} cannot be run"
                )),
                Err(_) => {}
            }
        }
    }
    logins.dedup();
    Ok(logins)
}

/// The logins for this image in a pull secret, as the kubelet matches them.
pub fn logins_in(secret: &Value, image: &str) -> Vec<Login> {
    let decoded = |text: &Value| BASE64_STANDARD.decode(text.text()).ok();
    let file = |key: &str| serde_json::from_slice::<Value>(&decoded(&secret["data"][key])?).ok();
    let entries = file(".dockerconfigjson")
        .map(|file| file["auths"].clone())
        .or_else(|| file(".dockercfg"))
        .unwrap_or_default();
    let Ok(reference) = reference(image) else {
        return Vec::new();
    };
    let is_for_it = |name: &str| {
        let name = name.rsplit("://").next().unwrap_or(name);
        let (host, path) = name.split_once('/').unwrap_or((name, ""));
        let fits = |actual: &str| {
            host == actual
                || host
                    .strip_prefix("*.")
                    .is_some_and(|rest| actual.split_once('.').is_some_and(|(_, own)| own == rest))
        };
        let path = if ["v1", "v2"].contains(&path.trim_end_matches('/')) { "" } else { path };
        (fits(reference.registry()) || fits(reference.resolve_registry()))
            && reference.repository().starts_with(path)
    };
    let login = |entry: &Value| {
        let joined =
            decoded(&entry["auth"]).and_then(|joined| String::from_utf8(joined).ok()).unwrap_or_default();
        let pair = joined.split_once(':').or(entry["username"].as_str().zip(entry["password"].as_str()));
        pair.map(|(user, password)| (user.to_owned(), password.to_owned()))
    };
    entries
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| is_for_it(name))
        .filter_map(|(_, entry)| login(entry))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let auths = json!({"auths": {
            "https://a.test/v2/": {"auth": BASE64_STANDARD.encode("a:p:w")},
            "*.b.test/team": {"username": "b", "password": "q"},
        }});
        let secret = json!({"data": {".dockerconfigjson": BASE64_STANDARD.encode(auths.to_string())}});
        assert_eq!(logins_in(&secret, "a.test/x:1"), [("a".into(), "p:w".into())]);
        assert_eq!(logins_in(&secret, "eu.b.test/team/x"), [("b".into(), "q".into())]);
        for other in ["a.test.evil.test/x", "a.test:5000/x", "eu.b.test/other/x", "b.test/team/x", "x"] {
            assert_eq!(logins_in(&secret, other), [], "{other}");
        }
    }
}
