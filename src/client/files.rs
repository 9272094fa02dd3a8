//! A run's artifacts or state. A transfer holds one piece in memory, and is checked by its hash.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Method, header};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use super::transport::{escaped, next_piece, streamed, whole};
use super::{Client, Error, typed};
use crate::wire::{Artifact, ArtifactList, ArtifactPath, Digest, Hasher};

const PIECE_BYTES: usize = 128 << 10;

/// Made by [`Run::files`](super::Run::files) or [`Run::state`](super::Run::state).
#[derive(Clone)]
pub struct Files {
    client: Client,
    route: String,
}

/// What an upload has read so far.
#[derive(Default)]
struct Uploaded {
    hasher: Hasher,
    failure: Option<io::Error>,
}

impl Files {
    pub(super) fn new(client: Client, route: String) -> Self {
        Self { client, route }
    }

    pub async fn list(&self) -> Result<Vec<Artifact>, Error> {
        Ok(self.client.get::<ArtifactList>(&self.route).await?.artifacts)
    }

    pub async fn write(&self, path: impl AsRef<str>, content: impl Into<Bytes>) -> Result<Artifact, Error> {
        let content = content.into();
        let length = content.len() as u64;
        self.upload(path, io::Cursor::new(content), Some(length), false).await
    }

    /// Stores all that `reader` gives. With a `length`, a file that cannot fit is refused before it is sent.
    pub async fn upload(
        &self,
        path: impl AsRef<str>,
        reader: impl AsyncRead + Send + 'static,
        length: Option<u64>,
        executable: bool,
    ) -> Result<Artifact, Error> {
        let route = self.route_of(path.as_ref())? + if executable { "?executable=true" } else { "" };
        let request = self.client.request(Method::PUT, &route).header(header::CONTENT_TYPE, "application/octet-stream");
        let request =
            length.into_iter().fold(request, |request, length| request.header(header::CONTENT_LENGTH, length));
        let uploaded = Arc::new(Mutex::new(Uploaded::default()));
        let shared = uploaded.clone();
        let pieces = ReaderStream::with_capacity(reader, PIECE_BYTES).map(move |piece| {
            let mut so_far = shared.lock();
            piece.inspect(|piece| so_far.hasher.update(piece)).map_err(|error| so_far.failure.insert(error).to_string())
        });
        let answer = self.client.send(request, streamed(pieces)).await;
        let Uploaded { hasher, failure } = std::mem::take(&mut *uploaded.lock());
        failure.map_or(Ok(()), Err)?;
        let stored: Artifact = typed(answer?).await?;
        if stored.hash != hasher.finish() {
            return Err(Error::Protocol(format!("{} was stored with another hash than what was sent", stored.path)));
        }
        Ok(stored)
    }

    /// The whole file, in memory.
    pub async fn read(&self, path: impl AsRef<str>) -> Result<Vec<u8>, Error> {
        let mut content = Vec::new();
        self.download(path).await?.copy_to(&mut content).await?;
        Ok(content)
    }

    /// Starts a download, which is checked against the hash that the service states.
    pub async fn download(&self, path: impl AsRef<str>) -> Result<Download, Error> {
        let request = self.client.request(Method::GET, &self.route_of(path.as_ref())?);
        let (head, body) = self.client.send(request, whole("")).await?.into_parts();
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        Ok(Download {
            path: path.as_ref().to_owned(),
            length: text(header::CONTENT_LENGTH).and_then(|length| length.parse().ok()),
            expected: text(header::ETAG).and_then(|tag| tag.trim_matches('"').parse().ok()),
            hasher: Hasher::default(),
            body,
            _client: self.client.clone(),
        })
    }

    /// Starts the download of an output, which is checked against the hash in its signed result.
    pub async fn download_output(&self, artifact: &Artifact) -> Result<Download, Error> {
        Ok(Download { expected: Some(artifact.hash.clone()), ..self.download(&artifact.path).await? })
    }

    pub async fn delete(&self, path: impl AsRef<str>) -> Result<(), Error> {
        self.client.delete(&self.route_of(path.as_ref())?).await
    }

    fn route_of(&self, path: &str) -> Result<String, Error> {
        let path: ArtifactPath = path.parse().map_err(Error::invalid("path"))?;
        Ok(format!("{}/{}", self.route, escaped(&path)))
    }
}

/// A file on its way. Its pieces are provisional until the last call has succeeded.
pub struct Download {
    path: String,
    length: Option<u64>,
    expected: Option<Digest>,
    hasher: Hasher,
    body: Incoming,
    /// Keeps a private daemon alive.
    _client: Client,
}

impl Download {
    /// In bytes, if the service stated it.
    pub fn length(&self) -> Option<u64> {
        self.length
    }

    /// `None` says that the file has arrived whole.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let piece = next_piece(&mut self.body).await?;
        match &piece {
            Some(piece) => self.hasher.update(piece),
            None if self.expected.as_ref().is_none_or(|expected| *expected == self.hasher.clone().finish()) => {}
            None => return Err(Error::Protocol(format!("{} does not have the expected hash", self.path))),
        }
        Ok(piece)
    }

    pub async fn copy_to(mut self, writer: &mut (impl AsyncWrite + Unpin)) -> Result<(), Error> {
        while let Some(piece) = self.next().await? {
            writer.write_all(&piece).await?;
        }
        Ok(writer.flush().await?)
    }
}
