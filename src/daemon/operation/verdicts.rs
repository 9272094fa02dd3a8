//! From how a sandbox ended, and from the kernel's counters, to a status. Never from the program's output.

use disk::Exhausted;
use nix::errno::Errno;
use policy::Root;
use policy::admission::Verdict;
use policy::limits::ProfileLimits;
use policy::manifest::Handler;
use protocol::wire::{LimitHit, OnOutputCap, Reason};
use sandbox::command::End;
use sandbox::command::Overdue;
use sandbox::gate::{Exit, Stage};
use sandbox::host::cgroup::OutOfMemory;
use sandbox::host::is_disk_full;
use sandbox::usage::Spent;
use store::StoreError;

use super::Job;
use super::timeout;
use crate::evidence::Outcome;

/// What the kernel and the drain counted.
pub struct Counters {
    pub spent: Spent,
    /// The roots that the disk could not give their whole quota.
    pub rationed_roots: Vec<Root>,
    pub is_over_cap: bool,
    pub is_file_cut: bool,
}

/// A failure of the host's. Its cause may name host paths, so it goes to the log and not to the caller.
pub fn of_error(error: &anyhow::Error, otherwise: Reason) -> Verdict {
    if let Some(verdict) = error.downcast_ref::<Verdict>() {
        return verdict.clone();
    }
    match error.downcast_ref::<StoreError>() {
        Some(StoreError::NotFound(message)) => return Verdict::new(Reason::ArtifactNotFound, message),
        Some(StoreError::Full(message)) => return Verdict::new(Reason::StoreFull, message),
        Some(StoreError::Clash(message) | StoreError::Busy(message)) => {
            return Verdict::new(Reason::HandlerFailed, message);
        }
        _ => tracing::error!(error = format!("{error:#}"), reason = %otherwise, "an operation failed"),
    }
    match otherwise {
        _ if is_disk_full(error) => Verdict::new(
            Reason::StoreFull,
            "the host's data disk is full; enlarge it, or delete runs, which `sandbox-supervisor runs` lists",
        ),
        Reason::SandboxSetupFailed => {
            Verdict::new(otherwise, "the host could not build the sandbox; the supervisor's log and `health` say why")
        }
        _ => Verdict::new(otherwise, "the supervisor could not finish the operation; its log says why"),
    }
}

pub fn judge(job: &Job, end: End, counters: &Counters, outcome: &mut Outcome) {
    let spawns = job.admitted.kind.handler.spawns();
    let killed_for_memory = counters.spent.extremes.and_then(|extremes| extremes.killed_for_memory);
    // A live sandbox outlasts the limits that its commands reach.
    let has_outlasted = job.admitted.kind.handler == Handler::OpenSandbox && !matches!(end, End::Vanished);
    let ended_well = has_outlasted || matches!(end, End::Exited(Exit::Code(0)));
    match end {
        End::Exited(Exit::Code(code)) if spawns => outcome.exit_code = Some(code),
        End::Exited(Exit::Signal(signal)) => outcome.signal = Some(signal),
        End::Exited(_) | End::Failed { .. } | End::Closed(_) => {}
        _ => outcome.signal = spawns.then_some(libc::SIGKILL),
    }
    let is_out_of_cpu = matches!(end, End::Overdue(Overdue::CpuTime));
    match end {
        End::Failed { stage, errno, interpreter } => outcome.note(of_failure(job, stage, errno, interpreter)),
        End::Vanished if killed_for_memory.is_none() => {
            outcome.note(Verdict::new(Reason::HandlerFailed, "the sandbox's first process died before it reported"));
        }
        End::Overdue(Overdue::Deadline) => {
            let asked_ms = job.submitted.dispatch.timeout_ms;
            let message =
                timeout::explain(&job.admitted.limits, asked_ms, counters.spent.totals, counters.spent.sampled.starved);
            outcome.note(Verdict::new(Reason::Timeout, message));
        }
        End::Broken(error) => outcome.note(of_error(&error, Reason::HandlerFailed)),
        _ => {}
    }
    if killed_for_memory == Some(OutOfMemory::Shared) && !has_outlasted {
        outcome.note(of_host_memory());
    }
    if killed_for_memory == Some(OutOfMemory::Own) {
        outcome.limits_hit.insert(LimitHit::Memory);
        (!has_outlasted).then(|| outcome.note(of_memory(&job.admitted.limits)));
    }
    judge_limits(job, counters, is_out_of_cpu, ended_well, outcome);
}

fn judge_limits(job: &Job, counters: &Counters, is_out_of_cpu: bool, ended_well: bool, outcome: &mut Outcome) {
    let (limits, Spent { usage, extremes, .. }) = (&job.admitted.limits, &counters.spent);
    let cpu_time_ms = (usage.cpu_user_us + usage.cpu_system_us) / 1000;
    let on_cap = job.submitted.dispatch.operation.exec().and_then(|args| args.on_output_cap).unwrap_or_default();
    let mut hit = |limit: LimitHit, is_fatal: bool, reason: Reason, message: String| {
        let root = match limit {
            LimitHit::Stdio if on_cap == OnOutputCap::Store => Some(Root::Output),
            // The overflow filled it, and that verdict names the quota.
            LimitHit::Output if on_cap == OnOutputCap::Store && counters.is_over_cap => return,
            LimitHit::Output => Some(Root::Output),
            LimitHit::Logs => Some(Root::Logs),
            LimitHit::State => Some(Root::State),
            LimitHit::Workspace => Some(Root::Tmp),
            _ => None,
        };
        outcome.limits_hit.insert(limit);
        if is_fatal {
            let rationed = root.filter(|root| counters.rationed_roots.contains(root));
            outcome.note(rationed.map_or(Verdict::new(reason, message), of_ration));
        }
    };
    if let Some(limit) = limits.cpu_time_ms.filter(|limit| is_out_of_cpu || cpu_time_ms > *limit) {
        hit(
            LimitHit::CpuTime,
            true,
            Reason::CpuTimeExceeded,
            format!("it used its {limit} ms of CPU time; raise cpuTimeMs"),
        );
    }
    let kills = on_cap != OnOutputCap::Truncate;
    if counters.is_over_cap {
        let message = match on_cap {
            OnOutputCap::Store => "its output and its files passed the output quota; print less, or raise the profile's workspaceOutputMaxBytes".to_owned(),
            _ => format!(
                "it wrote more than {} bytes of output; use onOutputCap \"truncate\", stdoutTo, or streaming",
                limits.stdio_max_bytes
            ),
        };
        hit(LimitHit::Stdio, kills, Reason::OutputCapExceeded, message);
    }
    if extremes.is_some_and(|extremes| extremes.fork_refused) {
        let Verdict { reason, message } = of_pids(limits);
        hit(LimitHit::Pids, !ended_well, reason, message);
    }
    if counters.is_file_cut {
        let message = "stdoutTo and stderrTo passed the output quota; raise workspaceOutputMaxBytes".to_owned();
        hit(LimitHit::Output, kills, Reason::WorkspaceQuotaExceeded, message);
    }
    if counters.spent.is_shm_full {
        let message = "/dev/shm is full; raise the profile's shmMaxBytes".to_owned();
        hit(LimitHit::Shm, !ended_well, Reason::WorkspaceQuotaExceeded, message);
    }
    for (root, exhausted) in &counters.spent.full_roots {
        let (limit, Verdict { reason, message }) = of_quota(*root, *exhausted);
        hit(limit, !ended_well, reason, message);
    }
}

pub fn of_memory(limits: &ProfileLimits) -> Verdict {
    let message = format!("it needed more than {} MiB of memory; raise memoryMaxBytes", limits.memory_max_bytes >> 20);
    Verdict::new(Reason::MemoryLimitExceeded, message)
}

pub fn of_host_memory() -> Verdict {
    let message = "the host ran out of memory and killed it, although it kept to its own limit; send the work again under a new id";
    Verdict::new(Reason::HostOutOfMemory, message)
}

pub fn of_pids(limits: &ProfileLimits) -> Verdict {
    let message = format!("it needed more than {} processes and threads; raise pidsMax", limits.pids_max);
    Verdict::new(Reason::PidsLimitExceeded, message)
}

pub fn of_quota(root: Root, exhausted: Exhausted) -> (LimitHit, Verdict) {
    let (limit, bytes_key, files_key) = match root {
        Root::Output => (LimitHit::Output, "workspaceOutputMaxBytes", "workspaceMaxFiles"),
        Root::Logs => (LimitHit::Logs, "workspaceLogsMaxBytes", "workspaceMaxFiles"),
        Root::State => (LimitHit::State, "stateMaxBytes", "stateMaxFiles"),
        Root::Tmp | Root::Input => (LimitHit::Workspace, "workspaceMaxBytes", "workspaceMaxFiles"),
    };
    let key = if exhausted == Exhausted::Files { files_key } else { bytes_key };
    (limit, Verdict::new(Reason::WorkspaceQuotaExceeded, format!("{} is full; raise the profile's {key}", root.path())))
}

fn of_ration(root: Root) -> Verdict {
    let message = format!(
        "{} could not have its whole quota: the org's share of the host's data disk is full or taken by running \
         operations; run fewer at once, or delete runs, which `sandbox-supervisor runs` lists",
        root.path()
    );
    Verdict::new(Reason::StoreFull, message)
}

fn of_failure(job: &Job, stage: Stage, errno: Errno, interpreter: Option<String>) -> Verdict {
    let named = job.submitted.dispatch.operation.exec().map(|args| args.argv[0].chars().take(256).collect::<String>());
    let program = job.admitted.program.as_ref().map(ToString::to_string).or(named).unwrap_or_default();
    let (reason, message) = match (stage, errno, interpreter) {
        (Stage::Exec, Errno::EACCES, Some(line)) => (
            Reason::ExecutableNotAllowed,
            format!(
                "{program} is a script for {line:?}; add that interpreter to allowedExecutables, and make the script executable"
            ),
        ),
        (Stage::Exec, Errno::EACCES, _) => {
            (Reason::ExecutableNotAllowed, format!("{program} is not executable; store it with ?executable=true"))
        }
        (Stage::Exec, Errno::ENOENT, Some(line)) => {
            (Reason::ExecutableNotFound, format!("{program} is a script for {line:?}, which is not in the runtime"))
        }
        (Stage::Exec, Errno::ENOENT, None) if job.admitted.program.is_none() => {
            (Reason::ExecutableNotFound, format!("the sandbox has no program {program:?}, or lacks its loader"))
        }
        (Stage::Exec, Errno::ENOENT, None) => {
            (Reason::ExecutableNotFound, format!("{program} needs a loader that is not in the runtime"))
        }
        (Stage::Exec, ..) => (Reason::HandlerFailed, format!("cannot start {program}: {}", errno.desc())),
        (Stage::Cwd, ..) => (Reason::HandlerFailed, format!("cannot enter or make args.cwd: {}", errno.desc())),
        (Stage::File, Errno::ENOSPC | Errno::EDQUOT, _) => (
            Reason::WorkspaceQuotaExceeded,
            "the file does not fit; raise the profile's workspaceOutputMaxBytes".to_owned(),
        ),
        (Stage::File, ..) => (Reason::HandlerFailed, format!("cannot copy the file: {}", errno.desc())),
        (Stage::Landlock | Stage::Request | Stage::Spawn, ..) => {
            (Reason::SandboxSetupFailed, format!("the sandbox failed at {stage:?}: {}", errno.desc()))
        }
    };
    Verdict::new(reason, message)
}
