//! Writes and looks at a file without holding all of it. The result of 16,384 ranks is over 30 MB.

use super::directory::Directory;
use super::{Key, Store, replace_tagged};
use anyhow::Result;
use futures::TryStreamExt;
use object_store::GetResult;
use serde::Serialize;
use sha2::{Digest, Sha256};
use std::io::{BufWriter, Write};
use std::sync::Arc;
use trainmeter_model::text::{pretty_json, write_pretty_json};

const BUFFER_BYTES: usize = 128 << 10;
const GLANCE_BYTES: usize = 1 << 20;

pub struct Glance {
    /// The file's first bytes, which for most files are all.
    pub opening: Vec<u8>,
    pub size_bytes: u64,
    pub sha256: String,
}

impl Store {
    pub async fn glance(&self, path: &str) -> Result<Option<Glance>> {
        let take = |file: GetResult| async move {
            let (size_bytes, mut pieces) = (file.meta.size, file.into_stream());
            let (mut opening, mut hasher) = (Vec::new(), Sha256::new());
            while let Some(piece) = pieces.try_next().await? {
                hasher.update(&piece);
                if opening.len() < GLANCE_BYTES {
                    opening.extend_from_slice(&piece);
                }
            }
            Ok(Glance { opening, size_bytes, sha256: crate::sha256_hex(hasher) })
        };
        self.read(path, take).await
    }

    /// Like `put_tagged`. A bucket is given the file in one request, and so from memory.
    pub async fn put_json<T>(&self, path: &str, value: &Arc<T>) -> Result<Option<String>>
    where
        T: Serialize + Send + Sync + 'static,
    {
        let shared = value.clone();
        let write = move |directory: &Directory, path: &str| {
            let draft = directory.draft(path, None)?;
            let mut writer = BufWriter::with_capacity(BUFFER_BYTES, &draft.file);
            write_pretty_json(&mut writer, &*shared).and_then(|()| writer.flush())?;
            replace_tagged(&draft)
        };
        match self.in_directory(Key::parse(path)?.as_ref(), write).await? {
            Some(tag) => tag,
            None => self.put_tagged(path, pretty_json(&**value).into()).await,
        }
    }
}
