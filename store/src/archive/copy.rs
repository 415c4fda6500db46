//! Copies a run to another store, and checks each file there.
//!
//! Nothing is kept between tries: a file that is already there is checked and
//! not sent again. If the other store has records of the run that this one
//! lacks, the two are united and the files are derived again.

use super::{remove, verify};
use crate::backend::{Altered, OnBytes, Store, layout};
use crate::folder::{Entry, Freshness, Manifest, RunFolder, losses};
use crate::hold::{Hold, Need};
use crate::records::{self, Listing};
use crate::{catalog, derive, owner};
use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use std::collections::BTreeMap;
use trainmeter_model::{Lease, RunResult, RunSummary, Status};

const FILES_AT_ONCE: usize = 4;

pub struct Transfer<'a> {
    pub from: &'a Store,
    pub to: &'a Store,
    pub lease: Lease,
    /// Deletes at the source what has been checked at the destination.
    pub moves: bool,
    pub progress: OnBytes<'a>,
}

#[derive(Default, Serialize)]
pub struct Copied {
    pub files_copied: u64,
    pub bytes_copied: u64,
    pub files_already_there: u64,
    pub united: bool,
    /// After a move, the source still has something that could not be copied, such as a link.
    pub left_behind: bool,
    /// Another command has just moved it there.
    pub already_moved: bool,
}

/// A run's folder in one of the stores.
struct RunInStore<'a> {
    folder: RunFolder<'a>,
    sizes: BTreeMap<String, u64>,
    manifest: Option<(String, Manifest)>,
}

impl<'a> RunInStore<'a> {
    async fn of(store: &'a Store, id: &'a str) -> Result<Self> {
        let folder = RunFolder::open(store, id).await?;
        Ok(Self { sizes: store.sizes(id).await?, manifest: folder.manifest().await?, folder })
    }

    fn listed_sha256(&self, path: &str) -> Option<&str> {
        self.manifest.as_ref()?.1.entry(path)?.sha256.as_deref()
    }
}

/// Two names, or two mounts, may be one place; a move would then delete the only copy.
pub async fn check_distinct(from: &Store, to: &Store) -> Result<()> {
    check_distinct_at(from, to, layout::WRITE_CHECKS).await
}

async fn check_distinct_at(from: &Store, to: &Store, folder: &str) -> Result<()> {
    let path = format!("{folder}/.{}", crate::random_word(12));
    to.put(&path, Default::default()).await?;
    let is_shared = from.exists(&path).await;
    to.delete(&path).await?;
    ensure!(!is_shared?, "{from} and {to} are the same place");
    Ok(())
}

impl Transfer<'_> {
    pub async fn run(&self, id: &str) -> Result<Copied> {
        let need = if self.moves { Need::UnlessFull } else { Need::IfWritable };
        let hold = Hold::take(&[(self.from, need), (self.to, Need::Always)], id, self.moves).await?;
        let copied = self.run_held(id, &hold).await;
        hold.release().await;
        copied
    }

    async fn run_held(&self, id: &str, hold: &Hold) -> Result<Copied> {
        let (from, to) = (self.from, self.to);
        if catalog::catch_up(from, id, self.lease).await?.is_none() {
            ensure!(catalog::look_up(to, id, self.lease).await?.is_some(), "it is no longer in {from}");
            return Ok(Copied { already_moved: true, ..Copied::default() });
        }
        // Listed first, so that every record that is copied has been looked at.
        let (source, target) = (RunInStore::of(from, id).await?, RunInStore::of(to, id).await?);
        let run = catalog::look_up(from, id, self.lease)
            .await?
            .filter(|run| run.status != Status::Running)
            .context("it is still running")?;
        let is_new = !target.sizes.keys().any(|path| records::is_segment(path) || path == layout::NAMESPACE);
        ensure!(
            is_new || owner::of(to, id).await? == run.namespace,
            "{to} has a run with this id from another namespace"
        );

        // A store that cannot be written may have files that are behind its records.
        let is_behind = source.folder.freshness().await? == Freshness::Behind;
        if is_behind && let Some(loss) = derive::open_losses(from, id).await?.first() {
            bail!(loss.refusal(id));
        }
        let mut files = wanted(&source, is_behind);
        if source.manifest.is_none() && !files.keys().any(|path| records::is_segment(path)) {
            // Only the last step of a move leaves a result without records.
            let is_there = source.folder.has_result_of(&target.folder);
            ensure!(is_there, "it has neither records nor a manifest");
        }
        // What is lost here may be whole there, and must not be written over.
        for loss in losses::noted(from, id).await? {
            files.retain(|path, _| *path != loss.segment.path || !target.sizes.contains_key(path));
        }
        let collides = |path: &String| {
            source.folder.is_ours(path) && !target.folder.is_ours(path) && source.sizes.contains_key(path)
        };
        // Also a segment that is only in its manifest, since that would be replaced and the loss hidden.
        let mut there = target
            .sizes
            .keys()
            .chain(target.manifest.iter().flat_map(|(_, manifest)| &manifest.files).map(|entry| &entry.path));
        let is_only_there = |path: &String| {
            (records::is_segment(path) || path.starts_with(layout::LOSSES)) && !files.contains_key(path)
        };
        let united = is_behind || target.sizes.keys().any(collides) || there.any(is_only_there);
        files.retain(|path, _| !united || !source.folder.is_derived(path));

        let mut copied = Copied { united, ..Copied::default() };
        let (mut verified, mut files) = (Vec::new(), Vec::from_iter(files.into_values()));
        // Claims go first, so that a second try knows the files of the first as ours; and the result goes last.
        let stage = |entry: &Entry| {
            (
                !entry.path.starts_with(layout::CLAIMS) && entry.path != layout::NAMESPACE,
                entry.path.starts_with("result/"),
            )
        };
        files.sort_by_key(stage);
        for files in Vec::from_iter(files.chunk_by(|a, b| stage(a) == stage(b))) {
            let copies =
                Vec::from_iter(files.iter().map(|file| self.file(id, file, &source, &target, united)));
            for (entry, was_sent) in
                stream::iter(copies).buffer_unordered(FILES_AT_ONCE).try_collect::<Vec<_>>().await?
            {
                *if was_sent { &mut copied.files_copied } else { &mut copied.files_already_there } += 1;
                copied.bytes_copied += if was_sent { entry.size_bytes } else { 0 };
                verified.push(entry);
            }
        }

        if !united {
            let mut folder = RunFolder::open(to, id).await?;
            verified.iter().for_each(|entry| folder.note_entry(entry.clone()));
            folder.remove_stray_parts(target.sizes.keys().cloned()).await?;
            folder.write_manifest().await?;
            if copied.files_copied > 0 {
                to.stamp(id, true).await?;
            }
        } else if copied.files_copied > 0 || derive::is_behind(to, id).await? {
            let lease = if run.status == Status::Lost { Lease::Expired } else { self.lease };
            derive::finalise(to, id, crate::now(lease)).await?;
        }
        if united && let Some(problem) = verify(to, id, self.lease, &|_| {}).await?.problems.first() {
            bail!("{} {}", to.locate(&format!("{id}/{}", problem.path)), problem.what);
        }
        ensure!(!derive::is_behind(to, id).await?, "it is not finished in {to}; try again later");
        if self.moves {
            copied.left_behind = self.clear(&run, &source, &verified, hold).await?;
        }
        Ok(copied)
    }

    /// The file as the destination now has it, and whether it had to be sent.
    async fn file(
        &self,
        id: &str,
        file: &Entry,
        source: &RunInStore<'_>,
        target: &RunInStore<'_>,
        united: bool,
    ) -> Result<(Entry, bool)> {
        let (from, to, size) = (self.from, self.to, file.size_bytes);
        let path = format!("{id}/{}", file.path);
        let (done, mut expected) =
            (|sha256| Entry { sha256: Some(sha256), ..file.clone() }, file.sha256.clone());
        if let Some(&size_there) = target.sizes.get(&file.path) {
            let there = to.sha256(&path, size_there, &|_| {}).await?;
            let here = match expected {
                Some(sha256) => sha256,
                None => from.sha256(&path, size, &|_| {}).await?,
            };
            if here == there {
                (self.progress)(size);
                return Ok((done(here), false));
            }
            let listed = target.listed_sha256(&file.path);
            ensure!(
                !records::is_segment(&file.path) || listed != Some(&there),
                "{} differs from its sound copy in {to}; restore it from there",
                from.locate(&path)
            );
            let is_damaged_copy =
                listed == Some(&here) || (file.sha256.is_some() && target.folder.is_ours(&file.path));
            let is_older_copy = listed == Some(&there) && !united;
            ensure!(is_damaged_copy || is_older_copy, "{} is another file; move it away", to.locate(&path));
            expected = Some(here);
        }
        let damaged = |what: &str| {
            let (flag, effect) = match source.folder.is_derived(&file.path) {
                true => ("", "derives it again"),
                false => (" --force", "accepts the loss"),
            };
            format!("{} {what}; `trainmeter rebuild {id}{flag}` {effect}", from.locate(&path))
        };
        match source.sizes.get(&file.path) {
            Some(&found) => ensure!(found == size, damaged("is altered")),
            None => bail!(damaged("is missing")),
        }
        let sha256 = match from.copy(to, &path, size, expected.as_deref(), self.progress).await {
            Err(error) if error.is::<Altered>() && file.sha256.is_some() => bail!(damaged("is altered")),
            copied => copied.with_context(|| format!("cannot copy {path}"))?,
        };
        let is_faithful =
            to.size(&path).await? == Some(size) && to.sha256(&path, size, &|_| {}).await? == sha256;
        if !is_faithful {
            to.delete(&path).await?;
            bail!("{} came back other than it was written", to.locate(&path));
        }
        Ok((done(sha256), true))
    }

    /// Returns whether anything is left.
    async fn clear(
        &self,
        run: &RunResult,
        source: &RunInStore<'_>,
        verified: &[Entry],
        hold: &Hold,
    ) -> Result<bool> {
        let (from, id) = (self.from, &*run.id);
        check_distinct_at(from, self.to, &format!("{id}/{}", layout::RECORDS)).await?;
        let listing = Listing::of(from, id).await?;
        let has_news = listing.0.keys().any(|name| !source.sizes.contains_key(&records::path_of(name)));
        ensure!(!has_news, "it has had new records since it was copied, and is not deleted; try again later");
        for entry in verified.iter().filter(|entry| !source.folder.is_ours(&entry.path)) {
            // Somebody else's file may have changed since it was read.
            let path = format!("{id}/{}", entry.path);
            let is_same = from.size(&path).await? == Some(entry.size_bytes)
                && Some(from.sha256(&path, entry.size_bytes, &|_| {}).await?) == entry.sha256;
            if is_same {
                hold.check()?;
                from.delete(&path).await?;
            }
        }
        remove::delete_ours(from, run, &listing, hold, Some(&RunSummary::of(run))).await
    }
}

/// The files to copy. Ours have the hash that the manifest promises, even if they are missing.
fn wanted(source: &RunInStore<'_>, is_behind: bool) -> BTreeMap<String, Entry> {
    let found =
        source.sizes.iter().map(|(path, &size_bytes)| Entry { path: path.clone(), size_bytes, sha256: None });
    let listed =
        source.manifest.iter().filter(|_| !is_behind).flat_map(|(_, manifest)| manifest.files.clone());
    let promised = listed.filter(|entry| source.folder.is_ours(&entry.path));
    let mut files: BTreeMap<_, _> = found.chain(promised).map(|entry| (entry.path.clone(), entry)).collect();
    source.manifest.iter().for_each(|(path, _)| drop(files.remove(path)));
    files.retain(|path, _| !layout::is_recovery(path));
    files
}
