//! The supervisor's tables in the configuration file.

use std::path::PathBuf;

use ipnet::Ipv4Net;
use policy::mistake::{Mistake, require};
use protocol::wire::Digest;
use serde::Deserialize;

const GIB: u64 = 1 << 30;

/// The hash that each asset must have: for a file, what `sha256sum` prints.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Pins {
    pub bwrap: Option<Digest>,
    pub sandbox_init: Option<Digest>,
    pub capability_shell: Option<Digest>,
    pub manifest: Option<Digest>,
    pub seccomp_base: Option<Digest>,
    pub seccomp_exec_argv: Option<Digest>,
    pub seccomp_browser_action: Option<Digest>,
}

/// The host uids, and gids of the same numbers, that operations run as.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Uids {
    /// The default is the first range from 1879113728 on that no other supervisor holds.
    pub first: Option<u32>,
    pub count: u32,
}

impl Default for Uids {
    fn default() -> Self {
        Self { first: None, count: 1024 }
    }
}

impl Uids {
    pub(super) fn validate(&self, needed: usize) -> Result<(), Mistake> {
        let enough = self.count as usize > needed && self.count <= 65_536;
        require(enough, "uids.count", "must exceed admission.maxConcurrent plus pool.max, and be at most 65536")?;
        let fits = self.first.is_none_or(|first| first >= 1000 && first < i32::MAX as u32 - self.count);
        require(fits, "uids.first", "must be at least 1000, and the range must end below 2147483647")?;
        let holds_nobody = self.first.is_some_and(|first| first <= 65_535 && first + self.count > 65_532);
        require(!holds_nobody, "uids.first", "the range must leave out 65532 to 65535")
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Admission {
    pub max_concurrent: usize,
    pub max_queued: usize,
    /// The bodies of all dispatches that are arriving, queued or running. Results that wait to be read get as much again.
    pub max_request_bytes: usize,
    /// The disk that one org's results and streamed output of the last ten minutes may take.
    pub result_disk_bytes: u64,
    /// The memory for results that the disk refuses.
    pub result_cache_bytes: usize,
    /// How long running operations may go on after SIGTERM.
    pub drain_seconds: u64,
    /// How long a request's head, or a dispatch's body, may take to arrive.
    pub request_timeout_seconds: u64,
}

impl Default for Admission {
    fn default() -> Self {
        Self {
            max_concurrent: 64,
            max_queued: 256,
            max_request_bytes: 256 << 20,
            result_disk_bytes: 16 * GIB,
            result_cache_bytes: 12 << 20,
            drain_seconds: 20,
            request_timeout_seconds: 10,
        }
    }
}

impl Admission {
    pub(super) fn validate(&self) -> Result<(), Mistake> {
        require((1..=4096).contains(&self.max_concurrent), "admission.maxConcurrent", "must be from 1 to 4096")?;
        require(self.max_queued <= 65_536, "admission.maxQueued", "must be at most 65536")?;
        let fits_one = (protocol::wire::BODY_MAX_BYTES..=u32::MAX as usize).contains(&self.max_request_bytes);
        require(fits_one, "admission.maxRequestBytes", "must be from 8 MiB, the largest dispatch, to 4 GiB")?;
        require(self.result_disk_bytes >= 1 << 20, "admission.resultDiskBytes", "must be at least 1 MiB")?;
        require(self.drain_seconds <= 86_400, "admission.drainSeconds", "must be at most 86400")?;
        let timeout = self.request_timeout_seconds;
        require((1..=3600).contains(&timeout), "admission.requestTimeoutSeconds", "must be from 1 to 3600")
    }
}

/// How many live sandboxes may be open.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Live {
    /// It is lowered to the uids that one-shot operations and the pool leave.
    pub max: usize,
    pub max_per_org: usize,
}

impl Default for Live {
    fn default() -> Self {
        Self { max: 768, max_per_org: 512 }
    }
}

/// Sandboxes that are built ahead of time and wait at the gate.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Pool {
    /// Always parked for `exec_argv` under the default profile, as far as `max` allows.
    pub min: usize,
    /// Parked for all profiles together; 0 turns the pool off.
    pub max: usize,
    /// How long a kind of sandbox stays parked after its last use.
    pub idle_seconds: u64,
}

impl Default for Pool {
    fn default() -> Self {
        Self { min: 2, max: 8, idle_seconds: 300 }
    }
}

impl Pool {
    pub(super) fn validate(&self) -> Result<(), Mistake> {
        require(self.max <= 256, "pool.max", "must be at most 256")?;
        require(self.min <= 256, "pool.min", "must be at most 256")?;
        require((1..=86_400).contains(&self.idle_seconds), "pool.idleSeconds", "must be from 1 to 86400")
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Disk {
    /// The size of the XFS image that is made where the root has no project quotas; 0 makes none.
    /// The default is half of the free space, up to 16 GiB, and then it grows as needed.
    pub image_bytes: Option<u64>,
    /// If set, running operations' quotas may add up to this multiple of the data disk's size; further ones wait.
    pub overcommit: Option<u64>,
}

impl Disk {
    /// What `mkfs.xfs` insists on.
    pub const IMAGE_MIN_BYTES: u64 = 320 << 20;

    pub(super) fn validate(&self) -> Result<(), Mistake> {
        let usable = self.image_bytes.is_none_or(|bytes| bytes == 0 || bytes >= Self::IMAGE_MIN_BYTES);
        require(usable, "disk.imageBytes", "must be 0, or at least 335544320 (320 MiB)")?;
        require((1..=1000).contains(&self.overcommit.unwrap_or(1)), "disk.overcommit", "must be from 1 to 1000")
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct StoreLimits {
    pub run_max_bytes: u64,
    pub run_max_files: u64,
    /// One org may hold this much of the room that the others leave.
    pub org_percent: u64,
    /// How long any run's artifacts last after its last use. Without it they stay.
    pub expire_seconds: Option<u64>,
    /// The same for its state.
    pub state_expire_seconds: Option<u64>,
}

impl Default for StoreLimits {
    fn default() -> Self {
        Self {
            run_max_bytes: GIB,
            run_max_files: 100_000,
            org_percent: 66,
            expire_seconds: None,
            state_expire_seconds: None,
        }
    }
}

impl StoreLimits {
    pub(super) fn validate(&self) -> Result<(), Mistake> {
        require((1..=100).contains(&self.org_percent), "store.orgPercent", "must be from 1 to 100")?;
        [
            ("store.runMaxBytes", self.run_max_bytes),
            ("store.runMaxFiles", self.run_max_files),
            ("store.expireSeconds", self.expire_seconds.unwrap_or(1)),
            ("store.stateExpireSeconds", self.state_expire_seconds.unwrap_or(1)),
        ]
        .into_iter()
        .try_for_each(|(key, value)| require((1..=1 << 53).contains(&value), key, "must be from 1 to 2^53"))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NetworkConfig {
    /// The proxy's socket. Without it proxy-only is off.
    pub proxy_endpoint: Option<PathBuf>,
    /// Each proxy-only operation leases a /30 of this.
    pub lease_pool: Ipv4Net,
}

impl Default for NetworkConfig {
    fn default() -> Self {
        Self { proxy_endpoint: None, lease_pool: Ipv4Net::new_assert([169, 254, 128, 0].into(), 17) }
    }
}

impl NetworkConfig {
    pub(super) fn validate(&self) -> Result<(), Mistake> {
        let usable = (8..=30).contains(&self.lease_pool.prefix_len()) && self.lease_pool == self.lease_pool.trunc();
        require(usable, "network.leasePool", "must be a network from /8 to /30, written with its first address")
    }
}
