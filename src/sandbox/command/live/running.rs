//! One command of a live sandbox, from its GO to its ending.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::bail;
use controls::faults::{Step, checkpoint};
use nix::poll::PollFlags;
use policy::plan::environment::Environment;
use protocol::wire::Digest;
use sys::process::Account;

use super::{CommandEnded, LiveCommand};
use crate::Sandbox;
use crate::command::streams::{Ready, Streams};
use crate::command::watch::LINGER_MAX;
use crate::command::{Command, CommandHandle, End, Interruption, Overdue, Pipes};
use crate::gate::{Exit, Report};
use crate::host::cgroup::Refusals;

/// Streams that outlast their program are given up once the sandbox is quiet at two looks, this far apart.
const QUIET_LOOK: Duration = Duration::from_millis(20);

enum Phase {
    Starting,
    Running {
        pid: u32,
    },
    /// The program has ended, and something else may hold its streams.
    Lingering {
        look_at: Duration,
        was_quiet: bool,
    },
    Dying {
        since: Duration,
    },
    Over,
}

pub struct Underway {
    number: u32,
    pub handle: Arc<CommandHandle>,
    streams: Streams<'static>,
    phase: Phase,
    /// How it ends, once that is known, and when it became so.
    end: Option<(End, Duration)>,
    account: Account,
    /// The sandbox's start. The other times here count from it.
    origin: Instant,
    started: Duration,
    started_at: SystemTime,
    /// With the credit that the sandbox had at the start.
    deadline: Option<(Duration, Duration)>,
    refusals: Refusals,
}

fn refusals(sandbox: &Sandbox) -> Refusals {
    sandbox.resources.cgroup.as_ref().and_then(|cgroup| cgroup.refusals().ok()).unwrap_or_default()
}

impl Underway {
    /// A command that could not be sent is over at once.
    pub fn start(sandbox: &Sandbox, live: LiveCommand, environment: Environment, origin: Instant) -> Self {
        let LiveCommand { mut command, handle, timeout } = live;
        let (number, started, refusals) = (command.go.command, origin.elapsed(), refusals(sandbox));
        let pipes = Pipes::for_command(sandbox, command.terminal);
        command.complete(sandbox, environment);
        let Command { go, stdin, output, merges_streams, .. } = command;
        let (mut streams, theirs) = Streams::new(pipes, stdin, output, merges_streams);
        streams.stdin = streams.stdin.hashed();
        let send = |theirs| checkpoint(Step::Command).and_then(|()| sandbox.gate.go(&go, theirs, None));
        let end = theirs.map_err(Into::into).and_then(send).err().map(|error| (End::Broken(error), started));
        Self {
            number,
            handle,
            streams,
            phase: if end.is_some() { Phase::Over } else { Phase::Starting },
            end,
            account: Account::default(),
            origin,
            started,
            started_at: SystemTime::now(),
            deadline: timeout.map(|timeout| (started.saturating_add(timeout), sandbox.monitor.sampled.credit)),
            refusals,
        }
    }

    /// None before its start has been heard of, so that its caller hears of that first.
    pub fn sources(&self) -> impl Iterator<Item = (Ready, Option<BorrowedFd<'_>>, PollFlags)> {
        self.streams.sources().into_iter().filter(|_| !matches!(self.phase, Phase::Starting))
    }

    /// When it is or was killed. The time that other operations took from the sandbox does not count.
    pub fn kill_at(&self, credit: Duration) -> Option<Duration> {
        match self.phase {
            Phase::Dying { since } => Some(since),
            _ => self.deadline.map(|(at, earlier)| at.saturating_add(credit - earlier)),
        }
    }

    /// When `advance` next has something to do.
    pub fn due(&self, credit: Duration) -> Option<Duration> {
        match self.phase {
            Phase::Lingering { look_at, .. } => Some(look_at),
            Phase::Dying { .. } => None,
            _ => self.kill_at(credit),
        }
    }

    pub fn was_paused(&mut self, pause: Duration) {
        self.deadline.iter_mut().for_each(|(at, _)| *at = at.saturating_add(pause));
        if let Phase::Dying { since } = &mut self.phase {
            *since += pause;
        }
    }

    /// The first ending stands.
    fn note(&mut self, end: End) {
        self.end.get_or_insert((end, self.origin.elapsed()));
    }

    pub fn hear(&mut self, report: Report, account: Account) -> anyhow::Result<()> {
        match (report, &self.phase) {
            (Report::Started { pid }, Phase::Starting) => {
                self.streams.output.announce(pid);
                self.phase = Phase::Running { pid };
                self.handle.ring();
            }
            (Report::Exited(exit), Phase::Running { .. }) => {
                self.note(End::Exited(exit));
                self.account = account;
                self.phase = Phase::Lingering { look_at: self.origin.elapsed() + QUIET_LOOK, was_quiet: false };
            }
            (Report::Failed { stage, errno }, Phase::Starting) => {
                self.note(End::Failed { stage, errno, interpreter: None });
                self.phase = Phase::Over;
            }
            (Report::Gone, _) => {
                // Unless we asked for this, another command or the kernel has killed its keeper.
                self.note(End::Exited(Exit::Signal(libc::SIGKILL)));
                self.account = crate::usage::fuller(Some(self.account), Some(account)).unwrap_or(account);
                self.phase = Phase::Over;
            }
            (Report::Started { .. } | Report::Exited(_) | Report::Failed { .. }, _) => {}
            (report, _) => bail!("the shell reported {report:?} of a command"),
        }
        Ok(())
    }

    pub fn serve(&mut self, ready: Ready, piece: &mut Vec<u8>) -> anyhow::Result<()> {
        if let (true, Phase::Lingering { was_quiet, .. }) = (self.streams.serve(ready, piece)?, &mut self.phase) {
            *was_quiet = false;
        }
        self.streams.stdin.refill(&self.handle);
        Ok(())
    }

    /// Does what its caller has asked for since the last time.
    pub fn obey(&mut self, sandbox: &Sandbox) -> anyhow::Result<()> {
        self.handle.silence();
        let Phase::Running { pid } = self.phase else { return Ok(()) };
        self.handle.take_size().into_iter().for_each(|size| self.streams.resize(size));
        self.streams.stdin.refill(&self.handle);
        for signal in self.handle.take_signals() {
            if !self.streams.signal_foreground(signal) {
                sandbox.gate.signal(-pid.cast_signed(), signal)?;
            }
        }
        Ok(())
    }

    /// Says whether it is over.
    pub fn advance(&mut self, sandbox: &Sandbox, is_busy: &mut impl FnMut() -> bool) -> anyhow::Result<bool> {
        let now = self.origin.elapsed();
        let is_late = self.kill_at(sandbox.monitor.sampled.credit).is_some_and(|at| now >= at);
        let overdue = match (&mut self.phase, self.handle.interruption()) {
            (Phase::Over, _) => return Ok(true),
            (Phase::Dying { .. }, _) => return Ok(false),
            (_, Some(_)) => Overdue::Interrupted,
            (Phase::Lingering { look_at, was_quiet }, None) => {
                let has_waited = self.end.as_ref().is_some_and(|(_, at)| now >= *at + LINGER_MAX);
                if self.streams.are_closed() || has_waited || is_late {
                    return Ok(true);
                } else if now < *look_at {
                    return Ok(false);
                }
                let is_quiet = !self.streams.output.is_held_up() && !is_busy();
                *look_at = now + QUIET_LOOK;
                return Ok(std::mem::replace(was_quiet, is_quiet) && is_quiet);
            }
            _ if is_late => Overdue::Deadline,
            _ => return Ok(false),
        };
        self.note(End::Overdue(overdue));
        self.phase = Phase::Dying { since: now };
        sandbox.gate.kill(self.number).map(|()| false)
    }

    /// For a command that is still there when its sandbox ends.
    pub fn cut_short(&mut self) {
        if self.end.is_none() {
            self.handle.interrupt(Interruption::SandboxEnded);
            self.note(End::Overdue(Overdue::Interrupted));
        }
    }

    /// Also returns the pipes that something still holds.
    pub fn finish(mut self, sandbox: &mut Sandbox, piece: &mut Vec<u8>) -> (CommandEnded, [Option<File>; 2]) {
        let (end, ended) = self.end.unwrap_or((End::Vanished, self.started));
        let end = self.streams.drain(piece).map_or_else(|error| End::Broken(error.into()), |()| end);
        let (output, stdin, left) = self.streams.finish();
        let ended_well = matches!(end, End::Exited(Exit::Code(0)));
        let full_roots = sandbox.quota_watch.new_hits(&sandbox.resources).unwrap_or_default();
        let ended = CommandEnded {
            end,
            output,
            stdin: stdin.unwrap_or_else(|| (0, Digest::of([]))),
            started_at: self.started_at,
            duration: ended - self.started,
            account: self.account,
            refusals: refusals(sandbox).since(self.refusals),
            full_roots: full_roots.into_iter().filter(|_| !ended_well).collect(),
        };
        (ended, left)
    }
}
