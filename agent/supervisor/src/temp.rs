//! Where temporary files go.

use nix::sys::statfs::statfs;
use nix::sys::statvfs::FsFlags;
use std::env;
use std::path::PathBuf;

/// `statfs` types of NFS, SMB (two), Lustre, GPFS, Ceph, BeeGFS, PanFS, WekaFS and FUSE.
const SHARED_FILE_SYSTEMS: [u32; 10] = [
    0x6969,
    0xff53_4d42,
    0xfe53_4d42,
    0x0bd0_0bd0,
    0x4750_4653,
    0x00c3_6400,
    0x1983_0326,
    0xaad7_aaea,
    0x1803_1977,
    0x6573_5546,
];

/// Best first. Clusters often point `TMPDIR` at a shared file system, whose outage must not stall the job.
pub fn temp_folders() -> Vec<PathBuf> {
    let is_shared = |path: &PathBuf| {
        statfs(path).is_ok_and(|found| SHARED_FILE_SYSTEMS.contains(&(found.filesystem_type().0 as u32)))
    };
    let is_read_only =
        |path: &PathBuf| statfs(path).is_ok_and(|found| found.flags().contains(FsFlags::ST_RDONLY));
    let mut folders = vec![env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
    folders.sort_by_cached_key(|path| (is_read_only(path), is_shared(path)));
    folders
}
