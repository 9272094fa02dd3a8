//! One operation, from an admitted dispatch to its outcome.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::blueprint::Builder;
use super::collect::Collected;
use super::control::Control;
use super::handlers::{self, Findings};
use super::launch::{Paused, Unbuilt};
use super::output::Forward;
use super::prepare;
use super::rations::{Ration, Rations};
use super::resources::{Resources, TornDown};
use super::usage::Spent;
use super::verdicts::{self, Counters};
use super::watch::Ended;
use crate::evidence::Outcome;
use crate::host::load::{Demand, Share};
use crate::host::network::ProxyNetwork;
use crate::policy::Root;
use crate::policy::admission::{Admitted, Verdict};
use crate::store::{StateLease, Store};
use crate::wire::{ArtifactPath, OVERFLOW_FOLDER, Reason, Submitted};

/// What operations share.
pub struct Services {
    pub builder: Builder,
    pub store: Arc<Store>,
    pub rations: Arc<Rations>,
    pub network: ProxyNetwork,
}

pub struct Job {
    pub submitted: Submitted,
    pub admitted: Admitted,
    pub control: Arc<Control>,
    pub state: Option<StateLease>,
    pub queued: Duration,
    pub share: Arc<Share>,
}

impl Job {
    /// Without a uid of its own, a sandbox can only get a run's state from bubblewrap, and so starts cold.
    pub fn can_start_warm(&self, services: &Services) -> bool {
        self.state.is_none() || services.builder.host.slots.range().is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Queue,
    /// Next to nothing for a sandbox that was parked.
    Build,
    Gate,
    Run,
    Reap,
    Collect,
    Cleanup,
    Commit,
    Sign,
}

pub struct Timings {
    pub phases: Vec<(Phase, Duration)>,
    last: Instant,
}

impl Timings {
    pub fn after_queue(queued: Duration) -> Self {
        Self { phases: vec![(Phase::Queue, queued)], last: Instant::now() }
    }

    pub fn finished(&mut self, phase: Phase) {
        let now = Instant::now();
        self.phases.push((phase, now - std::mem::replace(&mut self.last, now)));
    }
}

/// Runs `job` in `parked`, or in a sandbox built now. The second value holds only descriptors of what has been
/// removed; dropping it can wait for the disk, so that is left until the caller has its answer.
pub fn operate(
    services: &Services,
    job: &Job,
    parked: Option<Paused>,
    forward: Option<Box<dyn Forward>>,
    timings: &mut Timings,
) -> (Outcome, Option<Resources>) {
    let (mut outcome, is_streamed) = (Outcome::default(), forward.is_some());
    let (Paused { mut resources, waiting }, state) = match obtain(services, job, parked) {
        Ok(obtained) => obtained,
        Err(Unbuilt { error, torn_down }) => return (never_ran(job, &error, torn_down), None),
    };
    timings.finished(Phase::Build);

    let mut running = match prepare::go(services, job, forward, &mut resources, waiting, state) {
        Ok(running) => running,
        Err(error) => return (never_ran(job, &error, Some(resources.tear_down())), Some(resources)),
    };
    timings.finished(Phase::Gate);

    let end = running.watch(job, &mut resources);
    timings.finished(Phase::Run);
    let ended = running.stop(end, &mut resources);
    job.share.set(Demand::default());
    timings.finished(Phase::Reap);

    let input_bytes = ended.input_bytes;
    let streams = account(job, ended, &resources, state, &mut outcome);
    let collected = Collected::gather(&services.store, job, &resources, streams, &mut outcome);
    timings.finished(Phase::Collect);
    record_teardown(resources.tear_down(), &mut outcome);
    timings.finished(Phase::Cleanup);
    let stored = collected.commit(&services.store, job, &mut outcome);
    timings.finished(Phase::Commit);

    handlers::conclude(&job.submitted.dispatch.operation, &mut outcome, &Findings { stored, input_bytes });
    if is_streamed {
        outcome.output.iter_mut().for_each(|stream| stream.inline = None);
        outcome.extensions.insert("streamed".to_owned(), true.into());
    }
    (outcome, Some(resources))
}

/// A sandbox at the gate, and the run's state if the job wants it.
fn obtain<'a>(
    services: &Services,
    job: &'a Job,
    parked: Option<Paused>,
) -> Result<(Paused, Option<BorrowedFd<'a>>), Unbuilt> {
    let quota = job.admitted.limits.quota(Root::State).unwrap_or_default();
    let admit = || services.store.admit_state(&job.submitted.dispatch.run_key());
    let state = job.state.as_ref().map(|lease| admit().and_then(|()| lease.open(quota))).transpose();
    let state = state.map_err(|error| Unbuilt { error: error.into(), torn_down: None })?;
    let bound_state = job.state.as_ref().filter(|_| !job.can_start_warm(services)).map(StateLease::path);
    let paused = parked.map_or_else(|| services.builder.build(&job.admitted.kind, bound_state.as_deref()), Ok)?;
    Ok((paused, state))
}

fn never_ran(job: &Job, error: &anyhow::Error, torn_down: Option<TornDown>) -> Outcome {
    let mut outcome = Outcome::from(verdicts::of_error(error, Reason::SandboxSetupFailed));
    job.control.seal().into_iter().for_each(|interruption| outcome.note(interruption.into()));
    torn_down.into_iter().for_each(|torn_down| record_teardown(torn_down, &mut outcome));
    outcome
}

/// Reads the counters of a sandbox whose processes are gone, and gives the verdict. Returns the stored streams.
fn account(
    job: &Job,
    ended: Ended,
    resources: &Resources,
    state: Option<BorrowedFd<'_>>,
    outcome: &mut Outcome,
) -> Vec<(ArtifactPath, File)> {
    let Ended { end, launched, output, account, baseline, sampled, quota_watch, is_shm_full, killed_processes, .. } =
        ended;
    job.control.seal().into_iter().for_each(|interruption| outcome.note(interruption.into()));
    let read = || -> anyhow::Result<_> {
        let (mut spent, quotas) =
            (baseline.spent(resources, account, &sampled)?, prepare::read_quotas(resources, state)?);
        let in_workspace = quotas.iter().filter(|(root, _)| *root != Root::State).map(|(_, record)| record.used_bytes);
        spent.usage.workspace_bytes = in_workspace.reduce(u64::saturating_add);
        spent.usage.queued_ms = job.queued.as_millis() as u64;
        if spent.usage.workspace_bytes != Some(0) || state.is_some() {
            resources.lift_io_limit()?;
        }
        Ok((spent, quota_watch.hits(resources)?))
    };
    let (spent, full_roots) = match read() {
        Ok((spent, full_roots)) => {
            outcome.usage = Some(spent.usage.clone());
            (spent, full_roots)
        }
        Err(error) => {
            outcome.note(verdicts::of_error(&error, Reason::HandlerFailed));
            (Spent::default(), Vec::new())
        }
    };
    let rationed_roots = resources.ration.as_ref().map(Ration::end).unwrap_or_default();
    let (is_over_cap, is_file_cut, starved) = (output.is_over_cap, output.is_file_cut, sampled.starved);
    verdicts::judge(
        job,
        end,
        &Counters { spent, full_roots, rationed_roots, starved, is_shm_full, is_over_cap, is_file_cut },
        outcome,
    );
    for (name, value) in [("killedProcesses", killed_processes), ("neighbourWaitMs", sampled.credit.as_millis() as u64)]
    {
        outcome.extensions.extend((value > 0).then(|| (name.to_owned(), value.into())));
    }
    outcome.extensions.extend(job.admitted.breadth().map(|breadth| ("allowAll".to_owned(), breadth.into())));
    if output.cuts != [None, None] {
        outcome.extensions.insert("cutAt".to_owned(), json!({"stdout": output.cuts[0], "stderr": output.cuts[1]}));
    }
    (outcome.launched, outcome.output) = (Some(launched), output.delivered);
    outcome.truncated = is_over_cap || is_file_cut;
    let dispatch = &job.submitted.dispatch;
    let redirects = dispatch.operation.exec().map_or([&None; 2], |args| [&args.stdout_to, &args.stderr_to]);
    let overflow = |name| format!("{OVERFLOW_FOLDER}/{}/{name}", dispatch.id).parse().ok();
    let named = output.files.into_iter().zip(redirects).zip(["stdout", "stderr"]);
    named
        .filter_map(|((file, redirect), name)| {
            file.and_then(|file| Some((redirect.clone().or_else(|| overflow(name))?, file)))
        })
        .collect()
}

fn record_teardown(torn_down: TornDown, outcome: &mut Outcome) {
    if !torn_down.is_complete() {
        let message =
            "something of the sandbox could not be removed, and is kept out of use; the supervisor's log says what";
        outcome.note(Verdict::new(Reason::CleanupFailed, message));
    }
    (outcome.cleanup, outcome.egress) = (torn_down.cleanup, torn_down.egress);
}
