"""A live sandbox's files. Each call is a command there, with the sandbox's own rights and view."""

import errno
import hashlib
import io
import os
import posixpath
import stat
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from . import _tar
from ._command import Command
from ._folders import drafting, set_attributes
from ._http import PIECE_BYTES
from ._names import wire_text
from ._place import Place
from ._service import parse_object
from ._transfers import report
from ._wire import INLINE_MAX_BYTES, TOOL, Json, as_bytes, digest, fresh_name, inline_stdin
from .errors import EvidenceError, OperationFailed, ProtocolError
from .live import FileInfo
from .options import LocalPath
from .result import Result, Skipped


def tool_command(place: Place, words: Iterable[str], **more: object) -> Command:
    request: Json = {"id": fresh_name("io"), "argv": [TOOL, *words], "piped": True, **more}
    return Command(place, request["id"], request)


async def succeeded(command: Command, subject: str) -> Result:
    """The tool exits with an errno, which makes the OSError that the same call would give here."""
    result = await command.result(True)
    if (code := result.exit_code or 0) in errno.errorcode:
        raise OSError(code, os.strerror(code), subject)
    if result.exit_code != 0:
        raise OperationFailed(str(result), result)
    return result


def _check_fed(result: Result, sent: str) -> None:
    if result.raw["stdinHash"] != sent:
        raise EvidenceError("content", "stdinHash", "is not the hash of what was sent")


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, PIECE_BYTES), b"")


def _writing(path: LocalPath, mode: int | None) -> list[str]:
    return ["write", wire_text(path), *([] if mode is None else [f"{mode:o}"])]


class BoxFiles:
    def __init__(self, place: Place) -> None:
        self._place, self._waiter = place, place.service.waiter

    async def _receive(self, writer: BinaryIO, verb: str, path: LocalPath, *more: str) -> None:
        command = tool_command(self._place, [verb, wire_text(path), *more])
        try:
            while piece := await command.next_piece():
                if piece[0] == "stdout" and isinstance(writer, io.BytesIO):
                    writer.write(piece[1])
                elif piece[0] == "stdout":
                    await self._waiter.call(partial(writer.write, piece[1]))
        except BaseException:
            await command.abandon()
            raise
        await succeeded(command, os.fspath(path))

    async def _ask(self, verb: str, path: LocalPath, *more: str) -> bytes:
        answer = io.BytesIO()
        await self._receive(answer, verb, path, *more)
        return answer.getvalue()

    async def _send(self, pieces: Iterator[bytes], words: list[str], path: LocalPath) -> None:
        command, sent = tool_command(self._place, words, openStdin=True), hashlib.sha256()

        async def next_piece() -> bytes:
            sent.update(piece := await self._waiter.call(lambda: next(pieces, b"")))
            return piece

        try:
            await command.start()
            await command.feed(next_piece)
            result = await succeeded(command, os.fspath(path))
        except BaseException:
            await command.abandon()
            raise
        _check_fed(result, f"sha256:{sent.hexdigest()}")

    async def _infos(self, verb: str, path: LocalPath, *more: str) -> list[FileInfo]:
        lines = (await self._ask(verb, path, *more)).splitlines()
        try:
            return [FileInfo.from_json(parse_object(line, 200)) for line in lines]
        except (KeyError, TypeError, ValueError, AttributeError):
            raise ProtocolError("an entry of the listing is malformed") from None

    async def read(self, path: LocalPath) -> bytes:
        return await self._ask("read", path)

    async def write(self, path: LocalPath, content: str | bytes, mode: int | None) -> None:
        if len(data := as_bytes(content)) > INLINE_MAX_BYTES:
            return await self._send(_pieces(io.BytesIO(data)), _writing(path, mode), path)
        command = tool_command(self._place, _writing(path, mode), **inline_stdin(bytes(data)))
        _check_fed(await succeeded(command, os.fspath(path)), digest(data))

    async def stat(self, path: LocalPath) -> FileInfo:
        return (await self._infos("stat", path))[0]

    async def exists(self, path: LocalPath) -> bool:
        try:
            await self._ask("stat", path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    async def mkdir(self, path: LocalPath, exist_ok: bool) -> None:
        try:
            await self._ask("mkdir", path)
        except FileExistsError:
            if not (exist_ok and await self._is_folder(path)):
                raise

    async def _is_folder(self, path: LocalPath) -> bool:
        """Or a link to one."""
        return await self.exists(posixpath.join(path, "."))

    async def remove(self, path: LocalPath) -> None:
        await self._ask("remove", path)

    async def move(self, source: LocalPath, target: LocalPath) -> None:
        await self._ask("move", source, wire_text(target))

    async def upload(self, source: LocalPath | BinaryIO, path: LocalPath | None) -> list[Skipped]:
        if not isinstance(source, str | os.PathLike):
            if path is None:
                raise TypeError("an open file needs a `path` in the sandbox")
            await self._send(_pieces(source), _writing(path, None), path)
            return []
        name, is_folder = os.path.basename(os.path.abspath(source)), os.path.isdir(source)
        if path is None or os.fspath(path).endswith("/"):
            path = posixpath.join(path or "", name)
        elif not is_folder and await self._is_folder(path):
            path = posixpath.join(path, name)
        skipped: list[Skipped] = []
        if is_folder:
            await self._send(_tar.pack(Path(source), skipped), ["unpack", wire_text(path)], path)
            return report(skipped)
        with open(source, "rb") as file:
            facts = os.fstat(file.fileno())
            mode = facts.st_mode & 0o777 if stat.S_ISREG(facts.st_mode) else None
            await self._send(_pieces(file), _writing(path, mode), path)
        return []

    async def download(self, path: LocalPath, target: LocalPath | BinaryIO | None) -> list[Skipped]:
        if target is not None and not isinstance(target, str | os.PathLike):
            await self._receive(target, "read", path)
            return []
        info, place = await self.stat(path), Path("." if target is None else target)
        name = posixpath.basename(posixpath.normpath(path))  # the caller's word, not the sandbox's
        is_inside = place.is_dir() or (isinstance(target, str) and target.endswith("/"))
        if is_inside and name not in ("", ".", ".."):
            place /= name
        place.parent.mkdir(parents=True, exist_ok=True)
        if info.kind == "folder" or (info.kind == "symlink" and await self._is_folder(path)):
            # Nothing of it is unpacked before all has arrived and verified.
            with tempfile.TemporaryFile(dir=place if place.is_dir() else place.parent) as archive:
                await self._receive(archive, "pack", path)
                merges = is_inside and name in ("", ".", "..")
                return report(await self._waiter.call(partial(_tar.unpack, archive, place, merges)))
        if not is_inside and place.exists() and not place.is_file():  # such as /dev/null
            with place.open("wb") as device:
                await self._receive(device, "read", path)
            return []
        with drafting(place) as draft:
            draft.touch(0o600 if info.kind == "file" else 0o666, False)
            with draft.open("wb") as file:
                await self._receive(file, "read", path)
            if info.kind == "file":
                set_attributes(draft, info)
        return []

    async def list(self, path: LocalPath, depth: int) -> list[FileInfo]:
        return await self._infos("list", path, str(depth))
