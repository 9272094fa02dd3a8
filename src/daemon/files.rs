//! The routes for a run's artifacts and state. A transfer holds a few buffers, and a thread only while the disk works.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get};
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio::time::timeout;

use crate::http::{Params, declared_length};
use crate::store::{Staged, Store, StoreError};
use crate::wire::{ApiError, Artifact, ArtifactPath, ErrorCode, RunKey, RunUsage};

const RUN: &str = "/v1/sandbox/runs/{org}/{run}";
const PIECE_BYTES: usize = 256 << 10;
/// A transfer that makes no progress for this long is given up.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the body of a refused upload is still read and dropped.
const LINGER: Duration = Duration::from_secs(10);
/// A state can take seconds to hash or remove, so few threads may do that at once.
const STATE_THREADS: usize = 4;
const STATE_QUEUES: u64 = 256;
const THREADS: usize = 16;

/// The artifacts or the states of a store.
#[derive(Clone)]
struct Files {
    store: Arc<Store>,
    is_state: bool,
    turns: Arc<Turns>,
}

struct Turns {
    threads: Arc<Semaphore>,
    state_threads: Arc<Semaphore>,
    /// Requests for one state wait here, and not on a thread that another state could use.
    state_queues: Vec<Arc<Mutex<()>>>,
    hasher: RandomState,
}

pub fn routes(store: Arc<Store>) -> Router {
    let turns = Arc::new(Turns {
        threads: Semaphore::new(THREADS).into(),
        state_threads: Semaphore::new(STATE_THREADS).into(),
        state_queues: (0..STATE_QUEUES).map(|_| Arc::default()).collect(),
        hasher: RandomState::new(),
    });
    let artifacts = Files { store, is_state: false, turns };
    let state = Files { is_state: true, ..artifacts.clone() };
    let one_file = || get(download).put(upload).delete(remove);
    Router::new()
        .route(RUN, delete(remove_run).with_state(artifacts.clone()))
        .route(&format!("{RUN}/artifacts"), get(list_artifacts).with_state(artifacts.clone()))
        .route(&format!("{RUN}/artifacts/{{*path}}"), one_file().with_state(artifacts.clone()))
        .route(&format!("{RUN}/usage"), get(usage).with_state(artifacts))
        .route(&format!("{RUN}/state"), get(list_state).with_state(state.clone()))
        .route(&format!("{RUN}/state/{{*path}}"), one_file().with_state(state))
}

impl Files {
    /// Keeps `turn` until the work is done, even if the caller has gone.
    async fn holding<T: Send + 'static>(
        &self,
        turn: impl Send + 'static,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        let done = tokio::task::spawn_blocking(move || (work(&store), turn).0).await;
        Ok(done.map_err(|panic| StoreError::Io(panic.into()))??)
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.holding(self.turns.threads.clone().acquire_owned().await, work).await
    }

    fn state_queue(&self, run: &RunKey) -> Arc<Mutex<()>> {
        self.turns.state_queues[(self.turns.hasher.hash_one(run) % STATE_QUEUES) as usize].clone()
    }

    /// For work on a run's artifacts or state, whichever these are.
    async fn on_run<T: Send + 'static>(
        &self,
        run: RunKey,
        work: impl FnOnce(&Store, &RunKey) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let queue = self.state_queue(&run);
        let work = move |store: &Store| work(store, &run);
        if !self.is_state {
            return self.blocking(work).await;
        }
        let turn = (queue.lock_owned().await, self.turns.state_threads.clone().acquire_owned().await);
        self.holding(turn, work).await
    }

    /// Sends what `next` yields until it yields nothing. A reader that stalls loses the rest, and frees what it held.
    fn stream<F>(self, mut next: F) -> Body
    where
        F: FnMut(&Store) -> Result<Vec<u8>, StoreError> + Send + 'static,
    {
        let (sender, mut pieces) = mpsc::channel(1);
        tokio::spawn(async move {
            while let Ok((piece, rest)) = self.blocking(move |store| Ok((next(store)?, next))).await {
                let is_end = piece.is_empty();
                if sender.send_timeout(Bytes::from(piece), IDLE_TIMEOUT).await.is_err() || is_end {
                    break;
                }
                next = rest;
            }
        });
        Body::from_stream(futures_util::stream::poll_fn(move |context| {
            pieces.poll_recv(context).map(|piece| match piece {
                Some(piece) => (!piece.is_empty()).then_some(Ok(piece)),
                None => Some(Err(io::Error::other("the answer was cut short"))),
            })
        }))
    }
}

async fn download(State(files): State<Files>, params: Params) -> Result<Response, ApiError> {
    let (run, path) = (params.run()?, params.get("path")?);
    let open = if files.is_state { Store::open_state_file } else { Store::open_artifact };
    let (file, artifact): (File, Artifact) = files.on_run(run, move |store, run| open(store, run, &path)).await?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, artifact.bytes.to_string()),
        (header::ETAG, format!("\"{}\"", artifact.hash)),
    ];
    let mut rest = file.take(artifact.bytes);
    let body = files.stream(move |_| {
        let mut piece = vec![0; rest.limit().min(PIECE_BYTES as u64) as usize];
        rest.read_exact(&mut piece)?;
        Ok(piece)
    });
    Ok((headers, body).into_response())
}

async fn upload(State(files): State<Files>, params: Params, request: Request) -> Result<Json<Artifact>, ApiError> {
    let (head, body) = request.into_parts();
    let mut body = body.into_data_stream();
    let stored = match check_upload(&files, &params, head.uri.query(), declared_length(&head.headers)).await {
        Ok(target) => store_upload(&files, target, &mut body).await,
        // This client sends nothing until it is asked to.
        Err(refusal) if head.headers.contains_key(header::EXPECT) => return Err(refusal),
        Err(refusal) => Err(refusal),
    };
    if stored.is_err() {
        // Most clients read no answer until they have sent all.
        tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.next().await {} }));
    }
    stored.map(Json)
}

struct Target {
    run: RunKey,
    path: ArtifactPath,
    executable: bool,
    room: u64,
}

async fn check_upload(
    files: &Files,
    params: &Params,
    query: Option<&str>,
    len: Option<u64>,
) -> Result<Target, ApiError> {
    let (run, path, is_state) = (params.run()?, params.get::<ArtifactPath>("path")?, files.is_state);
    let executable = match query.unwrap_or_default() {
        "" | "executable=false" => false,
        "executable=true" => true,
        _ => return Err(ApiError::invalid("executable", "is the only parameter, and must be `true` or `false`")),
    };
    if !is_state && path.is_reserved() {
        return Err(ApiError::invalid("path", "must lie outside `.logs`, which only the supervisor writes"));
    }
    let (target, len) = (Target { run: run.clone(), path, executable, room: 0 }, len.unwrap_or(0));
    let measure = move |store: &Store, run: &RunKey| {
        let room = if is_state { store.state_room(run) } else { store.room(run, &target.path) }?;
        store.check_disk(if len <= room { len } else { 0 })?;
        Ok(Target { room, ..target })
    };
    let target = files.on_run(run, measure).await?;
    check_room(files, target.room, len).map(|()| target)
}

fn check_room(files: &Files, room: u64, bytes: u64) -> Result<(), ApiError> {
    if bytes <= room {
        return Ok(());
    }
    let limit = if files.is_state { "the profile's stateMaxBytes" } else { "store.runMaxBytes" };
    Err(ApiError::new(ErrorCode::StoreFull, format!("the run has room for a file of at most {room} bytes ({limit})")))
}

async fn store_upload(files: &Files, target: Target, body: &mut BodyDataStream) -> Result<Artifact, ApiError> {
    let Target { run, path, executable, room } = target;
    let mut staged: Staged = files.blocking(Store::stage).await?;
    loop {
        let pieces = receive(body).await?;
        if pieces.is_empty() {
            break;
        }
        check_room(files, room, staged.len() + pieces.len() as u64)?;
        let append = move |store: &Store| {
            store.check_disk(pieces.len() as u64)?;
            Ok(staged.write_all(&pieces).map(|()| staged)?)
        };
        staged = files.blocking(append).await?;
    }
    if files.is_state {
        return files.on_run(run, move |store, run| store.put_state_file(run, &path, staged, executable)).await;
    }
    let commit = move |store: &Store| {
        let mut batch = store.batch(&run);
        batch.add(path, staged, executable);
        Ok(batch.commit()?.remove(0))
    };
    files.blocking(commit).await
}

/// The next bytes of a body, enough to be worth a thread; none at its end.
async fn receive(body: &mut BodyDataStream) -> Result<Vec<u8>, ApiError> {
    let mut received = Vec::new();
    while received.len() < PIECE_BYTES {
        match timeout(IDLE_TIMEOUT, body.next()).await {
            Ok(Some(Ok(piece))) => received.extend_from_slice(&piece),
            Ok(None) => break,
            Ok(Some(Err(_))) => return Err(ApiError::invalid("body", "ended before its declared length")),
            Err(_) => return Err(ApiError::invalid("body", format!("stalled for {} s", IDLE_TIMEOUT.as_secs()))),
        }
    }
    Ok(received)
}

async fn remove(State(files): State<Files>, params: Params) -> Result<Json<Value>, ApiError> {
    let (run, path) = (params.run()?, params.get("path")?);
    let remove = if files.is_state { Store::remove_state_entry } else { Store::remove_artifact };
    files.on_run(run, move |store, run| remove(store, run, &path)).await.map(|()| Json(json!({})))
}

async fn remove_run(State(files): State<Files>, params: Params) -> Result<Json<Value>, ApiError> {
    let run = params.run()?;
    let turn = (files.state_queue(&run).lock_owned().await, files.turns.threads.clone().acquire_owned().await);
    files.holding(turn, move |store| store.remove_run(&run)).await.map(|()| Json(json!({})))
}

async fn usage(State(files): State<Files>, params: Params) -> Result<Json<RunUsage>, ApiError> {
    let run = params.run()?;
    files.blocking(move |store| store.run_usage(&run)).await.map(Json)
}

async fn list_artifacts(State(files): State<Files>, params: Params) -> Result<Response, ApiError> {
    let (run, mut after) = (params.run()?, String::new());
    Ok(list(files, "]}".into(), move |store| {
        let page = store.list(&run, &after)?;
        after = page.last().map(|last| last.path.to_string()).unwrap_or_default();
        Ok(page)
    }))
}

async fn list_state(State(files): State<Files>, params: Params) -> Result<Response, ApiError> {
    let run = params.run()?;
    let (found, skipped) = files.on_run(run, Store::list_state).await?;
    let end = if skipped.is_empty() { "]}".into() } else { format!(r#"],"skipped":{}}}"#, json!(skipped)) };
    let mut found = found.into_iter();
    Ok(list(files, end, move |_| Ok(found.by_ref().take(500).collect())))
}

/// Writes an `ArtifactList` a page at a time, until a page is empty.
fn list<F>(files: Files, end: String, mut next_page: F) -> Response
where
    F: FnMut(&Store) -> Result<Vec<Artifact>, StoreError> + Send + 'static,
{
    let (mut start, mut end) = (Some(br#"{"artifacts":["#.to_vec()), Some(end));
    let body = files.stream(move |store| {
        if end.is_none() {
            return Ok(Vec::new());
        }
        let (page, is_first) = (next_page(store)?, start.is_some());
        let mut text = start.take().unwrap_or_default();
        for (position, artifact) in page.iter().enumerate() {
            text.extend((position > 0 || !is_first).then_some(b','));
            serde_json::to_writer(&mut text, artifact).map_err(io::Error::from)?;
        }
        text.extend(end.take_if(|_| page.is_empty()).unwrap_or_default().bytes());
        Ok(text)
    });
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}
