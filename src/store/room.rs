//! How much more each org may store. None may take all that the others have left.

use std::collections::BTreeMap;
use std::sync::Arc;

use disk::Image;
use parking_lot::Mutex;
use protocol::wire::{OrgId, RunUsage};

use super::index::{Queries, count};
use super::{Space, Store, StoreError};

/// The bytes of each org's uploads in progress.
pub(super) type Arriving = Arc<Mutex<BTreeMap<OrgId, u64>>>;

/// Counts one upload against its org, until it is dropped.
pub struct Arrival {
    all: Arriving,
    org: OrgId,
    bytes: u64,
}

impl Drop for Arrival {
    fn drop(&mut self) {
        let mut all = self.all.lock();
        match all.get_mut(&self.org) {
            Some(bytes) if *bytes > self.bytes => *bytes -= self.bytes,
            _ => drop(all.remove(&self.org)),
        }
    }
}

impl Store {
    pub fn space(&self) -> Result<Space, StoreError> {
        Ok(Space::of(self.blobs.folder(), self.limits.org_percent)?)
    }

    /// The disk as it would be if it grew all that it may.
    pub fn space_when_grown(&self) -> Result<Space, StoreError> {
        let (space, more) = (self.space()?, self.states.disk.image.as_deref().map_or(0, Image::growable_bytes));
        Ok(Space { size: space.size + more, free: space.free + more, ..space })
    }

    /// Enlarges the disk by a step, and says whether it could.
    pub fn grow(&self) -> bool {
        self.states.disk.image.as_deref().is_some_and(Image::grow)
    }

    fn held_by(&self, org: &OrgId, space: Space) -> Result<u64, StoreError> {
        let sql = "SELECT bytes, files FROM totals WHERE org = ?";
        let artifacts = self.index.read().one(sql, [org.as_str()], usage)?.unwrap_or_default();
        let (states, in_states) = self.states.total(Some(org))?;
        let arriving = self.arriving.lock().get(org).copied().unwrap_or(0);
        let in_roots = self.in_roots_of(org)?;
        let files = artifacts.files + in_states.files + states + in_roots.files;
        let stored = artifacts.bytes + in_states.bytes + in_roots.bytes + files * space.file_bytes;
        // What it holds open beyond what it stores has been deleted, and still takes room.
        Ok(stored.max(self.pins.bytes_of(org)) + arriving)
    }

    /// What the org may add to `pending` bytes that are on the disk and not yet in the index. The disk grows if that
    /// is less than `wanted`, and the answer is exact only then.
    pub(super) fn room_beside(&self, org: &OrgId, pending: u64, wanted: u64) -> Result<i64, StoreError> {
        loop {
            let space = self.space()?;
            if space.sure_room() > wanted {
                return Ok(space.sure_room().cast_signed());
            }
            let room = space.room_beside(self.held_by(org, space)? + pending);
            if i128::from(room) >= wanted.into() || !self.grow() {
                return Ok(room);
            }
        }
    }

    /// What the org may add: at least `wanted`, if that can be had.
    pub fn org_room(&self, org: &OrgId, wanted: u64) -> Result<u64, StoreError> {
        Ok(self.room_beside(org, 0, wanted)?.max(0).cast_unsigned())
    }

    /// Refuses unless the org may store `bytes` more.
    pub fn check_disk(&self, org: &OrgId, bytes: u64) -> Result<(), StoreError> {
        if self.org_room(org, bytes.max(1))? >= bytes.max(1) { Ok(()) } else { Err(self.no_room(bytes)) }
    }

    pub(super) fn no_room(&self, bytes: u64) -> StoreError {
        if self.space().is_ok_and(|space| i128::from(space.spare()) <= bytes.into()) {
            return nix::Error::ENOSPC.into();
        }
        StoreError::Full(
            "the org's share of the host's data disk is used up (store.orgPercent); delete runs, which \
             `sandbox-supervisor runs` lists, or images and snapshots"
                .into(),
        )
    }

    pub fn begin_upload(&self, org: &OrgId) -> Arrival {
        Arrival { all: Arc::clone(&self.arriving), org: org.clone(), bytes: 0 }
    }

    /// Refuses the upload's next `bytes`, or counts them.
    pub fn admit_piece(&self, upload: &mut Arrival, bytes: u64) -> Result<(), StoreError> {
        self.check_disk(&upload.org, bytes)?;
        *upload.all.lock().entry(upload.org.clone()).or_default() += bytes;
        upload.bytes += bytes;
        Ok(())
    }

    /// Why somebody will soon be refused, if that is so.
    pub fn shortage(&self) -> Result<Option<String>, StoreError> {
        let space = self.space_when_grown()?;
        if space.spare() < (space.size / 8).cast_signed() {
            return Ok(Some("the store is nearly full".to_owned()));
        }
        if space.sure_room() > space.size / 4 {
            return Ok(None);
        }
        let mut orgs: Vec<String> =
            self.index.read().all("SELECT org FROM totals WHERE files > 0", [], |row| row.get(0))?;
        orgs.extend(self.states.orgs()?.into_iter().chain(self.orgs_with_roots()?));
        for org in orgs.into_iter().filter_map(|org| OrgId::try_from(org).ok()) {
            let held = self.held_by(&org, space)?;
            if space.room_beside(held) < (held.min(space.size) / 3).cast_signed() {
                return Ok(Some(format!("the org {org} holds {} MiB, over three quarters of its share", held >> 20)));
            }
        }
        Ok(None)
    }
}

fn usage(row: &rusqlite::Row) -> rusqlite::Result<RunUsage> {
    Ok(RunUsage { bytes: count(row, 0)?, files: count(row, 1)? })
}
