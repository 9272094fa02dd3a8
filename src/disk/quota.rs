//! Disk quotas by project. Projects do not nest, so each root of an operation has its own.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::statfs::{XFS_SUPER_MAGIC, fstatfs};
use policy::Root;
use policy::limits::Quota;
use sys::quota::{Record, project_of, read, set_limits, set_project};

use super::quota_warnings::{Exhausted, QuotaWarnings};
use super::retry_until;

/// Four projects for each uid from here, then those of lasting folders.
const FIRST_PROJECT: u32 = 0x4000_0000;
const FIRST_STATE_PROJECT: u32 = 0x6000_0000;
const PROJECT_SPAN: u32 = 0x2000_0000;
const RELEASE_PATIENCE: Duration = Duration::from_secs(60);
/// A refused write can leave this much of a quota unused.
const FULL_MARGIN_BYTES: u64 = 1 << 20;

/// A filesystem that accounts by project.
pub struct Quotas {
    filesystem: File,
    pub warnings: QuotaWarnings,
    /// The kernel announces refusals only in the host's network namespace.
    pub is_unheard: AtomicBool,
}

impl Quotas {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let filesystem = File::open(folder)?;
        read(filesystem.as_fd(), FIRST_PROJECT)?;
        let warnings = QuotaWarnings::listen(fstatfs(&filesystem)?.filesystem_type() == XFS_SUPER_MAGIC)?;
        Ok(Self { filesystem, warnings, is_unheard: AtomicBool::new(false) })
    }

    /// A uid has one operation at a time, and one supervisor, so its projects do too.
    pub fn project(uid: u32, root: Root) -> u32 {
        FIRST_PROJECT + uid % (PROJECT_SPAN / 4) * 4 + root as u32 % 4
    }

    pub fn read(&self, project: u32) -> io::Result<Record> {
        read(self.filesystem.as_fd(), project)
    }

    /// What a project was refused since this was last asked. Unheard, only a quota that is still full shows.
    pub fn take_refusal(&self, project: u32) -> io::Result<Option<Exhausted>> {
        if !self.is_unheard.load(Ordering::Relaxed) {
            return Ok(self.warnings.take(project));
        }
        let Record { max_bytes, max_files, used_bytes, used_files } = self.read(project)?;
        let is_full = used_bytes + FULL_MARGIN_BYTES.min(max_bytes / 4) >= max_bytes;
        Ok((used_files >= max_files).then_some(Exhausted::Files).or(is_full.then_some(Exhausted::Bytes)))
    }

    pub fn read_folder(&self, folder: BorrowedFd<'_>) -> io::Result<Record> {
        self.read(project_of(folder)?)
    }

    /// The folder joins first, so that after a crash no limit is left that no folder leads to.
    pub fn assign(&self, folder: BorrowedFd<'_>, project: u32, quota: Quota) -> io::Result<()> {
        set_project(folder, project)?;
        self.limit(project, quota)
    }

    pub fn limit(&self, project: u32, quota: Quota) -> io::Result<()> {
        set_limits(self.filesystem.as_fd(), project, quota.bytes, quota.files)
    }

    /// Limits a lasting folder, which takes an unused project the first time.
    pub fn assign_lasting(&self, folder: BorrowedFd<'_>, quota: Quota) -> io::Result<()> {
        let mut project = project_of(folder)?;
        while !(FIRST_STATE_PROJECT..FIRST_STATE_PROJECT + PROJECT_SPAN).contains(&project) {
            let candidate = FIRST_STATE_PROJECT
                + getrandom::u32().map_err(|error| io::Error::other(error.to_string()))? % (PROJECT_SPAN - 1);
            if self.read(candidate)? == Record::default() {
                project = candidate;
            }
        }
        self.assign(folder, project, quota)
    }

    /// Lifts the limits of a folder's project, if it is one of ours, and takes the folder out of it.
    pub fn release(&self, folder: BorrowedFd<'_>) -> io::Result<()> {
        let project = project_of(folder)?;
        if project < FIRST_PROJECT {
            return Ok(());
        }
        set_limits(self.filesystem.as_fd(), project, 0, 0)?;
        set_project(folder, 0)
    }

    /// Waits until a project has neither limits nor usage.
    pub fn await_released(&self, project: u32) -> io::Result<bool> {
        Ok(self.await_unused(project)? && self.read(project)? == Record::default())
    }

    /// Waits until no file counts against a project. XFS frees deleted files in the background.
    pub fn await_unused(&self, project: u32) -> io::Result<bool> {
        retry_until(RELEASE_PATIENCE, || {
            let record = self.read(project)?;
            let is_unused = record.used_bytes == 0 && record.used_files == 0;
            if !is_unused {
                // Asking about project 0 makes it start on them now.
                self.read(0)?;
            }
            Ok(is_unused)
        })
    }
}
