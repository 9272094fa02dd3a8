//! Operations that want one run's state wait for it in the order of their arrival.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use protocol::wire::RunKey;
use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub struct StateLines(parking_lot::Mutex<HashMap<RunKey, Weak<Mutex<()>>>>);

impl StateLines {
    pub async fn turn(&self, run: &RunKey) -> OwnedMutexGuard<()> {
        let line = {
            let mut lines = self.0.lock();
            lines.retain(|_, line| line.strong_count() > 0);
            let line = lines.get(run).and_then(Weak::upgrade).unwrap_or_default();
            lines.insert(run.clone(), Arc::downgrade(&line));
            line
        };
        line.lock_owned().await
    }
}
