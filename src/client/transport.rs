//! HTTP/1.1 with keep-alive to one endpoint: a Unix socket, or an `http` or `https` URL. It starts no process,
//! follows no redirect, uses no proxy, and never sends a request twice.

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use http::{HeaderValue, Method, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use protocol::wire::ArtifactPath;
#[doc(hidden)]
pub use reqwest::Body;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Below the servers' default of ten seconds, so that a request does not meet a closing connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[doc(hidden)]
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// These bytes are freed as soon as they are sent. Of `Body::from`, reqwest would keep a copy until the answer.
#[doc(hidden)]
pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Body::wrap(Full::new(bytes.into()))
}

#[doc(hidden)]
pub fn streamed<E: Into<BoxError> + 'static>(pieces: impl Stream<Item = Result<Bytes, E>> + Send + 'static) -> Body {
    Body::wrap_stream(pieces)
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
    pool: reqwest::Client,
    has_answered: Arc<AtomicBool>,
}

impl Transport {
    /// `authorities` is PEM that takes the place of the system's certificate authorities.
    #[doc(hidden)]
    pub fn new(endpoint: Endpoint, token: Option<&str>, authorities: Option<&[u8]>) -> Result<Self, String> {
        let pool = reqwest::Client::builder()
            .http1_only()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        // The default would end an upload that a busy service leaves unread for 30 seconds.
        #[cfg(target_os = "linux")]
        let pool = pool.tcp_user_timeout(None);
        let pool = match &endpoint {
            Endpoint::Unix(path) => pool.unix_socket(path.as_path()),
            Endpoint::Tcp { .. } => pool,
        };
        let is_https = matches!(endpoint, Endpoint::Tcp { tls: true, .. });
        #[cfg(feature = "tls")]
        let pool = pool.tls_backend_preconfigured(match is_https {
            true => super::tls::client_config(authorities)?,
            // Left to itself, reqwest would read the system's authorities, and fail on a host that has none.
            false => super::tls::trusting(rustls::RootCertStore::empty())?,
        });
        #[cfg(not(feature = "tls"))]
        if let (true, _) = (is_https, authorities) {
            return Err("an https URL needs this crate's `tls` feature".to_owned());
        }
        let pool = pool.build().map_err(|error| root_cause(&error))?;
        Ok(Self {
            endpoint: endpoint.into(),
            authorization: token.map(bearer).transpose()?,
            pool,
            has_answered: Arc::default(),
        })
    }

    pub(crate) fn has_reached_a_url(&self) -> bool {
        matches!(*self.endpoint, Endpoint::Tcp { .. }) && self.has_answered.load(Ordering::Relaxed)
    }

    /// A request for `route`, a path with any query, that carries the token.
    #[doc(hidden)]
    pub fn request(&self, method: Method, route: &str) -> http::request::Builder {
        let request = Request::builder().method(method).uri(self.endpoint.base() + route);
        self.authorization.iter().fold(request, |request, token| request.header(header::AUTHORIZATION, token))
    }

    /// Returns when the answer's head has arrived. There is no deadline: wrap the call in one.
    #[doc(hidden)]
    pub async fn send(&self, request: http::request::Builder, body: Body) -> Result<Response<Body>, TransportError> {
        let unsendable = |error: &dyn fmt::Display| TransportError {
            message: format!("cannot form the request: {error}"),
            sent: false,
        };
        let request = request.body(body).map_err(|error| unsendable(&error))?;
        let request = reqwest::Request::try_from(request).map_err(|error| unsendable(&root_cause(&error)))?;
        let answer = self.pool.execute(request).await.inspect(|_| self.has_answered.store(true, Ordering::Relaxed));
        answer.map(Response::from).map_err(|error| {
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
pub async fn read_whole(body: Body, max_bytes: usize) -> Result<Bytes, TransportError> {
    let collected = Limited::new(body, max_bytes).collect().await;
    collected.map(http_body_util::Collected::to_bytes).map_err(|error| TransportError::broken(&*error))
}

/// The next piece of an answer, or `None` at its end.
pub(crate) async fn next_piece(body: &mut Body) -> Result<Option<Bytes>, TransportError> {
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
    body: Body,
    unread: Bytes,
    line: Vec<u8>,
    line_max_bytes: usize,
}

impl Lines {
    #[doc(hidden)]
    pub fn new(body: Body, line_max_bytes: usize) -> Self {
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

    /// After the last line. The answer's end is at most moments away, and reading it frees the connection for reuse.
    pub(crate) fn release(mut self) {
        tokio::spawn(tokio::time::timeout(Duration::from_secs(1), async move { self.next().await }));
    }

    async fn refill(&mut self) -> Result<bool, TransportError> {
        Ok(next_piece(&mut self.body).await?.map(|piece| self.unread = piece).is_some())
    }
}
