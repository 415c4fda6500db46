//! Takes secrets out of a text file, and finds them in any other, also inside archives and compressed files.

use super::{LONGEST_VALUE_BYTES, Secrets, replaced, stream};
use std::io::{self, Cursor, Read};
use std::ops::Range;
use std::time::Instant;
use trainmeter_proto::text;

const PIECE_BYTES: u64 = 1 << 20;
/// A zip file is read from its end, so one inside another file is held whole.
const LARGEST_ZIP_BYTES: u64 = 32 << 20;
/// A file may unpack to this much and a hundred times its size.
const UNPACKED_BYTES: u64 = 8 << 20;
const DEEPEST_NESTING: u32 = 8;

/// Why a file cannot be kept.
#[derive(Debug, PartialEq, strum::IntoStaticStr, thiserror::Error)]
pub enum Withheld {
    /// It would be broken without its secret.
    #[strum(serialize = "binary and holding a secret inside")]
    #[error("it is binary and holds a secret")]
    HoldsASecret,
    #[strum(serialize = "packed so that no secret could be found in it")]
    #[error("it is packed so that no secret could be found in it")]
    Unsearchable,
}

impl Secrets {
    /// A file without its secrets. One that has none stays as it is, byte for byte.
    pub fn file(&self, content: Vec<u8>) -> Result<Vec<u8>, Withheld> {
        self.file_until(content, None)
    }

    /// Nothing is unpacked after `deadline`.
    pub fn file_until(&self, content: Vec<u8>, deadline: Option<Instant>) -> Result<Vec<u8>, Withheld> {
        let is_packed = Packing::of(&content).is_some();
        match self.find_in_text(&content).filter(|_| !is_packed) {
            Some((text, spans)) if !spans.is_empty() => Ok(replaced(&text, spans)),
            Some(_) => Ok(content),
            None if !self.find_known(&content, false).is_empty() => Err(Withheld::HoldsASecret),
            None if is_packed => {
                let left_bytes = UNPACKED_BYTES + 100 * content.len() as u64;
                Search { secrets: self, left_bytes, deadline }.file(&mut &content[..], 0).map(|()| content)
            }
            None => Ok(content),
        }
    }

    /// The text and its secrets, unless it is binary.
    fn find_in_text(&self, content: &[u8]) -> Option<(Vec<u8>, Vec<Range<usize>>)> {
        let mut text = Vec::new();
        let _ = text::utf8(content).read_to_end(&mut text);
        if text.contains(&0) {
            return None;
        }
        let spans = self.find(&text, false).into_iter().chain(stream::private_keys(&text, &mut false));
        let spans = spans.filter(|span| !span.is_empty()).collect();
        Some((text, spans))
    }
}

enum Packing {
    Gzip,
    Zstd,
    Bzip2,
    Xz,
    Zip,
    Tar,
    /// 7z, RAR and LZ4.
    Other,
}

impl Packing {
    fn of(start: &[u8]) -> Option<Self> {
        Some(match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Self::Bzip2,
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Self::Xz,
            [b'P', b'K', 3, 4, ..] => Self::Zip,
            [b'7', b'z', 0xbc, 0xaf, ..] | [b'R', b'a', b'r', b'!', 0x1a, ..] | [4, 0x22, 0x4d, 0x18, ..] => {
                Self::Other
            }
            _ if start.get(257..262) == Some(b"ustar") && start.contains(&0) => Self::Tar,
            _ => return None,
        })
    }
}

struct Search<'a> {
    secrets: &'a Secrets,
    left_bytes: u64,
    deadline: Option<Instant>,
}

impl Search<'_> {
    /// Returns whether there was more. Of a file that is cut short, nobody else can read more either.
    fn read(&mut self, file: &mut dyn Read, most_bytes: u64, piece: &mut Vec<u8>) -> Result<bool, Withheld> {
        let known = piece.len();
        let outcome = file.take(most_bytes).read_to_end(piece);
        self.left_bytes =
            self.left_bytes.checked_sub((piece.len() - known) as u64).ok_or(Withheld::Unsearchable)?;
        match outcome {
            _ if self.deadline.is_some_and(|deadline| Instant::now() > deadline) => {
                Err(Withheld::Unsearchable)
            }
            Ok(read) => Ok(read > 0),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            Err(_) => Err(Withheld::Unsearchable),
        }
    }

    fn file(&mut self, file: &mut dyn Read, depth: u32) -> Result<(), Withheld> {
        let mut start = Vec::new();
        self.read(file, PIECE_BYTES, &mut start)?;
        // A packed file's own bytes hold the names and the comments.
        self.piece(&start)?;
        let Some(packing) = Packing::of(&start) else { return self.rest(file, start) };
        let mut unpacked: Box<dyn Read> = match (packing, Cursor::new(start).chain(file)) {
            (Packing::Other, _) => return Err(Withheld::Unsearchable),
            _ if depth == DEEPEST_NESTING => return Err(Withheld::Unsearchable),
            (Packing::Gzip, file) => Box::new(flate2::read::MultiGzDecoder::new(file)),
            (Packing::Zstd, file) => Box::new(zstd::Decoder::new(file).or(Err(Withheld::Unsearchable))?),
            (Packing::Bzip2, file) => Box::new(bzip2::read::MultiBzDecoder::new(file)),
            (Packing::Xz, file) => Box::new(lzma_rust2::XzReader::new(io::BufReader::new(file), true)),
            (Packing::Zip, mut file) => return self.zip(&mut file, depth),
            (Packing::Tar, file) => {
                let mut archive = tar::Archive::new(file);
                archive.set_ignore_zeros(true);
                let mut members = archive.entries().or(Err(Withheld::Unsearchable))?;
                return members.try_for_each(|member| {
                    self.file(&mut member.or(Err(Withheld::Unsearchable))?, depth + 1)
                });
            }
        };
        self.file(&mut unpacked, depth + 1)
    }

    fn zip(&mut self, file: &mut dyn Read, depth: u32) -> Result<(), Withheld> {
        let mut whole = Vec::new();
        self.read(file, LARGEST_ZIP_BYTES, &mut whole)?;
        let mut archive = zip::ZipArchive::new(Cursor::new(whole)).or(Err(Withheld::Unsearchable))?;
        (0..archive.len()).try_for_each(|index| {
            self.file(&mut archive.by_index(index).or(Err(Withheld::Unsearchable))?, depth + 1)
        })
    }

    /// The pieces overlap, so that a secret is whole in one of them.
    fn rest(&mut self, file: &mut dyn Read, mut piece: Vec<u8>) -> Result<(), Withheld> {
        let mut has_more = piece.len() as u64 == PIECE_BYTES;
        while has_more {
            piece.drain(..piece.len().saturating_sub(LONGEST_VALUE_BYTES));
            has_more = self.read(file, PIECE_BYTES, &mut piece)?;
            self.piece(&piece)?;
        }
        Ok(())
    }

    fn piece(&self, piece: &[u8]) -> Result<(), Withheld> {
        let spans = match self.secrets.find_in_text(piece) {
            Some((_, spans)) => spans,
            // In a binary file, any shape may come by chance.
            None => self.secrets.find_known(piece, false),
        };
        if spans.is_empty() { Ok(()) } else { Err(Withheld::HoldsASecret) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_be_unpacked_or_not_in_time_is_not_taken_for_clean() {
        let packed = |window_log| {
            let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
            encoder.window_log(window_log).unwrap();
            io::Write::write_all(&mut encoder, b"loss 0.5").unwrap();
            io::Write::flush(&mut encoder).unwrap();
            encoder.finish().unwrap()
        };
        let secrets = Secrets::default();
        assert_eq!(secrets.file(packed(20)), Ok(packed(20)));
        assert_eq!(secrets.file(packed(28)), Err(Withheld::Unsearchable));
        assert_eq!(secrets.file_until(packed(20), Some(Instant::now())), Err(Withheld::Unsearchable));
    }
}
