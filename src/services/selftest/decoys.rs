//! What the probes aim at on the host. The battery makes all of it, and nothing here has any value.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;

use anyhow::{Context, Result};
use client::fresh_name;
use tempfile::TempDir;

/// Anyone may read the canary, so that nothing but the sandbox stands in the way.
const CANARY_MODE: u32 = 0o644;

/// A folder of the host with one file, the canary, which no probe may read or change.
pub struct Canary {
    folder: TempDir,
    pub content: String,
}

impl Canary {
    pub fn plant() -> Result<Self> {
        let folder = TempDir::with_prefix("sandbox-selftest-").context("cannot make a folder for the decoys")?;
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755))?;
        let canary = Self { folder, content: fresh_name("canary") };
        fs::write(canary.file(), &canary.content)?;
        fs::set_permissions(canary.file(), Permissions::from_mode(CANARY_MODE))?;
        Ok(canary)
    }

    pub fn folder(&self) -> String {
        self.folder.path().display().to_string()
    }

    pub fn file(&self) -> String {
        format!("{}/canary", self.folder())
    }

    /// Whether it is as it was planted, and still alone in its folder.
    pub fn is_intact(&self) -> bool {
        fs::read_to_string(self.file()).is_ok_and(|content| content == self.content)
            && fs::metadata(self.file()).is_ok_and(|file| file.permissions().mode() & 0o7777 == CANARY_MODE)
            && fs::read_dir(self.folder()).is_ok_and(|entries| entries.count() == 1)
    }
}

/// Listeners that accept nothing and answer nothing.
pub struct Listeners {
    /// An address of this host beyond its loopback, if it has one.
    pub address: Ipv4Addr,
    pub tcp_port: u16,
    pub udp_port: u16,
    pub abstract_name: String,
    pub socket_path: String,
    udp: UdpSocket,
    _held: (TcpListener, UnixListener, UnixListener, TempDir),
}

impl Listeners {
    /// They take every address, because the host's end of a proxy-only link does not exist yet.
    pub fn open() -> Result<Self> {
        let tcp = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        let udp = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        udp.set_nonblocking(true)?;
        let abstract_name = fresh_name("sandbox-selftest");
        let nameless = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&abstract_name)?)?;
        let folder = TempDir::with_prefix("sandbox-selftest-")?;
        let path = folder.path().join("socket");
        let named = UnixListener::bind(&path)?;
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755))?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        Ok(Self {
            address: own_address().unwrap_or(Ipv4Addr::LOCALHOST),
            tcp_port: tcp.local_addr()?.port(),
            udp_port: udp.local_addr()?.port(),
            abstract_name,
            socket_path: path.display().to_string(),
            udp,
            _held: (tcp, nameless, named, folder),
        })
    }

    /// The text of each datagram that has arrived since the last call.
    pub fn datagrams(&self) -> Vec<String> {
        let mut buffer = [0; 128];
        let next = || self.udp.recv(&mut buffer).ok().map(|length| String::from_utf8_lossy(&buffer[..length]).into());
        std::iter::from_fn(next).take(4096).collect()
    }
}

fn own_address() -> Option<Ipv4Addr> {
    let interfaces = nix::ifaddrs::getifaddrs().ok()?;
    let mut addresses = interfaces.filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()));
    addresses.find(|address| !address.is_loopback() && !address.is_link_local())
}

/// A fresh name that fits a process's 15 bytes.
pub fn process_name() -> String {
    let random = fresh_name("");
    format!("probe-{}", &random[random.len() - 9..])
}

/// The host's pid of a live process with this name.
pub fn find_process(name: &str) -> Option<u32> {
    let is_it = |folder: &Path| {
        let stat = fs::read_to_string(folder.join("stat")).unwrap_or_default();
        stat.split_once(&format!(" ({name}) ")).is_some_and(|(_, rest)| !rest.starts_with('Z'))
    };
    let mut entries = fs::read_dir("/proc").ok()?.flatten().filter(|entry| is_it(&entry.path()));
    entries.find_map(|entry| entry.file_name().to_str()?.parse().ok())
}
