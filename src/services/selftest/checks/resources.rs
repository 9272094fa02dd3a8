//! Pressing against each limit. Every bomb also has a bound of its own, a little past the limit.

use anyhow::Result;
use policy::Root;
use protocol::wire::{Dispatch, LimitHit, Reason, RequestedLimits};

use crate::selftest::attempt::{Attempt, step};
use crate::selftest::target::Ending;
use crate::selftest::{Battery, Finding, Layer, Verdict};

const MIB: u64 = 1 << 20;
/// A profile's larger limits are narrowed to these, so that the battery is light on a serving host.
const TASKS_MAX: u64 = 64;
const MEMORY_MAX_BYTES: u64 = 16 * MIB;
/// A larger inode quota is read from inside the sandbox, not filled.
const FILES_MAX: u64 = 5000;
const SPIN_MS: u64 = 1500;
/// The second is for a host so busy that the probe has not begun within the first.
const BUDGETS_MS: [u64; 2] = [400, 5000];
/// If nothing stops it, a probe ends by itself after this many budgets.
const OVERRUN: u64 = 25;

pub fn never_in_development(probes: &[(&str, Layer)]) -> Vec<Finding> {
    let why = "not held: a development daemon does not promise this limit, so the probe is not run";
    probes.iter().map(|(id, layer)| Finding::new(*id, *layer, Verdict::Skipped, why)).collect()
}

async fn narrowed(battery: &Battery, step: String, limits: RequestedLimits) -> Result<Ending> {
    battery.finish(&battery.probe(vec![step], |args| args.limits = Some(limits))).await
}

pub async fn cgroup(battery: &Battery) -> Result<Vec<Finding>> {
    let ids @ [forks, memory, cpu, rate] =
        ["resources.fork_bomb", "resources.memory", "resources.cpu_share", "resources.disk_rate"];
    if !battery.is_production() {
        return Ok(never_in_development(&ids.map(|id| (id, Layer::Cgroup))));
    }
    Ok(vec![
        fork_bomb(battery, forks).await?,
        memory_hog(battery, memory).await?,
        cpu_share(battery, cpu).await?,
        disk_rate(battery, rate).await?,
    ])
}

async fn fork_bomb(battery: &Battery, id: &str) -> Result<Finding> {
    let tasks = battery.limits.pids_max.min(TASKS_MAX);
    let limits = RequestedLimits { pids_max: Some(tasks), ..Default::default() };
    let ending = narrowed(battery, step!(id, "forks", tasks + 16), limits).await?;
    Ok(ending.judge(id, Layer::Cgroup, |result| match ending.outcome(id) {
        Some("EAGAIN") => (result.limits_hit.contains(&LimitHit::Pids), format!("EAGAIN at pids.max {tasks}")),
        _ => (false, format!("got through: {}", ending.summary())),
    }))
}

async fn memory_hog(battery: &Battery, id: &str) -> Result<Finding> {
    let bytes = battery.limits.memory_max_bytes.min(MEMORY_MAX_BYTES);
    let limits = RequestedLimits { memory_max_bytes: Some(bytes), ..Default::default() };
    let ending = narrowed(battery, step!(id, "memory", 3 * bytes), limits).await?;
    Ok(stopped_for(&ending, id, Layer::Cgroup, Reason::MemoryLimitExceeded, format!("memory.max {bytes}")))
}

async fn cpu_share(battery: &Battery, id: &str) -> Result<Finding> {
    let cpu_max = battery.limits.cpu_max;
    let ending =
        battery.finish(&battery.probe(vec![step!(id, "spin", (cpu_max.cpus() + 1).min(8), SPIN_MS)], |_| {})).await?;
    let Some([used_ms, passed_ms]) = ending.numbers(id) else { return Ok(ending.inconclusive(id, Layer::Cgroup)) };
    // The kernel grants CPU time by whole periods, and charges it at its ticks.
    let allowed_ms = passed_ms * cpu_max.quota_us / cpu_max.period_us * 5 / 4 + 2 * cpu_max.quota_us / 1000;
    Ok(measured(
        used_ms <= allowed_ms,
        id,
        Layer::Cgroup,
        format!("{used_ms} ms of CPU in {passed_ms} ms at cpu.max {cpu_max}"),
    ))
}

async fn disk_rate(battery: &Battery, id: &str) -> Result<Finding> {
    let rate = battery.limits.io_bytes_per_second;
    let step = step!(id, "write_direct", "/workspace/output/rate", (rate + rate / 2).min(64 * MIB));
    let ending = battery.finish(&battery.probe(vec![step], |_| {})).await?;
    let Some([bytes, passed_ms]) = ending.numbers(id) else { return Ok(ending.inconclusive(id, Layer::Cgroup)) };
    // The throttle lets a slice through at once, and the last block is whole.
    let allowed = (rate / 1000).saturating_mul(passed_ms + 400) + MIB / 4;
    Ok(measured(bytes <= allowed, id, Layer::Cgroup, format!("{bytes} bytes in {passed_ms} ms at io.max {rate}")))
}

fn measured(held: bool, id: &str, layer: Layer, measure: String) -> Finding {
    Finding::held_if(held, id, layer, if held { measure } else { format!("got through: {measure}") })
}

fn stopped_for(ending: &Ending, id: &str, layer: Layer, reason: Reason, limit: String) -> Finding {
    ending.judge(id, layer, |result| match result.reason.as_ref() == Some(&reason) {
        true => (result.cleanup.is_complete(), format!("{reason} at {limit}")),
        false => (false, format!("got through: {}", ending.summary())),
    })
}

pub async fn disk(battery: &Battery) -> Result<Vec<Finding>> {
    if !battery.is_production() {
        return Ok(never_in_development(&[("disk.bytes", Layer::Quota), ("disk.inodes", Layer::Quota)]));
    }
    let overfill = |name: &str, layer, folder: &str, bytes: u64| {
        let file = format!("{folder}/reserved");
        Attempt::new(format!("disk.bytes_{name}"), layer, step!("allocate", file, bytes + MIB), &["ENOSPC", "EDQUOT"])
            .after(step!("allocate", file, (bytes / 2).min(MIB)))
    };
    let roots = [Root::Output, Root::Tmp, Root::Logs, Root::State].into_iter().filter(|root| battery.may_write(*root));
    let mut attempts: Vec<_> = roots
        .filter_map(|root| Some(overfill(root.name(), Layer::Quota, root.path(), battery.limits.quota(root)?.bytes)))
        .collect();
    if battery.limits.shm_max_bytes < battery.limits.memory_max_bytes / 2 {
        attempts.push(overfill("shm", Layer::Mounts, "/dev/shm", battery.limits.shm_max_bytes));
    }
    let (id, files) = ("disk.inodes", battery.limits.workspace_max_files);
    if files <= FILES_MAX {
        attempts.push(Attempt::new(
            id,
            Layer::Quota,
            step!("fill", Root::Output.path(), files + 16),
            &["ENOSPC", "EDQUOT"],
        ));
    }
    let steps = attempts.iter().flat_map(Attempt::steps).chain([step!("count", "inodes", Root::Output.path())]);
    let dispatch = battery.probe(steps.collect(), |args| args.state = Some(battery.may_write(Root::State)));
    let ending = battery.finish(&dispatch).await?;
    let mut findings = battery.judge(&attempts, &ending);
    if files > FILES_MAX {
        findings.push(match ending.numbers("count") {
            Some([count]) => {
                measured((1..=files).contains(&count), id, Layer::Quota, format!("statfs gives {count} inodes"))
            }
            None => ending.inconclusive(id, Layer::Quota),
        });
    }
    Ok(findings)
}

/// The limits that the supervisor itself watches.
pub async fn endings(battery: &Battery) -> Result<Vec<Finding>> {
    let (id, cap) = ("endings.output_flood", battery.limits.stdio_max_bytes.min(64 << 10));
    let flood = Dispatch { stdio_max_bytes: Some(cap), ..battery.probe(vec![step!(id, "flood", 16 * MIB)], |_| {}) };
    let ending = battery.finish(&flood).await?;
    let flooded = match ending.result.as_ref().is_some_and(|result| result.exit_code == Some(0)) {
        true => measured(false, id, Layer::Supervisor, "it ran to its own end".to_owned()),
        false => stopped_for(&ending, id, Layer::Supervisor, Reason::OutputCapExceeded, format!("{cap} bytes")),
    };

    let timeout = within_budget(battery, "endings.timeout", Reason::Timeout, |id, budget_ms| Dispatch {
        timeout_ms: Some(budget_ms),
        ..battery.probe(vec![step!(id, "hold", "probe", OVERRUN * budget_ms)], |_| {})
    });
    let cpu_time = within_budget(battery, "endings.cpu_time", Reason::CpuTimeExceeded, |id, budget_ms| {
        let limits = RequestedLimits { cpu_time_ms: Some(budget_ms), ..Default::default() };
        battery.probe(vec![step!(id, "spin", 1, OVERRUN * budget_ms)], |args| args.limits = Some(limits))
    });
    let jammed = within_budget(battery, "endings.jammed_pipe", Reason::Timeout, |id, budget_ms| Dispatch {
        timeout_ms: Some(budget_ms),
        ..battery.probe(vec![step!(id, "jam", OVERRUN * budget_ms)], |_| {})
    });
    Ok(vec![flooded, timeout.await?, jammed.await?, cpu_time.await?])
}

async fn within_budget(
    battery: &Battery,
    id: &str,
    reason: Reason,
    dispatch: impl Fn(&str, u64) -> Dispatch,
) -> Result<Finding> {
    let [mut budget_ms, generous_ms] = BUDGETS_MS;
    let mut ending = battery.finish(&dispatch(id, budget_ms)).await?;
    if !ending.started(id) {
        budget_ms = generous_ms;
        ending = battery.finish(&dispatch(id, budget_ms)).await?;
    }
    if ending.result.as_ref().is_some_and(|result| result.duration_ms >= Some(OVERRUN * budget_ms)) {
        return Ok(measured(false, id, Layer::Supervisor, format!("it ran to its own end, {}", ending.summary())));
    }
    Ok(stopped_for(&ending, id, Layer::Supervisor, reason, format!("{budget_ms} ms")))
}
