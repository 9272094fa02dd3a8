"""A live sandbox, for the asyncio client. Tasks may share one, and its jobs."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Coroutine, Generator
from typing import Any, BinaryIO, Self, Unpack

from . import _relay
from ._box import Box
from ._box_files import BoxFiles
from ._command import Command
from ._waiting import Waiter
from ._wire import as_bytes
from .aio_files import AsyncFiles
from .live import FileInfo, PythonResult, Snapshot
from .options import Argv, CommandOptions, LocalPath, OpenOptions
from .result import Chunk, Result, Skipped


class AsyncSandboxFiles:
    """Any path that the sandbox sees. A failure is the `OSError` that its own code would get."""

    def __init__(self, files: BoxFiles) -> None:
        self._files = files

    async def read(self, path: LocalPath) -> bytes:
        return await self._files.read(path)

    async def write(
        self, path: LocalPath, content: str | bytes, *, mode: int | None = None
    ) -> None:
        """Makes its folders too."""
        await self._files.write(path, content, mode)

    async def list(self, path: LocalPath = ".", *, depth: int = 1) -> builtins.list[FileInfo]:
        return await self._files.list(path, depth)

    async def stat(self, path: LocalPath) -> FileInfo:
        return await self._files.stat(path)

    async def exists(self, path: LocalPath) -> bool:
        return await self._files.exists(path)

    async def mkdir(self, path: LocalPath, *, exist_ok: bool = True) -> None:
        """With its parents."""
        await self._files.mkdir(path, exist_ok)

    async def remove(self, path: LocalPath) -> None:
        """A file, a link, or a folder with all that is in it."""
        await self._files.remove(path)

    async def move(self, source: LocalPath, target: LocalPath) -> None:
        await self._files.move(source, target)

    async def upload(
        self, source: LocalPath | BinaryIO, path: LocalPath | None = None
    ) -> builtins.list[Skipped]:
        """Copies a local file or folder to `path`, by default to its own name in the home."""
        return await self._files.upload(source, path)

    async def download(
        self, path: LocalPath, target: LocalPath | BinaryIO | None = None
    ) -> builtins.list[Skipped]:
        """Saves a file or a folder as `cp -r` would, by default here. Returns what it left out."""
        return await self._files.download(path, target)


class AsyncJob:
    """A command that runs while you go on. Iterate for its output, which a break does not lose."""

    def __init__(self, command: Command, waiter: Waiter) -> None:
        self._command, self._waiter = command, waiter
        self.id, self.pid = command.id, command.pid

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while chunk := await self._command.next_chunk():
            yield chunk

    async def read(self, timeout: float | None = None) -> Chunk | None:
        """The next output, or None at the end. After `timeout` seconds it raises TimeoutError."""
        return await self._waiter.within(timeout, self._command.next_chunk())

    async def wait(self, timeout: float | None = None, *, check: bool = True) -> Result:
        """Its result, with all its output. After a TimeoutError it runs on."""
        return await self._waiter.within(timeout, self._command.result(check))

    async def write(self, data: str | bytes) -> None:
        await self._command.write(bytes(as_bytes(data)))

    async def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        await self._command.feed(b"")

    async def resize(self, rows: int, columns: int) -> None:
        await self._command.control(resize={"rows": rows, "columns": columns})

    async def signal(self, number: int) -> None:
        await self._command.control(signal=number)

    async def cancel(self) -> None:
        """Kills it and all that it started."""
        await self._command.control(cancel=True)


class AsyncSandbox:
    """Takes many commands, side by side. See `CommandOptions`.

    A status but `ok` raises its own `OperationError`, unless `check` is false. An exit code never
    raises. Cancelling the task cancels the command.
    """

    def __init__(self, box: Box) -> None:
        self._box = box
        self.id, self.run_id = box.id, box.run.name
        self.files = AsyncSandboxFiles(box.files)

    @property
    def opening(self) -> Result:
        """The signed read-back of what confines it."""
        return Result.from_json(self._box.place.opening, [])

    @property
    def outputs(self) -> AsyncFiles:
        """Its run's store, which has what was in /workspace/output once it has ended."""
        return AsyncFiles(self._box.run.artifacts)

    async def run(
        self, argv: Argv, *, check: bool = True, **options: Unpack[CommandOptions]
    ) -> Result:
        return await self._box.execute(argv, options, check)

    async def shell(
        self,
        script: str,
        *,
        session: str = "main",
        check: bool = True,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs it in a bash that lasts. With `cwd` or `env`, it runs in a subshell of that."""
        return await self._box.shell(script, session, options, check)

    async def python(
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
        return await self._box.python(code, context, interpreter, venv, {"timeout": timeout}, check)

    async def interrupt(self, context: str = "main") -> None:
        """Raises KeyboardInterrupt in the code that this object's `python` is running there."""
        await self._box.interrupt(context)

    async def start(
        self,
        argv: Argv,
        *,
        terminal: bool | tuple[int, int] | None = None,
        **options: Unpack[CommandOptions],
    ) -> AsyncJob:
        """`terminal` is rows and columns. Its input stays open, unless `stdin` is given."""
        command = await self._box.start(argv, terminal, options)
        return AsyncJob(command, self._box.run.service.waiter)

    async def job(self, id: str) -> AsyncJob:
        """The command that has this id, whoever started it, with its output from the start."""
        command = await self._box.job(id)
        return AsyncJob(command, self._box.run.service.waiter)

    async def jobs(self) -> list[str]:
        """The ids of the commands that are running."""
        return await self._box.jobs()

    async def connect(self, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """A connection to that port on its loopback."""
        return await asyncio.open_connection(sock=await _relay.connect(self._box.place, port))

    async def snapshot(self) -> Snapshot:
        """Its files as of now, for `open(snapshot=…)`. It outlives the sandbox."""
        return await self._box.snapshot()

    async def fork(self, count: int = 1, **changes: Unpack[OpenOptions]) -> list[Self]:
        """New sandboxes with its files, its state and its options, but not its processes."""
        forks = await self._box.fork(count, changes)
        return [type(self)(fork) for fork in forks]

    async def receipts(self) -> list[dict[str, Any]]:
        """The signed receipt of each command that has ended, verified and in order."""
        return await self._box.receipts()

    async def close(self, *, check: bool = True) -> Result:
        """Ends it, and verifies that the result binds every receipt. A repeat gives the same."""
        return await self._box.close(check)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        await self._box.leave(error)


class Opening(Coroutine[Any, Any, AsyncSandbox]):
    """A sandbox to come: await it, or enter it with `async with`, which closes it at the end."""

    def __init__(self, opening: Coroutine[Any, Any, Box]) -> None:
        async def opened() -> AsyncSandbox:
            self._sandbox = AsyncSandbox(await opening)
            return self._sandbox

        self._opening, self._opened = opening, opened()

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._opened.__await__()

    def send(self, value: Any) -> Any:
        return self._opened.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opened.throw(*error)

    def close(self) -> None:
        self._opened.close()
        self._opening.close()

    async def __aenter__(self) -> AsyncSandbox:
        return await self._opened

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        await self._sandbox.__aexit__(_kind, error, _trace)
