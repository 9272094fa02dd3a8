//! A run's lasting folder: its quota, and how it gets into a waiting sandbox.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::Context;

use super::launch::Waiting;
use crate::host::Host;
use crate::plan::access::Access;
use crate::plan::mounts::{Mount, Source};
use crate::policy::limits::{ProfileLimits, Quota};
use crate::policy::{Root, SANDBOX_ID};
use crate::store::StateHost;
use crate::sys::mounts;
use crate::wire::RunUsage;

/// What the store needs of the host to keep state.
pub struct StateQuotas(pub Arc<Host>);

impl StateHost for StateQuotas {
    fn owner(&self) -> Option<u32> {
        self.0.slots.range().map(|_| SANDBOX_ID)
    }

    fn limit(&self, folder: BorrowedFd<'_>, quota: Quota) -> io::Result<()> {
        self.0.quotas.as_ref().map_or(Ok(()), |quotas| quotas.assign_lasting(folder, quota))
    }

    fn release(&self, folder: BorrowedFd<'_>) -> io::Result<()> {
        self.0.quotas.as_ref().map_or(Ok(()), |quotas| quotas.release(folder))
    }

    fn default_quota(&self) -> Quota {
        let profile = self.0.assets.manifest.profile(crate::wire::DEFAULT_PROFILE);
        profile.map_or_else(ProfileLimits::default, |profile| profile.limits).quota(Root::State).unwrap_or_default()
    }

    fn usage(&self, folder: BorrowedFd<'_>) -> Option<RunUsage> {
        let record = self.0.quotas.as_ref()?.read_folder(folder).ok().filter(|record| record.max_bytes > 0)?;
        Some(RunUsage { bytes: record.used_bytes, files: record.used_files.saturating_sub(1) })
    }

    fn growable_bytes(&self) -> u64 {
        self.0.image.as_ref().map_or(0, |image| image.growable_bytes())
    }

    fn grow(&self) -> bool {
        self.0.image.as_ref().is_some_and(|image| image.grow())
    }
}

/// Mounts the folder so that its one owner on disk appears as this operation's uid, whatever it holds.
pub fn attach(waiting: &mut Waiting, folder: BorrowedFd<'_>) -> anyhow::Result<()> {
    let (view, blueprint) = (&waiting.view, &waiting.blueprint);
    let mut planned = blueprint.plan.layout.mounts.clone();
    if planned.iter().any(|mount| mount.source == Source::Root(Root::State)) {
        return Ok(());
    }
    let mount = Mount::root(Root::State, blueprint.profile.runs_from(Root::State));
    let tree = mounts::mapped_copy(folder, view.namespace("user")?.as_fd(), mount.noexec);
    let tree = tree.context("cannot make an idmapped mount of the state")?;
    mounts::attach(view.namespace("mnt")?.as_fd(), tree.as_fd(), &CString::new(mount.target.as_str())?)?;
    if let Some(rules) = &mut waiting.rules {
        let granted = [Some(Access::Write), (!mount.noexec).then_some(Access::Execute)];
        granted.into_iter().flatten().try_for_each(|access| rules.grant_path(view, &mount.target, access))?;
    }
    planned.push(mount);
    view.verify_mounts(&planned)
}
