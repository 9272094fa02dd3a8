//! Finds out that the reader of a silent stream has left.

use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

const HEARTBEAT: Duration = Duration::from_secs(2);

/// Writes a space between the lines of a silent stream. JSON readers skip it, and a reader that has left shows only
/// when it is written to.
pub fn with_heartbeat(answer: Response) -> Response {
    answer.map(|body| {
        Body::from_stream(stream::unfold((body.into_data_stream(), true), async |(mut pieces, is_between)| {
            let Ok(piece) = timeout(HEARTBEAT, pieces.next()).await else {
                let beat = if is_between { " " } else { "" };
                return Some((Ok(Bytes::from_static(beat.as_bytes())), (pieces, is_between)));
            };
            let piece = piece?;
            let last = piece.as_ref().ok().and_then(|bytes| bytes.last().copied());
            Some((piece, (pieces, last.map_or(is_between, |last| last == b'\n'))))
        }))
    })
}
