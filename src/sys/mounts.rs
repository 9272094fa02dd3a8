//! Changes to a waiting sandbox's mounts that bubblewrap has no option for.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use super::new_descriptor;
use super::vfork::{self, call};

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

/// The user namespace that owns a mount namespace.
fn owner_of(namespace: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    // SAFETY: the ioctl takes no argument and returns a new descriptor.
    unsafe { new_descriptor(libc::ioctl(namespace.as_raw_fd(), NS_GET_USERNS)) }
}

/// Binds the first of each pair in `aliases` on the second, sets `noexec` on each of `paths`, makes the sysctls
/// read-only, bounds the terminals, and keeps the host's later mounts out.
pub fn harden(namespace: BorrowedFd<'_>, paths: &[CString], aliases: &[[CString; 2]]) -> io::Result<()> {
    let noexec = MountAttr { set: ATTR_NOEXEC, ..MountAttr::default() };
    let read_only = MountAttr { set: ATTR_READ_ONLY, ..MountAttr::default() };
    let private = MountAttr { propagation: libc::MS_PRIVATE, ..MountAttr::default() };
    let (owner, here, nofollow) = (owner_of(namespace)?, libc::AT_FDCWD, libc::AT_SYMLINK_NOFOLLOW);
    // SAFETY: only system calls, on strings and attributes that outlive the helper.
    unsafe {
        vfork::run(libc::CLONE_FILES, || {
            call!("enter the user namespace", libc::SYS_setns, owner.as_raw_fd(), libc::CLONE_NEWUSER);
            call!("enter the mount namespace", libc::SYS_setns, namespace.as_raw_fd(), libc::CLONE_NEWNS);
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

/// Mounts `folder` at `target` in a sandbox. Root can have its owners mapped as in the user namespace `mapping`.
pub fn attach(
    namespace: BorrowedFd<'_>,
    folder: BorrowedFd<'_>,
    target: &CStr,
    mapping: Option<BorrowedFd<'_>>,
    noexec: bool,
) -> io::Result<()> {
    let attr = MountAttr {
        set: ATTR_NOSUID_NODEV | mapping.map_or(0, |_| ATTR_IDMAP) | if noexec { ATTR_NOEXEC } else { 0 },
        propagation: libc::MS_PRIVATE,
        user_namespace: mapping.map_or(0, |mapping| mapping.as_raw_fd() as u64),
        ..MountAttr::default()
    };
    let (owner, here, itself, empty) = (owner_of(namespace)?, libc::AT_FDCWD, libc::AT_EMPTY_PATH, c"".as_ptr());
    let (mut source, mut tree, flags) = (folder.as_raw_fd(), -1, OPEN_TREE_CLONE | libc::O_CLOEXEC | itself);
    // SAFETY: only system calls, on strings and attributes that outlive the helper. It shares our descriptors, so
    // the one that open_tree returns is ours to close.
    unsafe {
        let attached = vfork::run(libc::CLONE_FILES, || {
            if mapping.is_none() {
                // An ordinary user may only copy a mount of its own namespace. The working folder moves along.
                call!("enter the user namespace", libc::SYS_setns, owner.as_raw_fd(), libc::CLONE_NEWUSER);
                call!("enter the folder", libc::SYS_fchdir, source);
                call!("copy the host's mounts", libc::SYS_unshare, libc::CLONE_NEWNS);
                source = here;
            }
            tree = call!("copy the mount", libc::SYS_open_tree, source, empty, flags);
            call!("set the mount's options", libc::SYS_mount_setattr, tree, empty, itself, &raw const attr, ATTR_BYTES);
            if mapping.is_some() {
                call!("enter the user namespace", libc::SYS_setns, owner.as_raw_fd(), libc::CLONE_NEWUSER);
            }
            call!("enter the mount namespace", libc::SYS_setns, namespace.as_raw_fd(), libc::CLONE_NEWNS);
            call!("attach it", libc::SYS_move_mount, tree, empty, here, target.as_ptr(), MOVE_MOUNT_F_EMPTY_PATH);
            Ok(())
        });
        drop(new_descriptor(tree));
        attached
    }
}
