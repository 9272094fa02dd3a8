//! The quotas that refused something. The kernel keeps no count of that, and only announces it over netlink.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recvfrom, socket};
use parking_lot::Mutex;

/// `GENL_ID_VFS_DQUOT`, which is also the number of its multicast group.
const QUOTA_GROUP: u32 = 17;
const HEADERS_BYTES: usize = 20;
const ATTRIBUTE_TYPE: u16 = 1;
const ATTRIBUTE_ID: u16 = 2;
const ATTRIBUTE_WARNING: u16 = 3;
const PROJECT_QUOTA: u32 = 2;
const NO_MORE_FILES: u32 = 1;
const NO_MORE_BYTES: u32 = 4;
/// A payload can make the kernel announce without end.
const READS_MAX: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exhausted {
    Bytes,
    Files,
}

pub struct QuotaWarnings {
    socket: OwnedFd,
    /// XFS tries again after it has freed what it can, so there only a second refusal reaches the program.
    least: u32,
    counts: Mutex<HashMap<u32, [u32; 2]>>,
}

impl QuotaWarnings {
    pub fn listen(is_xfs: bool) -> nix::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkGeneric)?;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, 1 << (QUOTA_GROUP - 1)))?;
        Ok(Self { socket, least: 1 + u32::from(is_xfs), counts: Mutex::default() })
    }

    /// Counts what has been announced. Called often, it keeps the socket from overflowing.
    pub fn catch_up(&self) {
        let (mut counts, mut message) = (self.counts.lock(), [0; 256]);
        for _ in 0..READS_MAX {
            let refusal = match recvfrom::<NetlinkAddr>(self.socket.as_raw_fd(), &mut message) {
                Ok((length, Some(sender))) if sender.pid() == 0 => parse(&message[..length]),
                Ok(_) | Err(Errno::ENOBUFS) => None,
                Err(_) => return,
            };
            if let Some((project, exhausted)) = refusal {
                let count = &mut counts.entry(project).or_default()[exhausted as usize];
                *count = count.saturating_add(1);
            }
        }
    }

    /// What a project was refused, up to the last `catch_up` and since this was last asked.
    pub fn take(&self, project: u32) -> Option<Exhausted> {
        let counts = self.counts.lock().remove(&project)?;
        [Exhausted::Files, Exhausted::Bytes].into_iter().find(|exhausted| counts[*exhausted as usize] >= self.least)
    }
}

fn parse(message: &[u8]) -> Option<(u32, Exhausted)> {
    // Each value is a number that fits its first four bytes, on our little-endian machines.
    let attribute = |wanted: u16| {
        let mut rest = message.get(HEADERS_BYTES..)?;
        loop {
            let [length, kind] = [0, 2].map(|at| rest.get(at..)?.first_chunk().copied().map(u16::from_le_bytes));
            if kind? == wanted {
                return rest.get(4..)?.first_chunk().copied().map(u32::from_le_bytes);
            }
            rest = rest.get(usize::from(length?).next_multiple_of(4).max(4)..)?;
        }
    };
    let exhausted = match (attribute(ATTRIBUTE_TYPE)?, attribute(ATTRIBUTE_WARNING)?) {
        (PROJECT_QUOTA, NO_MORE_BYTES) => Exhausted::Bytes,
        (PROJECT_QUOTA, NO_MORE_FILES) => Exhausted::Files,
        _ => return None,
    };
    Some((attribute(ATTRIBUTE_ID)?, exhausted))
}
