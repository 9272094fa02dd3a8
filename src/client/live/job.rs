//! A command's output as it is written, read on across broken connections.

use std::io;
use std::ops::Deref;
use std::time::{Duration, Instant};

use http::{Method, Response};
use protocol::routes;
use protocol::verify::{self, ExpectedCommand, Received};
use protocol::wire::{ApiError, Chunk, Digest, OpId, Receipt, Started, Status, Stream};
use reqwest::Body;
use serde_json::Value;

use super::{Completed, Input, Sandbox};
use crate::hints::{self, STDERR_TAIL_BYTES};
use crate::retry::{Patience, Repeat};
use crate::transport::{Lines, TransportError};
use crate::{ANSWER_MAX_BYTES, Error, parsed};

/// An answer that has lasted this long was healthy, so its end starts a new count of failures.
const HEALTHY_AFTER: Duration = Duration::from_secs(1);

/// A command that has started. It dereferences to its [`Input`], of which other tasks can have clones.
///
/// Dropping it does not end the command, and [`Sandbox::job`] finds it again.
pub struct Job {
    sandbox: Sandbox,
    id: OpId,
    input: Input,
    request_hash: Option<Digest>,
    repeat: Repeat,
    answer: Option<(Lines, Instant)>,
    lines_read: u64,
    patience: Patience,
    pid: Option<u32>,
    /// Output that came where the start was expected.
    early: Option<(Stream, Vec<u8>)>,
    received: Received,
    complaints: Vec<u8>,
    receipt: Option<(Receipt, Value)>,
}

impl Sandbox {
    /// The command with this id, running or ended, with its output from the start.
    pub async fn job(&self, id: &str) -> Result<Job, Error> {
        let id = id.parse().map_err(Error::invalid("id"))?;
        let answer = self.lines_of(&id, 0).await?;
        Job::begin(self.clone(), id, None, Repeat::Safe, answer).await
    }

    async fn lines_of(&self, id: &OpId, from: u64) -> Result<Response<Body>, Error> {
        let route = format!("{}?from={from}", routes::of_command(routes::COMMAND, self.key(), id));
        self.client().ask(Method::GET, &route, Vec::new(), Repeat::Safe).await
    }
}

fn reading(answer: Response<Body>) -> (Lines, Instant) {
    (Lines::new(answer.into_body(), ANSWER_MAX_BYTES), Instant::now())
}

impl Job {
    pub(super) async fn begin(
        sandbox: Sandbox,
        id: OpId,
        request_hash: Option<Digest>,
        repeat: Repeat,
        answer: Response<Body>,
    ) -> Result<Self, Error> {
        let mut job = Self {
            input: sandbox.input_of(id.clone()),
            sandbox,
            id,
            request_hash,
            repeat,
            answer: Some(reading(answer)),
            lines_read: 0,
            patience: Patience::default(),
            pid: None,
            early: None,
            received: Received::default(),
            complaints: Vec::new(),
            receipt: None,
        };
        job.early = job.advance().await?;
        Ok(job)
    }

    pub fn id(&self) -> &OpId {
        &self.id
    }

    /// As the sandbox numbers it. `None` if it could not start, and then `wait` says why.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    pub fn input(&self) -> Input {
        self.input.clone()
    }

    /// The next piece of output, which may end within a line or a character. `None` says that the command has ended
    /// and that its receipt vouches for all the pieces. Dropping the future loses nothing, so it suits `select!`.
    pub async fn next(&mut self) -> Result<Option<(Stream, Vec<u8>)>, Error> {
        let mut output = self.early.take();
        while output.is_none() && self.receipt.is_none() {
            output = self.advance().await?;
        }
        Ok(output)
    }

    /// Its ending, with the output that `next` has not given. `Ok` is the status `ok`, with any exit code.
    pub async fn wait(mut self) -> Result<Completed, Error> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        while let Some((stream, piece)) = self.next().await? {
            if stream == Stream::Stdout { &mut stdout } else { &mut stderr }.extend(piece);
        }
        let mut completed = self.completed(stdout, stderr)?;
        let (sandbox, complaints) = (self.sandbox, String::from_utf8_lossy(&self.complaints).into_owned());
        if let Some((sent, _)) = &sandbox.shared.origin
            && !completed.success()
            && hints::mentions_refusal(&complaints)
        {
            let profile = sandbox.client().recent_profile(&sandbox.opening().profile).await.ok().flatten();
            let (opening, profile) = (sandbox.opening(), profile.as_deref());
            let hint = hints::refused_in_command(opening, &completed.receipt, &sent.dispatch, profile, &complaints);
            completed.hints.extend(hint);
        }
        Ok(completed)
    }

    pub(super) fn completed(&self, stdout: Vec<u8>, stderr: Vec<u8>) -> Result<Completed, Error> {
        let (receipt, raw) = self.receipt.clone().expect("the output was read to its end");
        let hints =
            hints::explain_command(self.sandbox.opening(), &receipt, &String::from_utf8_lossy(&self.complaints));
        let completed = Completed { receipt, raw, stdout, stderr, hints };
        if completed.status == Status::Ok { Ok(completed) } else { Err(Error::Command(Box::new(completed))) }
    }

    /// Takes one line. After a line that it refuses, no receipt matches, since that line is asked for again.
    async fn advance(&mut self) -> Result<Option<(Stream, Vec<u8>)>, Error> {
        let line = self.next_line().await?;
        let output = self.take(line).inspect_err(|_| self.answer = None)?;
        self.lines_read += 1;
        Ok(output)
    }

    fn take(&mut self, mut line: Value) -> Result<Option<(Stream, Vec<u8>)>, Error> {
        if line.get("stream").is_some() {
            let chunk: Chunk = serde_json::from_value(line).map_err(|error| Error::Protocol(error.to_string()))?;
            let bytes = chunk.encoding.decode(&chunk.data).ok_or_else(|| Error::Protocol("bad base64".to_owned()))?;
            self.received.update(chunk.stream, &bytes);
            if chunk.stream == Stream::Stderr {
                self.complaints.extend_from_slice(&bytes[bytes.len().saturating_sub(STDERR_TAIL_BYTES)..]);
                self.complaints.drain(..self.complaints.len().saturating_sub(STDERR_TAIL_BYTES));
            }
            return Ok(Some((chunk.stream, bytes.into_owned())));
        }
        if let Some(started) = line.get("started") {
            self.pid = Some(parsed::<Started>(started)?.pid);
        } else if let Some(raw) = line.get_mut("receipt").map(Value::take) {
            let received = self.received.clone().finish();
            let (id, request_hash) = (Some(self.id.as_str()), self.request_hash.as_ref());
            let expected = ExpectedCommand { id, request_hash, received: Some(&received), stdin_hash: None };
            self.receipt = Some((self.sandbox.accept(&raw, expected)?, raw));
            self.answer.take().into_iter().for_each(|(lines, _)| lines.release());
        }
        Ok(None)
    }

    async fn next_line(&mut self) -> Result<Value, Error> {
        loop {
            let (lines, since) = match &mut self.answer {
                Some(answer) => answer,
                none => none.insert(reading(self.sandbox.lines_of(&self.id, self.lines_read).await?)),
            };
            let failure = match read_line(lines).await {
                Ok(line) => {
                    self.patience = Patience::default();
                    return Ok(line);
                }
                Err(failure) => failure,
            };
            if since.elapsed() > HEALTHY_AFTER {
                self.patience = Patience::default();
            }
            self.answer = None;
            self.patience.wait(self.sandbox.client(), failure, self.repeat).await?;
        }
    }
}

async fn read_line(lines: &mut Lines) -> Result<Value, Error> {
    let cut = || TransportError::broken(&io::Error::other("the stream ended without a receipt"));
    let line = verify::parse(&lines.next().await?.ok_or_else(cut)?).map_err(|why| Error::Protocol(why.to_string()))?;
    match line.get("error") {
        Some(error) => Err(Error::Refused(parsed::<ApiError>(error)?)),
        None => Ok(line),
    }
}

impl Deref for Job {
    type Target = Input;

    fn deref(&self) -> &Input {
        &self.input
    }
}
