//! One connection from a sandbox: its request, the decision, and the bytes both ways.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use config::ProxyConfig;
use policy::egress::Target;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::dial::{Failure, Origin, Stream, dial, status_of};
use super::journal::{Journal, Traffic};
use super::relay::{Activity, Broken, Leg, Sink, Source, discard, ends, read_head, read_line};
use super::request::{self, Body, Request};
use super::session::Operation;

/// Closing a socket with unread bytes resets it, which can cost the client the end of an answer.
const LINGER: Duration = Duration::from_secs(2);
const CHUNK_LINE_MAX_BYTES: usize = 4096;
/// Begins each answer of the proxy's own. The browser's driver looks for it.
const SIGNATURE: &str = "sandbox egress proxy:";

/// An answer of the proxy's own.
struct Rejection {
    status: &'static str,
    text: String,
}

pub async fn serve(mut client: TcpStream, operation: &Operation) {
    client.set_nodelay(true).ok();
    if converse(ends(client.split()), operation).await.is_err() {
        client.set_zero_linger().ok();
    }
}

/// After an error the client must be reset.
async fn converse((mut reader, mut writer): (Source<'_>, Sink<'_>), operation: &Operation) -> Result<(), Broken> {
    let opened = match read_request(&mut reader, operation).await {
        Ok(Some(request)) => open(&request, operation).await.map(|(origin, traffic)| (request, origin, traffic)),
        Ok(None) => return Ok(()),
        Err(rejection) => Err(rejection),
    };
    match opened {
        Ok((request, origin, traffic)) => {
            relay(&request, (reader, writer), origin, &traffic, &operation.proxy.config).await
        }
        Err(rejection) => {
            timeout(LINGER, rejection.deliver(&mut reader, &mut writer)).await.ok();
            Ok(())
        }
    }
}

/// `None` if the client went away first, as a browser's spare connections do.
async fn read_request(client: &mut Source<'_>, operation: &Operation) -> Result<Option<Request>, Rejection> {
    let config = &operation.proxy.config;
    let (status, text) = match timeout(config.head_timeout(), read_head(client, config.head_max_bytes)).await {
        Ok(Ok(head)) => match request::parse(&head) {
            Ok(request) => return Ok(Some(request)),
            Err(bad) => ("400 Bad Request", bad.to_string()),
        },
        Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => (
            "431 Request Header Fields Too Large",
            format!("a request's head is at most {} bytes", config.head_max_bytes),
        ),
        Ok(Err(_)) | Err(_) => return Ok(None),
    };
    operation.journal.record(None, false, Some("bad_request"));
    Err(Rejection { status, text })
}

/// Records a request that is cut off by the operation's end, since its name may have reached a resolver.
struct Undecided<'a>(Option<(&'a Journal, &'a Target)>);

impl Drop for Undecided<'_> {
    fn drop(&mut self) {
        if let Some((journal, target)) = self.0 {
            journal.record(Some(target), true, Some("unfinished"));
        }
    }
}

async fn open<'a>(request: &Request, operation: &'a Operation) -> Result<(Origin<'a>, Arc<Traffic>), Rejection> {
    let (journal, target) = (&operation.journal, &request.target);
    let mut undecided = Undecided(Some((journal, target)));
    let dialled = timeout(operation.proxy.config.connect_timeout(), dial(request, operation)).await;
    undecided.0 = None;
    let (status, allowed, reason, what) = match dialled {
        Ok(Ok(origin)) => return Ok((origin, journal.record(Some(target), true, None))),
        Ok(Err(Failure::Refused(why))) => ("403 Forbidden", false, why.name(), why.explanation().to_owned()),
        Ok(Err(Failure::NotResolved)) => ("502 Bad Gateway", true, "not_resolved", "has no address".to_owned()),
        Ok(Err(Failure::Unreachable(error))) => {
            ("502 Bad Gateway", true, "unreachable", format!("cannot be reached: {error}"))
        }
        Ok(Err(Failure::NotSecured(error))) => {
            // It may quote the origin's certificate, and goes into a status line.
            let error = error.to_string().replace(|character: char| character.is_control(), " ");
            ("502 Bad Gateway", true, "unreachable", format!("failed in TLS: {error}"))
        }
        Err(_) => ("504 Gateway Timeout", true, "unreachable", "did not answer in time".to_owned()),
    };
    journal.record(Some(target), allowed, Some(reason));
    Err(Rejection { status, text: format!("{target} {what} ({reason})") })
}

impl Rejection {
    async fn deliver(&self, reader: &mut Source<'_>, writer: &mut Sink<'_>) -> io::Result<u64> {
        let Self { status, text } = self;
        let body = format!("{SIGNATURE} {text}\n");
        // Of a failed CONNECT, most clients show only the status line.
        let answer = format!(
            "HTTP/1.1 {status}: {text}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
        writer.write_all(answer.as_bytes()).await?;
        writer.shutdown().await?;
        discard(reader).await
    }
}

/// Each direction ends by itself, so half-close works.
async fn relay(
    request: &Request,
    (from_client, mut to_client): (Source<'_>, Sink<'_>),
    mut origin: Origin<'_>,
    traffic: &Traffic,
    config: &ProxyConfig,
) -> Result<(), Broken> {
    if request.plain.is_none() {
        to_client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await.or(Err(Broken::Sink))?;
    }
    let (from_origin, to_origin) = match &mut origin.stream {
        Stream::Bare(stream) => ends(stream.split()),
        Stream::Secured(stream) => ends(tokio::io::split(stream)),
    };
    let activity = &Activity::starting_now();
    let up = Leg { source: from_client, sink: to_origin, count: &traffic.up, activity };
    let down = Leg { source: from_origin, sink: to_client, count: &traffic.down, activity };
    let plain = request.plain.as_ref().map(|plain| (plain.head(origin.proxy_headers), plain.body));
    let is_plain = plain.is_some();
    tokio::select! {
        ended = async { tokio::try_join!(upload(up, plain, config), download(down, is_plain, config)) } => ended.map(drop),
        () = activity.idle_for(config.idle_timeout()) => Err(Broken::Source),
    }
}

async fn upload(mut leg: Leg<'_>, plain: Option<(Vec<u8>, Body)>, config: &ProxyConfig) -> Result<(), Broken> {
    let sent = match plain {
        Some((head, body)) => send_request(&mut leg, &head, body, config).await,
        None => leg.pass(u64::MAX).await.map(drop),
    };
    match sent {
        Ok(()) => drop(leg.sink.shutdown().await),
        // An origin that has stopped reading may still have answered.
        Err(Broken::Sink) => drop(timeout(LINGER, discard(&mut leg.source)).await),
        Err(Broken::Source) => return Err(Broken::Source),
    }
    Ok(())
}

/// Sends one request, and nothing of what the client sends after it.
async fn send_request(leg: &mut Leg<'_>, head: &[u8], body: Body, config: &ProxyConfig) -> Result<(), Broken> {
    leg.send(head).await?;
    match body {
        Body::Length(length) => leg.pass(length).await.map(drop)?,
        Body::Chunked => pass_chunks(leg, config).await?,
    }
    discard(&mut leg.source).await.map(drop).or(Err(Broken::Source))
}

async fn pass_chunks(leg: &mut Leg<'_>, config: &ProxyConfig) -> Result<(), Broken> {
    loop {
        let line = read_line(&mut leg.source, CHUNK_LINE_MAX_BYTES).await.ok();
        let size = line.as_deref().and_then(request::chunk_size).ok_or(Broken::Source)?;
        leg.send(format!("{size:x}\r\n").as_bytes()).await?;
        if size == 0 {
            let block = read_head(&mut leg.source, config.head_max_bytes).await.ok();
            return leg.send(&block.as_deref().and_then(request::trailers).ok_or(Broken::Source)?).await;
        }
        leg.pass(size).await?;
        read_line(&mut leg.source, 2).await.ok().filter(|line| line == b"\r\n").ok_or(Broken::Source)?;
        leg.send(b"\r\n").await?;
    }
}

async fn download(mut leg: Leg<'_>, is_plain: bool, config: &ProxyConfig) -> Result<(), Broken> {
    let ends_at_close = is_plain && !pass_answer_head(&mut leg, config).await?;
    match leg.pass(u64::MAX).await {
        // A reset would throw away what is still queued, so it is passed on only where a cut would go unseen.
        Err(broken) if broken == Broken::Sink || ends_at_close => Err(broken),
        _ => leg.sink.shutdown().await.or(Err(Broken::Sink)),
    }
}

/// Tells the client not to use the connection again. Returns whether the body shows its own end.
async fn pass_answer_head(leg: &mut Leg<'_>, config: &ProxyConfig) -> Result<bool, Broken> {
    loop {
        let head = read_head(&mut leg.source, config.head_max_bytes).await.or(Err(Broken::Source))?;
        if matches!(status_of(&head), Some(100..200)) {
            leg.send(&head).await?;
            continue;
        }
        let is = |line: &[u8], name: &str| {
            line.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name.as_bytes()))
        };
        let mut lines: Vec<&[u8]> = head.split_inclusive(|byte| *byte == b'\n').collect();
        lines.retain(|line| !is(line, "connection:") && !is(line, "keep-alive:"));
        lines.insert(lines.len() - 1, b"Connection: close\r\n");
        leg.send(&lines.concat()).await?;
        return Ok(lines.iter().any(|line| is(line, "content-length:") || is(line, "transfer-encoding:")));
    }
}
