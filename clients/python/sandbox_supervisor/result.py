"""What an operation gives back."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ._wire import Json, decode

Status = Literal["ok", "denied", "cancelled", "timeout", "error"]
CancelState = Literal["cancelled", "finished", "unknown"]

_SHOWN_CHARACTERS = 2000
# Controls but tab and newline, and the marks that break or reorder a line.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def _harmless(text: str) -> str:
    return _STEERING.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _shown(stream: str, text: str) -> list[str]:
    """Indented, so that a program cannot pass its own line off as a hint."""
    if not text:
        return []
    lines = re.split(r"\r?\n", text[-_SHOWN_CHARACTERS:])
    title = f"{stream} (its end):" if len(text) > _SHOWN_CHARACTERS else f"{stream}:"
    return [title, *(f"  {line}" for line in (lines if lines[-1] else lines[:-1]))]


@dataclass(frozen=True)
class Artifact:
    """A stored file."""

    path: str
    bytes: int
    hash: str
    executable: bool

    @classmethod
    def from_json(cls, entry: Json) -> Self:
        return cls(entry["path"], entry["bytes"], entry["hash"], entry["executable"])


@dataclass(frozen=True)
class Hint:
    """What stopped a program, and what to change. A `guess` is read from the program's output."""

    text: str
    guess: bool

    def __str__(self) -> str:
        return f"{'guess' if self.guess else 'hint'}: {self.text}"


@dataclass(frozen=True)
class Chunk:
    """A piece of output, provisional until the result verifies. It may end within a line."""

    stream: Literal["stdout", "stderr"]
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@dataclass(frozen=True)
class Result:
    """One operation's result. `raw` is the whole envelope: keep that as evidence."""

    id: str
    status: Status
    reason: str | None
    message: str | None
    exit_code: int | None
    signal: int | None
    duration_ms: int | None
    limits_hit: list[str]
    artifacts: list[Artifact]
    hints: list[Hint]
    # Both are empty if the stream was delivered another way.
    stdout_data: bytes
    stderr_data: bytes
    usage: dict[str, Any] = field(repr=False)
    payload: dict[str, Any] = field(repr=False)
    raw: dict[str, Any] = field(repr=False)

    @classmethod
    def from_json(cls, raw: Json, hints: list[Hint]) -> Self:
        return cls(
            id=raw["id"],
            status=raw["status"],
            reason=raw["reason"],
            message=raw["message"],
            exit_code=raw["exitCode"],
            signal=raw["signal"],
            duration_ms=raw["durationMs"],
            limits_hit=raw["limitsHit"],
            artifacts=[Artifact.from_json(entry) for entry in raw["artifacts"]],
            hints=hints,
            stdout_data=decode(raw["stdout"] or "", raw["stdoutEncoding"]) or b"",
            stderr_data=decode(raw["stderr"] or "", raw["stderrEncoding"]) or b"",
            usage=raw["usage"] or {},
            payload=raw["payload"] or {},
            raw=raw,
        )

    @property
    def stdout(self) -> str:
        """`stdout_data` as text, with U+FFFD for what is not UTF-8."""
        return self.stdout_data.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """`stderr_data` as text, with U+FFFD for what is not UTF-8."""
        return self.stderr_data.decode(errors="replace")

    def __str__(self) -> str:
        """How it ended, a line for each hint, and the end of each stream. Safe for a terminal."""
        ending: str = self.status
        if self.reason not in (None, self.status):
            ending += f" ({self.reason})"
        elif self.status == "ok" and self.exit_code is not None:
            ending = f"exit code {self.exit_code}"
        elif self.status == "ok" and self.signal is not None:
            ending = f"killed by signal {self.signal}"
        first = f"{ending}: {self.message}" if self.message else ending
        output = _shown("stdout", self.stdout) + _shown("stderr", self.stderr)
        return _harmless("\n".join([first, *map(str, self.hints), *output]))


@dataclass(frozen=True)
class Progress:
    """Where one operation stands. `result` is of any status, once it has finished."""

    state: Literal["queued", "running", "finished"]
    result: Result | None
