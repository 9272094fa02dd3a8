//! An operation's way back to its caller, who may be slow or gone.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use protocol::wire::NDJSON;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::timeout;

use super::conclusion::Answer;

/// How long a reader may take nothing. A host waits ten minutes for the gateway, which must give up first.
const READER_PATIENCE: Duration = Duration::from_secs(540);
const PIECE_BYTES: usize = 64 << 10;

/// Hands a whole answer over in pieces, and keeps `held` until the last. So answers that nobody reads count against
/// their org's limits, and one that has been read no longer does.
pub async fn paced(answer: impl IntoResponse, held: impl Send + 'static) -> Response {
    let (mut head, body) = answer.into_response().into_parts();
    let whole = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    if whole.len() <= PIECE_BYTES {
        return Response::from_parts(head, whole.into());
    }
    head.headers.insert(header::CONTENT_LENGTH, whole.len().into());
    let mut unsent = Some((whole, held));
    let pieces = std::iter::from_fn(move || {
        let (mut rest, held) = unsent.take()?;
        // A copy, because a slice would keep all of the answer alive.
        let piece = Bytes::copy_from_slice(&rest.split_to(rest.len().min(PIECE_BYTES)));
        unsent = (!rest.is_empty()).then_some((rest, held));
        Some(Ok::<_, Infallible>(piece))
    });
    Response::from_parts(head, Body::from_stream(futures_util::stream::iter(pieces)))
}

pub struct Reply {
    state: State,
}

enum State {
    Waiting(oneshot::Sender<Response>),
    /// It holds one line, so a slow reader leaves the rest on the host instead of filling the gateway.
    Streaming(mpsc::Sender<Bytes>),
    Gone,
}

impl Reply {
    pub fn new() -> (Self, oneshot::Receiver<Response>) {
        let (sender, response) = oneshot::channel();
        (Self { state: State::Waiting(sender) }, response)
    }

    pub fn is_abandoned(&self) -> bool {
        match &self.state {
            State::Waiting(head) => head.is_closed(),
            State::Streaming(lines) => lines.is_closed(),
            State::Gone => true,
        }
    }

    /// Waits until the reader of a stream has left.
    pub async fn abandoned(&self) {
        if let State::Streaming(lines) = &self.state {
            lines.closed().await;
        }
    }

    /// Answers 200, with lines to follow.
    pub fn start_stream(&mut self) {
        let State::Waiting(head) = std::mem::replace(&mut self.state, State::Gone) else { return };
        let (sender, mut lines) = mpsc::channel(1);
        let lines = futures_util::stream::poll_fn(move |context| {
            lines.poll_recv(context).map(|line| line.map(Ok::<Bytes, Infallible>))
        });
        if head.send(([(header::CONTENT_TYPE, NDJSON)], Body::from_stream(lines)).into_response()).is_ok() {
            self.state = State::Streaming(sender);
        }
    }

    pub async fn send_line(&mut self, mut line: Vec<u8>) {
        line.push(b'\n');
        self.send(line).await;
    }

    /// The stream of a reader that has stopped for good ends without a result.
    async fn send(&mut self, piece: Vec<u8>) {
        let State::Streaming(lines) = &self.state else { return };
        if !matches!(timeout(READER_PATIENCE, lines.send(piece.into())).await, Ok(Ok(()))) {
            self.state = State::Gone;
        }
    }

    /// `slot` is given back just before the answer's last bytes go.
    pub async fn end(mut self, answer: Answer, slot: OwnedSemaphorePermit) {
        if let State::Waiting(head) = self.state {
            return drop(head.send(paced(answer.map(Json).map_err(|error| *error), slot).await));
        }
        let line = answer.map_or_else(|error| json!(error), |result| json!({"result": result})).to_string();
        let mut pieces = line.as_bytes().chunks(PIECE_BYTES);
        let last = pieces.next_back().unwrap_or_default();
        for piece in pieces {
            self.send(piece.to_vec()).await;
        }
        drop(slot);
        self.send_line(last.to_vec()).await;
    }
}
