//! From a target to a connection. A name is resolved once, and only an address that was checked is dialled.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use client::tls::client_config;
use config::ProxyConfig;
use controls::{Layer, without};
use futures_util::future::select_ok;
use policy::egress::{Refusal, Target, TargetHost, check_address};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::request::Request;
use super::session::Operation;

/// The head start that each of a name's addresses has over the next.
const STAGGER: Duration = Duration::from_millis(250);
const ADDRESSES_PER_FAMILY: usize = 4;
const UPSTREAM_HEAD_MAX_BYTES: usize = 8 << 10;

/// It trusts the host's authorities, which are read when an https URL is first asked for.
static TLS: LazyLock<Result<TlsConnector, String>> = LazyLock::new(|| Ok(Arc::new(client_config(None)?).into()));

pub enum Failure {
    Refused(Refusal),
    NotResolved,
    Unreachable(io::Error),
    NotSecured(io::Error),
}

pub enum Stream {
    Bare(TcpStream),
    Secured(Box<TlsStream<TcpStream>>),
}

pub struct Origin<'a> {
    pub stream: Stream,
    /// If the other end is an upstream proxy that waits for a plain request, the header lines that it needs.
    pub proxy_headers: Option<&'a str>,
}

pub async fn dial<'a>(request: &Request, operation: &'a Operation) -> Result<Origin<'a>, Failure> {
    let target = &request.target;
    if !operation.grant.egress.iter().any(|rule| rule.allows(target)) && !without(Layer::Proxy) {
        return Err(Failure::Refused(Refusal::NotListed));
    } else if !request.host_agrees {
        return Err(Failure::Refused(Refusal::HostMismatch));
    }
    let upstream = operation.proxy.upstream.as_ref();
    let by_name = upstream.filter(|upstream| upstream.resolves && matches!(target.host, TargetHost::Name(_)));
    let is_secure = request.plain.as_ref().map(|plain| plain.is_secure);
    let (stream, proxy_headers) = match by_name {
        Some(upstream) if is_secure == Some(false) => (upstream.connect().await, Some(upstream.headers.as_str())),
        Some(upstream) => (upstream.tunnel(&target.to_string()).await, None),
        None => (connect_to_any(&checked_addresses(target, operation).await?, upstream).await, None),
    };
    let stream = stream.map_err(Failure::Unreachable)?;
    stream.set_nodelay(true).ok();
    let stream = match is_secure {
        Some(true) => Stream::Secured(Box::new(secure(stream, &target.host).await.map_err(Failure::NotSecured)?)),
        _ => Stream::Bare(stream),
    };
    Ok(Origin { stream, proxy_headers })
}

async fn secure(stream: TcpStream, host: &TargetHost) -> io::Result<TlsStream<TcpStream>> {
    let name = match host {
        TargetHost::Name(name) => ServerName::try_from(name.clone()).map_err(io::Error::other)?,
        TargetHost::Address(address) => ServerName::from(*address),
    };
    TLS.clone().map_err(io::Error::other)?.connect(name, stream).await
}

async fn checked_addresses(target: &Target, operation: &Operation) -> Result<Vec<SocketAddr>, Failure> {
    let resolved = match &target.host {
        TargetHost::Address(address) => vec![SocketAddr::new(*address, target.port)],
        TargetHost::Name(name) => {
            let own_place = Arc::clone(&operation.lookups).acquire_owned().await;
            let domain_place = operation.proxy.domains.places_for(name).acquire_owned().await;
            let query = (name.clone(), target.port);
            // The places go with the thread, which outlasts a request that gave up.
            let lookup = tokio::task::spawn_blocking(move || (query.to_socket_addrs(), own_place, domain_place).0);
            lookup.await.ok().and_then(Result::ok).map(Vec::from_iter).unwrap_or_default()
        }
    };
    let verdict = |address: &SocketAddr| check_address(address.ip(), &operation.grant.private_ranges);
    let mut passed: Vec<SocketAddr> = Vec::new();
    for address in resolved.iter().filter(|address| verdict(address).is_ok() || without(Layer::Proxy)) {
        if passed.iter().filter(|other| other.is_ipv4() == address.is_ipv4()).count() < ADDRESSES_PER_FAMILY {
            passed.push(*address);
        }
    }
    if passed.is_empty() {
        let gravest = resolved.iter().filter_map(|address| verdict(address).err()).min();
        return Err(gravest.map_or(Failure::NotResolved, Failure::Refused));
    }
    Ok(passed)
}

/// `addresses` is not empty.
async fn connect_to_any(addresses: &[SocketAddr], upstream: Option<&Upstream>) -> io::Result<TcpStream> {
    let attempts = addresses.iter().zip(0..).map(|(address, turn)| {
        Box::pin(async move {
            if turn > 0 {
                tokio::time::sleep(STAGGER * turn).await;
            }
            match upstream {
                Some(upstream) => upstream.tunnel(&address.to_string()).await,
                None => TcpStream::connect(address).await,
            }
        })
    });
    select_ok(attempts).await.map(|(stream, _)| stream)
}

/// A proxy of the operator's, through which all connections go.
pub struct Upstream {
    authority: String,
    headers: String,
    resolves: bool,
}

impl Upstream {
    pub fn load(config: &ProxyConfig) -> anyhow::Result<Option<Self>> {
        let Some(url) = &config.upstream else { return Ok(None) };
        let mut headers = String::new();
        if let Some(file) = &config.upstream_credentials_file {
            let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
            let line = protocol::wire::json::without_bom(&bytes).trim_ascii();
            ensure!(
                line.contains(&b':') && !line.contains(&b'\n'),
                "{} must hold one line, user:password",
                file.display()
            );
            headers = format!("Proxy-Authorization: Basic {}\r\n", BASE64.encode(line));
        }
        Ok(Some(Self { authority: url.0.to_string(), headers, resolves: config.upstream_resolves }))
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(&self.authority).await;
        stream.map_err(|error| io::Error::other(format!("the upstream proxy: {error}")))
    }

    async fn tunnel(&self, authority: &str) -> io::Result<TcpStream> {
        let mut stream = self.connect().await?;
        let request = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{}\r\n", self.headers);
        stream.write_all(request.as_bytes()).await?;
        // A byte at a time, because what follows the head is the origin's.
        let mut head = Vec::new();
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < UPSTREAM_HEAD_MAX_BYTES {
            head.push(stream.read_u8().await?);
        }
        match status_of(&head).filter(|_| head.len() < UPSTREAM_HEAD_MAX_BYTES) {
            Some(200..300) => Ok(stream),
            Some(status) => Err(io::Error::other(format!("the upstream proxy answered {status}"))),
            None => Err(io::Error::other("the upstream proxy did not answer in HTTP")),
        }
    }
}

/// The status code of an answer's head.
pub fn status_of(head: &[u8]) -> Option<u16> {
    let code = head.strip_prefix(b"HTTP/1.")?.get(2..5)?;
    std::str::from_utf8(code).ok()?.parse().ok()
}
