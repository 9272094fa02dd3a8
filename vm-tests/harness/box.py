"""A live sandbox's routes over plain HTTP."""

import base64
import contextlib
import json
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from .api import Api, Response, run_path
from .dispatch import Json, dispatch, fresh

SANDBOXES = "/v1/sandbox/sandboxes"


def open_sandbox(**fields: Any) -> Json:
    """Allows every program. It lives and may idle for an hour, if the profile permits."""
    defaults = {"allowAll": True, "timeoutMs": 3_600_000, "idleMs": 3_600_000}
    return dispatch("open_sandbox", **{**defaults, **fields})


def output(lines: Iterable[Json]) -> bytes:
    """The standard output in a command's lines."""
    chunks = (line for line in lines if line.get("stream") == "stdout")
    return b"".join(
        base64.b64decode(c["data"]) if c["encoding"] == "base64" else c["data"].encode()
        for c in chunks
    )


class Box:
    """The sandbox that `sent` opens, as seen through `api`."""

    def __init__(self, api: Api, sent: Json) -> None:
        self.api, self.sent = api, sent
        self.path = f"{run_path(sent['runId'], sent['orgId'])}/sandboxes/{sent['id']}"

    def through(self, api: Api) -> "Box":
        return Box(api, self.sent)

    def try_open(self) -> Response:
        return self.api.request("POST", SANDBOXES, self.sent)

    def open(self) -> "Box":
        status = self.try_open().expect(200).json
        assert status["opening"], status["result"]
        return self

    def get(self, route: str = "") -> Response:
        return self.api.get(self.path + route)

    def post(self, route: str, body: Any = None) -> Response:
        return self.api.request("POST", self.path + route, body)

    def lines(self, route: str, body: Json | None = None) -> Generator[Json, None, None]:
        """Each line as it arrives. Closing the generator hangs up."""
        sent = self.api.send("POST" if body else "GET", self.path + route, body)
        with contextlib.closing(sent), sent.getresponse() as answer:
            if answer.status != 200:
                raise AssertionError(f"HTTP {answer.status}: {answer.read()!r}")
            yield from map(json.loads, answer)

    def start(self, argv: Sequence[str], **fields: Any) -> Generator[Json, None, None]:
        """The lines after `started`."""
        lines = self.lines("/commands", {"id": fresh("cmd"), "argv": argv, **fields})
        assert "started" in (first := next(lines)), first
        return lines

    def run(self, argv: Sequence[str], **fields: Any) -> list[Json]:
        return list(self.lines("/commands", {"id": fresh("cmd"), "argv": argv, **fields}))

    def shell(self, script: str) -> bytes:
        """What a script prints. It must succeed."""
        lines = self.run(["sh", "-c", script])
        assert lines[-1].get("receipt", {}).get("exitCode") == 0, lines
        return output(lines)

    def close(self) -> Json:
        return dict(self.post("/close").expect(200).json)
