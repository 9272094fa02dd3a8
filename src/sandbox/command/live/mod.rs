//! Many commands in one sandbox, side by side, from its opening to its end.

mod freeze;
mod running;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{bail, ensure};
use controls::faults::{Step, checkpoint};
use disk::Exhausted;
use nix::poll::PollFlags;
use policy::Root;
use policy::plan::environment::Environment;
use protocol::wire::{Digest, EndedBy, Landlock};
use sys::process::Account;

use self::running::Underway;
use super::output::Finished;
use super::streams::{self, Ready, read_piece};
use super::{Command, CommandHandle, End, Overdue};
use crate::Sandbox;
use crate::gate::{Heard, Report};
use crate::host::cgroup::Refusals;
use crate::host::load::{Booking, Demand};
use crate::usage::Census;

/// How long a kill may take. After that the watchdog ends the sandbox, since its thread may be stalled.
pub const KILL_PATIENCE: Duration = Duration::from_secs(60);
/// Beyond this many, the pipe that has been left longest is closed.
const LEFT_PIPES_MAX: usize = 256;
const FIRST_LOOK: Duration = Duration::from_millis(10);
const REST: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(600));

/// Where a live sandbox gets its orders, and reports.
pub trait Desk {
    /// What the desk keeps with each command.
    type Ticket;

    fn opened(&mut self, landlock: &Landlock, at: SystemTime) -> anyhow::Result<()>;
    /// Whoever leaves an order rings the sandbox's handle.
    fn next_order(&mut self) -> Option<Order<Self::Ticket>>;
    fn ended(&mut self, ticket: Self::Ticket, ended: CommandEnded) -> anyhow::Result<()>;
    /// When the sandbox will have been idle for too long, unless a command is running.
    fn idle_at(&self) -> Instant;
}

/// Work on a sandbox whose processes are stopped.
pub type FrozenWork = Box<dyn FnOnce(anyhow::Result<&Sandbox>) + Send>;

pub enum Order<T> {
    Run(Box<LiveCommand>, T),
    Freeze(FrozenWork),
    Close,
}

pub struct LiveCommand {
    /// An empty `cwd` is the sandbox's default.
    pub command: Command<'static>,
    pub handle: Arc<CommandHandle>,
    pub timeout: Option<Duration>,
}

pub struct CommandEnded {
    pub end: End,
    pub output: Finished,
    /// How much it was fed, and the hash of that.
    pub stdin: (u64, Digest),
    pub started_at: SystemTime,
    pub duration: Duration,
    pub account: Account,
    /// What the whole sandbox was refused while it ran.
    pub refusals: Refusals,
    pub full_roots: Vec<(Root, Exhausted)>,
}

#[derive(Clone, Copy)]
enum Event {
    Report,
    Bell,
    MemoryHigh,
    CommandBell(u32),
    Stream(u32, Ready),
    Left(usize),
}

pub(super) struct Live<'a, D: Desk> {
    sandbox: &'a mut Sandbox,
    handle: &'a CommandHandle,
    booking: &'a Booking,
    desk: &'a mut D,
    environment: Environment,
    /// The other times here count from it.
    started: Instant,
    commands: BTreeMap<u32, (Underway, D::Ticket)>,
    last_number: u32,
    /// Of ended commands. What their background processes write is dropped, so that those get no SIGPIPE.
    left_pipes: VecDeque<File>,
    /// When a command last ran or the CPU time last grew, and that CPU time.
    active: (Duration, Duration),
    piece: Vec<u8>,
}

impl<'a, D: Desk> Live<'a, D> {
    pub fn new(
        sandbox: &'a mut Sandbox,
        handle: &'a CommandHandle,
        booking: &'a Booking,
        desk: &'a mut D,
        started: Instant,
    ) -> Self {
        let (environment, (commands, last_number, left_pipes, active, piece)) =
            (sandbox.environment(), Default::default());
        Self { sandbox, handle, booking, desk, environment, started, commands, last_number, left_pipes, active, piece }
    }

    /// However it ends, each command that is still running is killed and reported first.
    pub fn serve(mut self) -> anyhow::Result<End> {
        self.booking.set(Demand::default());
        self.sandbox.monitor.due = Duration::MAX;
        let end = self.follow();
        let _ = self.sandbox.gate.signal(-1, libc::SIGKILL);
        let mut reported = Ok(());
        while let Some((_, (mut underway, ticket))) = self.commands.pop_first() {
            underway.cut_short();
            reported = reported.and(self.conclude(underway, ticket));
        }
        end.and_then(|end| reported.map(|()| end))
    }

    fn follow(&mut self) -> anyhow::Result<End> {
        let lifetime = Duration::from_millis(self.sandbox.limits.timeout_ms);
        let mut events = vec![Event::Bell];
        loop {
            let mut has_orders = false;
            for &event in &events {
                match event {
                    Event::Report if !self.hear()? => return Ok(End::Vanished),
                    Event::Report => {}
                    Event::Bell => has_orders = true,
                    Event::MemoryHigh if self.sandbox.monitor.follow_brake(&mut self.sandbox.resources)? => {
                        self.sandbox.monitor.due = Duration::ZERO;
                    }
                    Event::MemoryHigh => {}
                    Event::CommandBell(number) => {
                        self.commands.get_mut(&number).map_or(Ok(()), |(underway, _)| underway.obey(self.sandbox))?
                    }
                    Event::Stream(number, ready) => self
                        .commands
                        .get_mut(&number)
                        .map_or(Ok(()), |(underway, _)| underway.serve(ready, &mut self.piece))?,
                    Event::Left(_) => {}
                }
            }
            // From the last, so that the indices hold.
            for &event in events.iter().rev() {
                if let Event::Left(index) = event
                    && !matches!(read_piece(&self.left_pipes[index], &mut self.piece), Ok(Some(_)))
                {
                    self.left_pipes.remove(index);
                }
            }
            if let Some(overdue) = self.look()? {
                return Ok(End::Overdue(overdue));
            }
            self.advance_commands()?;
            if has_orders && !self.take_orders(lifetime)? {
                return Ok(End::Closed(EndedBy::Close));
            }

            let now = self.started.elapsed();
            let idle_at = self.commands.is_empty().then(|| self.desk.idle_at().saturating_duration_since(self.started));
            if self.handle.interruption().is_some() {
                return Ok(End::Overdue(Overdue::Interrupted));
            } else if now >= lifetime {
                return Ok(End::Closed(EndedBy::Lifetime));
            } else if idle_at.is_some_and(|at| now >= at) {
                return Ok(End::Closed(EndedBy::Idle));
            }
            let credit = self.sandbox.monitor.sampled.credit;
            let underway = || self.commands.values().map(|(underway, _)| underway);
            let must_be_gone =
                underway().filter_map(|one| one.kill_at(credit)).map(|at| at.saturating_add(KILL_PATIENCE));
            self.handle.postpone(self.started + must_be_gone.fold(lifetime, Duration::min));
            let due = underway().filter_map(|one| one.due(credit)).chain(idle_at).chain([self.sandbox.monitor.due]);
            events = self.wait(due.fold(lifetime, Duration::min).saturating_sub(now))?;
        }
    }

    fn wait(&mut self, patience: Duration) -> nix::Result<Vec<Event>> {
        if self.commands.is_empty() && self.left_pipes.is_empty() {
            self.piece = Vec::new();
        }
        let own = [
            (Event::Report, Some(self.sandbox.gate.as_fd()), PollFlags::POLLIN),
            (Event::Bell, Some(self.handle.as_fd()), PollFlags::POLLIN),
            (Event::MemoryHigh, self.sandbox.resources.brake.as_ref().map(AsFd::as_fd), PollFlags::POLLPRI),
        ];
        let of_commands = self.commands.iter().flat_map(|(&number, (underway, _))| {
            let streams = underway.sources().map(move |(ready, fd, flags)| (Event::Stream(number, ready), fd, flags));
            streams.chain([(Event::CommandBell(number), Some(underway.handle.as_fd()), PollFlags::POLLIN)])
        });
        let left = self.left_pipes.iter().enumerate();
        let left = left.map(|(index, pipe)| (Event::Left(index), Some(pipe.as_fd()), PollFlags::POLLIN));
        streams::wait(own.into_iter().chain(of_commands).chain(left), patience)
    }

    /// Takes all reports, so that the shell never waits for us while we wait for it. Says whether it is still there.
    fn hear(&mut self) -> anyhow::Result<bool> {
        while self.sandbox.gate.has_report()? {
            let Some(Heard { report, command, account, .. }) = self.sandbox.gate.receive()? else { return Ok(false) };
            if let (0, Report::Failed { stage, errno }) = (command, report) {
                bail!("the shell failed at {stage:?}: {errno}");
            }
            ensure!((1..=self.last_number).contains(&command), "the shell reported {report:?} out of turn");
            if let Some((underway, _)) = self.commands.get_mut(&command) {
                underway.hear(report, account)?;
            }
        }
        Ok(true)
    }

    /// The longer nothing has happened, the more rarely it looks.
    fn look(&mut self) -> anyhow::Result<Option<Overdue>> {
        let (now, Sandbox { monitor, resources, limits, .. }) = (self.started.elapsed(), &mut *self.sandbox);
        if now < monitor.due {
            return Ok(None);
        }
        let reading = monitor.look(resources, limits, self.booking, now)?;
        self.handle.report(reading);
        if !self.commands.is_empty() || reading.cpu_time != self.active.1 {
            self.active = (now, reading.cpu_time);
        } else {
            monitor.due = now + ((now - self.active.0) * 4).clamp(REST.0, REST.1);
        }
        let is_out_of_cpu = limits.cpu_time_ms.is_some_and(|limit| reading.cpu_time > Duration::from_millis(limit));
        Ok(is_out_of_cpu.then_some(Overdue::CpuTime))
    }

    fn advance_commands(&mut self) -> anyhow::Result<()> {
        let (sandbox, mut is_busy) = (&*self.sandbox, None);
        let mut is_busy =
            || *is_busy.get_or_insert_with(|| Census::take(&sandbox.view, 1).is_ok_and(|all| all.runnable > 0));
        let mut ended = Vec::new();
        for (number, (underway, _)) in &mut self.commands {
            ended.extend(underway.advance(sandbox, &mut is_busy)?.then_some(*number));
        }
        for (underway, ticket) in Vec::from_iter(ended.iter().filter_map(|number| self.commands.remove(number))) {
            self.conclude(underway, ticket)?;
        }
        Ok(())
    }

    fn conclude(&mut self, underway: Underway, ticket: D::Ticket) -> anyhow::Result<()> {
        let (ended, left) = underway.finish(self.sandbox, &mut self.piece);
        self.left_pipes.extend(left.into_iter().flatten());
        self.left_pipes.drain(..self.left_pipes.len().saturating_sub(LEFT_PIPES_MAX));
        self.desk.ended(ticket, ended)
    }

    /// Takes one order in each round, between two looks at the reports. Says whether the sandbox stays open.
    fn take_orders(&mut self, lifetime: Duration) -> anyhow::Result<bool> {
        self.handle.silence();
        match self.desk.next_order() {
            None => {}
            Some(Order::Close) => return checkpoint(Step::Close).map(|()| false),
            Some(Order::Run(command, ticket)) => self.run(*command, ticket)?,
            Some(Order::Freeze(work)) => {
                self.handle.postpone(self.started + lifetime);
                let began = Instant::now();
                freeze::during(self.sandbox, work)?;
                self.commands.values_mut().for_each(|(underway, _)| underway.was_paused(began.elapsed()));
            }
        }
        Ok(true)
    }

    fn run(&mut self, mut live: LiveCommand, ticket: D::Ticket) -> anyhow::Result<()> {
        let now = self.started.elapsed();
        if self.commands.is_empty() && now > self.active.0 + REST.0 {
            self.sandbox.monitor.resume(now, now + FIRST_LOOK);
        }
        self.active.0 = now;
        self.last_number += 1;
        let go = &mut live.command.go;
        (go.command, go.cwd_exists) = (self.last_number, !go.cwd.is_empty());
        if go.cwd.is_empty() {
            go.cwd = self.sandbox.default_cwd().to_owned();
        }
        self.sandbox.monitor.due = self.sandbox.monitor.due.min(now + REST.0);
        let underway = Underway::start(self.sandbox, live, self.environment.clone(), self.started);
        self.commands.insert(self.last_number, (underway, ticket));
        self.advance_commands()
    }
}
