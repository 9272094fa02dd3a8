//! An operation's answer as an HTTP body, in the form that this caller asks for, whichever the first one did.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use protocol::wire::{ApiError, Chunk, Encoding, ErrorCode, NDJSON, Stream};
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, Lines};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::io::StreamReader;

use super::registry::Known;
use super::spool::Spool;
use super::{Daemon, to_json};

const JSON: &str = "application/json";

pub type Pieces = BoxStream<'static, io::Result<Bytes>>;

/// One caller's hold on an operation's answer.
pub struct Answer {
    pub spool: Arc<Spool>,
    /// A repeat's place among those that wait.
    pub waiting: Option<OwnedSemaphorePermit>,
}

impl Daemon {
    /// The answer of an operation that was dispatched before.
    pub(super) async fn answer_again(self: &Arc<Self>, known: Known) -> Result<Answer, ApiError> {
        let (place, beside) = match known {
            Known::Finished(place, beside) => (place, beside),
            Known::Live(live) => {
                return Ok(Answer { spool: Arc::clone(&live.spool), waiting: Some(self.capacity.wait_as_repeat()?) });
            }
        };
        let daemon = Arc::clone(self);
        let recall = move || {
            daemon.capacity.check_room_for_results()?;
            let spool = daemon.results.recall(place, beside, |result| daemon.capacity.count_result(result));
            let gone = "the operation has run, and its result is gone: its run was deleted, or the disk failed";
            spool.map_err(unreadable)?.ok_or_else(|| ApiError::new(ErrorCode::ResultExpired, gone))
        };
        Ok(Answer { spool: tokio::task::spawn_blocking(recall).await.map_err(unreadable)??, waiting: None })
    }
}

fn unreadable(error: impl std::fmt::Display) -> ApiError {
    tracing::error!(%error, "cannot read a kept result");
    ApiError::new(ErrorCode::Internal, "the supervisor cannot read the result; its log says why")
}

fn fixed<const N: usize>(pieces: [Bytes; N]) -> Pieces {
    stream::iter(pieces).map(Ok).boxed()
}

impl Answer {
    /// The output from its start, as it comes, and then the result.
    pub fn streamed(self) -> Response {
        let output = Arc::clone(&self.spool).output();
        let last = async move {
            let Self { spool, waiting: _waiting } = self;
            fixed(["{\"result\":".into(), spool.result().await, "}\n".into()])
        };
        ([(header::CONTENT_TYPE, NDJSON)], Body::from_stream(output.chain(last.flatten_stream()))).into_response()
    }

    /// The result, with any output that was streamed put into it.
    pub async fn whole(self) -> Response {
        let result = self.spool.result().await;
        let filled = self.spool.has_output().then(|| with_output(&result, &self.spool)).flatten();
        ([(header::CONTENT_TYPE, JSON)], filled.map_or_else(|| result.into(), Body::from_stream)).into_response()
    }
}

/// `stdout` and `stderr` are not signed, and their signed hashes are of the same bytes either way. The output can be
/// large, so it passes through a line at a time.
fn with_output(result: &[u8], spool: &Arc<Spool>) -> Option<Pieces> {
    let mut fields: BTreeMap<&str, &RawValue> = serde_json::from_slice(result).ok()?;
    let mut value = |name: &str, stream| {
        fields.remove(name).filter(|inline| inline.get() == "null")?;
        let encoding = serde_json::from_str(fields.get(format!("{name}Encoding").as_str())?.get()).ok()?;
        let lines = StreamReader::new(Arc::clone(spool).output().boxed()).lines();
        let text = Text { lines, stream, encoding, has_begun: false, unencoded: Vec::new() };
        Some(stream::try_unfold(Some(text), Text::next))
    };
    let (stdout, stderr) = (value("stdout", Stream::Stdout)?, value("stderr", Stream::Stderr)?);
    let start = fixed(["{\"stdout\":".into()]).chain(stdout).chain(fixed([",\"stderr\":".into()])).chain(stderr);
    Some(start.chain(fixed([",".into(), to_json(&fields).slice(1..)])).boxed())
}

/// Writes one stream's chunks as one JSON string, or `null` if it has none.
struct Text {
    lines: Lines<StreamReader<Pieces, Bytes>>,
    stream: Stream,
    encoding: Encoding,
    has_begun: bool,
    /// Base64 takes bytes in threes.
    unencoded: Vec<u8>,
}

impl Text {
    async fn next(text: Option<Self>) -> io::Result<Option<(Bytes, Option<Self>)>> {
        let Some(mut text) = text else { return Ok(None) };
        while let Some(line) = text.lines.next_line().await? {
            let chunk: Chunk = serde_json::from_str(&line)?;
            if chunk.stream == text.stream {
                let quote = if std::mem::replace(&mut text.has_begun, true) { "" } else { "\"" };
                return Ok(Some((format!("{quote}{}", text.encode(&chunk)?).into(), Some(text))));
            }
        }
        let end = if text.has_begun { BASE64.encode(&text.unencoded) + "\"" } else { "null".to_owned() };
        Ok(Some((end.into(), None)))
    }

    fn encode(&mut self, chunk: &Chunk) -> io::Result<String> {
        if self.encoding == Encoding::Utf8 {
            let quoted = serde_json::to_string(&chunk.data)?;
            return Ok(quoted[1..quoted.len() - 1].to_owned());
        }
        self.unencoded.extend_from_slice(&chunk.encoding.decode(&chunk.data).ok_or(io::ErrorKind::InvalidData)?);
        let rest = self.unencoded.split_off(self.unencoded.len() / 3 * 3);
        Ok(BASE64.encode(std::mem::replace(&mut self.unencoded, rest)))
    }
}
