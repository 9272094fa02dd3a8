//! How a run's lasting folder gets into a sandbox that has been built.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Context;
use policy::Root;
use policy::plan::access::Access;
use policy::plan::mounts::{Mount, Source};
use sys::mounts;

use crate::Sandbox;

/// Mounts the folder so that its one owner on disk appears as this operation's uid, whatever it holds.
pub fn attach(sandbox: &mut Sandbox, folder: BorrowedFd<'_>) -> anyhow::Result<()> {
    let (view, blueprint) = (&sandbox.view, &sandbox.blueprint);
    let mut planned = blueprint.plan.layout.mounts.clone();
    if planned.iter().any(|mount| mount.source == Source::Root(Root::State)) {
        return Ok(());
    }
    let mount = Mount::root(Root::State, blueprint.profile.runs_from(Root::State));
    let tree = mounts::mapped_copy(folder, view.namespace("user")?.as_fd(), mount.noexec);
    let tree = tree.context("cannot make an idmapped mount of the state")?;
    mounts::attach(view.namespace("mnt")?.as_fd(), tree.as_fd(), &CString::new(mount.target.as_str())?)?;
    if let Some(rules) = &mut sandbox.rules {
        let granted = [Some(Access::Write), (!mount.noexec).then_some(Access::Execute)];
        granted.into_iter().flatten().try_for_each(|access| rules.grant_path(view, &mount.target, access))?;
    }
    planned.push(mount);
    view.verify_mounts(&planned)
}
