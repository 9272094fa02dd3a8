//! One command in a sandbox: what it runs, its streams, its deadline and how it ends.

mod handle;
mod live;
mod output;
mod pipes;
mod stdin;
mod stream_files;
mod streams;
mod watch;
mod watchdog;

use std::borrow::Cow;
use std::os::fd::OwnedFd;

use anyhow::Context;
use controls::Layer;
use controls::faults::{Step, checkpoint};
use policy::admission::Verdict;
use policy::plan::environment::Environment;
use protocol::wire::TerminalSize;

pub use self::handle::{CommandHandle, Interruption};
pub use self::live::{CommandEnded, Desk, FrozenWork, KILL_PATIENCE, LiveCommand, Order};
pub use self::output::{Delivered, Forward, Output};
pub(crate) use self::pipes::{Pipes, from_sandbox};
pub use self::stream_files::StreamFiles;
use self::streams::Streams;
pub use self::watch::{End, Ended, Running};
pub use self::watchdog::Overdue;
use crate::Sandbox;
use crate::confine::{Allowlist, Rules};
use crate::gate::Go;

pub struct Command<'a> {
    /// Its environment comes from the sandbox.
    pub go: Go,
    pub stdin: Stdin<'a>,
    pub output: Output,
    pub merges_streams: bool,
    pub terminal: Option<TerminalSize>,
}

impl Command<'_> {
    /// Adds to its GO what comes from the sandbox.
    fn complete(&mut self, sandbox: &Sandbox, environment: Environment) {
        self.go.environment = environment;
        self.go.resident_bytes = sandbox.resources.host.machines.size(&sandbox.limits).resident_bytes();
        self.go.has_terminal = self.terminal.is_some();
        if self.go.has_terminal {
            self.go.environment.entry("TERM".to_owned()).or_insert_with(|| "xterm-256color".to_owned());
        }
    }
}

pub enum Stdin<'a> {
    /// Fed through a pipe.
    Bytes(Cow<'a, [u8]>),
    /// The same, and more may come through the command's handle.
    Open(Cow<'a, [u8]>),
    File(OwnedFd),
}

impl Sandbox {
    /// Says what its command may execute. An error may be a `Verdict`.
    pub fn allow(&mut self, allowlist: &Allowlist<'_>) -> anyhow::Result<()> {
        allowlist.apply(&self.blueprint.catalog, &self.blueprint.profile, &self.view, self.rules.as_mut())
    }

    /// Sends GO. After an error, which may be a `Verdict`, no payload has run.
    pub fn start<'a>(&mut self, mut command: Command<'a>, handle: &CommandHandle) -> anyhow::Result<Running<'a>> {
        if command.go.handler.spawns() {
            command.complete(self, self.environment());
        }
        let Command { go, stdin, output, merges_streams, terminal } = command;
        let ready = self.pipes.take().context("the sandbox has had its command")?;
        let pipes = if terminal.is_some() { Pipes::for_command(self, terminal) } else { Ok(ready) };
        let (streams, theirs) = Streams::new(pipes, stdin, output, merges_streams);
        let theirs = theirs?;
        let ruleset = self.rules.take().map(Rules::finish).transpose()?;
        handle.interruption().map_or(Ok(()), |interruption| Err(Verdict::from(interruption)))?;
        checkpoint(Step::Go)?;
        if controls::without(Layer::Shell) {
            self.gate.expose_shell()?;
        }
        let running = Running::new(self, &go, streams);
        self.gate.go(&go, theirs, ruleset).map(|()| running)
    }
}
