"""Uploads and downloads: a file, a folder as it is, or a result's outputs."""

import os
import stat
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO

from . import _folders
from ._files import Store, path_of
from ._folders import Entry, local_name
from ._names import escape_name
from ._wire import Json, json_digest, partial_folder
from .errors import RequestRefused, SkippedWarning
from .options import LocalPath
from .result import Artifact, Listing, Node, Result, Skipped

WHOLE_STORE = "."


def _attributes(facts: os.stat_result) -> Json:
    return {"mode": facts.st_mode & 0o777, "modifiedNs": facts.st_mtime_ns}


def report(skipped: list[Skipped]) -> list[Skipped]:
    for entry in skipped:
        warnings.warn(f"{entry.path!r}: {entry.message}", SkippedWarning, stacklevel=2)
    return skipped


async def upload(store: Store, source: LocalPath | BinaryIO, path: str | None) -> Artifact:
    if not isinstance(source, str | os.PathLike):
        return await store.put_file(path or "", source, None, {})
    path = path or escape_name(os.fsencode(os.path.basename(os.path.abspath(source))))
    if os.path.isdir(source):
        return await _upload_folder(store, Path(source), path)
    return await _upload_file(store, source, path, 0)


async def _upload_file(store: Store, source: LocalPath, path: str, flags: int) -> Artifact:
    with open(source, "rb", opener=lambda name, usual: os.open(name, usual | flags)) as file:
        facts = os.fstat(file.fileno())
        query = _attributes(facts) if stat.S_ISREG(facts.st_mode) else {}
        # A pipe has no length, and a file of /proc claims to be empty.
        return await store.put_file(path, file, facts.st_size or None, query)


async def _upload_folder(store: Store, folder: Path, path: str) -> Artifact:
    prefix, waiter = "" if path == WHOLE_STORE else f"{path}/", store.service.waiter
    files: list[Artifact] = []
    skipped: list[Skipped] = []
    folders = [(path, folder.stat())] if prefix else []

    async def send(found: tuple[Path, os.stat_result]) -> None:
        source, facts = found
        name = prefix + escape_name(bytes(source.relative_to(folder)))
        if stat.S_ISREG(facts.st_mode):
            files.append(await _upload_file(store, source, name, os.O_NOFOLLOW))
        elif stat.S_ISLNK(facts.st_mode):
            query = {"kind": "symlink", "modifiedNs": facts.st_mtime_ns}
            await store.put(name, query, os.readlink(bytes(source)))
        elif stat.S_ISDIR(facts.st_mode):
            folders.append((name, facts))
        else:
            why = "not uploaded: it is no file, folder or link"
            skipped.append(Skipped(str(source), "not_regular", why))

    async def send_folder(found: tuple[str, os.stat_result]) -> None:
        await store.put(found[0], {"kind": "folder", **_attributes(found[1])}, b"")

    await waiter.each(send, await waiter.call(partial(_folders.walk, folder)))
    # The deepest first: in a state, making an entry changes the time of its folder.
    for depth in sorted({name.count("/") for name, _ in folders}, reverse=True):
        await waiter.each(send_folder, [one for one in folders if one[0].count("/") == depth])
    report(skipped)
    hashes = json_digest({file.path: file.hash for file in files})
    return Artifact(path, sum(file.bytes for file in files), hashes, False)


async def delete(store: Store, file: str | Entry) -> None:
    """Of artifacts, the service deletes one entry at a time. A state's folder goes as a whole."""
    store.route_of(file)
    if not store.is_state and not (isinstance(file, Artifact) and file.run):
        listing = await store.listing(path_of(file))
        if paths := [one.path for one in listing.artifacts] + [one.path for one in listing.nodes]:
            return await store.service.waiter.each(store.delete, paths)
    await store.delete(file)


async def download(
    store: Store, file: str | Entry, target: LocalPath | BinaryIO | None
) -> list[Skipped]:
    path = path_of(file)
    wanted = file if isinstance(file, Artifact) else path
    if target is not None and not isinstance(target, str | os.PathLike):
        with closing(await store.open(wanted)) as found:
            await store.copy(found, target)
        return []
    place = Path("." if target is None else target)
    if path == WHOLE_STORE:
        return await _download_folder(store, await store.listing(), "", place)
    store.route_of(path)
    if is_inside := place.is_dir() or (isinstance(target, str) and target.endswith("/")):
        place /= local_name(path).name
    # A rename would replace /dev/null with a file. Only a link that the caller named is followed.
    is_device = place.exists() and not (place.is_file() or place.is_dir())
    is_device &= not (is_inside and place.is_symlink())
    # A name says nothing of a mode or a time.
    listing = None if is_device or isinstance(file, Artifact) else await store.listing(path)
    listed = (one for one in (listing.artifacts if listing else ()) if one.path == path)
    try:
        found = await store.open(wanted)
    except RequestRefused as error:
        if is_device or error.code not in ("not_found", "invalid_request"):
            raise
        listing = listing or await store.listing(path)
        if not any(f"{one.path}/".startswith(f"{path}/") for one in _entries(listing)):
            raise
        link = next((one for one in listing.nodes if one.path == path and one.target), None)
        if link is None:
            return await _download_folder(store, listing, path, place)
        if is_inside:
            return report(await _save(store, place.parent, {Path(place.name): link}))
        return report([_folders.leads_out(place, link)])  # as the target itself, any link leaves it
    with closing(found):
        if is_device:
            with place.open("wb") as device:
                await store.copy(found, device)
        else:
            place.parent.mkdir(parents=True, exist_ok=True)
            await store.save(found, place, next(listed, wanted))
    return []


def _entries(of: Listing | Result) -> list[Entry]:
    return [*of.artifacts, *of.nodes]


async def _download_folder(store: Store, listing: Listing, path: str, place: Path) -> list[Skipped]:
    prefix = path and f"{path}/"
    entries = {
        local_name(entry.path.removeprefix(prefix)): entry
        for entry in _entries(listing)
        if entry.path.startswith(prefix)
    }
    unlisted = [one for one in listing.skipped if one.path.startswith(prefix) or not one.path]
    itself = next((node for node in listing.nodes if node.path == path), None)
    if path:  # an earlier download may have left a link of this name
        _folders.make_folders(place.parent, [Path(place.name)])
    if itself:
        entries[Path()] = itself
    return report(unlisted + await _save(store, place, entries))


async def download_outputs(store: Store, result: Result, root: Path) -> list[Skipped]:
    folder, every = partial_folder(result.id), _entries(result)
    partials = [entry for entry in every if entry.path.startswith(f"{folder}/")]
    whole = [entry for entry in every if not f"{entry.path}/".startswith(f"{folder}/")]
    skipped = await _save(store, root, {local_name(entry.path): entry for entry in whole})
    entries: dict[Path, Entry] = {}
    for entry in partials:
        name = local_name(entry.path.removeprefix(f"{folder}/"))
        is_folder = isinstance(entry, Node) and entry.kind == "folder"
        if _folders.is_taken(root, name, is_folder):
            entries[local_name(entry.path)] = entry
            why = f"what is there was kept, and the partial output is under {folder}"
            skipped.append(Skipped(str(root / name), "conflict", why))
        elif not _folders.is_folder(root / name):
            entries[name] = entry
    return report(skipped + await _save(store, root, entries))


async def _save(store: Store, root: Path, entries: dict[Path, Entry]) -> list[Skipped]:
    """Saves each entry at its name under `root`, and returns those that it left out."""
    waiter = store.service.waiter
    files, nodes, skipped = await waiter.call(partial(_folders.make_room, root, entries))

    async def fetch(name: Path) -> None:
        with closing(await store.open(files[name])) as found:
            await store.save(found, root / name, files[name])

    await waiter.each(fetch, list(files))
    await waiter.call(partial(_folders.finish_nodes, root, nodes))
    return skipped
