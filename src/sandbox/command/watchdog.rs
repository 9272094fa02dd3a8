//! Ends a sandbox from another thread. A payload can hold a pipe's lock for ever, by splicing into it from an
//! idle socket, and the operation's own thread then waits in the kernel whatever its flags.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sys::process::Process;

use crate::usage::Meter;

/// What a watchdog ended a sandbox for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overdue {
    Interrupted,
    Deadline,
    CpuTime,
}

pub struct Watchdog {
    processes: Vec<Arc<Process>>,
    pub deadline: Instant,
    cpu_limit: Option<(Duration, Meter)>,
    was_overdue: bool,
    pub killed_for: Option<Overdue>,
}

impl Watchdog {
    /// The least time between two looks.
    pub(super) const PERIOD: Duration = Duration::from_millis(250);

    pub(super) fn new(processes: Vec<Arc<Process>>, deadline: Instant, cpu_limit: Option<(Duration, Meter)>) -> Self {
        Self { processes, deadline, cpu_limit, was_overdue: false, killed_for: None }
    }

    /// Kills the sandbox if it is overdue at two looks in a row, which leaves the operation's thread time to.
    /// Returns the time until which no look is needed, if there is one.
    pub(super) fn look(&mut self, is_interrupted: bool) -> Option<Instant> {
        let is_out_of_cpu =
            || self.cpu_limit.as_ref().is_some_and(|(limit, meter)| meter.cpu_time().is_ok_and(|spent| spent > *limit));
        let overdue = is_interrupted
            .then_some(Overdue::Interrupted)
            .or_else(|| (Instant::now() > self.deadline).then_some(Overdue::Deadline))
            .or_else(|| is_out_of_cpu().then_some(Overdue::CpuTime));
        if std::mem::replace(&mut self.was_overdue, overdue.is_some()) && overdue.is_some() {
            self.killed_for = self.killed_for.or(overdue);
            self.processes.iter().for_each(|process| drop(process.kill()));
        }
        (overdue.is_none() && self.cpu_limit.is_none()).then_some(self.deadline)
    }
}
