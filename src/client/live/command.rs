//! What a command asks for, and how it ended.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use bytes::Bytes;
use http::Method;
use protocol::routes;
use protocol::wire::{CommandRequest, Encoding, OpId, Receipt, Status, TerminalSize};
use serde_json::Value;

use super::{Job, Sandbox, tool};
use crate::outcome::write_ending;
use crate::retry::Repeat;
use crate::{Error, Hint, fresh_name, to_json, whole_milliseconds};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
pub(super) const DEFAULT_SESSION: &str = "main";
/// Even in JSON's longest escapes, this fits a request beside the longest argv.
pub(super) const INLINE_STDIN_MAX_BYTES: usize = 256 << 10;

/// A program or a script for a live sandbox. An array or a vector of words converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Command {
    request: CommandRequest,
    script: Option<String>,
    session: String,
    env: BTreeMap<String, String>,
    stdin: Option<Bytes>,
    is_unlimited: bool,
}

impl Command {
    /// A name without a slash is looked up on the sandbox's `PATH`.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        CommandRequest::new(fresh_name("command").parse().expect("a fresh name is an id"), argv).into()
    }

    /// A script for the bash that lasts. With `cwd` or `env` it runs in a subshell, so that they do not outlast it.
    pub fn shell(script: impl Into<String>) -> Self {
        Self { script: Some(script.into()), ..Self::new([""; 0]) }
    }

    /// An id runs once. Sent again, the same command gives the same output, and runs nothing.
    pub fn id(mut self, id: OpId) -> Self {
        self.request.id = id;
        self
    }

    /// Which of the sandbox's shells takes a script.
    pub fn session(self, name: impl Into<String>) -> Self {
        Self { session: name.into(), ..self }
    }

    pub fn cwd(mut self, folder: impl Into<String>) -> Self {
        self.request.cwd = Some(folder.into());
        self
    }

    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// All of its input, or with `open_stdin` the start of it.
    pub fn stdin(self, bytes: impl Into<Bytes>) -> Self {
        Self { stdin: Some(bytes.into()), ..self }
    }

    pub fn open_stdin(mut self) -> Self {
        self.request.open_stdin = Some(true);
        self
    }

    pub fn terminal(mut self, rows: u16, columns: u16) -> Self {
        self.request.terminal = Some(TerminalSize { rows, columns });
        self
    }

    /// The default is ten minutes for `run`, and none for `start`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout_ms = Some(whole_milliseconds(timeout));
        self
    }

    pub fn no_timeout(mut self) -> Self {
        (self.request.timeout_ms, self.is_unlimited) = (None, true);
        self
    }

    /// Beyond it the middle of the output is cut, and the program goes on.
    pub fn output_max_bytes(mut self, bytes: u64) -> Self {
        self.request.output_max_bytes = Some(bytes);
        self
    }

    /// Makes standard error the same pipe as standard output, so that their lines keep their order.
    pub fn merge_streams(mut self) -> Self {
        self.request.merge_streams = Some(true);
        self
    }

    /// Its output has no bound and is not kept. It waits for its [`Job`] to read, and ends if that is dropped.
    pub fn piped(mut self) -> Self {
        self.request.piped = Some(true);
        self
    }

    pub(super) fn waited_for(self) -> Self {
        if self.is_unlimited || self.request.timeout_ms.is_some() { self } else { self.timeout(DEFAULT_TIMEOUT) }
    }

    pub(super) fn in_background(self) -> Self {
        let has_input = self.stdin.is_some() || self.request.stdin.is_some() || self.request.open_stdin.is_some();
        if has_input { self } else { self.open_stdin() }
    }
}

impl From<CommandRequest> for Command {
    fn from(request: CommandRequest) -> Self {
        let session = DEFAULT_SESSION.to_owned();
        Self { request, script: None, session, env: BTreeMap::new(), stdin: None, is_unlimited: false }
    }
}

impl<Word: Into<String>, const COUNT: usize> From<[Word; COUNT]> for Command {
    fn from(argv: [Word; COUNT]) -> Self {
        Self::new(argv)
    }
}

impl<Word: Into<String>> From<Vec<Word>> for Command {
    fn from(argv: Vec<Word>) -> Self {
        Self::new(argv)
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn scoped(script: String, cwd: Option<String>, assignments: &[String]) -> String {
    let exports = assignments.iter().map(|assignment| format!("export -- {} && ", quoted(assignment)));
    let setup: String = cwd.map(|cwd| format!("cd -- {} && ", quoted(&cwd))).into_iter().chain(exports).collect();
    if setup.is_empty() { script } else { format!("({setup}eval -- {})", quoted(&script)) }
}

impl Sandbox {
    /// Turns a script and variables, which the protocol does not know, into argv.
    pub(super) async fn launch(&self, mut command: Command) -> Result<Job, Error> {
        if let Some(script) = command.script.take() {
            let script = scoped(script, command.request.cwd.take(), &tool::assignments(&command.env)?);
            self.start_session(tool::argv(["shell-start", &command.session])).await?;
            command.request.argv = tool::argv(["shell", &command.session].into_iter().chain(tool::words(&script)));
        } else {
            let env = self.env().await?.clone().into_iter().chain(std::mem::take(&mut command.env)).collect();
            command.request.argv = tool::with_env(&env, command.request.argv)?;
        }
        self.send(command).await
    }

    pub(super) async fn send(&self, Command { mut request, stdin, .. }: Command) -> Result<Job, Error> {
        request.cwd = request.cwd.map(|cwd| self.resolve(&cwd)).or_else(|| self.cwd.as_deref().map(str::to_owned));
        let stays_open = request.open_stdin == Some(true) || request.terminal.is_some();
        match &stdin {
            Some(bytes) if bytes.len() > INLINE_STDIN_MAX_BYTES => request.open_stdin = Some(true),
            Some(bytes) => {
                let (text, encoding) = Encoding::encode(bytes.to_vec());
                (request.stdin, request.stdin_encoding) = (Some(text), Some(encoding));
            }
            None => {}
        }
        let body = to_json(&request);
        let (_, hash) = CommandRequest::parse(&body).map_err(Error::Refused)?;
        let repeat = if request.piped == Some(true) { Repeat::Never } else { Repeat::Safe };
        let answer = self.client().ask(Method::POST, &self.route(routes::COMMANDS), body, repeat).await?;
        let job = Job::begin(self.clone(), request.id, Some(hash), repeat, answer).await?;
        if let Some(bytes) = stdin.filter(|bytes| bytes.len() > INLINE_STDIN_MAX_BYTES) {
            job.input().write_first(bytes, !stays_open).await;
        }
        Ok(job)
    }
}

/// A command that has ended. It dereferences to its receipt, which has verified unless the client does not verify.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completed {
    pub receipt: Receipt,
    /// The receipt as it arrived. Keep this one as evidence.
    pub raw: Value,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// What stopped the program besides the `message`, and what to change.
    pub hints: Vec<Hint>,
}

impl Completed {
    /// With U+FFFD for what is not UTF-8.
    pub fn stdout_text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// With U+FFFD for what is not UTF-8.
    pub fn stderr_text(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }

    /// Whether it ended by itself with the exit code 0.
    pub fn success(&self) -> bool {
        self.status == Status::Ok && self.exit_code == Some(0)
    }

    /// Makes anything but a success an [`Error::Command`].
    pub fn check(self) -> Result<Self, Error> {
        if self.success() { Ok(self) } else { Err(Error::Command(Box::new(self))) }
    }
}

impl Deref for Completed {
    type Target = Receipt;

    fn deref(&self) -> &Receipt {
        &self.receipt
    }
}

/// How it ended, its last complaint if it failed, and then a line for each hint.
impl fmt::Display for Completed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_ending(formatter, self.status, self.reason.as_ref(), self.exit_code, self.signal)?;
        let stderr = String::from_utf8_lossy(&self.stderr[self.stderr.len().saturating_sub(1000)..]);
        let complaint = stderr.trim_end().lines().next_back().filter(|_| !self.success());
        self.message.as_deref().or(complaint).iter().try_for_each(|cause| write!(formatter, ": {cause}"))?;
        self.hints.iter().try_for_each(|hint| write!(formatter, "\n{hint}"))
    }
}
