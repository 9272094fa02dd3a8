"""A run's files, for the blocking client."""

from typing import BinaryIO

from . import _transfers
from ._files import Store
from ._waiting import finish
from .options import LocalPath
from .result import Artifact, Listing, Node, Skipped


class Files:
    """A run's artifacts or state. Given an `Artifact`, a read must match its hash."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def write(self, path: str, content: str | bytes, *, executable: bool = False) -> Artifact:
        return finish(
            self._store.write(path, content, {"executable": "true"} if executable else {})
        )

    def read(self, path: str | Artifact) -> bytes:
        return finish(self._store.read(path))

    def upload(self, source: LocalPath | BinaryIO, path: str | None = None) -> Artifact:
        """Stores a local file or folder as it is, by default under its own name.

        A folder's answer has the sum of its files' bytes, and one hash of their paths and hashes.
        """
        return finish(_transfers.upload(self._store, source, path))

    def download(
        self, path: str | Artifact | Node, target: LocalPath | BinaryIO | None = None
    ) -> list[Skipped]:
        """Saves a file or a folder, by default here under its own name. Returns what it left out.

        A file is replaced only once all of it has arrived.
        """
        return finish(_transfers.download(self._store, path, target))

    def delete(self, path: str | Artifact | Node) -> None:
        """Removes a file, a link, or a folder with all that is in it."""
        finish(_transfers.delete(self._store, path))

    def listing(self) -> Listing:
        """The files, and also the folders and symlinks."""
        return finish(self._store.listing())

    def list(self) -> list[Artifact]:
        return (finish(self._store.listing())).artifacts
