"""Typed messages over an asyncio stream."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from . import limits
from .errors import ProtocolError
from .framing import Frames, frame

T = TypeVar("T")

_READ_BYTES = 256 << 10
_encode = msgspec.msgpack.Encoder().encode


class Channel:
    """One connection. What is sent in one turn of the event loop leaves in one write."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self._frames = Frames()
        self._outgoing: list[bytes] = []

    def send(self, message: object) -> None:
        """Queue a message. A closed channel drops it; `receive` is what reports the closing."""
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self.flush)
        self._outgoing.append(frame(_encode(message)))

    def flush(self) -> None:
        if self._outgoing and not self.writer.is_closing():
            self.writer.write(b"".join(self._outgoing))
        self._outgoing.clear()

    async def drain(self) -> None:
        """Wait until the other end has room for more."""
        self.flush()
        await self.writer.drain()

    @property
    def backlog(self) -> int:
        """Bytes that the other end has not taken yet."""
        return 0 if self.writer.is_closing() else self.writer.transport.get_write_buffer_size()

    async def receive(self, decoder: msgspec.msgpack.Decoder[T], limit: int = limits.MESSAGE_BYTES) -> T:
        """The next message. Raises OSError once the connection is gone, ProtocolError for a bad message."""
        while (body := self._frames.pop(limit)) is None:
            if not (data := await self.reader.read(_READ_BYTES)):
                raise ConnectionResetError("the other end closed the connection")
            self._frames.feed(data)
        try:
            return decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"unreadable message: {error}") from None

    def unread(self) -> bytes:
        """Bytes that followed the last message, for a caller that takes over the raw stream."""
        return self._frames.drain()

    def close(self) -> None:
        self.flush()
        self.writer.close()

    def abort(self) -> None:
        """Close without waiting for a peer that may be frozen."""
        self._outgoing.clear()
        self.writer.transport.abort()


async def serve_unix(
    accept: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]],
    listening: socket.socket,
    **options: Any,
) -> asyncio.Server:
    """Serve a socket of `sockets.listen`."""
    if sys.version_info >= (3, 13):
        # The loop would look the socket up by its bound name, which for a long path is no longer valid.
        options["cleanup_socket"] = False
    return await asyncio.start_unix_server(accept, sock=listening, **options)
