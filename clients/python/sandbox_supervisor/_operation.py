"""One dispatch on its way: its output, then its verified result."""

import hashlib
import json
from collections import deque
from contextlib import suppress
from typing import Any, Self

from ._hints import REFUSED, STDERR_TAIL_BYTES, explain
from ._http import ANSWER_MAX_BYTES, Exchange, Reader
from ._service import Service, parse_object, refusal
from ._wire import ID, Json, decode
from .errors import BY_STATUS, ProtocolError, RequestRefused, SandboxError, TransportError
from .result import CancelState, Chunk, Result

_JSON, _NDJSON = "application/json", "application/x-ndjson"


def checked_id(field: str, name: str) -> str:
    if not ID.fullmatch(name):
        raise RequestRefused("invalid_request", f"{field}: must match {ID.pattern}", field)
    return name


async def cancel(service: Service, org: str, run: str, id: str) -> CancelState:
    scope = json.dumps({"orgId": org, "runId": run}).encode()
    route = f"ops/{checked_id('id', id)}/cancel"
    state: CancelState = (await service.call("POST", route, {"Content-Type": _JSON}, scope))[
        "state"
    ]
    return state


class Running:
    def __init__(self, service: Service, sent: Json, exchange: Exchange, check: bool) -> None:
        self._service, self.sent, self._exchange, self._check = service, sent, exchange, check
        self._lines = Reader(exchange.piece)
        self._hashes = {"stdout": hashlib.sha256(), "stderr": hashlib.sha256()}
        self._stderr_tail = b""
        self._any_arrived = self._answered = False
        self._inline: deque[Chunk] = deque()
        self._result: Result | None = None

    @classmethod
    async def start(cls, service: Service, dispatch: Json, streamed: bool, check: bool) -> Self:
        body = json.dumps(dispatch, ensure_ascii=False, allow_nan=False).encode()
        await service.verifier()
        headers = {"Content-Type": _JSON, "Accept": _NDJSON if streamed else _JSON}
        exchange = await service.send("POST", "ops", headers, body)
        return cls(service, json.loads(body), exchange, check)

    async def next_chunk(self) -> Chunk | None:
        """None once the result has verified; then a status but `ok` raises, if `check`."""
        if self._result is None:
            message = await self._next_message()
            if "stream" in message:
                return self._take_chunk(message)
            self._answered = True
            self._exchange.close()
            if message.get("result") is None:
                raise refusal(message, self._exchange.status)
            self._result = await self._conclude(message["result"])
        if self._inline:
            return self._inline.popleft()
        if self._check and self._result.status != "ok":
            raise BY_STATUS[self._result.status](str(self._result), self._result)
        return None

    async def result(self) -> Result:
        """Drops any output that is still to come."""
        while await self.next_chunk():
            pass
        assert self._result
        return self._result

    async def cancel(self) -> CancelState:
        return await cancel(self._service, self.sent["orgId"], self.sent["runId"], self.sent["id"])

    async def close(self, cause: BaseException | None) -> None:
        """Cancels it if the caller left early. After a lost connection it can be sent again."""
        self._exchange.close()
        if not self._answered and not isinstance(cause, TransportError):
            self._answered = True
            with suppress(SandboxError):
                await self.cancel()

    async def _next_message(self) -> Json:
        exchange = self._exchange
        if self._answered:
            raise ProtocolError("the operation has no result that verified")
        if not exchange.status:
            await exchange.read_head()
        if not exchange.headers.get("content-type", "").startswith(_NDJSON):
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

    def _take_chunk(self, message: Json) -> Chunk:
        stream, text = message["stream"], message.get("data")
        data = decode(text, message.get("encoding", "")) if isinstance(text, str) else None
        if stream not in ("stdout", "stderr") or data is None:
            raise ProtocolError("a line of the stream is malformed")
        self._any_arrived = True
        self._hashes[stream].update(data)
        if stream == "stderr":
            self._stderr_tail = (self._stderr_tail + data)[-STDERR_TAIL_BYTES:]
        return Chunk(stream, data)

    async def _conclude(self, raw: Any) -> Result:
        received = {name: f"sha256:{hash.hexdigest()}" for name, hash in self._hashes.items()}
        await self._service.verify(raw, self.sent, received)
        result = Result.from_json(raw, [])
        if not self._any_arrived:  # the repeat of a dispatch that was first answered inline
            inline = Chunk("stdout", result.stdout_data), Chunk("stderr", result.stderr_data)
            self._inline.extend(chunk for chunk in inline if chunk.data)
        tail = (result.stderr_data[-STDERR_TAIL_BYTES:] or self._stderr_tail).decode(
            errors="replace"
        )
        profile = None
        if REFUSED.search(tail):
            with suppress(SandboxError):
                profile = (await self._service.profiles()).get(raw["profile"])
        result.hints.extend(explain(raw, self.sent, profile, tail))
        return result
