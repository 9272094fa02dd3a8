"""A live sandbox, for the blocking client. Threads may share one, and its jobs."""

import builtins
import socket
from collections.abc import Iterator
from typing import Any, BinaryIO, Self, Unpack

from . import _relay
from ._box import Box
from ._box_files import BoxFiles
from ._command import Command
from ._waiting import Waiter, finish
from ._wire import as_bytes
from .live import FileInfo, PythonResult, Snapshot
from .options import Argv, CommandOptions, LocalPath, OpenOptions
from .result import Chunk, Result, Skipped
from .sync_files import Files


class SandboxFiles:
    """Any path that the sandbox sees. A failure is the `OSError` that its own code would get."""

    def __init__(self, files: BoxFiles) -> None:
        self._files = files

    def read(self, path: LocalPath) -> bytes:
        return finish(self._files.read(path))

    def write(self, path: LocalPath, content: str | bytes, *, mode: int | None = None) -> None:
        """Makes its folders too."""
        finish(self._files.write(path, content, mode))

    def list(self, path: LocalPath = ".", *, depth: int = 1) -> builtins.list[FileInfo]:
        return finish(self._files.list(path, depth))

    def stat(self, path: LocalPath) -> FileInfo:
        return finish(self._files.stat(path))

    def exists(self, path: LocalPath) -> bool:
        return finish(self._files.exists(path))

    def mkdir(self, path: LocalPath, *, exist_ok: bool = True) -> None:
        """With its parents."""
        finish(self._files.mkdir(path, exist_ok))

    def remove(self, path: LocalPath) -> None:
        """A file, a link, or a folder with all that is in it."""
        finish(self._files.remove(path))

    def move(self, source: LocalPath, target: LocalPath) -> None:
        finish(self._files.move(source, target))

    def upload(
        self, source: LocalPath | BinaryIO, path: LocalPath | None = None
    ) -> builtins.list[Skipped]:
        """Copies a local file or folder to `path`, by default to its own name in the home."""
        return finish(self._files.upload(source, path))

    def download(
        self, path: LocalPath, target: LocalPath | BinaryIO | None = None
    ) -> builtins.list[Skipped]:
        """Saves a file or a folder as `cp -r` would, by default here. Returns what it left out."""
        return finish(self._files.download(path, target))


class Job:
    """A command that runs while you go on. Iterate for its output, which a break does not lose."""

    def __init__(self, command: Command, waiter: Waiter) -> None:
        self._command, self._waiter = command, waiter
        self.id, self.pid = command.id, command.pid

    def __iter__(self) -> Iterator[Chunk]:
        while chunk := finish(self._command.next_chunk()):
            yield chunk

    def read(self, timeout: float | None = None) -> Chunk | None:
        """The next output, or None at the end. After `timeout` seconds it raises TimeoutError."""
        return finish(self._waiter.within(timeout, self._command.next_chunk()))

    def wait(self, timeout: float | None = None, *, check: bool = True) -> Result:
        """Its result, with all its output. After a TimeoutError it runs on."""
        return finish(self._waiter.within(timeout, self._command.result(check)))

    def write(self, data: str | bytes) -> None:
        finish(self._command.write(bytes(as_bytes(data))))

    def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        finish(self._command.feed(b""))

    def resize(self, rows: int, columns: int) -> None:
        finish(self._command.control(resize={"rows": rows, "columns": columns}))

    def signal(self, number: int) -> None:
        finish(self._command.control(signal=number))

    def cancel(self) -> None:
        """Kills it and all that it started."""
        finish(self._command.control(cancel=True))


class Sandbox:
    """Takes many commands, side by side. See `CommandOptions`.

    A status but `ok` raises its own `OperationError`, unless `check` is false. An exit code never
    raises. An interrupt cancels the command.
    """

    def __init__(self, box: Box) -> None:
        self._box = box
        self.id, self.run_id = box.id, box.run.name
        self.files = SandboxFiles(box.files)

    @property
    def opening(self) -> Result:
        """The signed read-back of what confines it."""
        return Result.from_json(self._box.place.opening, [])

    @property
    def outputs(self) -> Files:
        """Its run's store, which has what was in /workspace/output once it has ended."""
        return Files(self._box.run.artifacts)

    def run(self, argv: Argv, *, check: bool = True, **options: Unpack[CommandOptions]) -> Result:
        return finish(self._box.execute(argv, options, check))

    def shell(
        self,
        script: str,
        *,
        session: str = "main",
        check: bool = True,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs it in a bash that lasts. With `cwd` or `env`, it runs in a subshell of that."""
        return finish(self._box.shell(script, session, options, check))

    def python(
        self,
        code: str,
        *,
        context: str = "main",
        interpreter: LocalPath | None = None,
        venv: LocalPath | None = None,
        timeout: float | None = 600,
        check: bool = True,
    ) -> PythonResult:
        """Runs it in a Python that lasts, one for each context and interpreter."""
        return finish(
            self._box.python(code, context, interpreter, venv, {"timeout": timeout}, check)
        )

    def interrupt(self, context: str = "main") -> None:
        """Raises KeyboardInterrupt in the code that this object's `python` is running there."""
        finish(self._box.interrupt(context))

    def start(
        self,
        argv: Argv,
        *,
        terminal: bool | tuple[int, int] | None = None,
        **options: Unpack[CommandOptions],
    ) -> Job:
        """`terminal` is rows and columns. Its input stays open, unless `stdin` is given."""
        command = finish(self._box.start(argv, terminal, options))
        return Job(command, self._box.run.service.waiter)

    def job(self, id: str) -> Job:
        """The command that has this id, whoever started it, with its output from the start."""
        command = finish(self._box.job(id))
        return Job(command, self._box.run.service.waiter)

    def jobs(self) -> list[str]:
        """The ids of the commands that are running."""
        return finish(self._box.jobs())

    def connect(self, port: int) -> socket.socket:
        """A connection to that port on its loopback."""
        return finish(_relay.connect(self._box.place, port))

    def snapshot(self) -> Snapshot:
        """Its files as of now, for `open(snapshot=…)`. It outlives the sandbox."""
        return finish(self._box.snapshot())

    def fork(self, count: int = 1, **changes: Unpack[OpenOptions]) -> list[Self]:
        """New sandboxes with its files, its state and its options, but not its processes."""
        forks = finish(self._box.fork(count, changes))
        return [type(self)(fork) for fork in forks]

    def receipts(self) -> list[dict[str, Any]]:
        """The signed receipt of each command that has ended, verified and in order."""
        return finish(self._box.receipts())

    def close(self, *, check: bool = True) -> Result:
        """Ends it, and verifies that the result binds every receipt. A repeat gives the same."""
        return finish(self._box.close(check))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        finish(self._box.leave(error))
