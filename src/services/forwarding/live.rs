//! What both hops need to pass a live sandbox's requests and streams on.

use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use protocol::wire::{ApiError, ImageName, OpId, OrgId, RunId};
use server::Params;
use tokio::time::timeout;

/// Longer than any sandbox lives, for an answer that waits for a program.
pub const LASTING_TIMEOUT: Duration = Duration::from_secs(8 * 86_400);
const HEARTBEAT: Duration = Duration::from_secs(2);

/// Builds a route anew from a request's checked parameters, so that no hop can read it another way.
pub fn route_of(template: &str, params: &Params) -> Result<String, ApiError> {
    let segment = |segment: &str| {
        Ok(match segment.strip_prefix('{').and_then(|name| name.strip_suffix('}')) {
            None => segment.to_owned(),
            Some("org") => params.get::<OrgId>("org")?.to_string(),
            Some("run") => params.get::<RunId>("run")?.to_string(),
            Some("*name") => params.get::<ImageName>("name")?.to_string(),
            Some(id) => params.get::<OpId>(id)?.to_string(),
        })
    };
    Ok(template.split('/').map(segment).collect::<Result<Vec<_>, ApiError>>()?.join("/"))
}

/// Passes on the length that a body was declared with.
pub fn with_length(request: http::request::Builder, headers: &HeaderMap) -> http::request::Builder {
    let length = headers.get(header::CONTENT_LENGTH);
    length.into_iter().fold(request, |request, length| request.header(header::CONTENT_LENGTH, length))
}

/// Writes a space between the lines of a silent stream. JSON readers skip it, and a reader that has left shows only
/// when it is written to.
pub fn with_heartbeat(answer: Response) -> Response {
    if answer.headers().contains_key(header::CONTENT_LENGTH) || !answer.status().is_success() {
        return answer;
    }
    answer.map(|body| {
        Body::from_stream(stream::unfold((body.into_data_stream(), true), async |(mut pieces, is_between)| {
            let Ok(piece) = timeout(HEARTBEAT, pieces.next()).await else {
                let beat = if is_between { " " } else { "" };
                return Some((Ok(Bytes::from_static(beat.as_bytes())), (pieces, is_between)));
            };
            let piece = piece?;
            let ends_a_line = piece.as_ref().is_ok_and(|bytes| bytes.ends_with(b"\n"));
            Some((piece, (pieces, ends_a_line)))
        }))
    })
}
