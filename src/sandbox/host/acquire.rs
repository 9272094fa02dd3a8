//! Takes each layer from the host at start, and records why where it cannot.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use config::Config;
use controls::{Layer, without};
use disk::{Image, Quotas, image};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use protocol::wire::{Check, Unenforced};
use sys::kernel;

use super::assets::Assets;
use super::delegation::{self, Branch};
use super::machine::Machines;
use super::root::RootFolder;
use super::slots::{Slots, UidRange};
use super::workspace::Workspaces;
use super::{Catalog, readiness};

const QUOTA_FIX: &str = "put the root on XFS mounted with prjquota (or ext4 with project quotas), or run as root with \
                         xfsprogs and loop devices, so that the daemon can make its own image";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Production,
    Development,
    /// `health` with no daemon, in a scratch root. It takes no cgroup and makes no image.
    Survey,
}

pub struct Host {
    pub purpose: Purpose,
    pub root: RootFolder,
    pub machines: Arc<Machines>,
    pub slots: Slots,
    pub cgroups: Option<Branch>,
    /// The device that `io.max` limits.
    pub io_device: Option<(u32, u32)>,
    pub quotas: Option<Arc<Quotas>>,
    pub image: Option<Arc<Image>>,
    pub landlock_abi: Option<u32>,
    pub workspaces: Workspaces,
    pub has_current_bwrap: bool,
    /// What was found at start.
    pub checks: Vec<Check>,
}

/// Files a layer's check, and returns the layer if the host has it.
fn note<T>(checks: &mut Vec<Check>, layer: Result<T, Check>, passed: impl FnOnce(&T) -> Check) -> Option<T> {
    checks.push(layer.as_ref().map_or_else(Check::clone, passed));
    layer.ok()
}

impl Host {
    /// Also sweeps what a crash left. A missing layer is a failed check; a mistake of the operator's is an error.
    pub fn acquire(config: &Config, purpose: Purpose) -> anyhow::Result<(Self, Catalog)> {
        prepare_process()?;
        let assets = Assets::load(config)?;
        let root = RootFolder::lock(&config.root)?;
        let landlock_abi = kernel::landlock_abi().context("cannot ask the kernel about Landlock")?;
        let mut checks = vec![readiness::architecture(), readiness::landlock(landlock_abi, config.landlock)];
        checks.extend(assets.bwrap.as_ref().map(readiness::bwrap_version));

        let range = note(&mut checks, UidRange::acquire(config.uids), |range| {
            Check::passed("hostUid", format!("{} uids from {}", range.count, range.first))
        });
        let cgroups = take_cgroup(config, purpose, &root.instance, &mut checks);
        let quotas = take_quotas(config, purpose, &root, range.is_some(), &mut checks)?.map(Arc::new);
        root.spend_reserve();
        let image = root.image().exists().then(|| Arc::new(Image::mounted(root.image(), root.runs(), &config.disk)));
        let landlock_abi = landlock_abi.filter(|_| !without(Layer::Landlock));
        let (cgroups, quotas) =
            (cgroups.filter(|_| !without(Layer::Cgroup)), quotas.filter(|_| !without(Layer::Quota)));
        let io_device = cgroups.as_ref().and_then(|_| {
            let fix = "put the root on XFS or ext4 on a block device";
            let disk = delegation::disk_of(&root.runs());
            let disk =
                disk.map_err(|error| Check::failed("ioDevice", format!("the root has no block device: {error}"), fix));
            note(&mut checks, disk, |(major, minor)| Check::passed("ioDevice", format!("{major}:{minor}")))
        });

        let workspaces = Workspaces::open(root.data("parked", image.is_some()), &root.runs())?;
        if let Err(error) = workspaces.sweep(&root.runs(), quotas.as_deref()) {
            let fix = "see what holds the files under runs/ and parked/, and restart the supervisor";
            checks.push(Check::failed("recovery", format!("cannot remove what an earlier daemon left: {error}"), fix));
        }
        let generated = root.fresh_etc_folder()?;
        let slots = Slots::new(range, config.uids.count);
        let host = Self {
            purpose,
            root,
            machines: Machines::new(generated.join(".sys")),
            slots,
            cgroups,
            io_device,
            quotas,
            image,
            landlock_abi,
            workspaces,
            has_current_bwrap: assets.bwrap.as_ref().is_none_or(|bwrap| bwrap.is_at_least(12)),
            checks,
        };
        Catalog::new(&host, config, assets).map(|catalog| (host, catalog))
    }

    /// The layers that sandboxes are built without. In production any of them means NO_GO.
    pub fn unenforced(&self) -> Vec<Unenforced> {
        let layers = [
            (Unenforced::Cgroup, self.io_device.is_some()),
            (Unenforced::Quota, self.quotas.is_some()),
            (Unenforced::HostUid, self.slots.range().is_some()),
            (Unenforced::BwrapVersion, self.has_current_bwrap),
        ];
        layers.into_iter().filter(|(_, is_there)| !is_there).map(|(layer, _)| layer).collect()
    }

    /// Gives back the cgroup and the image's mount, once no sandbox is left.
    pub fn release(&self) {
        if let Some(Err(error)) = self.cgroups.as_ref().map(Branch::remove) {
            tracing::warn!(%error, "cannot remove the sandboxes' cgroup");
        }
        if let Some(Err(error)) = self.image.as_ref().map(|_| image::detach(&self.root.runs())) {
            tracing::warn!(%error, "cannot unmount the image");
        }
    }
}

fn prepare_process() -> anyhow::Result<()> {
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    // A sandbox's shell outlives bubblewrap by a moment, and must then be ours to reap.
    nix::sys::prctl::set_child_subreaper(true)?;
    let (_, open_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, open_files, open_files)?)
}

fn take_cgroup(config: &Config, purpose: Purpose, instance: &str, checks: &mut Vec<Check>) -> Option<Branch> {
    let configured = config.cgroup_root.as_deref();
    if purpose == Purpose::Survey {
        let detail = "cgroup v2 has the four controllers; a daemon proves its delegation when it starts";
        note(checks, delegation::survey(configured), |()| Check::passed("cgroup", detail));
        return None;
    }
    note(checks, Branch::acquire(configured, instance, purpose == Purpose::Development), |branch| {
        Check::passed("cgroup", format!("{} has the cpu, io, memory and pids controllers", branch.path.display()))
    })
}

/// From the image if there is one, else from the root's filesystem, else from a new image.
fn take_quotas(
    config: &Config,
    purpose: Purpose,
    root: &RootFolder,
    has_uids: bool,
    checks: &mut Vec<Check>,
) -> anyhow::Result<Option<Quotas>> {
    let (runs, image) = (root.runs(), root.image());
    let failed = |detail: &str| Check::failed("quota", detail, QUOTA_FIX);
    let lacking = |why: anyhow::Error| failed(&format!("the root's filesystem has no project quotas, and {why:#}"));
    let open = || Quotas::open(&runs).context("its image has none").map_err(lacking);
    let host_is_fit = checks.iter().all(|check| check.ok) && readiness::may_set_core_limit();
    // After a crash the image may still be mounted, and then looks native.
    let native = open().ok().filter(|_| has_uids && (!image.exists() || is_mount_point(&runs)));
    let quotas = if let Some(quotas) = native {
        Ok(quotas)
    } else if image.exists() {
        // The store is in it, so going on without it would hide what users stored.
        image::attach(&image, &runs).with_context(|| image.display().to_string())?;
        open()
    } else if !has_uids {
        Err(failed("project quotas need root and a uid range"))
    } else if purpose == Purpose::Development && config.disk.image_bytes.is_none() {
        Err(failed("the root's filesystem has no project quotas"))
    } else if purpose != Purpose::Development && !host_is_fit {
        Err(lacking(anyhow!("no image is made on a host that is NO_GO for another cause")))
    } else if root.holds_runs_outside_the_image() {
        let fix =
            "fetch and delete those runs, which `sandbox-supervisor runs` lists, and restart, or choose another root";
        Err(Check { fix: Some(fix.into()), ..lacking(anyhow!("an image would hide the runs that the root holds")) })
    } else if purpose == Purpose::Survey {
        let plan =
            |bytes: &u64| Check::passed("quota", format!("a daemon would make an XFS image of {} MiB", bytes >> 20));
        note(checks, image::planned_bytes(&root.path, &config.disk).map_err(lacking), plan);
        return Ok(None);
    } else {
        image::create(&image, &runs, &config.disk).map_err(lacking).and_then(|()| open())
    };
    let source = if image.exists() { "the daemon's XFS image" } else { "the root's filesystem" };
    Ok(note(checks, quotas, |_| Check::passed("quota", format!("project quotas on {source}"))))
}

fn is_mount_point(folder: &Path) -> bool {
    let device = |path: &Path| nix::sys::stat::stat(path).map(|found| found.st_dev).ok();
    device(folder) != device(&folder.join(".."))
}
