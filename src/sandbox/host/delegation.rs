//! Finds the cgroup that is the daemon's to use, and prepares a branch of it for sandboxes.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use protocol::wire::Check;
use sys::kernel::flag_is_set;

use super::cgroup::Cgroup;

const HIERARCHY: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 4] = ["cpu", "io", "memory", "pids"];
/// A cgroup cannot both hold processes and pass controllers on, so the daemon moves here.
const LEAF: &str = "supervisor";
const DELEGATE: &str = "run the daemon in a systemd service with Delegate=yes (see deploy/systemd), or set cgroupRoot \
                        to a cgroup of its own that has the cpu, io, memory and pids controllers";

/// The cgroup that holds this root's sandboxes and nothing else.
pub struct Branch {
    pub path: PathBuf,
    pub folder: File,
}

fn failed(detail: impl Into<String>, fix: &str) -> Check {
    Check::failed("cgroup", detail, fix)
}

/// What can be told of the host without changing anything: that `cgroup` is v2 and has the controllers.
pub fn survey(cgroup: Option<&Path>) -> Result<(), Check> {
    let cgroup = cgroup.unwrap_or(Path::new(HIERARCHY));
    let existing = cgroup.ancestors().find(|path| path.exists()).unwrap_or(cgroup);
    if !statfs(existing).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC) {
        let detail = format!("{} is not cgroup v2; this host seems to use cgroup v1", cgroup.display());
        return Err(failed(
            detail,
            "boot with systemd.unified_cgroup_hierarchy=1, so that /sys/fs/cgroup is cgroup v2",
        ));
    }
    let present = fs::read_to_string(existing.join("cgroup.controllers")).unwrap_or_default();
    let missing: Vec<_> =
        CONTROLLERS.into_iter().filter(|name| !present.split_whitespace().any(|has| has == *name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let fix = format!("check the kernel's cgroup_disable= argument, and {DELEGATE}");
    Err(failed(format!("{} lacks these controllers: {}", existing.display(), missing.join(", ")), &fix))
}

fn own_cgroup(development: bool) -> Result<PathBuf, Check> {
    survey(None)?;
    let listed = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let name = listed.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let mut path = Path::new(HIERARCHY).join(name);
    if path.ends_with(LEAF) {
        path.pop();
    }
    let is_marked =
        |folder: File| [c"user.delegate", c"trusted.delegate"].iter().any(|mark| flag_is_set(folder.as_fd(), mark));
    // Without systemd, as in a container, nothing marks a cgroup, and all but the host's root is the daemon's.
    let is_unmanaged = !development && !sd_notify::booted().unwrap_or(false) && path.join("cgroup.type").exists();
    if File::open(&path).is_ok_and(is_marked) || is_unmanaged {
        Ok(path)
    } else {
        Err(failed(format!("no delegation: {} is not delegated to the daemon", path.display()), DELEGATE))
    }
}

impl Branch {
    pub fn acquire(configured: Option<&Path>, instance: &str, development: bool) -> Result<Self, Check> {
        let parent = configured.map_or_else(|| own_cgroup(development), |path| Ok(path.to_owned()))?;
        survey(Some(&parent))?;
        let unusable = |error: io::Error| failed(format!("cannot use {}: {error}", parent.display()), DELEGATE);
        fs::create_dir_all(&parent).map_err(unusable)?;
        survey(Some(&parent))?;
        let path = parent.join(format!("sandboxes-{instance}"));
        let folder = prepare(&parent, &path).map_err(unusable)?;
        if !path.join("cgroup.kill").exists() {
            return Err(Check::failed("cgroupKill", "the kernel has no cgroup.kill", "use Linux 5.14 or later"));
        }
        let branch = Self { path, folder };
        branch.sweep().map_err(unusable)?;
        Ok(branch)
    }

    /// Kills and removes every sandbox's cgroup, such as those that a crash left.
    pub fn sweep(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)?.flatten().filter(|entry| entry.path().is_dir()) {
            let cgroup = Cgroup::open(self, entry.file_name().to_string_lossy().into_owned())?;
            cgroup.kill()?;
            cgroup.await_empty()?;
            cgroup.remove(self)?;
        }
        Ok(())
    }

    pub fn remove(&self) -> io::Result<()> {
        self.sweep().and_then(|()| fs::remove_dir(&self.path))
    }
}

fn prepare(parent: &Path, branch: &Path) -> io::Result<File> {
    let members = fs::read_to_string(parent.join("cgroup.procs"))?;
    let is_hosts_root = !parent.join("cgroup.type").exists();
    if !is_hosts_root && members.lines().any(|pid| pid == std::process::id().to_string()) {
        fs::create_dir_all(parent.join(LEAF))?;
        // A wrapper script that started the daemon moves with it.
        for pid in members.lines() {
            match fs::write(parent.join(LEAF).join("cgroup.procs"), pid) {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => return Err(error),
                _ => {}
            }
        }
    }
    let enable = CONTROLLERS.map(|name| format!("+{name}")).join(" ");
    fs::write(parent.join("cgroup.subtree_control"), &enable)?;
    fs::create_dir_all(branch)?;
    fs::write(branch.join("cgroup.subtree_control"), &enable)?;
    File::open(branch)
}

/// The whole disk under a folder, since `io.max` takes no partition.
pub fn disk_of(folder: &Path) -> io::Result<(u32, u32)> {
    let device = fs::metadata(folder)?.dev();
    let node = PathBuf::from(format!("/sys/dev/block/{}:{}", major(device), minor(device)));
    let numbers = fs::read_to_string(node.join(if node.join("partition").exists() { "../dev" } else { "dev" }))?;
    let parsed =
        numbers.trim().split_once(':').and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
    parsed.ok_or_else(|| io::Error::other(format!("cannot read the device number {numbers:?}")))
}
