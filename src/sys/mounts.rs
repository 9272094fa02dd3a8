//! Changes to a waiting sandbox's mounts that bubblewrap has no option for.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use super::vfork::{self, Failure, call};
use super::{checked, new_descriptor};

const ATTR_READ_ONLY: u64 = 0x1;
const ATTR_NOSUID_NODEV: u64 = 0x2 | 0x4;
const ATTR_NOEXEC: u64 = 0x8;
const ATTR_IDMAP: u64 = 0x10_0000;
const OPEN_TREE_CLONE: libc::c_int = 1;
const MOVE_MOUNT_F_EMPTY_PATH: libc::c_int = 4;
const NS_GET_USERNS: libc::Ioctl = 0xb701;
/// Terminals come from one pool for the whole host.
const TERMINALS: &CStr = c"newinstance,ptmxmode=0666,mode=620,max=32";

#[repr(C)]
#[derive(Default)]
struct MountAttr {
    set: u64,
    clear: u64,
    propagation: u64,
    user_namespace: u64,
}

const ATTR_BYTES: usize = size_of::<MountAttr>();

/// Runs `work` in a helper process inside a mount namespace and the user namespace that owns it.
///
/// # Safety
/// As for `vfork::run`.
unsafe fn inside(namespace: BorrowedFd<'_>, mut work: impl FnMut() -> Result<(), Failure>) -> io::Result<()> {
    // SAFETY: the ioctl takes no argument and returns a new descriptor.
    let owner = unsafe { new_descriptor(libc::ioctl(namespace.as_raw_fd(), NS_GET_USERNS)) }?;
    // SAFETY: setns takes numbers, and the caller's promise covers `work`.
    unsafe {
        vfork::run(libc::CLONE_FILES, || {
            call!("enter the user namespace", libc::SYS_setns, owner.as_raw_fd(), libc::CLONE_NEWUSER);
            call!("enter the mount namespace", libc::SYS_setns, namespace.as_raw_fd(), libc::CLONE_NEWNS);
            work()
        })
    }
}

/// Binds the first of each pair in `aliases` on the second, sets `noexec` on each of `paths`, makes the sysctls
/// read-only, bounds the terminals, and keeps the host's later mounts out.
pub fn harden(namespace: BorrowedFd<'_>, paths: &[CString], aliases: &[[CString; 2]]) -> io::Result<()> {
    let noexec = MountAttr { set: ATTR_NOEXEC, ..MountAttr::default() };
    let read_only = MountAttr { set: ATTR_READ_ONLY, ..MountAttr::default() };
    let private = MountAttr { propagation: libc::MS_PRIVATE, ..MountAttr::default() };
    let (here, nofollow) = (libc::AT_FDCWD, libc::AT_SYMLINK_NOFOLLOW);
    // SAFETY: only system calls, on strings and attributes that outlive the helper.
    unsafe {
        inside(namespace, || {
            let (root, all) = (c"/".as_ptr(), libc::AT_RECURSIVE);
            call!("make mounts private", libc::SYS_mount_setattr, here, root, all, &raw const private, ATTR_BYTES);
            for [path, target] in aliases {
                call!("bind a path again", libc::SYS_mount, path.as_ptr(), target.as_ptr(), 0, libc::MS_BIND, 0);
            }
            for path in paths {
                call!(
                    "set noexec",
                    libc::SYS_mount_setattr,
                    here,
                    path.as_ptr(),
                    nofollow,
                    &raw const noexec,
                    ATTR_BYTES
                );
            }
            let sysctls = c"/proc/sys".as_ptr();
            call!("cover the sysctls", libc::SYS_mount, sysctls, sysctls, 0, libc::MS_BIND | libc::MS_REC, 0);
            call!(
                "close the sysctls",
                libc::SYS_mount_setattr,
                here,
                sysctls,
                nofollow,
                &raw const read_only,
                ATTR_BYTES
            );
            let flags = libc::MS_REMOUNT | libc::MS_NOSUID | libc::MS_NOEXEC;
            call!("bound the terminals", libc::SYS_mount, 0, c"/dev/pts".as_ptr(), 0, flags, TERMINALS.as_ptr());
            Ok(())
        })
    }
}

/// A detached mount of `folder`, whose owners are mapped as in `user_namespace`.
pub fn mapped_copy(folder: BorrowedFd<'_>, user_namespace: BorrowedFd<'_>, noexec: bool) -> io::Result<OwnedFd> {
    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | libc::AT_EMPTY_PATH;
    // SAFETY: the path is a C string, and open_tree returns a new descriptor.
    let tree = unsafe { new_descriptor(libc::syscall(libc::SYS_open_tree, folder.as_raw_fd(), c"".as_ptr(), flags)) }?;
    let attr = MountAttr {
        set: ATTR_IDMAP | ATTR_NOSUID_NODEV | if noexec { ATTR_NOEXEC } else { 0 },
        propagation: libc::MS_PRIVATE,
        user_namespace: user_namespace.as_raw_fd() as u64,
        ..MountAttr::default()
    };
    let (fd, path) = (tree.as_raw_fd(), c"".as_ptr());
    // SAFETY: `attr` is a live value of the size given.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, path, libc::AT_EMPTY_PATH, &raw const attr, ATTR_BYTES)
    })?;
    Ok(tree)
}

/// Puts a detached mount at `target` in a sandbox.
pub fn attach(namespace: BorrowedFd<'_>, tree: BorrowedFd<'_>, target: &CStr) -> io::Result<()> {
    let (tree, here) = (tree.as_raw_fd(), libc::AT_FDCWD);
    // SAFETY: one system call, on C strings that outlive the helper.
    unsafe {
        inside(namespace, || {
            call!(
                "attach the mount",
                libc::SYS_move_mount,
                tree,
                c"".as_ptr(),
                here,
                target.as_ptr(),
                MOVE_MOUNT_F_EMPTY_PATH
            );
            Ok(())
        })
    }
}
