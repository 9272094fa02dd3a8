"""One file of a run's artifacts or state. A transfer holds one piece, and checks the hash."""

import hashlib
import io
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self
from urllib.parse import quote, urlencode

from ._folders import Entry, drafting, set_attributes
from ._http import PIECE_BYTES, Body, Exchange
from ._service import Service, read_object, refusal
from ._wire import Json, as_bytes, is_artifact_path
from .errors import ProtocolError, RequestRefused
from .result import Artifact, Listing


def path_of(file: str | Entry) -> str:
    return file if isinstance(file, str) else file.path


class Download:
    """A file's pieces, provisional until the last, which is empty. The caller closes it."""

    def __init__(self, file: str | Artifact, exchange: Exchange) -> None:
        self._path, self._exchange, self._received = path_of(file), exchange, hashlib.sha256()
        stated = exchange.headers.get("etag", "").strip('"')
        self._expected = file.hash if isinstance(file, Artifact) else stated

    async def piece(self) -> bytes:
        self._received.update(piece := await self._exchange.piece())
        is_checked = not piece and self._expected.startswith("sha256:")
        if is_checked and self._expected != f"sha256:{self._received.hexdigest()}":
            raise ProtocolError(f"{self._path} does not have the expected hash")
        return piece

    def close(self) -> None:
        self._exchange.close()


class Store:
    def __init__(self, service: Service, route: str, expire: int | None = None) -> None:
        self.service, self._route, self._expire = service, route, expire
        self.is_state = route.endswith("/state")

    @classmethod
    def of(cls, service: Service, operation: Json) -> Self:
        """The artifacts of a dispatch's or a result's run."""
        return cls(service, f"runs/{operation['orgId']}/{operation['runId']}/artifacts")

    def route_of(self, file: str | Entry) -> str:
        if not is_artifact_path(path_of(file)):
            rule = "must be relative, without `.`, `..`, a doubled slash or a control character"
            raise RequestRefused("invalid_request", f"path: {rule}", "path")
        if isinstance(file, Artifact) and file.run and not self.is_state:
            return f"runs/{file.run}/artifacts/{quote(file.path)}"
        return f"{self._route}/{quote(path_of(file))}"

    async def listing(self, path: str = "") -> Listing:
        """Of `path` and all that is under it, or of everything."""
        query = path and f"?{urlencode({'path': path}, quote_via=quote)}"
        return Listing.from_json(await self.service.call("GET", self._route + query))

    async def delete(self, file: str | Entry) -> None:
        await self.service.call("DELETE", self.route_of(file))

    async def put(self, path: str, query: Json, body: Body, length: int | None = None) -> Json:
        if self._expire is not None:
            query = query | {"runExpireSeconds": self._expire}
        route = f"{self.route_of(path)}?{urlencode(query)}".removesuffix("?")
        headers = {} if length is None else {"Content-Length": str(length)}
        return await self.service.call("PUT", route, headers, body)

    async def write(self, path: str, content: str | bytes, query: Json) -> Artifact:
        data = as_bytes(content)
        return await self.put_file(path, io.BytesIO(data), len(data), query)

    async def put_file(
        self, path: str, file: BinaryIO, length: int | None, query: Json
    ) -> Artifact:
        sent, left = hashlib.sha256(), length

        async def next_piece() -> bytes:
            nonlocal left
            most = PIECE_BYTES if left is None else min(left, PIECE_BYTES)
            piece = await self.service.waiter.call(partial(file.read, most))
            if left and not piece:
                raise OSError(f"the source of {path} shrank while it was read")
            left = None if left is None else left - len(piece)
            sent.update(piece)
            return piece

        stored = Artifact.from_json(await self.put(path, query, next_piece, length))
        if stored.hash != f"sha256:{sent.hexdigest()}":
            raise ProtocolError(f"{path} was stored with another hash than what was sent")
        return stored

    async def open(self, file: str | Artifact) -> Download:
        exchange = await self.service.send("GET", self.route_of(file))
        try:
            await exchange.read_head()
            if exchange.status != 200:
                raise refusal(await read_object(exchange), exchange.status)
        except BaseException:
            exchange.close()
            raise
        return Download(file, exchange)

    async def copy(self, download: Download, writer: BinaryIO) -> None:
        while piece := await download.piece():
            await self.service.waiter.call(partial(writer.write, piece))

    async def read(self, file: str | Artifact) -> bytes:
        content = io.BytesIO()
        with closing(await self.open(file)) as download:
            await self.copy(download, content)
        return content.getvalue()

    async def save(self, download: Download, place: Path, file: str | Artifact) -> None:
        """Replaces a link at `place`, and does not follow it."""
        with drafting(place) as draft:
            mode = 0o777 if isinstance(file, Artifact) and file.executable else 0o666
            # A private file is private while it arrives too.
            is_private = isinstance(file, Artifact) and file.mode is not None
            draft.touch(0o600 if is_private else mode, False)
            with draft.open("wb") as writer:
                await self.copy(download, writer)
            if isinstance(file, Artifact):
                set_attributes(draft, file)
