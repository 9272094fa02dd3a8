//! Looks at a running sandbox now and then, for all that the kernel keeps no total of.

use std::time::{Duration, Instant};

use super::Meter;
use super::census::Census;
use crate::host::load::{Booking, Demand};
use crate::resources::Resources;
use policy::limits::ProfileLimits;

/// An operation that ends sooner is never looked at.
const PERIOD_MIN: Duration = Duration::from_millis(10);
const BUSY_PERIOD_MAX: Duration = Duration::from_millis(50);
const IDLE_PERIOD_MAX: Duration = Duration::from_millis(250);
/// Looking at very many processes must not take much of a CPU.
const REST_PER_LOOK: u32 = 20;
const REST_MAX: Duration = Duration::from_secs(1);
/// While its memory has grown this recently, a busy program is expected to take all that it may.
const GROWTH_MEMORY: Duration = Duration::from_secs(1);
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
    pub sampled: Sampled,
}

impl Monitor {
    pub fn new(meter: Meter) -> Self {
        Self { meter, due: PERIOD_MIN, last: Default::default(), grew_at: Duration::ZERO, sampled: Sampled::default() }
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
        let memory = resources.cgroup.as_ref().map(|cgroup| cgroup.memory()).transpose()?;
        if let Some((brake, memory)) = resources.brake.as_mut().zip(memory) {
            brake.acknowledge()?;
            brake.adjust(memory.pinned_bytes)?;
        }
        resources.host.quotas.iter().for_each(|quotas| quotas.warnings.catch_up());
        let reading = Reading {
            cpu_time: self.meter.cpu_time_given(|| Ok(census))?,
            memory_bytes: memory.map_or(census.anonymous_bytes, |memory| memory.own_bytes),
        };

        let (then, before) = std::mem::replace(&mut self.last, (now, reading));
        let window = (now - then).max(Duration::from_micros(1));
        let got = (reading.cpu_time.saturating_sub(before.cpu_time).div_duration_f64(window) * 1000.0) as u64;
        let wanted = got.max(census.runnable * 1000).min(ceiling);
        if reading.memory_bytes > self.sampled.memory_peak_bytes {
            (self.sampled.memory_peak_bytes, self.grew_at) = (reading.memory_bytes, now);
        }
        self.sampled.max_rss_bytes = self.sampled.max_rss_bytes.max(census.account.max_rss_bytes);
        let is_busy = census.runnable > 0;
        let is_growing = is_busy && now - self.grew_at < GROWTH_MEMORY;
        let memory_bytes = if is_growing { limits.memory_max_bytes } else { reading.memory_bytes };
        booking.set(Demand { cpu_millis: wanted, memory_bytes });

        let lost = window.mul_f64(wanted.saturating_sub(got) as f64 / wanted.max(1) as f64);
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
