//! The host's CPUs and memory, and how much of them the running operations want.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// Once nothing has started for this long, the first in line starts on busy CPUs. When that one ends or only waits,
/// the next may follow at once, so that long operations cannot hold short ones up.
const CPU_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// In thousandths of a CPU.
    pub cpu_millis: u64,
    pub memory_bytes: u64,
}

pub struct Load {
    pub supply: Demand,
    booked: Mutex<Booked>,
    has_fallen: Notify,
    line: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy)]
struct Booked {
    total: Demand,
    overbook_at: Instant,
}

/// One operation's part of the load, until it is dropped.
pub struct Booking {
    pub load: Arc<Load>,
    demand: Mutex<Demand>,
    /// If it started on busy CPUs, the `overbook_at` that it set.
    overbooks_until: Option<Instant>,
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
        let booked = Mutex::new(Booked { total: Demand::default(), overbook_at: Instant::now() });
        Arc::new(Self { supply, booked, has_fallen: Notify::new(), line: Default::default() })
    }

    /// The memory to set aside for one that may grow to `limit_bytes`. It is never all, or on a small host a single
    /// sleeper would keep that one waiting, and with it the whole line.
    pub fn expected_bytes(&self, limit_bytes: u64) -> u64 {
        limit_bytes.min(self.supply.memory_bytes / 4 * 3)
    }

    /// Waits, first come first served, until the host has room for one with these limits.
    pub async fn admit(self: &Arc<Self>, limits: Demand) -> Booking {
        let demand = Demand { memory_bytes: self.expected_bytes(limits.memory_bytes), ..limits };
        let _first = self.line.lock().await;
        loop {
            let (Booked { total, overbook_at }, now) = (*self.booked.lock(), Instant::now());
            let has_memory = total.memory_bytes + demand.memory_bytes <= self.supply.memory_bytes;
            let has_cpu = total.cpu_millis + demand.cpu_millis <= self.supply.cpu_millis;
            if has_memory && (has_cpu || now >= overbook_at) {
                self.booked.lock().overbook_at = now + CPU_PATIENCE;
                let overbooks_until = (!has_cpu).then_some(now + CPU_PATIENCE);
                let booking = Booking { load: Arc::clone(self), demand: Mutex::default(), overbooks_until };
                booking.set(demand);
                return booking;
            } else if now >= overbook_at {
                self.has_fallen.notified().await;
            } else {
                let _ = timeout_at(overbook_at, self.has_fallen.notified()).await;
            }
        }
    }

    /// Whether operations take CPU time from each other.
    pub fn is_overbooked(&self) -> bool {
        self.booked.lock().total.cpu_millis > self.supply.cpu_millis
    }
}

impl Booking {
    pub fn set(&self, new: Demand) {
        let Booked { total, overbook_at } = &mut *self.load.booked.lock();
        let old = std::mem::replace(&mut *self.demand.lock(), new);
        total.cpu_millis = total.cpu_millis - old.cpu_millis + new.cpu_millis;
        total.memory_bytes = total.memory_bytes - old.memory_bytes + new.memory_bytes;
        if new.cpu_millis == 0 && self.overbooks_until == Some(*overbook_at) {
            *overbook_at = Instant::now();
        }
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
    async fn short_ones_pass_a_long_one_without_a_pause_each() {
        let load = Load::new(demand(1000, 100));
        let _long = load.admit(demand(1000, 10)).await;
        let mut short = load.admit(demand(1000, 10)).await;
        for _ in 0..3 {
            drop(short);
            short = load.admit(demand(1000, 10)).now_or_never().expect("it takes the last one's place");
        }
    }

    #[tokio::test]
    async fn a_limit_above_the_hosts_memory_waits_for_no_sleeper_and_stops_no_small_one() {
        let load = Load::new(demand(4000, 100));
        let admit = |memory_bytes| load.admit(demand(1000, memory_bytes)).now_or_never();
        let admitted = [1, 500, 500, 20].map(admit);
        assert_eq!(admitted.each_ref().map(Option::is_some), [true, true, false, true]);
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
