//! The files behind the index, each named by a number that is used once.
//!
//! A blob is written under `staging/` and linked into `blobs/` before the index names it. Its name in `staging/` goes
//! last, so that folder lists all that a crash can have left.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{Mode, fchmod, futimens};
use nix::sys::statfs::{XFS_SUPER_MAGIC, fstatfs};
use nix::unistd::{UnlinkatFlags, fsync, linkat, syncfs, unlinkat};
use protocol::wire::{Digest, Hasher, Nanoseconds};
use sys::kernel::write_back;

use super::item::{permissions, time};
use super::private_folder;

pub type BlobId = i64;

/// Up to this many files are synced one by one.
const SYNC_EACH_MAX: usize = 32;
/// From this size on a file is copied by the kernel, which shares its blocks where the filesystem can.
const REFLINK_MIN_BYTES: u64 = 1 << 20;

pub struct Blobs {
    kept: OwnedFd,
    staging: OwnedFd,
    next: AtomicI64,
}

impl Blobs {
    /// Opens the folders, and returns the blobs that were being staged when the last daemon ended.
    pub fn open(dir: &Path, first: BlobId) -> io::Result<(Arc<Self>, Vec<Pending>)> {
        let (kept, staging) = (private_folder(&dir.join("blobs"))?, private_folder(&dir.join("staging"))?);
        let blobs = Arc::new(Self { kept, staging, next: first.into() });
        let mut left = Vec::new();
        for entry in std::fs::read_dir(dir.join("staging"))? {
            if let Some(id) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) {
                left.push(Pending { blobs: blobs.clone(), id, indexed: true });
            }
        }
        Ok((blobs, left))
    }

    pub fn next_id(&self) -> BlobId {
        self.next.fetch_add(1, Ordering::Relaxed)
    }

    pub fn stage(self: &Arc<Self>) -> io::Result<Staged> {
        let id = self.next_id();
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let file = openat(&self.staging, &*id.to_string(), flags, Mode::S_IRUSR)?.into();
        let blob = Pending { blobs: self.clone(), id, indexed: false };
        Ok(Staged { blob, file, hasher: Hasher::default(), len: 0, failure: None })
    }

    pub fn read(&self, id: BlobId) -> nix::Result<File> {
        openat(&self.kept, &*id.to_string(), OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).map(File::from)
    }

    pub fn link(&self, id: BlobId, folder: BorrowedFd, name: &OsStr) -> nix::Result<()> {
        linkat(&self.kept, &*id.to_string(), folder, name, AtFlags::empty())
    }

    pub fn remove(&self, id: BlobId) -> nix::Result<()> {
        unlink(&self.kept, id)
    }

    pub fn folder(&self) -> BorrowedFd<'_> {
        self.kept.as_fd()
    }

    /// Gives each blob its lasting name, and waits until names and contents are on disk.
    pub fn persist(&self, ids: &[BlobId]) -> io::Result<()> {
        let staged = |id: BlobId| openat(&self.staging, &*id.to_string(), OFlag::O_CLOEXEC, Mode::empty());
        let link_all = || {
            let mut names = ids.iter().map(BlobId::to_string);
            names.try_for_each(|name| linkat(&self.staging, &*name, &self.kept, &*name, AtFlags::empty()))
        };
        if ids.len() <= SYNC_EACH_MAX {
            link_all()?;
            ids.iter().try_for_each(|&id| fsync(staged(id)?))?;
        } else if fstatfs(&self.kept)?.filesystem_type() == XFS_SUPER_MAGIC {
            // The links enter the journal after all that the writes changed, so the folder's sync covers that too.
            for wait in [false, true] {
                ids.iter().try_for_each(|&id| write_back(staged(id)?.as_fd(), wait))?;
            }
            link_all()?;
        } else {
            // Far quicker than a sync of each, but it also waits for what throttled operations have written.
            link_all()?;
            syncfs(&self.kept)?;
        }
        Ok(fsync(&self.kept)?)
    }
}

fn unlink(folder: impl AsFd, id: BlobId) -> nix::Result<()> {
    match unlinkat(folder, &*id.to_string(), UnlinkatFlags::NoRemoveDir) {
        Err(Errno::ENOENT) => Ok(()),
        outcome => outcome,
    }
}

/// A blob with a name in `staging/`. Dropped, it loses that name, and is removed unless the index holds it.
pub struct Pending {
    blobs: Arc<Blobs>,
    pub id: BlobId,
    pub indexed: bool,
}

impl Drop for Pending {
    fn drop(&mut self) {
        let settled = if self.indexed { Ok(()) } else { self.blobs.remove(self.id) };
        if let Err(error) = settled.and_then(|()| unlink(&self.blobs.staging, self.id)) {
            tracing::warn!(%error, blob = self.id, "a staged file stays until the next start");
        }
    }
}

/// A file on its way into the store, hashed as it is written. Dropping it discards it.
pub struct Staged {
    blob: Pending,
    file: File,
    hasher: Hasher,
    len: u64,
    /// A file that lost a write is never stored.
    failure: Option<io::ErrorKind>,
}

impl Staged {
    #[allow(clippy::len_without_is_empty, reason = "it counts what was written; this is no collection")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Fills a new file with the first `len` bytes of `source`.
    pub(super) fn copy_from(&mut self, source: &File, len: u64) -> io::Result<()> {
        if len < REFLINK_MIN_BYTES {
            let mut content = Vec::with_capacity(len as usize);
            source.take(len).read_to_end(&mut content)?;
            return self.write_all(&content);
        }
        self.len = io::copy(&mut source.take(len), &mut self.file)?;
        self.file.rewind()?;
        io::copy(&mut io::BufReader::with_capacity(128 << 10, &self.file), &mut self.hasher).map(drop)
    }

    /// Ends the writing. The file that comes back is at its start.
    pub(super) fn seal(mut self, mode: u32, modified: Option<Nanoseconds>) -> io::Result<(Pending, Digest, File)> {
        if let Some(kind) = self.failure {
            return Err(kind.into());
        }
        fchmod(&self.file, permissions(mode))?;
        futimens(&self.file, &time(modified), &time(modified))?;
        self.file.rewind()?;
        Ok((self.blob, self.hasher.finish(), self.file))
    }
}

impl Write for Staged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes).inspect_err(|error| self.failure = Some(error.kind()))?;
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
