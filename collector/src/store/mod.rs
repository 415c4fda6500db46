//! Whole files in a directory or a bucket. No append, lock or compare-and-swap,
//! so that NFS serves as well as S3.

pub(crate) mod layout;
mod location;
mod s3;

pub use location::Location;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::prefix::PrefixStore;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    location: Location,
    /// For S3, where the credentials come from.
    pub credentials: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    /// Creates a directory that is not there.
    Write,
}

/// object_store's errors repeat themselves at each level and bury the cause.
fn plainly(error: Error) -> anyhow::Error {
    let whole = error.to_string();
    let element = |name: &str| whole.split_once(&format!("<{name}>"))?.1.split('<').next();
    if let (Some(code), Some(message)) = (element("Code"), element("Message")) {
        return anyhow!("{code}: {message}");
    }
    let first: &dyn std::error::Error = &error;
    let root = std::iter::successors(Some(first), |error| error.source()).last().unwrap_or(first);
    let address = whole.split(' ').find_map(|word| url::Url::parse(word).ok().filter(url::Url::has_host));
    match address {
        Some(url) => anyhow!("{}: {root}", url.origin().ascii_serialization()),
        None => anyhow!("{root}"),
    }
}

fn is_absent(error: &Error) -> bool {
    let first: &dyn std::error::Error = error;
    let mut causes = std::iter::successors(Some(first), |error| error.source());
    let under_a_file = |cause: &(dyn std::error::Error + 'static)| {
        cause
            .downcast_ref::<std::io::Error>()
            .is_some_and(|cause| cause.kind() == std::io::ErrorKind::NotADirectory)
    };
    matches!(error, Error::NotFound { .. }) || causes.any(under_a_file)
}

fn open_directory(path: PathBuf, access: Access) -> Result<LocalFileSystem> {
    if access == Access::Write && !path.exists() {
        std::fs::create_dir_all(&path)?;
    }
    ensure!(std::fs::metadata(&path)?.is_dir(), "it is not a directory");
    Ok(LocalFileSystem::new_with_prefix(path).map_err(plainly)?.with_fsync(true))
}

impl Store {
    pub async fn open(location: &Location, instance_credentials: bool, access: Access) -> Result<Self> {
        let opened = async {
            let (objects, credentials): (Arc<dyn ObjectStore>, _) = match location.clone() {
                // A network file system may hang.
                Location::Directory(path) => (
                    Arc::new(tokio::task::spawn_blocking(move || open_directory(path, access)).await??),
                    None,
                ),
                Location::S3 { bucket, prefix } => {
                    let (client, credentials) = s3::connect(&bucket, instance_credentials)?;
                    (Arc::new(PrefixStore::new(client, prefix)), Some(credentials))
                }
            };
            anyhow::Ok(Self { objects, location: location.clone(), credentials })
        };
        opened.await.with_context(|| format!("cannot open the store {location}"))
    }

    /// Tries everything that a collector will do.
    pub async fn check_writable(&self) -> Result<()> {
        let path = format!("{}/{}", layout::WRITE_CHECKS, crate::random_word(12));
        let checked = async {
            self.put(&path, Bytes::new()).await?;
            let second = self.create(&path, Bytes::new()).await;
            let listed = self.files(layout::WRITE_CHECKS).await.and(self.get(&path).await);
            self.delete(&path).await?;
            let created = second.context(
                "it cannot create a file only if it is new, which in a directory needs hard links",
            )?;
            ensure!(!created, "it ignores If-None-Match, so two agents could not agree on a run");
            listed.map(drop)
        };
        let with = self.credentials.map_or(String::new(), |credentials| format!(" with {credentials}"));
        checked.await.with_context(|| format!("cannot write to the store {self}{with}"))
    }

    /// Where a person finds this path.
    pub fn locate(&self, path: &str) -> String {
        format!("{}/{path}", self.location.to_string().trim_end_matches('/'))
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        match self.objects.get(&Key::parse(path)?).await {
            Err(error) if is_absent(&error) => Ok(None),
            found => Ok(Some(found.map_err(plainly)?.bytes().await.map_err(plainly)?)),
        }
    }

    pub(crate) async fn exists(&self, path: &str) -> Result<bool> {
        match self.objects.head(&Key::parse(path)?).await {
            Err(error) if is_absent(&error) => Ok(false),
            found => found.map(|_| true).map_err(plainly),
        }
    }

    /// Without holding the file in memory.
    pub(crate) async fn sha256(&self, path: &str) -> Result<String> {
        let mut chunks = self.objects.get(&Key::parse(path)?).await.map_err(plainly)?.into_stream();
        let mut hasher = Sha256::new();
        while let Some(chunk) = chunks.try_next().await.map_err(plainly)? {
            hasher.update(&chunk);
        }
        Ok(crate::sha256_hex(hasher))
    }

    /// Readers see the old file or the new one, whole.
    pub(crate) async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.objects.put(&Key::parse(path)?, content.into()).await.map(drop).map_err(plainly)
    }

    /// Returns false, and changes nothing, if the file is already there.
    pub(crate) async fn create(&self, path: &str, content: Bytes) -> Result<bool> {
        match self.objects.put_opts(&Key::parse(path)?, content.into(), PutMode::Create.into()).await {
            Err(Error::AlreadyExists { .. }) => Ok(false),
            created => created.map(|_| true).map_err(plainly),
        }
    }

    pub(crate) async fn delete(&self, path: &str) -> Result<()> {
        match self.objects.delete(&Key::parse(path)?).await {
            Err(error) if is_absent(&error) => Ok(()),
            deleted => deleted.map_err(plainly),
        }
    }

    /// Every file below `folder`, by its path from there, in order, and its size.
    pub(crate) async fn sizes(&self, folder: &str) -> Result<BTreeMap<String, u64>> {
        let listed = self.objects.list(Some(&Key::parse(folder)?));
        let relative = |path: &str| path.get(folder.len() + 1..).unwrap_or("").to_owned();
        listed
            .map_ok(|file| (relative(file.location.as_ref()), file.size))
            .try_collect()
            .await
            .map_err(plainly)
    }

    pub(crate) async fn files(&self, folder: &str) -> Result<Vec<String>> {
        Ok(self.sizes(folder).await?.into_keys().collect())
    }

    /// The names of the folders at the top, in order.
    pub(crate) async fn folders(&self) -> Result<Vec<String>> {
        let listed = self.objects.list_with_delimiter(None).await.map_err(plainly)?;
        let mut folders: Vec<String> = listed.common_prefixes.into_iter().map(String::from).collect();
        folders.sort();
        Ok(folders)
    }
}

impl fmt::Display for Store {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.location.fmt(formatter)
    }
}
