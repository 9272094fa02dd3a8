"""Folders on the caller's machine. No link in one is followed, and none is made that leaves it."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from pathlib import Path, PurePosixPath

from ._names import unescape_name
from ._wire import fresh_name, is_artifact_path
from .errors import ProtocolError
from .live import FileInfo
from .result import Artifact, Node, Skipped

Entry = Artifact | Node
_DRAFT = ".part"


def walk(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """All that is in it, each folder before its content."""
    found, unread = [], [folder]
    while unread:
        for path in sorted(unread.pop().iterdir()):
            found.append((path, facts := path.lstat()))
            if stat.S_ISDIR(facts.st_mode):
                unread.append(path)
    return found


def local_name(path: str) -> Path:
    if not is_artifact_path(path):
        raise ProtocolError(f"{path!r} is not a relative, normal path")
    return Path(os.fsdecode(unescape_name(path)))


def stays_inside(link: PurePosixPath | Path, target: str) -> bool:
    """A `..` after a name is refused too, because that name may be a link itself."""
    names = PurePosixPath(target).parts
    rest = list(dropwhile("..".__eq__, names))
    is_relative = target != "" and not target.startswith("/")
    return is_relative and ".." not in rest and len(names) - len(rest) < len(link.parts)


def is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def is_taken(root: Path, name: Path, by_folder: bool) -> bool:
    """Whether saving an entry at `name` would replace something."""
    for step in (*reversed(name.parents[:-1]), name):
        if not is_folder(root / step):
            return os.path.lexists(root / step)
    return not by_folder


def make_folders(root: Path, names: Iterable[Path]) -> None:
    """A file or a link that is in the way gives way, as it would to a file."""
    root.mkdir(parents=True, exist_ok=True)
    steps = {step for name in names for step in (name, *name.parents)} - {Path()}
    for step in sorted(steps):
        if not is_folder(place := root / step):
            place.unlink(missing_ok=True)
            place.mkdir()
        elif not os.access(place, os.W_OK | os.X_OK):  # an earlier download made it read-only
            place.chmod(place.stat().st_mode | stat.S_IRWXU)


def leads_out(place: Path, link: Node) -> Skipped:
    why = f"not saved: a link to {link.target!r} may lead out of the folder"
    return Skipped(str(place), "symlink", why)


def make_room(
    root: Path, entries: dict[Path, Entry]
) -> tuple[dict[Path, Artifact], dict[Path, Node], list[Skipped]]:
    """Makes the folders. Returns the files to save, the nodes to finish, and what is left out."""
    files: dict[Path, Artifact] = {}
    skipped: list[Skipped] = []
    nodes = {
        name: entry
        for name, entry in entries.items()
        if isinstance(entry, Node) and entry.kind == "folder"
    }
    make_folders(root, [*nodes, *(name.parent for name in entries)])
    for name, entry in entries.items():
        if name in nodes:
            continue
        if is_folder(root / name):
            why = "not saved: a folder has its name"
            skipped.append(Skipped(str(root / name), "conflict", why))
        elif isinstance(entry, Artifact):
            files[name] = entry
        elif stays_inside(name, entry.target or ""):
            nodes[name] = entry
        else:
            skipped.append(leads_out(root / name, entry))
    return files, nodes, skipped


def set_attributes(place: Path, entry: Entry | FileInfo) -> None:
    if entry.mode is not None and not place.is_symlink():
        place.chmod(entry.mode & 0o777)
    if entry.modified_ns is not None:
        os.utime(place, ns=(entry.modified_ns, entry.modified_ns), follow_symlinks=False)


def _is_about_a_draft(error: OSError) -> bool:
    return error.filename is None or _DRAFT in f"{error.filename} {error.filename2}"


@contextmanager
def drafting(place: Path) -> Iterator[Path]:
    """A name beside `place`. What is made there replaces `place` only if all goes well."""
    draft = place.with_name(fresh_name(_DRAFT))
    try:
        yield draft
        draft.replace(place)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        # The draft's name would mean nothing.
        if isinstance(error, OSError) and error.errno and _is_about_a_draft(error):
            raise OSError(error.errno, error.strerror, str(place)) from None
        raise


def finish_nodes(root: Path, nodes: dict[Path, Node]) -> None:
    """Links come after all files, and a folder's time after all that would change it."""
    for name, node in nodes.items():
        if node.kind == "symlink":
            with drafting(root / name) as draft:
                os.symlink(unescape_name(node.target or ""), draft)
                set_attributes(draft, node)
    for name in sorted(nodes, reverse=True):
        if nodes[name].kind == "folder":
            set_attributes(root / name, nodes[name])
