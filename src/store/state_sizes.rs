//! The size of every state, measured again only after a use.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use protocol::wire::{OrgId, RunUsage};

use super::StoreError;
use super::index::{Queries, Span};
use super::state::States;

/// Without quotas a state is walked, and then left alone for this many times as long as that took.
const REST_PER_MEASURE: u32 = 10;

#[derive(Default)]
struct Size {
    usage: RunUsage,
    is_open: bool,
    uses: u64,
    /// What `uses` was when it was measured.
    measured_after: Option<u64>,
    rests_until: Option<Instant>,
}

impl Size {
    fn is_stale(&self) -> bool {
        let may_differ = self.is_open || self.measured_after != Some(self.uses);
        may_differ && self.rests_until.is_none_or(|until| until < Instant::now())
    }
}

/// By the run's name.
#[derive(Default)]
pub(super) struct Sizes {
    known: Mutex<BTreeMap<String, Size>>,
    /// The names are read when they are first needed, so that a start does not wait for them.
    is_loaded: AtomicBool,
}

impl Sizes {
    pub fn opened(&self, name: &str) {
        self.known.lock().entry(name.to_owned()).or_default().is_open = true;
    }

    pub fn used(&self, name: &str, was_open: bool) {
        if let Some(size) = self.known.lock().get_mut(name) {
            (size.uses, size.is_open) = (size.uses + 1, size.is_open && !was_open);
        }
    }

    pub fn removed(&self, name: &str) {
        self.known.lock().remove(name);
    }
}

impl States {
    fn load_sizes(&self) -> Result<(), StoreError> {
        if !self.sizes.is_loaded.load(Ordering::Acquire) {
            let mut known = self.sizes.known.lock();
            for name in self.index.read().all("SELECT name FROM states", [], |row| row.get::<_, String>(0))? {
                known.entry(name).or_default();
            }
            self.sizes.is_loaded.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// How many states one org or all have, and what those hold.
    pub fn total(&self, org: Option<&OrgId>) -> Result<(u64, RunUsage), StoreError> {
        self.load_sizes()?;
        let Span { from, before } = org.map_or_else(Span::all, |org| Span::under(org.as_str()));
        let (mut count, mut total, mut stale) = (0, RunUsage::default(), Vec::new());
        let mut add = |usage: RunUsage| {
            count += 1;
            (total.bytes, total.files) = (total.bytes + usage.bytes, total.files + usage.files);
        };
        for (name, size) in self.sizes.known.lock().range(from..before) {
            if size.is_stale() {
                stale.push((name.clone(), size.uses));
            } else {
                add(size.usage);
            }
        }
        for (name, uses) in stale {
            let (began, usage) = (Instant::now(), self.usage(&name)?);
            if let Some(size) = self.sizes.known.lock().get_mut(&name) {
                (size.usage, size.measured_after) = (usage, Some(uses));
                size.rests_until = Some(began + began.elapsed() * REST_PER_MEASURE);
                add(usage);
            }
        }
        Ok((count, total))
    }

    /// The orgs that have a state.
    pub fn orgs(&self) -> Result<BTreeSet<String>, StoreError> {
        self.load_sizes()?;
        Ok(self.sizes.known.lock().keys().filter_map(|name| Some(name.split_once('/')?.0.to_owned())).collect())
    }
}
