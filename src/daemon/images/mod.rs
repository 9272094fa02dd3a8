//! The routes for images, snapshots and copies of a state.

mod import;
mod upload;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::Uri;
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use bytes::Bytes;
use protocol::routes;
use protocol::wire::{
    ApiError, ErrorCode, ImageList, ImageOptions, LayerAnswer, LayerQuery, OrgId, RunKey, Snapshot, SnapshotId,
    SnapshotList, StateCopy,
};
use sandbox::Sandbox;
use serde_json::{Value, json};
use server::{Params, query};
use store::{StateDraft, Store, StoreError};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

pub use self::upload::Upload;
use super::Daemon;
use super::routes::off_thread;

const BODY_MAX_BYTES: usize = 64 << 10;
const BODY_PATIENCE: Duration = Duration::from_secs(60);

/// A tree can take long to copy or to remove, so few threads may do that at once.
static TREE_THREADS: Semaphore = Semaphore::const_new(4);
static LOOKUP_THREADS: Semaphore = Semaphore::const_new(4);

type Shared = State<Arc<Daemon>>;

pub fn routes() -> Router<Arc<Daemon>> {
    Router::new()
        .route(routes::IMAGES, get(images))
        .route(routes::IMAGE, put(import::import).delete(remove_image))
        .route(routes::LAYERS, post(layers))
        .route(routes::TAKE_SNAPSHOT, post(take_snapshot))
        .route(routes::SNAPSHOTS, get(snapshots))
        .route(routes::SNAPSHOT, delete(remove_snapshot))
        .route(routes::STATE_COPY, post(copy_state))
}

async fn in_store<T: Send + 'static>(
    daemon: &Daemon,
    threads: &'static Semaphore,
    work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
) -> Result<T, ApiError> {
    controls::faults::arm();
    let (store, turn) = (Arc::clone(&daemon.services.store), threads.acquire().await);
    Ok(off_thread(move || (work(&store), turn).0).await??)
}

/// For a live sandbox's own thread. Its payload can stall that for a day, so no turn may be taken ahead for it.
fn in_turn<T>(work: impl FnOnce() -> T) -> T {
    let _turn = Handle::current().block_on(TREE_THREADS.acquire());
    work()
}

async fn small(body: Body) -> Result<Bytes, ApiError> {
    server::read_body(body, BODY_MAX_BYTES, BODY_PATIENCE).await
}

fn is_shared(uri: &Uri) -> Result<bool, ApiError> {
    query(uri).map(|ImageOptions { shared }| shared == Some(true))
}

async fn images(State(daemon): Shared, params: Params) -> Result<Json<ImageList>, ApiError> {
    let org = params.get("org")?;
    let images = in_store(&daemon, &LOOKUP_THREADS, move |store| store.images(&org)).await?;
    Ok(Json(ImageList { images, unreachable_hosts: Vec::new() }))
}

async fn remove_image(State(daemon): Shared, params: Params, uri: Uri) -> Result<Json<Value>, ApiError> {
    let (org, name, is_shared) = (params.get("org")?, params.get("name")?, is_shared(&uri)?);
    in_store(&daemon, &TREE_THREADS, move |store| store.remove_image(&org, is_shared, &name)).await?;
    Ok(Json(json!({})))
}

async fn layers(State(daemon): Shared, params: Params, body: Body) -> Result<Json<LayerAnswer>, ApiError> {
    let (org, LayerQuery { layers }) = (params.get("org")?, LayerQuery::parse(&small(body).await?)?);
    let count = move |store: &Store| Ok(store.pin_present(&org, &layers)?.ids().len());
    Ok(Json(LayerAnswer { present: in_store(&daemon, &LOOKUP_THREADS, count).await? }))
}

fn new_snapshot_id() -> Result<SnapshotId, StoreError> {
    let random = || getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
    Ok(format!("snap_{:016x}{:016x}", random()?, random()?).parse().map_err(io::Error::other)?)
}

async fn take_snapshot(State(daemon): Shared, params: Params) -> Result<Json<Snapshot>, ApiError> {
    let (org, id, store): (OrgId, _, _) = (params.get("org")?, new_snapshot_id()?, Arc::clone(&daemon.services.store));
    let capture = move |sandbox: &Sandbox| -> Result<_, ApiError> {
        let resources = &sandbox.resources;
        let upper = resources.workspace.upper().ok_or_else(|| ApiError::new(ErrorCode::Internal, "it has no root"))?;
        let captured = in_turn(|| store.capture(&org, resources.extras.base.as_deref(), upper))?;
        Ok((captured, sandbox.profile_name().to_owned()))
    };
    let (captured, profile) = daemon.with_sandbox(&params, |live| async move { live.frozen(capture).await }).await?;
    in_store(&daemon, &TREE_THREADS, move |store| store.put_snapshot(captured, id, profile)).await.map(Json)
}

async fn snapshots(State(daemon): Shared, params: Params) -> Result<Json<SnapshotList>, ApiError> {
    let org = params.get("org")?;
    let snapshots = in_store(&daemon, &LOOKUP_THREADS, move |store| store.snapshots(&org)).await?;
    Ok(Json(SnapshotList { snapshots, unreachable_hosts: Vec::new() }))
}

async fn remove_snapshot(State(daemon): Shared, params: Params) -> Result<Json<Value>, ApiError> {
    let (org, id): (OrgId, _) = (params.get("org")?, params.get("snapshot")?);
    in_store(&daemon, &TREE_THREADS, move |store| store.remove_snapshot(&org, &id)).await?;
    Ok(Json(json!({})))
}

/// A live sandbox that has the state stands still meanwhile.
async fn draft_state(daemon: &Daemon, from: RunKey) -> Result<StateDraft, ApiError> {
    for live in daemon.registry.live() {
        let Some(open) = live.sandbox.get().filter(|_| live.key.run == from && live.is_open()) else { continue };
        let (store, from) = (Arc::clone(&daemon.services.store), from.clone());
        let copy = move |sandbox: &Sandbox| sandbox.has_state().then(|| in_turn(|| store.draft_state(&from)));
        if let Ok(Some(draft)) = open.frozen(move |sandbox| Ok(copy(sandbox))).await {
            return Ok(draft?);
        }
    }
    in_store(daemon, &TREE_THREADS, move |store| store.draft_state(&from)).await
}

async fn copy_state(State(daemon): Shared, params: Params, body: Body) -> Result<Json<Value>, ApiError> {
    let run = params.run()?;
    let from = RunKey::new(run.org.clone(), StateCopy::parse(&small(body).await?)?.from);
    let draft = draft_state(&daemon, from).await?;
    let put = move |store: &Store| match store.put_state(&run, draft) {
        Err(StoreError::Clash(rule)) => Ok(Err(ApiError::invalid("run", rule))),
        put => put.map(Ok),
    };
    in_store(&daemon, &TREE_THREADS, put).await?.map(|()| Json(json!({})))
}
