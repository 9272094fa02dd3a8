//! How much a state holds where no quota counts it, also while an operation is changing it.

use std::io;
use std::os::fd::BorrowedFd;

use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;
use protocol::wire::RunUsage;
use sys::tree::{self, Entry, Modes, Visitor};

pub fn walk(folder: BorrowedFd, files_max: u64) -> RunUsage {
    let mut counter = Counter { seen: RunUsage::default(), files_max };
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
