"""A live sandbox over plain HTTP, with nothing of the product's own clients in between."""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .api import Api, Response, run_path
from .dispatch import Json, dispatch, fresh

SANDBOXES = "/v1/sandbox/sandboxes"
TOOL = "/.sandbox/tool"


def open_sandbox(**fields: Any) -> Json:
    return dispatch("open_sandbox", **{"allowAll": True, "timeoutMs": 3_600_000, **fields})


def with_output(lines: Iterable[Json]) -> Json:
    """The receipt among a command's lines, with `stdout` and `stderr` as bytes."""
    output = {"stdout": b"", "stderr": b""}
    receipt: Json = {}
    for line in lines:
        if "stream" in line:
            decode = base64.b64decode if line["encoding"] == "base64" else str.encode
            output[line["stream"]] += decode(line["data"])
        receipt = line.get("receipt", receipt)
    return receipt | output


class Box:
    def __init__(self, api: Api, **fields: Any) -> None:
        self.api, self.dispatch = api, open_sandbox(**fields)
        run = run_path(self.dispatch["runId"], self.dispatch["orgId"])
        self.path = f"{run}/sandboxes/{self.dispatch['id']}"
        status = api.request("POST", SANDBOXES, self.dispatch).expect(200).json
        assert status["opening"], status["result"]["message"]
        self.opening: Json = status["opening"]

    def post(self, argv: Sequence[str], **fields: Any) -> Response:
        request = {"id": fresh("cmd"), "argv": list(argv), **fields}
        return self.api.request("POST", f"{self.path}/commands", request)

    def run(self, argv: Sequence[str], **fields: Any) -> Json:
        lines = self.post(argv, **fields).expect(200).body.splitlines()
        return with_output(map(json.loads, lines))

    def bash(self, script: str, **fields: Any) -> Json:
        return self.run(["bash", "-c", script], **fields)

    def start(self, argv: Sequence[str], **fields: Any) -> "Job":
        return Job(self, {"id": fresh("cmd"), "argv": list(argv), **fields})

    def status(self) -> Json:
        return dict(self.api.get(self.path).expect(200).json)

    def receipts(self, after: int = 0) -> list[Json]:
        lines = self.api.get(f"{self.path}/receipts?after={after}").expect(200).body.splitlines()
        return [json.loads(line) for line in lines]

    def close(self) -> Json:
        return dict(self.api.request("POST", f"{self.path}/close").expect(200).json)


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
