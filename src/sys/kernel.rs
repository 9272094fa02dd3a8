//! Questions to the kernel that `nix` has no call for.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::checked;
use super::vfork::{self, call};

const LANDLOCK_ASK_VERSION: u32 = 1;
const PEER_GROUPS_MAX: usize = 1024;

/// `None` if the kernel was built or booted without Landlock.
pub fn landlock_abi() -> io::Result<Option<u32>> {
    // SAFETY: with this flag the attributes must be null.
    match checked(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, LANDLOCK_ASK_VERSION) }) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EOPNOTSUPP)) => Ok(None),
        result => result.map(|abi| Some(abi as u32)),
    }
}

/// Has a helper process become `uid`, if given, and start a child in the new namespaces of `flags`.
pub fn try_namespaces(uid: Option<u32>, flags: libc::c_int) -> io::Result<()> {
    // SAFETY: only system calls that take numbers. The helper's child has a copy of memory, and exits at once.
    unsafe {
        vfork::run(libc::CLONE_FILES, || {
            uid.map_or(Ok(()), |uid| vfork::become_user(uid))?;
            match call!("clone", libc::SYS_clone, flags | libc::SIGCHLD, 0, 0, 0, 0) {
                0 => libc::_exit(0),
                child => call!("wait", libc::SYS_wait4, child, 0, 0, 0),
            };
            Ok(())
        })
    }
}

/// Has a helper process load a filter that refuses one call, and sees the call refused.
pub fn try_seccomp() -> io::Result<()> {
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_getppid as u32),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mut refused = false;
    // SAFETY: only system calls, on a program that outlives the helper. Both settings bind the helper alone.
    unsafe {
        vfork::run(libc::CLONE_FILES, || {
            call!("set no-new-privs", libc::SYS_prctl, libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            call!(
                "load a filter",
                libc::SYS_prctl,
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                &raw const program
            );
            refused = libc::syscall(libc::SYS_getppid) == -1;
            Ok(())
        })?;
    }
    if refused { Ok(()) } else { Err(io::Error::other("a loaded filter refused nothing")) }
}

/// Whether an extended attribute of a folder is `1`.
pub fn flag_is_set(folder: BorrowedFd<'_>, name: &CStr) -> bool {
    let mut value = 0u8;
    // SAFETY: the buffer has the one byte that is declared.
    let length = unsafe { libc::fgetxattr(folder.as_raw_fd(), name.as_ptr(), (&raw mut value).cast(), 1) };
    length == 1 && value == b'1'
}

/// The supplementary groups that a socket's peer had when it connected.
pub fn peer_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut groups = vec![0u32; PEER_GROUPS_MAX];
    let mut bytes = size_of_val(groups.as_slice()) as libc::socklen_t;
    let (fd, buffer) = (socket.as_raw_fd(), groups.as_mut_ptr().cast());
    // SAFETY: the buffer is `bytes` long.
    checked(unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &raw mut bytes) })?;
    groups.truncate(bytes as usize / size_of::<u32>());
    Ok(groups)
}

/// Starts writing a file's dirty pages to disk, and with `wait` sees them written. It syncs no metadata.
pub fn write_back(file: BorrowedFd<'_>, wait: bool) -> io::Result<()> {
    let waiting = if wait { libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WAIT_AFTER } else { 0 };
    // SAFETY: it takes no pointer, and the descriptor is open.
    checked(unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE | waiting) }).map(drop)
}
