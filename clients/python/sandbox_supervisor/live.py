"""What live sandboxes, images and snapshots give back."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ._names import local_text
from ._wire import Json
from .result import Result, harmless, shown


@dataclass(frozen=True)
class FileInfo:
    """An entry in a live sandbox. Its names are text as `os.fsdecode` gives it."""

    path: str
    name: str
    kind: Literal["file", "folder", "symlink", "other"]
    bytes: int
    mode: int
    modified_ns: int
    target: str | None

    @classmethod
    def from_json(cls, entry: Json) -> Self:
        names = local_text(entry["path"]), local_text(entry["name"])
        facts = entry["kind"], entry["bytes"], entry["mode"], int(entry["modifiedNs"])
        return cls(*names, *facts, entry.get("target") and local_text(entry["target"]))


@dataclass(frozen=True)
class PythonError:
    """The exception that the code raised. It is a value, and is never raised here."""

    name: str
    message: str
    traceback: str

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name


@dataclass(frozen=True)
class PythonResult(Result):
    """What a piece of code printed, showed and raised. All of it is the code's own word."""

    value: str | None  # the last expression as text, unless that is None
    error: PythonError | None
    images: list[bytes] = field(repr=False)  # PNG
    html: str | None = field(repr=False)
    # All that was shown, by MIME type, the last expression included. Image data is base64.
    displays: list[dict[str, Any]] = field(repr=False)

    def __str__(self) -> str:
        """As a `Result`'s, with the value and the error."""
        error = self.error and (self.error.traceback or str(self.error))
        parts = {"value": self.value or "", "error": error or ""}
        lines = [line for name, text in parts.items() for line in shown(name, text.encode())]
        lines += [f"images: {len(self.images)}"] * bool(self.images)
        return "\n".join([super().__str__(), *map(harmless, lines)])


@dataclass(frozen=True)
class Snapshot:
    """A sandbox's files as of one moment. It lasts until it is removed."""

    id: str
    digest: str
    image: str | None
    profile: str
    bytes: int
    files: int
    created_at: str

    @classmethod
    def from_json(cls, entry: Json) -> Self:
        fields = "id", "digest", "image", "profile", "bytes", "files", "createdAt"
        return cls(*(entry[name] for name in fields))


@dataclass(frozen=True)
class Image:
    """A root that sandboxes can run in. A `shared` one is the operator's, for every org."""

    name: str
    digest: str
    content_digest: str
    shared: bool
    layers: int
    bytes: int
    created_at: str

    @classmethod
    def from_json(cls, entry: Json) -> Self:
        fields = "name", "digest", "contentDigest", "shared", "layers", "bytes", "createdAt"
        return cls(*(entry[name] for name in fields))


def id_of(snapshot: str | Snapshot) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot
