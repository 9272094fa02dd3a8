//! The data disk's size and free room, and how much of that is for whom.

use std::os::fd::BorrowedFd;

use nix::sys::statfs::{EXT4_SUPER_MAGIC, fstatfs};

/// An eighth of the disk, up to this much, is left to workspaces, so that a full store does not stop operations.
const WORKSPACE_RESERVE_MAX_BYTES: u64 = 1 << 30;
const BLOCK_BYTES: u64 = 4096;
/// For a filesystem without a size, such as an unlimited tmpfs.
const BOUNDLESS_BYTES: u64 = 1 << 56;

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub size: u64,
    pub free: u64,
    /// What one file counts for, besides its content.
    pub file_bytes: u64,
    /// One org's part of the room that the others leave.
    pub org_percent: u64,
}

impl Space {
    pub(super) fn of(folder: BorrowedFd<'_>, org_percent: u64) -> nix::Result<Self> {
        let disk = fstatfs(folder)?;
        let bytes = |blocks: u64| blocks.saturating_mul(disk.block_size() as u64).min(BOUNDLESS_BYTES);
        let (size, free) = (bytes(disk.blocks()), bytes(disk.blocks_available()));
        let space = Self { size, free, file_bytes: BLOCK_BYTES, org_percent };
        Ok(if size == 0 {
            Self { size: BOUNDLESS_BYTES, free: BOUNDLESS_BYTES, ..space }
        } else if disk.filesystem_type() == EXT4_SUPER_MAGIC {
            // Its inodes can run out before its blocks do.
            let file_bytes = size / disk.files().max(1);
            Self { free: free.min(disk.files_free() * file_bytes), file_bytes, ..space }
        } else {
            space
        })
    }

    fn reserve(self) -> u64 {
        (self.size / 8).min(WORKSPACE_RESERVE_MAX_BYTES)
    }

    /// All that is free, less what the daemon itself needs.
    pub fn for_workspaces(self) -> u64 {
        self.free.saturating_sub(self.reserve() / 4)
    }

    /// What all orgs together may still store. Negative once that has eaten into the reserve.
    pub fn spare(self) -> i64 {
        self.free.cast_signed() - self.reserve().cast_signed()
    }

    pub fn share_of(self, bytes: u64) -> u64 {
        bytes / 100 * self.org_percent
    }

    pub fn is_half_used(self) -> bool {
        self.free < self.size / 2
    }

    /// What an org that holds this much may add. Negative once it is past its share.
    pub fn room_beside(self, held: u64) -> i64 {
        // Files that share their blocks add up to more than is in use.
        let held = held.min(self.size.saturating_sub(self.free));
        let share = self.share_of(held.saturating_add_signed(self.spare()));
        self.spare().min(share.cast_signed() - held.cast_signed())
    }

    /// What any org may add, whatever it holds.
    pub fn sure_room(self) -> u64 {
        self.room_beside(u64::MAX).max(0).cast_unsigned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn each_org_that_takes_all_it_may_leaves_room_for_the_next() {
        let mut space = Space { size: 17 * GIB, free: 17 * GIB, file_bytes: BLOCK_BYTES, org_percent: 75 };
        for expected in [12 * GIB, 3 * GIB, 3 * GIB / 4] {
            let room = space.room_beside(0).cast_unsigned();
            assert!(room.abs_diff(expected) < 1000, "{room}");
            space.free -= room;
            assert_eq!((space.room_beside(room), space.sure_room()), (0, 0));
        }
        assert_eq!(Space { free: GIB / 2, ..space }.room_beside(0), -(GIB as i64) / 2);
    }
}
