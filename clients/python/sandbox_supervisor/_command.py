"""One command of a live sandbox: its lines, taken up again after a break, and its receipt."""

import codecs
import hashlib
import json
import random
import time
from asyncio import CancelledError
from collections import deque
from contextlib import suppress
from threading import Lock
from typing import Any

from ._hints import STDERR_TAIL_BYTES, explain_command
from ._http import ANSWER_MAX_BYTES, Body, Exchange, Reader
from ._operation import checked_id, read_chunk
from ._place import Place, Retries
from ._service import parse_object, refusal
from ._spelling import respell
from ._waiting import Event
from ._wire import JSON_BODY, NDJSON, STREAMS, Json, Stream
from .errors import (
    BY_STATUS,
    EvidenceError,
    ProtocolError,
    RequestRefused,
    SandboxError,
    TransportError,
)
from .result import Chunk, Result

_HEADERS = JSON_BODY | {"Accept": NDJSON}
_BYTES = {"Content-Type": "application/octet-stream"}
_FIRST_PAUSE_S, _PAUSE_MAX_S = 0.02, 1
_BUSY = "at_capacity", "org_limit"


def checked(result: Result, check: bool) -> Result:
    if check and result.status != "ok":
        raise BY_STATUS[result.status](str(result), result)
    return result


class Command:
    """Without a `request` it follows a command that somebody else started.

    Threads or tasks may share it: one at a time reads the connection, for all of them.
    """

    _exchange: Exchange | None = None

    def __init__(self, place: Place, id: str, request: Json | None) -> None:
        self._place, self._service, self._request = place, place.service, request
        self.id, self._route = id, f"{place.route}/commands/{checked_id('id', id)}"
        self.pid: int | None = None
        self.receipt: Json | None = None
        self._is_piped = bool(request and request.get("piped"))
        self._reading = Lock()
        self._sleepers: list[Event] = []
        self._lines_taken = 0
        self._is_waiting = (
            False  # for a line, where a caller can stop without harm to the connection
        )
        self._failure: SandboxError | None = None
        self._hashes = {stream: hashlib.sha256() for stream in STREAMS}
        self._kept: dict[Stream, list[bytes]] = {stream: [] for stream in STREAMS}
        self._unread: deque[tuple[Stream, bytes]] = deque()
        self._decoders: dict[Stream, codecs.IncrementalDecoder] = {}

    async def start(self) -> None:
        """Returns once it runs, or has its receipt."""
        await self._advance(0)

    async def next_piece(self) -> tuple[Stream, bytes] | None:
        """Output that nobody has taken yet, or None once all has arrived and verified."""
        while True:
            seen, has_ended = self._lines_taken, self.receipt is not None
            with suppress(IndexError):
                return self._unread.popleft()
            if has_ended:
                return None
            await self._advance(seen)

    async def next_chunk(self) -> Chunk | None:
        if piece := await self.next_piece():
            stream, data = piece
            if stream not in self._decoders:
                self._decoders[stream] = codecs.getincrementaldecoder("utf-8")("replace")
            return Chunk(stream, data, self._decoders[stream].decode(data))
        for stream, decoder in self._decoders.items():
            if unfinished := decoder.decode(b"", True):
                return Chunk(stream, b"", unfinished)
        return None

    async def result(self, check: bool) -> Result:
        while (receipt := self.receipt) is None:
            await self._advance(self._lines_taken)
        stderr = b"".join(self._kept["stderr"])
        tail = stderr[-STDERR_TAIL_BYTES:].decode(errors="replace")
        result = Result(
            id=self.id,
            status=receipt["status"],
            reason=receipt["reason"],
            message=receipt["message"] and respell(receipt["message"]),
            exit_code=receipt["exitCode"],
            signal=receipt["signal"],
            duration_ms=receipt["durationMs"],
            limits_hit=receipt["limitsHit"],
            artifacts=[],
            hints=explain_command(receipt, self._place.opening, tail),
            stdout_data=b"".join(self._kept["stdout"]),
            stderr_data=stderr,
            usage=receipt["usage"] or {},
            payload=receipt["payload"] or {},
            raw=receipt,
        )
        return checked(result, check)

    async def write(self, data: Body, *, close: bool = False, offset: int | None = None) -> None:
        """Only a command's one writer may give `offset`, which makes it safe to send again."""
        route = f"{self._route}/stdin?close={json.dumps(close)}"
        if offset is None:
            await self._service.call("POST", route, _BYTES, data)
        else:
            await self._place.repeat("POST", f"{route}&offset={offset}", _BYTES, data)

    async def feed(self, data: Body, offset: int | None = None) -> None:
        """The rest of its input, which it need not read."""
        try:
            await self.write(data, close=True, offset=offset)
        except RequestRefused as error:
            if error.code != "command_ended":
                raise

    async def control(self, **order: object) -> None:
        if self.receipt is None:
            await self._service.post(f"{self._route}/control", order)

    async def abandon(self) -> None:
        """For a caller that leaves before the end."""
        self._disconnect()
        if self._failure is None:
            with suppress(SandboxError):
                await self.control(cancel=True)

    def _disconnect(self) -> None:
        if self._exchange:
            self._exchange.close()
            self._exchange, self._is_waiting = None, False

    __del__ = _disconnect  # a job that nobody waits for runs on

    async def _advance(self, seen: int) -> None:
        """Takes one line, unless another reader has done so since the caller had `seen` some."""
        # Waiting for the lock itself could outlast that line: its holder may ask for the next.
        while not self._reading.acquire(blocking=False):
            self._sleepers.append(woken := self._service.waiter.event())
            if not self._is_behind(seen):
                return
            if self._reading.locked():
                await woken.wait()
        try:
            if self._is_behind(seen):
                await self._take_next()
        finally:
            self._reading.release()
            with suppress(IndexError):
                while self._sleepers:
                    self._sleepers.pop().set()

    def _is_behind(self, seen: int) -> bool:
        return self._lines_taken == seen and self.receipt is None

    async def _take_next(self) -> None:
        if self._failure:
            raise self._failure
        try:
            await self._take(await self._next_line())
        except BaseException as error:
            if not (self._is_waiting and isinstance(error, TimeoutError | CancelledError)):
                self._disconnect()
            if isinstance(error, SandboxError) and self._is_final(error):
                self._failure = error
            raise
        self._lines_taken += 1

    def _is_final(self, error: SandboxError) -> bool:
        """Nothing is left to read or to cancel. A refused id may be another command's."""
        is_refused = isinstance(error, RequestRefused) and not self._lines_taken
        return self._is_piped or is_refused or isinstance(error, EvidenceError)

    async def _next_line(self) -> Json:
        retries, pause = Retries(self._service), _FIRST_PAUSE_S
        give_up = time.monotonic() + self._service.max_wait
        while True:
            try:
                return await self._read_line(self._exchange or await self._connect())
            except SandboxError as error:
                self._disconnect()
                is_busy = isinstance(error, RequestRefused) and error.code in _BUSY
                if is_busy and time.monotonic() < give_up:
                    await self._service.waiter.sleep(pause * random.uniform(1, 2))
                    pause = min(2 * pause, _PAUSE_MAX_S)
                elif self._is_piped or not await retries.pause_after(error):
                    raise

    async def _connect(self) -> Exchange:
        if self._request and not self._lines_taken:
            body = json.dumps(self._request).encode()
            sending = self._service.send("POST", f"{self._place.route}/commands", _HEADERS, body)
        else:
            sending = self._service.send("GET", f"{self._route}?from={self._lines_taken}", _HEADERS)
        exchange = self._exchange = await sending
        await exchange.read_head()
        if exchange.status != 200:
            raise refusal(parse_object(await exchange.read(), exchange.status), exchange.status)
        self._lines = Reader(exchange.piece)
        return exchange

    async def _read_line(self, exchange: Exchange) -> Json:
        self._is_waiting = True
        while (line := await self._lines.line(ANSWER_MAX_BYTES)).isspace():
            pass
        self._is_waiting = False
        if not line.endswith(b"\n"):
            raise TransportError("the command's output ended without a receipt")
        if "error" in (message := parse_object(line, exchange.status)):
            raise refusal(message, exchange.status)
        if "receipt" in message:
            with suppress(TransportError):  # reading its end lets the connection be used again
                await exchange.piece()
            self._disconnect()
        return message

    async def _take(self, line: Json) -> None:
        if "stream" in line:
            stream, data = read_chunk(line)
            self._hashes[stream].update(data)
            if stream == "stderr" or not self._is_piped:
                self._kept[stream].append(data)
            self._unread.append((stream, data))
        elif "receipt" in line:
            await self._take_receipt(line["receipt"])
        elif isinstance(started := line.get("started"), dict):
            self.pid = started.get("pid")

    async def _take_receipt(self, receipt: Any) -> None:
        received: Json = {name: f"sha256:{hash.hexdigest()}" for name, hash in self._hashes.items()}
        await self._place.add(receipt, self._request, received)
        if receipt["id"] != self.id:
            raise ProtocolError("the receipt is another command's")
        self.receipt = receipt
