//! A run's lasting folder: who holds it, and how it is made and removed.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use disk::{Image, Quotas};
use nix::errno::Errno;
use nix::sys::stat::{Mode, fstat, mkdirat};
use nix::unistd::{fchown, fsync};
use policy::limits::Quota;
use protocol::wire::{Digest, RunKey, RunUsage};
use sys::tree::{self, Modes};

use super::index::{self, Index, Queries, Write, count};
use super::state_sizes::Sizes;
use super::users::{Hold, Role, Users};
use super::{Store, StoreError, private_folder, state_usage};

/// The disk under the store. The default has neither quotas nor an image.
#[derive(Default)]
pub struct DataDisk {
    pub quotas: Option<Arc<Quotas>>,
    pub image: Option<Arc<Image>>,
    /// The uid and gid that state files belong to. An ordinary user cannot give files away, and has none.
    pub state_owner: Option<u32>,
    /// For a state that no operation has used yet.
    pub state_quota: Quota,
}

pub(super) struct States {
    pub top: OwnedFd,
    pub index: Arc<Index>,
    pub sizes: Sizes,
    pub disk: DataDisk,
    users: Arc<Users>,
}

/// A state's row in the index.
struct Recorded {
    is_deleted: bool,
    quota: Quota,
}

impl States {
    pub fn open(path: &Path, index: Arc<Index>, users: Arc<Users>, disk: DataDisk) -> io::Result<Self> {
        Ok(Self { top: private_folder(path)?, index, sizes: Sizes::default(), disk, users })
    }

    fn lease(self: &Arc<Self>, name: &str, role: Role) -> Result<StateLease, StoreError> {
        Ok(StateLease { states: self.clone(), folder: OnceLock::new(), hold: self.users.enter(name, role)?, role })
    }

    /// Takes a state for one request. It waits for other requests, and is refused while an operation holds the state.
    pub fn take_turn(self: &Arc<Self>, run: &RunKey) -> Result<StateLease, StoreError> {
        self.lease(&index::run_name(run), Role::StateRequest)
    }

    fn row(&self, name: &str) -> rusqlite::Result<Option<Recorded>> {
        self.index.read().one("SELECT is_deleted, max_bytes, max_files FROM states WHERE name = ?", [name], |row| {
            Ok(Recorded { is_deleted: row.get(0)?, quota: Quota { bytes: count(row, 1)?, files: count(row, 2)? } })
        })
    }

    /// A state's folder and quota, whoever holds it.
    pub fn peek(&self, name: &str) -> Result<Option<(OwnedFd, Quota)>, StoreError> {
        let Some(Recorded { is_deleted: false, quota }) = self.row(name)? else { return Ok(None) };
        match tree::open_folder(self.top.as_fd(), OsStr::new(&folder_name(name)), Modes::Override) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            folder => Ok(Some((folder?, quota))),
        }
    }

    pub fn usage(&self, name: &str) -> Result<RunUsage, StoreError> {
        let Some(Recorded { quota, .. }) = self.row(name)? else { return Ok(RunUsage::default()) };
        let Ok(folder) = tree::open_folder(self.top.as_fd(), OsStr::new(&folder_name(name)), Modes::Keep) else {
            return Ok(RunUsage::default());
        };
        let record = self.disk.quotas.as_ref().and_then(|quotas| quotas.read_folder(folder.as_fd()).ok());
        Ok(match record.filter(|record| record.max_bytes > 0) {
            Some(record) => RunUsage { bytes: record.used_bytes, files: record.used_files.saturating_sub(1) },
            None => state_usage::walk(folder.as_fd(), quota.files),
        })
    }

    /// Removes the folder of a state that is marked as deleted. An operation that holds it does that itself.
    pub fn finish_removal(self: &Arc<Self>, name: &str) -> Result<(), StoreError> {
        self.lease(name, Role::StateRequest).map_or(Ok(()), |lease| lease.finish_removal())
    }

    /// Removes the folders of all deleted states, and says whether none had to be left.
    pub fn purge(self: &Arc<Self>) -> Result<bool, StoreError> {
        let names: Vec<String> =
            self.index.read().all("SELECT name FROM states WHERE is_deleted", [], |row| row.get(0))?;
        let mut all_removed = true;
        for name in names {
            if let Err(error) = self.finish_removal(&name) {
                tracing::error!(%error, run = name, "cannot remove a deleted state");
                all_removed = false;
            }
        }
        Ok(all_removed)
    }
}

/// Two ids together can be longer than a file's name may be, so a folder has their hash for a name.
fn folder_name(run_name: &str) -> String {
    Digest::of(run_name).as_str().trim_start_matches("sha256:").to_owned()
}

impl Store {
    /// Refuses a state that does not exist yet, if its org has no room.
    pub fn admit_state(&self, run: &RunKey) -> Result<(), StoreError> {
        let exists = self.states.row(&index::run_name(run))?.is_some_and(|row| !row.is_deleted);
        if exists { Ok(()) } else { self.check_disk(&run.org, 0) }
    }

    /// Takes a run's state for one operation, without touching the disk or waiting. Only another operation stops it.
    pub fn lock_state(&self, run: &RunKey) -> Result<StateLease, StoreError> {
        self.states.lease(&index::run_name(run), Role::StateOperation)
    }
}

/// The right to use a run's state, until it is dropped.
pub struct StateLease {
    states: Arc<States>,
    folder: OnceLock<OwnedFd>,
    hold: Hold,
    role: Role,
}

impl StateLease {
    pub(super) fn folder_name(&self) -> String {
        folder_name(&self.hold.name)
    }

    /// Opens the folder, which is made if it is new, and sets its quota. An operation first waits for a request in progress.
    pub fn open(&self, quota: Quota) -> Result<BorrowedFd<'_>, StoreError> {
        if self.role == Role::StateOperation {
            self.hold.outlast(Role::StateRequest);
        }
        let recorded = self.live_row()?;
        // The row comes first, so that the index knows of every folder.
        if recorded.is_none_or(|row| row.quota != quota) {
            let row = (&self.hold.name, quota.bytes.cast_signed(), quota.files.cast_signed());
            let sql = "INSERT INTO states (name, max_bytes, max_files) VALUES (?1, ?2, ?3)
                       ON CONFLICT (name) DO UPDATE SET max_bytes = ?2, max_files = ?3";
            self.states.index.write(Write::Addition, |index| {
                index::enter_run(index, &self.hold.name)?;
                Ok(index.run(sql, row)?)
            })?;
        }
        self.states.sizes.opened(&self.hold.name);
        match mkdirat(&self.states.top, &*self.folder_name(), Mode::S_IRWXU) {
            Err(Errno::EEXIST) => {}
            made => made.and_then(|()| fsync(&self.states.top))?,
        }
        let folder = self.open_folder()?;
        self.states.disk.quotas.iter().try_for_each(|quotas| quotas.assign_lasting(folder.as_fd(), quota))?;
        if Some(fstat(&folder)?.st_uid) != self.owner() {
            self.give_away(folder.as_fd())?;
        }
        Ok(self.folder.get_or_init(|| folder).as_fd())
    }

    pub(super) fn open_folder(&self) -> io::Result<OwnedFd> {
        tree::open_folder(self.states.top.as_fd(), OsStr::new(&self.folder_name()), Modes::Override)
    }

    pub(super) fn owner(&self) -> Option<u32> {
        self.states.disk.state_owner
    }

    pub(super) fn give_away(&self, file: BorrowedFd) -> nix::Result<()> {
        self.owner().map_or(Ok(()), |id| fchown(file, Some(id.into()), Some(id.into())))
    }

    /// The quota that the last operation gave the folder.
    pub(super) fn quota(&self) -> Result<Quota, StoreError> {
        Ok(self.live_row()?.map_or(self.states.disk.state_quota, |row| row.quota))
    }

    /// A removal that was cut short is finished first, so that nobody sees half a state.
    fn live_row(&self) -> Result<Option<Recorded>, StoreError> {
        match self.states.row(&self.hold.name)? {
            Some(Recorded { is_deleted: true, .. }) => self.finish_removal().map(|()| None),
            row => Ok(row),
        }
    }

    /// Removes the folder if its row is marked as deleted.
    fn finish_removal(&self) -> Result<(), StoreError> {
        if self.states.row(&self.hold.name)?.is_none_or(|row| !row.is_deleted) {
            return Ok(());
        }
        match self.open_folder() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            folder => {
                let folder = folder?;
                tree::empty(folder.as_fd())?;
                self.states.disk.quotas.iter().try_for_each(|quotas| quotas.release(folder.as_fd()))?;
                tree::remove(self.states.top.as_fd(), OsStr::new(&self.folder_name()))?;
                fsync(&self.states.top)?;
            }
        }
        self.states.sizes.removed(&self.hold.name);
        let forget =
            |index: &rusqlite::Connection| Ok(index.run("DELETE FROM states WHERE name = ?", [&self.hold.name])?);
        self.states.index.write(Write::Upkeep, forget).map(drop)
    }
}

impl Drop for StateLease {
    fn drop(&mut self) {
        self.states.sizes.used(&self.hold.name, self.folder.get().is_some());
    }
}
