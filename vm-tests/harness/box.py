"""A live sandbox over plain HTTP, with nothing of the product's own clients in between."""

import base64
import contextlib
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from .api import Api, Response, run_path
from .dispatch import Json, dispatch, fresh

SANDBOXES = "/v1/sandbox/sandboxes"
TOOL = "/.sandbox/tool"


def open_sandbox(**fields: Any) -> Json:
    """Allows every program. It lives and may idle for an hour, if the profile permits."""
    defaults = {"allowAll": True, "timeoutMs": 3_600_000, "idleMs": 3_600_000}
    return dispatch("open_sandbox", **{**defaults, **fields})


def command(argv: Sequence[str], **fields: Any) -> Json:
    return {"id": fresh("cmd"), "argv": list(argv), **fields}


def output(lines: Iterable[Json], stream: str = "stdout") -> bytes:
    chunks = (line for line in lines if line.get("stream") == stream)
    return b"".join(
        base64.b64decode(c["data"]) if c["encoding"] == "base64" else c["data"].encode()
        for c in chunks
    )


def with_output(lines: Iterable[Json]) -> Json:
    """The receipt among a command's lines, with `stdout` and `stderr` as bytes."""
    seen = list(lines)
    receipt: Json = next((line["receipt"] for line in seen if "receipt" in line), {})
    return receipt | {stream: output(seen, stream) for stream in ("stdout", "stderr")}


def opened(api: Api, **fields: Any) -> "Box":
    return Box(api, open_sandbox(**fields)).open()


class Box:
    """The sandbox that `sent` opens, as seen through `api`."""

    opening: Json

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
        self.opening = status["opening"]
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

    def stream(self, argv: Sequence[str], **fields: Any) -> Generator[Json, None, None]:
        """The lines after `started`."""
        lines = self.lines("/commands", command(argv, **fields))
        assert "started" in (first := next(lines)), first
        return lines

    def transcript(self, argv: Sequence[str], **fields: Any) -> list[Json]:
        return list(self.lines("/commands", command(argv, **fields)))

    def try_run(self, argv: Sequence[str], **fields: Any) -> Response:
        return self.post("/commands", command(argv, **fields))

    def run(self, argv: Sequence[str], **fields: Any) -> Json:
        return with_output(self.transcript(argv, **fields))

    def bash(self, script: str, **fields: Any) -> Json:
        return self.run(["bash", "-c", script], **fields)

    def must(self, *argv: str, **fields: Any) -> str:
        """What a command prints. It must succeed."""
        done = self.run(argv, **fields)
        assert done.get("exitCode") == 0, done
        return str(done["stdout"].decode())

    def start(self, argv: Sequence[str], **fields: Any) -> "Job":
        return Job(self, command(argv, **fields))

    def status(self) -> Json:
        return dict(self.get().expect(200).json)

    def receipts(self, after: int = 0) -> list[Json]:
        return list(self.lines(f"/receipts?after={after}"))

    def snapshot(self) -> Json:
        return dict(self.post("/snapshots").expect(200).json)

    def close(self) -> Json:
        return dict(self.post("/close").expect(200).json)


class Job:
    """A command that has started."""

    def __init__(self, box: Box, request: Json) -> None:
        self.api, self.path = box.api, f"{box.path}/commands/{request['id']}"
        self.connection = box.api.send("POST", f"{box.path}/commands", request)
        self.answer = self.connection.getresponse()
        assert self.answer.status == 200, self.answer.read()
        self.seen: list[Json] = []
        self.pid: int = next(self.lines())["started"]["pid"]

    def lines(self) -> Iterator[Json]:
        for line in self.answer:
            self.seen.append(json.loads(line))
            yield self.seen[-1]

    def expect(self, text: bytes) -> None:
        """Reads until its output holds `text`."""
        while text not in with_output(self.seen)["stdout"]:
            assert "receipt" not in next(self.lines()), with_output(self.seen)

    def write(self, data: bytes, query: str = "") -> Response:
        return self.api.request("POST", f"{self.path}/stdin?{query}", data)

    def control(self, **control: Any) -> None:
        self.api.request("POST", f"{self.path}/control", control).expect(200)

    def leave(self) -> None:
        self.answer.close()
        self.connection.close()

    def wait(self) -> Json:
        list(self.lines())
        self.leave()
        return with_output(self.seen)
