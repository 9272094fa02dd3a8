//! Takes each layer from the host at start, and records why where it cannot.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};

use super::assets::Assets;
use super::delegation::{self, Branch};
use super::image::Image;
use super::machine::Machines;
use super::quota::Quotas;
use super::root::RootFolder;
use super::runtime::{Approved, HostRuntime};
use super::slots::{Slots, UidRange};
use super::spawner::Spawner;
use super::workspace::Workspaces;
use super::{image, readiness, stage};
use config::Config;
use controls::{Layer, without};
use protocol::wire::{Check, Unenforced};
use sys::kernel;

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
    pub assets: Assets,
    pub runtimes: BTreeMap<String, HostRuntime>,
    /// By profile.
    pub approved: BTreeMap<String, Arc<Approved>>,
    pub machines: Arc<Machines>,
    pub slots: Slots,
    pub cgroups: Option<Branch>,
    /// The device that `io.max` limits.
    pub disk: Option<(u32, u32)>,
    pub quotas: Option<Quotas>,
    pub image: Option<Image>,
    pub landlock_abi: Option<u32>,
    pub workspaces: Workspaces,
    pub spawner: Spawner,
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
    pub fn acquire(config: &Config, purpose: Purpose) -> anyhow::Result<Self> {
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
        let (quotas, in_image) = take_quotas(config, purpose, &root, range.is_some(), &mut checks)?;
        root.spend_reserve();
        let image = in_image.then(|| Image::mounted(root.image(), root.runs(), &config.disk));
        let landlock_abi = landlock_abi.filter(|_| !without(Layer::Landlock));
        let (cgroups, quotas) =
            (cgroups.filter(|_| !without(Layer::Cgroup)), quotas.filter(|_| !without(Layer::Quota)));
        let disk = cgroups.as_ref().and_then(|_| {
            let fix = "put the root on XFS or ext4 on a block device";
            let disk = delegation::disk_of(&root.runs());
            let disk =
                disk.map_err(|error| Check::failed("ioDevice", format!("the root has no block device: {error}"), fix));
            note(&mut checks, disk, |(major, minor)| Check::passed("ioDevice", format!("{major}:{minor}")))
        });

        let workspaces = Workspaces::open(root.data("parked", in_image), &root.runs())?;
        if let Err(error) = workspaces.sweep(&root.runs(), quotas.as_ref()) {
            let fix = "see what holds the files under runs/ and parked/, and restart the supervisor";
            checks.push(Check::failed("recovery", format!("cannot remove what an earlier daemon left: {error}"), fix));
        }
        let generated = root.fresh_etc_folder()?;
        let (runtimes, approved) = load_runtimes(config, &assets, &root, &generated)?;
        let sources = runtimes.values().flat_map(|runtime| &runtime.resolved.binds).map(|bind| &bind.source);
        let needed: Vec<_> =
            sources.chain(assets.bwrap.as_ref().map(|bwrap| &bwrap.path)).flat_map(std::fs::canonicalize).collect();
        let spawner = Spawner::start(|| range.as_ref().map_or(Ok(()), |_| stage::enter(&root.path, &needed)))
            .context("a folder above the root is closed to other users (chmod o+x it)")?;
        let slots = Slots::new(range, config.uids.count);
        Ok(Self {
            purpose,
            root,
            assets,
            runtimes,
            approved,
            // No runtime can have this name.
            machines: Machines::new(generated.join(".sys")),
            slots,
            cgroups,
            disk,
            quotas,
            image,
            landlock_abi,
            workspaces,
            spawner,
            checks,
        })
    }

    /// The layers that sandboxes are built without. In production any of them means NO_GO.
    pub fn unenforced(&self) -> Vec<Unenforced> {
        let layers = [
            (Unenforced::Cgroup, self.disk.is_some()),
            (Unenforced::Quota, self.quotas.is_some()),
            (Unenforced::HostUid, self.slots.range().is_some()),
            (Unenforced::BwrapVersion, self.assets.bwrap.as_ref().is_none_or(|bwrap| bwrap.is_at_least(12))),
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

/// Also says whether they come from the image.
fn take_quotas(
    config: &Config,
    purpose: Purpose,
    root: &RootFolder,
    has_uids: bool,
    checks: &mut Vec<Check>,
) -> anyhow::Result<(Option<Quotas>, bool)> {
    let (runs, image) = (root.runs(), root.image());
    let lacking =
        |why: &str| Check::failed("quota", format!("the root's filesystem has no project quotas{why}"), QUOTA_FIX);
    let native = Quotas::open(&runs).ok().filter(|_| has_uids);
    let mut in_image = image.exists();
    let host_is_fit = checks.iter().all(|check| check.ok) && readiness::may_set_core_limit();
    let quotas = match (native, purpose) {
        // After a crash the image may still be mounted, and then looks native.
        (Some(quotas), _) if !in_image || is_mount_point(&runs) => Ok(quotas),
        // The store is in it, so going on without it would hide what users stored.
        _ if in_image => {
            image::attach(&image, &runs, &config.disk).with_context(|| image.display().to_string())?;
            Quotas::open(&runs).map_err(|error| lacking(&format!(", and its image has none: {error}")))
        }
        _ if !has_uids => Err(Check::failed("quota", "project quotas need root and a uid range", QUOTA_FIX)),
        (_, Purpose::Development) if config.disk.image_bytes.is_none() => Err(lacking("")),
        (_, Purpose::Production | Purpose::Survey) if !host_is_fit => {
            Err(lacking(", and no image is made on a host that is NO_GO for another cause"))
        }
        _ if root.holds_runs_outside_the_image() => Err(Check::failed(
            "quota",
            "the root's filesystem has no project quotas, and an image would hide the runs that the root holds",
            "fetch and delete those runs, which `sandbox-supervisor runs` lists, and restart, or choose another root",
        )),
        (_, Purpose::Survey) => {
            let planned = image::planned_bytes(&root.path, &config.disk);
            note(checks, planned.map_err(|error| lacking(&format!(", and {error:#}"))), |bytes| {
                Check::passed("quota", format!("a daemon would make an XFS image of {} MiB", bytes >> 20))
            });
            return Ok((None, false));
        }
        _ => {
            let attached = image::attach(&image, &runs, &config.disk);
            in_image = attached.is_ok();
            attached.and_then(|()| Ok(Quotas::open(&runs)?)).map_err(|error| lacking(&format!(", and {error:#}")))
        }
    };
    let source = if in_image { "the daemon's XFS image" } else { "the root's filesystem" };
    Ok((note(checks, quotas, |_| Check::passed("quota", format!("project quotas on {source}"))), in_image))
}

fn is_mount_point(folder: &Path) -> bool {
    let device = |path: &Path| nix::sys::stat::stat(path).map(|found| found.st_dev).ok();
    device(folder) != device(&folder.join(".."))
}

type Loaded = (BTreeMap<String, HostRuntime>, BTreeMap<String, Arc<Approved>>);

fn load_runtimes(config: &Config, assets: &Assets, root: &RootFolder, etc: &Path) -> anyhow::Result<Loaded> {
    let manifest = &assets.manifest;
    let (mut runtimes, mut approved, mut expanded) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    let private = [root.path.as_path(), &config.socket];
    for (name, profile) in &manifest.profiles {
        if !runtimes.contains_key(&profile.runtime) {
            let name = &profile.runtime;
            let runtime = HostRuntime::load(name, &manifest.runtimes[name], etc.join(name), &private);
            runtimes.insert(name.clone(), runtime.map_err(|error| assets.locate(error))?);
        }
        // Profiles often approve the same folders, and reading one takes a while.
        let programs = expanded.entry((&profile.runtime, &profile.executables));
        let programs = programs.or_insert_with(|| Arc::new(runtimes[&profile.runtime].expand(&profile.executables)));
        approved.insert(name.clone(), Arc::clone(programs));
    }
    Ok((runtimes, approved))
}
