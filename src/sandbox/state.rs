//! How a run's lasting folder gets into a sandbox that has been built.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Context;
use nix::fcntl::OFlag;
use policy::Root;
use policy::plan::access::Access;
use policy::plan::mounts::Mount;
use sys::mounts;

use crate::Sandbox;

/// Mounts the folder so that its one owner on disk appears as this operation's uid, whatever it holds.
pub fn attach(sandbox: &mut Sandbox, folder: BorrowedFd<'_>) -> anyhow::Result<()> {
    let (view, blueprint) = (&sandbox.view, &sandbox.blueprint);
    let mount = Mount::root(Root::State, blueprint.profile.runs_from(Root::State));
    let (mapping, options) = (sandbox.owner_mapping()?, mounts::Options { writable: true, noexec: mount.noexec });
    let (namespace, target) = (view.namespace("mnt")?, view.find(&mount.target, OFlag::O_PATH)?);
    mounts::attach(namespace.as_fd(), folder, target.as_fd(), mapping.as_ref().map(AsFd::as_fd), options)
        .context("cannot mount the state")?;
    if let Some(rules) = &mut sandbox.rules {
        let granted = [Some(Access::Write), (!mount.noexec).then_some(Access::Execute)];
        granted.into_iter().flatten().try_for_each(|access| rules.grant_path(view, &mount.target, access))?;
    }
    sandbox.resources.extras.mounts.push(mount);
    sandbox.verify_mounts()
}
