//! The data disk as the daemon sees it: who waits for room, and what health says of it.

use std::sync::Arc;

use config::Config;
use policy::admission::Admitted;
use protocol::wire::{Check, OrgId};
use store::Store;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::operation::Services;

const CHECK: &str = "diskRoom";
const FIX: &str = "delete runs, which `sandbox-supervisor runs` lists; or enlarge the disk or disk.imageBytes; or, \
                   for a single org, raise store.orgPercent";

pub struct DiskAdmission {
    services: Arc<Services>,
    /// In MiB, like `max_mib`. Without `disk.overcommit` there is no such bound, and both are 0.
    promisable: Arc<Semaphore>,
    max_mib: u32,
}

/// An operation's part of what `disk.overcommit` allows.
pub type Berth = Option<OwnedSemaphorePermit>;

impl DiskAdmission {
    pub fn new(config: &Config, services: &Arc<Services>) -> anyhow::Result<Self> {
        let multiple = config.disk.overcommit.filter(|_| services.host.quotas.is_some()).unwrap_or(0);
        let max_mib = u32::try_from((services.store.space_when_grown()?.size >> 20) * multiple).unwrap_or(u32::MAX);
        Ok(Self { services: Arc::clone(services), promisable: Semaphore::new(max_mib as usize).into(), max_mib })
    }

    /// Waits until the disk has room for the operation. One whose quotas exceed all that may be promised runs alone.
    pub async fn berth(&self, org: &OrgId, admitted: &Admitted) -> Berth {
        if !admitted.kind.handler.spawns() {
            return None;
        }
        self.services.rations.await_room(org).await;
        let promised_mib = admitted.limits.workspace_max_bytes.div_ceil(1 << 20).min(self.max_mib.into()) as u32;
        Arc::clone(&self.promisable).acquire_many_owned(promised_mib).await.ok()
    }
}

/// It never fails: a full host must go on serving, so that its runs can be fetched and deleted.
pub fn room_check(store: &Store) -> Check {
    let checked = store.space_when_grown().and_then(|space| {
        let free = format!("{} of {} MiB are free", space.free >> 20, space.size >> 20);
        Ok(match store.shortage()? {
            None => Check::passed(CHECK, free),
            Some(shortage) => Check::warning(CHECK, format!("{shortage}; {free}"), FIX),
        })
    });
    checked.unwrap_or_else(|error| Check::warning(CHECK, error.to_string(), "see the daemon's log"))
}
