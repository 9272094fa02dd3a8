//! Reads and edits a run's state between operations. Its contents are hostile, and the daemon may be root.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat, renameat};
use nix::sys::stat::{FileStat, Mode, UtimensatFlags, fchmod, fstat, fstatat, futimens, mkdirat, utimensat};
use nix::sys::statfs::{XFS_SUPER_MAGIC, fstatfs};
use nix::sys::statvfs::fstatvfs;
use nix::sys::time::TimeSpec;
use nix::unistd::{fchownat, fsync, linkat, symlinkat};
use protocol::wire::{Artifact, ArtifactPath, Digest, Hasher, RunKey};
use sys::tree::{self, Kind, Modes};

use super::item::{attributes_of, folder_node, on_disk, permissions, symlink_node, time};
use super::{Content, Item, Staged, StateLease, Store, StoreError, Upload, new_folders, split_name};

impl Store {
    pub fn open_state_file(&self, run: &RunKey, path: &ArtifactPath) -> Result<(File, Artifact), StoreError> {
        self.touch(run);
        let lease = self.states.take_turn(run)?;
        let quota = lease.quota()?;
        let (parent, name, kind) = locate(&lease, path)?;
        if kind != Kind::File {
            return Err(StoreError::NotFound(format!("`{path}` in the run's state is not a regular file")));
        }
        let (mut file, stat) = tree::open_file(parent.as_fd(), &name, Modes::Keep).map_err(|e| absent(path, e))?;
        if holes(&stat) > quota.bytes {
            return Err(StoreError::Clash(format!("`{path}` is a sparse file longer than the state's quota")));
        }
        let artifact = describe(path.clone(), &stat, hash(&file, &stat)?);
        file.rewind()?;
        Ok((file, artifact))
    }

    /// The size of the largest file that the state could take.
    pub fn state_room(&self, run: &RunKey) -> Result<u64, StoreError> {
        Ok(self.states.take_turn(run)?.quota()?.bytes)
    }

    /// Puts an entry in place, over a file or a symlink, and makes the folders that lead to it.
    pub fn put_in_state(&self, run: &RunKey, upload: Upload) -> Result<Item, StoreError> {
        self.touch(run);
        let (mode, Upload { path, content, attributes, .. }) = (permissions(upload.mode()), upload);
        let bytes = if let Content::File(file) = &content { file.len() } else { 0 };
        let lease = self.states.take_turn(run)?;
        let quota = lease.quota()?;
        let interim = format!(".upload-{}", self.blobs.next_id());
        let modified = time(attributes.modified_ns);
        let put = Put { lease: &lease, top: lease.open(quota)?, path: &path, interim: &interim, mode, modified };
        let stored = match content {
            Content::File(_) if bytes > quota.bytes => Err(Errno::EDQUOT.into()),
            Content::File(file) => put.file(file),
            Content::Folder => put.folder(),
            Content::Symlink(target) => put.symlink(&target),
        };
        stored.map_err(|error| match error {
            StoreError::Full(_) => StoreError::Full(format!(
                "the run's state has no room for {bytes} more bytes; it holds at most {} bytes and {} files",
                quota.bytes, quota.files
            )),
            StoreError::Io(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                StoreError::Clash(format!("a folder's mode keeps the daemon's user from writing `{path}`"))
            }
            other => other,
        })
    }

    /// Removes an entry of any kind, and all that is in it.
    pub fn remove_state_entry(&self, run: &RunKey, path: &ArtifactPath) -> Result<(), StoreError> {
        self.touch(run);
        let lease = self.states.take_turn(run)?;
        lease.quota()?;
        let (parent, name, _) = locate(&lease, path)?;
        tree::remove(parent.as_fd(), &name)?;
        Ok(fsync(parent)?)
    }
}

/// One entry on its way into a state.
struct Put<'a> {
    lease: &'a StateLease,
    top: BorrowedFd<'a>,
    path: &'a ArtifactPath,
    /// A link cannot replace anything, so a file or a symlink has this name for a moment.
    interim: &'a str,
    mode: Mode,
    modified: TimeSpec,
}

impl Put<'_> {
    fn file(&self, content: Staged) -> Result<Item, StoreError> {
        require_room(self.top, content.len())?;
        let (_blob, hash, mut source) = content.seal(0o400, None)?;
        let flags = OFlag::O_TMPFILE | OFlag::O_WRONLY | OFlag::O_CLOEXEC;
        let mut file = File::from(openat(self.top, ".", flags, Mode::S_IRUSR)?);
        io::copy(&mut source, &mut file)?;
        let stat = self.finish(file.as_fd())?;
        let (parent, unnamed) = (self.make_parents()?, format!("/proc/self/fd/{}", file.as_raw_fd()));
        linkat(AT_FDCWD, &*unnamed, &parent, self.interim, AtFlags::AT_SYMLINK_FOLLOW)?;
        self.rename(parent.as_fd())?;
        Ok(Item::File(describe(self.path.clone(), &stat, hash)))
    }

    fn symlink(&self, target: &[u8]) -> Result<Item, StoreError> {
        require_room(self.top, 1)?;
        let (parent, owner, itself) = (self.make_parents()?, self.lease.owner(), AtFlags::AT_SYMLINK_NOFOLLOW);
        symlinkat(target, &parent, self.interim)?;
        fchownat(&parent, self.interim, owner.map(Into::into), owner.map(Into::into), itself)?;
        utimensat(&parent, self.interim, &self.modified, &self.modified, UtimensatFlags::NoFollowSymlink)?;
        let stat = fstatat(&parent, self.interim, itself)?;
        self.rename(parent.as_fd())?;
        Ok(Item::Node(symlink_node(self.path.clone(), target, attributes_of(&stat))))
    }

    fn folder(&self) -> Result<Item, StoreError> {
        let (parent, name) = (self.make_parents()?, self.name());
        if tree::kind_of(parent.as_fd(), &name).is_ok_and(|kind| kind != Kind::Folder) {
            tree::remove(parent.as_fd(), &name)?;
        }
        let stat = self.finish(self.make_folder(parent.as_fd(), self.path.as_str())?.as_fd())?;
        fsync(parent)?;
        Ok(Item::Node(folder_node(self.path.clone(), attributes_of(&stat))))
    }

    fn name(&self) -> OsString {
        on_disk(split_name(self.path.as_str()).1)
    }

    fn finish(&self, entry: BorrowedFd) -> nix::Result<FileStat> {
        self.lease.give_away(entry)?;
        fchmod(entry, self.mode)?;
        futimens(entry, &self.modified, &self.modified)?;
        fsync(entry)?;
        fstat(entry)
    }

    fn rename(&self, parent: BorrowedFd) -> Result<(), StoreError> {
        if let Err(errno) = renameat(parent, self.interim, parent, &*self.name()) {
            tree::remove(parent, OsStr::new(self.interim))?;
            let is_folder = errno == Errno::EISDIR;
            return Err(if is_folder { StoreError::file_and_folder(self.path.as_str()) } else { errno.into() });
        }
        Ok(fsync(parent)?)
    }

    fn make_parents(&self) -> Result<OwnedFd, StoreError> {
        let top = self.top.try_clone_to_owned()?;
        new_folders("", self.path.as_str()).try_fold(top, |parent, folder| self.make_folder(parent.as_fd(), folder))
    }

    /// Opens the last folder of `path`, which is made if it is missing.
    fn make_folder(&self, parent: BorrowedFd, path: &str) -> Result<OwnedFd, StoreError> {
        let (name, mode) = (on_disk(split_name(path).1), permissions(0o755));
        match tree::kind_of(parent, &name) {
            Ok(Kind::Folder) => Ok(tree::open_folder(parent, &name, Modes::Keep)?),
            Ok(Kind::Symlink) => Err(StoreError::Clash(format!("`{path}` is a symlink, which is never followed"))),
            Ok(_) => Err(StoreError::file_and_folder(path)),
            Err(_) => {
                require_room(self.top, 1).and_then(|()| mkdirat(parent, &*name, mode))?;
                let made = tree::open_folder(parent, &name, Modes::Keep)?;
                self.lease.give_away(made.as_fd())?;
                fchmod(&made, mode)?;
                Ok(made)
            }
        }
    }
}

pub(super) fn locate(lease: &StateLease, path: &ArtifactPath) -> Result<(OwnedFd, OsString, Kind), StoreError> {
    let (folder, name) = split_name(path.as_str());
    let find = || {
        let (mut parent, name) = (lease.open_folder()?, on_disk(name));
        if !folder.is_empty() {
            parent = tree::open_folder(parent.as_fd(), &on_disk(folder), Modes::Keep)?;
        }
        let kind = tree::kind_of(parent.as_fd(), &name)?;
        Ok((parent, name, kind))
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

/// The part of a file's length that no quota has counted.
pub(super) fn holes(stat: &FileStat) -> u64 {
    stat.st_size.cast_unsigned().saturating_sub(stat.st_blocks.cast_unsigned() * 512)
}

pub(super) fn hash(file: &File, stat: &FileStat) -> io::Result<Digest> {
    let (mut hasher, len) = (Hasher::default(), stat.st_size.cast_unsigned());
    io::copy(&mut BufReader::with_capacity(len.clamp(1, 128 << 10) as usize, file.take(len)), &mut hasher)?;
    Ok(hasher.finish())
}

pub(super) fn describe(path: ArtifactPath, stat: &FileStat, hash: Digest) -> Artifact {
    let (bytes, executable) = (stat.st_size.cast_unsigned(), stat.st_mode & 0o111 != 0);
    Artifact { path, bytes, hash, executable, attributes: attributes_of(stat) }
}
