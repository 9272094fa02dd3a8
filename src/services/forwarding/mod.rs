//! What the worker and the gateway share: a TCP listener, their headers, and passing requests on.

pub mod listen;
pub mod live;

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, delete, get, put};
use axum::{Router, handler::Handler};
use client::transport::{self, escaped};
use http_body_util::BodyExt;
use protocol::routes;
use protocol::wire::{ApiError, ArtifactPath, Dispatch, ErrorCode, Operation, RunKey, Submitted};
use server::{Params, query, refuse_unread};

/// `org/run`, which HAProxy hashes to place a new run.
pub const RUN_HEADER: HeaderName = HeaderName::from_static("x-sandbox-run");
/// In a request, the worker that must serve it. In an answer, the worker that did.
pub const HOST_HEADER: HeaderName = HeaderName::from_static("x-sandbox-host");
/// The fingerprints of the gateway's cutover records, with commas between.
pub const RECORDS_HEADER: HeaderName = HeaderName::from_static("x-sandbox-records");

pub const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// For an answer that runs no operation. Listing a large state takes the longest.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// For a whole upload. The supervisor gives up on one that stalls much sooner.
pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
pub const SMALL_BODY_MAX_BYTES: usize = 64 << 10;
/// Of health, or a manifest with every profile's executables.
pub const DOCUMENT_MAX_BYTES: usize = 32 << 20;
const LINGER: Duration = Duration::from_secs(10);
/// Parsing more than this takes long enough to hold up other connections.
const INLINE_WORK_MAX_BYTES: usize = 256 << 10;

pub fn unauthorized(request: Request) -> Response {
    let error = ApiError::new(ErrorCode::Unauthorized, "send a valid token as `Authorization: Bearer TOKEN`");
    ([(header::WWW_AUTHENTICATE, "Bearer")], refuse(request, error)).into_response()
}

/// Refuses a request whose body has not been read. One that waits for `100 Continue` is not asked for it.
pub fn refuse(request: Request, error: ApiError) -> Response {
    let is_sending = !request.headers().contains_key(header::EXPECT);
    if is_sending { refuse_unread(request.into_body(), LINGER, error) } else { error }.into_response()
}

/// Does work whose cost grows with `bytes`, without stalling the thread's other tasks.
pub fn compute<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > INLINE_WORK_MAX_BYTES { tokio::task::block_in_place(work) } else { work() }
}

/// Reads a dispatch that came to `route`, which must be its operation's.
pub fn parse_dispatch(body: &[u8], route: &str) -> Result<Submitted, ApiError> {
    let submitted = compute(body.len(), || Dispatch::parse(body))?;
    let opens = matches!(submitted.dispatch.operation, Operation::OpenSandbox(_));
    let own = if opens { routes::SANDBOXES } else { routes::OPS };
    if own == route { Ok(submitted) } else { Err(ApiError::invalid("op", format!("must be sent to {own}"))) }
}

/// Passes an answer on piece by piece, and keeps `held` until its last piece has gone.
pub fn relay(answer: http::Response<transport::Body>, held: impl Send + 'static) -> Response {
    let (head, body) = answer.into_parts();
    let body = body.map_frame(move |frame| {
        let _ = &held;
        frame
    });
    let mut response = (head.status, Body::new(body)).into_response();
    for name in [header::CONTENT_TYPE, header::CONTENT_LENGTH, header::ETAG, header::RETRY_AFTER] {
        response.headers_mut().extend(head.headers.get(&name).map(|value| (name, value.clone())));
    }
    response
}

/// Adds the routes of a run's files, all with one handler.
pub fn with_file_routes<S, T: 'static>(router: Router<S>, handler: impl Handler<T, S>) -> Router<S>
where
    S: Clone + Send + Sync + 'static,
{
    let one_file: MethodRouter<S> = get(handler.clone()).put(handler.clone()).delete(handler.clone());
    router
        .route(routes::ARTIFACTS, get(handler.clone()))
        .route(routes::ARTIFACT, one_file.clone())
        .route(routes::STATE, get(handler.clone()))
        .route(routes::STATE_FILE, one_file)
        .route(routes::USAGE, get(handler.clone()))
        .route(routes::EXPIRY, put(handler.clone()))
        .route(routes::RUN, delete(handler))
}

/// A request's query with its `?`, encoded anew. The supervisor judges what it says.
pub fn query_of(uri: &Uri) -> Result<String, ApiError> {
    let pairs: Vec<(String, String)> = query(uri)?;
    let encoded = serde_urlencoded::to_string(pairs).map_err(|error| ApiError::invalid("query", error))?;
    Ok(if encoded.is_empty() { encoded } else { format!("?{encoded}") })
}

/// A request for a run's files. Its route is built anew from checked parts, so no hop can read it another way.
pub struct FileRequest {
    pub run: RunKey,
    pub method: Method,
    pub route: String,
    length: Option<HeaderValue>,
    names_an_entry: bool,
}

impl FileRequest {
    pub fn read(params: &Params, request: &Request) -> Result<Self, ApiError> {
        let (run, method) = (params.run()?, request.method().clone());
        let mut segments = request.uri().path().split('/').skip(routes::RUN.split('/').count());
        let mut route =
            segments.next().into_iter().fold(routes::of_run(routes::RUN, &run), |route, folder| route + "/" + folder);
        let names_an_entry = segments.next().is_some();
        if names_an_entry {
            route = format!("{route}/{}", escaped(&params.get::<ArtifactPath>("path")?));
        }
        route += &query_of(request.uri())?;
        let length = request.headers().get(header::CONTENT_LENGTH).filter(|_| method == Method::PUT).cloned();
        Ok(Self { run, method, route, length, names_an_entry })
    }

    pub fn has_body(&self) -> bool {
        self.method == Method::PUT
    }

    pub fn is_upload(&self) -> bool {
        self.has_body() && self.names_an_entry
    }

    pub fn timeout(&self) -> Duration {
        if self.is_upload() { UPLOAD_TIMEOUT } else { ANSWER_TIMEOUT }
    }

    pub fn with_length(&self, request: http::request::Builder) -> http::request::Builder {
        self.length.iter().fold(request, |request, length| request.header(header::CONTENT_LENGTH, length))
    }
}
