//! Reads and edits a run's state between operations. Its contents are hostile, and the daemon may be root.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat, renameat};
use nix::sys::stat::{FileStat, Mode, fchmod, mkdirat};
use nix::sys::statfs::{XFS_SUPER_MAGIC, fstatfs};
use nix::sys::statvfs::fstatvfs;
use nix::unistd::{fsync, linkat};

use super::collect::{SkippedList, Why, artifact_path};
use super::{PATHS_MAX_BYTES, Staged, StateLease, Store, StoreError, new_folders, split_name};
use crate::host::tree::{self, Entry, Kind, Modes, Visitor};
use crate::wire::{Artifact, ArtifactPath, Digest, Hasher, RunKey, SkipReason, Skipped};

impl Store {
    /// The regular files of a state, sorted, and the entries that cannot be listed as such.
    pub fn list_state(&self, run: &RunKey) -> Result<(Vec<Artifact>, Vec<Skipped>), StoreError> {
        self.states.with_turn(run, |lease| {
            let mut lister = Lister { holes_left: lease.quota()?.bytes, ..Lister::default() };
            match lease.open_folder() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                top => tree::walk(top?.as_fd(), Modes::Keep, &mut lister)?,
            }
            lister.files.sort_unstable_by(|one, other| one.path.cmp(&other.path));
            Ok((lister.files, lister.skipped.finish()))
        })
    }

    pub fn open_state_file(&self, run: &RunKey, path: &ArtifactPath) -> Result<(File, Artifact), StoreError> {
        self.touch(run);
        self.states.with_turn(run, |lease| {
            let quota = lease.quota()?;
            let (parent, name, kind) = locate(lease, path)?;
            if kind != Kind::File {
                return Err(StoreError::NotFound(format!("`{path}` in the run's state is not a regular file")));
            }
            let (mut file, stat) = tree::open_file(parent.as_fd(), name, Modes::Keep).map_err(|e| absent(path, e))?;
            if holes(&stat) > quota.bytes {
                return Err(StoreError::Clash(format!("`{path}` is a sparse file longer than the state's quota")));
            }
            let artifact = describe(path.clone(), &stat, hash(&file, &stat)?);
            file.rewind()?;
            Ok((file, artifact))
        })
    }

    /// The size of the largest file that the state could take.
    pub fn state_room(&self, run: &RunKey) -> Result<u64, StoreError> {
        self.states.with_turn(run, |lease| Ok(lease.quota()?.bytes))
    }

    /// Puts a file in place at once, over a file or a symlink, and makes the folders that lead to it.
    pub fn put_state_file(
        &self,
        run: &RunKey,
        path: &ArtifactPath,
        content: Staged,
        executable: bool,
    ) -> Result<Artifact, StoreError> {
        self.touch(run);
        let bytes = content.len();
        let (blob, hash, mut source) = content.seal(executable)?;
        self.states.with_turn(run, |lease| {
            let quota = lease.quota()?;
            let top = lease.open(quota)?;
            let mut write = || -> Result<(), StoreError> {
                if bytes > quota.bytes {
                    return Err(Errno::EDQUOT.into());
                }
                require_room(top, bytes)?;
                let flags = OFlag::O_TMPFILE | OFlag::O_WRONLY | OFlag::O_CLOEXEC;
                let mut file = File::from(openat(top, ".", flags, Mode::S_IRUSR)?);
                io::copy(&mut source, &mut file)?;
                lease.give_away(file.as_fd())?;
                fchmod(&file, Mode::from_bits_truncate(if executable { 0o755 } else { 0o644 }))?;
                file.sync_all()?;
                place(&file, make_folders(lease, top, path)?.as_fd(), path, &format!(".upload-{}", blob.id))
            };
            write().map_err(|error| match error {
                StoreError::Full(_) => StoreError::Full(format!(
                    "the run's state has no room for {bytes} more bytes; it holds at most {} bytes and {} files",
                    quota.bytes, quota.files
                )),
                other => other,
            })
        })?;
        Ok(Artifact { path: path.clone(), bytes, hash, executable, attributes: Default::default() })
    }

    /// Removes an entry of any kind, and all that is in it.
    pub fn remove_state_entry(&self, run: &RunKey, path: &ArtifactPath) -> Result<(), StoreError> {
        self.touch(run);
        self.states.with_turn(run, |lease| {
            lease.quota()?;
            let (parent, name, _) = locate(lease, path)?;
            tree::remove(parent.as_fd(), name)?;
            Ok(fsync(parent)?)
        })
    }
}

fn locate<'a>(lease: &StateLease, path: &'a ArtifactPath) -> Result<(OwnedFd, &'a OsStr, Kind), StoreError> {
    let (folder, name) = split_name(path.as_str());
    let find = || {
        let mut parent = lease.open_folder()?;
        if !folder.is_empty() {
            parent = tree::open_folder(parent.as_fd(), OsStr::new(folder), Modes::Keep)?;
        }
        let kind = tree::kind_of(parent.as_fd(), OsStr::new(name))?;
        Ok((parent, OsStr::new(name), kind))
    };
    find().map_err(|error| absent(path, error))
}

fn absent(path: &ArtifactPath, error: io::Error) -> StoreError {
    StoreError::NotFound(match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENOENT | Errno::ENOTDIR) => format!("the run's state has no `{path}`"),
        Some(Errno::ELOOP) => format!("the way to `{path}` leads through a symlink, which is never followed"),
        Some(Errno::EACCES) => format!("a mode keeps the daemon's user from reading `{path}`"),
        _ => return error.into(),
    })
}

/// ext4 lets root pass a quota. A folder under a project quota reports what is left of it as its free space.
fn require_room(top: BorrowedFd, bytes: u64) -> nix::Result<()> {
    // XFS holds root to it, and for a moment still reports the space of a deleted file as used.
    if fstatfs(top)?.filesystem_type() == XFS_SUPER_MAGIC {
        return Ok(());
    }
    let free = fstatvfs(top)?;
    let out_of_inodes = free.files() > 0 && free.files_available() == 0;
    let fits = bytes.div_ceil(free.fragment_size().max(1)) <= free.blocks_available();
    if fits && !out_of_inodes { Ok(()) } else { Err(Errno::EDQUOT) }
}

fn make_folders(lease: &StateLease, top: BorrowedFd, path: &ArtifactPath) -> Result<OwnedFd, StoreError> {
    let mut here = top.try_clone_to_owned()?;
    for folder in new_folders("", path.as_str()) {
        let (name, mode) = (OsStr::new(split_name(folder).1), Mode::from_bits_truncate(0o755));
        let found = tree::kind_of(here.as_fd(), name).ok();
        match found {
            Some(Kind::Folder) => {}
            Some(Kind::Symlink) => {
                return Err(StoreError::Clash(format!("`{folder}` is a symlink, which is never followed")));
            }
            Some(_) => return Err(StoreError::file_and_folder(folder)),
            None => require_room(top, 1).and_then(|()| mkdirat(&here, name, mode))?,
        }
        here = tree::open_folder(here.as_fd(), name, Modes::Keep)?;
        if found.is_none() {
            lease.give_away(here.as_fd())?;
            fchmod(&here, mode)?;
        }
    }
    Ok(here)
}

/// Names an unnamed file. A link cannot replace anything, so the file has another name for a moment.
fn place(file: &File, parent: BorrowedFd, path: &ArtifactPath, interim: &str) -> Result<(), StoreError> {
    let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
    linkat(AT_FDCWD, &*unnamed, parent, interim, AtFlags::AT_SYMLINK_FOLLOW)?;
    if let Err(errno) = renameat(parent, interim, parent, split_name(path.as_str()).1) {
        tree::remove(parent, OsStr::new(interim))?;
        return Err(if errno == Errno::EISDIR { StoreError::file_and_folder(path.as_str()) } else { errno.into() });
    }
    Ok(fsync(parent)?)
}

/// The part of a file's length that no quota has counted.
fn holes(stat: &FileStat) -> u64 {
    stat.st_size.cast_unsigned().saturating_sub(stat.st_blocks.cast_unsigned() * 512)
}

fn hash(file: &File, stat: &FileStat) -> io::Result<Digest> {
    let (mut hasher, len) = (Hasher::default(), stat.st_size.cast_unsigned());
    io::copy(&mut BufReader::with_capacity(len.clamp(1, 128 << 10) as usize, file.take(len)), &mut hasher)?;
    Ok(hasher.finish())
}

fn describe(path: ArtifactPath, stat: &FileStat, hash: Digest) -> Artifact {
    Artifact {
        path,
        bytes: stat.st_size.cast_unsigned(),
        hash,
        executable: stat.st_mode & 0o111 != 0,
        attributes: Default::default(),
    }
}

/// Reads each inode once, and no more holes than the quota has bytes, so the quota bounds its work.
#[derive(Default)]
struct Lister {
    files: Vec<Artifact>,
    skipped: SkippedList,
    linked: HashMap<u64, Digest>,
    holes_left: u64,
    path_bytes: usize,
}

impl Lister {
    const FILES_MAX: usize = 250_000;

    fn describe(&mut self, entry: &Entry, path: ArtifactPath) -> Result<Artifact, Why> {
        self.path_bytes += entry.path.len();
        if self.path_bytes > PATHS_MAX_BYTES || self.files.len() >= Self::FILES_MAX {
            return Err((SkipReason::TooLarge, "the list is full".into()));
        }
        let (file, stat) = tree::open_file(entry.parent, entry.name, Modes::Keep).map_err(unreadable)?;
        if let Some(known) = self.linked.get(&stat.st_ino) {
            return Ok(describe(path, &stat, known.clone()));
        }
        let too_sparse = || (SkipReason::TooLarge, "it is sparse, and too long to hash".into());
        self.holes_left = self.holes_left.checked_sub(holes(&stat)).ok_or_else(too_sparse)?;
        let hash = hash(&file, &stat).map_err(unreadable)?;
        if stat.st_nlink > 1 {
            self.linked.insert(stat.st_ino, hash.clone());
        }
        Ok(describe(path, &stat, hash))
    }
}

fn unreadable(error: io::Error) -> Why {
    (SkipReason::Unreadable, format!("it cannot be read: {}", error.kind()))
}

impl Visitor for Lister {
    type Error = io::Error;

    fn visit(&mut self, entry: &Entry) -> io::Result<bool> {
        let file = match artifact_path(entry, None) {
            Ok(_) if entry.kind == Kind::Folder => return Ok(true),
            path => path.and_then(|path| self.describe(entry, path)),
        };
        match file {
            Ok(file) => self.files.push(file),
            Err(why) => self.skipped.note(entry.path, why),
        }
        Ok(false)
    }

    fn leave(&mut self, folder: &Entry, entered: io::Result<()>) -> io::Result<()> {
        if let Err(error) = entered {
            self.skipped.note(folder.path, unreadable(error));
        }
        Ok(())
    }
}
