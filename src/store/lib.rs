//! What lasts between operations: each run's artifacts and its state, and images and snapshots. Every call blocks.

mod batch;
mod blobs;
mod collect;
mod error;
mod expiry;
mod format;
mod index;
mod inputs;
mod item;
mod overview;
mod pins;
mod readers;
mod removal;
mod room;
mod roots;
mod skipped;
mod space;
mod state;
mod state_files;
mod state_list;
mod state_sharing;
mod state_sizes;
mod state_usage;
#[cfg(test)]
mod tests;
mod users;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Context;
use batch::Replaces;
pub use batch::{Batch, Committed};
use blobs::Blobs;
pub use blobs::Staged;
pub use collect::Collect;
use config::StoreLimits;
pub use error::StoreError;
use index::{Holding, Index, Queries, Span, integer};
pub use inputs::Shown;
pub use item::{Content, Item, Upload};
use protocol::wire::{Artifact, ArtifactPath, OpId, RunKey, RunUsage};
use readers::Readers;
pub use roots::{Captured, Draft, HeldBase, Pins};
pub use skipped::SkippedList;
pub use space::Space;
use state::States;
pub use state::{DataDisk, StateLease};
pub use state_sharing::{SharedState, StateDraft};
use tokio::sync::Notify;
pub use users::Hold;
use users::Users;

/// Bounds the memory that one list of paths takes.
const PATHS_MAX_BYTES: usize = 16 << 20;
/// How many rows are read or removed at a time.
const PAGE_ROWS: i64 = 500;

pub struct Store {
    index: Arc<Index>,
    blobs: Arc<Blobs>,
    states: Arc<States>,
    layers: Arc<roots::Layers>,
    limits: StoreLimits,
    readers: Readers,
    users: Arc<Users>,
    arriving: room::Arriving,
    pins: pins::Pins,
    staged_since: expiry::StagedSince,
    /// Says that something may expire before the time that `expire` gave.
    pub expires_sooner: Notify,
}

/// How far a listing of a run's artifacts has come.
pub struct Cursor {
    run: RunKey,
    /// The last is next.
    spans: Vec<Span>,
    /// Also lists what is staged for this operation.
    pub staged_for: Option<OpId>,
}

impl Cursor {
    /// Starts at the entry `path` and goes through all under it, or through the whole run.
    pub fn new(run: &RunKey, path: Option<&ArtifactPath>) -> Self {
        let narrowed = path.map(|path| vec![Span::under(path.as_str()), Span::at(path.as_str())]);
        Self { run: run.clone(), spans: narrowed.unwrap_or_else(|| vec![Span::all()]), staged_for: None }
    }
}

impl Store {
    /// Opens or makes a store, and removes what a crash left. `dir` must be on the workspaces' mount.
    pub fn open(dir: &Path, state_dir: &Path, limits: StoreLimits, disk: DataDisk) -> anyhow::Result<Self> {
        let open = || -> anyhow::Result<Self> {
            let top = private_folder(dir)?;
            let index = Arc::new(Index::open(dir)?);
            let sql = "SELECT max((SELECT ifnull(max(blob), 0) FROM artifacts),
                                  (SELECT ifnull(max(blob), 0) FROM garbage))";
            let last = index.read().one(sql, [], integer)?.unwrap_or(0);
            let (blobs, staged) = Blobs::open(dir, (last + 1).max(now_ms() * 1000))?;
            for mut blob in staged {
                blob.indexed =
                    index.read().one("SELECT 1 FROM artifacts WHERE blob = ?", [blob.id], integer)?.is_some();
            }
            let layers = roots::Layers::open(dir.join("layers"), index.clone(), &disk)?;
            nix::unistd::fsync(top)?;
            let users = Arc::<Users>::default();
            let states = Arc::new(States::open(state_dir, index.clone(), users.clone(), disk)?);
            let (readers, expires_sooner) = (Readers::default(), Notify::new());
            Ok(Self {
                index,
                blobs,
                states,
                layers,
                limits,
                readers,
                users,
                arriving: Arc::default(),
                pins: pins::Pins::default(),
                staged_since: expiry::StagedSince::default(),
                expires_sooner,
            })
        };
        let store = open().with_context(|| format!("cannot open the store in {}", dir.display()))?;
        store.purge();
        Ok(store)
    }

    /// What one run holds, its state included. Asking is no use of the run, and never waits for its state.
    pub fn run_usage(&self, run: &RunKey) -> Result<RunUsage, StoreError> {
        let held = index::holding(&self.index.read(), &index::run_name(run))?.unwrap_or_default();
        let state = self.states.usage(&index::run_name(run))?;
        Ok(RunUsage { bytes: held.bytes + state.bytes, files: held.files + state.files })
    }

    pub fn stage(&self) -> Result<Staged, StoreError> {
        Ok(self.blobs.stage()?)
    }

    fn stage_copy(&self, source: &File, len: u64) -> Result<Content, StoreError> {
        let mut staged = self.stage()?;
        staged.copy_from(source, len)?;
        Ok(Content::File(staged))
    }

    /// Opens an artifact, which counts as a use of its run. The file stays whole if the artifact is replaced.
    pub fn open_artifact(&self, run: &RunKey, path: &ArtifactPath) -> Result<(File, Artifact), StoreError> {
        self.touch(run);
        let _reading = self.readers.enter();
        match self.find(run, path)?.1.ok_or_else(|| no_artifact(run, path))? {
            index::Stored { blob: Some(blob), item: Item::File(artifact) } => Ok((self.blobs.read(blob)?, artifact)),
            _ => Err(StoreError::NotFound(format!("`{path}` in run `{}` is not a regular file", run.run))),
        }
    }

    fn find(&self, run: &RunKey, path: &ArtifactPath) -> Result<(Holding, Option<index::Stored>), StoreError> {
        let index = self.index.read();
        let held = index::holding(&index, &index::run_name(run))?.unwrap_or_default();
        Ok((held, index::find(&index, held.id, path.as_str())?))
    }

    /// The next entries, in order; none at the end. What is staged is listed only if the cursor asks.
    pub fn list(&self, cursor: &mut Cursor) -> Result<Vec<Item>, StoreError> {
        let index = self.index.read();
        let held = index::holding(&index, &index::run_name(&cursor.run))?.unwrap_or_default();
        while let Some(span) = cursor.spans.last_mut() {
            let page = index::page(&index, held.id, span, cursor.staged_for.as_ref())?;
            if let Some(last) = page.last() {
                span.skip_past(last.item.path().as_str());
                return Ok(page.into_iter().map(|stored| stored.item).collect());
            }
            cursor.spans.pop();
        }
        Ok(Vec::new())
    }

    /// The size of the largest file that the run could take at `path` now.
    pub fn room(&self, run: &RunKey, path: &ArtifactPath) -> Result<u64, StoreError> {
        let (held, old) = self.find(run, path)?;
        let bytes = held.bytes.saturating_sub(old.as_ref().map_or(0, |old| old.item.bytes()));
        self.check_limits(held.files + u64::from(old.is_none()), bytes)?;
        Ok(self.limits.run_max_bytes - bytes)
    }

    fn check_limits(&self, files: u64, bytes: u64) -> Result<(), StoreError> {
        let (most, unit, key) = if files > self.limits.run_max_files {
            (self.limits.run_max_files, "files", "runMaxFiles")
        } else if bytes > self.limits.run_max_bytes {
            (self.limits.run_max_bytes, "bytes", "runMaxBytes")
        } else {
            return Ok(());
        };
        Err(StoreError::Full(format!(
            "a run holds at most {most} {unit} (store.{key}); delete artifacts, or narrow `outputs`"
        )))
    }
}

fn no_artifact(run: &RunKey, path: &ArtifactPath) -> StoreError {
    StoreError::NotFound(format!("run `{}` has no artifact `{path}`", run.run))
}

fn private_folder(path: &Path) -> io::Result<OwnedFd> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
    Ok(File::open(path)?.into())
}

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(1, |since| since.as_millis() as i64)
}

/// Splits a path into its folder, which is empty at the top, and its last name.
fn split_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The folders that lead to `path` and not to `previous`, outermost first.
fn new_folders<'a>(previous: &str, path: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
    let shared = previous.bytes().zip(path.bytes()).take_while(|(one, other)| one == other).count();
    path.match_indices('/').filter(move |(end, _)| *end >= shared).map(|(end, _)| &path[..end])
}
