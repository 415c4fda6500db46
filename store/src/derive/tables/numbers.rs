//! The cells of one column that are not null, while they wait for their file.
//!
//! They wait for minutes, in every open run, and most readings hardly change. So each block of them is kept as its
//! least, and as few bytes for each as its distance from that needs. Arrow's builders would take ten times the memory.

pub const BLOCK: usize = 256;

#[derive(Clone, Default)]
pub struct Numbers {
    /// Those that do not yet fill a block.
    open: Vec<i64>,
    blocks: Vec<Block>,
}

#[derive(Clone)]
pub struct Block {
    pub least: i64,
    most: i64,
    pub count: usize,
    /// The lowest byte of every distance, then the next, and so on.
    planes: Box<[u8]>,
}

impl Block {
    pub fn is_constant(&self) -> bool {
        self.planes.is_empty()
    }

    pub fn unpack<'a>(&self, room: &'a mut [i64; BLOCK]) -> &'a [i64] {
        let numbers = &mut room[..self.count];
        numbers.fill(self.least);
        for (plane, bytes) in self.planes.chunks(self.count).enumerate() {
            for (number, &byte) in numbers.iter_mut().zip(bytes) {
                *number = number.wrapping_add(i64::from(byte) << (8 * plane));
            }
        }
        numbers
    }
}

impl Numbers {
    #[inline]
    pub fn push(&mut self, number: i64) {
        self.open.push(number);
        if self.open.len() == BLOCK {
            self.end_block();
        }
    }

    #[inline(never)]
    fn end_block(&mut self) {
        let Some(&first) = self.open.first() else { return };
        let (mut least, mut most) = (first, first);
        if self.open.iter().fold(0, |differences, number| differences | number ^ first) != 0 {
            self.open.iter().for_each(|&number| (least, most) = (least.min(number), most.max(number)));
        }
        let width = (64 - most.abs_diff(least).leading_zeros()).div_ceil(8) as usize;
        let mut planes = Vec::with_capacity(width * self.open.len());
        for plane in 0..width {
            planes.extend(
                self.open.iter().map(|number| (number.wrapping_sub(least) as u64 >> (8 * plane)) as u8),
            );
        }
        self.blocks.push(Block { least, most, count: self.open.len(), planes: planes.into() });
        self.open.clear();
    }

    /// With the least and the most of all, if there are any.
    pub fn into_blocks(mut self) -> (Vec<Block>, Option<(i64, i64)>) {
        self.end_block();
        let ranges = self.blocks.iter().map(|block| (block.least, block.most));
        let range = ranges.reduce(|all, one| (all.0.min(one.0), all.1.max(one.1)));
        (self.blocks, range)
    }
}
