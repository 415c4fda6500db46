//! What a service with buckets must provide. object_store's client does the rest.

use crate::backend::Access;
use futures::future::BoxFuture;
use object_store::ObjectStore;
use object_store::list::PaginatedListStore;
use std::sync::Arc;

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
