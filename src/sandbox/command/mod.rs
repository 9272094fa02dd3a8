//! One command in a sandbox: what it runs, its streams, its deadline and how it ends.

mod handle;
mod output;
mod pipes;
mod stdin;
mod stream_files;
mod watch;
mod watchdog;

use std::borrow::Cow;
use std::os::fd::OwnedFd;

use anyhow::Context;
use controls::Layer;
use controls::faults::{Step, checkpoint};
use policy::admission::Verdict;

pub use self::handle::{CommandHandle, Interruption};
pub use self::output::{Delivered, Forward, Output};
pub(crate) use self::pipes::{Pipes, from_sandbox};
use self::stdin::Feed;
pub use self::stream_files::StreamFiles;
pub use self::watch::{End, Ended, Running};
pub use self::watchdog::{Overdue, Watchdog};
use crate::Sandbox;
use crate::confine::{Allowlist, Rules};
use crate::gate::Go;

pub struct Command<'a> {
    /// Its environment comes from the sandbox.
    pub go: Go,
    pub stdin: Stdin<'a>,
    pub output: Output,
    pub merges_streams: bool,
}

pub enum Stdin<'a> {
    /// Fed through a pipe.
    Bytes(Cow<'a, [u8]>),
    File(OwnedFd),
}

impl Sandbox {
    /// Says what its command may execute. An error may be a `Verdict`.
    pub fn allow(&mut self, allowlist: &Allowlist<'_>) -> anyhow::Result<()> {
        let (host, blueprint) = (&self.resources.host, &self.blueprint);
        allowlist.apply(host, &blueprint.profile, &self.view, self.rules.as_mut())
    }

    /// Sends GO. After an error, which may be a `Verdict`, no payload has run.
    pub fn start<'a>(&mut self, command: Command<'a>, handle: &CommandHandle) -> anyhow::Result<Running<'a>> {
        let Command { mut go, stdin, output, merges_streams } = command;
        if go.handler.spawns() {
            go.environment = self.environment();
            go.resident_bytes = self.resources.host.machines.size(&self.limits).resident_bytes();
        }
        let Pipes { stdin: ours, output: pipes, theirs: [first, second, third] } =
            self.pipes.take().context("the sandbox has had its command")?;
        let (first, feed) = match stdin {
            Stdin::Bytes(bytes) => (first, Feed::new(ours, bytes)),
            Stdin::File(file) => (file, Feed::new(ours, Cow::default())),
        };
        let third = if merges_streams { second.try_clone()? } else { third };
        let ruleset = self.rules.take().map(Rules::finish).transpose()?;
        handle.interruption().map_or(Ok(()), |interruption| Err(Verdict::from(interruption)))?;
        checkpoint(Step::Go)?;
        if controls::without(Layer::Shell) {
            self.gate.expose_shell()?;
        }
        let running = Running::new(self, &go, pipes, feed, output);
        self.gate.go(&go, [first, second, third], ruleset).map(|()| running)
    }
}
