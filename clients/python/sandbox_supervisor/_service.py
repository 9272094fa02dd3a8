"""One service, as all of a client's runs share it: connections, keys and the manifest."""

import json
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from weakref import WeakValueDictionary

from . import _keys
from ._http import Body, Endpoint, Exchange, Pool
from ._private import PrivateDaemon, nothing_listens
from ._programs import refuse_unknown
from ._spelling import respell
from ._waiting import Waiter
from ._wire import JSON_BODY, Json, parse
from .errors import (
    EvidenceError,
    OperationDenied,
    ProtocolError,
    RequestRefused,
    SandboxEnded,
    SandboxError,
    SetupError,
)
from .options import ClientOptions
from .verify import Verifier

_DEFAULT_SOCKET = "/run/sandbox-supervisor/supervisor.sock"
_MANIFEST_LIFETIME_S = 30
_REPEATS_ANSWERED_S = 600


def parse_object(document: bytes, status: int) -> Json:
    try:
        answer = parse(document)
    except ValueError as error:
        raise ProtocolError(f"HTTP {status}, and not JSON ({error})", status) from None
    if not isinstance(answer, dict):
        raise ProtocolError(f"HTTP {status}, and not a JSON object")
    return answer


async def read_object(exchange: Exchange) -> Json:
    await exchange.read_head()
    return parse_object(await exchange.read(), exchange.status)


def refusal(answer: Json, status: int) -> SandboxError:
    match answer.get("error"):
        case {"code": "denied", "message": str(message)}:  # by a gateway, so without a result
            return OperationDenied(respell(message))
        case {"code": str(code), "message": str(message), **rest}:
            field = rest.get("field")
            kind = SandboxEnded if code == "sandbox_ended" else RequestRefused
            return kind(code, respell(message), field if isinstance(field, str) else None)
    return ProtocolError(f"HTTP {status}, with neither a result nor an error")


class Service:
    def __init__(self, options: ClientOptions, waiter: Waiter) -> None:
        refuse_unknown(options, ClientOptions.__optional_keys__)
        self.waiter, self._options = waiter, options
        url, ca_file = options.get("url"), options.get("ca_file")
        if url is not None and options.get("socket") is not None:
            raise SetupError("give `socket` or `url`, not both")
        path = options.get("socket") or os.environ.get("HUMANWORK_SANDBOX_SUPERVISOR_SOCK")
        authorities = None if ca_file is None else os.fspath(ca_file)
        endpoint = Endpoint(os.fspath(path or _DEFAULT_SOCKET), url, authorities)
        self._pool = Pool(endpoint, options.get("token"), waiter)
        self.is_remote = url is not None
        self._may_start_daemon = url is None and bool(options.get("development"))
        self._starting = threading.Lock()
        self._private: PrivateDaemon | None = None
        self._manifest: tuple[float, Json] | None = None
        max_wait = options.get("max_wait")
        self.max_wait = math.inf if max_wait is None else max_wait
        # By org, run and id: set to end a dispatch that waits here, where no service knows of it.
        self.cancels = WeakValueDictionary[tuple[str, str, str], threading.Event]()
        self._discarded: dict[str, float] = {}
        self._verifies = options.get("verify") is not False
        given = options.get("trusted_keys")
        self._verifier = None if given is None else self._verifier_for(given)
        self._asks_daemon = given is None and url is None
        self._pin_file: Path | None = None
        if given is None and url is not None:
            self._pin_file = Path(options.get("pin_file") or _keys.default_pin_file(endpoint.name))

    def _verifier_for(self, keys: str | bytes | os.PathLike[str]) -> Verifier:
        return Verifier(
            keys,
            development=bool(self._options.get("development")),
            manifest=self._options.get("manifest"),
            pins=self._options.get("pins"),
        )

    def _find_daemon(self) -> None:
        with self._starting:
            if self._may_start_daemon and nothing_listens(self._pool.endpoint.name):
                binary = self._options.get("binary") or os.environ.get("SANDBOX_SUPERVISOR_BIN")
                self._private = PrivateDaemon(os.fspath(binary or "sandbox-supervisor"))
                self._pool.endpoint = Endpoint(self._private.socket)
            self._may_start_daemon = False

    async def send(
        self, method: str, route: str, headers: Mapping[str, str] | None = None, body: Body = b""
    ) -> Exchange:
        if self._may_start_daemon:
            await self.waiter.call(self._find_daemon)
        return await self._pool.send(method, f"/v1/sandbox/{route}", headers or {}, body)

    async def call(
        self, method: str, route: str, headers: Mapping[str, str] | None = None, body: Body = b""
    ) -> Json:
        """Anything but a success is an error."""
        with closing(await self.send(method, route, headers, body)) as exchange:
            await exchange.read_head()
            answer = parse_object(await exchange.read() or b"{}", exchange.status)
        if exchange.status >= 300:
            raise refusal(answer, exchange.status)
        return answer

    async def post(self, route: str, body: Json) -> Json:
        return await self.call("POST", route, JSON_BODY, json.dumps(body).encode())

    async def health(self) -> Json:
        with closing(await self.send("GET", "health")) as exchange:
            answer = await read_object(exchange)
        if "status" not in answer:
            raise refusal(answer, exchange.status)
        return answer

    async def runs(self, org: str | None) -> Json:
        runs: list[Json] = []
        unreachable: set[str] = set()
        query = {} if org is None else {"org": org}
        while True:
            page = await self.call("GET", f"runs?{urlencode(query)}")
            runs += page["runs"]
            unreachable.update(page.get("unreachableHosts", ()))
            if page["next"] is None:
                return {"runs": runs, "unreachableHosts": sorted(unreachable)}
            query["after"] = page["next"]

    async def operations(self, org: str | None) -> Json:
        query = {} if org is None else {"org": org}
        return {"unreachableHosts": []} | await self.call("GET", f"ops?{urlencode(query)}")

    async def profiles(self) -> Json:
        if self._manifest is None or time.monotonic() - self._manifest[0] > _MANIFEST_LIFETIME_S:
            self._manifest = time.monotonic(), (await self.call("GET", "manifest"))["profiles"]
        return self._manifest[1]

    async def _listed_keys(self) -> bytes:
        listed = (await self.call("GET", "keys"))["keys"]
        pem = "\n".join(key["publicKey"] for key in listed if key["algorithm"] == "ed25519")
        _keys.read_keys(pem, "the service's keys")
        return pem.encode()

    async def verifier(self) -> Verifier | None:
        """Called before a dispatch too, so that trouble with keys shows before anything runs."""
        if self._verifies and self._verifier is None:
            if self._pin_file is None:
                pem = await self._listed_keys()
            else:
                pinned = await self.waiter.call(partial(_keys.read_pinned, self._pin_file))
                pem = pinned or await self.waiter.call(
                    partial(_keys.pin, self._pin_file, await self._listed_keys())
                )
            self._verifier = self._verifier_for(pem)
        return self._verifier if self._verifies else None

    async def verify(self, raw: Any, sent: Json | None, received: Mapping[str, str] | None) -> None:
        await self.check(lambda verifier: verifier.verify(raw, sent, received))

    async def check(self, rules: Callable[[Verifier], object]) -> None:
        try:
            if verifier := await self.verifier():
                rules(verifier)
        except EvidenceError as error:
            if error.rule == "key" and self._pin_file:
                advice = f"; if the service's keys have changed, add it to {self._pin_file}"
                raise EvidenceError(error.rule, error.field, error.detail + advice) from None
            if error.rule != "key" or not self._asks_daemon:
                raise
            # The daemon has restarted with a new key.
            self._verifier = self._verifier_for(await self._listed_keys())
            rules(self._verifier)

    async def discard(self, routes: list[str], after_repeats: bool) -> None:
        """Deletes these files, now or once no repeat can need them, and any that have come due."""
        due = time.monotonic() + _REPEATS_ANSWERED_S * after_repeats
        self._discarded |= dict.fromkeys(routes, due)
        await self._delete_due(time.monotonic())

    async def _delete_due(self, now: float) -> None:
        for route, due in self._discarded.copy().items():
            if due <= now and self._discarded.pop(route, None) is not None:
                with suppress(SandboxError):  # the caller has the content, so this costs only room
                    await self.call("DELETE", route)

    async def close(self) -> None:
        await self._delete_due(math.inf)
        self._pool.close()
        if self._private:
            await self.waiter.call(self._private.stop)
