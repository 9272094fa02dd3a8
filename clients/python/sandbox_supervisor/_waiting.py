"""How to wait. The client is written once, as coroutines, and the sync one's never suspend."""

import asyncio
import select
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Job = Callable[[T], Coroutine[Any, Any, None]]

_AT_A_TIME = 8
_deadline = ContextVar[float | None]("deadline", default=None)


class Event(Protocol):
    def set(self) -> None: ...

    async def wait(self) -> object: ...


class Waiter(Protocol):
    async def until_ready(self, sock: socket.socket, writing: bool) -> None: ...

    async def call(self, blocking: Callable[[], T]) -> T: ...

    async def sleep(self, seconds: float) -> None: ...

    async def each(self, job: Job[T], items: Sequence[T]) -> None:
        """A few at a time. After a failure, none starts and none is left running."""

    def event(self) -> Event: ...

    async def within(self, seconds: float | None, job: Coroutine[Any, Any, T]) -> T:
        """Raises TimeoutError where the job waits for longer."""

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        """Lets it run beside the caller."""


def is_ready(sock: socket.socket, writing: bool, timeout_ms: float | None) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(timeout_ms))


def _seconds_left() -> float | None:
    deadline = _deadline.get()
    return None if deadline is None else max(deadline - time.monotonic(), 0)


class _ThreadEvent:
    def __init__(self) -> None:
        self._event = threading.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self) -> None:
        if not self._event.wait(_seconds_left()):
            raise TimeoutError


class Blocking:
    async def until_ready(self, sock: socket.socket, writing: bool) -> None:
        left = _seconds_left()
        if not is_ready(sock, writing, left and left * 1000):
            raise TimeoutError

    async def call(self, blocking: Callable[[], T]) -> T:
        return blocking()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def each(self, job: Job[T], items: Sequence[T]) -> None:
        with ThreadPoolExecutor(_AT_A_TIME) as threads:
            list(threads.map(lambda item: finish(job(item)), items))

    def event(self) -> Event:
        return _ThreadEvent()

    async def within(self, seconds: float | None, job: Coroutine[Any, Any, T]) -> T:
        before = _deadline.set(None if seconds is None else time.monotonic() + seconds)
        try:
            return await job
        finally:
            _deadline.reset(before)

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        threading.Thread(target=finish, args=(job,), daemon=True).start()


class OnEventLoop:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds them only weakly

    async def until_ready(self, sock: socket.socket, writing: bool) -> None:
        loop, ready, fd = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
        (loop.add_writer if writing else loop.add_reader)(fd, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(fd)

    async def call(self, blocking: Callable[[], T]) -> T:
        return await asyncio.to_thread(blocking)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def each(self, job: Job[T], items: Sequence[T]) -> None:
        left = iter(items)

        async def work() -> None:
            for item in left:
                await job(item)

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(_AT_A_TIME):
                    tasks.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def event(self) -> Event:
        return asyncio.Event()

    async def within(self, seconds: float | None, job: Coroutine[Any, Any, T]) -> T:
        async with asyncio.timeout(seconds):
            return await job

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._tasks.discard)


def finish(job: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only through `Blocking`."""
    try:
        job.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    raise RuntimeError("a blocking call suspended")
