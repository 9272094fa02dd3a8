//! How the rest of the daemon interrupts an operation.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
use policy::admission::Verdict;
use protocol::wire::Reason;

use super::watchdog::{Overdue, Watchdog};
use crate::usage::Reading;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    Cancel,
    Shutdown,
    DiskFull,
}

impl From<Interruption> for Verdict {
    fn from(interruption: Interruption) -> Self {
        match interruption {
            Interruption::Cancel => Self::new(Reason::Cancelled, "the operation was cancelled"),
            Interruption::DiskFull => Self::new(
                Reason::StoreFull,
                "the org's running operations wrote more than its share of the host's data disk; run fewer at once, or \
                 delete runs, which `sandbox-supervisor runs` lists",
            ),
            Interruption::Shutdown => {
                Self::new(Reason::SupervisorStopped, "the supervisor was stopped; send the work again under a new id")
            }
        }
    }
}

#[derive(Default)]
struct State {
    interruption: Option<Interruption>,
    is_sealed: bool,
    watchdog: Option<Watchdog>,
    usage: Option<Reading>,
}

pub struct CommandHandle {
    state: Mutex<State>,
    bell: EventFd,
}

impl CommandHandle {
    pub fn new() -> nix::Result<Self> {
        Ok(Self { state: Mutex::default(), bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)? })
    }

    /// Whether the operation will end as `interruption` says. The first one wins, and none after `seal`.
    pub fn interrupt(&self, interruption: Interruption) -> bool {
        let mut state = self.state.lock();
        if !state.is_sealed && state.interruption.is_none() {
            state.interruption = Some(interruption);
            self.ring();
        }
        state.interruption == Some(interruption)
    }

    pub fn interruption(&self) -> Option<Interruption> {
        self.state.lock().interruption
    }

    /// Settles whether it was interrupted, so that a cancel's answer and the result agree.
    pub fn seal(&self) -> Option<Interruption> {
        let mut state = self.state.lock();
        state.is_sealed = true;
        state.interruption
    }

    /// To be called every `Watchdog::PERIOD`, from another thread than the operation's.
    pub fn enforce(&self) {
        let mut state = self.state.lock();
        let is_interrupted = state.interruption.is_some();
        state.watchdog.iter_mut().for_each(|watchdog| watchdog.look(is_interrupted));
    }

    pub(super) fn post(&self, watchdog: Watchdog) {
        self.state.lock().watchdog = Some(watchdog);
    }

    pub(super) fn postpone(&self, deadline: Instant) {
        self.state.lock().watchdog.iter_mut().for_each(|watchdog| watchdog.deadline = deadline);
    }

    /// What it had used at the last look. There is none in its first moments.
    pub fn usage(&self) -> Option<Reading> {
        self.state.lock().usage
    }

    pub(super) fn report(&self, usage: Reading) {
        self.state.lock().usage = Some(usage);
    }

    /// Returns what the watchdog killed the sandbox for, if it had to.
    pub(super) fn dismiss_watchdog(&self) -> Option<Overdue> {
        self.state.lock().watchdog.take()?.killed_for
    }

    /// Wakes the operation's thread to look again.
    pub fn ring(&self) {
        let _ = self.bell.write(1);
    }

    pub(super) fn silence(&self) {
        let _ = self.bell.read();
    }
}

impl AsFd for CommandHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
