"""Servers for sandboxes to reach, or to fail to reach. Each listens in the caller's namespace."""

import functools
import http.server
import ipaddress
import json
import socket
import socketserver
import ssl
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .service import command

_A, _AAAA, _NXDOMAIN = 1, 28, 3


class Server(socketserver.ThreadingTCPServer):
    """Calls `handler` with each connection, on a thread of its own."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 512

    def __init__(self, address: tuple[str, int], handler: Callable[[socket.socket], Any]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.handler = handler
        self.connections = 0
        super().__init__(address, socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        self.connections += 1
        with suppress(OSError):
            self.handler(request)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Site(http.server.SimpleHTTPRequestHandler):
    """Files, and under `/echo` or `/@` the request itself as JSON."""

    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if self.path.startswith(("/echo", "/@")):
            self.do_POST()
        else:
            super().do_GET()

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        seen = {"line": self.requestline, "headers": dict(self.headers), "body": body}
        answer = json.dumps(seen).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def website(folder: Path, certificate: Path | None = None) -> Callable[[socket.socket], None]:
    """A handler for `Server`. With a certificate from `make_certificate` it speaks TLS."""
    site = functools.partial(_Site, directory=str(folder))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if certificate:
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))

    def serve(stream: socket.socket) -> None:
        with context.wrap_socket(stream, server_side=True) if certificate else stream as plain:
            site(plain, ("", 0), None)  # type: ignore[arg-type]

    return serve


def make_certificate(path: Path, domain: str, *options: str) -> None:
    """Self-signed, for `domain` and the names directly below it."""
    command(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-nodes", "-days", "2", "-subj", f"/CN={domain}"),
        *("-addext", f"subjectAltName=DNS:{domain},DNS:*.{domain}"),
        *("-out", str(path), "-keyout", str(path.with_suffix(".key"))),
        *options,
    )


class Resolver(socketserver.UDPServer):
    """DNS on port 53. `names` gives each name's addresses, which its look-ups get in turn."""

    def __init__(self, address: str) -> None:
        self.names: dict[str, list[str]] = {}
        self.asked: list[str] = []  # for an IPv4 address
        super().__init__((address, 53), socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        query, labels, at = request[0], [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        name, (kind,) = ".".join(labels), struct.unpack_from("!H", query, at + 1)
        known, record = self.names.get(name), b""
        if known:
            address = ipaddress.ip_address(known[min(self.asked.count(name), len(known) - 1)])
            if kind == (_A if address.version == 4 else _AAAA):
                record = struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(address.packed))
                record += address.packed
        if kind == _A:
            self.asked.append(name)
        flags = 0x8180 | (0 if known else _NXDOMAIN)
        head = query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0)
        self.socket.sendto(head + query[12 : at + 5] + record, client_address)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
