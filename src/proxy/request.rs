//! Reads a request's head. Pure, and strict wherever an origin might read the same bytes differently.

use httparse::{EMPTY_HEADER, Header, Status};
use policy::egress::{Target, split_port};

const HEADERS_MAX: usize = 256;
/// These concern the connection to the proxy. `Host` is written anew.
const NOT_FORWARDED: [&str; 6] =
    ["host", "connection", "keep-alive", "proxy-authorization", "proxy-connection", "upgrade"];

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    pub target: Target,
    /// Whether the `Host` header, if there is one, names the target.
    pub host_agrees: bool,
    /// `None` for CONNECT.
    pub plain: Option<Plain>,
}

/// A plain HTTP request, to be sent on.
#[derive(Debug, PartialEq, Eq)]
pub struct Plain {
    /// The URL is https, so the proxy speaks TLS to the origin. axios and BusyBox's wget ask in this way.
    pub is_secure: bool,
    method: String,
    /// With its query, byte for byte as it came.
    path: String,
    minor_version: u8,
    authority: String,
    header_lines: Vec<u8>,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Length(u64),
    Chunked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadRequest(pub &'static str);

/// `head` runs from the request line through the empty line.
pub fn parse(head: &[u8]) -> Result<Request, BadRequest> {
    let mut headers = [EMPTY_HEADER; HEADERS_MAX];
    let mut request = httparse::Request::new(&mut headers);
    let complete = request.parse(head) == Ok(Status::Complete(head.len()));
    let (true, Some(method), Some(uri), Some(minor_version)) =
        (complete, request.method, request.path, request.version)
    else {
        return Err(BadRequest("the request is not HTTP/1.0 or HTTP/1.1 with at most 256 headers"));
    };
    let headers = &*request.headers;
    let host = only_value(headers, "host")?;
    if method == "CONNECT" {
        let target = Target::parse(uri, None).or(Err(BadRequest("CONNECT takes host:port")))?;
        return Ok(Request { host_agrees: agrees(host, &target, target.port), target, plain: None });
    }
    let (is_secure, authority, path) = split_url(uri)?;
    let default_port = if is_secure { 443 } else { 80 };
    let target =
        Target::parse(authority, Some(default_port)).or(Err(BadRequest("the URL has no valid host and port")))?;
    let states_port = split_port(host.unwrap_or(authority)).1.is_some();
    let plain = Plain {
        is_secure,
        method: method.to_owned(),
        path,
        minor_version,
        authority: if states_port { target.to_string() } else { target.host.to_string() },
        header_lines: lines_of(headers),
        body: body_of(headers, minor_version)?,
    };
    Ok(Request { host_agrees: agrees(host, &target, default_port), target, plain: Some(plain) })
}

fn agrees(host: Option<&str>, target: &Target, default_port: u16) -> bool {
    host.is_none_or(|host| Target::parse(host, Some(default_port)).as_ref() == Ok(target))
}

fn split_url(url: &str) -> Result<(bool, &str, String), BadRequest> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let is_secure = scheme.eq_ignore_ascii_case("https");
    if !is_secure && !scheme.eq_ignore_ascii_case("http") {
        return Err(BadRequest("a proxy takes a whole http:// or https:// URL, or CONNECT"));
    }
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    Ok((is_secure, authority, if path.starts_with('/') { path.to_owned() } else { format!("/{path}") }))
}

fn only_value<'a>(headers: &[Header<'a>], name: &str) -> Result<Option<&'a str>, BadRequest> {
    let mut found = headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
    match (found.next().map(|header| std::str::from_utf8(header.value)), found.next()) {
        (None, _) => Ok(None),
        (Some(Ok(value)), None) => Ok(Some(value)),
        _ => Err(BadRequest("Host, Content-Length and Transfer-Encoding may each stand once, as text")),
    }
}

fn body_of(headers: &[Header], minor_version: u8) -> Result<Body, BadRequest> {
    let body = match (only_value(headers, "content-length")?, only_value(headers, "transfer-encoding")?) {
        (None, None) => Some(Body::Length(0)),
        (Some(length), None) if !length.starts_with('+') => length.parse().ok().map(Body::Length),
        (None, Some(coding)) if coding.eq_ignore_ascii_case("chunked") && minor_version == 1 => Some(Body::Chunked),
        _ => None,
    };
    body.ok_or(BadRequest("a body needs either a Content-Length or HTTP/1.1's `Transfer-Encoding: chunked`"))
}

fn lines_of(headers: &[Header]) -> Vec<u8> {
    let forwarded =
        headers.iter().filter(|header| !NOT_FORWARDED.iter().any(|name| header.name.eq_ignore_ascii_case(name)));
    forwarded.flat_map(|header| [header.name.as_bytes(), b": ", header.value, b"\r\n"]).collect::<Vec<_>>().concat()
}

/// The size that a chunk's first line gives.
pub fn chunk_size(line: &[u8]) -> Option<u64> {
    match httparse::parse_chunk_size(line) {
        Ok(Status::Complete((length, size))) if length == line.len() && line[0].is_ascii_hexdigit() => Some(size),
        _ => None,
    }
}

/// What follows the last chunk, written anew.
pub fn trailers(block: &[u8]) -> Option<Vec<u8>> {
    match httparse::parse_headers(block, &mut [EMPTY_HEADER; HEADERS_MAX]) {
        Ok(Status::Complete((_, headers))) => Some([&lines_of(headers)[..], b"\r\n"].concat()),
        _ => None,
    }
}

impl Plain {
    /// The head for the origin or, given that proxy's own header lines, for an upstream proxy.
    ///
    /// A connection carries one request, so that a second cannot name another host to the same server.
    pub fn head(&self, for_proxy: Option<&str>) -> Vec<u8> {
        let Self { method, path, minor_version, authority, .. } = self;
        let scheme = if self.is_secure { "https" } else { "http" };
        let base = for_proxy.map(|_| format!("{scheme}://{authority}")).unwrap_or_default();
        let start = format!("{method} {base}{path} HTTP/1.{minor_version}\r\nHost: {authority}\r\n");
        [start.as_bytes(), for_proxy.unwrap_or("").as_bytes(), &self.header_lines, b"Connection: close\r\n\r\n"]
            .concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(lines: &str) -> Result<Request, BadRequest> {
        parse(format!("{lines}\n\n").replace('\n', "\r\n").as_bytes())
    }

    fn forwarded(lines: &str, for_proxy: Option<&str>) -> String {
        String::from_utf8(parsed(lines).unwrap().plain.unwrap().head(for_proxy)).unwrap().replace("\r\n", "\n")
    }

    #[test]
    fn the_path_is_kept_and_the_proxys_headers_are_not() {
        let request = "GET HTTP://A.Test./@scope%2fname/../x//y?q=%zz&ü HTTP/1.1\nhost: a.test\nProxy-Authorization: x\n\
                       Connection: keep-alive\nX-Case: Kept";
        assert_eq!(
            forwarded(request, None),
            "GET /@scope%2fname/../x//y?q=%zz&ü HTTP/1.1\nHost: a.test\nX-Case: Kept\nConnection: close\n\n"
        );
        assert_eq!(
            forwarded("GET http://a.test:81?q HTTP/1.0", Some("X: y\r\n")),
            "GET http://a.test:81/?q HTTP/1.0\nHost: a.test:81\nX: y\nConnection: close\n\n"
        );
    }

    #[test]
    fn the_host_header_must_name_the_target() {
        for (lines, expected) in [
            ("GET http://a.test/ HTTP/1.1\nHost: A.test.:80", true),
            ("GET http://a.test/ HTTP/1.1\nHost: b.test", false),
            ("GET http://a.test:81/ HTTP/1.1\nHost: a.test", false),
            ("GET http://a.test/ HTTP/1.1\nHost:", false),
            ("GET https://a.test/ HTTP/1.1\nHost: a.test", true),
            ("GET https://a.test/ HTTP/1.1\nHost: a.test:80", false),
            ("CONNECT a.test:443 HTTP/1.0", true),
            ("CONNECT a.test:443 HTTP/1.1\nHost: a.test", true),
            ("CONNECT a.test:443 HTTP/1.1\nHost: b.test:443", false),
        ] {
            assert_eq!(parsed(lines).unwrap().host_agrees, expected, "{lines}");
        }
    }

    #[test]
    fn what_has_two_readings_is_refused() {
        for lines in [
            "GET / HTTP/1.1\nHost: a.test",
            "GET ftp://a.test/ HTTP/1.1",
            "GET http://a.test@b.test/ HTTP/1.1",
            "GET http://a.test#@b.test/ HTTP/1.1",
            "GET http://a.test\\@b.test/ HTTP/1.1",
            "GET http://a.test/ HTTP/2.0",
            "CONNECT a.test HTTP/1.1",
            "GET http://a.test/ HTTP/1.1\nHost: a.test\nHost: b.test",
            "GET http://a.test/ HTTP/1.1\nHost : b.test",
            "GET http://a.test/ HTTP/1.1\nX: y\n Host: b.test",
            "GET http://a.test/ HTTP/1.1\nX: y\rHost: b.test",
            "POST http://a.test/ HTTP/1.1\nContent-Length: 1\nTransfer-Encoding: chunked",
            "POST http://a.test/ HTTP/1.1\nContent-Length: 1\nContent-Length: 2",
            "POST http://a.test/ HTTP/1.1\nContent-Length: +1",
            "POST http://a.test/ HTTP/1.1\nTransfer-Encoding: gzip, chunked",
            "POST http://a.test/ HTTP/1.0\nTransfer-Encoding: chunked",
        ] {
            assert!(parsed(lines).is_err(), "{lines}");
        }
    }

    #[test]
    fn a_chunk_begins_with_its_size() {
        assert_eq!(chunk_size(b"1F;name=value\r\n"), Some(31));
        for line in ["", "\r\n", "1\n", "-1\r\n", "g\r\n", "11111111111111111\r\n"] {
            assert_eq!(chunk_size(line.as_bytes()), None, "{line:?}");
        }
    }
}
