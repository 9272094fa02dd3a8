//! `PUT` of a file, a folder or a symlink.

use std::io::Write;
use std::time::Duration;

use axum::Json;
use axum::body::BodyDataStream;
use axum::extract::{Request, State};
use axum::http::header;
use axum::http::request::Parts;
use futures_util::StreamExt;
use protocol::wire::{
    ApiError, ArtifactPath, Attributes, ErrorCode, NodeKind, OVERFLOW_FOLDER, OrgId, PARTIAL_FOLDER, RunKey,
    UploadOptions, check_expiry, escape_name, unescape_name,
};
use server::{Params, declared_length};
use store::{Content, Item, Staged, Store, Upload};
use tokio::time::timeout;

use super::{Files, IDLE_TIMEOUT, PIECE_BYTES, query};

/// How long the body of a refused upload is still read and dropped.
const LINGER: Duration = Duration::from_secs(10);
/// XFS takes no longer one.
const TARGET_MAX_BYTES: usize = 1023;

pub async fn upload(State(files): State<Files>, params: Params, request: Request) -> Result<Json<Item>, ApiError> {
    let (head, body) = request.into_parts();
    let mut body = body.into_data_stream();
    let stored = match check(&files, &params, &head).await {
        Ok(target) => store(&files, target, &mut body).await,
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
    options: UploadOptions,
    room: u64,
}

fn require(holds: bool, field: &str, rule: &str) -> Result<(), ApiError> {
    if holds { Ok(()) } else { Err(ApiError::invalid(field, rule)) }
}

async fn check(files: &Files, params: &Params, head: &Parts) -> Result<Target, ApiError> {
    let (run, path, is_state) = (params.run()?, params.get::<ArtifactPath>("path")?, files.is_state);
    let options: UploadOptions = query(&head.uri)?;
    check_expiry("runExpireSeconds", options.run_expire_seconds)?;
    require(options.mode.is_none_or(|mode| mode <= 0o777), "mode", "must be at most 511, which is 0777 in decimal")?;
    let is_one_spelling = escape_name(&unescape_name(path.as_str())) == path.as_str();
    require(is_one_spelling, "path", "must not escape bytes that are UTF-8 text")?;
    if is_state {
        require(options.staged_for.is_none(), "stagedFor", "is only for artifacts")?;
    } else {
        require(!path.is_reserved(), "path", "must lie outside `.logs`, which only the supervisor writes")?;
        let is_free =
            options.kind == Some(NodeKind::Folder) || ![PARTIAL_FOLDER, OVERFLOW_FOLDER].contains(&path.as_str());
        require(is_free, "path", "names a folder that the supervisor writes to")?;
    }
    let (target, len) =
        (Target { run: run.clone(), path, options, room: 0 }, declared_length(&head.headers).unwrap_or(0));
    if target.options.kind.is_some() {
        return files.blocking(move |store| store.check_disk(&run.org, 0)).await.map(|()| target);
    }
    let measure = move |store: &Store, run: &RunKey| {
        let room = if is_state { store.state_room(run) } else { store.room(run, &target.path) }?;
        store.check_disk(&run.org, if len <= room { len } else { 0 })?;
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

async fn store(files: &Files, target: Target, body: &mut BodyDataStream) -> Result<Item, ApiError> {
    let Target { run, path, options, room } = target;
    let content = match options.kind {
        None => Content::File(receive_file(files, &run.org, room, body).await?),
        Some(NodeKind::Folder) => {
            require(receive(body).await?.is_empty(), "body", "must be empty for a folder")?;
            Content::Folder
        }
        Some(NodeKind::Symlink) => {
            let target = receive(body).await?;
            let is_target = (1..=TARGET_MAX_BYTES).contains(&target.len()) && !target.contains(&0);
            require(is_target, "body", "must be the symlink's target: 1 to 1023 bytes, and no NUL")?;
            Content::Symlink(target)
        }
    };
    let UploadOptions { executable, mode, modified_ns, staged_for, run_expire_seconds, .. } = options;
    let (executable, attributes) = (executable == Some(true), Attributes { mode, modified_ns });
    let upload = Upload { path, content, executable, attributes, staged_for };
    let put = if files.is_state { Store::put_in_state } else { Store::put_artifact };
    let put = move |store: &Store, run: &RunKey| {
        let stored = put(store, run, upload)?;
        run_expire_seconds.map_or(Ok(()), |seconds| store.set_expiry(run, Some(seconds))).map(|()| stored)
    };
    files.on_run(run, put).await
}

async fn receive_file(files: &Files, org: &OrgId, room: u64, body: &mut BodyDataStream) -> Result<Staged, ApiError> {
    let (mut staged, mut arrival) = (files.blocking(Store::stage).await?, files.store.begin_upload(org));
    loop {
        let pieces = receive(body).await?;
        if pieces.is_empty() {
            return Ok(staged);
        }
        check_room(files, room, staged.len() + pieces.len() as u64)?;
        let append = move |store: &Store| {
            store.admit_piece(&mut arrival, pieces.len() as u64)?;
            Ok(staged.write_all(&pieces).map(|()| (staged, arrival))?)
        };
        (staged, arrival) = files.blocking(append).await?;
    }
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
