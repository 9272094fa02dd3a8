//! A run's state in the service of another run: shown read-only, or copied.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use controls::faults::{Step, checkpoint};
use nix::unistd::fsync;
use policy::limits::Quota;
use protocol::wire::RunKey;

use super::roots::copy_tree;
use super::users::Role;
use super::{Draft, Hold, Store, StoreError, index, state_usage};

/// A state, which is neither deleted nor expires while this lives. Its own run may still change it.
pub struct SharedState {
    pub folder: OwnedFd,
    _hold: Hold,
}

/// A copy of a state that has no run yet.
pub struct StateDraft {
    draft: Draft,
    quota: Quota,
}

impl Store {
    pub fn share_state(&self, run: &RunKey) -> Result<SharedState, StoreError> {
        let _hold = self.hold_run(run)?;
        _hold.outlast(Role::Removal);
        self.touch(run);
        let folder = self.states.peek(&_hold.name)?.map(|(folder, _)| folder);
        Ok(SharedState { folder: folder.ok_or_else(|| no_state(run))?, _hold })
    }

    /// What changes meanwhile may be copied in part. A copy is never larger than its source's quota.
    pub fn draft_state(&self, from: &RunKey) -> Result<StateDraft, StoreError> {
        let (_shared, name) = (self.share_state(from)?, index::run_name(from));
        let (folder, quota) = self.states.peek(&name)?.ok_or_else(|| no_state(from))?;
        let (usage, mut arrival) = (self.states.usage(&name)?, self.begin_upload(&from.org));
        self.admit_piece(&mut arrival, usage.bytes + usage.files * self.space()?.file_bytes)?;
        // The draft's own folders count too.
        let draft = self.layers.draft(Some(Quota { files: quota.files + 2, bytes: quota.bytes * 9 / 8 }))?;
        copy_tree(folder.as_fd(), &draft)?;
        Ok(StateDraft { draft, quota })
    }

    /// Makes a copy the state of a run that has none, or an empty one.
    pub fn put_state(&self, run: &RunKey, StateDraft { draft, quota }: StateDraft) -> Result<(), StoreError> {
        self.layers.sync()?;
        let lease = self.states.take_turn(run)?;
        if self
            .states
            .peek(&index::run_name(run))?
            .is_some_and(|(folder, _)| state_usage::walk(folder.as_fd(), 1).files > 0)
        {
            return Err(StoreError::Clash(format!("the run `{}` has a state already; copy into a new run", run.run)));
        }
        let empty = lease.open(quota)?;
        checkpoint(Step::Draft).map_err(io::Error::other)?;
        self.states.disk.quotas.iter().try_for_each(|quotas| quotas.release(empty))?;
        draft.move_tree(self.states.top.as_fd(), &lease.folder_name())?;
        // This lifts the limits of the project that the state has taken over, and opening sets them again.
        drop(draft);
        fsync(&self.states.top)?;
        lease.open(quota).map(drop)
    }
}

fn no_state(run: &RunKey) -> StoreError {
    StoreError::NotFound(format!("the run `{}` has no state", run.run))
}
