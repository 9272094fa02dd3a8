//! What the supervisor's, the worker's and the gateway's servers share.

mod heartbeat;
mod held;
mod metrics;
mod stall;

use std::str::FromStr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body as _;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::Watcher;
use hyper_util::service::TowerToHyperService;
use protocol::wire::{ApiError, ErrorCode, Invalid, NDJSON, RunKey, body_too_large};
use tokio::io::{AsyncRead, AsyncWrite};

pub use self::heartbeat::with_heartbeat;
pub use self::held::holding;
pub use self::metrics::metrics_response;
use self::stall::StallLimit;

/// Bounds a request's head, and what one connection buffers of a transfer.
const BUFFER_MAX_BYTES: usize = 128 << 10;

/// Serves one connection until it ends, or until `watcher` sees a shutdown and the answer in progress is sent.
/// A request's head must arrive within `head_timeout`, which also ends an idle connection.
pub async fn serve_connection<S>(stream: S, router: Router, head_timeout: Duration, watcher: Watcher)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(head_timeout)
        .max_buf_size(BUFFER_MAX_BYTES)
        .half_close(true)
        .serve_connection(TokioIo::new(StallLimit::new(stream)), TowerToHyperService::new(router));
    if let Err(error) = watcher.watch(connection).await {
        tracing::debug!(%error, "a connection ended early");
    }
}

/// Gives an unknown route or method the protocol's error body.
pub fn with_fallbacks<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    let wrong_method = ApiError::invalid("method", "is not one that this route takes");
    router
        .fallback(async || ApiError::new(ErrorCode::NotFound, "no such route"))
        .method_not_allowed_fallback(async move || (StatusCode::METHOD_NOT_ALLOWED, wrong_method))
}

/// The length that a request declares for its body.
pub fn declared_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// Reads a whole body of at most `max_bytes`, which must arrive within `timeout`.
pub async fn read_body(body: Body, max_bytes: usize, timeout: Duration) -> Result<Bytes, ApiError> {
    read_body_within(body, max_bytes, timeout, |_| Ok(())).await
}

/// Like `read_body`, but asks `reserve` for the bytes of each piece. A length that is only declared costs nothing.
pub async fn read_body_within(
    mut body: Body,
    max_bytes: usize,
    timeout: Duration,
    mut reserve: impl FnMut(usize) -> Result<(), ApiError>,
) -> Result<Bytes, ApiError> {
    let read = async {
        let mut whole = Vec::new();
        while whole.len().saturating_add(body.size_hint().lower() as usize) <= max_bytes {
            let Some(frame) = body.frame().await else { return Ok(Bytes::from(whole)) };
            let frame = frame.map_err(|_| ApiError::invalid("body", "ended before its declared length"))?;
            let piece = frame.into_data().unwrap_or_default();
            reserve(piece.len())?;
            whole.extend_from_slice(&piece);
        }
        Err(body_too_large())
    };
    let late = |_| ApiError::invalid("body", format!("did not arrive within {} s", timeout.as_secs()));
    let whole = tokio::time::timeout(timeout, read).await.map_err(late)?;
    whole.map_err(|error| refuse_unread(body, timeout, error))
}

/// Returns `error`, and discards the body meanwhile: most clients read no answer until they have sent all.
pub fn refuse_unread(mut body: Body, timeout: Duration, error: ApiError) -> ApiError {
    tokio::spawn(tokio::time::timeout(timeout, async move { while let Some(Ok(_)) = body.frame().await {} }));
    error
}

pub fn wants_stream(headers: &HeaderMap) -> bool {
    let accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    accepted
        .flat_map(|list| list.split(','))
        .any(|entry| entry.split(';').next().is_some_and(|kind| kind.trim().eq_ignore_ascii_case(NDJSON)))
}

/// A request's query as `T`.
pub fn query<T: serde::de::DeserializeOwned>(uri: &Uri) -> Result<T, ApiError> {
    serde_urlencoded::from_str(uri.query().unwrap_or_default()).map_err(|error| ApiError::invalid("query", error))
}

/// A route's parameters, each checked when it is asked for.
pub struct Params(Vec<(String, String)>);

impl Params {
    pub fn get<T: FromStr<Err = Invalid>>(&self, name: &str) -> Result<T, ApiError> {
        let value = self.0.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value);
        value.parse().map_err(|rule| ApiError::invalid(name, rule))
    }

    /// The route's `{org}` and `{run}`.
    pub fn run(&self) -> Result<RunKey, ApiError> {
        Ok(RunKey::new(self.get("org")?, self.get("run")?))
    }
}

impl<S: Send + Sync> axum::extract::FromRequestParts<S> for Params {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut axum::http::request::Parts, state: &S) -> Result<Self, ApiError> {
        let params = axum::extract::Path::from_request_parts(parts, state).await;
        params
            .map(|axum::extract::Path(params)| Self(params))
            .map_err(|_| ApiError::invalid("path", "must be valid UTF-8"))
    }
}
