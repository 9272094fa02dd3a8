//! Follows a sandbox from GO until its processes are gone.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::census::Census;
use super::confine::interpreter_of;
use super::gate::{Exit, Gate, Report, Stage};
use super::hits::{QuotaWatch, is_shared_memory_full};
use super::monitor::{Monitor, Sampled};
use super::observe::View;
use super::operation::Job;
use super::output::{Finished, Output};
use super::resources::Resources;
use super::stdin::Feed;
use super::usage::{self, Baseline, Meter};
use super::watchdog::{Overdue, Watchdog};
use crate::controls::{self, Layer, Step, checkpoint};
use crate::evidence::Launched;
use crate::host::cgroup::CgroupLimits;
use crate::policy::limits::ProfileLimits;
use crate::sys::process::Account;

const PIECE_BYTES: usize = 64 << 10;
/// An operation that ends sooner is not worth moving to its own name for an operator to find.
const PLACE_AFTER: Duration = Duration::from_millis(5);
const CPU_CHECK_MIN: Duration = Duration::from_millis(5);
/// How long children that hold a stream may go on after the program, such as the `tee` of `exec > >(tee log)`.
const LINGER_MAX: Duration = Duration::from_secs(2);
/// A process closes its streams a moment before it ends.
const LAST_BREATH: Duration = Duration::from_millis(50);
/// More than two pipes can hold, so reading ends even if a process could not be killed.
const LAST_READS_MAX: usize = 1024;

static HOST_CPUS: LazyLock<u32> = LazyLock::new(|| {
    nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten().map_or(1, |cpus| cpus.max(1) as u32)
});

pub struct Running<'a> {
    pub gate: Gate,
    pub view: Arc<View>,
    pub baseline: Baseline,
    /// Each is dropped at its end.
    pub pipes: [Option<File>; 2],
    pub stdin: Feed<'a>,
    pub output: Output,
    pub launched: Launched,
    pub started: Instant,
    pub input_bytes: Option<u64>,
    pub monitor: Monitor,
    pub quota_watch: QuotaWatch,
    pub outlived: Option<Outlived>,
}

/// The program has ended, and processes that it started have not.
pub struct Outlived {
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
    pub launched: Launched,
    pub output: Finished,
    pub account: Option<Account>,
    pub baseline: Baseline,
    pub input_bytes: Option<u64>,
    pub sampled: Sampled,
    pub quota_watch: QuotaWatch,
    pub is_shm_full: bool,
    /// Those that the program left running.
    pub killed_processes: u64,
}

impl Running<'_> {
    pub fn watch(&mut self, job: &Job, resources: &mut Resources) -> End {
        let limits = &job.admitted.limits;
        let timeout = Duration::from_millis(limits.timeout_ms);
        let cpu_limit =
            limits.cpu_time_ms.map(|limit| (Duration::from_millis(limit), self.baseline.meter(resources, &self.view)));
        let processes = [&resources.bwrap, &resources.shell].into_iter().flatten().cloned().collect();
        if !controls::without(Layer::Supervisor) {
            job.control.post(Watchdog::new(processes, self.started + timeout, cpu_limit.clone()));
        }
        let end = checkpoint(Step::Run).and_then(|()| self.follow(job, resources, timeout, cpu_limit));
        let end = end.and_then(|end| limits_still_hold(resources, limits).map(|()| end));
        let end = match (job.control.dismiss_watchdog(), end.unwrap_or_else(End::Broken), &self.outlived) {
            (Some(Overdue::Deadline), _, Some(outlived)) => End::Exited(outlived.exit),
            (Some(overdue), ..) => End::Overdue(overdue),
            (None, end, _) => end,
        };
        if !matches!(end, End::Exited(_)) {
            self.launched.duration = self.started.elapsed();
        } else if self.launched.duration > timeout + self.monitor.sampled.credit {
            return End::Overdue(Overdue::Deadline);
        }
        end
    }

    fn follow(
        &mut self,
        job: &Job,
        resources: &mut Resources,
        timeout: Duration,
        cpu_limit: Option<(Duration, Meter)>,
    ) -> anyhow::Result<End> {
        let (mut place_at, mut cpu_check_at) =
            (Some(PLACE_AFTER), cpu_limit.as_ref().map(|(limit, _)| *limit / *HOST_CPUS));
        let (mut piece, mut deadline) = (Vec::new(), timeout);
        loop {
            let linger_until = self.outlived.as_ref().map(|outlived| outlived.until);
            let next = [place_at, cpu_check_at, linger_until]
                .into_iter()
                .flatten()
                .fold(deadline.min(self.monitor.due), Duration::min);
            let events = self.wait(job, resources, next.saturating_sub(self.started.elapsed()))?;
            let now = self.started.elapsed();
            let has_output = events.iter().any(|event| matches!(event, Event::Output(_)));
            let end = events.contains(&Event::Report).then(|| self.hear(job, now)).transpose()?.flatten();
            // A deadline is final only after a look, which may find that other operations took its time.
            let is_due = now >= deadline || (end.is_none() && now >= self.monitor.due);
            if is_due || events.contains(&Event::MemoryHigh) {
                self.monitor.look(job, resources, now)?;
                deadline = timeout + self.monitor.sampled.credit;
                job.control.postpone(self.started + deadline);
            }
            if let Some(end) = end {
                return Ok(end);
            }
            if place_at.take_if(|at| now >= *at || has_output).is_some() {
                // Only its name is at stake, so the operation goes on if this fails.
                let _ = resources.workspace.place(&resources.host.workspaces, &job.submitted.dispatch.key());
            }
            for event in events {
                match event {
                    Event::Stdin => self.stdin.advance(),
                    Event::Output(index) => drop(self.read_once(index, &mut piece)?),
                    Event::Bell => job.control.silence(),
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
                deadline = Duration::MAX;
                continue;
            } else if job.control.interruption().is_some() {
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
                cpu_check_at = Some(now + CPU_CHECK_MIN.max(left / *HOST_CPUS));
            }
        }
    }

    fn wait(&self, job: &Job, resources: &Resources, patience: Duration) -> nix::Result<Vec<Event>> {
        let output = |index: usize| self.pipes[index].as_ref().map(AsFd::as_fd);
        let sources = [
            (Event::Report, Some(self.gate.as_fd()), PollFlags::POLLIN),
            (Event::Bell, Some(job.control.as_fd()), PollFlags::POLLIN),
            (Event::MemoryHigh, resources.brake.as_ref().map(AsFd::as_fd), PollFlags::POLLPRI),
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

    fn hear(&mut self, job: &Job, now: Duration) -> anyhow::Result<Option<End>> {
        let landlock = &mut self.launched.landlock;
        Ok(match self.gate.receive()?.map(|(report, _)| report) {
            None => Some(End::Vanished),
            Some(Report::Confined { applied }) => {
                landlock.ruleset_applied |= applied;
                ensure!(applied == landlock.available, "the payload's Landlock ruleset was not applied");
                None
            }
            Some(report @ (Report::Exited(exit) | Report::Outlived(exit))) => {
                ensure!(
                    landlock.ruleset_applied == landlock.available,
                    "the shell did not attest the payload's ruleset"
                );
                if self.outlived.take().is_none() {
                    self.launched.duration = now;
                }
                self.outlived =
                    (report == Report::Outlived(exit)).then_some(Outlived { exit, until: now + LINGER_MAX });
                self.outlived.is_none().then_some(End::Exited(exit))
            }
            Some(Report::Failed { stage, errno }) => {
                let program = job.admitted.program.as_ref().filter(|_| stage == Stage::Exec);
                Some(End::Failed {
                    stage,
                    errno,
                    interpreter: program.and_then(|program| interpreter_of(&self.view, program)),
                })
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

    /// Ends every process, and takes what they left in the pipes.
    pub fn stop(mut self, mut end: End, resources: &mut Resources) -> Ended {
        let by_force = !matches!(end, End::Exited(_) | End::Failed { .. });
        let is_outlived = self.outlived.is_some();
        let census = (by_force || is_outlived).then(|| Census::take(&self.view, 0).ok()).flatten();
        let killed_processes = census.filter(|_| is_outlived).map_or(0, |census| census.processes);
        let is_shm_full = is_shared_memory_full(&self.view);
        let account = usage::fuller(resources.end_processes(by_force), census.map(|census| census.account));
        let mut piece = Vec::new();
        for index in (0..2).cycle().take(LAST_READS_MAX) {
            match self.read_once(index, &mut piece) {
                Ok(true) => {}
                Ok(false) => self.pipes[index] = None,
                Err(error) => (end, self.pipes) = (End::Broken(error), [None, None]),
            }
        }
        let Self { launched, output, baseline, input_bytes, monitor, quota_watch, .. } = self;
        Ended {
            end,
            launched,
            output: output.finish(),
            account,
            baseline,
            input_bytes,
            sampled: monitor.sampled,
            quota_watch,
            is_shm_full,
            killed_processes,
        }
    }
}

/// The result gives the limits that were read at the gate, which is only true if nothing changed them since.
fn limits_still_hold(resources: &Resources, limits: &ProfileLimits) -> anyhow::Result<()> {
    let Some(cgroup) = &resources.cgroup else { return Ok(()) };
    let read = cgroup.limits().context("the cgroup's limits were changed while the operation ran")?;
    ensure!(read == CgroupLimits::planned(limits, resources.host.disk), "the cgroup's limits were changed to {read:?}");
    Ok(())
}
