"""A socket to a port on a live sandbox's loopback: one end of a pair. The other is relayed."""

import socket
from contextlib import suppress
from typing import Any

from ._box_files import succeeded, tool_command
from ._command import Command
from ._http import PIECE_BYTES
from ._place import Place
from .errors import ProtocolError, SandboxError


class _AsIfTcp(socket.socket):
    """HTTP and WebSocket libraries set TCP's options, which a pair would refuse."""

    def setsockopt(self, level: int, *option: Any) -> None:
        if level != socket.IPPROTO_TCP:
            super().setsockopt(level, *option)


async def connect(place: Place, port: int) -> socket.socket:
    if not 0 < port < 1 << 16:
        raise ValueError("the port must be from 1 to 65535")
    command, early = tool_command(place, ["connect", str(port)], openStdin=True), []
    try:
        # The two streams are not ordered, so a server's greeting may come first.
        while (piece := await command.next_piece()) and piece[0] == "stdout":
            early.append(piece[1])
        if piece is None or not piece[1].startswith(b"connected\n"):
            await succeeded(command, f"port {port}")
            raise ProtocolError(f"port {port} was neither reached nor refused")
    except BaseException:
        await command.abandon()
        raise
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    # Each direction has a descriptor of its own, to wait on and to close.
    place.service.waiter.spawn(_inward(place, command, ours.dup()))
    place.service.waiter.spawn(_outward(place, command, ours, b"".join(early)))
    return _AsIfTcp(fileno=theirs.detach())


async def _inward(place: Place, command: Command, sock: socket.socket) -> None:
    """A request for each piece, since no server lets a request's body stay silent for long."""
    with sock:
        offset = 0
        try:
            while command.receipt is None:
                await place.service.waiter.until_ready(sock, False)
                piece = b""
                with suppress(ConnectionResetError):
                    piece = sock.recv(PIECE_BYTES)
                await command.write(piece, close=not piece, offset=offset)
                if not piece:
                    return
                offset += len(piece)
        except SandboxError as error:
            with suppress(OSError):
                has_left = getattr(error, "code", None) in ("command_ended", "sandbox_ended")
                sock.shutdown(socket.SHUT_RD if has_left else socket.SHUT_RDWR)


async def _outward(place: Place, command: Command, sock: socket.socket, early: bytes) -> None:
    async def deliver(data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[sock.send(unsent) :]
            except BlockingIOError:
                await place.service.waiter.until_ready(sock, True)

    with sock:
        try:
            await deliver(early)
            while piece := await command.next_piece():
                if piece[0] == "stdout":
                    await deliver(piece[1])
        except (OSError, SandboxError) as error:
            place.note(error)
            await command.abandon()
        finally:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
