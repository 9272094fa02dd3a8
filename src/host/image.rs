//! The XFS image that gives project quotas to a root whose filesystem has none.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statvfs::statvfs;

use super::{find_on_path, retry_until};
use crate::config::Disk;
use crate::sys::loop_device;
use crate::sys::spawn::run_tool;

const DEFAULT_MAX_BYTES: u64 = 16 << 30;
const DETACH_PATIENCE: Duration = Duration::from_secs(20);

/// The size that a new image in `folder` would have, if one can be made there.
pub fn planned_bytes(folder: &Path, disk: &Disk) -> anyhow::Result<u64> {
    ensure!(disk.image_bytes != Some(0), "disk.imageBytes is 0");
    find_on_path("mkfs.xfs").context("mkfs.xfs is not on PATH")?;
    File::open("/dev/loop-control").context("cannot open /dev/loop-control")?;
    let space = statvfs(folder)?;
    let free = space.blocks_available() * space.fragment_size();
    let bytes = disk.image_bytes.unwrap_or((free / 2).clamp(Disk::IMAGE_MIN_BYTES, DEFAULT_MAX_BYTES));
    ensure!(bytes <= free, "an image needs {} MiB and {} MiB are free", bytes >> 20, free >> 20);
    Ok(bytes - bytes % (1 << 20))
}

/// Makes the image under another name first, so that a crash never leaves half of one.
fn create(image: &Path, disk: &Disk) -> anyhow::Result<()> {
    let (folder, unfinished) = (image.parent().context("the image has no folder")?, image.with_extension("new"));
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
    let format = || {
        let bytes = planned_bytes(folder, disk)?;
        fallocate(&file, FallocateFlags::empty(), 0, bytes as i64).context("cannot reserve the image's space")?;
        // -K: discarding would hand the reserved space back.
        let mkfs = find_on_path("mkfs.xfs").context("mkfs.xfs is not on PATH")?;
        let output = run_tool(&mkfs, &[OsStr::new("-q"), OsStr::new("-K"), unfinished.as_os_str()])?;
        ensure!(output.status.success(), "mkfs.xfs failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        file.sync_all()?;
        fs::rename(&unfinished, image)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    format().inspect_err(|_| drop(fs::remove_file(&unfinished)))
}

pub fn attach(image: &Path, at: &Path, disk: &Disk) -> anyhow::Result<()> {
    if !image.exists() {
        create(image, disk)?;
    }
    let file = File::options().read(true).write(true).open(image)?;
    // The loop device keeps this lock, so it also shows a mount that lingers in a dead daemon's namespace.
    let is_free = retry_until(DETACH_PATIENCE, || Ok(file.try_lock().is_ok()))?;
    ensure!(is_free, "{} is still mounted elsewhere", image.display());
    let (device, _open) = loop_device::attach(&file).context("cannot attach a loop device")?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    mount(Some(&device), at, Some("xfs"), flags, Some("prjquota")).context("cannot mount the image as XFS")
}

pub fn detach(at: &Path) -> nix::Result<()> {
    umount2(at, MntFlags::MNT_DETACH)
}
