//! The one socket that a worker talks to.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use client::transport::{Body, Endpoint, Transport, read_whole, whole};
use http::{Method, Response};
use protocol::routes;
use protocol::wire::{ApiError, Digest, ErrorCode, Health};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use crate::control_dir::records::{MANIFEST_HASH, fingerprint};
use crate::forwarding::{ANSWER_TIMEOUT, DOCUMENT_MAX_BYTES};

/// A socket file's inode and the time of its last change. A restart makes a new one, and a reload touches it.
type Instance = (u64, i64, i64);

/// What is serving.
#[derive(Clone)]
pub struct Identity {
    pub build: Digest,
    pub fingerprint: String,
}

pub struct Supervisor {
    socket: PathBuf,
    transport: Transport,
    identity: Mutex<Option<(Instance, Identity)>>,
}

fn away() -> ApiError {
    ApiError::new(ErrorCode::HostNotReady, "the worker cannot reach its supervisor")
}

fn lost() -> ApiError {
    ApiError::new(ErrorCode::WorkerUnavailable, "the supervisor did not answer; an operation may have run")
}

impl Supervisor {
    pub fn new(socket: PathBuf) -> anyhow::Result<Self> {
        let transport = Transport::new(Endpoint::Unix(socket.clone()), None, None).map_err(anyhow::Error::msg)?;
        Ok(Self { socket, transport, identity: Mutex::default() })
    }

    pub fn request(&self, method: Method, route: &str) -> http::request::Builder {
        self.transport.request(method, route)
    }

    pub async fn send(
        &self,
        request: http::request::Builder,
        body: Body,
        timeout: Duration,
    ) -> Result<Response<Body>, ApiError> {
        let sent = tokio::time::timeout(timeout, self.transport.send(request, body)).await.map_err(|_| lost())?;
        sent.map_err(|error| {
            tracing::warn!("{error}");
            if error.may_have_been_sent() { lost() } else { away() }
        })
    }

    pub async fn is_listening(&self) -> Result<(), ApiError> {
        tokio::net::UnixStream::connect(&self.socket).await.map(drop).map_err(|_| away())
    }

    async fn read<T: DeserializeOwned>(&self, route: &str) -> Result<T, ApiError> {
        let answer =
            self.send(self.request(Method::GET, route), whole(""), ANSWER_TIMEOUT).await.map_err(|_| away())?;
        let body = read_whole(answer.into_body(), DOCUMENT_MAX_BYTES).await.map_err(|_| away())?;
        serde_json::from_slice(&body).map_err(|_| away())
    }

    pub async fn health(&self) -> Result<Health, ApiError> {
        self.read(routes::HEALTH).await
    }

    /// It is asked once for each start and reload of the supervisor, and again before a refusal, in case a reload
    /// was in progress.
    pub async fn identity(&self, recorded: &[&str]) -> Result<Identity, ApiError> {
        #[derive(serde::Deserialize)]
        struct Manifest {
            hash: Digest,
        }

        let socket = std::fs::metadata(&self.socket).map_err(|_| away())?;
        let instance = (socket.ino(), socket.ctime(), socket.ctime_nsec());
        let mut known = self.identity.lock().await;
        if let Some((_, identity)) =
            known.as_ref().filter(|(seen, identity)| *seen == instance && recorded.contains(&&*identity.fingerprint))
        {
            return Ok(identity.clone());
        }
        let Health { supervisor_build_id, mut assets, .. } = self.health().await?;
        let build = supervisor_build_id.ok_or_else(away)?;
        assets.insert(MANIFEST_HASH.to_owned(), self.read::<Manifest>(routes::MANIFEST).await?.hash);
        Ok(known.insert((instance, Identity { fingerprint: fingerprint(&build, &assets), build })).1.clone())
    }
}
