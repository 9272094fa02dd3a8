"""The blocking client. Threads may share one."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, Self, Unpack

from ._files import Store
from ._operation import Running
from ._run import Run
from ._script import python_argv
from ._service import Service
from ._waiting import Blocking, finish
from ._wire import Json
from .options import Argv, ClientOptions, ExecOptions, LocalPath
from .result import Artifact, CancelState, Chunk, Progress, Result


class Files:
    """A run's artifacts or state. Given an `Artifact`, a read must match its hash."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def write(self, path: str, content: str | bytes, *, executable: bool = False) -> Artifact:
        return finish(self._store.write(path, content, executable))

    def read(self, path: str | Artifact) -> bytes:
        return finish(self._store.read(path))

    def upload(self, source: LocalPath | BinaryIO, path: str | None = None) -> Artifact:
        """Stores a local file, by default under its own name."""
        return finish(self._store.upload(source, path))

    def download(self, path: str | Artifact, target: LocalPath | BinaryIO | None = None) -> None:
        """Saves a file, by default here under its own name. A failure leaves `target` alone."""
        finish(self._store.download(path, target))

    def delete(self, path: str | Artifact) -> None:
        finish(self._store.delete(path))

    def list(self) -> list[Artifact]:
        return finish(self._store.list())


class Operation:
    """A running program. Iterate for its output; the loop's end raises as `run` would."""

    def __init__(self, running: Running) -> None:
        self._running = running
        self.id: str = running.sent["id"]

    def __iter__(self) -> Iterator[Chunk]:
        while chunk := finish(self._running.next_chunk()):
            yield chunk

    def result(self) -> Result:
        """Waits for the end, and drops output that was not read."""
        return finish(self._running.result())

    def cancel(self) -> CancelState:
        return finish(self._running.cancel())


class Client:
    """Works in one run, whose operations share `files` and `state`. See `ClientOptions`.

    A status but `ok` raises its own `OperationError`, unless `check` is false. An exit code never
    raises. An interrupt cancels the operation.
    """

    def __init__(self, **options: Unpack[ClientOptions]) -> None:
        self._run = Run(Service(options, Blocking()), options.get("org"), options.get("run"))

    def for_run(self, run: str | None = None) -> Self:
        """A client for another run of this org, by default a new one, on the same service."""
        other = copy.copy(self)
        other._run = Run(self._run.service, self._run.org, run)
        return other

    @property
    def run_id(self) -> str:
        return self._run.name

    @property
    def files(self) -> Files:
        """The store that takes outputs and gives inputs."""
        return Files(self._run.artifacts)

    @property
    def state(self) -> Files:
        """The lasting folder that an operation with `state` sees at /workspace/state."""
        return Files(self._run.state)

    def run(self, argv: Argv, *, check: bool = True, **options: Unpack[ExecOptions]) -> Result:
        return self.dispatch(self.prepare(argv, **options), check=check)

    def python(self, code: str, *, check: bool = True, **options: Unpack[ExecOptions]) -> Result:
        """Runs `code` as the script /tmp/main.py."""
        return self.run(python_argv(code), check=check, **options)

    @contextmanager
    def stream(
        self, argv: Argv | Json, *, check: bool = True, **options: Unpack[ExecOptions]
    ) -> Iterator[Operation]:
        """Starts a program or a prepared dispatch. Leaving the block early cancels it."""
        running = finish(self._run.start(argv, options, check))
        try:
            yield Operation(running)
        except BaseException as error:
            finish(running.close(error))
            raise
        finish(running.close(None))

    def browse(
        self,
        steps: Sequence[Mapping[str, Any]],
        *,
        profile: str = "browser",
        timeout: float | None = None,
        check: bool = True,
    ) -> Result:
        return self.dispatch(
            finish(self._run.prepare_browser(steps, profile, timeout)), check=check
        )

    def prepare(self, argv: Argv, **options: Unpack[ExecOptions]) -> Json:
        """The dispatch that `run` would send, with a fresh id and exact paths."""
        return finish(self._run.prepare(argv, options))

    def dispatch(self, dispatch: Json, *, check: bool = True) -> Result:
        """Sends any dispatch, once. After a `TransportError` the same one can be sent again."""
        return finish(self._run.dispatch(dispatch, check))

    def cancel(self, id: str) -> CancelState:
        return finish(self._run.cancel(id))

    def progress(self, id: str) -> Progress:
        return finish(self._run.progress(id))

    def delete_run(self) -> None:
        """Removes all that the run holds."""
        finish(self._run.service.call("DELETE", self._run.route))

    def health(self) -> Json:
        """A NO_GO is an answer, not an error."""
        return finish(self._run.service.health())

    def manifest(self) -> Json:
        return finish(self._run.service.call("GET", "manifest"))

    def keys(self) -> Json:
        return finish(self._run.service.call("GET", "keys"))

    def close(self) -> None:
        """Closes the connections and ends any private daemon, for all clients of `for_run` too."""
        self._run.service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
