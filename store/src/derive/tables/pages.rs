//! Encodes a column as the contents of Parquet's pages.
//!
//! The `parquet` crate's encoders hash every cell. Here a block of equal
//! readings costs nothing, and any other reading is looked up by its distance from the least.

use super::numbers::{BLOCK, Block};
use trainmeter_proto::varint;

/// Numbers that lie further apart get no dictionary. They are mostly counters, which never repeat.
const WIDEST_RANGE: u64 = 1 << 20;

/// Parquet's mix of repeated and bit-packed numbers.
struct Runs {
    bytes: Vec<u8>,
    bits: u32,
}

impl Runs {
    fn repeat(&mut self, number: u32, count: usize) {
        varint::push((count as u64) << 1, &mut self.bytes);
        self.bytes.extend(&number.to_le_bytes()[..self.bits.div_ceil(8) as usize]);
    }

    /// Only the last call may have a count that is no multiple of 8.
    fn pack(&mut self, numbers: impl ExactSizeIterator<Item = u32>) {
        let groups = numbers.len().div_ceil(8);
        varint::push((groups as u64) << 1 | 1, &mut self.bytes);
        let (end, mut held, mut held_bits) = (self.bytes.len() + groups * self.bits as usize, 0_u64, 0);
        for number in numbers {
            (held, held_bits) = (held | u64::from(number) << held_bits, held_bits + self.bits);
            if held_bits >= 32 {
                self.bytes.extend((held as u32).to_le_bytes());
                (held, held_bits) = (held >> 32, held_bits - 32);
            }
        }
        self.bytes.extend(held.to_le_bytes());
        self.bytes.resize(end, 0);
    }
}

/// The start of a data page, from stretches of rows that have a value or have none.
pub fn nulls(stretches: impl Iterator<Item = (bool, usize)>) -> Vec<u8> {
    let (mut runs, mut stretches) = (Runs { bytes: vec![0; 4], bits: 1 }, stretches.peekable());
    while let Some((has_value, mut rows)) = stretches.next() {
        while let Some((_, more)) = stretches.next_if(|next| next.0 == has_value) {
            rows += more;
        }
        runs.repeat(has_value.into(), rows);
    }
    let length = runs.bytes.len() as u32 - 4;
    runs.bytes[..4].copy_from_slice(&length.to_le_bytes());
    runs.bytes
}

/// A column's distinct numbers.
pub struct Dictionary {
    least: i64,
    /// By a number's distance from the least.
    indexes: Vec<u32>,
    /// In order.
    pub numbers: Vec<i64>,
}

impl Dictionary {
    pub fn pays(blocks: &[Block], (least, most): (i64, i64)) -> bool {
        most.abs_diff(least) < WIDEST_RANGE.min((4 * BLOCK * blocks.len()) as u64)
    }

    pub fn of(blocks: &[Block], (least, most): (i64, i64)) -> Self {
        let (mut indexes, room) = (vec![0; most.abs_diff(least) as usize + 1], &mut [0; BLOCK]);
        for block in blocks {
            let numbers = if block.is_constant() { &[block.least] } else { block.unpack(room) };
            numbers.iter().for_each(|number| indexes[(number - least) as usize] = 1);
        }
        let mut numbers = Vec::new();
        for (number, index) in (least..=most).zip(&mut indexes).filter(|(_, index)| **index == 1) {
            *index = numbers.len() as u32;
            numbers.push(number);
        }
        Self { least, indexes, numbers }
    }

    /// Adds each number's index to a data page.
    pub fn encode(&self, blocks: &[Block], mut page: Vec<u8>) -> Vec<u8> {
        let bits = (self.numbers.len().max(2) - 1).ilog2() + 1;
        page.push(bits as u8);
        let (mut runs, room) = (Runs { bytes: page, bits }, &mut [0; BLOCK]);
        let index = |number: &i64| self.indexes[(number - self.least) as usize];
        for alike in blocks.chunk_by(|a, b| a.is_constant() && b.is_constant() && a.least == b.least) {
            match alike {
                [block] if !block.is_constant() => runs.pack(block.unpack(room).iter().map(index)),
                _ => runs.repeat(index(&alike[0].least), alike.iter().map(|block| block.count).sum()),
            }
        }
        runs.bytes
    }
}
