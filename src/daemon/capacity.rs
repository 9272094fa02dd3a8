//! The bounds on what is admitted: memory for requests and results, the queue, running operations and the disk promised to them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use nix::sys::statvfs::statvfs;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config::Config;
use crate::host::Host;
use crate::http::holding;
use crate::policy::admission::Admitted;
use crate::policy::manifest::Handler;
use crate::wire::{ApiError, ErrorCode, READ_MAX_BYTES};

/// A repeat holds its connection until the operation ends, even if its caller has left.
const WAITING_REPEATS_MAX: usize = 1024;

pub struct Capacity {
    repeats: Arc<Semaphore>,
    request_bytes: Arc<Semaphore>,
    result_bytes: Arc<AtomicUsize>,
    result_max_bytes: usize,
    /// Queued and running together.
    places: Arc<Semaphore>,
    running: Arc<Semaphore>,
    disk_mib: Arc<Semaphore>,
    disk_max_mib: u32,
}

/// The right to run.
pub struct Turn {
    _held: [Option<OwnedSemaphorePermit>; 2],
}

/// A result's part of the total.
struct Counted {
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

fn at_capacity(what: &str) -> ApiError {
    ApiError::new(ErrorCode::AtCapacity, format!("{what}; try again shortly"))
}

impl Capacity {
    pub fn new(config: &Config, host: &Host) -> anyhow::Result<Self> {
        let (admission, disk) = (&config.admission, statvfs(&host.root.runs())?);
        let promisable_mib = ((disk.blocks() * disk.fragment_size()) >> 20).saturating_mul(config.disk.overcommit);
        // Without quotas nothing is promised.
        let disk_max_mib = host.quotas.as_ref().map_or(0, |_| u32::try_from(promisable_mib).unwrap_or(u32::MAX));
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Ok(Self {
            repeats: semaphore(WAITING_REPEATS_MAX),
            request_bytes: semaphore(admission.max_request_bytes),
            result_bytes: Arc::default(),
            result_max_bytes: admission.max_request_bytes.saturating_add(admission.result_cache_bytes),
            places: semaphore(admission.max_concurrent + admission.max_queued),
            running: semaphore(admission.max_concurrent),
            disk_mib: semaphore(disk_max_mib as usize),
            disk_max_mib,
        })
    }

    /// Adds `bytes` to what one request holds.
    pub fn reserve_request(&self, held: &mut Option<OwnedSemaphorePermit>, bytes: usize) -> Result<(), ApiError> {
        let more = Arc::clone(&self.request_bytes).try_acquire_many_owned(bytes as u32);
        let more = more.map_err(|_| at_capacity("too many large dispatches are waiting"))?;
        match held {
            Some(held) => held.merge(more),
            None => *held = Some(more),
        }
        Ok(())
    }

    /// Counts a result for as long as anything holds it: the cache, or a caller who does not read.
    pub fn count_result(&self, json: Bytes) -> Bytes {
        let bytes = json.len();
        self.result_bytes.fetch_add(bytes, Ordering::Relaxed);
        holding(json, Counted { bytes, total: Arc::clone(&self.result_bytes) })
    }

    pub fn join_queue(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        if self.result_bytes.load(Ordering::Relaxed) > self.result_max_bytes {
            return Err(at_capacity("too many large results have not been read"));
        }
        Arc::clone(&self.places).try_acquire_owned().map_err(|_| at_capacity("the queue is full"))
    }

    pub fn wait_as_repeat(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        Arc::clone(&self.repeats).try_acquire_owned().map_err(|_| at_capacity("too many repeats are waiting"))
    }

    /// First come, first served. An operation whose quotas exceed the whole disk runs alone.
    pub async fn turn(&self, admitted: &Admitted) -> Turn {
        let writable_bytes = match admitted.kind.handler {
            Handler::ArtifactRead => 0,
            Handler::ArtifactWrite => 2 * READ_MAX_BYTES,
            Handler::ExecArgv | Handler::BrowserAction => admitted.limits.workspace_max_bytes,
        };
        let promised_mib = writable_bytes.div_ceil(1 << 20).min(self.disk_max_mib.into()) as u32;
        let disk = Arc::clone(&self.disk_mib).acquire_many_owned(promised_mib).await.ok();
        Turn { _held: [disk, Arc::clone(&self.running).acquire_owned().await.ok()] }
    }
}
