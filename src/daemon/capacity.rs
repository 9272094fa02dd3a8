//! The bounds on what is admitted: memory for requests and results, the queue, running operations and their load.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use config::Config;
use policy::admission::Admitted;
use policy::manifest::Handler;
use protocol::wire::{ApiError, ErrorCode, MEMORY_MIN_BYTES};
use sandbox::host::load::{Booking, Demand, Load};
use server::holding;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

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
    load: Arc<Load>,
}

/// The right to run.
pub struct Turn {
    _held: Option<OwnedSemaphorePermit>,
    pub booking: Arc<Booking>,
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
    pub fn new(config: &Config, supply: Demand) -> Self {
        let admission = &config.admission;
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Self {
            repeats: semaphore(WAITING_REPEATS_MAX),
            request_bytes: semaphore(admission.max_request_bytes),
            result_bytes: Arc::default(),
            result_max_bytes: admission.max_request_bytes.saturating_add(admission.result_cache_bytes),
            places: semaphore(admission.max_concurrent + admission.max_queued),
            running: semaphore(admission.max_concurrent),
            load: Load::new(supply),
        }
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

    pub fn check_room_for_results(&self) -> Result<(), ApiError> {
        if self.result_bytes.load(Ordering::Relaxed) > self.result_max_bytes {
            return Err(at_capacity("too many large results have not been read"));
        }
        Ok(())
    }

    pub fn join_queue(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        self.check_room_for_results()?;
        Arc::clone(&self.places).try_acquire_owned().map_err(|_| at_capacity("the queue is full"))
    }

    pub fn wait_as_repeat(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        Arc::clone(&self.repeats).try_acquire_owned().map_err(|_| at_capacity("too many repeats are waiting"))
    }

    /// First come, first served. Until it has been looked at, an operation is taken to be one busy, growing thread.
    /// A live sandbox opens empty.
    pub async fn turn(&self, Admitted { limits, kind, .. }: &Admitted) -> Turn {
        let _held = Arc::clone(&self.running).acquire_owned().await.ok();
        let memory_bytes =
            if kind.handler == Handler::OpenSandbox { MEMORY_MIN_BYTES } else { limits.memory_max_bytes };
        let demand = Demand { cpu_millis: limits.cpu_max.millis().min(1000), memory_bytes };
        Turn { _held, booking: Arc::new(self.load.admit(demand).await) }
    }
}
