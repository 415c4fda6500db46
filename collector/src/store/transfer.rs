//! Hashes and copies files of any size, a piece at a time.

use super::{Store, plainly};
use anyhow::{Result, ensure};
use bytes::Bytes;
use object_store::ObjectStoreExt;
use object_store::buffered::BufWriter;
use object_store::path::Path as Key;
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;

/// Each piece is a request of its own, so that no timeout limits a file's size.
const PIECE_BYTES: u64 = 8 << 20;
/// S3 allows 10,000.
const MOST_PARTS: u64 = 9000;
const PARTS_AT_ONCE: usize = 2;

/// Is told of bytes as they pass.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

impl Store {
    async fn piece(&self, path: &str, start: u64, size: u64) -> Result<Bytes> {
        let range = start..size.min(start + PIECE_BYTES);
        self.objects.get_range(&Key::parse(path)?, range).await.map_err(plainly)
    }

    pub(crate) fn pieces(
        &self,
        path: String,
        size: u64,
    ) -> impl futures::Stream<Item = Result<Bytes>> + use<> {
        let store = self.clone();
        futures::StreamExt::then(
            futures::stream::iter((0..size).step_by(PIECE_BYTES as usize)),
            move |start| {
                let (store, path) = (store.clone(), path.clone());
                async move { store.piece(&path, start, size).await }
            },
        )
    }

    /// Of a file that a listing has shown with this size.
    pub(crate) async fn sha256(&self, path: &str, size: u64, progress: Progress<'_>) -> Result<String> {
        let mut hasher = Sha256::new();
        for start in (0..size).step_by(PIECE_BYTES as usize) {
            let piece = self.piece(path, start, size).await?;
            hasher.update(&piece);
            progress(piece.len() as u64);
        }
        Ok(crate::sha256_hex(hasher))
    }

    /// Returns the SHA-256 of what was read. If that is not the one expected, nothing is written.
    pub(crate) async fn copy(
        &self,
        to: &Self,
        path: &str,
        size: u64,
        expected: Option<&str>,
        progress: Progress<'_>,
    ) -> Result<String> {
        let part_bytes = PIECE_BYTES.max(size / MOST_PARTS) as usize;
        let writer = BufWriter::with_capacity(to.objects.clone(), Key::parse(path)?, part_bytes);
        let mut writer = writer.with_max_concurrency(PARTS_AT_ONCE);
        let written = async {
            let mut hasher = Sha256::new();
            for start in (0..size).step_by(PIECE_BYTES as usize) {
                let piece = self.piece(path, start, size).await?;
                hasher.update(&piece);
                progress(piece.len() as u64);
                writer.put(piece).await.map_err(plainly)?;
            }
            let sha256 = crate::sha256_hex(hasher);
            ensure!(expected.is_none_or(|expected| expected == sha256), super::Altered);
            Ok(sha256)
        };
        match written.await {
            Ok(sha256) => match writer.shutdown().await.map_err(|error| error.downcast()) {
                Ok(()) => Ok(sha256),
                Err(cause) => Err(cause.map_or_else(Into::into, plainly)),
            },
            Err(error) => {
                let _ = writer.abort().await;
                Err(error)
            }
        }
    }
}
