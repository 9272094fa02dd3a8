//! What the supervisor takes from the host, and proves about it.

mod acquire;
pub mod assets;
pub mod brake;
pub mod cgroup;
pub mod delegation;
mod etc;
mod image;
pub mod keys;
pub mod load;
pub mod machine;
pub mod network;
pub mod quota;
pub mod quota_warnings;
pub mod readiness;
pub mod root;
pub mod runtime;
pub mod slots;
mod spawner;
mod stage;
pub mod stamp;
use sys::tree;
pub mod workspace;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{Mode, fstatat};

pub use acquire::{Host, Purpose};

const PAUSE_MIN: Duration = Duration::from_micros(100);
const PAUSE_MAX: Duration = Duration::from_millis(20);

pub fn is_disk_full(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|error| error.raw_os_error() == Some(libc::ENOSPC))
}

/// Reads a small file of `/proc` or of a cgroup.
pub fn read_text(folder: BorrowedFd<'_>, name: &str) -> io::Result<String> {
    let mut file = File::from(openat(folder, name, OFlag::O_CLOEXEC, Mode::empty())?);
    // `File::read_to_string` would first ask for a size that such files do not have.
    let mut bytes = Vec::with_capacity(4096);
    file.by_ref().take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn open_folder(parent: BorrowedFd<'_>, name: &str) -> io::Result<OwnedFd> {
    tree::open_folder(parent, name.as_ref(), tree::Modes::Keep)
}

/// Succeeds only if the kernel says that there is no such entry.
fn is_absent(folder: BorrowedFd<'_>, name: &str) -> io::Result<()> {
    match fstatat(folder, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
        Err(Errno::ENOENT) => Ok(()),
        Err(errno) => Err(errno.into()),
        Ok(_) => Err(io::Error::other(format!("{name} is still there"))),
    }
}

/// For the few things that the kernel gives no event for.
fn retry_until(patience: Duration, mut holds: impl FnMut() -> io::Result<bool>) -> io::Result<bool> {
    let (start, mut pause) = (Instant::now(), PAUSE_MIN);
    while !holds()? {
        if start.elapsed() > patience {
            return Ok(false);
        }
        std::thread::sleep(pause);
        pause = PAUSE_MAX.min(pause * 2);
    }
    Ok(true)
}

fn find_on_path(name: &str) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    let folders = std::env::var_os("PATH")?;
    std::env::split_paths(&folders)
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(name))
        .find(is_program)
}
