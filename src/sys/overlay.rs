//! Overlay mounts. Each is made as a sandbox's uid in a user namespace, so that it acts with no right of root's.

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{fs, io, mem};

use nix::errno::Errno;
use nix::unistd::{getegid, geteuid};

use super::mounts::{ATTR_BYTES, ATTR_IDMAP, ATTR_NOSUID_NODEV, MOVE_MOUNT_F_EMPTY_PATH, MountAttr, OPEN_TREE_CLONE};
use super::vfork::{self, Failure, call};
use super::{checked, new_descriptor};

/// The empty folders that `Overlay::place` must hold.
pub const LAYERS: &CStr = c"layers";
pub const MERGED: &CStr = c"merged";
/// A rename or mount anywhere on the host can make one confined look-up fail.
const LOOKUP_ATTEMPTS: usize = 1000;

/// A user namespace in which `inner` stands for `uid`, or for the daemon's own user. That user makes it, because the
/// kernel counts what happens inside against its maker.
pub fn user_namespace(inner: u32, uid: Option<u32>) -> io::Result<OwnedFd> {
    let maps = [geteuid().as_raw(), getegid().as_raw()].map(|own| format!("{inner} {} 1", uid.unwrap_or(own)));
    let settings = [
        (c"/proc/self/setgroups", "deny"),
        (c"/proc/self/uid_map", maps[0].as_str()),
        (c"/proc/self/gid_map", maps[1].as_str()),
    ];
    let (mut opened, here) = ([-1; 4], libc::AT_FDCWD);
    // SAFETY: only system calls, on strings that outlive the helper. It shares our descriptors, so those that it
    // opens are ours to close.
    let (helper, [namespace, ..]) = unsafe {
        let helper = vfork::start(libc::CLONE_FILES, None, &mut || {
            let [namespace, files @ ..] = &mut opened;
            uid.map_or(Ok(()), |uid| vfork::become_user(uid))?;
            call!("make a user namespace", libc::SYS_unshare, libc::CLONE_NEWUSER);
            *namespace = call!("open it", libc::SYS_openat, here, c"/proc/self/ns/user".as_ptr(), libc::O_CLOEXEC);
            for (file, (path, text)) in files.iter_mut().zip(settings).filter(|_| uid.is_none()) {
                *file = call!("open its maps", libc::SYS_openat, here, path.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
                call!("write its maps", libc::SYS_write, *file, text.as_ptr(), text.len());
            }
            Ok(())
        });
        (helper, opened.map(|fd| new_descriptor(fd)))
    };
    let helper = helper?;
    // A process that has changed its uid cannot write its own maps. Root can, until it is reaped.
    let mapped = settings.iter().filter(|_| uid.is_some()).try_for_each(|(path, text)| {
        fs::write(path.to_string_lossy().replace("self", &helper.pid().to_string()), text)
    });
    helper.reap().and(mapped).and(namespace)
}

/// A detached copy of a folder's mount, on which owners appear as `namespace` maps them. It takes root.
pub fn idmapped(folder: &CStr, namespace: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let attr = MountAttr {
        set: ATTR_NOSUID_NODEV | ATTR_IDMAP,
        propagation: libc::MS_PRIVATE,
        user_namespace: namespace.as_raw_fd() as u64,
        ..MountAttr::default()
    };
    let (here, flags, empty) = (libc::AT_FDCWD, OPEN_TREE_CLONE | libc::O_CLOEXEC, c"".as_ptr());
    // SAFETY: the strings and the attributes outlive the calls, and open_tree returns a new descriptor.
    unsafe {
        let tree = new_descriptor(libc::syscall(libc::SYS_open_tree, here, folder.as_ptr(), flags))?;
        let (fd, itself) = (tree.as_raw_fd(), libc::AT_EMPTY_PATH);
        checked(libc::syscall(libc::SYS_mount_setattr, fd, empty, itself, &raw const attr, ATTR_BYTES))?;
        Ok(tree)
    }
}

/// The folder that holds the layers.
pub enum Layers {
    Idmapped(OwnedFd),
    Path(CString),
}

pub struct Overlay {
    /// A folder of the sandbox's. The mounts in it exist only in the mounting process's own namespace.
    pub place: CString,
    pub uid: Option<u32>,
    /// From `user_namespace`.
    pub namespace: Arc<OwnedFd>,
    pub layers: Layers,
    /// Their paths are relative to the layers' folder, so that many fit.
    pub options: CString,
}

impl Overlay {
    /// Moves the child to new namespaces, as `uid`, with the overlay at `MERGED` in its working folder.
    ///
    /// # Safety
    /// Only for a child of `vfork::start`.
    pub(super) unsafe fn mount(&self) -> Result<(), Failure> {
        let (here, layers, kind) = (libc::AT_FDCWD, LAYERS.as_ptr(), c"overlay".as_ptr());
        // SAFETY: only system calls, on strings that outlive the child.
        unsafe {
            call!("enter the workspace", libc::SYS_chdir, self.place.as_ptr());
            self.uid.map_or(Ok(()), |uid| vfork::become_user(uid))?;
            call!("enter the user namespace", libc::SYS_setns, self.namespace.as_raw_fd(), libc::CLONE_NEWUSER);
            call!("make a mount namespace", libc::SYS_unshare, libc::CLONE_NEWNS);
            match &self.layers {
                Layers::Idmapped(tree) => {
                    let (tree, flags) = (tree.as_raw_fd(), MOVE_MOUNT_F_EMPTY_PATH);
                    call!("attach the layers", libc::SYS_move_mount, tree, c"".as_ptr(), here, layers, flags)
                }
                Layers::Path(path) => {
                    call!("bind the layers", libc::SYS_mount, path.as_ptr(), layers, 0, libc::MS_BIND, 0)
                }
            };
            call!("enter the layers", libc::SYS_chdir, layers);
            let (target, flags) = (c"../merged".as_ptr(), libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOATIME);
            call!("mount the overlay", libc::SYS_mount, kind, target, kind, flags, self.options.as_ptr());
            call!("leave the layers", libc::SYS_chdir, c"..".as_ptr());
        }
        Ok(())
    }

    /// A detached mount of one folder of the overlay, if there is such a folder. No link leads out of the overlay.
    pub fn detach(&self, folder: &CStr) -> io::Result<Option<OwnedFd>> {
        let (flags, mut opened) = (libc::O_PATH | libc::O_DIRECTORY | libc::O_CLOEXEC, [-1; 3]);
        // SAFETY: `open_how` holds only numbers. The helper makes only system calls, on values that outlive it. It
        // shares our descriptors, so those that it opens are ours to close.
        unsafe {
            let mut how: libc::open_how = mem::zeroed();
            (how.flags, how.resolve) = (flags as u64, libc::RESOLVE_IN_ROOT | libc::RESOLVE_NO_MAGICLINKS);
            let detached = vfork::run(libc::CLONE_FILES, || {
                let [tree, top, found] = &mut opened;
                self.mount()?;
                *top = call!("open the overlay", libc::SYS_openat, libc::AT_FDCWD, MERGED.as_ptr(), flags);
                for _ in 0..LOOKUP_ATTEMPTS {
                    *found = libc::syscall(libc::SYS_openat2, *top, folder.as_ptr(), &raw const how, size_of_val(&how));
                    if *found != -1 || Errno::last() != Errno::EAGAIN {
                        break;
                    }
                }
                if *found != -1 {
                    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | libc::AT_EMPTY_PATH;
                    *tree = call!("copy the mount", libc::SYS_open_tree, *found, c"".as_ptr(), flags);
                }
                Ok(())
            });
            let [tree, ..] = opened.map(|fd| new_descriptor(fd).ok());
            detached.map(|()| tree)
        }
    }
}
