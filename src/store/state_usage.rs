//! How much a state holds, also while an operation is changing it.

use std::io;
use std::os::fd::BorrowedFd;

use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;
use nix::sys::statvfs::fstatvfs;

use crate::host::tree::{self, Entry, Modes, Visitor};
use crate::policy::limits::Quota;
use crate::wire::RunUsage;

/// Asks the quota, which a folder under one reports as the size of its filesystem. Without one, the folder is walked.
pub fn measure(folder: BorrowedFd, quota: Quota) -> RunUsage {
    if let Ok(space) = fstatvfs(folder)
        && space.blocks() * space.fragment_size() == quota.bytes
    {
        let bytes = (space.blocks() - space.blocks_free()) * space.fragment_size();
        return RunUsage { bytes, files: (space.files() - space.files_free()).saturating_sub(1) };
    }
    let mut counter = Counter { seen: RunUsage::default(), files_max: quota.files };
    // A walk that a running operation upsets still gives a lower bound.
    tree::walk(folder, Modes::Keep, &mut counter).ok();
    counter.seen
}

struct Counter {
    seen: RunUsage,
    files_max: u64,
}

impl Visitor for Counter {
    type Error = io::Error;

    fn visit(&mut self, entry: &Entry) -> io::Result<bool> {
        if self.seen.files == self.files_max {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        if let Ok(stat) = fstatat(entry.parent, entry.name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            self.seen.bytes += stat.st_blocks.cast_unsigned() * 512;
            self.seen.files += 1;
        }
        Ok(true)
    }

    fn leave(&mut self, _: &Entry, _: io::Result<()>) -> io::Result<()> {
        Ok(())
    }
}
