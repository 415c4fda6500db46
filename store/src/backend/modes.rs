//! Who may read and write what we make in a directory.
//!
//! A store whose root others may write is a team's, so its files are the team's whatever the umask says.
//! A copy is never open to more people than its original.

use super::layout;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

pub const STICKY: u32 = 0o1000;
const SET_GROUP: u32 = 0o2000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mode {
    pub bits: u32,
    pub group: u32,
}

impl Mode {
    pub fn of(file: &Metadata) -> Self {
        Self { bits: file.mode() & 0o7777, group: file.gid() }
    }

    /// What is left of it for those who must first pass this folder.
    pub fn within(self, folder: Self) -> Self {
        match folder.bits & 0o001 {
            // It is open to one group, and only another gets to it.
            0 if self.bits & 0o004 == 0 && self.group != folder.group => {
                Self { bits: self.bits & 0o700, ..self }
            }
            0 => Self { bits: self.bits & (folder.bits | 0o700) & !0o007, group: folder.group },
            _ => self,
        }
    }

    /// Of a store's root: the bits of the classes that share this path in it.
    pub fn shared_bits(self, path: &str) -> u32 {
        // In a folder like /tmp, everybody's runs stay their own.
        if self.bits & STICKY != 0 && !layout::is_common(path) {
            return 0;
        }
        [0o070, 0o007]
            .into_iter()
            .filter(|class| self.bits & class & 0o222 != 0)
            .map(|class| self.bits & class)
            .sum()
    }

    /// Of a store's root: the mode for a file or folder at `path` that was made with `new`.
    fn wanted(self, path: &str, new: Self, original: Option<Self>, is_folder: bool) -> Self {
        let (owners, kind) = if is_folder { (0o700, 0o777) } else { (0, 0o666) };
        let kept = owners | (new.bits & SET_GROUP);
        match original {
            Some(Self { bits, group }) if bits & 0o004 == 0 => Self { bits: bits & 0o777 | kept, group },
            _ => {
                // The team may tidy the folders of a copy that everybody could read. Its files stay as they were.
                let allowed = match original {
                    Some(_) if is_folder => 0o070,
                    Some(_) => 0,
                    None => kind,
                };
                let shared = self.shared_bits(path) & allowed;
                let bits = original.unwrap_or(new).bits & 0o777 | kept | shared;
                Self { bits, group: if shared & 0o070 == 0 { new.group } else { self.group } }
            }
        }
    }

    /// Of a store's root: gives that mode to something that we have made.
    pub fn impose(self, path: &str, file: &File, original: Option<Self>) -> io::Result<()> {
        let metadata = file.metadata()?;
        let new = Self::of(&metadata);
        let Self { mut bits, group } = self.wanted(path, new, original, metadata.is_dir());
        if group != new.group && fchown(file, None, Some(group)).is_err() {
            // The group's rights were meant for another group, so it gets only what everybody has.
            bits = bits & !0o070 | (bits & 0o007) << 3;
        }
        if bits != new.bits {
            // Some file systems have no modes, and a mount's options decide.
            let _ = file.set_permissions(PermissionsExt::from_mode(bits));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted(root: u32, path: &str, new: u32, original: Option<u32>) -> u32 {
        let mode = |bits| Mode { bits, group: 1 };
        mode(root).wanted(path, mode(new), original.map(mode), !path.contains('.')).bits
    }

    #[test]
    fn a_teams_store_is_the_teams_whatever_the_umask() {
        assert_eq!(wanted(0o2770, "run", 0o2700, None), 0o2770);
        assert_eq!(wanted(0o2775, "run/a.json", 0o644, None), 0o664);
        assert_eq!(wanted(0o755, "run/a.json", 0o600, None), 0o600);
        assert_eq!(wanted(0o1777, "run/a.json", 0o600, None), 0o600);
        assert_eq!(wanted(0o1777, "report.csv", 0o644, None), 0o666);
    }

    #[test]
    fn a_copy_of_a_private_file_stays_private() {
        assert_eq!(wanted(0o2775, "run/a.sh", 0o600, Some(0o700)), 0o700);
        assert_eq!(wanted(0o2775, "run/a.txt", 0o600, Some(0o644)), 0o644);
        assert_eq!(wanted(0o777, "run", 0o700, Some(0o755)), 0o775);
        assert_eq!(
            Mode { bits: 0o755, group: 1 }.within(Mode { bits: 0o750, group: 2 }),
            Mode { bits: 0o750, group: 2 }
        );
        assert_eq!(Mode { bits: 0o750, group: 1 }.within(Mode { bits: 0o750, group: 2 }).bits, 0o700);
    }
}
