"""The asyncio client: `sync` with `await`. Tasks may share one."""

import copy
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, BinaryIO, Self, Unpack

from ._files import Store
from ._operation import Running
from ._run import Run
from ._script import python_argv
from ._service import Service
from ._waiting import OnEventLoop
from ._wire import Json
from .options import Argv, ClientOptions, ExecOptions, LocalPath
from .result import Artifact, CancelState, Chunk, Progress, Result


class AsyncFiles:
    """A run's artifacts or state. Given an `Artifact`, a read must match its hash."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def write(self, path: str, content: str | bytes, *, executable: bool = False) -> Artifact:
        return await self._store.write(path, content, executable)

    async def read(self, path: str | Artifact) -> bytes:
        return await self._store.read(path)

    async def upload(self, source: LocalPath | BinaryIO, path: str | None = None) -> Artifact:
        """Stores a local file, by default under its own name."""
        return await self._store.upload(source, path)

    async def download(
        self, path: str | Artifact, target: LocalPath | BinaryIO | None = None
    ) -> None:
        """Saves a file, by default here under its own name. A failure leaves `target` alone."""
        await self._store.download(path, target)

    async def delete(self, path: str | Artifact) -> None:
        await self._store.delete(path)

    async def list(self) -> list[Artifact]:
        return await self._store.list()


class AsyncOperation:
    """A running program. Iterate for its output; the loop's end raises as `run` would."""

    def __init__(self, running: Running) -> None:
        self._running = running
        self.id: str = running.sent["id"]

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while chunk := await self._running.next_chunk():
            yield chunk

    async def result(self) -> Result:
        """Waits for the end, and drops output that was not read."""
        return await self._running.result()

    async def cancel(self) -> CancelState:
        return await self._running.cancel()


class AsyncClient:
    """Works in one run, whose operations share `files` and `state`. See `ClientOptions`.

    A status but `ok` raises its own `OperationError`, unless `check` is false. An exit code never
    raises. Cancelling the task cancels the operation.
    """

    def __init__(self, **options: Unpack[ClientOptions]) -> None:
        self._run = Run(Service(options, OnEventLoop()), options.get("org"), options.get("run"))

    def for_run(self, run: str | None = None) -> Self:
        """A client for another run of this org, by default a new one, on the same service."""
        other = copy.copy(self)
        other._run = Run(self._run.service, self._run.org, run)
        return other

    @property
    def run_id(self) -> str:
        return self._run.name

    @property
    def files(self) -> AsyncFiles:
        """The store that takes outputs and gives inputs."""
        return AsyncFiles(self._run.artifacts)

    @property
    def state(self) -> AsyncFiles:
        """The lasting folder that an operation with `state` sees at /workspace/state."""
        return AsyncFiles(self._run.state)

    async def run(
        self, argv: Argv, *, check: bool = True, **options: Unpack[ExecOptions]
    ) -> Result:
        return await self.dispatch(await self.prepare(argv, **options), check=check)

    async def python(
        self, code: str, *, check: bool = True, **options: Unpack[ExecOptions]
    ) -> Result:
        """Runs `code` as the script /tmp/main.py."""
        return await self.run(python_argv(code), check=check, **options)

    @asynccontextmanager
    async def stream(
        self, argv: Argv | Json, *, check: bool = True, **options: Unpack[ExecOptions]
    ) -> AsyncIterator[AsyncOperation]:
        """Starts a program or a prepared dispatch. Leaving the block early cancels it."""
        running = await self._run.start(argv, options, check)
        try:
            yield AsyncOperation(running)
        except BaseException as error:
            await running.close(error)
            raise
        await running.close(None)

    async def browse(
        self,
        steps: Sequence[Mapping[str, Any]],
        *,
        profile: str = "browser",
        timeout: float | None = None,
        check: bool = True,
    ) -> Result:
        return await self.dispatch(
            await self._run.prepare_browser(steps, profile, timeout), check=check
        )

    async def prepare(self, argv: Argv, **options: Unpack[ExecOptions]) -> Json:
        """The dispatch that `run` would send, with a fresh id and exact paths."""
        return await self._run.prepare(argv, options)

    async def dispatch(self, dispatch: Json, *, check: bool = True) -> Result:
        """Sends any dispatch, once. After a `TransportError` the same one can be sent again."""
        return await self._run.dispatch(dispatch, check)

    async def cancel(self, id: str) -> CancelState:
        return await self._run.cancel(id)

    async def progress(self, id: str) -> Progress:
        return await self._run.progress(id)

    async def delete_run(self) -> None:
        """Removes all that the run holds."""
        await self._run.service.call("DELETE", self._run.route)

    async def health(self) -> Json:
        """A NO_GO is an answer, not an error."""
        return await self._run.service.health()

    async def manifest(self) -> Json:
        return await self._run.service.call("GET", "manifest")

    async def keys(self) -> Json:
        return await self._run.service.call("GET", "keys")

    async def close(self) -> None:
        """Closes the connections and ends any private daemon, for all clients of `for_run` too."""
        await self._run.service.waiter.call(self._run.service.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
