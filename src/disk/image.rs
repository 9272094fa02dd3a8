//! The XFS image that gives project quotas to a root whose filesystem has none.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use config::Disk;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;
use sys::spawn::{find_on_path, run_tool};
use sys::{loop_device, xfs};

use super::retry_until;

const FIRST_MAX_BYTES: u64 = 16 << 30;
const MIB: u64 = 1 << 20;
const GROWTH_MIN_BYTES: u64 = 64 * MIB;
/// Growth leaves the rest of the host a quarter of the room that the image could take, within these bounds.
const LEFT_TO_THE_HOST_BYTES: (u64, u64) = (1 << 30, 32 << 30);
const GROWTH_RETRY_PAUSE: Duration = Duration::from_secs(60);
/// Features that Linux 5.14 cannot mount, each with its option of `mkfs.xfs`.
const NEWER_FEATURES: [(&str, &str); 4] = [("-i", "nrext64"), ("-i", "exchange"), ("-n", "parent"), ("-m", "metadir")];
const DETACH_PATIENCE: Duration = Duration::from_secs(20);

/// The size that a new image in `folder` would have, if one can be made there.
pub fn planned_bytes(folder: &Path, disk: &Disk) -> anyhow::Result<u64> {
    ensure!(disk.image_bytes != Some(0), "disk.imageBytes is 0");
    find_on_path("mkfs.xfs").context("mkfs.xfs is not on PATH")?;
    File::open("/dev/loop-control").context("cannot open /dev/loop-control")?;
    let free = free_bytes(folder)?;
    let bytes = disk.image_bytes.unwrap_or((free / 2).clamp(Disk::IMAGE_MIN_BYTES, FIRST_MAX_BYTES));
    ensure!(bytes <= free, "an image needs {} MiB and {} MiB are free", bytes >> 20, free >> 20);
    Ok(bytes - bytes % MIB)
}

fn free_bytes(folder: &Path) -> nix::Result<u64> {
    statvfs(folder).map(|space| space.blocks_available() * space.fragment_size())
}

fn mkfs(options: &[&str], image: &Path) -> anyhow::Result<String> {
    let program = find_on_path("mkfs.xfs").context("mkfs.xfs is not on PATH")?;
    let arguments: Vec<_> = options.iter().map(OsStr::new).chain([image.as_os_str()]).collect();
    let output = run_tool(&program, &arguments)?;
    ensure!(output.status.success(), "mkfs.xfs failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Turns off the newer features that a dry run shows as on. An older `mkfs.xfs` refuses their very names.
fn portable_options(dry_run: &str) -> Vec<String> {
    let is_on = |name: &str| dry_run.split([' ', ',', '\n']).any(|word| word == format!("{name}=1"));
    let features = NEWER_FEATURES.into_iter().filter(|(_, name)| is_on(name));
    features.flat_map(|(option, name)| [option.to_owned(), format!("{name}=0")]).collect()
}

/// Makes the image and mounts it. It has another name at first, so that a crash never leaves half of one.
pub fn create(image: &Path, at: &Path, disk: &Disk) -> anyhow::Result<()> {
    let (folder, unfinished) = (image.parent().context("the image has no folder")?, image.with_extension("new"));
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
    let format = || {
        let bytes = planned_bytes(folder, disk)?;
        fallocate(&file, FallocateFlags::empty(), 0, bytes as i64).context("cannot reserve the image's space")?;
        let portable = portable_options(&mkfs(&["-N"], &unfinished)?);
        // -K: discarding would hand the reserved space back.
        let options: Vec<_> = portable.iter().map(String::as_str).chain(["-q", "-K"]).collect();
        mkfs(&options, &unfinished)?;
        file.sync_all()?;
        fs::rename(&unfinished, image)?;
        File::open(folder)?.sync_all()?;
        attach(image, at)
    };
    format().inspect_err(|_| drop([&*unfinished, image].map(fs::remove_file)))
}

pub fn attach(image: &Path, at: &Path) -> anyhow::Result<()> {
    let file = File::options().read(true).write(true).open(image)?;
    // The loop device keeps this lock, so it also shows a mount that lingers in a dead daemon's namespace.
    let is_free = retry_until(DETACH_PATIENCE, || Ok(file.try_lock().is_ok()))?;
    ensure!(is_free, "{} is still mounted elsewhere", image.display());
    let (device, _open) = loop_device::attach(&file).context("cannot attach a loop device")?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    mount(Some(&device), at, Some("xfs"), flags, Some("prjquota")).context("cannot mount the image as XFS")
}

/// The mounted image. It never shrinks.
pub struct Image {
    path: PathBuf,
    at: PathBuf,
    configured_bytes: Option<u64>,
    /// Held while it grows.
    failed_at: Mutex<Option<Instant>>,
}

impl Image {
    /// Takes the size in `disk` if that is larger, and finishes a growth that a crash cut short.
    pub fn mounted(path: PathBuf, at: PathBuf, disk: &Disk) -> Self {
        let image = Self { path, at, configured_bytes: disk.image_bytes, failed_at: Mutex::default() };
        image.grow_by(if disk.image_bytes.is_some() { image.growable_bytes() } else { 0 });
        // The store needs a little room to open.
        if free_bytes(&image.at).is_ok_and(|free| free < GROWTH_MIN_BYTES) {
            image.grow();
        }
        image
    }

    /// How much it may still take of the disk under it.
    pub fn growable_bytes(&self) -> u64 {
        let (Ok(file), Ok(free)) = (self.path.metadata(), free_bytes(&self.path)) else { return 0 };
        let bytes = match self.configured_bytes {
            Some(configured) => configured.saturating_sub(file.len()).min(free.saturating_sub(GROWTH_MIN_BYTES)),
            None => {
                let (least, most) = LEFT_TO_THE_HOST_BYTES;
                let bytes = free.saturating_sub(((file.len() + free) / 4).clamp(least, most));
                if bytes < GROWTH_MIN_BYTES { 0 } else { bytes }
            }
        };
        let is_resting =
            self.failed_at.try_lock().is_some_and(|at| at.is_some_and(|at| at.elapsed() < GROWTH_RETRY_PAUSE));
        if is_resting { 0 } else { bytes - bytes % MIB }
    }

    /// Grows by a quarter, or as far as it may, and says whether it did.
    pub fn grow(&self) -> bool {
        let quarter = self.path.metadata().map_or(0, |file| file.len() / 4 / MIB * MIB);
        let more = self.growable_bytes().min(quarter);
        more > 0 && self.grow_by(more)
    }

    fn grow_by(&self, more: u64) -> bool {
        let Some(mut failed_at) = self.failed_at.try_lock() else {
            // Another thread is adding room, and that may do.
            return self.failed_at.lock().is_none();
        };
        let grow = || -> anyhow::Result<u64> {
            let (file, folder) = (File::options().write(true).open(&self.path)?, File::open(&self.at)?);
            let length = file.metadata()?.len();
            if more > 0 {
                fallocate(&file, FallocateFlags::empty(), length as i64, more as i64)
                    .context("cannot reserve space")?;
                // The filesystem must never be longer than its file, not even after a power cut.
                file.sync_all()?;
            }
            loop_device::resize(folder.metadata()?.dev()).context("cannot resize the loop device")?;
            xfs::grow(&folder, length + more).context("cannot grow XFS")?;
            Ok(length + more)
        };
        let grown = grow();
        match &grown {
            Ok(_) if more == 0 => {}
            Ok(bytes) => tracing::info!("the image grew to {} MiB", bytes / MIB),
            Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot grow the image"),
        }
        *failed_at = grown.is_err().then(Instant::now);
        grown.is_ok()
    }
}

pub fn detach(at: &Path) -> nix::Result<()> {
    umount2(at, MntFlags::MNT_DETACH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newer_features_that_are_on_are_named() {
        let new = "= reflink=1 bigtime=1 nrext64=1\n = exchange=1   metadir=0\nnaming =version 2 ftype=1, parent=1\n";
        assert_eq!(portable_options(new).join(" "), "-i nrext64=0 -i exchange=0 -n parent=0");
        assert!(portable_options("= reflink=1 bigtime=1 inobtcount=1 nrext64=0\n").is_empty());
    }
}
