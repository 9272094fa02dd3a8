//! The data disk's room for running operations.

use std::sync::Arc;

use nix::sys::statvfs::statvfs;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config::Config;
use crate::host::Host;
use crate::policy::admission::Admitted;
use crate::policy::manifest::Handler;
use crate::wire::READ_MAX_BYTES;

pub struct Disk {
    promisable: Arc<Semaphore>,
    max_mib: u32,
}

/// An operation's place on the disk.
pub struct Berth {
    _held: Option<OwnedSemaphorePermit>,
}

impl Disk {
    pub fn new(config: &Config, host: &Host) -> anyhow::Result<Self> {
        let disk = statvfs(&host.root.runs())?;
        let promisable_mib = ((disk.blocks() * disk.fragment_size()) >> 20).saturating_mul(config.disk.overcommit);
        // Without quotas nothing is promised.
        let max_mib = host.quotas.as_ref().map_or(0, |_| u32::try_from(promisable_mib).unwrap_or(u32::MAX));
        Ok(Self { promisable: Semaphore::new(max_mib as usize).into(), max_mib })
    }

    /// An operation whose quotas exceed the whole disk runs alone.
    pub async fn berth(&self, admitted: &Admitted) -> Berth {
        let writable_bytes = match admitted.kind.handler {
            Handler::ArtifactRead => 0,
            Handler::ArtifactWrite => 2 * READ_MAX_BYTES,
            Handler::ExecArgv | Handler::BrowserAction => admitted.limits.workspace_max_bytes,
        };
        let promised_mib = writable_bytes.div_ceil(1 << 20).min(self.max_mib.into()) as u32;
        Berth { _held: Arc::clone(&self.promisable).acquire_many_owned(promised_mib).await.ok() }
    }
}
