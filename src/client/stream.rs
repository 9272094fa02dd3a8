//! An operation's output as it is written.

use std::collections::VecDeque;

use http::{Response, StatusCode, header};
use protocol::verify::{self, Expected, Received, ReceivedHashes};
use protocol::wire::{Chunk, NDJSON, OperationResult, Stream, Submitted};
use reqwest::Body;
use serde_json::Value;

use super::hints::STDERR_TAIL_BYTES;
use super::overflow::Overflow;
use super::transport::{Lines, TransportError};
use super::{ANSWER_MAX_BYTES, Client, Error, Outcome, carried_result, complaints_of, result_in};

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
    stage: Stage,
    received: Received,
    any_arrived: bool,
    complaints: Vec<u8>,
}

enum Stage {
    Reading(Lines),
    Verifying(Value, ReceivedHashes),
    Finishing(Box<Rest>),
    Over,
}

/// What follows a verified result.
struct Rest {
    /// The repeat of a dispatch that was first answered inline has its output in the result.
    inline: VecDeque<(Stream, Vec<u8>)>,
    overflow: Overflow,
    result: OperationResult,
    raw: Value,
}

impl OutputStream {
    pub(super) async fn open(client: Client, sent: Submitted, response: Response<Body>) -> Result<Self, Error> {
        let kind = response.headers().get(header::CONTENT_TYPE);
        let stage = if kind.is_some_and(|kind| kind.as_bytes().starts_with(NDJSON.as_bytes())) {
            Stage::Reading(Lines::new(response.into_body(), ANSWER_MAX_BYTES))
        } else {
            Stage::Verifying(result_in(response).await?, ReceivedHashes::default())
        };
        Ok(Self { client, sent, stage, received: Received::default(), any_arrived: false, complaints: Vec::new() })
    }

    /// Output, then `Finished` or an error, then `None`. Output past the stream's cap comes once the program has
    /// ended. Dropping the future loses nothing, so it suits `select!`.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        let event = self.advance().await;
        match &event {
            Ok(Some(Event::Output(stream, bytes))) if *stream == complaints_of(&self.sent.dispatch) => {
                self.complaints.extend_from_slice(&bytes[bytes.len().saturating_sub(STDERR_TAIL_BYTES)..]);
                self.complaints.drain(..self.complaints.len().saturating_sub(STDERR_TAIL_BYTES));
            }
            Ok(Some(Event::Output(..))) => {}
            _ => self.stage = Stage::Over,
        }
        event
    }

    async fn advance(&mut self) -> Result<Option<Event>, Error> {
        loop {
            match &mut self.stage {
                Stage::Reading(lines) => {
                    let line = lines.next().await?;
                    if let Some(output) = self.take_line(line)? {
                        return Ok(Some(output));
                    }
                }
                Stage::Verifying(raw, received) => {
                    let result = self.client.verify(raw, Expected::dispatch(&self.sent).received(received)).await?;
                    let raw = raw.take();
                    self.stage = Stage::Finishing(Box::new(self.rest_of(result, raw)));
                }
                Stage::Finishing(rest) => {
                    let output = match rest.inline.pop_front() {
                        None => rest.overflow.next().await?,
                        inline => inline,
                    };
                    if let Some((stream, bytes)) = output {
                        return Ok(Some(Event::Output(stream, bytes)));
                    }
                    let (result, raw) = (rest.result.clone(), rest.raw.clone());
                    let outcome =
                        self.client.conclude(result, raw, &self.sent.dispatch, Some(&self.complaints)).await?;
                    return Ok(Some(Event::Finished(Box::new(outcome))));
                }
                Stage::Over => return Ok(None),
            }
        }
    }

    /// Returns output, or else notes the result.
    fn take_line(&mut self, line: Option<Vec<u8>>) -> Result<Option<Event>, Error> {
        let cut = || TransportError::broken(&std::io::Error::other("the stream ended without a result"));
        let line = verify::parse(&line.ok_or_else(cut)?).map_err(|why| Error::Protocol(why.to_string()))?;
        if line.get("stream").is_none() {
            let raw = carried_result(StatusCode::OK, line)?;
            let verifying = Stage::Verifying(raw, std::mem::take(&mut self.received).finish());
            if let Stage::Reading(lines) = std::mem::replace(&mut self.stage, verifying) {
                lines.release();
            }
            return Ok(None);
        }
        let chunk: Chunk = serde_json::from_value(line).map_err(|error| Error::Protocol(error.to_string()))?;
        let bytes = chunk.encoding.decode(&chunk.data).ok_or_else(|| Error::Protocol("bad base64".to_owned()))?;
        self.received.update(chunk.stream, &bytes);
        self.any_arrived = true;
        Ok(Some(Event::Output(chunk.stream, bytes.into_owned())))
    }

    fn rest_of(&self, mut result: OperationResult, raw: Value) -> Rest {
        let streams = [(Stream::Stdout, result.stdout_data()), (Stream::Stderr, result.stderr_data())];
        let inline = streams.into_iter().filter_map(|(stream, bytes)| Some((stream, bytes?.into_owned())));
        let inline = inline.filter(|(_, bytes)| !self.any_arrived && !bytes.is_empty()).collect();
        let overflow = Overflow::take(self.client.files_of(&self.sent.dispatch), &self.sent.dispatch, &mut result);
        Rest { inline, overflow, result, raw }
    }
}
