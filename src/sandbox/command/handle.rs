//! How the rest of the daemon reaches an operation, or a command of a live sandbox.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
use policy::admission::Verdict;
use protocol::wire::{ApiError, Control, ErrorCode, Reason, TerminalSize};
use tokio::sync::{Notify, oneshot};

use super::stdin::Piece;
use super::watchdog::{Overdue, Watchdog};
use crate::usage::Reading;

/// More signals than this are not kept for a command that has not taken them yet.
const SIGNALS_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    Cancel,
    Shutdown,
    DiskFull,
    /// Of a live sandbox's command.
    SandboxEnded,
}

impl From<Interruption> for Verdict {
    fn from(interruption: Interruption) -> Self {
        match interruption {
            Interruption::Cancel => Self::new(Reason::Cancelled, "the operation was cancelled"),
            Interruption::SandboxEnded => Self::new(Reason::Cancelled, "its sandbox ended while it ran"),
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
    /// When `guard` next looks, unless it is woken.
    looks_at: Option<Instant>,
    piece: Option<Piece>,
    size: Option<TerminalSize>,
    signals: Vec<i32>,
}

pub struct CommandHandle {
    state: Mutex<State>,
    bell: EventFd,
    guard_bell: Notify,
    /// How much input has been taken. Its holder is the one who writes.
    stdin_bytes: Arc<tokio::sync::Mutex<u64>>,
}

impl CommandHandle {
    pub fn new() -> nix::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { state: Mutex::default(), bell, guard_bell: Notify::new(), stdin_bytes: Arc::default() })
    }

    /// Whether the operation will end as `interruption` says. The first one wins, and none after `seal`.
    pub fn interrupt(&self, interruption: Interruption) -> bool {
        let mut state = self.state.lock();
        if !state.is_sealed && state.interruption.is_none() {
            state.interruption = Some(interruption);
            self.ring();
            self.guard_bell.notify_one();
        }
        state.interruption == Some(interruption)
    }

    pub fn interruption(&self) -> Option<Interruption> {
        self.state.lock().interruption
    }

    /// Settles whether it was interrupted, so that a cancel's answer and the result agree.
    pub fn seal(&self) -> Option<Interruption> {
        let mut state = self.state.lock();
        (state.is_sealed, state.piece) = (true, None);
        state.interruption
    }

    /// Keeps the watchdog looking, and sleeps while nothing can be overdue. It must run on another thread than the
    /// operation's.
    pub async fn guard(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(Watchdog::PERIOD).await;
            let rest_until = {
                let state = &mut *self.state.lock();
                let is_interrupted = state.interruption.is_some();
                state.looks_at = state.watchdog.as_mut().and_then(|watchdog| watchdog.look(is_interrupted));
                state.looks_at
            };
            if let Some(at) = rest_until {
                let _ = tokio::time::timeout_at(at.into(), self.guard_bell.notified()).await;
            }
        }
    }

    /// Gives a running command more input, which follows `offset` bytes, and returns the total once it has been
    /// taken. What was taken before is skipped.
    pub async fn feed(
        self: &Arc<Self>,
        offset: Option<u64>,
        mut bytes: Vec<u8>,
        is_last: bool,
    ) -> Result<u64, ApiError> {
        let mut total = Arc::clone(&self.stdin_bytes).lock_owned().await;
        let gap = || ApiError::invalid("offset", format!("must be at most {total}, which is all that has arrived"));
        let repeated = total.checked_sub(offset.unwrap_or(*total)).ok_or_else(gap)?;
        bytes.drain(..bytes.len().min(repeated as usize));
        if bytes.is_empty() && !is_last {
            return Ok(*total);
        }
        let (length, (taken, was_taken)) = (bytes.len() as u64, oneshot::channel());
        {
            let mut state = self.state.lock();
            state.piece = Some(Piece { bytes, is_last, taken }).filter(|_| !state.is_sealed);
        }
        self.ring();
        // A task of its own, so that the count stays right if the caller leaves.
        let counted = tokio::spawn(async move {
            // To close an input that nobody reads is no error.
            (was_taken.await.is_ok() || length == 0).then(|| {
                *total += length;
                *total
            })
        });
        let ended = || ApiError::new(ErrorCode::CommandEnded, "the command has ended, or its input is closed");
        counted.await.ok().flatten().ok_or_else(ended)
    }

    /// Counts the input that came with the request. It must be called before `feed`.
    pub fn count_inline_stdin(&self, bytes: u64) {
        self.stdin_bytes.try_lock().iter_mut().for_each(|total| **total = bytes);
    }

    pub fn control(&self, Control { signal, resize, cancel }: Control) {
        if cancel == Some(true) {
            self.interrupt(Interruption::Cancel);
        }
        let mut state = self.state.lock();
        state.size = resize.or(state.size);
        state.signals.extend(signal.map(u32::cast_signed));
        state.signals.truncate(SIGNALS_MAX);
        self.ring();
    }

    pub(super) fn take_piece(&self) -> Option<Piece> {
        self.state.lock().piece.take()
    }

    pub(super) fn take_size(&self) -> Option<TerminalSize> {
        self.state.lock().size.take()
    }

    pub(super) fn take_signals(&self) -> Vec<i32> {
        std::mem::take(&mut self.state.lock().signals)
    }

    pub(super) fn post(&self, watchdog: Watchdog) {
        self.state.lock().watchdog = Some(watchdog);
    }

    /// Moves the watchdog's deadline, either way.
    pub fn postpone(&self, deadline: Instant) {
        let mut state = self.state.lock();
        state.watchdog.iter_mut().for_each(|watchdog| watchdog.deadline = deadline);
        if state.looks_at.take_if(|at| deadline < *at).is_some() {
            self.guard_bell.notify_one();
        }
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
