//! Keeps a sandbox's unwritten pages from filling its memory.
//!
//! Pages that wait for the throttled disk cannot be reclaimed, so at `memory.max` the kernel would kill a program for
//! writing a file. At `memory.high` it makes the program wait. That would also stall one that needs the memory itself,
//! so the mark moves up ahead of what the program holds.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use super::cgroup::{Cgroup, Memory};

/// The kernel charges in batches of this size, so a smaller change means nothing.
const STEP_BYTES: u64 = 256 << 10;

pub struct Brake {
    cgroup: Cgroup,
    events: File,
    max_bytes: u64,
    high_bytes: u64,
}

/// A tenth below the limit, or a third of the way down to what cannot be reclaimed.
fn mark(max_bytes: u64, pinned_bytes: u64) -> u64 {
    let gap = (max_bytes / 10).min(max_bytes.saturating_sub(pinned_bytes) / 3);
    max_bytes - gap / STEP_BYTES * STEP_BYTES
}

impl Brake {
    pub fn new(cgroup: &Cgroup, max_bytes: u64) -> io::Result<Self> {
        let mut brake = Self { events: cgroup.memory_events()?, cgroup: cgroup.clone(), max_bytes, high_bytes: 0 };
        brake.acknowledge().and_then(|()| brake.adjust(0)).map(|()| brake)
    }

    pub fn narrow(&mut self, max_bytes: u64) -> io::Result<()> {
        self.max_bytes = max_bytes;
        self.adjust(0)
    }

    /// Moves the mark by what the sandbox holds now, and returns that.
    pub fn follow(&mut self) -> io::Result<Memory> {
        self.acknowledge()?;
        let memory = self.cgroup.memory()?;
        self.adjust(memory.pinned_bytes).map(|()| memory)
    }

    fn acknowledge(&self) -> io::Result<()> {
        self.events.read_at(&mut [0; 256], 0).map(drop)
    }

    fn adjust(&mut self, pinned_bytes: u64) -> io::Result<()> {
        let high_bytes = mark(self.max_bytes, pinned_bytes);
        if std::mem::replace(&mut self.high_bytes, high_bytes) == high_bytes {
            return Ok(());
        }
        self.cgroup.set_memory_high(high_bytes)
    }
}

/// It has a priority event once the sandbox has reached the mark.
impl AsFd for Brake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mark_stays_above_what_the_program_holds_and_reaches_the_limit() {
        let max_bytes = 100 << 20;
        assert_eq!([0, 70, 97, 100].map(|mib: u64| mark(max_bytes, mib << 20) >> 20), [90, 90, 99, 100]);
        assert!((0..max_bytes).step_by(4099).all(|pinned| mark(max_bytes, pinned) > pinned));
    }
}
