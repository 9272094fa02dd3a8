//! All that depends on the request, applied at the gate, and then GO.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant, SystemTime};

use anyhow::ensure;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;

use super::allotment::Allotment;
use super::confine::{Allowlist, Rules};
use super::handlers::Work;
use super::hits::QuotaWatch;
use super::launch::Waiting;
use super::monitor::Monitor;
use super::operation::{Job, Services};
use super::output::Forward;
use super::pipes::Pipes;
use super::resources::Resources;
use super::state;
use super::stdin::{self, Feed};
use super::watch::Running;
use crate::controls::{self, Layer, Step, checkpoint};
use crate::evidence::Launched;
use crate::host::cgroup::CgroupLimits;
use crate::host::quota::Record;
use crate::plan::environment;
use crate::policy::Root;
use crate::policy::admission::Verdict;
use crate::policy::limits::{ProfileLimits, Quota};
use crate::wire::{Digest, Landlock, Limits, Network, Operation, Reason, unescape_name};

/// An error may be a `Verdict` or a `StoreError`. After one, no payload has run.
pub fn go<'a>(
    services: &Services,
    job: &'a Job,
    forward: Option<Box<dyn Forward>>,
    resources: &mut Resources,
    mut waiting: Waiting,
    state: Option<BorrowedFd<'_>>,
) -> anyhow::Result<Running<'a>> {
    let (dispatch, admitted, host) = (&job.submitted.dispatch, &job.admitted, &services.builder.host);
    let blueprint = waiting.blueprint.clone();
    let (profile, runtime) = (&blueprint.profile, &host.runtimes[&blueprint.profile.runtime]);
    let size = host.machines.size(&admitted.limits);
    resources.machine.iter_mut().try_for_each(|machine| machine.show(size))?;
    let mut environment = environment::generate(&runtime.runtime, profile, size, state.is_some());
    if controls::without(Layer::Environment) {
        environment.extend(std::env::vars());
    }
    let (inputs, outputs) = (resources.workspace.root(Root::Input)?, resources.workspace.root(Root::Output)?);
    let mut work = Work::new(dispatch, admitted, &services.store, outputs, environment, forward)?;
    work.go.resident_bytes = size.resident_bytes();

    let args = dispatch.operation.exec();
    let open_stdin = |input| stdin::open_stored(&services.store, &dispatch.key(), input, inputs, &waiting.view);
    let (stdin_file, stdin_artifact) =
        args.and_then(|args| args.stdin_from.as_ref()).map(open_stdin).transpose()?.unzip();
    let mut shown = if work.inputs.is_empty() {
        Vec::new()
    } else {
        services.store.link_inputs(&dispatch.key(), &work.inputs, inputs, resources.uid)?
    };
    let input_bytes = match &dispatch.operation {
        Operation::ArtifactRead(args) => {
            Some(fstatat(inputs, &*unescape_name(args.path.as_str()), AtFlags::AT_SYMLINK_NOFOLLOW)?.st_size as u64)
        }
        _ => None,
    };
    shown.extend(stdin_artifact);
    shown.sort();
    shown.dedup();
    state.map_or(Ok(()), |folder| state::attach(&mut waiting, folder))?;
    checkpoint(Step::Inputs)?;

    if let Some(program) = &admitted.program {
        let approved = &host.approved[&admitted.kind.profile];
        let allowlist =
            Allowlist { listed: &dispatch.allowed_executables, program, admitted, profile, approved, runtime };
        allowlist.apply(&waiting.view, waiting.rules.as_mut())?;
    }
    if args.and_then(|args| args.limits?.stack_bytes).is_some() {
        waiting.gate.limit_stack(admitted.limits.stack_bytes)?;
        let [_, hard] = waiting.view.limit("Max stack size")?;
        ensure!(hard == admitted.limits.stack_bytes, "the stack limit can be raised to {hard}");
    }
    let limits = narrow_and_read_limits(resources, &waiting, &admitted.limits, state)?;
    let quota_watch = QuotaWatch::begin(resources, state)?;
    if admitted.kind.handler.spawns() {
        let allot = |(root, project)| Some(Allotment::new(root, project, admitted.limits.quota(root)?));
        let roots = quota_watch.projects().filter_map(allot).collect();
        resources.ration = services.rations.enter(&dispatch.org_id, &job.control, roots);
    }
    if dispatch.network == Network::ProxyOnly {
        let narrowed = args.and_then(|args| args.egress.as_deref());
        let link = services.network.connect(waiting.view.namespace("net")?.as_fd(), profile, narrowed);
        let link = link.map_err(|why| Verdict::new(Reason::ProxyOnlyUnavailable, why.to_string()))?;
        environment::extend(&mut work.go.environment, resources.link.insert(link).environment());
        checkpoint(Step::Link)?;
    }

    let ruleset = waiting.rules.take().map(Rules::finish).transpose()?;
    let Pipes { stdin, output: pipes, theirs: [first, second, third] } = waiting.pipes;
    let stdin = Feed::new(stdin, work.stdin);
    let third = if args.is_some_and(|args| args.merge_streams == Some(true)) { second.try_clone()? } else { third };
    job.control.interruption().map_or(Ok(()), |interruption| Err(Verdict::from(interruption)))?;
    checkpoint(Step::Go)?;
    if controls::without(Layer::Shell) {
        waiting.gate.expose_shell()?;
    }
    let (at, started) = (SystemTime::now(), Instant::now());
    waiting.gate.go(&work.go, [stdin_file.unwrap_or(first), second, third], ruleset)?;

    // The payload is starting, and these need not delay it.
    let launched = Launched {
        profile_hash: blueprint.plan.profile_hash(
            dispatch.network,
            &admitted.limits,
            state.is_some(),
            admitted.allows_all,
        ),
        seccomp_hash: blueprint.filter.hash.clone(),
        inputs_hash: Digest::of_json(&shown),
        network: if resources.link.is_some() { Network::ProxyOnly } else { Network::Off },
        proxy: resources.link.as_ref().map(|link| link.evidence()),
        limits,
        landlock: landlock(host.landlock_abi, waiting.confined && !admitted.kind.handler.spawns()),
        observed: waiting.observed,
        at,
        duration: Duration::ZERO,
    };
    let Waiting { gate, view, baseline, .. } = waiting;
    Ok(Running {
        monitor: Monitor::new(baseline.meter(resources, &view)),
        quota_watch,
        gate,
        view,
        baseline,
        pipes: pipes.map(Some),
        stdin,
        output: work.output,
        launched,
        started,
        input_bytes,
        outlived: None,
    })
}

/// Where a payload is spawned, `rulesetApplied` waits for its own layer to be attested.
fn landlock(abi: Option<u32>, ruleset_applied: bool) -> Landlock {
    let reason = abi.is_none().then(|| "kernel_unsupported".to_owned());
    Landlock { available: abi.is_some(), enabled: abi.is_some(), abi, ruleset_applied, reason }
}

/// Returns the limits as the kernel reports them now, however long the sandbox was parked.
pub fn narrow_and_read_limits(
    resources: &mut Resources,
    waiting: &Waiting,
    wanted: &ProfileLimits,
    state: Option<BorrowedFd<'_>>,
) -> anyhow::Result<Limits> {
    let (host, built) = (&resources.host, &waiting.blueprint.profile.limits);
    let [stack_bytes, _] = waiting.view.limit("Max stack size")?;
    ensure!(stack_bytes == wanted.stack_bytes, "the stack limit is {stack_bytes}");

    let planned = CgroupLimits::planned(wanted, host.disk);
    let mut cgroup_limits = None;
    if let Some(cgroup) = &resources.cgroup {
        if planned != CgroupLimits::planned(built, host.disk) {
            cgroup.limit_size(&planned)?;
            resources.brake.iter_mut().try_for_each(|brake| brake.narrow(planned.memory_max_bytes))?;
        }
        let read = cgroup_limits.insert(cgroup.limits()?);
        ensure!(*read == planned, "the cgroup's limits are {read:?}");
    }

    let records = read_quotas(resources, state)?;
    for (root, record) in &records {
        let read = Quota { bytes: record.max_bytes, files: record.max_files };
        ensure!(Some(read) == wanted.quota(*root), "the quota of {} is {read:?}", root.name());
    }
    let quota = |wanted: Root| records.iter().find(|(root, _)| *root == wanted).map(|(_, record)| record.max_bytes);
    let cgroup_limits = cgroup_limits.as_ref();
    Ok(Limits {
        timeout_ms: wanted.timeout_ms,
        stdio_max_bytes: wanted.stdio_max_bytes,
        pids_max: cgroup_limits.map(|read| read.pids_max),
        memory_max_bytes: cgroup_limits.map(|read| read.memory_max_bytes),
        cpu_max: cgroup_limits.map(|read| read.cpu_max.clone()),
        io_max: cgroup_limits.map(|read| read.io_max.clone()).filter(|lines| !lines.is_empty()),
        workspace_max_bytes: [Root::Output, Root::Logs, Root::Tmp].map(quota).into_iter().sum(),
        workspace_output_max_bytes: quota(Root::Output),
        workspace_logs_max_bytes: quota(Root::Logs),
        state_max_bytes: quota(Root::State),
        cpu_time_ms: wanted.cpu_time_ms,
        stack_bytes,
    })
}

/// The kernel's record of each quota that binds the sandbox. Empty on a host without quotas.
pub fn read_quotas(resources: &Resources, state: Option<BorrowedFd<'_>>) -> anyhow::Result<Vec<(Root, Record)>> {
    let Some(quotas) = &resources.host.quotas else { return Ok(Vec::new()) };
    let mut records = resources.workspace.quotas(quotas)?;
    records.extend(state.map(|folder| quotas.read_folder(folder)).transpose()?.map(|record| (Root::State, record)));
    Ok(records)
}
