//! A command's answer on its way to a caller: kept in a spool, or piped to its one reader.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use protocol::wire::{Chunk, NDJSON};
use sandbox::command::{CommandHandle, Forward, Interruption};
use tokio::sync::mpsc;

use crate::answers::Pieces;
use crate::spool::{Spool, line_of, started_line};

/// A piped command waits while this much of its output is unread.
const UNREAD_MAX_BYTES: usize = 256 << 10;

pub enum Lines {
    Kept(Arc<Spool>),
    Piped(PipeReader),
}

#[derive(Clone)]
pub struct PipeWriter {
    lines: mpsc::UnboundedSender<Bytes>,
    unread_bytes: Arc<AtomicUsize>,
}

pub struct PipeReader {
    lines: mpsc::UnboundedReceiver<Bytes>,
    unread_bytes: Arc<AtomicUsize>,
    handle: Arc<CommandHandle>,
}

pub fn pipe(handle: Arc<CommandHandle>) -> (PipeWriter, PipeReader) {
    let ((sender, lines), unread_bytes) = (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
    (PipeWriter { lines: sender, unread_bytes: Arc::clone(&unread_bytes) }, PipeReader { lines, unread_bytes, handle })
}

pub fn receipt_line(receipt: &[u8]) -> Vec<u8> {
    [b"{\"receipt\":", receipt, b"}\n"].concat()
}

impl PipeWriter {
    pub fn write(&self, line: Vec<u8>) {
        self.unread_bytes.fetch_add(line.len(), Ordering::SeqCst);
        let _ = self.lines.send(line.into());
    }
}

impl Forward for PipeWriter {
    fn send(&self, chunk: Chunk) {
        self.write(line_of(&chunk));
    }

    fn announce(&self, pid: u32) {
        self.write(started_line(pid));
    }

    fn is_full(&self) -> bool {
        self.unread_bytes.load(Ordering::SeqCst) >= UNREAD_MAX_BYTES
    }
}

impl PipeReader {
    async fn next(mut self) -> Option<(io::Result<Bytes>, Self)> {
        let line = self.lines.recv().await?;
        if self.unread_bytes.fetch_sub(line.len(), Ordering::SeqCst) >= UNREAD_MAX_BYTES {
            self.handle.ring();
        }
        Some((Ok(line), self))
    }
}

impl Drop for PipeReader {
    fn drop(&mut self) {
        self.handle.interrupt(Interruption::Cancel);
    }
}

impl Lines {
    pub fn into_response(self, skipped: u64) -> Response {
        let pieces = match self {
            Self::Piped(reader) => stream::unfold(reader, PipeReader::next).boxed(),
            Self::Kept(spool) => {
                let output = Arc::clone(&spool).output();
                let last = async move { Ok(receipt_line(&spool.result().await).into()) };
                output.chain(last.into_stream()).boxed()
            }
        };
        server::with_heartbeat(ndjson(without_lines(pieces, skipped)))
    }
}

pub fn ndjson(pieces: Pieces) -> Response {
    ([(header::CONTENT_TYPE, NDJSON)], Body::from_stream(pieces)).into_response()
}

/// Leaves out the first `count` lines.
pub fn without_lines(pieces: Pieces, mut count: u64) -> Pieces {
    let skip = move |mut piece: Bytes| {
        while count > 0 && !piece.is_empty() {
            let end = piece.iter().position(|byte| *byte == b'\n');
            count -= u64::from(end.is_some());
            piece = piece.slice(end.map_or(piece.len(), |end| end + 1)..);
        }
        piece
    };
    futures_util::TryStreamExt::map_ok(pieces, skip).boxed()
}

#[cfg(test)]
mod tests {
    use futures_util::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn lines_are_left_out_wherever_the_pieces_end() {
        for (count, rest) in [(0, "ab\nc\nde\n"), (1, "c\nde\n"), (2, "de\n"), (3, ""), (9, "")] {
            let pieces = stream::iter(["a", "b\nc\nd", "e\n"]).map(|piece| Ok(piece.into())).boxed();
            let kept: Vec<Bytes> = without_lines(pieces, count).try_collect().await.unwrap();
            assert_eq!(kept.concat(), rest.as_bytes());
        }
    }
}
