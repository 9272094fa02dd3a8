//! The routes for a run's artifacts and state. A transfer holds a few buffers, and a thread only while the disk works.

mod list;
mod upload;

use std::error::Error;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, put};
use axum::{Json, Router};
use bytes::Bytes;
use protocol::routes;
use protocol::wire::{ApiError, Artifact, ErrorCode, RunExpiry, RunKey, RunUsage};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use server::{Params, read_body};
use store::{Store, StoreError};
use tokio::sync::{Mutex, Semaphore, mpsc};

use super::results::Results;

const PIECE_BYTES: usize = 256 << 10;
/// A transfer that makes no progress for this long is given up.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const EXPIRY_BODY_MAX_BYTES: usize = 64 << 10;
/// A state can take seconds to hash or remove, so few threads may do that at once.
const STATE_THREADS: usize = 4;
const STATE_QUEUES: u64 = 256;
const THREADS: usize = 16;

/// The artifacts or the states of a store.
#[derive(Clone)]
struct Files {
    store: Arc<Store>,
    results: Arc<Results>,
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

pub fn routes(store: Arc<Store>, results: Arc<Results>) -> Router {
    let turns = Arc::new(Turns {
        threads: Semaphore::new(THREADS).into(),
        state_threads: Semaphore::new(STATE_THREADS).into(),
        state_queues: (0..STATE_QUEUES).map(|_| Arc::default()).collect(),
        hasher: RandomState::new(),
    });
    let artifacts = Files { store, results, is_state: false, turns };
    let state = Files { is_state: true, ..artifacts.clone() };
    let one_file = || get(download).put(upload::upload).delete(remove);
    Router::new()
        .route(routes::RUN, delete(remove_run).with_state(artifacts.clone()))
        .route(routes::ARTIFACTS, get(list::artifacts).with_state(artifacts.clone()))
        .route(routes::ARTIFACT, one_file().with_state(artifacts.clone()))
        .route(routes::EXPIRY, put(set_expiry).with_state(artifacts.clone()))
        .route(routes::USAGE, get(usage).with_state(artifacts))
        .route(routes::STATE, get(list::state).with_state(state.clone()))
        .route(routes::STATE_FILE, one_file().with_state(state))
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
    let open = move |store: &Store, run: &RunKey| {
        let (file, artifact): (File, Artifact) = open(store, run, &path)?;
        Ok((store.pin_download(&run.org, &file)?, file, artifact))
    };
    let (pin, file, artifact) = files.on_run(run, open).await?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, artifact.bytes.to_string()),
        (header::ETAG, format!("\"{}\"", artifact.hash)),
    ];
    let mut rest = file.take(artifact.bytes);
    let body = files.stream(move |_| {
        let _held = &pin;
        let mut piece = vec![0; rest.limit().min(PIECE_BYTES as u64) as usize];
        rest.read_exact(&mut piece)?;
        Ok(piece)
    });
    Ok((headers, body).into_response())
}

async fn remove(State(files): State<Files>, params: Params) -> Result<Json<Value>, ApiError> {
    let (run, path) = (params.run()?, params.get("path")?);
    let remove = if files.is_state { Store::remove_state_entry } else { Store::remove_artifact };
    files.on_run(run, move |store, run| remove(store, run, &path)).await.map(|()| Json(json!({})))
}

async fn remove_run(State(files): State<Files>, params: Params) -> Result<Json<Value>, ApiError> {
    let run = params.run()?;
    let turn = (files.state_queue(&run).lock_owned().await, files.turns.threads.clone().acquire_owned().await);
    let results = Arc::clone(&files.results);
    // An operation lets go of the store a moment before its result is kept, and that result must be erased too.
    if results.registry.is_busy(&run) {
        return Err(ApiError::new(
            ErrorCode::RunBusy,
            "an operation of this run is queued or running; wait for it, or cancel it",
        ));
    }
    let remove = move |store: &Store| store.remove_run(&run).and_then(|()| Ok(results.erase(&run)?));
    files.holding(turn, remove).await.map(|()| Json(json!({})))
}

async fn usage(State(files): State<Files>, params: Params) -> Result<Json<RunUsage>, ApiError> {
    let run = params.run()?;
    files.blocking(move |store| store.run_usage(&run)).await.map(Json)
}

async fn set_expiry(State(files): State<Files>, params: Params, body: Body) -> Result<Json<Value>, ApiError> {
    let run = params.run()?;
    let RunExpiry { seconds } = RunExpiry::parse(&read_body(body, EXPIRY_BODY_MAX_BYTES, IDLE_TIMEOUT).await?)?;
    files.blocking(move |store| store.set_expiry(&run, seconds)).await.map(|()| Json(json!({})))
}

/// Reads a request's query. A refusal names the parameter.
fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T, ApiError> {
    Query::try_from_uri(uri).map(|Query(options)| options).map_err(|rejection| {
        let mut causes = std::iter::successors(rejection.source(), |&cause| cause.source());
        match causes.find_map(|cause| cause.downcast_ref::<serde_path_to_error::Error<serde::de::value::Error>>()) {
            Some(error) => ApiError::invalid(error.path().to_string(), error.inner()),
            None => ApiError::invalid("query", rejection.body_text()),
        }
    })
}
