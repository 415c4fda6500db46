//! Finds which of many short words a line contains.
//!
//! Every byte of a job's output passes here. An automaton waits at each byte for the one before; this looks
//! up each three bytes on their own, which is several times as fast and takes 16 kB.

const SLOT_BITS: u32 = 14;

pub struct Hints {
    /// By the hash of a word's first three bytes: the place of its group, from 1.
    slots: Box<[u8; 1 << SLOT_BITS]>,
    /// Words, each with the bits that it sets.
    groups: Vec<Vec<(&'static str, u64)>>,
}

fn slot([first, second, third]: [u8; 3]) -> usize {
    (u32::from_le_bytes([first, second, third, 0]).wrapping_mul(0x9e37_79b1) >> (32 - SLOT_BITS)) as usize
}

impl Hints {
    pub fn new(words: impl Iterator<Item = (&'static str, u64)>) -> Self {
        let mut hints = Self { slots: Box::new([0; _]), groups: Vec::new() };
        for (word, bits) in words {
            let slot = &mut hints.slots[slot(*word.as_bytes().first_chunk().expect("a hint of three bytes"))];
            if *slot == 0 {
                hints.groups.push(Vec::new());
                *slot = hints.groups.len().try_into().expect("at most 255 hints");
            }
            hints.groups[usize::from(*slot) - 1].push((word, bits));
        }
        hints
    }

    /// The bits of all the words in it.
    pub fn find(&self, line: &str) -> u64 {
        let (line, mut found) = (line.as_bytes(), 0);
        for (start, &window) in line.array_windows().enumerate() {
            if let Some(group) = self.slots[slot(window)].checked_sub(1) {
                for (word, bits) in &self.groups[usize::from(group)] {
                    found |= if line[start..].starts_with(word.as_bytes()) { *bits } else { 0 };
                }
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_plain_search_does() {
        let words = ["aab", "aaba", "abab", "bbb", "béa"];
        let hints = Hints::new(words.into_iter().zip([1, 2, 4, 8, 16]));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let line = String::from_iter((0..random.usize(..9)).map(|_| ['a', 'b', 'é'][random.usize(..3)]));
            let bit = |(index, word): (usize, &&str)| u64::from(line.contains(word)) << index;
            assert_eq!(hints.find(&line), words.iter().enumerate().map(bit).sum::<u64>(), "{line}");
        }
    }
}
