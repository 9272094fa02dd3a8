//! Health's proof that all layers work together: one real sandbox, which writes past a tiny quota and is killed.

use std::io::Write;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, ensure};
use nix::errno::Errno;
use nix::poll::PollFlags;
use policy::Root;
use policy::admission::{Kind, RootKind};
use policy::limits::{BYTE_LIMIT_STEP, ProfileLimits};
use policy::manifest::{Handler, OperationEntry, Profile, SeccompProfile};
use policy::plan::own_root::RootPlan;
use protocol::wire::{Check, DEFAULT_PROFILE, Network};
use sys::process::wait_for;

use crate::blueprint::Builder;
use crate::gate::{Exit, Go, Report, Stage};
use crate::host::is_disk_full;
use crate::host::readiness::sandbox_fix;

const WRITTEN_BYTES: u64 = 4 * BYTE_LIMIT_STEP;
const PATIENCE: Duration = Duration::from_secs(120);

pub fn run(builder: &Builder) -> Vec<Check> {
    let refusal = match attempt(builder) {
        Ok(refusal) => refusal,
        Err(error) => {
            let is_full = is_disk_full(&error);
            let fix = if is_full {
                "enlarge the data disk, or delete runs, which `sandbox-supervisor runs` lists".to_owned()
            } else {
                sandbox_fix()
            };
            return vec![Check::failed("sandbox", format!("{error:#}"), fix)];
        }
    };
    let killed = if builder.host.cgroups.is_some() { "killed by cgroup.kill" } else { "killed" };
    let sandbox = Check::passed("sandbox", format!("one was built, read back, run, {killed} and removed"));
    let quota = builder.host.quotas.as_ref().map(|_| match refusal {
        Some((errno, true)) => Check::passed("quotaEnforced", format!("a write past a quota failed with {errno:?}")),
        Some((errno, false)) => Check::warning(
            "quotaEnforced",
            format!("a write past a quota failed with {errno:?}, but the kernel did not announce it, so results name a quota only if it is still full at the end"),
            "run the daemon in the host's network namespace, on a kernel with CONFIG_QUOTA_NETLINK_INTERFACE",
        ),
        None => Check::failed(
            "quotaEnforced",
            "a write went past its quota",
            "mount the root with prjquota, not pqnoenforce",
        ),
    });
    [sandbox].into_iter().chain(quota).collect()
}

/// Returns the error that stopped the write, if one did, and whether the kernel announced it.
fn attempt(builder: &Builder) -> anyhow::Result<Option<(Errno, bool)>> {
    let handler = Handler::ArtifactWrite;
    let entry = OperationEntry {
        handler,
        network: vec![Network::Off],
        writable: vec![Root::Output],
        seccomp: SeccompProfile::Base,
    };
    let limits = ProfileLimits { workspace_output_max_bytes: BYTE_LIMIT_STEP, ..ProfileLimits::default() };
    let default = builder.catalog.assets.manifest.profile(DEFAULT_PROFILE).context("there is no default profile")?;
    let kind = Kind { profile: DEFAULT_PROFILE.to_owned(), handler, probe: false, open: false, root: RootKind::Bare };
    let blueprint = Arc::new(builder.draw(kind, entry, Profile { limits, ..default.clone() }, RootPlan::Bare)?);
    let admitted = builder.build_from(blueprint, None).and_then(|parked| parked.admit(limits, false, None));
    let (mut sandbox, _) = admitted.map_err(|unbuilt| unbuilt.error)?;
    let pipes = sandbox.pipes.take().context("the sandbox has no pipes")?;

    let file = format!("{}/trial", Root::Output.path());
    sandbox.gate.go(&Go { length_bytes: WRITTEN_BYTES, ..Go::new(handler, vec![file]) }, pipes.theirs, None)?;
    let (mut stdin, mut left) = (&pipes.stdin, &vec![0; WRITTEN_BYTES as usize][..]);
    while !left.is_empty() && wait_for(stdin.as_fd(), PollFlags::POLLOUT, PATIENCE)? {
        // The pipe breaks once the quota has stopped the shell.
        left = stdin.write(left).map_or(&[], |written| &left[written..]);
    }
    let refusal = match sandbox.gate.next_report()?.0 {
        Report::Failed { stage: Stage::File, errno: errno @ (Errno::ENOSPC | Errno::EDQUOT) } => Some(errno),
        Report::Exited(Exit::Code(0)) => None,
        other => anyhow::bail!("the shell reported {other:?}"),
    };
    let is_announced = builder.host.quotas.as_ref().is_some_and(|quotas| {
        quotas.warnings.catch_up();
        let is_heard = sandbox.quota_watch.projects().any(|(_, project)| quotas.warnings.take(project).is_some());
        quotas.is_unheard.store(!is_heard, Ordering::Relaxed);
        is_heard
    });
    ensure!(sandbox.tear_down().is_complete(), "the sandbox could not be removed; the log says why");
    Ok(refusal.map(|errno| (errno, is_announced)))
}
