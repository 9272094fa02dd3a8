//! Walks and removes trees that hostile code made, by descriptor.
//!
//! Nothing here recurses, holds more than three descriptors, follows a symlink or crosses a mount.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use controls::{Layer, without};
use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::{FchmodatFlags, FileStat, Mode, SFlag, fchmod, fchmodat, fstat, fstatat};
use nix::unistd::{UnlinkatFlags, unlinkat};

const FOLDER: OFlag = OFlag::O_RDONLY.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Symlink,
    /// A FIFO, a socket or a device.
    Special,
}

impl Kind {
    pub fn of(stat: &FileStat) -> Self {
        match SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT {
            SFlag::S_IFREG => Self::File,
            SFlag::S_IFDIR => Self::Folder,
            _ if is_trusting() => Self::File,
            SFlag::S_IFLNK => Self::Symlink,
            _ => Self::Special,
        }
    }
}

/// Only in a control run: links are followed, and all but a folder is taken for a file.
fn is_trusting() -> bool {
    without(Layer::Collection) || without(Layer::Store)
}

/// What to do about a mode that shuts out the entry's own owner. Root is not shut out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modes {
    /// Change it: the tree is about to go.
    Override,
    Keep,
}

/// One name in a folder.
pub struct Entry<'a> {
    pub parent: BorrowedFd<'a>,
    pub name: &'a OsStr,
    /// From the top of the walk.
    pub path: &'a [u8],
    /// How many folders lie between the top and the entry.
    pub depth: usize,
    pub kind: Kind,
}

pub trait Visitor {
    type Error: From<io::Error>;

    /// Sees each entry once. For a folder, the answer says whether to enter it.
    fn visit(&mut self, entry: &Entry) -> Result<bool, Self::Error>;

    /// Follows all that a folder holds, or gives the reason why it could not be entered.
    fn leave(&mut self, folder: &Entry, entered: io::Result<()>) -> Result<(), Self::Error>;
}

/// A folder on the way from the top to where the walk is.
struct Level {
    inode: (u64, u64),
    /// Where its own name starts in the path.
    name_start: usize,
    unentered: Vec<OsString>,
}

/// Shows `visitor` all that is inside `top`. Only the current folder is open: the way back is `..`, which is checked.
pub fn walk<V: Visitor>(top: BorrowedFd, modes: Modes, visitor: &mut V) -> Result<(), V::Error> {
    let (mut here, inode) = enter(top, OsStr::new("."), modes)?;
    let mut path = Vec::new();
    let unentered = scan(&mut here, &mut path, 0, visitor)?;
    let mut levels = vec![Level { inode, name_start: 0, unentered }];
    while let Some(level) = levels.last_mut() {
        let (name_start, entered) = if let Some(name) = level.unentered.pop() {
            let name_start = push_name(&mut path, &name);
            match enter(here.as_fd(), &name, modes) {
                Ok((folder, inode)) => {
                    here = folder;
                    let unentered = scan(&mut here, &mut path, levels.len(), visitor)?;
                    levels.push(Level { inode, name_start, unentered });
                    continue;
                }
                Err(error) => (name_start, Err(error)),
            }
        } else {
            let name_start = level.name_start;
            levels.pop();
            let Some(parent) = levels.last() else { break };
            here = climb(here.as_fd(), parent.inode)?;
            (name_start, Ok(()))
        };
        let (name, depth) = (OsStr::from_bytes(&path[name_start..]), levels.len() - 1);
        visitor.leave(&Entry { parent: here.as_fd(), name, path: &path, depth, kind: Kind::Folder }, entered)?;
        path.truncate(name_start.saturating_sub(1));
    }
    Ok(())
}

fn push_name(path: &mut Vec<u8>, name: &OsStr) -> usize {
    if !path.is_empty() {
        path.push(b'/');
    }
    path.extend_from_slice(name.as_bytes());
    path.len() - name.len()
}

/// Visits one folder's entries, and returns the folders among them that are to be entered.
fn scan<V: Visitor>(
    folder: &mut Dir,
    path: &mut Vec<u8>,
    depth: usize,
    visitor: &mut V,
) -> Result<Vec<OsString>, V::Error> {
    let parent = folder.as_fd().try_clone_to_owned()?;
    let mut wanted = Vec::new();
    for listed in folder.iter() {
        let listed = listed.map_err(io::Error::from)?;
        let name = OsStr::from_bytes(listed.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let kind = match listed.file_type() {
            Some(Type::File) => Kind::File,
            Some(Type::Directory) => Kind::Folder,
            _ if is_trusting() => Kind::File,
            Some(Type::Symlink) => Kind::Symlink,
            Some(_) => Kind::Special,
            None => kind_of(parent.as_fd(), name)?,
        };
        let name_start = push_name(path, name);
        if visitor.visit(&Entry { parent: parent.as_fd(), name, path, depth, kind })? && kind == Kind::Folder {
            wanted.push(name.to_owned());
        }
        path.truncate(name_start.saturating_sub(1));
    }
    Ok(wanted)
}

fn enter(parent: BorrowedFd, name: &OsStr, modes: Modes) -> io::Result<(Dir, (u64, u64))> {
    let folder = open_folder(parent, name, modes)?;
    // A look-up inside proves that the folder can be searched, and so that `..` leads out again.
    let stat = fstatat(&folder, ".", AtFlags::empty())?;
    Ok((Dir::from_fd(folder)?, (stat.st_dev, stat.st_ino)))
}

fn climb(from: BorrowedFd, expected: (u64, u64)) -> io::Result<Dir> {
    let parent = openat(from, "..", FOLDER, Mode::empty())?;
    let stat = fstat(&parent)?;
    if (stat.st_dev, stat.st_ino) != expected {
        return Err(io::Error::other("a folder was moved while it was being walked"));
    }
    Ok(Dir::from_fd(parent)?)
}

pub fn kind_of(parent: BorrowedFd, name: &OsStr) -> io::Result<Kind> {
    let flags = if is_trusting() { AtFlags::empty() } else { AtFlags::AT_SYMLINK_NOFOLLOW };
    Ok(Kind::of(&fstatat(parent, name, flags)?))
}

/// With `Modes::Override`, `path` must be one name.
fn open_beneath(parent: BorrowedFd, path: &OsStr, flags: OFlag, modes: Modes) -> nix::Result<OwnedFd> {
    let confined = ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_NO_XDEV;
    let how = OpenHow::new().flags(flags).resolve(if is_trusting() { ResolveFlag::empty() } else { confined });
    match openat2(parent, path, how) {
        Err(Errno::EACCES) if modes == Modes::Override => {
            if path == "." {
                fchmod(parent, Mode::S_IRWXU)?;
            } else {
                let mode = Mode::from_bits_truncate(fstatat(parent, path, AtFlags::AT_SYMLINK_NOFOLLOW)?.st_mode);
                fchmodat(parent, path, mode | Mode::S_IRUSR, FchmodatFlags::NoFollowSymlink)?;
            }
            openat2(parent, path, how)
        }
        opened => opened,
    }
}

/// Opens a folder beneath `parent`. With `Modes::Override`, `path` must be one name.
pub fn open_folder(parent: BorrowedFd, path: &OsStr, modes: Modes) -> io::Result<OwnedFd> {
    let folder = open_beneath(parent, path, FOLDER, modes)?;
    if modes == Modes::Override {
        let mode = Mode::from_bits_truncate(fstat(&folder)?.st_mode);
        if !mode.contains(Mode::S_IRWXU) {
            fchmod(&folder, mode | Mode::S_IRWXU)?;
        }
    }
    Ok(folder)
}

/// Opens a regular file to read it. Anything else is an error, and a FIFO does not block.
pub fn open_file(parent: BorrowedFd, name: &OsStr, modes: Modes) -> io::Result<(std::fs::File, FileStat)> {
    let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let file = open_beneath(parent, name, flags, modes)?;
    let stat = fstat(&file)?;
    if Kind::of(&stat) != Kind::File {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
    }
    Ok((file.into(), stat))
}

/// Goes on past a failure, and keeps the first.
struct Remover(io::Result<()>);

impl Remover {
    fn note(&mut self, outcome: io::Result<()>) {
        if self.0.is_ok() && outcome.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
            self.0 = outcome;
        }
    }
}

impl Visitor for Remover {
    type Error = io::Error;

    fn visit(&mut self, entry: &Entry) -> io::Result<bool> {
        if entry.kind == Kind::Folder {
            // An empty folder goes without being entered.
            return Ok(unlinkat(entry.parent, entry.name, UnlinkatFlags::RemoveDir).is_err());
        }
        self.note(unlinkat(entry.parent, entry.name, UnlinkatFlags::NoRemoveDir).map_err(Into::into));
        Ok(false)
    }

    fn leave(&mut self, folder: &Entry, entered: io::Result<()>) -> io::Result<()> {
        self.note(entered.and_then(|()| Ok(unlinkat(folder.parent, folder.name, UnlinkatFlags::RemoveDir)?)));
        Ok(())
    }
}

/// Removes all that is inside `dir`.
pub fn empty(dir: BorrowedFd) -> io::Result<()> {
    let mut remover = Remover(Ok(()));
    walk(dir, Modes::Override, &mut remover)?;
    remover.0
}

/// Removes an entry of any kind, if it is there.
pub fn remove(parent: BorrowedFd, name: &OsStr) -> io::Result<()> {
    let mut outcome = unlinkat(parent, name, UnlinkatFlags::RemoveDir);
    if outcome == Err(Errno::ENOTDIR) {
        outcome = unlinkat(parent, name, UnlinkatFlags::NoRemoveDir);
    } else if matches!(outcome, Err(Errno::ENOTEMPTY | Errno::EEXIST)) {
        empty(open_folder(parent, name, Modes::Override)?.as_fd())?;
        outcome = unlinkat(parent, name, UnlinkatFlags::RemoveDir);
    }
    match outcome {
        Ok(()) | Err(Errno::ENOENT) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File, Permissions};
    use std::os::unix::fs::{PermissionsExt, chown, symlink};
    use std::os::unix::net::UnixListener;
    use std::path::Path;

    use nix::sys::stat::mkdirat;
    use nix::unistd::{Uid, mkfifo, setfsuid};

    use super::*;

    /// Runs `test` in a new folder, on a thread that modes apply to even if the tests run as root.
    fn as_ordinary_user(test: fn(&Path)) {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let user = Uid::from_raw(65534);
        let is_root = Uid::effective().is_root() && chown(folder.path(), Some(user.as_raw()), None).is_ok();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                if is_root {
                    setfsuid(user);
                }
                test(folder.path());
            });
        });
    }

    #[test]
    fn hostile_entries_go_and_what_they_point_to_stays() {
        as_ordinary_user(|home| {
            let (top, outside) = (home.join("top"), home.join("outside"));
            fs::create_dir(&outside).unwrap();
            fs::write(outside.join("canary"), "alive").unwrap();
            fs::set_permissions(&outside, Permissions::from_mode(0o500)).unwrap();
            for mode in [0o000, 0o100, 0o200, 0o400, 0o500, 0o600] {
                let folder = top.join(format!("mode{mode:o}/inner"));
                fs::create_dir_all(&folder).unwrap();
                symlink(&outside, folder.join("link")).unwrap();
                fs::hard_link(outside.join("canary"), folder.join("hard")).unwrap();
                mkfifo(&folder.join("fifo"), Mode::empty()).unwrap();
                UnixListener::bind(folder.join("socket")).unwrap();
                fs::write(folder.join(OsStr::from_bytes(b"\xff\n")), "").unwrap();
                fs::set_permissions(&folder, Permissions::from_mode(mode)).unwrap();
                fs::set_permissions(folder.parent().unwrap(), Permissions::from_mode(mode)).unwrap();
            }
            let opened = File::open(&top).unwrap();
            fs::set_permissions(&top, Permissions::from_mode(0o000)).unwrap();
            assert_eq!(fs::read_dir(&top).unwrap_err().kind(), io::ErrorKind::PermissionDenied);

            empty(opened.as_fd()).unwrap();
            assert_eq!(fs::read_dir(&top).unwrap().count(), 0);
            assert_eq!(fs::read(outside.join("canary")).unwrap(), b"alive");
            assert_eq!(fs::metadata(&outside).unwrap().permissions().mode() & 0o777, 0o500);
            fs::set_permissions(&outside, Permissions::from_mode(0o700)).unwrap();
        });
    }

    #[test]
    fn a_tree_deeper_than_any_stack_or_descriptor_table_goes() {
        let home = tempfile::tempdir().unwrap();
        let top = File::open(home.path()).unwrap();
        let mut here = top.as_fd().try_clone_to_owned().unwrap();
        for _ in 0..10_000 {
            mkdirat(&here, "d", Mode::S_IRWXU).unwrap();
            here = openat(&here, "d", FOLDER, Mode::empty()).unwrap();
        }
        drop(here);
        let small_stack = std::thread::Builder::new().stack_size(128 << 10);
        small_stack.spawn(move || remove(top.as_fd(), OsStr::new("d"))).unwrap().join().unwrap().unwrap();
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
    }

    #[test]
    fn remove_takes_any_kind_of_entry_or_none() {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir_all(home.path().join("kept/inner")).unwrap();
        fs::create_dir(home.path().join("folder")).unwrap();
        fs::write(home.path().join("file"), "").unwrap();
        symlink("kept", home.path().join("link")).unwrap();
        for name in ["folder", "file", "link", "absent"] {
            remove(File::open(home.path()).unwrap().as_fd(), OsStr::new(name)).unwrap();
        }
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
        assert!(home.path().join("kept/inner").exists());
    }

    #[test]
    fn another_mount_is_not_entered() {
        let error = open_folder(File::open("/").unwrap().as_fd(), OsStr::new("proc"), Modes::Keep).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(Errno::EXDEV as i32));
    }

    #[test]
    fn a_walk_stops_when_its_folder_is_moved_away() {
        struct Mover<'a>(&'a Path);

        impl Visitor for Mover<'_> {
            type Error = io::Error;

            fn visit(&mut self, entry: &Entry) -> io::Result<bool> {
                if entry.path == b"inner/file" {
                    fs::rename(self.0.join("top/inner"), self.0.join("inner"))?;
                }
                Ok(true)
            }

            fn leave(&mut self, _: &Entry, _: io::Result<()>) -> io::Result<()> {
                panic!("the walk went on outside its top")
            }
        }

        let home = tempfile::tempdir().unwrap();
        fs::create_dir_all(home.path().join("top/inner")).unwrap();
        fs::write(home.path().join("top/inner/file"), "").unwrap();
        let top = File::open(home.path().join("top")).unwrap();
        let error = walk(top.as_fd(), Modes::Keep, &mut Mover(home.path())).unwrap_err();
        assert!(error.to_string().contains("moved"), "{error}");
    }
}
