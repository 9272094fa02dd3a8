"""How to wait. The client is written once, as coroutines, and the sync one's never suspend."""

import asyncio
import select
import socket
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Waiter(Protocol):
    async def until_ready(self, sock: socket.socket, writing: bool) -> None: ...

    async def call(self, blocking: Callable[[], T]) -> T: ...


def is_ready(sock: socket.socket, writing: bool, timeout_ms: int | None) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(timeout_ms))


class Blocking:
    async def until_ready(self, sock: socket.socket, writing: bool) -> None:
        is_ready(sock, writing, None)

    async def call(self, blocking: Callable[[], T]) -> T:
        return blocking()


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


def finish(job: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only through `Blocking`."""
    try:
        job.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    raise RuntimeError("a blocking call suspended")
