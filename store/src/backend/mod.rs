//! Whole files in a directory or a bucket. No append, lock or compare-and-swap,
//! so that NFS serves as well as S3.

mod buckets;
mod directory;
mod draft;
mod errors;
mod large;
pub mod layout;
mod listings;
mod location;
mod modes;
mod readers;
mod transfer;

pub use errors::may_pass;
pub use errors::{Altered, is_full};
pub use large::Glance;
pub use listings::{Found, LANDMARKS_APART};
pub use location::Location;
pub use readers::Readers;
pub use transfer::OnBytes;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use directory::Directory;
use draft::Draft;
use errors::{io_error_kind, is_absent, plainly};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::prefix::PrefixStore;
use object_store::{Error, GetResult, ObjectStore, ObjectStoreExt, PutMode};
use std::fmt;
use std::io::{ErrorKind, Write};
use std::sync::Arc;
use trainmeter_proto::now_unix_ns;

const MOST_STALE_READS: usize = 8;
const LONGEST_TIMED_WRITE_NS: i64 = 1_500_000_000;

fn replace_tagged(draft: &Draft) -> Result<Option<String>> {
    draft.replace().map(|()| draft.file.metadata().ok().as_ref().map(directory::tag))
}

/// Azure has quotes around an ETag in its answer to a write, and none in a listing.
fn unquoted(tag: Option<String>) -> Option<String> {
    tag.map(|tag| tag.trim_matches('"').into())
}

#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    directory: Option<Directory>,
    location: Location,
    bucket: Option<Arc<buckets::Client>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    /// Creates a directory that is not there.
    Write,
    /// The same, for the second store of a command, which may have settings of its own.
    Archive,
}

impl Store {
    pub async fn open(location: &Location, instance_credentials: bool, access: Access) -> Result<Self> {
        Self::open_with(location, instance_credentials, access, &[]).await
    }

    /// `variables` replace those of the environment.
    pub async fn open_with(
        location: &Location,
        instance_credentials: bool,
        access: Access,
        variables: &[(&str, String)],
    ) -> Result<Self> {
        let opened = async {
            let (objects, directory, bucket): (Arc<dyn ObjectStore>, _, _) = match location.clone() {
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
                    (Arc::new(files), Some(directory), None)
                }
                Location::Bucket { scheme, bucket, prefix } => {
                    let client = (scheme.connect)(buckets::Connect {
                        bucket: &bucket,
                        access,
                        instance_credentials,
                        variables,
                    })
                    .await?;
                    (Arc::new(PrefixStore::new(client.objects.clone(), prefix)), None, Some(client.into()))
                }
            };
            anyhow::Ok(Self { objects, directory, location: location.clone(), bucket })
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

    pub fn is_bucket(&self) -> bool {
        self.directory.is_none()
    }

    /// Whether an error is about one file and will recur. In a bucket, most errors are the network's instead.
    pub fn is_lasting(&self, error: &anyhow::Error) -> bool {
        self.directory.is_some() || error.is::<errors::Withheld>()
    }

    /// Tries everything that a collector will do.
    ///
    /// It returns by how many nanoseconds the store's clock is ahead of ours, if the store was quick enough to tell.
    pub async fn check_writable(&self) -> Result<Option<i64>> {
        let path = format!("{}/{}", layout::WRITE_CHECKS, crate::random_word(12));
        let checked = async {
            let began_ns = now_unix_ns();
            self.put(&path, Bytes::new()).await?;
            let took_ns =
                Some(now_unix_ns() - began_ns).filter(|ns| (0..LONGEST_TIMED_WRITE_NS).contains(ns));
            // A link to a name that exists fails as it should even where there are no links.
            let other = format!("{path}-new");
            let (first, second) =
                (self.create(&other, Bytes::new()).await, self.create(&path, Bytes::new()).await);
            let modified_ns = async |file: GetResult| Ok(file.meta.last_modified.timestamp_nanos_opt());
            let listed = self.files(layout::WRITE_CHECKS).await.and(self.read(&path, modified_ns).await);
            self.delete(&path).await.and(self.delete(&other).await)?;
            let created = match first.and(second) {
                Err(error) if self.directory.is_none() && !may_pass(&error) => {
                    return Err(error.context("it cannot write a file only if that is new"));
                }
                created => created?,
            };
            ensure!(!created, "it ignores If-None-Match, so two agents could not agree on a run");
            Ok(listed?
                .flatten()
                .zip(took_ns)
                .map(|(modified_ns, took_ns)| modified_ns - began_ns - took_ns / 2))
        };
        checked.await.with_context(|| format!("cannot write to the store {self}{}", self.with_credentials()))
    }

    /// Such as ` with access keys`, or nothing for a directory.
    pub fn with_credentials(&self) -> String {
        self.bucket.as_ref().map_or(String::new(), |bucket| format!(" with {}", bucket.credentials))
    }

    /// Where a person finds this path.
    pub fn locate(&self, path: &str) -> String {
        format!("{}/{path}", self.location.to_string().trim_end_matches('/'))
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.read(path, GetResult::bytes).await
    }

    async fn read<T, F>(&self, path: &str, take: impl Fn(GetResult) -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<T, Error>>,
    {
        for _ in 0..MOST_STALE_READS {
            let key = self.fresh(path).await?;
            match async { take(self.objects.get(&key).await?).await }.await {
                // Another NFS client has replaced or removed it under us.
                Err(error) if io_error_kind(&error) == Some(ErrorKind::StaleNetworkFileHandle) => {}
                Err(error) if is_absent(&error) => return Ok(None),
                found => return found.map(Some).map_err(plainly),
            }
        }
        anyhow::bail!("{path} keeps changing")
    }

    /// As `get`, for a file that may be another user's own. One that is closed to us counts as absent.
    pub async fn get_if_open(&self, path: &str) -> Result<Option<Bytes>> {
        let is_closed = |directory: &Directory, path: &str| {
            std::fs::File::open(directory.root.join(path))
                .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
        };
        if self.in_directory(path, is_closed).await? == Some(true) { Ok(None) } else { self.get(path).await }
    }

    /// Refuses a larger file without reading it.
    pub async fn get_at_most(&self, path: &str, limit_bytes: usize) -> Result<Option<Bytes>> {
        ensure!(
            self.size(path).await? <= Some(limit_bytes as u64),
            "it is larger than {} MiB",
            limit_bytes >> 20
        );
        self.get(path).await
    }

    pub async fn size(&self, path: &str) -> Result<Option<u64>> {
        match self.objects.head(&self.fresh(path).await?).await {
            Err(error) if is_absent(&error) => Ok(None),
            found => found.map(|file| Some(file.size)).map_err(plainly),
        }
    }

    pub async fn exists(&self, path: &str) -> Result<bool> {
        Ok(self.size(path).await?.is_some())
    }

    /// `None` for a bucket.
    async fn write_in_directory<T: Send + 'static>(
        &self,
        key: &Key,
        content: Bytes,
        place: fn(&Draft) -> Result<T>,
    ) -> Result<Option<T>> {
        let write = move |directory: &Directory, path: &str| {
            let mut draft = directory.draft(path, None)?;
            draft.file.write_all(&content)?;
            place(&draft)
        };
        self.in_directory(key.as_ref(), write).await?.transpose()
    }

    /// Readers see the old file or the new one, whole.
    pub async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.put_tagged(path, content).await.map(drop)
    }

    /// Like `put`. It returns the file's tag, by which a listing shows that it is still ours.
    pub async fn put_tagged(&self, path: &str, content: Bytes) -> Result<Option<String>> {
        let key = Key::parse(path)?;
        match self.write_in_directory(&key, content.clone(), replace_tagged).await? {
            Some(tag) => Ok(tag),
            None => {
                self.objects.put(&key, content.into()).await.map(|put| unquoted(put.e_tag)).map_err(plainly)
            }
        }
    }

    /// `None` where there is no limit that we can see.
    pub async fn free_bytes(&self) -> Option<u64> {
        self.in_directory("", |directory, _| directory.free_bytes()).await.ok()??
    }

    /// If this is a directory that we have just made, it lets in no more people than `source` does.
    pub async fn guard_like(&self, source: &Self) -> Result<()> {
        let source = source.directory.clone();
        self.in_directory("", move |directory, _| directory.guard_like(source.as_ref()))
            .await?
            .transpose()?;
        Ok(())
    }

    /// Returns false, and changes nothing, if the file is already there.
    pub async fn create(&self, path: &str, content: Bytes) -> Result<bool> {
        let key = Key::parse(path)?;
        if let Some(is_new) = self.write_in_directory(&key, content.clone(), Draft::create).await? {
            return Ok(is_new);
        }
        match self.objects.put_opts(&key, content.into(), PutMode::Create.into()).await {
            Err(Error::AlreadyExists { .. }) => Ok(false),
            created => created.map(|_| true).map_err(plainly),
        }
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        match self.objects.delete(&self.fresh(path).await?).await {
            Err(error) if is_absent(&error) => Ok(()),
            deleted => deleted.map_err(plainly),
        }
    }

    /// On S3 and Azure, one request deletes hundreds.
    pub async fn delete_all(&self, paths: Vec<String>) -> Result<()> {
        if self.directory.is_none() {
            let keys = paths.iter().map(Key::parse).collect::<Result<Vec<_>, _>>()?;
            let deleted = self.objects.delete_stream(stream::iter(keys).map(Ok).boxed());
            let deleted =
                deleted.filter(|outcome| std::future::ready(!outcome.as_ref().is_err_and(is_absent)));
            return deleted.try_for_each(async |_| Ok(())).await.map_err(plainly);
        }
        for path in paths {
            self.delete(&path).await?;
        }
        Ok(())
    }

    /// After a run's result has been written or removed. In a directory, the file's own time tells.
    pub async fn stamp(&self, id: &str, is_there: bool) -> Result<()> {
        let path = format!("{}/{id}", layout::STAMPS);
        match is_there {
            _ if self.directory.is_some() => Ok(()),
            true => self.put(&path, crate::random_word(12).into()).await,
            false => self.delete(&path).await,
        }
    }

    pub async fn remove_if_empty(&self, folder: &str) -> Result<()> {
        self.in_directory(folder, |directory, folder| std::fs::remove_dir(directory.root.join(folder)))
            .await
            .map(drop)
    }

    /// After a folder's files have been deleted. Returns whether anything is left of it.
    pub async fn tidy(&self, folder: &str, is_ours: impl Fn(&str) -> bool + Send + 'static) -> Result<bool> {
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
