//! The routes of live sandboxes, and those that feed a running command.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::StreamExt;
use protocol::routes;
use protocol::wire::{
    ApiError, CommandRequest, Control, ErrorCode, FollowOptions, OpId, OpKey, Operation, ReceiptOptions, StdinAnswer,
    StdinOptions,
};
use sandbox::command::{CommandHandle, Interruption};
use serde_json::{Value, json};
use server::{Params, query, read_body, refuse_unread};
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::lines::{ndjson, without_lines};
use super::{Asked, LiveSandbox, Message, RunningCommand};
use crate::registry::{Known, Live};
use crate::spool::Spool;
use crate::{Daemon, to_json};

const JSON: &str = "application/json";
const CONTROL_MAX_BYTES: usize = 4096;
/// A command that waits to be taken holds memory that all orgs share.
const TAKING_PATIENCE: Duration = Duration::from_secs(120);
const LINGER: Duration = Duration::from_secs(10);

type Shared = State<Arc<Daemon>>;

pub fn routes() -> Router<Arc<Daemon>> {
    Router::new()
        .route(routes::SANDBOXES, post(open))
        .route(routes::SANDBOX, get(status))
        .route(routes::CLOSE, post(close))
        .route(routes::RECEIPTS, get(receipts))
        .route(routes::COMMANDS, post(run))
        .route(routes::COMMAND, get(follow))
        .route(routes::COMMAND_STDIN, post(command_stdin))
        .route(routes::COMMAND_CONTROL, post(command_control))
        .route(routes::OP_STDIN, post(operation_stdin))
        .route(routes::OP_CONTROL, post(operation_control))
}

/// A sandbox that is open or on its way there, or the answer of one that has ended.
struct Found {
    live: Option<(Arc<Live>, Arc<LiveSandbox>)>,
    spool: Arc<Spool>,
}

fn key_of(params: &Params) -> Result<OpKey, ApiError> {
    Ok(OpKey::new(params.run()?, params.get("id")?))
}

fn json_response(body: Bytes) -> Response {
    ([(header::CONTENT_TYPE, JSON)], body).into_response()
}

/// Those of a result's fields that say whether it is a sandbox's, and why that ended.
#[derive(Default, serde::Deserialize)]
struct Ending {
    op: String,
    message: Option<String>,
    extensions: Value,
}

impl Daemon {
    async fn find_sandbox(self: &Arc<Self>, key: &OpKey) -> Result<Found, ApiError> {
        let message = "this run has no such sandbox: it was never opened, or it ended over ten minutes ago";
        let unknown = || ApiError::new(ErrorCode::NotFound, message);
        match self.registry.find(key, Instant::now()).ok_or_else(unknown)? {
            Known::Live(live) => {
                let sandbox = Arc::clone(live.sandbox.get().ok_or_else(unknown)?);
                Ok(Found { spool: Arc::clone(&live.spool), live: Some((live, sandbox)) })
            }
            finished => {
                let spool = self.answer_again(finished).await?.spool;
                let ending: Ending = serde_json::from_slice(&spool.result().await).unwrap_or_default();
                (ending.op == "open_sandbox").then_some(Found { live: None, spool }).ok_or_else(unknown)
            }
        }
    }

    /// Does something with the route's sandbox. If that has ended, the error says why.
    pub(crate) async fn with_sandbox<T, F: Future<Output = Result<T, ApiError>>>(
        self: &Arc<Self>,
        params: &Params,
        work: impl FnOnce(Arc<LiveSandbox>) -> F,
    ) -> Result<T, ApiError> {
        let Found { live, spool } = self.find_sandbox(&key_of(params)?).await?;
        if let Some((_, sandbox)) = live {
            match work(sandbox).await {
                Err(ApiError { code: ErrorCode::SandboxEnded, .. }) => {}
                done => return done,
            }
        }
        let Ending { message, extensions, .. } = serde_json::from_slice(&spool.result().await).unwrap_or_default();
        let why = message.as_deref().unwrap_or(match extensions["live"]["endedBy"].as_str() {
            Some("idle") => "it was idle for too long",
            Some("lifetime") => "its lifetime is over",
            _ => "it was closed",
        });
        Err(ApiError::new(ErrorCode::SandboxEnded, format!("the sandbox has ended: {why}")))
    }

    /// The route's command, unless it has ended.
    async fn find_command(self: &Arc<Self>, params: &Params) -> Result<Option<RunningCommand>, ApiError> {
        let id: OpId = params.get("command")?;
        self.with_sandbox(params, async |sandbox| {
            sandbox.touch();
            let running = || sandbox.shared.lock().running.get(&id).cloned();
            if running().is_none() && !sandbox.ask(|reply| Message::Knows(id.clone(), reply)).await? {
                return Err(ApiError::new(ErrorCode::NotFound, "this sandbox has had no such command"));
            }
            Ok(running())
        })
        .await
    }

    /// The route's one-shot operation, unless it has ended.
    fn find_operation(&self, params: &Params) -> Result<Option<Arc<Live>>, ApiError> {
        match self.registry.find(&key_of(params)?, Instant::now()) {
            None => {
                Err(ApiError::new(ErrorCode::NotFound, "this run has had no such operation in the last ten minutes"))
            }
            Some(Known::Live(live)) => Ok(Some(live)),
            Some(Known::Finished(..)) => Ok(None),
        }
    }
}

impl Found {
    /// Waits until it is open or has ended.
    async fn status(self) -> Result<Response, ApiError> {
        let null = || Bytes::from("null");
        if let Some((_, sandbox)) = &self.live {
            let mut changes = sandbox.opening.subscribe();
            let opening = async { changes.wait_for(Option::is_some).await.ok().and_then(|opening| opening.clone()) };
            let opening = tokio::select! { biased; _ = self.spool.result() => None, opening = opening => opening };
            sandbox.touch();
            let shared = sandbox.shared.lock();
            if let Some(opening) = opening.filter(|_| !shared.has_ended) {
                return Ok(status_of(&opening, &null(), &to_json(&Vec::from_iter(shared.running.keys()))));
            }
        }
        let result = self.spool.result().await;
        let opening = StreamReader::new(self.spool.output().boxed()).lines().next_line().await;
        let opening =
            opening.map_err(|_| ApiError::new(ErrorCode::Internal, "the supervisor cannot read the opening"))?;
        Ok(status_of(&opening.map_or_else(null, Bytes::from), &result, b"[]"))
    }
}

fn status_of(opening: &[u8], result: &[u8], commands: &[u8]) -> Response {
    json_response(
        [b"{\"opening\":", opening, b",\"result\":", result, b",\"commands\":", commands, b"}"].concat().into(),
    )
}

async fn open(State(daemon): Shared, body: Body) -> Result<Response, ApiError> {
    let (submitted, memory) = daemon.read_request(body, protocol::wire::Dispatch::parse).await?;
    if !matches!(submitted.dispatch.operation, Operation::OpenSandbox(_)) {
        return Err(ApiError::invalid("op", "must be open_sandbox on this route"));
    }
    let key = submitted.dispatch.key();
    let _answer = daemon.submit(submitted, false, memory).await?;
    daemon.find_sandbox(&key).await?.status().await
}

async fn status(State(daemon): Shared, params: Params) -> Result<Response, ApiError> {
    daemon.find_sandbox(&key_of(&params)?).await?.status().await
}

async fn close(State(daemon): Shared, params: Params) -> Result<Response, ApiError> {
    let Found { live, spool } = daemon.find_sandbox(&key_of(&params)?).await?;
    match live {
        Some((live, _)) if !live.has_started() => drop(live.interrupt(Interruption::Cancel)),
        Some((_, sandbox)) => sandbox.close(),
        None => {}
    }
    Ok(json_response(spool.result().await))
}

/// Asking is no use of the sandbox, since a gateway does it by itself.
async fn receipts(State(daemon): Shared, params: Params, uri: Uri) -> Result<Response, ApiError> {
    let ReceiptOptions { after } = query(&uri)?;
    let Found { spool, .. } = daemon.find_sandbox(&key_of(&params)?).await?;
    Ok(ndjson(without_lines(spool.output_so_far().boxed(), after.unwrap_or(0).saturating_add(1))))
}

async fn run(State(daemon): Shared, params: Params, body: Body) -> Result<Response, ApiError> {
    let ((request, hash), memory) = daemon.read_request(body, CommandRequest::parse).await?;
    let asked = Box::new(Asked { request, hash, memory });
    let lines = daemon.with_sandbox(&params, async |sandbox| sandbox.ask(|reply| Message::Run(asked, reply)).await);
    let late = |_| ApiError::new(ErrorCode::AtCapacity, "the sandbox has taken no command for two minutes");
    Ok(tokio::time::timeout(TAKING_PATIENCE, lines).await.map_err(late)??.into_response(0))
}

async fn follow(State(daemon): Shared, params: Params, uri: Uri) -> Result<Response, ApiError> {
    let (id, FollowOptions { from }) = (params.get("command")?, query(&uri)?);
    let lines = daemon.with_sandbox(&params, async |sandbox| sandbox.ask(|reply| Message::Follow(id, reply)).await);
    Ok(lines.await?.into_response(from.unwrap_or(0)))
}

/// The handle of a command that is running, and whether its input is open.
type Fed = Option<(Arc<CommandHandle>, bool)>;

async fn feed(command: Result<Fed, ApiError>, uri: Uri, mut body: Body) -> Result<Json<StdinAnswer>, ApiError> {
    let fed = async {
        let StdinOptions { mut offset, close } = query(&uri)?;
        let handle = match command? {
            Some((handle, true)) => handle,
            Some(_) => return Err(ApiError::invalid("id", "names a command that was started without openStdin")),
            None => return Err(ApiError::new(ErrorCode::CommandEnded, "the command has ended")),
        };
        while let Some(frame) = http_body_util::BodyExt::frame(&mut body).await {
            let frame = frame.map_err(|_| ApiError::invalid("body", "ended before its declared length"))?;
            let piece = frame.into_data().unwrap_or_default();
            handle.feed(offset, piece.to_vec(), false).await?;
            offset = offset.map(|offset| offset + piece.len() as u64);
        }
        handle.feed(offset, Vec::new(), close == Some(true)).await
    };
    fed.await.map(|bytes| Json(StdinAnswer { bytes })).map_err(|error| refuse_unread(body, LINGER, error))
}

async fn command_stdin(
    State(daemon): Shared,
    params: Params,
    uri: Uri,
    body: Body,
) -> Result<Json<StdinAnswer>, ApiError> {
    let command = daemon.find_command(&params).await;
    feed(command.map(|command| command.map(|command| (command.handle, command.has_open_stdin))), uri, body).await
}

async fn operation_stdin(
    State(daemon): Shared,
    params: Params,
    uri: Uri,
    body: Body,
) -> Result<Json<StdinAnswer>, ApiError> {
    let fed = |live: Arc<Live>| (Arc::clone(&live.handle), live.has_open_stdin.get().is_some());
    feed(daemon.find_operation(&params).map(|live| live.map(fed)), uri, body).await
}

async fn read_control(daemon: &Daemon, body: Body) -> Result<Control, ApiError> {
    Control::parse(&read_body(body, CONTROL_MAX_BYTES, daemon.request_timeout()).await?)
}

async fn command_control(State(daemon): Shared, params: Params, body: Body) -> Result<Json<Value>, ApiError> {
    let control = read_control(&daemon, body).await?;
    daemon.find_command(&params).await?.into_iter().for_each(|command| command.handle.control(control));
    Ok(Json(json!({})))
}

async fn operation_control(State(daemon): Shared, params: Params, body: Body) -> Result<Json<Value>, ApiError> {
    let control = read_control(&daemon, body).await?;
    if control.resize.is_none() {
        return Err(ApiError::invalid("body", "must hold resize; an operation is ended by its cancel route"));
    }
    daemon.find_operation(&params)?.into_iter().for_each(|live| live.handle.control(control));
    Ok(Json(json!({})))
}
