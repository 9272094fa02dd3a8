//! Copies a tree into a draft, as overlayfs would show it over what the draft holds already.

use std::collections::HashSet;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, readlinkat};
use nix::sys::stat::{FchmodatFlags, FileStat, Mode, SFlag, UtimensatFlags, fchmodat, mkdirat, mknodat, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, fchownat, linkat, setfsgid, symlinkat};
use sys::tree::{self, Entry, Kind, Modes};
use sys::xattr;

use super::Draft;
use super::source::{self, Attributes, OPAQUE, Reader, each_extent, is_linked, mode_of};

/// Without it, overlayfs would list the whiteouts of a folder that only one layer has.
const MAY_HOLD_WHITEOUTS: &CStr = c"user.overlay.origin";

/// Holes stay holes, and the kernel shares blocks where the disk can. No file is linked to one outside the draft.
pub fn copy_tree(source: BorrowedFd<'_>, draft: &Draft) -> io::Result<()> {
    let (here, work, owner) = (draft.tree()?, draft.work()?, draft.owner());
    // Only a member of a file's group may make it setgid.
    let own_group = owner.map(|id| setfsgid(Gid::from_raw(id)));
    let mut copier = Copier { here, depth: 0, work, linked: HashSet::new(), owner };
    let copied = source::read(source, &mut copier);
    own_group.map(setfsgid);
    copied.and_then(|()| tree::empty(copier.work.as_fd()))
}

struct Copier {
    /// The copy of the folder that the walk is in.
    here: OwnedFd,
    depth: usize,
    /// Has one more name for each file in `linked`: its source's inode.
    work: OwnedFd,
    linked: HashSet<u64>,
    owner: Option<u32>,
}

impl Copier {
    /// Moves to the copy of the folder that holds `entry`. The walk goes down one folder at a time.
    fn follow(&mut self, entry: &Entry) -> io::Result<()> {
        while self.depth > entry.depth {
            self.here = openat(&self.here, "..", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?;
            self.depth -= 1;
        }
        if let Some(name) = entry.path.rsplit(|byte| *byte == b'/').nth(1).filter(|_| self.depth < entry.depth) {
            self.here = tree::open_folder(self.here.as_fd(), OsStr::from_bytes(name), Modes::Override)?;
            self.depth += 1;
        }
        Ok(())
    }

    /// Runs `make`, after removing what has the name. Says whether something had.
    fn replace(&self, name: &OsStr, make: impl Fn() -> io::Result<()>) -> io::Result<bool> {
        match make() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                tree::remove(self.here.as_fd(), name).and_then(|()| make()).map(|()| true)
            }
            made => made.map(|()| false),
        }
    }

    fn give_away(&self, name: &OsStr) -> nix::Result<()> {
        let nofollow = AtFlags::AT_SYMLINK_NOFOLLOW;
        self.owner.map_or(Ok(()), |id| fchownat(&self.here, name, Some(id.into()), Some(id.into()), nofollow))
    }

    fn finish(&self, name: &OsStr, stat: &FileStat) -> io::Result<()> {
        if Kind::of(stat) != Kind::Symlink {
            // A state that is in use can list one name twice, and so have made this a link.
            fchmodat(&self.here, name, mode_of(stat), FchmodatFlags::NoFollowSymlink)?;
        }
        let time = TimeSpec::new(stat.st_mtime, stat.st_mtime_nsec);
        Ok(utimensat(&self.here, name, &time, &time, UtimensatFlags::NoFollowSymlink)?)
    }

    fn write(&self, name: &OsStr, stat: &FileStat, source: &File, attributes: &Attributes) -> io::Result<()> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let mut copy = File::from(openat(&self.here, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?);
        each_extent(source, |offset, data| {
            copy.seek(SeekFrom::Start(offset)).and_then(|_| io::copy(data, &mut copy)).map(drop)
        })?;
        if copy.stream_position()? != stat.st_size.cast_unsigned() {
            copy.set_len(stat.st_size.cast_unsigned())?;
        }
        attributes.iter().try_for_each(|(name, value)| xattr::set(copy.as_fd(), name, value))
    }
}

impl Reader for Copier {
    fn folder(&mut self, entry: &Entry, attributes: &Attributes) -> io::Result<()> {
        self.follow(entry)?;
        let is_opaque = attributes.iter().any(|(name, _)| **name == *OPAQUE);
        let make = || match mkdirat(&self.here, entry.name, Mode::S_IRWXU) {
            Err(Errno::EEXIST) if !is_opaque && tree::kind_of(self.here.as_fd(), entry.name)? == Kind::Folder => Ok(()),
            made => Ok(made?),
        };
        // What it has replaced hid the layers beneath, and so must it.
        let mark = self.replace(entry.name, make)?.then(|| (OPAQUE.to_owned(), b"y".to_vec()));
        self.give_away(entry.name)?;
        let folder = tree::open_folder(self.here.as_fd(), entry.name, Modes::Override)?;
        attributes.iter().chain(&mark).try_for_each(|(name, value)| xattr::set(folder.as_fd(), name, value))
    }

    fn folder_end(&mut self, entry: &Entry, stat: &FileStat) -> io::Result<()> {
        self.follow(entry)?;
        self.finish(entry.name, stat)
    }

    fn leaf(&mut self, entry: &Entry, stat: &FileStat, file: Option<(&File, &Attributes)>) -> io::Result<()> {
        self.follow(entry)?;
        let (here, name, inode) = (self.here.as_fd(), entry.name, stat.st_ino.to_string());
        if is_linked(stat) && self.linked.contains(&stat.st_ino) {
            return self
                .replace(name, || Ok(linkat(&self.work, inode.as_str(), here, name, AtFlags::empty())?))
                .map(drop);
        }
        self.replace(name, || match (file, Kind::of(stat)) {
            (Some((file, attributes)), _) => self.write(name, stat, file, attributes),
            (None, Kind::Symlink) => Ok(symlinkat(&*readlinkat(entry.parent, name)?, here, name)?),
            // The one device that can be there is a whiteout, whose number is 0.
            (None, _) => Ok(mknodat(here, name, SFlag::from_bits_truncate(stat.st_mode), Mode::empty(), 0)?),
        })?;
        if SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT == SFlag::S_IFCHR {
            xattr::set(here, MAY_HOLD_WHITEOUTS, b"")?;
        }
        self.give_away(name)?;
        self.finish(name, stat)?;
        if is_linked(stat) {
            linkat(here, name, &self.work, inode.as_str(), AtFlags::empty())?;
            self.linked.insert(stat.st_ino);
        }
        Ok(())
    }
}
