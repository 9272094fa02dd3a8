//! The routes of live sandboxes, images and snapshots. The worker keeps nothing of them between requests.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::Response;
use axum::routing::{MethodFilter, on};
use client::transport::{streamed, whole};
use protocol::routes;
use protocol::wire::{ApiError, CommandRequest, Control, LayerQuery, StateCopy};
use server::{Params, read_body};

use super::{JSON, Shared, Worker, check_records};
use crate::forwarding::live::{LASTING_TIMEOUT, route_of, with_length};
use crate::forwarding::{self, BODY_TIMEOUT, SMALL_BODY_MAX_BYTES, relay};

/// What a request's body is.
#[derive(Clone, Copy)]
enum Payload {
    Nothing,
    /// JSON that this function accepts.
    Small(fn(&[u8]) -> Result<(), ApiError>),
    Command,
    Stream,
}

const CONTROL: Payload = Payload::Small(|body| Control::parse(body).map(drop));

const ROUTES: [(MethodFilter, &str, Payload); 17] = [
    (MethodFilter::GET, routes::SANDBOX, Payload::Nothing),
    (MethodFilter::POST, routes::CLOSE, Payload::Nothing),
    (MethodFilter::GET, routes::RECEIPTS, Payload::Nothing),
    (MethodFilter::POST, routes::COMMANDS, Payload::Command),
    (MethodFilter::GET, routes::COMMAND, Payload::Nothing),
    (MethodFilter::POST, routes::COMMAND_STDIN, Payload::Stream),
    (MethodFilter::POST, routes::COMMAND_CONTROL, CONTROL),
    (MethodFilter::POST, routes::OP_STDIN, Payload::Stream),
    (MethodFilter::POST, routes::OP_CONTROL, CONTROL),
    (MethodFilter::POST, routes::TAKE_SNAPSHOT, Payload::Nothing),
    (MethodFilter::GET, routes::SNAPSHOTS, Payload::Nothing),
    (MethodFilter::DELETE, routes::SNAPSHOT, Payload::Nothing),
    (MethodFilter::GET, routes::IMAGES, Payload::Nothing),
    (MethodFilter::PUT, routes::IMAGE, Payload::Stream),
    (MethodFilter::DELETE, routes::IMAGE, Payload::Nothing),
    (MethodFilter::POST, routes::LAYERS, Payload::Small(|body| LayerQuery::parse(body).map(drop))),
    (MethodFilter::POST, routes::STATE_COPY, Payload::Small(|body| StateCopy::parse(body).map(drop))),
];

pub fn with_routes(router: Router<Arc<Worker>>) -> Router<Arc<Worker>> {
    ROUTES.into_iter().fold(router, |router, (method, route, payload)| {
        let handler = move |State(worker): Shared, params: Params, request: Request| {
            forward(worker, route, payload, params, request)
        };
        router.route(route, on(method, handler))
    })
}

async fn forward(
    worker: Arc<Worker>,
    template: &'static str,
    payload: Payload,
    params: Params,
    request: Request,
) -> Result<Response, ApiError> {
    let route = route_of(template, &params).and_then(|route| Ok(route + &forwarding::query_of(request.uri())?));
    let route = match check_records(&worker, request.headers()).await.and(route) {
        Ok(route) => route,
        Err(error) => return Ok(forwarding::refuse(request, error)),
    };
    let (head, body) = request.into_parts();
    let onward = worker.supervisor.request(head.method, &route);
    let (onward, body) = match payload {
        Payload::Nothing => (onward, whole("")),
        Payload::Stream => (with_length(onward, &head.headers), streamed(body.into_data_stream())),
        Payload::Small(check) => {
            let body = read_body(body, SMALL_BODY_MAX_BYTES, BODY_TIMEOUT).await?;
            check(&body)?;
            (onward.header(header::CONTENT_TYPE, JSON), whole(body))
        }
        Payload::Command => {
            let body = worker.read_large_body(body).await?;
            forwarding::compute(body.len(), || CommandRequest::parse(&body))?;
            (onward.header(header::CONTENT_TYPE, JSON), whole(body))
        }
    };
    Ok(relay(worker.supervisor.send(onward, body, LASTING_TIMEOUT).await?, ()))
}
