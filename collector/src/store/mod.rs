//! Whole files in a directory or a bucket. No append, lock or compare-and-swap,
//! so that NFS serves as well as S3.

mod directory;
pub(crate) mod layout;
mod location;
mod s3;
mod transfer;

pub use location::Location;
pub use transfer::Progress;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use directory::Directory;
use futures::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::prefix::PrefixStore;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode};
use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::sync::Arc;

const MOST_STALE_READS: usize = 8;

#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    directory: Option<Directory>,
    location: Location,
    /// For S3, where the credentials come from.
    credentials: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    /// Creates a directory that is not there.
    Write,
    /// The same, for the second store of a command, which may have S3 settings of its own.
    Archive,
}

/// A file's content is not what it should be.
#[derive(Debug)]
pub(crate) struct Altered;

impl fmt::Display for Altered {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("it changed while it was read")
    }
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
    let advice = if root.to_string().contains("UnknownIssuer") {
        "; AWS_CA_BUNDLE names a private authority"
    } else {
        ""
    };
    match address {
        Some(url) => anyhow!("{}: {root}{advice}", url.origin().ascii_serialization()),
        None => anyhow!("{root}"),
    }
}

fn io_error_kind(error: &Error) -> Option<ErrorKind> {
    let first: &dyn std::error::Error = error;
    let mut causes = std::iter::successors(Some(first), |error| error.source());
    causes.find_map(|cause| cause.downcast_ref().map(std::io::Error::kind))
}

fn is_absent(error: &Error) -> bool {
    matches!(error, Error::NotFound { .. })
        || io_error_kind(error).is_some_and(|kind| directory::is_absent(&kind.into()))
}

impl Store {
    pub async fn open(location: &Location, instance_credentials: bool, access: Access) -> Result<Self> {
        Self::open_with(location, instance_credentials, access, &[]).await
    }

    /// `s3` replaces `AWS_*` variables.
    pub async fn open_with(
        location: &Location,
        instance_credentials: bool,
        access: Access,
        s3: &[(&str, String)],
    ) -> Result<Self> {
        let opened = async {
            let (objects, directory, credentials): (Arc<dyn ObjectStore>, _, _) = match location.clone() {
                Location::Directory(path) => {
                    // A network file system may hang.
                    let open = move || {
                        let directory = Directory::open(&path, access != Access::Read)?;
                        anyhow::Ok((
                            LocalFileSystem::new_with_prefix(&directory.root).map_err(plainly)?,
                            directory,
                        ))
                    };
                    let (files, directory) = tokio::task::spawn_blocking(open).await??;
                    (Arc::new(files.with_fsync(true)), Some(directory), None)
                }
                Location::S3 { bucket, prefix } => {
                    let (client, credentials) =
                        s3::connect(&bucket, instance_credentials, access == Access::Archive, s3)?;
                    (Arc::new(PrefixStore::new(client, prefix)), None, Some(credentials))
                }
            };
            anyhow::Ok(Self { objects, directory, location: location.clone(), credentials })
        };
        opened.await.with_context(|| format!("cannot open the store {location}"))
    }

    /// `None` for a bucket.
    async fn in_directory<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&Directory, &str) -> T + Send + 'static,
    ) -> Result<Option<T>> {
        let Some((directory, path)) = self.directory.clone().zip(Some(path.to_owned())) else {
            return Ok(None);
        };
        Ok(Some(tokio::task::spawn_blocking(move || work(&directory, &path)).await?))
    }

    /// The path as a key, with what other NFS clients have done to it brought into view.
    async fn fresh(&self, path: &str) -> Result<Key> {
        let key = Key::parse(path)?;
        if self.directory.as_ref().is_some_and(|directory| directory.is_nfs) {
            self.in_directory(path, Directory::refresh).await?;
        }
        Ok(key)
    }

    /// A directory's errors are those of one file. A bucket's may be the network's.
    pub(crate) fn is_lasting(&self, error: &anyhow::Error) -> bool {
        self.directory.is_some()
            || ["AccessDenied", "InvalidObjectState", "KMS"]
                .iter()
                .any(|code| error.to_string().starts_with(code))
    }

    /// Tries everything that a collector will do.
    pub async fn check_writable(&self) -> Result<()> {
        let path = format!("{}/{}", layout::WRITE_CHECKS, crate::random_word(12));
        let checked = async {
            let is_directory = self.directory.is_some();
            let unfit = |what: &str| match is_directory {
                true => format!(
                    "its file system cannot {what}; if it is a mounted bucket, name the bucket as s3://BUCKET/PREFIX"
                ),
                false => "it cannot write a file only if that is new".into(),
            };
            let written = self.objects.put(&Key::parse(&path)?, Default::default()).await;
            match written.map_err(|error| (error.to_string().contains("Unable to rename"), plainly(error))) {
                Err((true, error)) => return Err(error.context(unfit("rename files"))),
                written => written.map_err(|(_, error)| error)?,
            };
            // A link to a name that exists fails as it should even where there are no links.
            let other = format!("{path}-new");
            let (first, second) =
                (self.create(&other, Bytes::new()).await, self.create(&path, Bytes::new()).await);
            let listed = self.files(layout::WRITE_CHECKS).await.and(self.get(&path).await);
            self.delete(&path).await.and(self.delete(&other).await)?;
            let created = first.and(second).with_context(|| unfit("make hard links"))?;
            ensure!(!created, "it ignores If-None-Match, so two agents could not agree on a run");
            listed.map(drop)
        };
        checked.await.with_context(|| format!("cannot write to the store {self}{}", self.with_credentials()))
    }

    /// Such as ` with access keys`, or nothing for a directory.
    pub fn with_credentials(&self) -> String {
        self.credentials.map_or(String::new(), |credentials| format!(" with {credentials}"))
    }

    /// Where a person finds this path.
    pub fn locate(&self, path: &str) -> String {
        format!("{}/{path}", self.location.to_string().trim_end_matches('/'))
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        for _ in 0..MOST_STALE_READS {
            let key = self.fresh(path).await?;
            match async { self.objects.get(&key).await?.bytes().await }.await {
                // Another NFS client has replaced or removed it under us.
                Err(error) if io_error_kind(&error) == Some(ErrorKind::StaleNetworkFileHandle) => {}
                Err(error) if is_absent(&error) => return Ok(None),
                found => return found.map(Some).map_err(plainly),
            }
        }
        anyhow::bail!("{path} keeps changing")
    }

    pub(crate) async fn size(&self, path: &str) -> Result<Option<u64>> {
        match self.objects.head(&self.fresh(path).await?).await {
            Err(error) if is_absent(&error) => Ok(None),
            found => found.map(|file| Some(file.size)).map_err(plainly),
        }
    }

    pub(crate) async fn exists(&self, path: &str) -> Result<bool> {
        Ok(self.size(path).await?.is_some())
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
        match self.objects.delete(&self.fresh(path).await?).await {
            Err(error) if is_absent(&error) => Ok(()),
            deleted => deleted.map_err(plainly),
        }
    }

    /// Every file below `folder`, by its path from there, in order, and its size.
    pub async fn sizes(&self, folder: &str) -> Result<BTreeMap<String, u64>> {
        if let Some(sizes) = self.in_directory(folder, Directory::sizes).await? {
            return sizes;
        }
        let listed = self.objects.list(Some(&Key::parse(folder)?));
        let relative =
            |path: &str| path.get(folder.len() + usize::from(!folder.is_empty())..).unwrap_or("").to_owned();
        listed
            .map_ok(|file| (relative(file.location.as_ref()), file.size))
            .try_collect()
            .await
            .map_err(plainly)
    }

    pub(crate) async fn files(&self, folder: &str) -> Result<Vec<String>> {
        Ok(self.sizes(folder).await?.into_keys().collect())
    }

    /// The names of the folders in one, in order.
    pub async fn folders_in(&self, folder: &str) -> Result<Vec<String>> {
        let mut folders = match self.in_directory(folder, Directory::folders).await? {
            Some(folders) => folders?,
            None => {
                let listed =
                    self.objects.list_with_delimiter(Some(&Key::parse(folder)?)).await.map_err(plainly)?;
                listed.common_prefixes.iter().filter_map(|path| path.filename().map(str::to_owned)).collect()
            }
        };
        folders.sort();
        Ok(folders)
    }

    /// For each of these runs, which are in order, something that changes whenever its result does.
    pub(crate) async fn stamps(&self, ids: &[String]) -> Result<Vec<String>> {
        let owned = ids.to_vec();
        let of_each =
            move |directory: &Directory, _: &str| owned.into_iter().map(|id| directory.stamp(&id)).collect();
        if let Some(stamps) = self.in_directory("", of_each).await? {
            return Ok(stamps);
        }
        let mut listed = self.objects.list(Some(&Key::parse(layout::STAMPS)?));
        let mut stamps = vec![String::new(); ids.len()];
        while let Some(file) = listed.try_next().await.map_err(plainly)? {
            if let Ok(place) =
                ids.binary_search_by(|id| id.as_str().cmp(file.location.filename().unwrap_or("")))
            {
                stamps[place] = format!("{} {}", file.e_tag.unwrap_or_default(), file.last_modified);
            }
        }
        Ok(stamps)
    }

    /// After a run's result has been written or removed. In a directory, the file's own time tells.
    pub(crate) async fn stamp(&self, id: &str, is_there: bool) -> Result<()> {
        let path = format!("{}/{id}", layout::STAMPS);
        match is_there {
            _ if self.directory.is_some() => Ok(()),
            true => self.put(&path, crate::random_word(12).into()).await,
            false => self.delete(&path).await,
        }
    }

    /// After a folder's files have been deleted. Returns whether anything is left of it.
    pub(crate) async fn tidy(
        &self,
        folder: &str,
        is_ours: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<bool> {
        match self.in_directory(folder, |directory, folder| directory.tidy(folder, is_ours)).await? {
            Some(is_left) => Ok(is_left),
            None => Ok(!self.sizes(folder).await?.is_empty()),
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.location.fmt(formatter)
    }
}
