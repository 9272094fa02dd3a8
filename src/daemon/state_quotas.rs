//! What the store needs of the host to keep state.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use policy::limits::{ProfileLimits, Quota};
use policy::{Root, SANDBOX_ID};
use protocol::wire::RunUsage;
use sandbox::host::Host;
use store::StateHost;

pub struct StateQuotas(pub Arc<Host>);

impl StateHost for StateQuotas {
    fn owner(&self) -> Option<u32> {
        self.0.slots.range().map(|_| SANDBOX_ID)
    }

    fn limit(&self, folder: BorrowedFd<'_>, quota: Quota) -> io::Result<()> {
        self.0.quotas.as_ref().map_or(Ok(()), |quotas| quotas.assign_lasting(folder, quota))
    }

    fn release(&self, folder: BorrowedFd<'_>) -> io::Result<()> {
        self.0.quotas.as_ref().map_or(Ok(()), |quotas| quotas.release(folder))
    }

    fn default_quota(&self) -> Quota {
        let profile = self.0.assets.manifest.profile(protocol::wire::DEFAULT_PROFILE);
        profile.map_or_else(ProfileLimits::default, |profile| profile.limits).quota(Root::State).unwrap_or_default()
    }

    fn usage(&self, folder: BorrowedFd<'_>) -> Option<RunUsage> {
        let record = self.0.quotas.as_ref()?.read_folder(folder).ok().filter(|record| record.max_bytes > 0)?;
        Some(RunUsage { bytes: record.used_bytes, files: record.used_files.saturating_sub(1) })
    }

    fn growable_bytes(&self) -> u64 {
        self.0.image.as_ref().map_or(0, |image| image.growable_bytes())
    }

    fn grow(&self) -> bool {
        self.0.image.as_ref().is_some_and(|image| image.grow())
    }
}
