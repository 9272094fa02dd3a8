//! What both hops need to pass a live sandbox's requests and streams on.

use std::time::Duration;

use axum::http::{HeaderMap, header};
use protocol::wire::{ApiError, ImageName, OpId, OrgId, RunId};
use server::Params;

/// Longer than any sandbox lives, for an answer that waits for a program.
pub const LASTING_TIMEOUT: Duration = Duration::from_secs(8 * 86_400);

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
