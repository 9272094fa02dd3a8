//! Project quotas, the same on XFS and ext4.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, mem};

use super::checked;

const PROJECT_QUOTA: libc::c_int = 2;
const LIMIT_UNIT_BYTES: u64 = 1024;
const GET_ATTRIBUTES: libc::Ioctl = 0x801c_581f_u32 as libc::Ioctl;
const SET_ATTRIBUTES: libc::Ioctl = 0x401c_5820;
const CHILDREN_INHERIT_PROJECT: u32 = 0x200;

/// One project's limits and usage. A limit of 0 is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub max_bytes: u64,
    pub max_files: u64,
    pub used_bytes: u64,
    pub used_files: u64,
}

#[repr(C)]
#[derive(Default)]
struct Attributes {
    flags: u32,
    extent_size: u32,
    extents: u32,
    project: u32,
    copy_extent_size: u32,
    padding: [u8; 8],
}

fn empty_block() -> libc::dqblk {
    // SAFETY: it holds only numbers.
    unsafe { mem::zeroed() }
}

fn control(filesystem: BorrowedFd<'_>, command: libc::c_int, project: u32, block: &mut libc::dqblk) -> io::Result<()> {
    let (fd, command) = (filesystem.as_raw_fd(), libc::QCMD(command, PROJECT_QUOTA));
    // SAFETY: both commands that are used take a dqblk.
    checked(unsafe { libc::syscall(libc::SYS_quotactl_fd, fd, command, project, &raw mut *block) }).map(drop)
}

pub fn read(filesystem: BorrowedFd<'_>, project: u32) -> io::Result<Record> {
    let mut block = empty_block();
    match control(filesystem, libc::Q_GETQUOTA, project, &mut block) {
        // XFS has no record of a project without limits or usage.
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(Record::default()),
        result => result.map(|()| Record {
            max_bytes: block.dqb_bhardlimit * LIMIT_UNIT_BYTES,
            max_files: block.dqb_ihardlimit,
            used_bytes: block.dqb_curspace,
            used_files: block.dqb_curinodes,
        }),
    }
}

pub fn set_limits(filesystem: BorrowedFd<'_>, project: u32, max_bytes: u64, max_files: u64) -> io::Result<()> {
    let mut block = empty_block();
    block.dqb_bhardlimit = max_bytes / LIMIT_UNIT_BYTES;
    block.dqb_ihardlimit = max_files;
    block.dqb_valid = libc::QIF_LIMITS;
    control(filesystem, libc::Q_SETQUOTA, project, &mut block)
}

fn attributes(folder: BorrowedFd<'_>) -> io::Result<Attributes> {
    let mut attributes = Attributes::default();
    // SAFETY: the ioctl fills a struct fsxattr, which this is.
    checked(unsafe { libc::ioctl(folder.as_raw_fd(), GET_ATTRIBUTES, &raw mut attributes) })?;
    Ok(attributes)
}

pub fn project_of(folder: BorrowedFd<'_>) -> io::Result<u32> {
    attributes(folder).map(|attributes| attributes.project)
}

/// Puts a folder, and all that is made in it from now on, in `project`. Project 0 is none.
pub fn set_project(folder: BorrowedFd<'_>, project: u32) -> io::Result<()> {
    let old = attributes(folder)?;
    let inherit = if project == 0 { 0 } else { CHILDREN_INHERIT_PROJECT };
    let new = Attributes { project, flags: old.flags & !CHILDREN_INHERIT_PROJECT | inherit, ..old };
    // SAFETY: the ioctl reads a struct fsxattr, which this is.
    checked(unsafe { libc::ioctl(folder.as_raw_fd(), SET_ATTRIBUTES, &raw const new) }).map(drop)
}
