//! The ways to list a store.

use super::directory::Directory;
use super::errors::plainly;
use super::{Location, Store, layout};
use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ListResult;
use object_store::list::PaginatedListOptions;
use object_store::path::Path as Key;
use std::collections::BTreeMap;

/// On NFS each stamp is a round trip.
const THREADS_FOR_STAMPS: usize = 16;
const LISTINGS_AT_ONCE: usize = 128;
/// Somewhat less than a page, so that one page holds a stretch with the runs that have come since.
pub const LANDMARKS_APART: usize = 900;

/// What a listing says of a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub size_bytes: u64,
    pub modified_unix_s: f64,
    /// In a bucket, its ETag.
    pub tag: Option<String>,
}

impl Store {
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

    /// The files that are directly in a folder, and when each was written.
    pub async fn modified_unix_s(&self, folder: &str) -> Result<BTreeMap<String, f64>> {
        let (parent, name) = folder.rsplit_once('/').unwrap_or(("", folder));
        let found = self.between(parent, &format!("{name}/!"), &format!("{name}/~")).await?.into_iter();
        Ok(found.map(|(path, file)| (path[name.len() + 1..].to_owned(), file.modified_unix_s)).collect())
    }

    pub async fn files(&self, folder: &str) -> Result<Vec<String>> {
        Ok(self.sizes(folder).await?.into_keys().collect())
    }

    /// What is directly in a bucket's folder. A bucket gives a thousand names for each request, and those only
    /// in turn, so the stretches between `landmarks` are listed side by side.
    async fn list_between(&self, folder: &str, landmarks: &[String]) -> Result<Vec<ListResult>> {
        let (Some(bucket), Location::Bucket { prefix, .. }) = (&self.bucket, &self.location) else {
            return Ok(Vec::new());
        };
        let folder = &String::from_iter(
            [prefix.as_ref(), folder]
                .into_iter()
                .filter(|part| !part.is_empty())
                .flat_map(|part| [part, "/"]),
        );
        let list = |stretch: usize| async move {
            let bound = |index: usize| landmarks.get(index).map(|name| format!("{folder}{name}"));
            let (offset, last) = (bound(stretch.wrapping_sub(1)), bound(stretch));
            let is_within = |key: &str| last.as_deref().is_none_or(|last| key <= last);
            let (mut pages, mut options) = (
                Vec::new(),
                PaginatedListOptions { offset, delimiter: Some("/".into()), ..Default::default() },
            );
            loop {
                let page =
                    bucket.pages.list_paginated(Some(folder), options.clone()).await.map_err(plainly)?;
                let (mut found, count) =
                    (page.result, |found: &ListResult| found.objects.len() + found.common_prefixes.len());
                let listed = count(&found);
                found.objects.retain(|file| is_within(file.location.as_ref()));
                found.common_prefixes.retain(|inner| is_within(&format!("{inner}/")));
                options.page_token = page.page_token.filter(|_| count(&found) == listed);
                pages.push(found);
                if options.page_token.is_none() {
                    return anyhow::Ok(pages);
                }
            }
        };
        stream::iter(0..=landmarks.len()).map(list).buffered(LISTINGS_AT_ONCE).try_concat().await
    }

    /// The names of the folders in one, in order. `landmarks` are some of them, in order, if those are known.
    pub async fn folders_in(&self, folder: &str, landmarks: &[String]) -> Result<Vec<String>> {
        let mut folders = match self.in_directory(folder, Directory::folders).await? {
            Some(folders) => folders?,
            None => {
                let paths = self
                    .list_between(folder, landmarks)
                    .await?
                    .into_iter()
                    .flat_map(|page| page.common_prefixes);
                paths.filter_map(|path| path.filename().map(str::to_owned)).collect()
            }
        };
        folders.sort_unstable();
        folders.dedup();
        Ok(folders)
    }

    /// Looks at very many runs of a directory, a part of them in each thread. A bucket gives nothing.
    pub(super) async fn for_each_run<T: Send + 'static>(
        &self,
        ids: &[String],
        look: impl Fn(&Directory, &[String]) -> std::io::Result<Vec<T>> + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let of_part = |ids: &[String]| {
            let (ids, look) = (ids.to_vec(), look.clone());
            self.in_directory("", move |directory, _| look(directory, &ids))
        };
        let parts = try_join_all(ids.chunks(ids.len() / THREADS_FOR_STAMPS + 1).map(of_part)).await?;
        Ok(parts.into_iter().flatten().collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }

    async fn file_stamps(&self, ids: &[String], file: &str) -> Result<Vec<String>> {
        let file = file.to_owned();
        self.for_each_run(ids, move |directory, ids| directory.stamps(ids, &file)).await
    }

    /// As [`Store::stamps`], for our result where it lies beside a foreign one. A bucket's stamps are for both.
    pub async fn stamps_beside(&self, ids: &[String]) -> Result<Vec<String>> {
        let mut stamps = self.file_stamps(ids, &layout::beside_foreign(layout::RESULT)).await?;
        stamps.resize(ids.len(), String::new());
        Ok(stamps)
    }

    /// For each of these runs, which are in order, something that changes whenever its result does.
    pub async fn stamps(&self, ids: &[String]) -> Result<Vec<String>> {
        if self.directory.is_some() {
            return self.file_stamps(ids, layout::RESULT).await;
        }
        let landmarks = Vec::from_iter(ids.iter().step_by(LANDMARKS_APART).skip(1).cloned());
        let mut stamps = vec![String::new(); ids.len()];
        for file in
            self.list_between(layout::STAMPS, &landmarks).await?.into_iter().flat_map(|page| page.objects)
        {
            if let Ok(place) =
                ids.binary_search_by(|id| id.as_str().cmp(file.location.filename().unwrap_or("")))
            {
                stamps[place] = format!("{} {}", file.e_tag.unwrap_or_default(), file.last_modified);
            }
        }
        Ok(stamps)
    }

    /// The files of `folder` whose paths from there sort after `after` and not after `last`. It costs nothing for
    /// the files before them. A directory gives only those that are at most one folder down.
    pub async fn between(&self, folder: &str, after: &str, last: &str) -> Result<BTreeMap<String, Found>> {
        let range = (after.to_owned(), last.to_owned());
        let in_range =
            move |directory: &Directory, folder: &str| directory.between(folder, &range.0, &range.1);
        if let Some(found) = self.in_directory(folder, in_range).await? {
            return found;
        }
        let offset = Key::parse(format!("{folder}/{after}"))?;
        let (mut listed, mut found) =
            (self.objects.list_with_offset(Some(&Key::parse(folder)?), &offset), BTreeMap::new());
        while let Some(file) = listed.try_next().await.map_err(plainly)? {
            let Some(path) = file.location.as_ref().get(folder.len() + 1..).filter(|path| *path <= last)
            else {
                break;
            };
            // Not every server starts where it is asked to.
            if path <= after {
                continue;
            }
            let modified_unix_s = file.last_modified.timestamp_millis() as f64 / 1e3;
            found.insert(
                path.to_owned(),
                Found { size_bytes: file.size, modified_unix_s, tag: super::unquoted(file.e_tag) },
            );
        }
        Ok(found)
    }
}
