"""A run's artifacts or state. A transfer holds one piece in memory, and is checked by its hash."""

import hashlib
import io
import os
import stat
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from ._http import PIECE_BYTES
from ._programs import fresh_name
from ._service import Service, read_object, refusal
from ._wire import is_artifact_path
from .errors import ProtocolError, RequestRefused
from .options import LocalPath
from .result import Artifact


def path_of(file: str | Artifact) -> str:
    return file.path if isinstance(file, Artifact) else file


class Store:
    def __init__(self, service: Service, route: str) -> None:
        self._service, self._route = service, route

    def _route_of(self, file: str | Artifact) -> str:
        if not is_artifact_path(path_of(file)):
            rule = "must be relative, without `.`, `..`, a doubled slash or a control character"
            raise RequestRefused("invalid_request", f"path: {rule}", "path")
        return f"{self._route}/{quote(path_of(file))}"

    async def list(self) -> list[Artifact]:
        listed = await self._service.call("GET", self._route)
        return [Artifact.from_json(entry) for entry in listed["artifacts"]]

    async def delete(self, file: str | Artifact) -> None:
        await self._service.call("DELETE", self._route_of(file))

    async def write(self, path: str, content: str | bytes, executable: bool) -> Artifact:
        data = content.encode() if isinstance(content, str) else content
        return await self._put(path, io.BytesIO(data), len(data), executable)

    async def upload(self, source: LocalPath | BinaryIO, path: str | None) -> Artifact:
        if not isinstance(source, str | os.PathLike):
            return await self._put(path or "", source, None, False)
        with open(source, "rb") as file:
            found = os.fstat(file.fileno())
            # A pipe has no length, and a file of /proc claims to be empty.
            length = found.st_size or None
            executable = bool(found.st_mode & stat.S_IXUSR)
            return await self._put(path or Path(source).name, file, length, executable)

    async def _put(
        self, path: str, file: BinaryIO, length: int | None, executable: bool
    ) -> Artifact:
        sent, left = hashlib.sha256(), length

        async def next_piece() -> bytes:
            nonlocal left
            most = PIECE_BYTES if left is None else min(left, PIECE_BYTES)
            piece = await self._service.waiter.call(partial(file.read, most))
            if left and not piece:
                raise OSError(f"the source of {path} shrank while it was read")
            left = None if left is None else left - len(piece)
            sent.update(piece)
            return piece

        route = self._route_of(path) + "?executable=true" * executable
        headers = {} if length is None else {"Content-Length": str(length)}
        stored = Artifact.from_json(await self._service.call("PUT", route, headers, next_piece))
        if stored.hash != f"sha256:{sent.hexdigest()}":
            raise ProtocolError(f"{path} was stored with another hash than what was sent")
        return stored

    async def read(self, file: str | Artifact) -> bytes:
        content = io.BytesIO()
        await self._get(file, content)
        return content.getvalue()

    async def download(self, file: str | Artifact, target: LocalPath | BinaryIO | None) -> None:
        if target is not None and not isinstance(target, str | os.PathLike):
            return await self._get(file, target)
        name = Path(path_of(file)).name
        place = Path("." if target is None else target)
        if place.is_dir() or (isinstance(target, str) and target.endswith("/")):
            place /= name
        if place.exists() and not place.is_file():  # a rename would replace /dev/null with a file
            with place.open("wb") as device:
                return await self._get(file, device)
        draft = place.with_name(fresh_name(".part"))
        place.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch(0o777 if isinstance(file, Artifact) and file.executable else 0o666, False)
        except OSError as error:  # the draft's name would mean nothing to the caller
            raise OSError(error.errno, error.strerror, str(place)) from None
        try:
            with draft.open("wb") as writer:
                await self._get(file, writer)
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)

    async def _get(self, file: str | Artifact, writer: BinaryIO) -> None:
        with closing(await self._service.send("GET", self._route_of(file))) as exchange:
            await exchange.read_head()
            if exchange.status != 200:
                raise refusal(await read_object(exchange), exchange.status)
            received = hashlib.sha256()
            while piece := await exchange.piece():
                received.update(piece)
                await self._service.waiter.call(partial(writer.write, piece))
        stated = exchange.headers.get("etag", "").strip('"')
        expected = file.hash if isinstance(file, Artifact) else stated
        if expected.startswith("sha256:") and expected != f"sha256:{received.hexdigest()}":
            raise ProtocolError(f"{path_of(file)} does not have the expected hash")
