"""A run's files, for the asyncio client."""

from typing import BinaryIO

from . import _transfers
from ._files import Store
from .options import LocalPath
from .result import Artifact, Listing, Node, Skipped


class AsyncFiles:
    """A run's artifacts or state. Given an `Artifact`, a read must match its hash."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def write(self, path: str, content: str | bytes, *, executable: bool = False) -> Artifact:
        return await self._store.write(path, content, {"executable": "true"} if executable else {})

    async def read(self, path: str | Artifact) -> bytes:
        return await self._store.read(path)

    async def upload(self, source: LocalPath | BinaryIO, path: str | None = None) -> Artifact:
        """Stores a local file or folder as it is, by default under its own name.

        A folder's answer has the sum of its files' bytes, and one hash of their paths and hashes.
        """
        return await _transfers.upload(self._store, source, path)

    async def download(
        self, path: str | Artifact | Node, target: LocalPath | BinaryIO | None = None
    ) -> list[Skipped]:
        """Saves a file or a folder, by default here under its own name. Returns what it left out.

        A file is replaced only once all of it has arrived.
        """
        return await _transfers.download(self._store, path, target)

    async def delete(self, path: str | Artifact | Node) -> None:
        """Removes a file, a link, or a folder with all that is in it."""
        await _transfers.delete(self._store, path)

    async def listing(self) -> Listing:
        """The files, and also the folders and symlinks."""
        return await self._store.listing()

    async def list(self) -> list[Artifact]:
        return (await self._store.listing()).artifacts
