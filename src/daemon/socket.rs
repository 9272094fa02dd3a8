//! The supervisor's Unix socket, and who may use it.

use std::fs::{self, Permissions};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, listen, socket};
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::{Group, geteuid};
use sys::kernel::peer_groups;
use tokio::net::{UnixListener, UnixStream};

pub struct Socket {
    pub listener: UnixListener,
    path: PathBuf,
    group: Option<u32>,
}

pub fn group_id(name: &str) -> anyhow::Result<u32> {
    let by_name = || Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    name.parse().ok().or_else(by_name).with_context(|| format!("socketGroup: there is no group {name:?}"))
}

/// Fails if the path is anything but free or a dead daemon's socket.
pub fn check_vacant(path: &Path) -> anyhow::Result<()> {
    UnixAddr::new(path).with_context(|| format!("the socket's path {} is longer than 107 bytes", path.display()))?;
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    ensure!(found.file_type().is_socket(), "{} exists and is not a socket", path.display());
    match std::os::unix::net::UnixStream::connect(path) {
        Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot take over {}", path.display())),
        Ok(_) => bail!("another daemon is listening on {}", path.display()),
    }
}

impl Socket {
    pub fn bind(path: &Path, group: Option<u32>) -> anyhow::Result<Self> {
        check_vacant(path)?;
        let open = || -> anyhow::Result<UnixListener> {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            let _ = fs::remove_file(path);
            let fd =
                socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
            // The file is born with this mode, so it is never more open than it ends up.
            fchmod(&fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
            bind(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
            listen(&fd, Backlog::MAXCONN)?;
            if group.is_some() {
                std::os::unix::fs::lchown(path, None, group)?;
                fs::set_permissions(path, Permissions::from_mode(0o660))?;
            }
            Ok(UnixListener::from_std(fd.into())?)
        };
        let listener = open().with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { listener, path: path.to_owned(), group })
    }

    /// The file's mode says the same, but someone may have changed that.
    pub fn admits(&self, peer: &UnixStream) -> bool {
        let Ok(credentials) = peer.peer_cred() else { return false };
        let is_member =
            |group| credentials.gid() == group || peer_groups(peer.as_fd()).is_ok_and(|all| all.contains(&group));
        [0, geteuid().as_raw()].contains(&credentials.uid()) || self.group.is_some_and(is_member)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
