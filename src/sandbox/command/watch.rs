//! Follows a command from GO to its ending.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail, ensure};
use controls::Layer;
use controls::faults::{Step, checkpoint};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use protocol::wire::Landlock;

use super::handle::CommandHandle;
use super::output::{Finished, Output};
use super::stdin::Feed;
use super::watchdog::{Overdue, Watchdog};
use crate::Sandbox;
use crate::confine::interpreter_of;
use crate::gate::{Exit, Go, Report, Stage};
use crate::host::load::Booking;
use crate::usage::Meter;

const PIECE_BYTES: usize = 64 << 10;
const CPU_CHECK_MIN: Duration = Duration::from_millis(5);
/// How long children that hold a stream may go on after the program, such as the `tee` of `exec > >(tee log)`.
const LINGER_MAX: Duration = Duration::from_secs(2);
/// A process closes its streams a moment before it ends.
const LAST_BREATH: Duration = Duration::from_millis(50);
/// More than two pipes can hold, so reading ends even if a process could not be killed.
const LAST_READS_MAX: usize = 1024;

pub struct Running<'a> {
    program: String,
    /// Each is dropped at its end.
    pipes: [Option<File>; 2],
    stdin: Feed<'a>,
    output: Output,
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
    Stdin,
    Output(usize),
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
    Broken(anyhow::Error),
}

pub struct Ended {
    pub end: End,
    pub output: Finished,
    pub landlock: Landlock,
    pub started_at: SystemTime,
    pub duration: Duration,
    /// Whether the program ended before what it had started.
    pub was_outlived: bool,
}

impl<'a> Running<'a> {
    pub(super) fn new(sandbox: &Sandbox, go: &Go, pipes: [File; 2], stdin: Feed<'a>, output: Output) -> Self {
        let abi = sandbox.resources.host.landlock_abi;
        // sandbox-init has attested its layer. Where a payload is spawned, its own is still to come.
        let ruleset_applied = abi.is_some() && !go.handler.spawns();
        let reason = abi.is_none().then(|| "kernel_unsupported".to_owned());
        Self {
            program: String::from_utf8_lossy(&go.argv[0]).into_owned(),
            pipes: pipes.map(Some),
            stdin,
            output,
            landlock: Landlock { available: abi.is_some(), enabled: abi.is_some(), abi, ruleset_applied, reason },
            started_at: SystemTime::now(),
            started: Instant::now(),
            duration: Duration::ZERO,
            outlived: None,
        }
    }

    pub fn watch(&mut self, sandbox: &mut Sandbox, handle: &CommandHandle, booking: &Booking) -> End {
        let (limits, resources) = (&sandbox.limits, &sandbox.resources);
        let timeout = Duration::from_millis(limits.timeout_ms);
        let cpu_limit = limits.cpu_time_ms.map(|limit| (Duration::from_millis(limit), sandbox.monitor.meter.clone()));
        let processes = [&resources.bwrap, &resources.shell].into_iter().flatten().cloned().collect();
        if !controls::without(Layer::Supervisor) {
            handle.post(Watchdog::new(processes, self.started + timeout, cpu_limit.clone()));
        }
        let end = checkpoint(Step::Run).and_then(|()| self.follow(sandbox, handle, booking, timeout, cpu_limit));
        // The result gives the limits that were read at the gate, which is only true if nothing changed them since.
        let still_hold = || sandbox.cgroup_limits().context("the cgroup's limits were changed while the operation ran");
        let end = end.and_then(|end| still_hold().map(|_| end));
        let end = match (handle.dismiss_watchdog(), end.unwrap_or_else(End::Broken), &self.outlived) {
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
                    Event::Stdin => self.stdin.advance(),
                    Event::Output(index) => drop(self.read_once(index, &mut piece)?),
                    Event::Bell => handle.silence(),
                    Event::Report | Event::MemoryHigh => {}
                }
            }
            if let Some(outlived) = &mut self.outlived {
                if self.pipes.iter().all(Option::is_none) {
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
            } else if self.output.must_stop() {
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
        let output = |index: usize| self.pipes[index].as_ref().map(AsFd::as_fd);
        let sources = [
            (Event::Report, Some(sandbox.gate.as_fd()), PollFlags::POLLIN),
            (Event::Bell, Some(handle.as_fd()), PollFlags::POLLIN),
            (Event::MemoryHigh, sandbox.resources.brake.as_ref().map(AsFd::as_fd), PollFlags::POLLPRI),
            (Event::Stdin, self.stdin.pipe(), PollFlags::POLLOUT),
            (Event::Output(0), output(0), PollFlags::POLLIN),
            (Event::Output(1), output(1), PollFlags::POLLIN),
        ];
        let (events, mut polled): (Vec<_>, Vec<_>) =
            sources.into_iter().filter_map(|(event, fd, flags)| Some((event, PollFd::new(fd?, flags)))).unzip();
        match ppoll(&mut polled, Some(patience.into()), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
        }
        Ok(events.into_iter().zip(polled).filter(|(_, fd)| fd.any().unwrap_or(true)).map(|(event, _)| event).collect())
    }

    fn hear(&mut self, sandbox: &Sandbox, now: Duration) -> anyhow::Result<Option<End>> {
        let landlock = &mut self.landlock;
        Ok(match sandbox.gate.receive()?.map(|(report, _)| report) {
            None => Some(End::Vanished),
            Some(Report::Confined { applied }) => {
                landlock.ruleset_applied |= applied;
                ensure!(applied == landlock.available, "the payload's Landlock ruleset was not applied");
                None
            }
            Some(report @ (Report::Exited(exit) | Report::Outlived(exit))) => {
                let is_attested = landlock.ruleset_applied == landlock.available;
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
                let interpreter =
                    (stage == Stage::Exec && !is_refused).then(|| interpreter_of(&sandbox.view, &self.program));
                Some(End::Failed { stage, errno, interpreter: interpreter.flatten() })
            }
            Some(report) => bail!("the shell reported {report:?} out of turn"),
        })
    }

    /// Whether it read anything.
    fn read_once(&mut self, index: usize, piece: &mut Vec<u8>) -> anyhow::Result<bool> {
        let Some(pipe) = &mut self.pipes[index] else { return Ok(false) };
        piece.resize(PIECE_BYTES, 0);
        match pipe.read(piece) {
            Ok(0) => self.pipes[index] = None,
            Ok(length) => return Ok(self.output.push(index, &piece[..length]).map(|()| true)?),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error.into()),
        }
        Ok(false)
    }

    /// Whether nothing of the command still runs after this ending.
    pub fn has_left_nothing(&self, end: &End) -> bool {
        matches!(end, End::Exited(_) | End::Failed { .. }) && self.outlived.is_none()
    }

    /// Takes what is left in the pipes, once the command's processes are gone.
    pub fn finish(mut self, mut end: End) -> Ended {
        let mut piece = Vec::new();
        for index in (0..2).cycle().take(LAST_READS_MAX) {
            match self.read_once(index, &mut piece) {
                Ok(true) => {}
                Ok(false) => self.pipes[index] = None,
                Err(error) => (end, self.pipes) = (End::Broken(error), [None, None]),
            }
        }
        let Self { output, landlock, started_at, duration, outlived, .. } = self;
        Ended { end, output: output.finish(), landlock, started_at, duration, was_outlived: outlived.is_some() }
    }
}
