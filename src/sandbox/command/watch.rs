//! Follows a command from GO to its ending.

use std::os::fd::AsFd;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail, ensure};
use controls::Layer;
use controls::faults::{Step, checkpoint};
use nix::errno::Errno;
use nix::poll::PollFlags;
use policy::admission::Verdict;
use protocol::wire::{Digest, EndedBy, Landlock, Reason};

use super::handle::CommandHandle;
use super::live::{Desk, Live};
use super::output::Finished;
use super::streams::{self, Ready, Streams};
use super::watchdog::{Overdue, Watchdog};
use crate::Sandbox;
use crate::confine::interpreter_of;
use crate::gate::{Exit, Go, Report, Stage};
use crate::host::load::Booking;
use crate::usage::Meter;

const CPU_CHECK_MIN: Duration = Duration::from_millis(5);
/// How long children that hold a stream may go on after the program, such as the `tee` of `exec > >(tee log)`.
pub(super) const LINGER_MAX: Duration = Duration::from_secs(2);
/// A process closes its streams a moment before it ends.
const LAST_BREATH: Duration = Duration::from_millis(50);

pub struct Running<'a> {
    program: String,
    streams: Streams<'a>,
    landlock: Landlock,
    started_at: SystemTime,
    /// The other times here count from it.
    started: Instant,
    duration: Duration,
    outlived: Option<Outlived>,
}

/// The program has ended, and processes that it started have not.
struct Outlived {
    exit: Exit,
    until: Duration,
}

/// What needs attention.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Event {
    Report,
    Bell,
    MemoryHigh,
    Stream(Ready),
}

/// Why the watch ended.
#[derive(Debug)]
pub enum End {
    Exited(Exit),
    /// The handler gave up. For a script that did not start, this has its `#!` line.
    Failed {
        stage: Stage,
        errno: Errno,
        interpreter: Option<String>,
    },
    /// The shell died without a word.
    Vanished,
    Overdue(Overdue),
    TooMuchOutput,
    /// A live sandbox has come to its ordinary end.
    Closed(EndedBy),
    Broken(anyhow::Error),
}

pub struct Ended {
    pub end: End,
    pub output: Finished,
    /// Of input that was kept open.
    pub stdin_hash: Option<Digest>,
    pub landlock: Landlock,
    pub started_at: SystemTime,
    pub duration: Duration,
    /// Whether the program ended before what it had started.
    pub was_outlived: bool,
}

impl<'a> Running<'a> {
    pub(super) fn new(sandbox: &Sandbox, go: &Go, streams: Streams<'a>) -> Self {
        let abi = sandbox.resources.host.landlock_abi;
        // sandbox-init has attested its layer. Where a payload is spawned, its own is still to come.
        let ruleset_applied = abi.is_some() && !go.handler.spawns();
        let reason = abi.is_none().then(|| "kernel_unsupported".to_owned());
        Self {
            program: String::from_utf8_lossy(&go.argv[0]).into_owned(),
            streams,
            landlock: Landlock { available: abi.is_some(), enabled: abi.is_some(), abi, ruleset_applied, reason },
            started_at: SystemTime::now(),
            started: Instant::now(),
            duration: Duration::ZERO,
            outlived: None,
        }
    }

    pub fn landlock(&self) -> &Landlock {
        &self.landlock
    }

    /// Posts the watchdog, and lets `follow` come to an ending.
    fn guarded(
        &mut self,
        sandbox: &mut Sandbox,
        handle: &CommandHandle,
        follow: impl FnOnce(&mut Self, &mut Sandbox, Option<(Duration, Meter)>) -> anyhow::Result<End>,
    ) -> End {
        let (limits, resources) = (&sandbox.limits, &sandbox.resources);
        let deadline = self.started + Duration::from_millis(limits.timeout_ms);
        let cpu_limit = limits.cpu_time_ms.map(|limit| (Duration::from_millis(limit), sandbox.monitor.meter.clone()));
        let processes = [&resources.bwrap, &resources.shell].into_iter().flatten().cloned().collect();
        if !controls::without(Layer::Supervisor) {
            handle.post(Watchdog::new(processes, deadline, cpu_limit.clone()));
        }
        let end = checkpoint(Step::Run).and_then(|()| follow(self, sandbox, cpu_limit));
        // The result gives the limits that were read at the gate, which is only true if nothing changed them since.
        let still_hold = || sandbox.cgroup_limits().context("the cgroup's limits were changed while the operation ran");
        end.and_then(|end| still_hold().map(|_| end)).unwrap_or_else(End::Broken)
    }

    /// For a live sandbox, whose own GO starts no program.
    pub fn serve(
        &mut self,
        sandbox: &mut Sandbox,
        handle: &CommandHandle,
        booking: &Booking,
        desk: &mut impl Desk,
    ) -> End {
        let end = self.guarded(sandbox, handle, |running, sandbox, _| {
            let (Report::Confined { applied }, _) = sandbox.gate.expect()? else { bail!("the shell did not open") };
            running.attest(applied)?;
            sandbox.resources.cgroup.as_ref().map_or(Ok(()), |cgroup| cgroup.kill_one_for_memory())?;
            running.streams.pipes = [None, None];
            checkpoint(Step::Open).and_then(|()| desk.opened(&running.landlock, running.started_at))?;
            Live::new(sandbox, handle, booking, desk, running.started).serve()
        });
        self.duration = self.started.elapsed();
        match handle.dismiss_watchdog() {
            Some(Overdue::Deadline) if self.duration >= Duration::from_millis(sandbox.limits.timeout_ms) => {
                End::Closed(EndedBy::Lifetime)
            }
            Some(Overdue::Deadline) => {
                let message = "a command could not be ended, so its whole sandbox was";
                End::Broken(Verdict::new(Reason::HandlerFailed, message).into())
            }
            overdue => overdue.map_or(end, End::Overdue),
        }
    }

    pub fn watch(&mut self, sandbox: &mut Sandbox, handle: &CommandHandle, booking: &Booking) -> End {
        let timeout = Duration::from_millis(sandbox.limits.timeout_ms);
        let end = self.guarded(sandbox, handle, |running, sandbox, cpu_limit| {
            running.follow(sandbox, handle, booking, timeout, cpu_limit)
        });
        let end = match (handle.dismiss_watchdog(), end, &self.outlived) {
            (Some(Overdue::Deadline), _, Some(outlived)) => End::Exited(outlived.exit),
            (Some(overdue), ..) => End::Overdue(overdue),
            (None, end, _) => end,
        };
        if !matches!(end, End::Exited(_)) {
            self.duration = self.started.elapsed();
        } else if self.duration > timeout + sandbox.monitor.sampled.credit {
            return End::Overdue(Overdue::Deadline);
        }
        end
    }

    fn follow(
        &mut self,
        sandbox: &mut Sandbox,
        handle: &CommandHandle,
        booking: &Booking,
        timeout: Duration,
        cpu_limit: Option<(Duration, Meter)>,
    ) -> anyhow::Result<End> {
        let host_cpus = booking.load.supply.cpu_millis.div_ceil(1000) as u32;
        let mut cpu_check_at = cpu_limit.as_ref().map(|(limit, _)| *limit / host_cpus);
        let (mut piece, mut deadline) = (Vec::new(), timeout);
        loop {
            let linger_until = self.outlived.as_ref().map(|outlived| outlived.until);
            let next = [cpu_check_at, linger_until, Some(sandbox.monitor.due)].into_iter().flatten();
            let patience = next.fold(deadline, Duration::min).saturating_sub(self.started.elapsed());
            let events = self.wait(sandbox, handle, patience)?;
            let now = self.started.elapsed();
            let end = events.contains(&Event::Report).then(|| self.hear(sandbox, now)).transpose()?.flatten();
            // A deadline is final only after a look, which may find that other operations took its time.
            let is_due = now >= deadline || (end.is_none() && now >= sandbox.monitor.due);
            if is_due
                || (events.contains(&Event::MemoryHigh) && sandbox.monitor.follow_brake(&mut sandbox.resources)?)
            {
                handle.report(sandbox.monitor.look(&mut sandbox.resources, &sandbox.limits, booking, now)?);
                deadline = timeout + sandbox.monitor.sampled.credit;
                handle.postpone(self.started + deadline);
            }
            if let Some(end) = end {
                return Ok(end);
            }
            for event in events {
                match event {
                    Event::Stream(ready) => drop(self.streams.serve(ready, &mut piece)?),
                    Event::Bell => handle.silence(),
                    Event::Report | Event::MemoryHigh => {}
                }
            }
            handle.take_size().into_iter().for_each(|size| self.streams.resize(size));
            self.streams.stdin.refill(handle);
            if let Some(outlived) = &mut self.outlived {
                if self.streams.are_closed() {
                    outlived.until = outlived.until.min(now + LAST_BREATH);
                }
                if now >= outlived.until.min(deadline) {
                    return Ok(End::Exited(outlived.exit));
                }
            }
            if controls::without(Layer::Supervisor) {
                (deadline, cpu_check_at) = (Duration::MAX, None);
            } else if handle.interruption().is_some() {
                return Ok(End::Overdue(Overdue::Interrupted));
            } else if now >= deadline {
                return Ok(End::Overdue(Overdue::Deadline));
            } else if self.streams.output.must_stop() {
                return Ok(End::TooMuchOutput);
            }
            if let Some((limit, meter)) = cpu_limit.as_ref().filter(|_| cpu_check_at.is_some_and(|at| now >= at)) {
                let Some(left) = limit.checked_sub(meter.cpu_time()?) else {
                    return Ok(End::Overdue(Overdue::CpuTime));
                };
                cpu_check_at = Some(now + CPU_CHECK_MIN.max(left / host_cpus));
            }
        }
    }

    fn wait(&self, sandbox: &Sandbox, handle: &CommandHandle, patience: Duration) -> nix::Result<Vec<Event>> {
        let sources = [
            (Event::Report, Some(sandbox.gate.as_fd()), PollFlags::POLLIN),
            (Event::Bell, Some(handle.as_fd()), PollFlags::POLLIN),
            (Event::MemoryHigh, sandbox.resources.brake.as_ref().map(AsFd::as_fd), PollFlags::POLLPRI),
        ];
        let of_streams = self.streams.sources().map(|(ready, fd, flags)| (Event::Stream(ready), fd, flags));
        streams::wait(sources.into_iter().chain(of_streams), patience)
    }

    fn attest(&mut self, applied: bool) -> anyhow::Result<()> {
        self.landlock.ruleset_applied |= applied;
        ensure!(applied == self.landlock.available, "the payload's Landlock ruleset was not applied");
        Ok(())
    }

    fn hear(&mut self, sandbox: &Sandbox, now: Duration) -> anyhow::Result<Option<End>> {
        Ok(match sandbox.gate.receive()?.map(|heard| heard.report) {
            None => Some(End::Vanished),
            Some(Report::Confined { applied }) => self.attest(applied).map(|()| None)?,
            Some(report @ (Report::Exited(exit) | Report::Outlived(exit))) => {
                let is_attested = self.landlock.ruleset_applied == self.landlock.available;
                ensure!(is_attested, "the shell did not attest the payload's ruleset");
                if self.outlived.is_none() {
                    self.duration = now;
                }
                let outlived = Outlived { exit, until: now + LINGER_MAX };
                self.outlived = (report == Report::Outlived(exit)).then_some(outlived);
                self.outlived.is_none().then_some(End::Exited(exit))
            }
            Some(Report::Failed { stage, errno }) => {
                // Where any path may be named, a refused one may be a file of `/proc` that root must not read for it.
                let is_refused = errno == Errno::EACCES && sandbox.blueprint.kind.open;
                // A relative name would lead root to another file than the one that the payload tried.
                let was_tried = stage == Stage::Exec && self.program.starts_with('/');
                let interpreter = (was_tried && !is_refused).then(|| interpreter_of(&sandbox.view, &self.program));
                Some(End::Failed { stage, errno, interpreter: interpreter.flatten() })
            }
            Some(report) => bail!("the shell reported {report:?} out of turn"),
        })
    }

    /// Whether nothing of the command still runs after this ending.
    pub fn has_left_nothing(&self, end: &End) -> bool {
        matches!(end, End::Exited(_) | End::Failed { .. }) && self.outlived.is_none()
    }

    /// Takes what is left in the pipes, once the command's processes are gone.
    pub fn finish(mut self, end: End) -> Ended {
        let end = self.streams.drain(&mut Vec::new()).map_or_else(|error| End::Broken(error.into()), |()| end);
        let Self { streams, landlock, started_at, duration, outlived, .. } = self;
        let (output, stdin, _) = streams.finish();
        let (stdin_hash, was_outlived) = (stdin.map(|(_, hash)| hash), outlived.is_some());
        Ended { end, output, stdin_hash, landlock, started_at, duration, was_outlived }
    }
}
