//! The local folder that a download fills. Each step starts from its descriptor and follows no link.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use protocol::wire::{Attributes, Nanoseconds};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawMode, Timespec, Timestamps, UTIME_OMIT};
use rustix::io::Errno;

use crate::fresh_name;

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub struct Target(OwnedFd);

/// A file or a link under a passing name, which goes unless it is put in place.
pub struct Draft {
    folder: OwnedFd,
    passing: String,
    name: OsString,
}

impl Target {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let folder = Path::new(".").join(folder);
        fs::create_dir_all(&folder)?;
        Ok(Self(rustix::fs::open(folder, FOLDER - OFlags::NOFOLLOW, Mode::empty())?))
    }

    /// Whether putting something at `path` would replace what is there, or what is on the way to it.
    pub fn is_taken(&self, path: &Path) -> bool {
        let found = self
            .descend(parent(path), enter)
            .and_then(|folder| rustix::fs::statat(folder, name(path), AtFlags::SYMLINK_NOFOLLOW));
        found.err() != Some(Errno::NOENT)
    }

    pub fn has_folder(&self, path: &Path) -> bool {
        self.descend(path, enter).is_ok()
    }

    /// An earlier download may have left it read-only, so it is opened up until `finish_folder`.
    pub fn begin_folder(&self, path: &Path, attributes: Attributes) -> io::Result<()> {
        let folder = self.descend(path, make_and_enter)?;
        unless_refused(attributes.mode.map_or(Ok(()), |bits| rustix::fs::fchmod(folder, mode(bits | 0o700))))
    }

    pub fn finish_folder(&self, path: &Path, attributes: Attributes) -> io::Result<()> {
        apply(&self.descend(path, enter)?.into(), attributes)
    }

    pub fn begin_file(&self, path: &Path, bits: u32) -> io::Result<(Draft, File)> {
        let draft = self.draft(path)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&draft.folder, &draft.passing, flags, mode(bits))?;
        Ok((draft, file.into()))
    }

    pub fn link(&self, path: &Path, leads_to: &Path, attributes: Attributes) -> io::Result<()> {
        let draft = self.draft(path)?;
        rustix::fs::symlinkat(leads_to, &draft.folder, &draft.passing)?;
        if let Some(time) = attributes.modified_ns {
            rustix::fs::utimensat(&draft.folder, &draft.passing, &times(time), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        draft.put_in_place()
    }

    pub fn hard_link(&self, path: &Path, first: &Path) -> io::Result<()> {
        let (draft, folder) = (self.draft(path)?, self.descend(parent(first), enter)?);
        rustix::fs::linkat(folder, name(first), &draft.folder, &draft.passing, AtFlags::empty())?;
        draft.put_in_place()
    }

    fn draft(&self, path: &Path) -> io::Result<Draft> {
        let folder = self.descend(parent(path), make_and_enter)?;
        Ok(Draft { folder, passing: fresh_name(".part"), name: name(path).to_owned() })
    }

    fn descend(&self, path: &Path, step: fn(&OwnedFd, &OsStr) -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
        path.iter().try_fold(rustix::io::fcntl_dupfd_cloexec(&self.0, 0)?, |folder, name| step(&folder, name))
    }
}

impl Draft {
    pub fn finish_file(self, file: &File, attributes: Attributes) -> io::Result<()> {
        apply(file, attributes)?;
        self.put_in_place()
    }

    /// It replaces a file or a link, and never a folder.
    fn put_in_place(self) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.folder, &self.passing, &self.folder, &self.name)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(&self.folder, &self.passing, AtFlags::empty());
    }
}

/// Whether a link that lies `depth` folders down leads nowhere above the top. A `..` after a name could climb out
/// of another link.
pub fn stays_inside(leads_to: &Path, depth: usize) -> bool {
    let bytes = leads_to.as_os_str().as_bytes();
    let names = || bytes.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    let ups = names().take_while(|name| *name == b"..").count();
    !bytes.is_empty() && leads_to.is_relative() && ups <= depth && names().skip(ups).all(|name| name != b"..")
}

fn enter(folder: &OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    rustix::fs::openat(folder, name, FOLDER, Mode::empty())
}

/// A file or a link of that name gives way, as it does to a file.
fn make_and_enter(folder: &OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    match rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(found) if FileType::from_raw_mode(found.st_mode) == FileType::Directory => return enter(folder, name),
        // Another file of this download may be making the same folder, so only the last step decides.
        Ok(_) => drop(rustix::fs::unlinkat(folder, name, AtFlags::empty())),
        Err(_) => {}
    }
    match rustix::fs::mkdirat(folder, name, mode(0o777)) {
        Ok(()) | Err(Errno::EXIST) => enter(folder, name),
        Err(error) => Err(error),
    }
}

fn apply(file: &File, attributes: Attributes) -> io::Result<()> {
    let timed = attributes.modified_ns.map_or(Ok(()), |time| rustix::fs::futimens(file, &times(time)));
    unless_refused(timed.and(attributes.mode.map_or(Ok(()), |bits| rustix::fs::fchmod(file, mode(bits)))))
}

/// A filesystem such as FAT, or a folder of another user's, takes no mode or time. The content is saved all the same.
fn unless_refused(done: Result<(), Errno>) -> io::Result<()> {
    match done {
        Err(Errno::PERM | Errno::OPNOTSUPP) => Ok(()),
        done => Ok(done?),
    }
}

fn mode(bits: u32) -> Mode {
    Mode::from_raw_mode((bits & 0o777) as RawMode)
}

fn times(Nanoseconds(time): Nanoseconds) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec {
            tv_sec: time.div_euclid(1_000_000_000),
            tv_nsec: time.rem_euclid(1_000_000_000) as _,
        },
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_vectors_agree() {
        let vectors: serde_json::Value =
            serde_json::from_str(include_str!("../../../clients/vectors/files.json")).unwrap();
        for case in vectors["links"].as_array().unwrap() {
            let depth = case["path"].as_str().unwrap().matches('/').count();
            assert_eq!(stays_inside(Path::new(case["target"].as_str().unwrap()), depth), case["made"], "{case}");
        }
    }
}
