"""Where a live sandbox is, and its evidence so far."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from ._http import ANSWER_MAX_BYTES, Body, Reader
from ._service import Service, parse_object, read_object, refusal
from ._wire import Json
from .chain import Chain
from .errors import EvidenceError, ProtocolError, RequestRefused, SandboxError, TransportError

_RETRY_FOR_S, _FIRST_PAUSE_S, _PAUSE_MAX_S = 20, 0.01, 1
_PASSING = "worker_unavailable", "run_host_unavailable", "ledger_unavailable"
# Receipts beyond a gap, such as a job that nobody waits for leaves, before the gap is fetched.
_WAITING_MAX = 512


class Retries:
    """For a request that is safe to send again."""

    def __init__(self, service: Service) -> None:
        self._service, self._pause = service, _FIRST_PAUSE_S
        self._give_up: float | None = None

    async def pause_after(self, error: SandboxError) -> bool:
        """False if the cause will not pass, or has lasted too long."""
        if isinstance(error, TransportError):
            # A daemon that no longer listens has taken its sandboxes with it.
            may_pass = error.may_have_been_sent or self._service.is_remote
        elif isinstance(error, ProtocolError):
            may_pass = error.http_status in (502, 503, 504)  # a load balancer's own page
        else:
            may_pass = isinstance(error, RequestRefused) and error.code in _PASSING
        self._give_up = self._give_up or time.monotonic() + _RETRY_FOR_S
        if not may_pass or time.monotonic() > self._give_up:
            return False
        await self._service.waiter.sleep(self._pause)
        self._pause = min(2 * self._pause, _PAUSE_MAX_S)
        return True


class Place:
    """`chain` is None for a client that does not verify."""

    def __init__(self, service: Service, opening: Json, chain: Chain | None) -> None:
        self.service, self.opening, self._chain = service, opening, chain
        self.route = f"runs/{opening['orgId']}/{opening['runId']}/sandboxes/{opening['id']}"
        self._unheard: EvidenceError | None = None

    def note(self, error: Exception) -> None:
        """A connection's relay has no caller to tell, so `end` raises what did not verify."""
        if isinstance(error, EvidenceError):
            self._unheard = error

    async def repeat(
        self, method: str, route: str, headers: Mapping[str, str] | None = None, body: Body = b""
    ) -> Json:
        retries = Retries(self.service)
        while True:
            try:
                with closing(await self.service.send(method, route, headers, body)) as exchange:
                    answer = await read_object(exchange)
                if exchange.status == 200:
                    return answer
                if "result" in answer:  # as a gateway gives any status but `ok`
                    result: Json = answer["result"]
                    return result
                raise refusal(answer, exchange.status)
            except SandboxError as error:
                if not await retries.pause_after(error):
                    raise

    async def add(self, receipt: Any, request: Json | None, received: Mapping[str, str]) -> None:
        if chain := self._chain:
            chain.add(receipt, request, received)
            if chain.waiting and chain.waiting % _WAITING_MAX == 0:
                with suppress(TransportError, RequestRefused):  # `end` asks again
                    await self._fetch(chain.length, chain.add)

    async def end(self, result: Json) -> None:
        if self._unheard:
            raise self._unheard
        if chain := self._chain:
            if chain.length != result["extensions"].get("live", {}).get("receipts", chain.length):
                await self._fetch(chain.length, chain.add)
            chain.end(result)

    async def receipts(self, chain: Chain | None) -> list[Json]:
        """All so far, checked in a `chain` of their own, so that none is missing or swapped."""
        listed: list[Json] = []
        known = self._chain.length if self._chain else 0
        await self._fetch(0, listed.append)
        if chain:
            for number, receipt in enumerate(listed, 1):
                chain.add(receipt)
                if receipt["seq"] != number:
                    raise ProtocolError(f"receipt {number} is missing from the list")
        if len(listed) < known:
            raise ProtocolError(f"receipt {len(listed) + 1} is missing from the list")
        return listed

    async def _fetch(self, after: int, take: Callable[[Json], None]) -> None:
        route = f"{self.route}/receipts?after={after}"
        with closing(await self.service.send("GET", route)) as exchange:
            await exchange.read_head()
            if exchange.status != 200:
                raise refusal(await read_object(exchange), exchange.status)
            lines = Reader(exchange.piece)
            while line := await lines.line(ANSWER_MAX_BYTES):
                if not line.isspace():
                    take(parse_object(line, exchange.status))
