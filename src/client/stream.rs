//! An operation's output as it is written.

use std::collections::VecDeque;

use http::{Response, StatusCode, header};
use hyper::body::Incoming;
use serde_json::Value;

use super::hints::STDERR_TAIL_BYTES;
use super::transport::{Lines, TransportError};
use super::{ANSWER_MAX_BYTES, Client, Error, Outcome, carried_result, result_in};
use crate::verify::{self, Received, ReceivedHashes};
use crate::wire::{Chunk, NDJSON, Stream, Submitted};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// Provisional until the result verifies. A piece may end within a line or a character.
    Output(Stream, Vec<u8>),
    /// The last event of an operation that ended `ok`. Any other status is an [`Error`].
    Finished(Box<Outcome>),
}

/// It keeps none of the output. Dropping it does not cancel the operation.
pub struct OutputStream {
    client: Client,
    sent: Submitted,
    lines: Option<Lines>,
    received: Received,
    stderr_tail: Vec<u8>,
    any_arrived: bool,
    /// A result that has arrived and is not yet verified.
    unverified: Option<(Value, ReceivedHashes)>,
    ready: VecDeque<Result<Event, Error>>,
}

impl OutputStream {
    pub(super) async fn open(client: Client, sent: Submitted, response: Response<Incoming>) -> Result<Self, Error> {
        let kind = response.headers().get(header::CONTENT_TYPE);
        let (lines, unverified) = if kind.is_some_and(|kind| kind.as_bytes().starts_with(NDJSON.as_bytes())) {
            (Some(Lines::new(response.into_body(), ANSWER_MAX_BYTES)), None)
        } else {
            (None, Some((result_in(response).await?, ReceivedHashes::default())))
        };
        let (received, stderr_tail, ready) = Default::default();
        Ok(Self { client, sent, lines, received, stderr_tail, any_arrived: false, unverified, ready })
    }

    /// Output, then `Finished` or an error, then `None`. Dropping the future loses nothing, so it suits `select!`.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        if let Some(lines) = &mut self.lines {
            let line = lines.next().await.map_err(Error::from);
            let output = line.and_then(|line| self.take_line(line)).inspect_err(|_| self.lines = None)?;
            if output.is_some() {
                return Ok(output);
            }
        }
        if let Some((raw, received)) = &self.unverified {
            let concluded = self.client.conclude(raw.clone(), &self.sent, received, Some(&self.stderr_tail)).await;
            self.unverified = None;
            self.queue_end(concluded);
        }
        self.ready.pop_front().transpose()
    }

    /// Returns output, or else notes the result.
    fn take_line(&mut self, line: Option<Vec<u8>>) -> Result<Option<Event>, Error> {
        let cut = || TransportError::broken(&std::io::Error::other("the stream ended without a result"));
        let line = verify::parse(&line.ok_or_else(cut)?).map_err(|why| Error::Protocol(why.to_string()))?;
        if line.get("stream").is_none() {
            let raw = carried_result(StatusCode::OK, line)?;
            self.unverified = Some((raw, std::mem::take(&mut self.received).finish()));
            // Its end is at most moments away, and reading it lets the connection be used again.
            if let Some(mut lines) = self.lines.take() {
                tokio::spawn(tokio::time::timeout(
                    std::time::Duration::from_secs(1),
                    async move { lines.next().await },
                ));
            }
            return Ok(None);
        }
        let chunk: Chunk = serde_json::from_value(line).map_err(|error| Error::Protocol(error.to_string()))?;
        let bytes = chunk.encoding.decode(&chunk.data).ok_or_else(|| Error::Protocol("bad base64".to_owned()))?;
        self.received.update(chunk.stream, &bytes);
        self.any_arrived = true;
        if chunk.stream == Stream::Stderr {
            self.stderr_tail.extend_from_slice(&bytes);
            self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(STDERR_TAIL_BYTES));
        }
        Ok(Some(Event::Output(chunk.stream, bytes.into_owned())))
    }

    /// The repeat of a dispatch that was first answered inline has its output in the result.
    fn queue_end(&mut self, concluded: Result<Outcome, Error>) {
        if let Some(outcome) = concluded.as_ref().map_or_else(Error::outcome, Some).filter(|_| !self.any_arrived) {
            for (stream, bytes) in [(Stream::Stdout, outcome.stdout_data()), (Stream::Stderr, outcome.stderr_data())] {
                let bytes = bytes.filter(|bytes| !bytes.is_empty());
                self.ready.extend(bytes.map(|bytes| Ok(Event::Output(stream, bytes.into_owned()))));
            }
        }
        self.ready.push_back(concluded.map(|outcome| Event::Finished(Box::new(outcome))));
    }
}
