//! The layers on disk: how one is made, who keeps it, and when it goes.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::{fs, io};

use controls::faults::Step;
use disk::Quotas;
use nix::fcntl::renameat;
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat, mkdirat};
use nix::unistd::{fchown, syncfs};
use parking_lot::Mutex;
use policy::limits::Quota;
use protocol::wire::{OrgId, RunUsage};
use rusqlite::Connection;
use sys::tree::{self, Modes};

use super::step;
use crate::index::{Index, Queries, Write, count, integer};
use crate::{DataDisk, StoreError, private_folder, state_usage};

/// It lies under every stack, and holds nothing.
const EMPTY_LAYER: &str = "0";
const TREE: &str = "tree";
const WORK: &str = "work";

pub struct Layers {
    path: PathBuf,
    top: OwnedFd,
    index: Arc<Index>,
    quotas: Option<Arc<Quotas>>,
    owner: Option<u32>,
    last_id: AtomicI64,
    /// How many use each layer now. It is locked from a look-up to its pin, and while a row is removed.
    pins: Mutex<HashMap<i64, usize>>,
}

/// A stack of layers that stay while this lives.
pub struct Pins {
    layers: Arc<Layers>,
    ids: Vec<i64>,
}

/// A tree in the making, and a folder beside it for what that takes. Both go with it, or at the next start.
pub struct Draft {
    layers: Arc<Layers>,
    id: i64,
    folder: OwnedFd,
}

impl Layers {
    /// Also removes what a crash left.
    pub fn open(path: PathBuf, index: Arc<Index>, disk: &DataDisk) -> anyhow::Result<Arc<Self>> {
        index.write(Write::Removal, |index| Ok(index.execute_batch(include_str!("schema.sql"))?))?;
        let ids = index.read().all("SELECT id FROM layers", [], integer)?;
        let (top, last_id) = (private_folder(&path)?, AtomicI64::new(ids.iter().copied().max().unwrap_or(0)));
        let (quotas, owner) = (disk.quotas.clone(), disk.state_owner);
        let layers = Arc::new(Self { path, top, index, quotas, owner, last_id, pins: Mutex::default() });
        layers.give_away(layers.top.as_fd())?;
        layers.give_away(private_folder(&layers.path.join(EMPTY_LAYER))?.as_fd())?;

        let known: HashSet<OsString> = ids.iter().chain([&0]).map(|id| id.to_string().into()).collect();
        for entry in fs::read_dir(&layers.path)? {
            Some(entry?.file_name()).filter(|name| !known.contains(name)).inspect(|name| layers.remove(name));
        }
        layers.collect(&ids);
        Ok(layers)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn owner(&self) -> Option<u32> {
        self.owner
    }

    fn give_away(&self, folder: BorrowedFd<'_>) -> nix::Result<()> {
        self.owner.map_or(Ok(()), |id| fchown(folder, Some(id.into()), Some(id.into())))
    }

    pub fn folder(&self, id: i64) -> io::Result<OwnedFd> {
        tree::open_folder(self.top.as_fd(), id.to_string().as_ref(), Modes::Keep)
    }

    pub fn sync(&self) -> nix::Result<()> {
        syncfs(&self.top)
    }

    pub fn usage(&self, ids: &[i64]) -> rusqlite::Result<RunUsage> {
        ids.iter().try_fold(RunUsage::default(), |sum, id| {
            let read = |row: &rusqlite::Row| Ok((count(row, 0)?, count(row, 1)?));
            let sizes = self.index.read().one("SELECT bytes, files FROM layers WHERE id = ?", [id], read)?;
            let (bytes, files) = sizes.unwrap_or_default();
            Ok(RunUsage { bytes: sum.bytes + bytes, files: sum.files + files })
        })
    }

    /// Pins the layers that `find` names. None can go between the two.
    pub fn pin(
        self: &Arc<Self>,
        find: impl FnOnce(&Connection) -> rusqlite::Result<Vec<i64>>,
    ) -> rusqlite::Result<Pins> {
        let mut pins = self.pins.lock();
        let ids = find(&self.index.read())?;
        ids.iter().for_each(|id| *pins.entry(*id).or_default() += 1);
        Ok(Pins { layers: Arc::clone(self), ids })
    }

    /// With a quota, it has a project of its own.
    pub fn draft(self: &Arc<Self>, quota: Option<Quota>) -> Result<Draft, StoreError> {
        let make = |parent: BorrowedFd<'_>, name: &str| -> io::Result<OwnedFd> {
            mkdirat(parent, name, Mode::from_bits_truncate(0o755))?;
            let folder = tree::open_folder(parent, name.as_ref(), Modes::Keep)?;
            Ok(self.give_away(folder.as_fd()).map(|()| folder)?)
        };
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let draft = Draft { layers: Arc::clone(self), id, folder: make(self.top.as_fd(), &draft_name(id))? };
        if let Some((quotas, quota)) = self.quotas.as_ref().zip(quota) {
            quotas.assign_lasting(draft.folder.as_fd(), quota)?;
        }
        [TREE, WORK].into_iter().try_for_each(|name| make(draft.folder.as_fd(), name).map(drop))?;
        Ok(draft)
    }

    /// Removes those of `ids` that no root has and nobody uses. After a failure the next start does.
    pub fn collect(&self, ids: &[i64]) {
        let forget_unused = || -> Result<Vec<i64>, StoreError> {
            let (pins, mut unused) = (self.pins.lock(), Vec::new());
            for id in ids.iter().filter(|id| !pins.contains_key(id)) {
                let has_root = self.index.read().one("SELECT 1 FROM stacks WHERE layer = ?", [id], integer)?.is_some();
                unused.extend((!has_root).then_some(*id));
            }
            if unused.is_empty() {
                return Ok(unused);
            }
            self.index.write(Write::Removal, |index| {
                let forget = |id| index.all("DELETE FROM layers WHERE id = ? RETURNING id", [id], integer);
                Ok(unused.iter().map(forget).collect::<rusqlite::Result<Vec<_>>>()?.concat())
            })
        };
        match forget_unused() {
            Ok(unused) if unused.is_empty() => {}
            Ok(unused) => {
                let _ = step(Step::RemoveLayers);
                unused.iter().for_each(|id| self.remove(id.to_string().as_ref()));
                self.index.restore_reserve();
            }
            Err(error) => tracing::warn!(%error, "cannot remove unused layers yet"),
        }
    }

    fn remove(&self, name: &OsStr) {
        let remove = || {
            let folder = tree::open_folder(self.top.as_fd(), name, Modes::Override)?;
            self.quotas.iter().try_for_each(|quotas| quotas.release(folder.as_fd()))?;
            tree::remove(self.top.as_fd(), name)
        };
        if let Err(error) = remove() {
            tracing::warn!(%error, ?name, "cannot remove a layer's files yet");
        }
    }
}

fn draft_name(id: i64) -> String {
    format!("draft-{id}")
}

impl Pins {
    /// Lowest first.
    pub fn ids(&self) -> &[i64] {
        &self.ids
    }

    /// Puts the layer with this key on top, and says whether there is one.
    pub(super) fn push_known(&mut self, key: &str) -> rusqlite::Result<bool> {
        let mut found = self.layers.pin(|index| index.all("SELECT id FROM layers WHERE key = ?", [key], integer))?;
        let is_known = !found.ids.is_empty();
        self.ids.append(&mut found.ids);
        Ok(is_known)
    }

    /// Puts a draft on top as a new layer, or the layer that has its key already.
    pub(super) fn push(&mut self, draft: &Draft, key: &str, org: &OrgId) -> Result<(), StoreError> {
        step(Step::Draft)?;
        let RunUsage { bytes, files } = state_usage::walk(draft.tree()?.as_fd(), u64::MAX);
        let (layers, name) = (&self.layers, draft.id.to_string());
        draft.move_tree(layers.top.as_fd(), &name)?;
        let mut pins = layers.pins.lock();
        let entered = layers.index.write(Write::Upkeep, |index| {
            let row = (draft.id, key, org.as_str(), bytes.cast_signed(), files.cast_signed());
            index.run("INSERT INTO layers VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO NOTHING", row)?;
            Ok(index.one("SELECT id FROM layers WHERE key = ?", [key], integer)?.unwrap_or(draft.id))
        });
        entered.iter().for_each(|id| *pins.entry(*id).or_default() += 1);
        drop(pins);
        if entered.as_ref().ok() != Some(&draft.id) {
            layers.remove(name.as_ref());
        }
        self.ids.push(entered?);
        Ok(step(Step::Layer)?)
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        let mut pins = self.layers.pins.lock();
        for id in &self.ids {
            match pins.get_mut(id) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(pins.remove(id)),
            }
        }
        drop(pins);
        self.layers.collect(&self.ids);
    }
}

impl Draft {
    /// The folder that holds all layers and drafts.
    pub fn home(&self) -> &Path {
        &self.layers.path
    }

    /// Its tree and its work folder, from `home`.
    pub fn paths(&self) -> [String; 2] {
        [TREE, WORK].map(|name| format!("{}/{name}", draft_name(self.id)))
    }

    /// Of its quota, on a host that has quotas.
    pub fn project(&self) -> io::Result<Option<u32>> {
        self.layers.quotas.as_ref().map(|_| sys::quota::project_of(self.folder.as_fd())).transpose()
    }

    pub(crate) fn tree(&self) -> io::Result<OwnedFd> {
        tree::open_folder(self.folder.as_fd(), TREE.as_ref(), Modes::Override)
    }

    pub(super) fn work(&self) -> io::Result<OwnedFd> {
        tree::open_folder(self.folder.as_fd(), WORK.as_ref(), Modes::Keep)
    }

    pub(super) fn owner(&self) -> Option<u32> {
        self.layers.owner()
    }

    /// Gives the tree its lasting place. It keeps its project.
    pub(crate) fn move_tree(&self, folder: BorrowedFd<'_>, name: &str) -> nix::Result<()> {
        fchmodat(&self.folder, TREE, Mode::S_IRWXU, FchmodatFlags::FollowSymlink)?;
        renameat(&self.folder, TREE, folder, name)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.layers.remove(draft_name(self.id).as_ref());
    }
}
