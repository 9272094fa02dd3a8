//! Waiting for a turn at a service that has too many operations at once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use protocol::wire::{ApiError, ErrorCode, OpKey};
use tokio_util::sync::CancellationToken;

use super::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The dispatches of one client that may have to be sent again.
pub struct Turns {
    max_wait: Duration,
    /// A service that refuses an operation never looks for its cancel, so the wait must be ended here.
    cancels: Mutex<HashMap<OpKey, Weak<CancellationToken>>>,
}

pub struct Turn {
    cancel: Arc<CancellationToken>,
    began: Instant,
    max_wait: Duration,
    pause: Duration,
}

impl Turns {
    pub fn new(max_wait: Duration) -> Self {
        Self { max_wait, cancels: Mutex::default() }
    }

    pub fn join(&self, op: OpKey) -> Turn {
        let mut cancels = self.cancels.lock();
        cancels.retain(|_, cancel| cancel.strong_count() > 0);
        let cancel = cancels.get(&op).and_then(Weak::upgrade).unwrap_or_default();
        cancels.insert(op, Arc::downgrade(&cancel));
        Turn { cancel, ..self.anonymous() }
    }

    /// For a request that no cancel can name.
    pub fn anonymous(&self) -> Turn {
        Turn { cancel: Arc::default(), began: Instant::now(), max_wait: self.max_wait, pause: FIRST_PAUSE }
    }

    pub fn cancel(&self, op: &OpKey) {
        if let Some(cancel) = self.cancels.lock().get(op).and_then(Weak::upgrade) {
            cancel.cancel();
        }
    }
}

impl Turn {
    /// Returns when it is time to try again, or else gives back `refusal`.
    pub async fn wait(&mut self, refusal: Error) -> Result<(), Error> {
        let left = self.max_wait.saturating_sub(self.began.elapsed());
        if left.is_zero() || !matches!(refusal.code(), Some(ErrorCode::AtCapacity | ErrorCode::OrgLimit)) {
            return Err(refusal);
        }
        let pause = self.pause.mul_f64(0.5 + fastrand::f64() / 2.0).min(left);
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        let waited = self.cancel.run_until_cancelled(tokio::time::sleep(pause)).await;
        waited.ok_or_else(|| Error::Refused(ApiError::new(ErrorCode::Cancelled, "cancelled while it waited its turn")))
    }
}
