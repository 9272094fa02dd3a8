//! Looks at a running sandbox now and then, for all that the kernel keeps no total of.

use std::time::{Duration, Instant};

use policy::limits::ProfileLimits;

use super::Meter;
use super::census::Census;
use crate::host::brake::Brake;
use crate::host::load::{Booking, Demand};
use crate::resources::Resources;

/// An operation that ends sooner is never looked at.
const PERIOD_MIN: Duration = Duration::from_millis(10);
const BUSY_PERIOD_MAX: Duration = Duration::from_millis(50);
const IDLE_PERIOD_MAX: Duration = Duration::from_millis(250);
/// Looking at very many processes must not take much of a CPU.
const REST_PER_LOOK: u32 = 20;
const REST_MAX: Duration = Duration::from_secs(1);
/// While its memory has grown this recently, a busy program is expected to take all that it may.
const GROWTH_MEMORY: Duration = Duration::from_secs(1);
/// Growth that is worth a look out of turn, since a kill for memory leaves no account of its processes.
const GROWTH_STEP_BYTES: u64 = 1 << 20;
/// Within what a gateway waits past a deadline.
const CREDIT_MAX: Duration = Duration::from_secs(600);

/// What a running operation has used so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub cpu_time: Duration,
    pub memory_bytes: u64,
}

/// What the looks added up to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sampled {
    pub memory_peak_bytes: u64,
    pub max_rss_bytes: u64,
    /// The time that other operations took from it, which its deadline does not count.
    pub credit: Duration,
    /// The time that anything else on the host took from it.
    pub starved: Duration,
}

pub struct Monitor {
    pub meter: Meter,
    /// Like the other times here, it counts from GO.
    pub due: Duration,
    last: (Duration, Reading),
    grew_at: Duration,
    pace: Pace,
    pub sampled: Sampled,
}

/// `cpu.max` gives time in bursts. The pause after one is the sandbox's own doing, and no loss.
#[derive(Default)]
struct Pace {
    ahead: Duration,
}

impl Pace {
    /// The part of `window` that was lost by one that `used` this much CPU time. Rates are in thousandths of a CPU.
    fn lost(&mut self, window: Duration, used: Duration, wanted: u64, ceiling: u64) -> Duration {
        let (had, worth) = (self.ahead + used, |rate: u64| window * rate as u32 / 1000);
        self.ahead = had.saturating_sub(worth(ceiling));
        worth(wanted).saturating_sub(had) * 1000 / wanted.max(1) as u32
    }
}

impl Monitor {
    pub fn new(meter: Meter) -> Self {
        let (last, grew_at, pace, sampled) = Default::default();
        Self { meter, due: PERIOD_MIN, last, grew_at, pace, sampled }
    }

    /// After a rest, which must not count as time that the sandbox lost.
    pub fn resume(&mut self, now: Duration, due: Duration) {
        (self.last.0, self.due) = (now, due);
    }

    /// For a sandbox at its `memory.high`, where its files can keep it for good. Says whether to look at it now.
    pub fn follow_brake(&self, resources: &mut Resources) -> std::io::Result<bool> {
        let memory = resources.brake.as_mut().map(Brake::follow).transpose()?;
        Ok(memory.is_some_and(|memory| memory.own_bytes > self.sampled.memory_peak_bytes + GROWTH_STEP_BYTES))
    }

    pub fn look(
        &mut self,
        resources: &mut Resources,
        limits: &ProfileLimits,
        booking: &Booking,
        now: Duration,
    ) -> anyhow::Result<Reading> {
        let (began, load) = (Instant::now(), &booking.load);
        let ceiling = resources.cgroup.as_ref().map_or(u64::MAX, |_| limits.cpu_max.millis());
        let ceiling = ceiling.min(load.supply.cpu_millis);
        // A sandbox that has just died has no `/proc`, and the gate is about to say so.
        let census = Census::take(&self.meter.view, ceiling.div_ceil(1000)).unwrap_or_default();
        let memory = resources.brake.as_mut().map(Brake::follow).transpose()?;
        resources.host.quotas.iter().for_each(|quotas| quotas.warnings.catch_up());
        let reading = Reading {
            cpu_time: self.meter.cpu_time_given(|| Ok(census))?,
            memory_bytes: memory.map_or(census.anonymous_bytes, |memory| memory.own_bytes),
        };

        let (then, before) = std::mem::replace(&mut self.last, (now, reading));
        let window = (now - then).max(Duration::from_micros(1));
        let used = reading.cpu_time.saturating_sub(before.cpu_time);
        let got = (used.div_duration_f64(window) * 1000.0) as u64;
        let wanted = got.max(census.runnable * 1000).min(ceiling);
        if reading.memory_bytes > self.sampled.memory_peak_bytes {
            (self.sampled.memory_peak_bytes, self.grew_at) = (reading.memory_bytes, now);
        }
        self.sampled.max_rss_bytes = self.sampled.max_rss_bytes.max(census.account.max_rss_bytes);
        let is_busy = census.runnable > 0;
        let is_growing = is_busy && now - self.grew_at < GROWTH_MEMORY;
        let expected_bytes = if is_growing { load.expected_bytes(limits.memory_max_bytes) } else { 0 };
        booking.set(Demand { cpu_millis: wanted, memory_bytes: reading.memory_bytes.max(expected_bytes) });

        let lost = self.pace.lost(window, used, wanted, ceiling);
        if load.is_overbooked() {
            self.sampled.credit = CREDIT_MAX.min(self.sampled.credit + lost);
        } else {
            self.sampled.starved += lost;
        }
        let period = (now / 4).clamp(PERIOD_MIN, if is_busy { BUSY_PERIOD_MAX } else { IDLE_PERIOD_MAX });
        self.due = now + period.max(REST_MAX.min(began.elapsed() * REST_PER_LOOK));
        Ok(reading)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_own_throttling_is_no_loss_and_a_neighbours_load_is() {
        let lost_ms = |used_ms: [u64; 4]| {
            let mut pace = Pace::default();
            let lost = used_ms.map(|used| pace.lost(Duration::from_millis(50), Duration::from_millis(used), 500, 500));
            lost.iter().sum::<Duration>().as_millis()
        };
        assert_eq!([[50, 0, 50, 0], [25; 4], [50, 0, 0, 0], [5; 4]].map(lost_ms), [0, 0, 100, 160]);
    }
}
