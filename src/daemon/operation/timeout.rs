//! Says where the time of an operation that timed out went, and so what to change.

use std::time::Duration;

use policy::limits::ProfileLimits;
use sandbox::host::cgroup::Totals;

/// A cause is named once it has taken this part of the time.
const NAMED_FROM: f64 = 0.25;

pub fn explain(limits: &ProfileLimits, asked_ms: Option<u64>, used: Option<Totals>, starved: Duration) -> String {
    let (limit, used) = (Duration::from_millis(limits.timeout_ms), used.unwrap_or_default());
    let (rate, calls) = (limits.io_bytes_per_second, limits.io_ops_per_second);
    let moved_bytes = used.read_bytes.max(used.written_bytes);
    let causes = [
        (
            moved_bytes as f64 / rate as f64,
            format!(
                "it moved {} MiB at the profile's disk rate of {} KiB/s; use a profile with a higher ioBytesPerSecond",
                moved_bytes >> 20,
                rate >> 10
            ),
        ),
        (
            used.io_calls as f64 / calls as f64,
            format!(
                "it made {} disk requests at the profile's {calls} a second; use a profile with a higher ioOpsPerSecond",
                used.io_calls
            ),
        ),
        (
            used.throttled.as_secs_f64(),
            format!(
                "it was throttled to the profile's {} CPUs; use a profile with a higher cpuMax",
                limits.cpu_max.millis() as f64 / 1000.0
            ),
        ),
        (
            starved.as_secs_f64(),
            format!("it waited about {} ms for CPUs that other work on the host held; try again", starved.as_millis()),
        ),
    ];
    let main = causes.into_iter().max_by(|one, other| one.0.total_cmp(&other.0));
    let cause = main.filter(|(seconds, _)| *seconds >= limit.as_secs_f64() * NAMED_FROM);
    let advice = match asked_ms.filter(|asked| *asked > limits.timeout_ms) {
        Some(asked) => {
            format!("use a profile with a longer time limit: this one lowered the {asked} ms that were asked for")
        }
        None => "raise timeoutMs, up to the profile's".to_owned(),
    };
    let cause = cause.map(|(_, cause)| format!("{cause}, or ")).unwrap_or_default();
    format!("it ran for {} ms; {cause}{advice}", limits.timeout_ms)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_cause_is_named_and_a_small_one_is_not() {
        let limits = ProfileLimits { timeout_ms: 30_000, ..ProfileLimits::default() };
        let said = |asked, used| explain(&limits, asked, Some(used), Duration::ZERO);
        let throttled = |seconds| Totals { throttled: Duration::from_secs(seconds), ..Totals::default() };
        assert_eq!(said(None, throttled(1)), "it ran for 30000 ms; raise timeoutMs, up to the profile's");
        assert!(said(None, throttled(15)).contains("throttled to the profile's 0.5 CPUs"));
        assert!(said(None, Totals { read_bytes: 290 << 20, ..throttled(15) }).contains("moved 290 MiB"));
        assert!(said(None, Totals { io_calls: 29_000, ..throttled(0) }).contains("ioOpsPerSecond"));
        assert!(said(Some(3_600_000), throttled(0)).contains("lowered the 3600000 ms"));
    }
}
