//! Live sandboxes. The routes leave messages in a [`LiveSandbox`], and the [`Clerk`] on its thread answers them.

mod archive;
mod clerk;
mod lines;
mod places;
mod receipt;
mod routes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use protocol::wire::{ApiError, CommandRequest, Digest, ErrorCode, OpId};
use sandbox::Sandbox;
use sandbox::command::{CommandHandle, FrozenWork, KILL_PATIENCE};
use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};

pub use self::clerk::Clerk;
use self::lines::Lines;
pub use self::places::{Place, Places};
pub use self::routes::routes;
use crate::spool::Spool;

type Reply<T> = oneshot::Sender<Result<T, ApiError>>;

/// A command as it was asked for.
struct Asked {
    request: CommandRequest,
    hash: Digest,
    /// Its share of `maxRequestBytes`, until its org answers for it.
    memory: Option<OwnedSemaphorePermit>,
}

enum Message {
    Run(Box<Asked>, Reply<Lines>),
    Follow(OpId, Reply<Lines>),
    /// Whether a command of this id has ever been started.
    Knows(OpId, Reply<bool>),
    Freeze(FrozenWork),
}

/// A command that has no receipt yet.
#[derive(Clone)]
struct RunningCommand {
    hash: Digest,
    handle: Arc<CommandHandle>,
    /// A piped command has none.
    spool: Option<Arc<Spool>>,
    has_open_stdin: bool,
}

struct Shared {
    /// By their numbers.
    messages: BTreeMap<u64, Message>,
    last_message: u64,
    running: BTreeMap<OpId, RunningCommand>,
    used_at: Instant,
    is_closing: bool,
    is_draining: bool,
    has_ended: bool,
}

pub struct LiveSandbox {
    handle: Arc<CommandHandle>,
    shared: Mutex<Shared>,
    opening: watch::Sender<Option<Bytes>>,
}

/// Takes a message back if its sender leaves first, since a payload can stall the thread that reads them.
struct Posted<'a>(&'a LiveSandbox, u64);

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        self.0.shared.lock().messages.remove(&self.1);
    }
}

fn ended() -> ApiError {
    ApiError::new(ErrorCode::SandboxEnded, "the sandbox has ended; its result says why")
}

impl LiveSandbox {
    pub fn new(handle: Arc<CommandHandle>) -> Self {
        let (messages, last_message, running, is_closing, is_draining, has_ended) = Default::default();
        let shared =
            Shared { messages, last_message, running, used_at: Instant::now(), is_closing, is_draining, has_ended };
        Self { handle, shared: Mutex::new(shared), opening: watch::Sender::new(None) }
    }

    pub fn is_open(&self) -> bool {
        self.opening.borrow().is_some()
    }

    /// Restarts its idle time.
    fn touch(&self) {
        self.shared.lock().used_at = Instant::now();
    }

    fn post(&self, message: Message) -> Posted<'_> {
        let shared = &mut *self.shared.lock();
        shared.last_message += 1;
        if !shared.has_ended {
            shared.messages.insert(shared.last_message, message);
            shared.used_at = Instant::now();
            self.handle.ring();
        }
        Posted(self, shared.last_message)
    }

    async fn ask<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T, ApiError> {
        let (reply, answer) = oneshot::channel();
        let _posted = self.post(message(reply));
        answer.await.map_err(|_| ended())?
    }

    /// Runs `work` on the sandbox's thread, while its processes are stopped.
    pub async fn frozen<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Sandbox) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let unstopped = |error: anyhow::Error| ApiError::new(ErrorCode::Internal, error.to_string());
        self.ask(|reply| {
            Message::Freeze(Box::new(move |sandbox| drop(reply.send(sandbox.map_err(unstopped).and_then(work)))))
        })
        .await
    }

    fn close(&self) {
        self.shared.lock().is_closing = true;
        self.handle.postpone(Instant::now() + KILL_PATIENCE);
        self.handle.ring();
    }

    /// It takes no more commands, and ends as soon as none is running.
    pub fn drain(&self) {
        self.shared.lock().is_draining = true;
        self.handle.ring();
    }

    /// Whoever still waits for an answer hears that it has ended.
    pub fn end(&self) {
        let mut shared = self.shared.lock();
        shared.has_ended = true;
        shared.messages.clear();
    }
}
