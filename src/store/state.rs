//! A run's lasting folder: who holds it, and how it is made and removed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::sys::stat::{Mode, fstat, mkdirat};
use nix::unistd::{fchown, fsync};
use parking_lot::Mutex;

use super::index::{self, Index, Queries, Write, count};
use super::{Store, StoreError, now_ms, private_folder, state_usage};
use crate::host::tree::{self, Modes};
use crate::policy::Root;
use crate::policy::limits::{ProfileLimits, Quota};
use crate::wire::{Digest, RunKey, RunUsage};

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
}

enum Holder {
    Alone,
    /// This many requests to the routes, which take turns.
    Routes(usize, Arc<Mutex<()>>),
}

pub(super) struct States {
    path: PathBuf,
    top: OwnedFd,
    index: Arc<Index>,
    host: OnceLock<Box<dyn StateHost>>,
    holders: Mutex<HashMap<String, Holder>>,
}

/// A state's row in the index.
struct Recorded {
    used_ms: i64,
    quota: Quota,
}

impl States {
    pub fn open(path: &Path, index: Arc<Index>) -> io::Result<Self> {
        let top = private_folder(path)?;
        Ok(Self { path: path.to_owned(), top, index, host: OnceLock::new(), holders: Mutex::default() })
    }

    fn lease(self: &Arc<Self>, name: String) -> StateLease {
        StateLease { states: self.clone(), name, folder: OnceLock::new() }
    }

    fn lock_alone(self: &Arc<Self>, name: String) -> Result<StateLease, StoreError> {
        let mut holders = self.holders.lock();
        if holders.contains_key(&name) {
            return Err(busy());
        }
        holders.insert(name.clone(), Holder::Alone);
        Ok(self.lease(name))
    }

    /// Runs `action` for a route. It waits for other routes, and is refused while an operation holds the state.
    pub fn with_turn<T>(
        self: &Arc<Self>,
        run: &RunKey,
        action: impl FnOnce(&StateLease) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let name = index::run_name(run);
        let turn = match self.holders.lock().entry(name.clone()).or_insert_with(|| Holder::Routes(0, Arc::default())) {
            Holder::Alone => return Err(busy()),
            Holder::Routes(requests, turn) => {
                *requests += 1;
                turn.clone()
            }
        };
        let lease = self.lease(name);
        let _turn = turn.lock();
        action(&lease)
    }

    fn row(&self, name: &str) -> rusqlite::Result<Option<Recorded>> {
        self.index.read().one("SELECT used_ms, max_bytes, max_files FROM states WHERE name = ?", [name], |row| {
            Ok(Recorded { used_ms: row.get(0)?, quota: Quota { bytes: count(row, 1)?, files: count(row, 2)? } })
        })
    }

    pub fn usage(&self, run: &RunKey) -> Result<RunUsage, StoreError> {
        let name = index::run_name(run);
        let Some(Recorded { quota, .. }) = self.row(&name)? else { return Ok(RunUsage::default()) };
        let folder = tree::open_folder(self.top.as_fd(), OsStr::new(&folder_name(&name)), Modes::Keep);
        Ok(folder.map(|folder| state_usage::measure(folder.as_fd(), quota)).unwrap_or_default())
    }

    /// Removes the states last used by `used_by_ms`, and says whether none had to be left.
    pub fn expire(self: &Arc<Self>, used_by_ms: i64) -> Result<bool, StoreError> {
        let sql = "SELECT name FROM states WHERE used_ms <= ?";
        let names: Vec<String> = self.index.read().all(sql, [used_by_ms], |row| row.get(0))?;
        let mut all_removed = true;
        for name in names {
            let lease = self.lock_alone(name.clone()).ok();
            // To be held is to be in use.
            let used_ms = if lease.is_some() { 0 } else { now_ms() };
            let sql = "UPDATE states SET used_ms = ?2 WHERE name = ?1 AND used_ms BETWEEN 1 AND ?3";
            self.index.write(Write::Removal, |index| Ok(index.run(sql, (&name, used_ms, used_by_ms))?))?;
            if let Some(Err(error)) = lease.map(|lease| lease.finish_removal()) {
                tracing::error!(%error, run = name, "cannot remove an expired state");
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

fn busy() -> StoreError {
    StoreError::Busy("the run's state is in use; wait for the operation or request that holds it".into())
}

impl Store {
    /// Sets the host, once, before any state is used. Without one there is no owner and no quota.
    pub fn set_state_host(&self, host: Box<dyn StateHost>) {
        assert!(self.states.host.set(host).is_ok(), "the state's host is set once");
    }

    /// Takes a run's state for one operation, without touching the disk.
    pub fn lock_state(&self, run: &RunKey) -> Result<StateLease, StoreError> {
        self.states.lock_alone(index::run_name(run))
    }
}

/// The right to use a run's state, until it is dropped.
pub struct StateLease {
    states: Arc<States>,
    name: String,
    folder: OnceLock<OwnedFd>,
}

impl StateLease {
    fn folder_name(&self) -> String {
        folder_name(&self.name)
    }

    pub fn path(&self) -> PathBuf {
        self.states.path.join(self.folder_name())
    }

    /// Opens the folder, which is made if it is new, and sets its quota.
    pub fn open(&self, quota: Quota) -> Result<BorrowedFd<'_>, StoreError> {
        let recorded = self.live_row()?;
        if recorded.is_none() {
            super::check_disk(&self.states.top, 0)?;
        }
        // The row comes first, so that no folder is ever without an expiry.
        if recorded.is_none_or(|row| row.quota != quota) {
            let row = (&self.name, now_ms(), quota.bytes.cast_signed(), quota.files.cast_signed());
            let sql = "REPLACE INTO states VALUES (?, ?, ?, ?)";
            self.states.index.write(Write::Addition, |index| Ok(index.run(sql, row)?))?;
        }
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

    fn owner(&self) -> Option<u32> {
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
        match self.states.row(&self.name)? {
            Some(Recorded { used_ms: 0, .. }) => self.finish_removal().map(|()| None),
            row => Ok(row),
        }
    }

    /// Removes the folder if its row is marked as deleted.
    pub(super) fn finish_removal(&self) -> Result<(), StoreError> {
        if self.states.row(&self.name)?.is_none_or(|row| row.used_ms != 0) {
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
        let forget = |index: &rusqlite::Connection| Ok(index.run("DELETE FROM states WHERE name = ?", [&self.name])?);
        self.states.index.write(Write::Upkeep, forget).map(drop)
    }
}

impl Drop for StateLease {
    fn drop(&mut self) {
        let mut holders = self.states.holders.lock();
        match holders.get_mut(&self.name) {
            Some(Holder::Routes(requests @ 2.., _)) => *requests -= 1,
            _ => drop(holders.remove(&self.name)),
        }
    }
}
