//! Shares the data disk among running operations, whose quotas may add up to far more than it has.
//!
//! Most operations write little, so none waits for room that it may never use. Two rules make that safe:
//!
//! - What could harm another org is bounded by the kernel. The limits of states, whose growth lasts, never add up
//!   to more than their org's room in the store. While several orgs run, all limits together fit the free space.
//!   A limit that had to be lowered is raised again as its folder fills.
//! - An org whose workspaces really hold more than its share loses its youngest heavy operations.

mod allotment;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use disk::Quotas;
use parking_lot::{Condvar, Mutex};
use policy::Root;
use policy::limits::ProfileLimits;
use protocol::wire::OrgId;
use sandbox::command::{CommandHandle, Interruption};
use sandbox::host::Host;
use store::{Space, Store};
use tokio::sync::watch;

use self::allotment::{Allotment, divide, divide_evenly};

const PERIOD: Duration = Duration::from_millis(250);
/// While the quotas do not fit.
const TIGHT_PERIOD: Duration = Duration::from_millis(5);
/// An operation that holds less is never ended to make room.
const LITTLE_MAX_BYTES: u64 = 8 << 20;

struct Writer {
    number: u64,
    org: OrgId,
    handle: Arc<CommandHandle>,
    roots: Vec<Allotment>,
    wrote_at: Instant,
    /// Its workspace is about to be freed.
    is_leaving: bool,
    /// Its projects are no longer ours to touch.
    has_ended: bool,
    /// A live sandbox in which no command runs.
    is_resting: bool,
}

impl Writer {
    fn workspace_bytes(&self, space: Space) -> u64 {
        self.roots.iter().filter(|root| root.root != Root::State).map(|root| root.weight(space)).sum()
    }
}

#[derive(Default)]
struct Table {
    writers: Vec<Writer>,
    entered: u64,
    is_tight: bool,
    /// Whether the keeper waits with no period.
    is_idle: bool,
    /// The free bytes at the last settling, and when that was.
    settled: Option<(u64, Instant)>,
    /// Whether every writer rests, and the last look found the free space unchanged.
    is_still: bool,
}

pub struct DiskRations {
    host: Arc<Host>,
    store: Arc<Store>,
    table: Mutex<Table>,
    has_news: Condvar,
    /// The orgs whose workspaces have nearly used up their share.
    crowded: watch::Sender<BTreeSet<OrgId>>,
}

/// One operation's part, until its workspace is gone.
pub struct DiskRation {
    rations: Arc<DiskRations>,
    number: u64,
}

impl DiskRations {
    pub fn start(host: Arc<Host>, store: Arc<Store>) -> io::Result<Arc<Self>> {
        let (table, has_news, crowded) = Default::default();
        let rations = Arc::new(Self { host, store, table, has_news, crowded });
        if rations.host.quotas.is_some() {
            let kept = Arc::clone(&rations);
            std::thread::Builder::new().name("rations".into()).spawn(move || kept.keep())?;
        }
        Ok(rations)
    }

    /// Waits while the org's running operations leave no room for another.
    pub async fn await_room(&self, org: &OrgId) {
        let _ = self.crowded.subscribe().wait_for(|crowded| !crowded.contains(org)).await;
    }

    /// To be called before the program starts. Its limits, and those of others, may be lower afterwards.
    pub fn enter(
        self: &Arc<Self>,
        org: &OrgId,
        handle: &Arc<CommandHandle>,
        projects: impl Iterator<Item = (Root, u32)>,
        limits: &ProfileLimits,
    ) -> Option<DiskRation> {
        let allot = |(root, project)| Some(Allotment::new(root, project, limits.quota(root)?));
        let roots = Some(Vec::from_iter(projects.filter_map(allot))).filter(|roots| !roots.is_empty())?;
        let mut table = self.table.lock();
        table.entered += 1;
        let (number, org, handle, wrote_at) = (table.entered, org.clone(), Arc::clone(handle), Instant::now());
        table.writers.push(Writer {
            number,
            org,
            handle,
            roots,
            wrote_at,
            is_leaving: false,
            has_ended: false,
            is_resting: false,
        });
        table.settled = None;
        self.look(&mut table);
        if std::mem::take(&mut table.is_idle) || table.is_tight {
            self.has_news.notify_one();
        }
        Some(DiskRation { rations: Arc::clone(self), number })
    }

    fn keep(&self) {
        let mut table = self.table.lock();
        loop {
            if table.writers.is_empty() {
                self.publish(BTreeSet::new());
                table.is_idle = true;
                self.has_news.wait(&mut table);
            }
            let period = if table.is_tight && !table.is_still { TIGHT_PERIOD } else { PERIOD };
            if self.has_news.wait_for(&mut table, period).timed_out() {
                self.look(&mut table);
            }
        }
    }

    fn look(&self, table: &mut Table) {
        let mut settle = |quotas| -> anyhow::Result<()> {
            let space = self.store.space()?;
            let unchanged_since = table.settled.filter(|(free, _)| *free == space.free).map(|(_, at)| at.elapsed());
            let all_rest = || table.writers.iter().all(|writer| writer.is_resting);
            table.is_still = unchanged_since.is_some_and(|since| since >= PERIOD) && all_rest();
            if table.is_still || unchanged_since.is_some_and(|since| since < PERIOD) {
                return Ok(());
            }
            table.settled = Some((space.free, Instant::now()));
            let promised: u64 = table.writers.iter().flat_map(|writer| &writer.roots).map(Allotment::quota_bytes).sum();
            if !table.is_tight && promised <= space.sure_room() {
                self.publish(BTreeSet::new());
                return Ok(());
            }
            table.is_tight = self.settle(&mut table.writers, quotas)?;
            Ok(())
        };
        if let Some(Err(error)) = self.host.quotas.as_deref().map(&mut settle) {
            tracing::error!(error = format!("{error:#}"), "cannot share out the data disk");
        }
    }

    /// Says whether the quotas do not all fit.
    fn settle(&self, writers: &mut [Writer], quotas: &Quotas) -> anyhow::Result<bool> {
        for writer in writers.iter_mut().filter(|writer| !writer.has_ended) {
            for root in &mut writer.roots {
                if root.measure(quotas)? {
                    writer.wrote_at = Instant::now();
                }
            }
        }
        // Those that wrote or started last are the likeliest to write next.
        writers.sort_by_key(|writer| std::cmp::Reverse(writer.wrote_at));
        let mut orgs = BTreeMap::<_, Vec<_>>::new();
        for writer in writers.iter_mut().filter(|writer| !writer.has_ended) {
            orgs.entry(&writer.org).or_default().extend(&mut writer.roots);
        }
        let granted = |roots: &Vec<&mut Allotment>| roots.iter().map(|root| root.grant).sum::<u64>();
        let wanted: u64 = orgs.values().map(granted).sum();
        while self.store.space()?.for_workspaces() < wanted && self.store.grow() {}

        self.ration_states(&mut orgs)?;
        let space = self.store.space()?;
        if orgs.len() > 1 {
            let shares = divide_evenly(space.for_workspaces(), orgs.values().map(granted).collect());
            for (roots, share) in orgs.values_mut().zip(shares) {
                divide(share, roots.iter_mut().map(|root| &mut root.grant).collect());
            }
        }
        let mut roots: Vec<_> = orgs.into_values().flatten().collect();
        roots.iter_mut().for_each(|root| root.grant = root.grant.min(space.for_workspaces()));
        // Room is taken away before it is given.
        roots.sort_by_key(|root| root.is_raised());
        roots.iter_mut().try_for_each(|root| root.apply(quotas))?;
        let is_tight = wanted > space.for_workspaces() || roots.iter().any(|root| root.is_lowered());
        self.publish(relieve(writers, space));
        Ok(is_tight)
    }

    fn ration_states(&self, orgs: &mut BTreeMap<&OrgId, Vec<&mut Allotment>>) -> anyhow::Result<()> {
        let mut wants = BTreeMap::<_, Vec<_>>::new();
        for (org, roots) in orgs {
            for state in roots.iter_mut().filter(|root| root.root == Root::State && root.grant > 0) {
                wants.entry(*org).or_default().push(&mut state.grant);
            }
        }
        let sum = |wants: &Vec<&mut u64>| wants.iter().map(|want| **want).sum::<u64>();
        let (count, total) = (wants.len() as u64, wants.values().map(sum).sum());
        for (org, own) in wants {
            // Each org's room is part of the same free space.
            let room = self.store.org_room(org, total)?;
            divide((room / count).max(room.saturating_sub(total - sum(&own))), own);
        }
        Ok(())
    }

    fn publish(&self, now: BTreeSet<OrgId>) {
        self.crowded.send_if_modified(|crowded| std::mem::replace(crowded, now) != *crowded);
    }
}

/// Ends operations until no org's workspaces exceed its share, and returns the orgs that are close to that.
fn relieve(writers: &mut [Writer], space: Space) -> BTreeSet<OrgId> {
    let little_bytes = LITTLE_MAX_BYTES.min(space.size / 2048);
    // Shared blocks count against a quota and take no room, so quotas alone do not show that the disk is short.
    let Some(mut free) = space.is_half_used().then_some(space.for_workspaces()) else { return BTreeSet::new() };
    free += writers.iter().filter(|writer| writer.is_leaving).map(|writer| writer.workspace_bytes(space)).sum::<u64>();
    loop {
        let mut heavy = BTreeMap::<_, Vec<_>>::new();
        for writer in
            writers.iter_mut().filter(|writer| !writer.is_leaving && writer.workspace_bytes(space) > little_bytes)
        {
            heavy.entry(writer.org.clone()).or_default().push(writer);
        }
        let held = |own: &Vec<&mut Writer>| own.iter().map(|writer| writer.workspace_bytes(space)).sum::<u64>();
        let is_past = |bytes: u64, held: u64| bytes > space.share_of(held + free);
        let Some(own) = heavy.values_mut().max_by_key(|own| held(own)).filter(|own| is_past(held(own), held(own)))
        else {
            return heavy
                .into_iter()
                .filter(|(_, own)| is_past(held(own) / 3 * 4, held(own)))
                .map(|(org, _)| org)
                .collect();
        };
        let mean = held(own) / own.len() as u64;
        let candidates = own.iter_mut().filter(|writer| writer.workspace_bytes(space) >= mean / 2);
        let Some(youngest) = candidates.max_by_key(|writer| writer.number) else { return BTreeSet::new() };
        youngest.handle.interrupt(Interruption::DiskFull);
        youngest.is_leaving = true;
        free += youngest.workspace_bytes(space);
    }
}

impl DiskRation {
    fn with<T>(&self, use_it: impl FnOnce(&mut Writer) -> T) -> Option<T> {
        self.rations.table.lock().writers.iter_mut().find(|writer| writer.number == self.number).map(use_it)
    }

    pub fn set_resting(&self, is_resting: bool) {
        self.with(|writer| (writer.is_resting, writer.wrote_at) = (is_resting, Instant::now()));
        if !is_resting && std::mem::take(&mut self.rations.table.lock().is_still) {
            self.rations.has_news.notify_one();
        }
    }

    /// Leaves its projects alone from now on. Returns the roots in which a refusal was not their own quota's.
    pub fn end(&self) -> Vec<Root> {
        let quotas = self.rations.host.quotas.as_deref();
        let short = self.with(|writer| {
            let was_running = !std::mem::replace(&mut writer.has_ended, true);
            writer.is_leaving = true;
            let roots = writer.roots.iter_mut().filter(|_| was_running);
            roots.filter_map(|root| root.finish(quotas?).then_some(root.root)).collect()
        });
        short.unwrap_or_default()
    }
}

impl Drop for DiskRation {
    fn drop(&mut self) {
        let mut table = self.rations.table.lock();
        table.writers.retain(|writer| writer.number != self.number);
        table.settled = None;
    }
}
