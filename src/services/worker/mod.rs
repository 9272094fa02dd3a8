//! Puts the supervisor's routes on TCP. It checks the token, validates, bounds size and time, and forwards.
//! It has no privileges and starts no process.

mod live;
mod supervisor;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use client::transport::{streamed, whole};
use config::Config;
use config::files::Watched;
use protocol::routes;
use protocol::wire::{
    ApiError, BODY_MAX_BYTES, CancelScope, Check, DEFAULT_TIMEOUT_MS, Digest, ErrorCode, NDJSON, OpId, OpKey,
    Readiness, check_id,
};
use serde_json::json;
use server::{Params, read_body, read_body_within, wants_stream, with_fallbacks};
use supervisor::Supervisor;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::control_dir::tokens;
use crate::forwarding::listen::Listener;
use crate::forwarding::{self, ANSWER_TIMEOUT, BODY_TIMEOUT, FileRequest, HOST_HEADER, relay};

/// Added to an operation's own deadline, for the wait in the supervisor's queue.
const QUEUE_ALLOWANCE: Duration = Duration::from_secs(3600);
const JSON: &str = "application/json";

struct Worker {
    name: HeaderValue,
    accepted: Watched<Vec<Digest>>,
    supervisor: Supervisor,
    request_bytes: Arc<Semaphore>,
}

type Shared = State<Arc<Worker>>;

pub async fn serve(config: &Config) -> anyhow::Result<()> {
    let settings = &config.worker;
    let token_file = config.accepted_tokens_file();
    tokens::read_accepted(&token_file).context("the worker needs a token: run `token worker`, or give --token-file")?;
    let name = match &settings.name {
        Some(name) => name.clone(),
        None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
    };
    check_id(&name).map_err(|rule| anyhow::anyhow!("set worker.name: the name {name:?} {rule}"))?;
    let worker = Worker {
        name: name.parse()?,
        accepted: Watched::new(token_file, tokens::read_accepted)?,
        supervisor: Supervisor::new(config.socket.clone())?,
        request_bytes: Semaphore::new(settings.max_request_bytes).into(),
    };
    let listener = Listener::bind(settings.listen, settings.tls_cert.as_deref().zip(settings.tls_key.as_deref()))?;
    listener.serve(router(worker.into()), Duration::from_secs(settings.drain_seconds), async {}).await
}

fn router(worker: Arc<Worker>) -> Router {
    let routes = Router::new()
        .route(routes::OPS, post(dispatch).get(fixed_route))
        .route(routes::SANDBOXES, post(dispatch))
        .route(routes::CANCEL, post(cancel))
        .route(routes::PROGRESS, get(operation))
        .route(routes::HEALTH, get(health))
        .route(routes::HOST, get(host));
    let routes = [routes::RUNS, routes::MANIFEST, routes::KEYS, routes::OPENAPI, routes::METRICS]
        .into_iter()
        .fold(routes, |routes, route| routes.route(route, get(fixed_route)));
    with_fallbacks(forwarding::with_file_routes(live::with_routes(routes), files))
        .layer(middleware::from_fn_with_state(worker.clone(), guard))
        .route(routes::READY, get(ready))
        .with_state(worker)
}

async fn guard(State(worker): Shared, request: Request, next: Next) -> Response {
    let is_accepted = |token: Digest| worker.accepted.get().iter().any(|known| tokens::same(known, &token));
    if !tokens::presented(request.headers()).is_some_and(is_accepted) {
        return forwarding::unauthorized(request);
    }
    // A balancer that cannot reach the run's host may send the request here, where the run's files are not.
    let mut response = if request.headers().get(HOST_HEADER).is_some_and(|wanted| *wanted != worker.name) {
        forwarding::refuse(request, ApiError::new(ErrorCode::RunHostUnavailable, "this worker is not the run's host"))
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(HOST_HEADER, worker.name.clone());
    response
}

async fn dispatch(State(worker): Shared, request: Request) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let (route, body) = (head.uri.path(), worker.read_large_body(body).await?);
    let timeout_ms = forwarding::parse_dispatch(&body, route)?.dispatch.timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS);
    check_records(&worker, &head.headers).await?;
    let request = worker.supervisor.request(Method::POST, route);
    let request = request.header(header::CONTENT_TYPE, JSON).header(header::ACCEPT, accepted(&head.headers));
    let patience = Duration::from_millis(timeout_ms) + QUEUE_ALLOWANCE;
    Ok(relay(worker.supervisor.send(request, whole(body), patience).await?, ()))
}

/// Keeps a gateway's operation from running where that gateway would refuse the result.
async fn check_records(worker: &Worker, headers: &HeaderMap) -> Result<(), ApiError> {
    let Some(recorded) = headers.get(forwarding::RECORDS_HEADER) else { return Ok(()) };
    let recorded: Vec<&str> = recorded.to_str().unwrap_or_default().split(',').collect();
    let identity = worker.supervisor.identity(&recorded).await?;
    if recorded.contains(&identity.fingerprint.as_str()) {
        return Ok(());
    }
    let build = identity.build;
    let message = format!("no cutover record has the host's build {build} with its bwrap, manifest and seccomp lists");
    Err(ApiError::new(ErrorCode::CutoverMissing, message))
}

async fn cancel(State(worker): Shared, params: Params, request: Request) -> Result<Response, ApiError> {
    let body = read_body(request.into_body(), forwarding::SMALL_BODY_MAX_BYTES, BODY_TIMEOUT).await?;
    CancelScope::parse(&body)?;
    let route = routes::cancel(&params.get::<OpId>("id")?);
    let request = worker.supervisor.request(Method::POST, &route).header(header::CONTENT_TYPE, JSON);
    Ok(relay(worker.supervisor.send(request, whole(body), ANSWER_TIMEOUT).await?, ()))
}

impl Worker {
    /// The body counts against `maxRequestBytes` until it has been sent on.
    async fn read_large_body(&self, body: Body) -> Result<Bytes, ApiError> {
        let mut shares = None::<OwnedSemaphorePermit>;
        let reserve = |bytes: usize| {
            let busy = |_| ApiError::new(ErrorCode::AtCapacity, "too many dispatches are arriving (maxRequestBytes)");
            let share = self.request_bytes.clone().try_acquire_many_owned(bytes as u32).map_err(busy)?;
            match &mut shares {
                Some(held) => held.merge(share),
                None => shares = Some(share),
            }
            Ok(())
        };
        let body = read_body_within(body, BODY_MAX_BYTES, BODY_TIMEOUT, reserve).await?;
        Ok(server::holding(body, shares))
    }

    async fn get(&self, route: &str) -> Result<Response, ApiError> {
        let request = self.supervisor.request(Method::GET, route);
        Ok(relay(self.supervisor.send(request, whole(""), ANSWER_TIMEOUT).await?, ()))
    }
}

async fn operation(State(worker): Shared, params: Params, headers: HeaderMap) -> Result<Response, ApiError> {
    let route = routes::progress(&OpKey::new(params.run()?, params.get("id")?));
    let request = worker.supervisor.request(Method::GET, &route).header(header::ACCEPT, accepted(&headers));
    Ok(relay(worker.supervisor.send(request, whole(""), ANSWER_TIMEOUT).await?, ()))
}

fn accepted(headers: &HeaderMap) -> &'static str {
    if wants_stream(headers) { NDJSON } else { JSON }
}

async fn fixed_route(State(worker): Shared, uri: Uri) -> Result<Response, ApiError> {
    worker.get(&(uri.path().to_owned() + &forwarding::query_of(&uri)?)).await
}

async fn files(State(worker): Shared, params: Params, request: Request) -> Result<Response, ApiError> {
    let file = match FileRequest::read(&params, &request) {
        Ok(file) => file,
        Err(error) => return Ok(forwarding::refuse(request, error)),
    };
    let body = if file.has_body() { streamed(request.into_body().into_data_stream()) } else { whole("") };
    let request = file.with_length(worker.supervisor.request(file.method.clone(), &file.route));
    Ok(relay(worker.supervisor.send(request, body, file.timeout()).await?, ()))
}

/// With the supervisor away, the answer reads both as health and as an error.
async fn health(State(worker): Shared) -> Response {
    worker.get(routes::HEALTH).await.unwrap_or_else(|error| {
        let fix = "start the supervisor, and put the worker's user in its socketGroup";
        let checks = [Check::failed("supervisor", &error.message, fix)];
        let body = json!({"status": Readiness::NoGo, "proxyOnly": Readiness::NoGo, "checks": checks, "error": error});
        (StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()
    })
}

async fn host(State(worker): Shared) -> Result<StatusCode, ApiError> {
    worker.supervisor.is_listening().await.map(|()| StatusCode::NO_CONTENT)
}

async fn ready(State(worker): Shared) -> (StatusCode, &'static str) {
    match worker.supervisor.health().await {
        Ok(health) if health.status == Readiness::Go => (StatusCode::OK, "GO\n"),
        Ok(health) if health.development => (StatusCode::SERVICE_UNAVAILABLE, "DEVELOPMENT\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "NO_GO\n"),
    }
}
