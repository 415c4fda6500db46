//! A cache of every run's summary in one file, so that listing a store does not read each result.
//!
//! It has a line for each run, in the order of their ids, so that it is read a part at a time.
//! Each entry has the stamp that its result had when it was read. Stamps come from a listing, so an
//! entry that is out of date, as after two replicas wrote the index at once, is seen to be so.

use crate::backend::{LANDMARKS_APART, Readers, Store, layout};
use crate::result_file::{self, Stored};
use anyhow::Result;
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, Cursor, Write};
use trainmeter_analysis::fleet::summary_with_usage;
use trainmeter_model::{RunSummary, Status};

/// Raise it when a summary gains a field that old results have too. Lines of another version are made anew.
const LINE_VERSION: u32 = 3;
const RUNS_HELD: usize = 1024;
const READS_AT_ONCE: usize = 32;
const BUFFER_BYTES: usize = 128 << 10;
const PARSERS: usize = 4;
/// A reader writes the index only if it has had to read more results than this.
const MOST_MISSES_OF_A_READER: usize = 100;

#[derive(Serialize, Deserialize)]
struct IndexLine<Summary> {
    id: String,
    stamp: String,
    version: u32,
    /// If there is a result beside the usual one, its stamp.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    beside: String,
    /// None for a result that is not ours.
    #[serde(rename = "brief")]
    summary: Option<Summary>,
}

/// A line of the index. The summary of a run that is not asked for is not parsed.
struct Entry {
    text: String,
    parsed: IndexLine<Option<Box<RunSummary>>>,
}

/// What a reader needs. Less is faster in a large store.
#[derive(Clone, Copy, Default)]
pub struct Wanted<'a> {
    /// Runs of other names may be left out.
    pub name: Option<&'a str>,
    pub usage: bool,
}

/// What a folder's result file says.
pub enum Written {
    /// The run's summary, and whether its records may say more.
    Ours(Box<RunSummary>, bool),
    Foreign,
    /// Nothing that can be used, and perhaps why not.
    Unread(Option<anyhow::Error>),
}

/// `name` is as JSON has it, with its key.
fn parse(text: String, name: Option<&str>, wants_usage: bool) -> Option<Entry> {
    let parsed: IndexLine<_> = match text.split_once(r#","brief":{"#) {
        Some((opening, summary)) if name.is_some_and(|name| !summary.contains(name)) => {
            IndexLine { summary: Some(None), ..serde_json::from_str(&format!("{opening}}}")).ok()? }
        }
        _ => match text.rsplit_once(r#","usage":{"#).filter(|_| !wants_usage) {
            Some((rest, _)) => serde_json::from_str(&format!("{rest}}}}}")).ok()?,
            None => serde_json::from_str(&text).ok()?,
        },
    };
    (parsed.version == LINE_VERSION).then_some(Entry { text, parsed })
}

/// Up to the first damage.
fn lines(file: Bytes) -> impl Iterator<Item = String> + Send {
    let decoder = zstd::Decoder::with_buffer(Cursor::new(file));
    decoder
        .into_iter()
        .flat_map(|json| BufReader::with_capacity(BUFFER_BYTES, json).lines())
        .map_while(Result::ok)
}

fn landmarks(file: Bytes) -> Vec<String> {
    let lines = lines(file).step_by(LANDMARKS_APART).skip(1);
    let mut ids = Vec::from_iter(lines.filter_map(|text| Some(parse(text, None, false)?.parsed.id)));
    ids.sort();
    ids
}

fn entries(file: Bytes, Wanted { name, usage }: Wanted<'_>) -> impl Stream<Item = Entry> + Send + use<> {
    let name = name.map(|name| format!(r#""name":{}"#, serde_json::Value::from(name)));
    let parse_all = move |lines: Vec<String>| {
        let name = name.clone();
        tokio::task::spawn_blocking(move || {
            Vec::from_iter(lines.into_iter().filter_map(|text| parse(text, name.as_deref(), usage)))
        })
    };
    let parts = stream::iter(lines(file)).chunks(RUNS_HELD).map(parse_all).buffered(PARSERS);
    parts.flat_map(|entries| stream::iter(entries.unwrap_or_default()))
}

async fn look_up(store: &Store, id: &str, is_open: bool) -> Written {
    match result_file::stored(store, id).await {
        Ok(Some(Stored::Ours(result))) => {
            let is_unsettled = is_open || result.status == Status::Running;
            Written::Ours(Box::new(RunSummary { id: id.into(), ..summary_with_usage(&result) }), is_unsettled)
        }
        Ok(Some(Stored::Foreign)) if !is_open => Written::Foreign,
        other => Written::Unread(other.err()),
    }
}

/// Visits every folder of the store, in no order.
pub async fn read(
    store: &Store,
    is_writer: bool,
    wanted: Wanted<'_>,
    mut visit: impl FnMut(&str, Written) -> Result<()> + Send,
) -> Result<()> {
    let file = store.get(layout::INDEX).await.ok().flatten().unwrap_or_default();
    let landmarks = if store.is_bucket() { landmarks(file.clone()) } else { Vec::new() };
    let folders = result_file::run_folders(store, &landmarks).await?;
    let open = store.files(layout::OPEN_RUNS).await?;
    let stamps = store.stamps(&folders).await?;
    let is_open = |id: &String| open.binary_search(id).is_ok();
    // By a folder's place: whether the index has a line for it that is still true.
    let (mut is_known, mut new_lines) = (vec![false; folders.len()], Vec::new());
    let (mut known, mut has_stale_lines) = (std::pin::pin!(entries(file.clone(), wanted)), false);
    let mut accept = |place: usize, summary: Option<Option<Box<RunSummary>>>| match (
        std::mem::replace(&mut is_known[place], true),
        summary,
    ) {
        (false, Some(Some(summary))) => visit(&folders[place], Written::Ours(summary, false)),
        (false, None) => visit(&folders[place], Written::Foreign),
        _ => Ok(()),
    };
    // Few runs have a foreign result, so ours is looked for beside those only.
    let (mut place, mut foreign) = (0, Vec::new());
    while let Some(Entry { parsed: line, .. }) = known.next().await {
        place += folders[place..].iter().take_while(|folder| **folder < line.id).count();
        if folders.get(place) != Some(&line.id) || stamps[place] != line.stamp || is_open(&line.id) {
            has_stale_lines = true;
        } else if line.summary.is_none() || !line.beside.is_empty() {
            foreign.push((place, line));
        } else {
            accept(place, line.summary)?;
        }
    }
    let besides =
        store.stamps_beside(&Vec::from_iter(foreign.iter().map(|(_, line)| line.id.clone()))).await?;
    for ((place, line), beside) in foreign.into_iter().zip(besides) {
        if line.beside == beside { accept(place, line.summary)? } else { has_stale_lines = true }
    }
    let unknown = Vec::from_iter((0..folders.len()).filter(|&place| !is_known[place]));
    let mut besides = store
        .stamps_beside(&Vec::from_iter(unknown.iter().map(|&place| folders[place].clone())))
        .await?
        .into_iter();
    let (folders, is_open) = (&folders, &is_open);
    let look_up = |place: usize| async move {
        (place, look_up(store, &folders[place], is_open(&folders[place])).await)
    };
    let mut found = stream::iter(unknown).map(look_up).buffered(READS_AT_ONCE);
    while let Some((place, mut written)) = found.next().await {
        let beside = besides.next().unwrap_or_default();
        let settled = match &written {
            Written::Ours(summary, _) if summary.status != Status::Running => Some(Some(&**summary)),
            Written::Foreign => Some(None),
            _ => None,
        };
        if let Some(summary) = settled {
            let line = IndexLine {
                id: folders[place].clone(),
                stamp: stamps[place].clone(),
                version: LINE_VERSION,
                beside,
                summary,
            };
            new_lines.push((place, serde_json::to_string(&line)?));
        }
        if let Written::Ours(summary, _) = &mut written {
            summary.usage.take_if(|_| !wanted.usage);
        }
        visit(&folders[place], written)?;
    }
    let new_ids = Vec::from_iter(new_lines.iter().map(|(place, _)| folders[*place].clone()));
    let new_readers = store.readers_if_listed(&new_ids).await?;
    let new_lines = Vec::from_iter(
        new_lines.into_iter().zip(&new_readers).filter_map(|(line, readers)| readers.and(Some(line))),
    );
    if new_lines.len() > MOST_MISSES_OF_A_READER || (is_writer && (has_stale_lines || !new_lines.is_empty()))
    {
        // A folder may have been closed since its line was written.
        let known =
            Vec::from_iter(folders.iter().zip(is_known).filter(|(_, is)| *is).map(|(id, _)| id.clone()));
        let readers = store.readers_if_listed(&known).await?;
        let is_kept = |id: &String| known.binary_search(id).is_ok_and(|at| readers[at].is_some());
        let renewed =
            renewed(file, |id| folders.binary_search(id).ok().filter(|_| is_kept(id)), new_lines).await?;
        let store = store.only_for(
            readers.into_iter().chain(new_readers).flatten().fold(Readers::Everybody, Readers::and),
        );
        // The index is only a cache, so a failure to write it is no error.
        let _ = store.put(layout::INDEX, renewed.into()).await;
    }
    Ok(())
}

/// The old lines that still have a place, with the new ones among them.
async fn renewed(
    file: Bytes,
    place_of: impl Fn(&String) -> Option<usize>,
    new_lines: Vec<(usize, String)>,
) -> Result<Vec<u8>> {
    let (mut renewed, mut new_lines) = (zstd::Encoder::new(Vec::new(), 1)?, new_lines.into_iter().peekable());
    // No run has an empty name, so no summary is parsed.
    let mut old = std::pin::pin!(entries(file, Wanted { name: Some(""), usage: false }));
    while let Some(Entry { text, parsed }) = old.next().await {
        let Some(place) = place_of(&parsed.id) else {
            continue;
        };
        while let Some((_, line)) = new_lines.next_if(|(new, _)| *new < place) {
            writeln!(renewed, "{line}")?;
        }
        writeln!(renewed, "{text}")?;
    }
    new_lines.try_for_each(|(_, line)| writeln!(renewed, "{line}"))?;
    Ok(renewed.finish()?)
}

/// Visits the runs whose written results say that they have ended, without looking at any records.
pub async fn each_ended(
    store: &Store,
    is_writer: bool,
    mut visit: impl FnMut(RunSummary) + Send,
) -> Result<()> {
    read(store, is_writer, Wanted::default(), |_, written| {
        match written {
            Written::Ours(summary, _) if summary.status != Status::Running => visit(*summary),
            // One run that is closed to us or broken must not keep the others out.
            Written::Unread(Some(error)) if !store.is_lasting(&error) => return Err(error),
            _ => {}
        }
        Ok(())
    })
    .await
}
