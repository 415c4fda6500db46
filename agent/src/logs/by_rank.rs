//! Tells the lines of a launcher's output apart by the prefixes that name their ranks.

use super::launchers::Unwrapper;
use super::lines::Splitter;

#[derive(Default)]
pub struct RankLines(Splitter, Unwrapper);

/// torchrun's own prefix has a rank's number on its node.
fn rank_of(origin: &str, ranks_here: &[u32]) -> Option<u32> {
    let innermost = origin.rsplit(' ').next()?;
    let (word, number) = innermost.split_at(innermost.find(|first: char| first.is_ascii_digit())?);
    let number = number.parse().ok()?;
    match word {
        "" | "rank" => Some(number),
        "default" => ranks_here.get(number as usize).copied().or(Some(number)),
        _ => None,
    }
}

impl RankLines {
    /// Passes on each whole line that names its rank, without the prefix.
    pub fn push(&mut self, bytes: &[u8], ranks_here: &[u32], mut emit: impl FnMut(u32, &str)) {
        let Self(splitter, unwrapper) = self;
        splitter.push(bytes, 0, 0, |piece| {
            unwrapper.push(piece, &mut |line| {
                rank_of(line.origin, ranks_here).into_iter().for_each(|rank| emit(rank, line.text))
            });
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launchers_prefix_names_the_rank() {
        let (log, mut found) = (b"[default1]:a\nplain\n[1,3]<stdout>:b\n 2: c\n[rank7]: d\n", Vec::new());
        RankLines::default().push(log, &[8, 9], |rank, line| found.push(format!("{rank}{}", line.trim())));
        assert_eq!(found, ["9a", "3b", "2c", "7d"]);
    }
}
