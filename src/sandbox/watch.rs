//! Follows a sandbox from GO until its processes are gone.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::confine::interpreter_of;
use super::gate::{Exit, Gate, Report, Stage};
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
        self.launched.duration = self.started.elapsed();
        let end = end.and_then(|end| limits_still_hold(resources, limits).map(|()| end));
        match (job.control.dismiss_watchdog(), end.unwrap_or_else(End::Broken)) {
            (Some(overdue), _) => End::Overdue(overdue),
            (None, End::Exited(_)) if self.launched.duration > timeout => End::Overdue(Overdue::Deadline),
            (None, end) => end,
        }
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
        let mut piece = Vec::new();
        loop {
            let next = [place_at, cpu_check_at].into_iter().flatten().fold(timeout, Duration::min);
            let [report, bell, stdin, stdout, stderr] = self.wait(job, next.saturating_sub(self.started.elapsed()))?;
            if let Some(end) = report.then(|| self.hear(job)).transpose()?.flatten() {
                return Ok(end);
            }
            let now = self.started.elapsed();
            if place_at.take_if(|at| now >= *at || stdout || stderr).is_some() {
                // Only its name is at stake, so the operation goes on if this fails.
                let _ = resources.workspace.place(&resources.host.workspaces, &job.submitted.dispatch.key());
            }
            if stdin {
                self.stdin.advance()?;
            }
            for (index, _) in [stdout, stderr].into_iter().enumerate().filter(|(_, is_ready)| *is_ready) {
                self.read_once(index, &mut piece)?;
            }
            if bell {
                job.control.silence();
            }
            if controls::without(Layer::Supervisor) {
                continue;
            } else if job.control.interruption().is_some() {
                return Ok(End::Overdue(Overdue::Interrupted));
            } else if now >= timeout {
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

    /// Which of the gate, the control's bell and the three pipes need attention.
    fn wait(&self, job: &Job, patience: Duration) -> nix::Result<[bool; 5]> {
        let may_read = !self.output.is_behind();
        let [stdout, stderr] = self.pipes.each_ref().map(|pipe| pipe.as_ref().filter(|_| may_read).map(AsFd::as_fd));
        let sources = [Some(self.gate.as_fd()), Some(job.control.as_fd()), self.stdin.pipe(), stdout, stderr];
        let events = |index| if index == 2 { PollFlags::POLLOUT } else { PollFlags::POLLIN };
        let mut polled: Vec<_> =
            sources.iter().enumerate().filter_map(|(index, fd)| Some(PollFd::new((*fd)?, events(index)))).collect();
        match ppoll(&mut polled, Some(patience.into()), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
        }
        let mut answers = polled.iter().map(|fd| fd.any().unwrap_or(true));
        Ok(sources.map(|source| source.is_some() && answers.next() == Some(true)))
    }

    fn hear(&mut self, job: &Job) -> anyhow::Result<Option<End>> {
        let landlock = &mut self.launched.landlock;
        Ok(match self.gate.receive()?.map(|(report, _)| report) {
            None => Some(End::Vanished),
            Some(Report::Confined { applied }) => {
                landlock.ruleset_applied |= applied;
                ensure!(applied == landlock.available, "the payload's Landlock ruleset was not applied");
                None
            }
            Some(Report::Exited(exit)) => {
                ensure!(
                    landlock.ruleset_applied == landlock.available,
                    "the shell did not attest the payload's ruleset"
                );
                Some(End::Exited(exit))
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
        let sampled = by_force.then(|| usage::sample(&self.view).ok()).flatten();
        let account = usage::fuller(resources.end_processes(by_force), sampled);
        let mut piece = Vec::new();
        for index in (0..2).cycle().take(LAST_READS_MAX) {
            match self.read_once(index, &mut piece) {
                Ok(true) => {}
                Ok(false) => self.pipes[index] = None,
                Err(error) => (end, self.pipes) = (End::Broken(error), [None, None]),
            }
        }
        let Self { launched, output, baseline, input_bytes, .. } = self;
        Ended { end, launched, output: output.finish(), account, baseline, input_bytes }
    }
}

/// The result gives the limits that were read at the gate, which is only true if nothing changed them since.
fn limits_still_hold(resources: &Resources, limits: &ProfileLimits) -> anyhow::Result<()> {
    let Some(cgroup) = &resources.cgroup else { return Ok(()) };
    let read = cgroup.limits().context("the cgroup's limits were changed while the operation ran")?;
    ensure!(read == CgroupLimits::planned(limits, resources.host.disk), "the cgroup's limits were changed to {read:?}");
    Ok(())
}
