"""HTTP/1.1 with keep-alive to one endpoint. No redirect, no proxy, and no request sent twice."""

import os
import re
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from ._waiting import Waiter, is_ready
from .errors import SetupError, TransportError

PIECE_BYTES = 256 << 10
# The largest inline output, written with JSON's longest escapes, and a full run's list of files.
ANSWER_MAX_BYTES = 512 << 20
_HEAD_MAX_BYTES = 64 << 10
_RECEIVE_BYTES = 96 << 10  # beyond 128 KiB, malloc may map fresh pages for each call
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([0-9]{3})[^\r]*\r?\n")
_FIELD = re.compile(rb"(?:([^:\r]+):([^\r]*))?\r?\n")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,15})(;[^\r]*)?\r?\n")
_LINE_END = re.compile(rb"\r?\n")
_CONNECT_TIMEOUT_S = 30
# Below the servers' default of ten seconds, so that a request does not meet a closing connection.
_IDLE_S = 4

# Bytes, or a function that gives pieces and then b"".
Body = bytes | Callable[[], Awaitable[bytes]]


class Endpoint:
    """A Unix socket, or `http[s]://HOST[:PORT][/PREFIX]`."""

    def __init__(self, path: str, url: str | None = None, ca_file: str | None = None) -> None:
        self.name, self.host_header, self.prefix = path, "localhost", ""
        self._address: str | tuple[str, int] = path
        self._tls: ssl.SSLContext | None = None
        if url is not None:
            self._read_url(url, ca_file)

    def _read_url(self, url: str, ca_file: str | None) -> None:
        try:
            parts = urlsplit(url)
            port = parts.port or {"http": 80, "https": 443}.get(parts.scheme, 0)
            if parts.scheme not in ("http", "https") or not parts.hostname or " " in url:
                raise ValueError
        except ValueError:
            raise SetupError("the URL must have the form http[s]://HOST[:PORT]") from None
        if "@" in parts.netloc or parts.query:
            raise SetupError("the URL must hold no credentials and no query; give `token`")
        host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        self.host_header, self.prefix = f"{host}:{port}", parts.path.rstrip("/")
        self.name = f"{parts.scheme}://{self.host_header}{self.prefix}"
        self._address = parts.hostname, port
        try:
            if parts.scheme == "https":
                self._tls = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise SetupError(f"cannot read the authorities in {ca_file}: {error}") from error

    def connect(self) -> socket.socket:
        if isinstance(self._address, str):
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(self._address)
                return sock.dup()
        sock = socket.create_connection(self._address, _CONNECT_TIMEOUT_S)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        return self._tls.wrap_socket(sock, server_hostname=self._address[0]) if self._tls else sock


class Reader:
    """Lines and pieces from a source that ends with b""."""

    def __init__(self, source: Callable[[], Awaitable[bytes]]) -> None:
        self._source, self.buffer = source, bytearray()

    def take(self, most: int) -> bytes:
        piece = bytes(self.buffer[:most])
        del self.buffer[:most]
        return piece

    async def piece(self, most: int) -> bytes:
        if not self.buffer:
            self.buffer += await self._source()
        return self.take(most)

    async def line(self, most: int) -> bytes:
        """With its end, or b"" when the source has ended."""
        searched = 0
        while (end := self.buffer.find(b"\n", searched)) < 0:
            searched = len(self.buffer)
            if searched > most:
                raise TransportError("the answer broke off: a line is too long")
            if not (more := await self._source()):
                return self.take(searched)
            self.buffer += more
        return self.take(end + 1)


class Exchange:
    """One request and its answer. `close` gives the connection back if the answer was read."""

    def __init__(self, pool: "Pool", sock: socket.socket) -> None:
        self._pool, self._sock = pool, sock
        self._wire = Reader(self._receive)
        self.status = 0
        self.headers: dict[str, str] = {}
        self._left = 0  # of the body, or of its current chunk
        self._chunked = self._after_chunk = self._ended = self._closed = False
        self._reusable = True

    async def send(self, data: bytes) -> bool:
        """False if the server has stopped reading, as it may when it refuses an upload."""
        unsent = memoryview(data)
        while unsent and self._reusable:
            try:
                unsent = unsent[self._sock.send(unsent[:PIECE_BYTES]) :]
            except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError) as wait:
                writing = not isinstance(wait, ssl.SSLWantReadError)
                await self._pool.waiter.until_ready(self._sock, writing)
            except OSError:
                self._reusable = False
        return self._reusable

    async def _receive(self) -> bytes:
        # Waiting first lets an event loop run its other tasks during a fast download.
        writing = False
        while True:
            if not (isinstance(self._sock, ssl.SSLSocket) and self._sock.pending()):
                await self._pool.waiter.until_ready(self._sock, writing)
            try:
                return self._sock.recv(_RECEIVE_BYTES)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as wait:
                writing = isinstance(wait, ssl.SSLWantWriteError)
            except OSError as error:
                raise self._broken(str(error)) from error

    def _broken(self, why: str = "the connection closed") -> TransportError:
        return TransportError(f"no whole answer from {self._pool.endpoint.name}: {why}")

    async def _expect(self, pattern: re.Pattern[bytes]) -> re.Match[bytes]:
        line = await self._wire.line(_HEAD_MAX_BYTES)
        if not (found := pattern.fullmatch(line)):
            raise self._broken("it is not HTTP/1.1") if line else self._broken()
        return found

    async def _fields(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        for _ in range(256):
            name, value = (await self._expect(_FIELD)).groups()
            if name is None:
                return fields
            fields[name.decode("latin-1").lower()] = value.decode("latin-1").strip()
        raise self._broken("it has too many headers")

    async def read_head(self) -> None:
        while self.status < 200:
            minor, status = (await self._expect(_STATUS_LINE)).groups()
            self.status, self.headers = int(status), await self._fields()
            self._reusable &= minor == b"1" and self.headers.get("connection") != "close"
        self._chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
        length = "0" if self._chunked or self.status == 204 else self.headers.get("content-length")
        self._left = int(length) if length and length.isdecimal() else -1

    async def piece(self) -> bytes:
        """The body's next piece, or b"" at its end. A wait for it may be given up and repeated."""
        if self._chunked and self._left == 0 and not self._ended:
            if self._after_chunk:
                await self._expect(_LINE_END)
                self._after_chunk = False
            self._left = int((await self._expect(_CHUNK_SIZE))[1], 16)
            if self._left == 0:
                reusable, self._reusable, self._ended = self._reusable, False, True
                await self._fields()
                self._reusable = reusable
        if self._left == 0:
            self._ended = True
            return b""
        if self._left < 0:  # it ends with the connection
            return await self._wire.piece(PIECE_BYTES)
        if not (piece := await self._wire.piece(self._left)):
            raise self._broken()
        self._left -= len(piece)
        self._after_chunk = self._left == 0
        return piece

    async def read(self) -> bytes:
        body = bytearray()
        while piece := await self.piece():
            body += piece
            if len(body) > ANSWER_MAX_BYTES:
                raise self._broken("it is too long")
        return bytes(body)

    def close(self) -> None:
        if not self._closed and self._ended and self._reusable and not self._wire.buffer:
            self._pool.idle.append((self._sock, time.monotonic(), os.getpid()))
        elif not self._closed:
            self._sock.close()
        self._closed = True


class Pool:
    """Connections to one endpoint. Threads or tasks may share it."""

    def __init__(self, endpoint: Endpoint, token: str | None, waiter: Waiter) -> None:
        self.endpoint, self.waiter = endpoint, waiter
        self.idle: list[tuple[socket.socket, float, int]] = []
        self._headers = {}
        if token is not None:
            token = token.removeprefix("\ufeff").strip()
            if not re.fullmatch("[!-~]+", token):
                raise SetupError("the token must be one word of printable ASCII")
            self._headers["Authorization"] = f"Bearer {token}"

    async def _connection(self) -> socket.socket:
        with suppress(IndexError):
            while True:
                sock, since, process = self.idle.pop()
                fresh = time.monotonic() - since < _IDLE_S and process == os.getpid()
                if fresh and not is_ready(sock, False, 0):
                    return sock
                sock.close()
        try:
            sock = await self.waiter.call(self.endpoint.connect)
        except OSError as error:
            raise TransportError(
                f"cannot connect to {self.endpoint.name}: {error}", False
            ) from error
        sock.setblocking(False)
        return sock

    async def send(
        self, method: str, route: str, headers: Mapping[str, str], body: Body
    ) -> Exchange:
        """Returns once the request is sent. The caller reads the head, and closes."""
        fields = {"Host": self.endpoint.host_header, **self._headers, **headers}
        if isinstance(body, bytes):
            fields["Content-Length"] = str(len(body))
        if chunked := "Content-Length" not in fields:
            fields["Transfer-Encoding"] = "chunked"
        lines = [f"{method} {self.endpoint.prefix}{route} HTTP/1.1"]
        head = "\r\n".join([*lines, *map(": ".join, fields.items()), "", ""]).encode()
        exchange = Exchange(self, await self._connection())
        try:
            sending = await exchange.send(head + body if isinstance(body, bytes) else head)
            while sending and not isinstance(body, bytes):
                piece = await body()
                framed = b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece
                sending = await exchange.send(framed) and bool(piece)
        except BaseException:
            exchange.close()
            raise
        return exchange

    def close(self) -> None:
        while self.idle:
            self.idle.pop()[0].close()
