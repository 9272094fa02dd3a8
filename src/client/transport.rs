//! HTTP/1.1 with keep-alive to one endpoint: a Unix socket, or an `http` or `https` URL. It starts no process,
//! follows no redirect, uses no proxy, and never sends a request twice.

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::{HeaderValue, Method, Request, Response, Uri, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use protocol::wire::{ArtifactPath, RunKey};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Below the servers' default of ten seconds, so that a request does not meet a closing connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const BUFFER_MAX_BYTES: usize = 128 << 10;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[doc(hidden)]
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// A request's body. Any `http_body::Body` becomes one with `.map_err(Into::into).boxed_unsync()`.
#[doc(hidden)]
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

#[doc(hidden)]
pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(Into::into).boxed_unsync()
}

#[doc(hidden)]
pub fn streamed<E: Into<BoxError>>(pieces: impl Stream<Item = Result<Bytes, E>> + Send + 'static) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data).map_err(|error| error.into())).boxed_unsync()
}

/// `/v1/sandbox/runs/{org}/{run}`.
#[doc(hidden)]
pub fn run_route(run: &RunKey) -> String {
    format!("/v1/sandbox/runs/{}/{}", run.org, run.run)
}

/// A file's path as a part of a route.
#[doc(hidden)]
pub fn escaped(path: &ArtifactPath) -> impl fmt::Display {
    utf8_percent_encode(path.as_str(), ESCAPED)
}

/// Where a service listens.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Endpoint {
    Unix(PathBuf),
    /// `prefix` is the URL's path, without a final slash.
    Tcp {
        tls: bool,
        host: String,
        port: u16,
        prefix: String,
    },
}

impl Endpoint {
    /// Reads `http[s]://HOST[:PORT][/PREFIX]`. The error does not quote it, because it may hold a password.
    #[doc(hidden)]
    pub fn from_url(url: &str) -> Result<Self, &'static str> {
        const FORM: &str = "the URL must have the form http://HOST[:PORT] or https://HOST[:PORT]";
        let uri: Uri = url.parse().map_err(|_| FORM)?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
            return Err(FORM);
        };
        if authority.as_str().contains('@') || uri.query().is_some() {
            return Err("the URL must hold no credentials and no query; a token is given apart from it");
        }
        let (tls, host) = (scheme == "https", authority.host());
        let default_port = (authority.as_str() == host).then_some(if tls { 443 } else { 80 });
        let port = authority.port_u16().or(default_port).filter(|_| !host.is_empty()).ok_or(FORM)?;
        Ok(Self::Tcp {
            tls,
            host: host.to_ascii_lowercase(),
            port,
            prefix: uri.path().trim_end_matches('/').to_owned(),
        })
    }

    fn base(&self) -> String {
        match self {
            Self::Unix(_) => "http://localhost".to_owned(),
            Self::Tcp { .. } => self.to_string(),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(formatter),
            Self::Tcp { tls, host, port, prefix } => {
                write!(formatter, "{}://{host}:{port}{prefix}", if *tls { "https" } else { "http" })
            }
        }
    }
}

/// A request that got no answer, or only a part of one.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct TransportError {
    message: String,
    sent: bool,
}

impl TransportError {
    /// If not, the service never saw the request. If so, an operation may have run, or may be running.
    pub fn may_have_been_sent(&self) -> bool {
        self.sent
    }

    #[doc(hidden)]
    pub fn broken(error: &(dyn std::error::Error + 'static)) -> Self {
        Self {
            message: format!("the answer broke off, as the service or the connection went away: {}", root_cause(error)),
            sent: true,
        }
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// A pool of connections to one endpoint. Clones share it.
#[derive(Clone)]
#[doc(hidden)]
pub struct Transport {
    endpoint: Arc<Endpoint>,
    authorization: Option<HeaderValue>,
    pool: legacy::Client<Connector, Body>,
}

impl Transport {
    /// `authorities` is PEM that takes the place of the system's certificate authorities.
    #[doc(hidden)]
    pub fn new(endpoint: Endpoint, token: Option<&str>, authorities: Option<&[u8]>) -> Result<Self, String> {
        let tls = matches!(endpoint, Endpoint::Tcp { tls: true, .. }).then(|| super::tls::Tls::new(authorities));
        let endpoint = Arc::new(endpoint);
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .http1_max_buf_size(BUFFER_MAX_BYTES)
            .build(Connector { endpoint: endpoint.clone(), tls: tls.transpose()? });
        Ok(Self { endpoint, authorization: token.map(bearer).transpose()?, pool })
    }

    /// A request for `route`, a path with any query, that carries the token.
    #[doc(hidden)]
    pub fn request(&self, method: Method, route: &str) -> http::request::Builder {
        let request = Request::builder().method(method).uri(self.endpoint.base() + route);
        self.authorization.iter().fold(request, |request, token| request.header(header::AUTHORIZATION, token))
    }

    /// Returns when the answer's head has arrived. There is no deadline: wrap the call in one.
    #[doc(hidden)]
    pub async fn send(
        &self,
        request: http::request::Builder,
        body: Body,
    ) -> Result<Response<Incoming>, TransportError> {
        let unsendable = |error| TransportError { message: format!("cannot form the request: {error}"), sent: false };
        self.pool.request(request.body(body).map_err(unsendable)?).await.map_err(|error| {
            let what = if error.is_connect() { "cannot connect to" } else { "no answer from" };
            let message = format!("{what} {}: {}", self.endpoint, root_cause(&error));
            TransportError { message, sent: !error.is_connect() }
        })
    }
}

/// A token as a file holds it: a byte order mark and the white space around it are dropped.
fn bearer(token: &str) -> Result<HeaderValue, String> {
    let token = token.trim_start_matches('\u{feff}').trim();
    let plain = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    let value = HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| plain);
    let mut value = value.ok_or("the token must be one word of printable ASCII")?;
    value.set_sensitive(true);
    Ok(value)
}

/// Reads a whole answer of at most `max_bytes`.
#[doc(hidden)]
pub async fn read_whole(body: Incoming, max_bytes: usize) -> Result<Bytes, TransportError> {
    let collected = Limited::new(body, max_bytes).collect().await;
    collected.map(http_body_util::Collected::to_bytes).map_err(|error| TransportError::broken(&*error))
}

/// The next piece of an answer, or `None` at its end.
pub(crate) async fn next_piece(body: &mut Incoming) -> Result<Option<Bytes>, TransportError> {
    while let Some(frame) = body.frame().await {
        if let Ok(piece) = frame.map_err(|error| TransportError::broken(&error))?.into_data() {
            return Ok(Some(piece));
        }
    }
    Ok(None)
}

/// Splits a streamed answer into lines, and holds no more than one.
#[doc(hidden)]
pub struct Lines {
    body: Incoming,
    unread: Bytes,
    line: Vec<u8>,
    line_max_bytes: usize,
}

impl Lines {
    #[doc(hidden)]
    pub fn new(body: Incoming, line_max_bytes: usize) -> Self {
        Self { body, unread: Bytes::new(), line: Vec::new(), line_max_bytes }
    }

    /// The next line that is not blank, without its end. Dropping the future loses nothing.
    #[doc(hidden)]
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, TransportError> {
        loop {
            let end = self.unread.iter().position(|&byte| byte == b'\n');
            self.line.extend_from_slice(&self.unread.split_to(end.map_or(self.unread.len(), |end| end + 1)));
            if self.line.len() > self.line_max_bytes {
                return Err(TransportError::broken(&io::Error::other("a line is too long")));
            }
            let ended = end.is_none() && !self.refill().await?;
            if end.is_some() || ended {
                let mut line = std::mem::take(&mut self.line);
                line.truncate(line.trim_ascii_end().len());
                if !line.is_empty() || ended {
                    return Ok(Some(line).filter(|line| !line.is_empty()));
                }
            }
        }
    }

    async fn refill(&mut self) -> Result<bool, TransportError> {
        Ok(next_piece(&mut self.body).await?.map(|piece| self.unread = piece).is_some())
    }
}

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

impl legacy::connect::Connection for Box<dyn Io> {
    fn connected(&self) -> legacy::connect::Connected {
        legacy::connect::Connected::new()
    }
}

#[derive(Clone)]
struct Connector {
    endpoint: Arc<Endpoint>,
    tls: Option<super::tls::Tls>,
}

impl Connector {
    async fn connect(self) -> io::Result<Box<dyn Io>> {
        match &*self.endpoint {
            Endpoint::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Endpoint::Tcp { host, port, .. } => {
                let host = host.trim_matches(['[', ']']);
                let stream = TcpStream::connect((host, *port)).await?;
                stream.set_nodelay(true)?;
                match self.tls {
                    Some(tls) => tls.secure(host, stream).await,
                    None => Ok(Box::new(stream)),
                }
            }
        }
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Box<dyn Io>>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, self.clone().connect());
        Box::pin(async move { connecting.await?.map(TokioIo::new) })
    }
}
