//! Writes and looks at a file without holding all of it. The result of 16,384 ranks is over 30 MB.

use super::directory::Directory;
use super::{Key, Store, replace_tagged};
use anyhow::Result;
use futures::TryStreamExt;
use object_store::GetResult;
use serde::Serialize;
use sha2::{Digest, Sha256};
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use trainmeter_model::text::write_pretty_json;

const BUFFER_BYTES: usize = 128 << 10;
const GLANCE_BYTES: usize = 1 << 20;

pub struct Glance {
    /// The file's first bytes, which for most files are all.
    pub opening: Vec<u8>,
    pub size_bytes: u64,
    pub sha256: String,
}

pub struct WrittenJson {
    pub tag: Option<String>,
    pub size_bytes: u64,
    pub sha256: String,
}

struct Hashing<Inner> {
    inner: Inner,
    hasher: Sha256,
    size_bytes: u64,
}

impl<Inner: Write> Write for Hashing<Inner> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        self.size_bytes += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// Returns its size and its SHA-256.
fn write_hashed(inner: impl Write, value: &impl Serialize) -> io::Result<(u64, String)> {
    let hashing = Hashing { inner, hasher: Sha256::new(), size_bytes: 0 };
    let mut writer = BufWriter::with_capacity(BUFFER_BYTES, hashing);
    write_pretty_json(&mut writer, value)?;
    let Hashing { hasher, size_bytes, .. } = writer.into_inner()?;
    Ok((size_bytes, crate::sha256_hex(hasher)))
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
    pub async fn put_json<T>(&self, path: &str, value: &Arc<T>) -> Result<WrittenJson>
    where
        T: Serialize + Send + Sync + 'static,
    {
        let shared = value.clone();
        let write = move |directory: &Directory, path: &str| {
            let draft = directory.draft(path, None)?;
            let hashed = write_hashed(&draft.file, &*shared)?;
            replace_tagged(&draft).map(|tag| (tag, hashed))
        };
        let (tag, (size_bytes, sha256)) = match self.in_directory(Key::parse(path)?.as_ref(), write).await? {
            Some(written) => written?,
            None => {
                let mut file = Vec::new();
                let hashed = write_hashed(&mut file, &**value)?;
                (self.put_tagged(path, file.into()).await?, hashed)
            }
        };
        Ok(WrittenJson { tag, size_bytes, sha256 })
    }
}
