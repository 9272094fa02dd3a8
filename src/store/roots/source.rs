//! Reads a tree that hostile code made, as it is. A mode that shuts an ordinary user out is lifted only for a moment.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::{FchmodatFlags, FileStat, Mode, fchmod, fchmodat, fstatat};
use nix::unistd::{Whence, geteuid, lseek};
use sys::tree::{self, Entry, Kind, Modes, Visitor};
use sys::xattr;

/// Marks a folder that hides what lower layers have under its name.
pub const OPAQUE: &CStr = c"user.overlay.opaque";

/// Of one file. XFS would let it have half a gigabyte.
const ATTRIBUTES_MAX_BYTES: usize = 1 << 20;

/// The `user.*` attributes in order. Of overlayfs's own, only `OPAQUE` is kept.
pub type Attributes = Vec<(CString, Vec<u8>)>;

pub trait Reader {
    /// Comes before all that the folder holds.
    fn folder(&mut self, entry: &Entry, attributes: &Attributes) -> io::Result<()>;
    /// Comes after all that it holds.
    fn folder_end(&mut self, entry: &Entry, stat: &FileStat) -> io::Result<()>;
    /// Anything else. A regular file comes open.
    fn leaf(&mut self, entry: &Entry, stat: &FileStat, file: Option<(&File, &Attributes)>) -> io::Result<()>;
}

/// An entry that vanishes meanwhile is passed over.
pub fn read(top: BorrowedFd<'_>, reader: &mut impl Reader) -> io::Result<()> {
    let modes = if geteuid().is_root() { Modes::Keep } else { Modes::Override };
    tree::walk(top, modes, &mut Walker { reader, modes, lifted: HashMap::new() })
}

pub fn mode_of(stat: &FileStat) -> Mode {
    Mode::from_bits_truncate(stat.st_mode)
}

/// Whether other names lead to the same file. Whiteouts share one inode, which means nothing.
pub fn is_linked(stat: &FileStat) -> bool {
    stat.st_nlink > 1 && stat.st_mode & nix::libc::S_IFMT != nix::libc::S_IFCHR
}

/// Gives each stretch of a file that is no hole, with its offset.
pub fn each_extent(mut file: &File, mut take: impl FnMut(u64, &mut Take<&File>) -> io::Result<()>) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match lseek(file, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(()),
            start => start?,
        };
        end = lseek(file, start, Whence::SeekHole)?;
        file.seek(SeekFrom::Start(start.cast_unsigned()))?;
        take(start.cast_unsigned(), &mut file.take((end - start).cast_unsigned()))?;
    }
}

fn attributes(file: BorrowedFd<'_>) -> io::Result<Attributes> {
    let is_kept = |name: &[u8]| name.starts_with(b"user.") && !name.starts_with(b"user.overlay.");
    let (mut kept, mut bytes) = (Vec::new(), 0);
    for name in xattr::names(file)?.into_iter().filter(|name| is_kept(name.as_bytes()) || **name == *OPAQUE) {
        let value = xattr::get(file, &name)?;
        bytes += value.len();
        if bytes > ATTRIBUTES_MAX_BYTES {
            return Err(Errno::E2BIG.into());
        }
        kept.push((name, value));
    }
    kept.retain(|(name, value)| **name != *OPAQUE || value == b"y");
    kept.sort();
    Ok(kept)
}

struct Walker<'a, R> {
    reader: &'a mut R,
    modes: Modes,
    /// The true mode of each folder that the walk has opened up, by its inode.
    lifted: HashMap<u64, u32>,
}

fn stat(entry: &Entry) -> io::Result<FileStat> {
    Ok(fstatat(entry.parent, entry.name, AtFlags::AT_SYMLINK_NOFOLLOW)?)
}

fn unless_gone<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}

impl<R: Reader> Walker<'_, R> {
    fn look_at(&mut self, entry: &Entry) -> io::Result<bool> {
        let stat = stat(entry)?;
        match Kind::of(&stat) {
            Kind::Folder => {
                if self.modes == Modes::Override && !mode_of(&stat).contains(Mode::S_IRWXU) {
                    self.lifted.insert(stat.st_ino, stat.st_mode);
                }
                let folder = tree::open_folder(entry.parent, entry.name, self.modes)?;
                return self.reader.folder(entry, &attributes(folder.as_fd())?).map(|()| true);
            }
            Kind::File => {
                let (file, opened) = tree::open_file(entry.parent, entry.name, self.modes)?;
                let attributes = attributes(file.as_fd())?;
                if self.modes == Modes::Override && opened.st_mode != stat.st_mode {
                    fchmod(&file, mode_of(&stat))?;
                }
                self.reader.leaf(entry, &stat, Some((&file, &attributes)))?;
            }
            Kind::Symlink | Kind::Special => self.reader.leaf(entry, &stat, None)?,
        }
        Ok(false)
    }
}

impl<R: Reader> Visitor for Walker<'_, R> {
    type Error = io::Error;

    fn visit(&mut self, entry: &Entry) -> io::Result<bool> {
        unless_gone(self.look_at(entry))
    }

    fn leave(&mut self, folder: &Entry, entered: io::Result<()>) -> io::Result<()> {
        unless_gone(entered.and_then(|()| stat(folder)).and_then(|mut stat| {
            if let Some(mode) = self.lifted.remove(&stat.st_ino) {
                stat.st_mode = mode;
                fchmodat(folder.parent, folder.name, mode_of(&stat), FchmodatFlags::NoFollowSymlink)?;
            }
            self.reader.folder_end(folder, &stat)
        }))
    }
}
