//! The inside of a segment: zstd frames with checksums, each around a `Segment` message.
//!
//! Frames are small, so that reading takes little memory and damage costs only one.

use super::columns::{Packer, Unpacker};
use anyhow::{Context, Result};
use prost::Message;
use trainmeter_proto::{Segment, StoredBatch};
use zstd::zstd_safe;

const FRAME_BYTES: usize = 512 << 10;
/// A frame ends with a whole batch, and one from a saved log can be large.
const LARGEST_FRAME_BYTES: u64 = 256 << 20;
const COMPRESSION_LEVEL: i32 = 1;
/// A segment with so many records in one frame is of a large run, and is soon replaced by a pack.
const MANY_RECORDS: usize = 2000;
const HASTY_LEVEL: i32 = -5;
const MAGIC: [u8; 4] = zstd_safe::MAGICNUMBER.to_le_bytes();

#[derive(Default)]
pub struct FrameWriter {
    file: Vec<u8>,
    frame: Vec<u8>,
    records_in_frame: usize,
    packer: Option<Packer>,
}

impl FrameWriter {
    /// A writer for a pack, whose frames hold columns and are larger than a segment's.
    pub fn of_a_pack() -> Self {
        Self { packer: Some(Packer::default()), ..Self::default() }
    }

    pub fn push(&mut self, batch: &StoredBatch) -> Result<()> {
        if let Some(packer) = &mut self.packer {
            packer.push(batch);
            return if packer.is_full() { self.end_frame() } else { Ok(()) };
        }
        super::wire::write(batch, &mut self.frame);
        self.records_in_frame += batch.batch.as_ref().map_or(0, |batch| batch.records.len());
        if self.frame.len() >= FRAME_BYTES { self.end_frame() } else { Ok(()) }
    }

    fn end_frame(&mut self) -> Result<()> {
        if let Some(packer) = self.packer.as_mut().filter(|packer| !packer.is_empty()) {
            self.frame = Segment { batches: Vec::new(), packed: Some(std::mem::take(packer).finish()) }
                .encode_to_vec();
        }
        let is_hasty = std::mem::take(&mut self.records_in_frame) >= MANY_RECORDS;
        let mut compressor =
            zstd::bulk::Compressor::new(if is_hasty { HASTY_LEVEL } else { COMPRESSION_LEVEL })?;
        compressor.include_checksum(true)?;
        self.file.extend(compressor.compress(&self.frame)?);
        self.frame.clear();
        self.frame.shrink_to(2 * FRAME_BYTES);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<u8>> {
        if !self.frame.is_empty()
            || self.packer.as_ref().is_some_and(|packer| !packer.is_empty())
            || self.file.is_empty()
        {
            self.end_frame()?;
        }
        Ok(self.file)
    }
}

fn first_frame(bytes: &[u8]) -> Result<(Vec<StoredBatch>, Option<Unpacker>, usize)> {
    let length =
        zstd_safe::find_frame_compressed_size(bytes).ok().context("a frame is broken or cut short")?;
    let size =
        zstd_safe::get_frame_content_size(bytes).ok().flatten().filter(|&size| size <= LARGEST_FRAME_BYTES);
    let content =
        zstd::bulk::decompress(&bytes[..length], size.context("a frame has no sensible size")? as usize)?;
    let Segment { batches, packed } = Segment::decode(bytes::Bytes::from(content))?;
    Ok((batches, packed.map(Unpacker::new).transpose()?, length))
}

/// The batches, and for each frame that cannot be read, why not.
pub fn read(file: &[u8]) -> impl Iterator<Item = Result<StoredBatch>> {
    let mut rest = Some(file);
    std::iter::from_fn(move || {
        let (bytes, frame) = (rest?, first_frame(rest?));
        let next = match &frame {
            Ok((.., length)) => Some(*length),
            Err(_) => bytes.windows(MAGIC.len()).skip(1).position(|window| window == MAGIC).map(|at| at + 1),
        };
        rest = next.map(|next| &bytes[next..]).filter(|rest| !rest.is_empty());
        Some(match frame {
            Ok((batches, unpacker, _)) => (Vec::from_iter(batches.into_iter().map(Ok)), unpacker),
            Err(error) => (vec![Err(error)], None),
        })
    })
    .flat_map(|(batches, unpacker)| batches.into_iter().chain(unpacker.into_iter().flatten()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_byte_costs_one_frame_and_is_never_missed() {
        let mut writer = FrameWriter::default();
        for received_unix_ns in 1..=3 {
            writer.push(&StoredBatch { received_unix_ns, ..StoredBatch::default() }).unwrap();
            writer.end_frame().unwrap();
        }
        let whole = writer.finish().unwrap();
        for at in 0..whole.len() {
            let mut file = whole.clone();
            file[at] ^= 0x01;
            let (sound, damaged): (Vec<_>, Vec<_>) = read(&file).partition(Result::is_ok);
            let found = Vec::from_iter(sound.into_iter().flatten().map(|batch| batch.received_unix_ns));
            let hit = (at * 3 / whole.len() + 1) as i64;
            assert_eq!((found, damaged.len()), (Vec::from_iter((1..=3).filter(|&n| n != hit)), 1), "at {at}");
        }
        assert!(read(b"").all(|frame| frame.is_err()) && read(b"").count() == 1);
    }
}
