//! A run's lasting folder: who holds it, and how it is made and removed.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::sys::stat::{Mode, fstat, mkdirat};
use nix::unistd::{fchown, fsync};

use super::index::{self, Index, Queries, Write, count};
use super::state_sizes::Sizes;
use super::users::{Hold, Role, Users};
use super::{Store, StoreError, private_folder, state_usage};
use policy::Root;
use policy::limits::{ProfileLimits, Quota};
use protocol::wire::{Digest, RunKey, RunUsage};
use sys::tree::{self, Modes};

/// What the host does for a state folder.
pub trait StateHost: Send + Sync {
    /// The uid and gid that state files belong to. An ordinary user cannot give files away, and has none.
    fn owner(&self) -> Option<u32>;
    /// Sets the folder's quota: first while it is still empty, then at each use.
    fn limit(&self, dir: BorrowedFd, quota: Quota) -> io::Result<()>;
    /// Gives up the quota of a folder that was emptied and is about to go.
    fn release(&self, dir: BorrowedFd) -> io::Result<()>;
    /// The quota of a folder that no operation has used yet.
    fn default_quota(&self) -> Quota;
    /// What the folder's quota has counted, if it has one.
    fn usage(&self, _dir: BorrowedFd) -> Option<RunUsage> {
        None
    }
    /// How much the disk may still grow.
    fn growable_bytes(&self) -> u64 {
        0
    }
    /// Enlarges the disk by a step, and says whether it could.
    fn grow(&self) -> bool {
        false
    }
}

pub(super) struct States {
    path: PathBuf,
    top: OwnedFd,
    pub index: Arc<Index>,
    pub sizes: Sizes,
    host: OnceLock<Box<dyn StateHost>>,
    users: Arc<Users>,
}

/// A state's row in the index.
struct Recorded {
    is_deleted: bool,
    quota: Quota,
}

impl States {
    pub fn open(path: &Path, index: Arc<Index>, users: Arc<Users>) -> io::Result<Self> {
        let top = private_folder(path)?;
        Ok(Self { path: path.to_owned(), top, index, sizes: Sizes::default(), host: OnceLock::new(), users })
    }

    pub fn host(&self) -> Option<&dyn StateHost> {
        self.host.get().map(Box::as_ref)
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

    pub fn usage(&self, name: &str) -> Result<RunUsage, StoreError> {
        let Some(Recorded { quota, .. }) = self.row(name)? else { return Ok(RunUsage::default()) };
        let Ok(folder) = tree::open_folder(self.top.as_fd(), OsStr::new(&folder_name(name)), Modes::Keep) else {
            return Ok(RunUsage::default());
        };
        let counted = self.host().and_then(|host| host.usage(folder.as_fd()));
        Ok(counted.unwrap_or_else(|| state_usage::walk(folder.as_fd(), quota.files)))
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
    /// Sets the host, once, before any state is used. Without one there is no owner and no quota.
    pub fn set_state_host(&self, host: Box<dyn StateHost>) {
        assert!(self.states.host.set(host).is_ok(), "the state's host is set once");
    }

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
    fn folder_name(&self) -> String {
        folder_name(&self.hold.name)
    }

    pub fn path(&self) -> PathBuf {
        self.states.path.join(self.folder_name())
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
        if let Some(host) = self.states.host.get() {
            host.limit(folder.as_fd(), quota)?;
        }
        if Some(fstat(&folder)?.st_uid) != self.owner() {
            self.give_away(folder.as_fd())?;
        }
        Ok(self.folder.get_or_init(|| folder).as_fd())
    }

    pub(super) fn open_folder(&self) -> io::Result<OwnedFd> {
        tree::open_folder(self.states.top.as_fd(), OsStr::new(&self.folder_name()), Modes::Override)
    }

    pub(super) fn owner(&self) -> Option<u32> {
        self.states.host.get()?.owner()
    }

    pub(super) fn give_away(&self, file: BorrowedFd) -> nix::Result<()> {
        self.owner().map_or(Ok(()), |id| fchown(file, Some(id.into()), Some(id.into())))
    }

    /// The quota that the last operation gave the folder.
    pub(super) fn quota(&self) -> Result<Quota, StoreError> {
        let host = self.states.host.get().map(|host| host.default_quota());
        let quota = self.live_row()?.map(|row| row.quota).or(host);
        Ok(quota.or(ProfileLimits::default().quota(Root::State)).unwrap_or_default())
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
                self.states.host.get().map_or(Ok(()), |host| host.release(folder.as_fd()))?;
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
