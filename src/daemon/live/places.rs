//! The bounds on live sandboxes and on the commands in them, apart from those of one-shot operations.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use protocol::wire::{ApiError, ErrorCode, OrgId, RunId, RunKey};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const ORG_COMMANDS_MAX: usize = 1024;
/// The output that a command may hold in memory. For each such amount of its request, it counts once more.
const COMMAND_BYTES: usize = 512 << 10;

struct Org {
    open: usize,
    commands: Arc<Semaphore>,
    /// The runs whose state one of its sandboxes has.
    states: BTreeSet<RunId>,
}

pub struct Places {
    bounds: config::Live,
    orgs: Mutex<HashMap<OrgId, Org>>,
}

/// One sandbox's place, until it is dropped.
pub struct Place {
    places: Arc<Places>,
    run: RunKey,
    has_state: bool,
    commands: Arc<Semaphore>,
}

impl Places {
    pub fn new(bounds: config::Live) -> Arc<Self> {
        Arc::new(Self { bounds, orgs: Mutex::default() })
    }

    /// Nothing waits here, because a sandbox may stay for a day.
    pub fn take(self: &Arc<Self>, run: RunKey, has_state: bool) -> Result<Place, ApiError> {
        let lasting = |code, message: String| Err(ApiError { is_lasting: true, ..ApiError::new(code, message) });
        let (config::Live { max, max_per_org }, mut orgs) = (self.bounds, self.orgs.lock());
        let own = orgs.get(&run.org);
        if own.map_or(0, |own| own.open) >= max_per_org {
            let message = format!("the org has {max_per_org} sandboxes open (live.maxPerOrg); close one");
            return lasting(ErrorCode::OrgLimit, message);
        } else if orgs.values().map(|org| org.open).sum::<usize>() >= max {
            return lasting(ErrorCode::AtCapacity, format!("the host has {max} sandboxes open (live.max)"));
        } else if has_state && own.is_some_and(|own| own.states.contains(&run.run)) {
            return lasting(
                ErrorCode::RunBusy,
                "another live sandbox has this run's state; attach to it, or close it".into(),
            );
        }
        let empty = || Org { open: 0, commands: Semaphore::new(ORG_COMMANDS_MAX).into(), states: BTreeSet::new() };
        let own = orgs.entry(run.org.clone()).or_insert_with(empty);
        own.open += 1;
        own.states.extend(has_state.then(|| run.run.clone()));
        Ok(Place { places: Arc::clone(self), commands: Arc::clone(&own.commands), run, has_state })
    }
}

impl Place {
    /// `None` while the org runs all the commands that it may.
    pub(super) fn admit_command(&self, request_bytes: usize) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.commands).try_acquire_many_owned(1 + (request_bytes / COMMAND_BYTES) as u32).ok()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut orgs = self.places.orgs.lock();
        let Some(own) = orgs.get_mut(&self.run.org) else { return };
        own.open -= 1;
        if self.has_state {
            own.states.remove(&self.run.run);
        }
        if own.open == 0 {
            orgs.remove(&self.run.org);
        }
    }
}
