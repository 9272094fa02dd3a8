"""How to wait. The client is written once, as coroutines, and the sync one's never suspend."""

import asyncio
import select
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Job = Callable[[T], Coroutine[Any, Any, None]]

_AT_A_TIME = 8


class Waiter(Protocol):
    async def until_ready(self, sock: socket.socket, writing: bool) -> None: ...

    async def call(self, blocking: Callable[[], T]) -> T: ...

    async def sleep(self, seconds: float) -> None: ...

    async def each(self, job: Job[T], items: Sequence[T]) -> None:
        """A few at a time. After a failure, none starts and none is left running."""


def is_ready(sock: socket.socket, writing: bool, timeout_ms: int | None) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(timeout_ms))


class Blocking:
    async def until_ready(self, sock: socket.socket, writing: bool) -> None:
        is_ready(sock, writing, None)

    async def call(self, blocking: Callable[[], T]) -> T:
        return blocking()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def each(self, job: Job[T], items: Sequence[T]) -> None:
        with ThreadPoolExecutor(_AT_A_TIME) as threads:
            list(threads.map(lambda item: finish(job(item)), items))


class OnEventLoop:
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


def finish(job: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only through `Blocking`."""
    try:
        job.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    raise RuntimeError("a blocking call suspended")
