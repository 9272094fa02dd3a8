//! A run's artifacts or state. A transfer holds one piece in memory, and is checked by its hash.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Method, header};
use parking_lot::Mutex;
use protocol::wire::{Artifact, ArtifactList, ArtifactPath, Digest, Hasher, ListOptions, Node, OpId, UploadOptions};
use reqwest::Body;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use super::transport::{escaped, next_piece, streamed, whole};
use super::{Client, Error, typed};

const PIECE_BYTES: usize = 128 << 10;

/// Made by [`Run::files`](super::Run::files) or [`Run::state`](super::Run::state).
#[derive(Clone)]
pub struct Files {
    client: Client,
    route: String,
    run_expire_seconds: Option<u64>,
    staged_for: Option<OpId>,
    marks_executable: bool,
    observer: Option<Arc<dyn Fn(Step) + Send + Sync>>,
}

/// How a transfer gets on, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// So many more are to come.
    Planned(u64),
    Moved(u64),
}

/// What an upload has read so far.
#[derive(Default)]
struct Uploaded {
    hasher: Hasher,
    failure: Option<io::Error>,
}

impl Files {
    pub(super) fn new(client: Client, route: String, run_expire_seconds: Option<u64>) -> Self {
        Self { client, route, run_expire_seconds, staged_for: None, marks_executable: false, observer: None }
    }

    /// Artifacts uploaded through this are for one operation alone: they are not listed, and go when it ends.
    #[must_use]
    pub fn staged_for(self, op: OpId) -> Self {
        Self { staged_for: Some(op), ..self }
    }

    /// Files uploaded through this are executable, whatever their mode here.
    #[must_use]
    pub fn marking_executable(self) -> Self {
        Self { marks_executable: true, ..self }
    }

    /// Tells `observer` how each transfer gets on.
    #[must_use]
    pub fn observed_by(self, observer: impl Fn(Step) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// The regular files.
    pub async fn list(&self) -> Result<Vec<Artifact>, Error> {
        Ok(self.entries(None).await?.artifacts)
    }

    /// Files, folders and symlinks: all of them, or those at and beneath one path.
    pub async fn entries(&self, path: Option<&str>) -> Result<ArtifactList, Error> {
        let mut options = ListOptions::default();
        options.path = path.map(str::parse::<ArtifactPath>).transpose().map_err(Error::invalid("path"))?;
        self.entries_with(options).await
    }

    /// Like `entries`. A state is listed much faster without hashes.
    pub async fn entries_with(&self, options: ListOptions) -> Result<ArtifactList, Error> {
        self.client.get(&(self.route.clone() + &query(options))).await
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
        let mut options = UploadOptions::default();
        options.executable = executable.then_some(true);
        self.upload_with(path, reader, length, options).await
    }

    /// Like `upload`, with a mode or a time.
    pub async fn upload_with(
        &self,
        path: impl AsRef<str>,
        reader: impl AsyncRead + Send + 'static,
        length: Option<u64>,
        options: UploadOptions,
    ) -> Result<Artifact, Error> {
        let request = self.put(path.as_ref(), options)?;
        let request =
            length.into_iter().fold(request, |request, length| request.header(header::CONTENT_LENGTH, length));
        let uploaded = Arc::new(Mutex::new(Uploaded::default()));
        let (shared, files) = (uploaded.clone(), self.clone());
        let pieces = ReaderStream::with_capacity(reader, PIECE_BYTES).map(move |piece| {
            let mut so_far = shared.lock();
            let piece = piece.inspect(|piece| files.report(Step::Moved(piece.len() as u64)));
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

    pub(super) async fn put_node(
        &self,
        path: &ArtifactPath,
        body: Vec<u8>,
        options: UploadOptions,
    ) -> Result<Node, Error> {
        typed(self.client.send(self.put(path.as_str(), options)?, whole(body)).await?).await
    }

    fn put(&self, path: &str, mut options: UploadOptions) -> Result<http::request::Builder, Error> {
        if self.marks_executable && options.kind.is_none() {
            options.mode = options.mode.map(|mode| mode | 0o100 | ((mode & 0o044) >> 2));
            options.executable = options.mode.is_none().then_some(true);
        }
        options.staged_for = options.staged_for.or_else(|| self.staged_for.clone());
        options.run_expire_seconds = options.run_expire_seconds.or(self.run_expire_seconds);
        let route = self.route_of(path)? + &query(options);
        Ok(self.client.request(Method::PUT, &route).header(header::CONTENT_TYPE, "application/octet-stream"))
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
            files: self.clone(),
        })
    }

    /// Starts the download of an output, which is checked against the hash in its signed result.
    pub async fn download_output(&self, artifact: &Artifact) -> Result<Download, Error> {
        Ok(Download { expected: Some(artifact.hash.clone()), ..self.download(&artifact.path).await? })
    }

    pub async fn delete(&self, path: impl AsRef<str>) -> Result<(), Error> {
        self.client.delete(&self.route_of(path.as_ref())?).await
    }

    pub(super) fn report(&self, step: Step) {
        self.observer.iter().for_each(|observer| observer(step));
    }

    fn route_of(&self, path: &str) -> Result<String, Error> {
        let path: ArtifactPath = path.parse().map_err(Error::invalid("path"))?;
        Ok(format!("{}/{}", self.route, escaped(&path)))
    }
}

pub(super) fn query(options: impl serde::Serialize) -> String {
    let pairs = serde_urlencoded::to_string(options).expect("the options are flat");
    if pairs.is_empty() { pairs } else { format!("?{pairs}") }
}

/// A file on its way. Its pieces are provisional until the last call has succeeded.
pub struct Download {
    path: String,
    length: Option<u64>,
    expected: Option<Digest>,
    hasher: Hasher,
    body: Body,
    /// Also keeps a private daemon alive.
    files: Files,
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
            Some(piece) => {
                self.hasher.update(piece);
                self.files.report(Step::Moved(piece.len() as u64));
            }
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
