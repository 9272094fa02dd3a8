//! Which operations exist, so that one id never runs twice and a cancel finds its operation.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};

use crate::sandbox::{Control, Interruption};
use crate::wire::{ApiError, CancelScope, Digest, ErrorCode, OpId, OpKey, RunKey};

const REPEAT_WINDOW: Duration = Duration::from_secs(600);
const EARLY_CANCEL_WINDOW: Duration = Duration::from_secs(60);
const EARLY_CANCELS_MAX: usize = 65_536;
/// About 100 bytes each.
const FINISHED_MAX: usize = 2_000_000;

/// An operation's id, org and run, each as a hash under this process's secret key. Ten minutes of operations
/// must be remembered, and their names can be 400 bytes.
type Print = [u64; 3];
/// An id, and as much of its org and run as a cancel gave.
type Pattern = (u64, Option<u64>, Option<u64>);

/// An operation that is queued or running.
pub struct Live {
    pub key: OpKey,
    pub arrived: Instant,
    pub control: Arc<Control>,
    /// Tells a queued operation that `control` has news.
    pub interrupted: Notify,
    pub is_running: AtomicBool,
    result: watch::Sender<Option<Bytes>>,
    print: Print,
    dispatch: u64,
}

impl Live {
    pub fn interrupt(&self, interruption: Interruption) -> bool {
        let will_end_so = self.control.interrupt(interruption);
        self.interrupted.notify_one();
        will_end_so
    }

    pub async fn result(&self) -> Bytes {
        let mut published = self.result.subscribe();
        let result = published.wait_for(Option::is_some).await;
        result.ok().and_then(|result| result.clone()).unwrap_or_default()
    }

    pub fn has_started(&self) -> bool {
        self.is_running.load(Ordering::Relaxed)
    }
}

pub enum Known {
    Live(Arc<Live>),
    /// With its result, unless that was dropped to bound memory.
    Finished(Option<Bytes>),
}

pub enum Registered<T> {
    New(Arc<Live>, T),
    Repeat(Known),
}

#[derive(Default)]
struct Tables {
    live: BTreeMap<Print, Arc<Live>>,
    /// With the hash of each one's dispatch.
    finished: BTreeMap<Print, u64>,
    finish_order: VecDeque<(Instant, Print)>,
    results: HashMap<Print, Bytes>,
    result_order: VecDeque<Print>,
    result_bytes: usize,
    early_cancels: HashMap<Pattern, Instant>,
    early_cancel_order: VecDeque<(Instant, Pattern)>,
}

impl Tables {
    fn drop_oldest_result(&mut self) {
        let oldest = self.result_order.pop_front().and_then(|print| self.results.remove(&print));
        self.result_bytes -= oldest.map_or(0, |result| result.len());
    }

    fn forget_old(&mut self, now: Instant) {
        while let Some((_, print)) = self.finish_order.pop_front_if(|(at, _)| now > *at + REPEAT_WINDOW) {
            self.finished.remove(&print);
            if self.result_order.front() == Some(&print) {
                self.drop_oldest_result();
            }
        }
        let is_crowded = self.early_cancel_order.len() > EARLY_CANCELS_MAX;
        let mut must_go = usize::from(is_crowded);
        while let Some((at, pattern)) =
            self.early_cancel_order.pop_front_if(|(at, _)| must_go > 0 || now > *at + EARLY_CANCEL_WINDOW)
        {
            must_go = 0;
            if self.early_cancels.get(&pattern) == Some(&at) {
                self.early_cancels.remove(&pattern);
            }
        }
    }

    fn find(&self, print: &Print) -> Option<(Known, u64)> {
        let live = self.live.get(print).map(|live| (Known::Live(Arc::clone(live)), live.dispatch));
        live.or_else(|| Some((Known::Finished(self.results.get(print).cloned()), *self.finished.get(print)?)))
    }
}

pub struct Registry {
    tables: Mutex<Tables>,
    secret: RandomState,
    result_max_bytes: usize,
}

impl Registry {
    pub fn new(result_max_bytes: usize) -> Self {
        Self { tables: Mutex::default(), secret: RandomState::new(), result_max_bytes }
    }

    fn tables(&self, now: Instant) -> MutexGuard<'_, Tables> {
        let mut tables = self.tables.lock();
        tables.forget_old(now);
        tables
    }

    fn print(&self, key: &OpKey) -> Print {
        [key.id.as_str(), key.run.org.as_str(), key.run.run.as_str()].map(|name| self.secret.hash_one(name))
    }

    /// Enters a dispatch, unless it is a repeat. `accept` may refuse a new one, which then leaves no trace.
    pub fn register<T>(
        &self,
        key: &OpKey,
        dispatch_hash: &Digest,
        now: Instant,
        accept: impl FnOnce() -> Result<T, ApiError>,
    ) -> Result<Registered<T>, ApiError> {
        let (mut tables, print, dispatch) = (self.tables(now), self.print(key), self.secret.hash_one(dispatch_hash));
        match tables.find(&print) {
            Some((known, earlier)) if earlier == dispatch => return Ok(Registered::Repeat(known)),
            Some(_) => {
                let error = ApiError::invalid("id", "a different dispatch in this run has it; choose a new one");
                return Err(ApiError { code: ErrorCode::DuplicateId, ..error });
            }
            None => {}
        }
        let crowded =
            || ApiError::new(ErrorCode::AtCapacity, "the supervisor cannot track more operations; try again shortly");
        if tables.finished.len() >= FINISHED_MAX {
            return Err(crowded());
        }
        let (accepted, control) = (accept()?, Arc::new(Control::new().map_err(|_| crowded())?));
        let (interrupted, is_running, result) = (Notify::new(), AtomicBool::new(false), watch::Sender::new(None));
        let live = Arc::new(Live {
            key: key.clone(),
            arrived: now,
            control,
            interrupted,
            is_running,
            result,
            print,
            dispatch,
        });
        let [id, org, run] = print;
        for pattern in [(id, Some(org), Some(run)), (id, Some(org), None), (id, None, Some(run)), (id, None, None)] {
            if tables.early_cancels.remove(&pattern).is_some() {
                live.interrupt(Interruption::Cancel);
            }
        }
        tables.live.insert(print, Arc::clone(&live));
        Ok(Registered::New(live, accepted))
    }

    pub fn finish(&self, live: &Live, result: Bytes, now: Instant) {
        let mut tables = self.tables(now);
        if tables.live.remove(&live.print).is_none() {
            return;
        }
        tables.finished.insert(live.print, live.dispatch);
        tables.finish_order.push_back((now, live.print));
        if result.len() <= self.result_max_bytes {
            tables.result_bytes += result.len();
            while tables.result_bytes > self.result_max_bytes {
                tables.drop_oldest_result();
            }
            tables.results.insert(live.print, result.clone());
            tables.result_order.push_back(live.print);
        }
        drop(tables);
        live.result.send_replace(Some(result));
    }

    pub fn find(&self, key: &OpKey, now: Instant) -> Option<Known> {
        self.tables(now).find(&self.print(key)).map(|(known, _)| known)
    }

    /// The one operation that a cancel means. If there is none yet, the cancel is kept for when it comes.
    pub fn find_to_cancel(&self, id: &OpId, scope: &CancelScope, now: Instant) -> Result<Option<Known>, ApiError> {
        let hash = |name: &str| self.secret.hash_one(name);
        let (id, org, run) = (
            hash(id.as_str()),
            scope.org_id.as_ref().map(|org| hash(org.as_str())),
            scope.run_id.as_ref().map(|run| hash(run.as_str())),
        );
        let run_in_org = run.filter(|_| org.is_some());
        let span = [id, org.unwrap_or(0), run_in_org.unwrap_or(0)]
            ..=[id, org.unwrap_or(u64::MAX), run_in_org.unwrap_or(u64::MAX)];
        let mut tables = self.tables(now);
        let prints = tables
            .live
            .range(span.clone())
            .map(|(print, _)| print)
            .chain(tables.finished.range(span).map(|(print, _)| print));
        match prints.filter(|print| run.is_none_or(|run| print[2] == run)).take(2).copied().collect::<Vec<_>>()[..] {
            [] => {
                tables.early_cancels.insert((id, org, run), now);
                tables.early_cancel_order.push_back((now, (id, org, run)));
                Ok(None)
            }
            [print] => Ok(tables.find(&print).map(|(known, _)| known)),
            _ => Err(ApiError::new(
                ErrorCode::AmbiguousId,
                "several operations have this id; send orgId and runId in the body",
            )),
        }
    }

    /// Whether an operation of the run is queued or running.
    pub fn is_busy(&self, run: &RunKey) -> bool {
        self.tables.lock().live.values().any(|live| live.key.run == *run)
    }

    pub fn live(&self) -> Vec<Arc<Live>> {
        self.tables.lock().live.values().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(org: &str, id: &str) -> OpKey {
        OpKey::new(RunKey::new(org.parse().unwrap(), "run".parse().unwrap()), id.parse().unwrap())
    }

    fn register(registry: &Registry, key: &OpKey, dispatch: &str, now: Instant) -> Result<Registered<()>, ErrorCode> {
        registry.register(key, &Digest::of(dispatch), now, || Ok(())).map_err(|error| error.code)
    }

    fn start(registry: &Registry, key: &OpKey, now: Instant) -> Arc<Live> {
        let Ok(Registered::New(live, ())) = register(registry, key, "first", now) else { panic!("{key:?} is not new") };
        live
    }

    #[test]
    fn an_id_is_remembered_for_ten_minutes_even_without_its_result() {
        let (registry, now) = (Registry::new(10), Instant::now());
        for id in ["old", "new"] {
            registry.finish(&start(&registry, &key("a", id), now), Bytes::from("result"), now);
        }
        let last = now + REPEAT_WINDOW;
        assert!(matches!(
            register(&registry, &key("a", "new"), "first", last),
            Ok(Registered::Repeat(Known::Finished(Some(_))))
        ));
        assert!(matches!(
            register(&registry, &key("a", "old"), "first", last),
            Ok(Registered::Repeat(Known::Finished(None)))
        ));
        assert_eq!(register(&registry, &key("a", "old"), "second", last).err(), Some(ErrorCode::DuplicateId));
        start(&registry, &key("b", "old"), last);

        start(&registry, &key("a", "new"), last + Duration::from_secs(1));
        let tables = registry.tables.lock();
        assert_eq!((tables.finished.len(), tables.results.len(), tables.result_bytes), (0, 0, 0));
    }

    #[test]
    fn a_refused_dispatch_leaves_its_id_free() {
        let (registry, now) = (Registry::new(10), Instant::now());
        let refuse = || Err::<(), _>(ApiError::new(ErrorCode::AtCapacity, "full"));
        assert!(registry.register(&key("a", "op"), &Digest::of("other"), now, refuse).is_err());
        start(&registry, &key("a", "op"), now);
    }

    #[test]
    fn an_early_cancel_lasts_a_minute_and_stays_in_its_org() {
        let (registry, now) = (Registry::new(10), Instant::now());
        let scope = CancelScope { org_id: "a".parse().ok(), run_id: None };
        for id in ["soon", "late"] {
            assert!(matches!(registry.find_to_cancel(&id.parse().unwrap(), &scope, now), Ok(None)));
        }
        let interruption =
            |org, id, after| start(&registry, &key(org, id), now + Duration::from_secs(after)).control.interruption();
        assert_eq!(interruption("b", "soon", 1), None);
        assert_eq!(interruption("a", "soon", 60), Some(Interruption::Cancel));
        assert_eq!(interruption("a", "late", 61), None);

        let unscoped = registry.find_to_cancel(&"soon".parse().unwrap(), &CancelScope::default(), now);
        assert_eq!(unscoped.err().map(|error| error.code), Some(ErrorCode::AmbiguousId));
    }
}
