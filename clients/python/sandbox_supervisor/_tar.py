"""A folder as a tar, to and from a sandbox. One that comes from there is hostile."""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import IO

from . import _folders
from ._folders import Entry
from ._http import PIECE_BYTES
from ._names import wire_text
from .errors import ProtocolError
from .result import Artifact, Node, Skipped

_SECOND_NS = 10**9


def pack(folder: Path, skipped: list[Skipped]) -> Iterator[bytes]:
    """In pieces that are never empty, and that each hold many small files."""
    held = bytearray()
    for part in _members(folder, skipped):
        held += part
        if len(held) >= PIECE_BYTES:
            yield bytes(held)
            held.clear()
    yield bytes(held) + bytes(2 * tarfile.BLOCKSIZE)


def _members(folder: Path, skipped: list[Skipped]) -> Iterator[bytes]:
    for path, facts in _folders.walk(folder):
        member = tarfile.TarInfo(str(path.relative_to(folder)))
        member.mode = facts.st_mode & 0o777
        member.pax_headers = {"mtime": f"{Decimal(facts.st_mtime_ns) / _SECOND_NS:f}"}
        if stat.S_ISREG(facts.st_mode):
            member.size = facts.st_size
        elif stat.S_ISDIR(facts.st_mode):
            member.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(facts.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        else:
            why = "not uploaded: it is no file, folder or link"
            skipped.append(Skipped(str(path), "not_regular", why))
            continue
        yield member.tobuf(tarfile.PAX_FORMAT)
        if left := member.size:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                while left:
                    if not (piece := file.read(min(left, PIECE_BYTES))):
                        raise OSError(f"{path} shrank while it was read")
                    left -= len(piece)
                    yield piece
            yield bytes(-member.size % tarfile.BLOCKSIZE)


def unpack(archive: IO[bytes], root: Path, root_is_given: bool) -> list[Skipped]:
    """Unless the caller named it as a folder, a link at `root` gives way."""
    archive.seek(0)
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            return _unpack(tar, root, root_is_given)
    except (tarfile.TarError, KeyError, ArithmeticError, ValueError, RecursionError) as error:
        raise ProtocolError(f"the folder came as a malformed tar: {error}") from None


def _unpack(tar: tarfile.TarFile, root: Path, root_is_given: bool) -> list[Skipped]:
    members: dict[Path, tarfile.TarInfo] = {}
    entries: dict[Path, Entry] = {}
    unfit: list[Skipped] = []
    for member in tar:
        steps = PurePosixPath(member.name)
        if steps.is_absolute() or ".." in steps.parts:
            raise ProtocolError(f"{member.name!r} is not a relative, normal path")
        if not steps.parts:
            continue
        members[name := Path(steps)] = member
        time = Decimal(member.pax_headers.get("mtime", member.mtime))
        attributes = member.mode, int(time * _SECOND_NS)
        if member.isdir():
            entries[name] = Node(member.name, "folder", None, *attributes)
        elif member.issym():
            entries[name] = Node(member.name, "symlink", wire_text(member.linkname), *attributes)
        elif member.islnk() or (member.isreg() and not member.issparse()):
            entries[name] = Artifact(member.name, member.size, "", False, *attributes)
        else:
            why = "not saved: it is no file, folder or link"
            unfit.append(Skipped(str(root / name), "not_regular", why))
    if not root_is_given:
        _folders.make_folders(root.parent, [Path(root.name)])
    files, nodes, skipped = _folders.make_room(root, entries)
    for name, entry in files.items():
        with _folders.drafting(root / name) as draft:
            draft.touch(0o600, False)
            if (content := tar.extractfile(members[name])) is None:
                raise ProtocolError(f"{entry.path!r} is a hard link to what is no file")
            with content, draft.open("wb") as file:
                shutil.copyfileobj(content, file)
            _folders.set_attributes(draft, entry)
    _folders.finish_nodes(root, nodes)
    return unfit + skipped
