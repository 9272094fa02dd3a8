//! Enlarges a mounted XFS.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use super::checked;

const GROW_DATA: libc::Ioctl = 0x4010_586e;
/// The default of `mkfs.xfs`.
const INODES_MAX_PERCENT: u32 = 25;

/// `struct xfs_growfs_data`.
#[repr(C)]
struct Growth {
    blocks: u64,
    inodes_max_percent: u32,
    padding: u32,
}

/// `folder` is any folder of the filesystem.
pub fn grow(folder: &File, bytes: u64) -> io::Result<()> {
    let blocks = bytes / nix::sys::statvfs::fstatvfs(folder)?.fragment_size();
    let growth = Growth { blocks, inodes_max_percent: INODES_MAX_PERCENT, padding: 0 };
    // SAFETY: the ioctl reads a struct xfs_growfs_data, which this is.
    checked(unsafe { libc::ioctl(folder.as_raw_fd(), GROW_DATA, &raw const growth) }).map(drop)
}
