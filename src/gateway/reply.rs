//! An operation's way back to its caller, who may be slow or gone.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::conclusion::Answer;
use crate::wire::NDJSON;

/// How long after the operation's own deadline a reader may still hold things up.
pub const READER_GRACE: Duration = Duration::from_secs(30);

pub struct Reply {
    state: State,
    patience: Duration,
    /// Counted from the first line, when the operation is known to have started.
    deadline: Option<Instant>,
}

enum State {
    Waiting(oneshot::Sender<Response>),
    /// It holds one line, so a slow reader slows the program instead of filling the gateway.
    Streaming(mpsc::Sender<Bytes>),
    Gone,
}

impl Reply {
    pub fn new(timeout: Duration) -> (Self, oneshot::Receiver<Response>) {
        let (sender, response) = oneshot::channel();
        (Self { state: State::Waiting(sender), patience: timeout + READER_GRACE, deadline: None }, response)
    }

    pub fn is_abandoned(&self) -> bool {
        match &self.state {
            State::Waiting(head) => head.is_closed(),
            State::Streaming(lines) => lines.is_closed(),
            State::Gone => true,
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

    /// A reader that is too slow loses the rest, and its stream ends without a result.
    pub async fn send_line(&mut self, mut line: Vec<u8>) {
        let State::Streaming(lines) = &self.state else { return };
        line.push(b'\n');
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + self.patience);
        if !matches!(timeout_at(deadline, lines.send(line.into())).await, Ok(Ok(()))) {
            self.state = State::Gone;
        }
    }

    pub async fn end(mut self, answer: Answer) {
        if let State::Waiting(head) = self.state {
            return drop(head.send(answer.map(Json).map_err(|error| *error).into_response()));
        }
        let line = answer.map_or_else(|error| json!(error), |result| json!({"result": result}));
        self.deadline = Some(Instant::now() + READER_GRACE);
        self.send_line(line.to_string().into_bytes()).await;
    }
}
