"""The protocol's routes over plain HTTP, with nothing of the product's own clients in between."""

import http.client
import json
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from .dispatch import ORG, Json
from .waiting import wait_for

T = TypeVar("T")
OPS = "/v1/sandbox/ops"
TIMEOUT_S = 900


def run_path(run: str, org: str = ORG) -> str:
    return f"/v1/sandbox/runs/{org}/{run}"


def in_background(call: Callable[..., T], *args: Any) -> Future[T]:
    """Calls on a thread that cannot keep a failed run from exiting."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(call(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    def expect(self, *statuses: int) -> "Response":
        if self.status not in statuses:
            raise AssertionError(f"HTTP {self.status}, not {statuses}: {self.body[:2000]!r}")
        return self


class Api:
    """Calls a Unix socket's path, or a port on 127.0.0.1. `headers` go with every request."""

    def __init__(self, address: Path | int, headers: Mapping[str, str] | None = None) -> None:
        self.address = address
        self.headers = dict(headers or {})

    def connect(self) -> socket.socket:
        if isinstance(self.address, int):
            return socket.create_connection(("127.0.0.1", self.address), TIMEOUT_S)
        stream = socket.socket(socket.AF_UNIX)
        try:
            stream.connect(str(self.address))  # with a timeout, a full backlog would be EAGAIN
        except OSError:
            stream.close()
            raise
        stream.settimeout(TIMEOUT_S)
        return stream

    def listening(self) -> bool:
        try:
            self.connect().close()
        except OSError:
            return False
        return True

    def send(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> http.client.HTTPConnection:
        """Sends a request without reading its answer. A dict or a list is sent as JSON."""
        merged = dict(self.headers)
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
            merged["Content-Type"] = "application/json"
        connection = http.client.HTTPConnection("localhost")
        connection.sock = stream = self.connect()
        try:
            connection.request(method, path, body, {**merged, **(headers or {})})
        except (BrokenPipeError, ConnectionResetError):
            connection.sock = stream  # a server may refuse before it has read everything
        return connection

    def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Response:
        connection = self.send(method, path, body, headers)
        try:
            answer = connection.getresponse()
            return Response(answer.status, answer.headers, answer.read())
        finally:
            connection.close()

    def get(self, path: str) -> Response:
        return self.request("GET", path)

    def post(self, dispatch: Json | bytes) -> Response:
        return self.request("POST", OPS, dispatch, {"Content-Type": "application/json"})

    def run(self, dispatch: Json) -> Json:
        """The result, of any status."""
        return dict(self.post(dispatch).expect(200).json)

    def submit(self, dispatch: Json, until: str | None = "running") -> Future[Json]:
        """Runs in the background, and returns once the operation is in the state `until`."""
        future = in_background(self.run, dispatch)
        if until:
            wait_for(lambda: future.done() or self.state(dispatch) == until, f"state {until}")
        return future

    def stream(self, dispatch: Json) -> Iterator[Json]:
        """Each NDJSON line as it arrives."""
        connection = self.send("POST", OPS, dispatch, {"Accept": "application/x-ndjson"})
        try:
            answer = connection.getresponse()
            if answer.status != 200:
                raise AssertionError(f"HTTP {answer.status}: {answer.read()!r}")
            yield from map(json.loads, answer)
        finally:
            connection.close()

    def state(self, dispatch: Json) -> str | None:
        """`queued`, `running` or `finished`; None if it is not known."""
        answer = self.get(f"{run_path(dispatch['runId'], dispatch['orgId'])}/ops/{dispatch['id']}")
        return None if answer.status == 404 else str(answer.expect(200).json["state"])

    def cancel(self, dispatch: Json) -> str:
        scope = {key: dispatch[key] for key in ("orgId", "runId")}
        answer = self.request("POST", f"{OPS}/{dispatch['id']}/cancel", scope)
        return str(answer.expect(200).json["state"])

    def health(self) -> Json:
        return dict(self.get("/v1/sandbox/health").expect(200, 503).json)

    def metrics(self) -> dict[str, float]:
        lines = self.get("/metrics").expect(200).body.decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def artifact(
        self, method: str, run: str, path: str, body: Any = None, org: str = ORG
    ) -> Response:
        return self.request(method, f"{run_path(run, org)}/artifacts/{quote(path)}", body)

    def upload(self, run: str, path: str, content: bytes, org: str = ORG) -> None:
        self.artifact("PUT", run, path, content, org).expect(200, 201, 204)

    def download(self, run: str, path: str, org: str = ORG) -> bytes:
        return self.artifact("GET", run, path, org=org).expect(200).body

    def artifacts(self, run: str, org: str = ORG) -> list[Json]:
        answer = self.get(f"{run_path(run, org)}/artifacts").expect(200, 404)
        return list(answer.json["artifacts"]) if answer.status == 200 else []
