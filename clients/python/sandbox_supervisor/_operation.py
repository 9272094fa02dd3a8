"""One dispatch on its way: its turn, its output, then its verified result."""

import codecs
import hashlib
import json
import random
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from threading import Event
from typing import Any

from ._files import Download, Store
from ._hints import REFUSED, STDERR_TAIL_BYTES, explain
from ._http import ANSWER_MAX_BYTES, Exchange, Reader
from ._service import Service, parse_object, refusal
from ._spelling import respell
from ._wire import ID, JSON_BODY, NDJSON, STREAMS, Json, Stream, decode, overflow_path
from .errors import (
    BY_STATUS,
    OperationCancelled,
    ProtocolError,
    RequestRefused,
    SandboxError,
    TransportError,
)
from .result import Artifact, CancelState, Chunk, Hint, Result

_PAUSE_MAX_S, _CANCEL_NOTICED_S = 30, 0.1


def checked_id(field: str, name: str) -> str:
    if not ID.fullmatch(name):
        raise RequestRefused("invalid_request", f"{field}: must match {ID.pattern}", field)
    return name


async def cancel(service: Service, org: str, run: str, id: str) -> CancelState:
    if cancelled := service.cancels.get((org, run, id)):
        cancelled.set()
    route = f"ops/{checked_id('id', id)}/cancel"
    answer = await service.post(route, {"orgId": org, "runId": run})
    state: CancelState = answer["state"]
    return state


def _overflows(raw: Json) -> list[tuple[Stream, Artifact]]:
    return [
        (stream, Artifact.from_json(entry))
        for stream in STREAMS
        for entry in raw["artifacts"]
        if entry["path"] == overflow_path(raw["id"], stream)
    ]


def _gone(error: RequestRefused, stream: Stream, rest: Artifact) -> Hint:
    if error.code != "not_found":
        raise error
    why = "an earlier answer took them from the run, or they were deleted"
    return Hint(f"the last {rest.bytes} bytes of {stream} are missing: {why}", False)


async def whole_result(service: Service, raw: Json) -> Result:
    """A verified result that somebody else's dispatch asked for, so nothing is deleted."""
    data, hints = {}, [Hint(respell(hint.text), False) for hint in explain(raw, None, None, "")]
    for stream, rest in _overflows(raw):
        try:
            if raw[stream] is not None:
                data[stream] = await Store.of(service, raw).read(rest)
        except RequestRefused as error:
            hints.append(_gone(error, stream, rest))
    result = Result.from_json(raw, hints)
    return replace(
        result,
        stdout_data=result.stdout_data + data.get("stdout", b""),
        stderr_data=result.stderr_data + data.get("stderr", b""),
    )


def read_chunk(line: Json) -> tuple[Stream, bytes]:
    stream, text = line["stream"], line.get("data")
    data = decode(text, line.get("encoding", "")) if isinstance(text, str) else None
    if stream not in STREAMS or data is None:
        raise ProtocolError("a line of the stream is malformed")
    return stream, data


class Turn:
    """A dispatch's wait for a busy service, which a cancel ends."""

    def __init__(self, service: Service, sent: Json) -> None:
        key = str(sent.get("orgId")), str(sent.get("runId")), str(sent.get("id"))
        self._waiter, self._cancelled = service.waiter, service.cancels.setdefault(key, Event())
        self._give_up, self._spread, self._seconds = time.monotonic() + service.max_wait, 1.5, 1

    def is_put_off(self, exchange: Exchange, answer: Json) -> bool:
        seconds = exchange.headers.get("retry-after", "")
        match answer.get("error"):
            case {"code": "at_capacity" | "org_limit"} if seconds.isdecimal():
                self._seconds = min(max(int(seconds), 1), _PAUSE_MAX_S)
                return time.monotonic() < self._give_up
        return False

    async def pause(self) -> None:
        pause = self._seconds * random.uniform(1, self._spread)
        until = min(time.monotonic() + pause, self._give_up)
        while not self._cancelled.is_set() and (left := until - time.monotonic()) > 0:
            await self._waiter.sleep(min(left, _CANCEL_NOTICED_S))
        if self._cancelled.is_set():
            raise OperationCancelled("cancelled: it was still waiting for its turn")
        self._spread = min(self._spread + 0.5, 4)


class Running:
    """`repeatable` says that the caller holds the dispatch, and so may send it again."""

    def __init__(
        self, service: Service, dispatch: Json, *, streamed: bool, check: bool, repeatable: bool
    ) -> None:
        self._service, self._streamed = service, streamed
        self._check, self._repeatable = check, repeatable
        self._body = json.dumps(dispatch, ensure_ascii=False, allow_nan=False).encode()
        self.sent: Json = json.loads(self._body)
        self._exchange: Exchange | None = None
        self._download: Download | None = None
        self._hashes = {stream: hashlib.sha256() for stream in STREAMS}
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS
        }
        self._kept: dict[Stream, list[bytes]] = {stream: [] for stream in STREAMS}
        self._stderr_tail = b""
        self._any_arrived = self._answered = False
        self._refusal: Json | None = None
        self._raw: Json | None = None
        self._ready: deque[Chunk] = deque()
        self._unfetched: deque[tuple[Stream, Artifact]] = deque()
        self._missing: list[Hint] = []
        self._result: Result | None = None

    async def start(self) -> None:
        """Sends it, and again for as long as the service says to come back later."""
        await self._service.verifier()
        headers = JSON_BODY | {"Accept": NDJSON if self._streamed else "application/json"}
        turn = Turn(self._service, self.sent)
        while True:
            exchange = self._exchange = await self._service.send("POST", "ops", headers, self._body)
            self._lines = Reader(exchange.piece)
            await exchange.read_head()
            if exchange.status == 200:
                return
            self._refusal = parse_object(await exchange.read(), exchange.status)
            if not turn.is_put_off(exchange, self._refusal):
                return
            exchange.close()
            self._exchange = self._refusal = None
            await turn.pause()

    async def next_chunk(self) -> Chunk | None:
        """None once all has arrived and verified; then a status but `ok` raises, if `check`."""
        while not self._ready and self._result is None:
            if self._raw is None:
                await self._read_answer()
            elif self._unfetched:
                await self._read_overflow(self._raw)
            else:
                self._result = await self._conclude(self._raw)
        if self._ready:
            return self._ready.popleft()
        if self._check and self._result and self._result.status != "ok":
            raise BY_STATUS[self._result.status](str(self._result), self._result)
        return None

    async def result(self) -> Result:
        """Drops any streamed output that is still to come."""
        while await self.next_chunk():
            pass
        assert self._result
        return self._result

    async def cancel(self) -> CancelState:
        return await cancel(self._service, self.sent["orgId"], self.sent["runId"], self.sent["id"])

    async def close(self, cause: BaseException | None) -> None:
        """Cancels it if the caller left early. After a lost connection it can be sent again."""
        if self._download:
            self._download.close()
        if self._exchange is None:
            return
        self._exchange.close()
        if not self._answered and not isinstance(cause, TransportError):
            self._answered = True
            with suppress(SandboxError):
                await self.cancel()

    async def _read_answer(self) -> None:
        if self._answered or self._exchange is None:
            raise ProtocolError("the operation has no result that verified")
        message = self._refusal or await self._next_message(self._exchange)
        if "stream" in message:
            return self._take_line(message)
        self._answered = True
        self._exchange.close()
        if (raw := message.get("result")) is None:
            raise refusal(message, self._exchange.status)
        received: Json = {name: f"sha256:{hash.hexdigest()}" for name, hash in self._hashes.items()}
        await self._service.verify(raw, self.sent, received)
        self._raw = raw
        self._unfetched.extend(_overflows(raw))
        for stream in () if self._any_arrived else STREAMS:
            self._deliver(stream, decode(raw[stream] or "", raw[f"{stream}Encoding"]) or b"")

    async def _next_message(self, exchange: Exchange) -> Json:
        if not exchange.headers.get("content-type", "").startswith(NDJSON):
            answer = parse_object(await exchange.read(), exchange.status)
            return {"result": answer} if exchange.status == 200 else answer
        while (line := await self._lines.line(ANSWER_MAX_BYTES)).isspace():
            pass
        if not line:
            raise TransportError("the stream ended without a result")
        message = parse_object(line, exchange.status)
        if "stream" not in message:
            with suppress(TransportError):  # reading its end lets the connection be used again
                await exchange.piece()
        return message

    def _take_line(self, message: Json) -> None:
        stream, data = read_chunk(message)
        self._any_arrived = True
        self._hashes[stream].update(data)
        self._deliver(stream, data)

    async def _read_overflow(self, raw: Json) -> None:
        stream, rest = self._unfetched[0]
        try:
            self._download = self._download or await Store.of(self._service, raw).open(rest)
        except RequestRefused as error:
            self._missing.append(_gone(error, *self._unfetched.popleft()))
            return
        if piece := await self._download.piece():
            return self._deliver(stream, piece)
        self._download.close()
        self._download = None
        self._unfetched.popleft()

    def _deliver(self, stream: Stream, data: bytes) -> None:
        if stream == "stderr":
            self._stderr_tail = (self._stderr_tail + data)[-STDERR_TAIL_BYTES:]
        if not self._streamed:
            self._kept[stream].append(data)
        elif data:
            self._ready.append(Chunk(stream, data, self._decoders[stream].decode(data)))

    async def _conclude(self, raw: Any) -> Result:
        for stream, decoder in self._decoders.items():
            if unfinished := decoder.decode(b"", True):
                self._ready.append(Chunk(stream, b"", unfinished))
        store = Store.of(self._service, raw)
        routes = [store.route_of(rest) for _, rest in _overflows(raw)]
        await self._service.discard(routes, after_repeats=self._repeatable)
        tail, profile = self._stderr_tail.decode(errors="replace"), None
        if REFUSED.search(tail):
            with suppress(SandboxError):
                profile = (await self._service.profiles()).get(raw["profile"])
        hints = explain(raw, self.sent, profile, tail)
        return replace(
            Result.from_json(raw, []),
            message=raw["message"] and respell(raw["message"], self.sent),
            hints=self._missing + [Hint(respell(one.text, self.sent), one.guess) for one in hints],
            stdout_data=b"".join(self._kept.pop("stdout")),
            stderr_data=b"".join(self._kept.pop("stderr")),
        )
