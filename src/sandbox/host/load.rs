//! The host's CPUs and memory, and how much of them the running operations want.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// After this long the first in line starts on busy CPUs, so that long operations cannot stop short ones.
const CPU_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// In thousandths of a CPU.
    pub cpu_millis: u64,
    pub memory_bytes: u64,
}

pub struct Load {
    pub supply: Demand,
    total: Mutex<Demand>,
    has_fallen: Notify,
    line: tokio::sync::Mutex<()>,
}

/// One operation's part of the load, until it is dropped.
pub struct Booking {
    pub load: Arc<Load>,
    demand: Mutex<Demand>,
}

/// What the host has, as far as the cgroups around `branch` allow.
pub fn supply(branch: Option<&Path>) -> std::io::Result<Demand> {
    let ceiling = |cgroup: &Path| std::fs::read_to_string(cgroup.join("memory.max")).ok()?.trim().parse().ok();
    let ceilings = branch.into_iter().flat_map(Path::ancestors).filter_map(ceiling);
    Ok(Demand {
        cpu_millis: std::thread::available_parallelism()?.get() as u64 * 1000,
        memory_bytes: ceilings.fold(nix::sys::sysinfo::sysinfo()?.ram_total(), u64::min),
    })
}

impl Load {
    pub fn new(supply: Demand) -> Arc<Self> {
        Arc::new(Self { supply, total: Mutex::default(), has_fallen: Notify::new(), line: Default::default() })
    }

    /// Waits, first come first served, until the host has room for `demand`. One that never fits runs alone.
    pub async fn admit(self: &Arc<Self>, demand: Demand) -> Booking {
        let _first = self.line.lock().await;
        let overbook_at = Instant::now() + CPU_PATIENCE;
        loop {
            let (total, may_overbook) = (*self.total.lock(), Instant::now() >= overbook_at);
            let fits = |total: u64, more: u64, supply: u64| total == 0 || total + more <= supply;
            if fits(total.memory_bytes, demand.memory_bytes, self.supply.memory_bytes)
                && (may_overbook || fits(total.cpu_millis, demand.cpu_millis, self.supply.cpu_millis))
            {
                let booking = Booking { load: Arc::clone(self), demand: Mutex::default() };
                booking.set(demand);
                return booking;
            } else if may_overbook {
                self.has_fallen.notified().await;
            } else {
                let _ = timeout_at(overbook_at, self.has_fallen.notified()).await;
            }
        }
    }

    /// Whether operations take CPU time from each other.
    pub fn is_overbooked(&self) -> bool {
        self.total.lock().cpu_millis > self.supply.cpu_millis
    }
}

impl Booking {
    pub fn set(&self, new: Demand) {
        let mut total = self.load.total.lock();
        let old = std::mem::replace(&mut *self.demand.lock(), new);
        total.cpu_millis = total.cpu_millis - old.cpu_millis + new.cpu_millis;
        total.memory_bytes = total.memory_bytes - old.memory_bytes + new.memory_bytes;
        if new.cpu_millis < old.cpu_millis || new.memory_bytes < old.memory_bytes {
            self.load.has_fallen.notify_one();
        }
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        self.set(Demand::default());
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn demand(cpu_millis: u64, memory_bytes: u64) -> Demand {
        Demand { cpu_millis, memory_bytes }
    }

    #[tokio::test]
    async fn one_that_only_waits_makes_room_for_the_next() {
        let load = Load::new(demand(2000, 100));
        let [first, _second] = [load.admit(demand(1000, 10)).await, load.admit(demand(1000, 10)).await];
        let mut third = Box::pin(load.admit(demand(1000, 10)));
        assert!((&mut third).now_or_never().is_none());
        first.set(demand(0, 1));
        let _third = third.now_or_never().expect("there is room");
        assert!(!load.is_overbooked());
    }

    #[tokio::test]
    async fn cpus_are_overbooked_in_the_end_and_memory_never() {
        let load = Load::new(demand(1000, 100));
        let [first, second] = [load.admit(demand(1000, 50)).await, load.admit(demand(1000, 50)).await];
        assert!(load.is_overbooked());
        let mut large = Box::pin(load.admit(demand(0, 500)));
        assert!(tokio::time::timeout(CPU_PATIENCE + Duration::from_millis(50), &mut large).await.is_err());
        drop((first, second));
        large.await;
    }
}
