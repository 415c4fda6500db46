//! What a service with buckets must provide. object_store's client does the rest.

use crate::backend::Access;
use futures::future::BoxFuture;
use object_store::list::PaginatedListStore;
use object_store::{ObjectStore, RetryConfig};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub type Variables = BTreeMap<String, String>;

const ARCHIVE_PREFIX: &str = "TRAINMETER_TO_";

#[derive(Debug)]
pub struct Scheme {
    /// What stands before `://` in a store's address.
    pub name: &'static str,
    /// Where keys and endpoints go, for somebody who has put them in the address.
    pub settings_hint: &'static str,
    pub connect: fn(Connect<'_>) -> BoxFuture<'_, anyhow::Result<Client>>,
}

pub struct Connect<'a> {
    pub bucket: &'a str,
    pub access: Access,
    /// Whether the cloud's metadata service may be asked for credentials.
    pub instance_credentials: bool,
    /// Values that replace environment variables.
    pub variables: &'a [(&'a str, String)],
}

/// The variables that begin so, and for an archive also those that have `TRAINMETER_TO_` before that.
pub fn usual_and_own(
    all: impl Iterator<Item = (String, String)>,
    start: &str,
    is_archive: bool,
) -> [Variables; 2] {
    // A Secret made with `echo` ends in a newline.
    let all = Variables::from_iter(all.map(|(name, value)| (name, value.trim().to_owned())));
    let with_prefix = |prefix: &str| {
        let found = all
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix(prefix)?.to_owned(), value.clone())));
        Variables::from_iter(found.filter(|(name, _)| name.starts_with(start)))
    };
    [with_prefix(""), if is_archive { with_prefix(ARCHIVE_PREFIX) } else { Variables::new() }]
}

pub fn environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

/// object_store panics on a bad one.
pub fn is_endpoint(text: &str) -> bool {
    !text.contains(' ') && crate::http_url(text).is_some()
}

impl Connect<'_> {
    /// Those that begin so. An archive that has any of its own gets none of the usual ones.
    pub fn settings(&self, start: &str) -> Variables {
        let [usual, own] = usual_and_own(environment(), start, self.access == Access::Archive);
        let mut settings = if own.is_empty() { usual } else { own };
        settings.retain(|_, value| !value.is_empty());
        settings
    }

    /// A writer's failure should be told in seconds, since the agent's spool does the long waiting.
    pub fn retries(&self) -> RetryConfig {
        let max_retries = if self.access == Access::Write { 2 } else { 6 };
        RetryConfig { max_retries, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() }
    }
}

pub struct Client {
    pub objects: Arc<dyn ObjectStore>,
    /// The same client.
    pub pages: Arc<dyn PaginatedListStore>,
    /// Where the credentials come from, for messages.
    pub credentials: String,
}

impl Client {
    pub fn new(client: impl ObjectStore + PaginatedListStore, credentials: String) -> Self {
        let client = Arc::new(client);
        Self { objects: client.clone(), pages: client, credentials }
    }
}
