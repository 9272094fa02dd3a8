//! One host uid for each sandbox, from a range that no other supervisor on this host holds.

use std::collections::VecDeque;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{fs, io};

use config::Uids;
use controls::{Layer, without};
use parking_lot::Mutex;
use protocol::wire::Check;
use sys::kernel::try_namespaces;

/// The start of a stretch that neither systemd nor `/etc/subuid` hands out.
const FIRST_DEFAULT_UID: u32 = 0x7001_0000;
const DEFAULT_RANGES: u32 = 256;
const CLAIM_PREFIX: &str = "sandbox-supervisor/uids/";

/// A range of uids, held for as long as this value and its process live.
pub struct UidRange {
    pub first: u32,
    pub count: u32,
    _claim: UnixDatagram,
}

impl UidRange {
    pub fn acquire(uids: Uids) -> Result<Self, Check> {
        let failed = |detail: String, fix| Check::failed("hostUid", detail, fix);
        let first = uids.first.unwrap_or(FIRST_DEFAULT_UID);
        try_namespaces(Some(first), 0).map_err(|error| {
            let fix = "run the daemon as root with CAP_SETUID and CAP_SETGID; in a container, set uids.first to a mapped range";
            failed(format!("cannot act as uid {first}: {error}"), fix)
        })?;
        let tries = if uids.first.is_some() { 1 } else { DEFAULT_RANGES };
        let claimed =
            (0..tries).map(|index| Self::claim(first + index * uids.count, uids.count)).find_map(Result::transpose);
        let taken = || Err(io::Error::other("another supervisor holds some of them"));
        claimed.unwrap_or_else(taken).map_err(|error| {
            failed(
                format!("cannot take {} uids from {first}: {error}", uids.count),
                "set uids.first to a range of its own",
            )
        })
    }

    /// The claim is the name of an abstract socket, which no crash can leave behind.
    fn claim(first: u32, count: u32) -> io::Result<Option<Self>> {
        let name = SocketAddr::from_abstract_name(format!("{CLAIM_PREFIX}{first}+{count}"))?;
        let claim = match UnixDatagram::bind_addr(&name) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            bound => bound?,
        };
        let sockets = fs::read("/proc/self/net/unix")?;
        let is_rival = |line: &str| {
            let (start, length) = line.split_once(CLAIM_PREFIX)?.1.split_once('+')?;
            let (start, length): (u32, u32) = (start.parse().ok()?, length.parse().ok()?);
            Some((start, length) != (first, count) && start < first + count && first < start.saturating_add(length))
        };
        let has_rival = String::from_utf8_lossy(&sockets).lines().any(|line| is_rival(line) == Some(true));
        Ok((!has_rival).then_some(Self { first, count, _claim: claim }))
    }
}

/// A sandbox's number. One that is dropped instead of returned is never used again.
#[derive(Debug)]
pub struct Slot {
    pub number: u32,
    /// `None` in development mode without a uid range.
    pub uid: Option<u32>,
}

pub struct Slots {
    range: Option<UidRange>,
    free: Mutex<VecDeque<u32>>,
}

impl Slots {
    pub fn new(range: Option<UidRange>, count: u32) -> Self {
        Self { range, free: Mutex::new((0..count).collect()) }
    }

    pub fn range(&self) -> Option<&UidRange> {
        self.range.as_ref()
    }

    /// Takes the one that has been free longest.
    pub fn take(&self) -> Option<Slot> {
        let number = self.free.lock().pop_front()?;
        let uid = self.range.as_ref().map(|range| if without(Layer::HostUid) { 0 } else { range.first + number });
        Some(Slot { number, uid })
    }

    pub fn give_back(&self, slot: Slot) {
        self.free.lock().push_back(slot.number);
    }
}
