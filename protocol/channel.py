"""Typed messages over a connection of the event loop."""

import asyncio
import copy
import socket
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, cast

import msgspec

from . import limits
from .errors import ProtocolError
from .framing import Frames, frame

T = TypeVar("T")
Handler = Callable[["Channel"], Coroutine[Any, Any, None]]

_UNREAD_BYTES = 512 << 10  # with more than this and no reader, the other end has to wait
_encode = msgspec.msgpack.Encoder().encode


@dataclass(slots=True)
class _Follower(Generic[T]):
    decoder: msgspec.msgpack.Decoder[T]
    take: Callable[[T], bool | None]
    limit: int
    last: asyncio.Future[T]


class Channel(asyncio.Protocol):
    """One connection, for one reader at a time. What is sent in one turn of the loop leaves in one write."""

    def __init__(self, handler: Handler | None = None) -> None:
        """`handler` is run once it is connected."""
        self._loop = asyncio.get_running_loop()
        self._handler = handler
        self._frames = Frames()
        self._outgoing: list[bytes] = []
        self._flush_due = False
        self._reader: Callable[[], None] | None = None
        self._paused = False
        self._ended = False  # nothing more will arrive
        self._error: Exception | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self.closed = asyncio.Event()

    # Sending.

    def send(self, message: object) -> None:
        """Queue a message. A closed channel drops it; reading is what reports the closing."""
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self.flush)
        self.queue(message)

    def queue(self, message: object) -> None:
        """As `send`, but it waits for a `flush` or a later message."""
        self._outgoing.append(frame(_encode(message)))

    def write(self, data: bytes) -> None:
        """Send bytes as they are, at once."""
        self._outgoing.append(data)
        self.flush()

    def flush(self) -> None:
        self._flush_due = False
        if self._outgoing:
            if not self.transport.is_closing():
                self.transport.write(b"".join(self._outgoing))
            self._outgoing.clear()

    async def drain(self) -> None:
        """Wait until the other end has room for more. Raises OSError once the connection is gone."""
        self.flush()
        await self._writable.wait()
        if self.transport.is_closing():
            raise self._loss()

    @property
    def backlog(self) -> int:
        """Bytes that the other end has not taken yet."""
        return 0 if self.transport.is_closing() else self.transport.get_write_buffer_size()

    # Reading. A connection that is gone raises OSError, and a bad message ProtocolError.

    async def receive(self, decoder: msgspec.msgpack.Decoder[T], limit: int = limits.MESSAGE_BYTES) -> T:
        while (body := self._frames.pop(limit)) is None:
            if self._ended:
                raise self._loss()
            await self._arrival()
        return _decode(decoder, body)

    async def follow(
        self,
        decoder: msgspec.msgpack.Decoder[T],
        take: Callable[[T], bool | None],
        limit: int = limits.MESSAGE_BYTES,
    ) -> T:
        """Pass each message to `take` until that gives True, and give that message.

        `take` is called as the bytes arrive, which spares a busy connection a task's wake-up for each.
        """
        follower = _Follower(decoder, take, limit, self._loop.create_future())
        first = self._loop.call_soon(self._deliver, follower)
        try:
            return await follower.last
        finally:
            first.cancel()
            self._reader = None
            del follower.last  # An error in it would close a cycle, which a coordinator seldom collects.

    def _deliver(self, follower: _Follower[T]) -> None:
        self._reader = None
        try:
            while not follower.last.done():
                if (body := self._frames.pop(follower.limit)) is None:
                    if self._ended:
                        raise self._loss()
                    return self._await_bytes(partial(self._deliver, follower))
                if follower.take(message := _decode(follower.decoder, body)) and not follower.last.done():
                    follower.last.set_result(message)
        except Exception as error:
            if follower.last.done():
                raise
            follower.last.set_exception(error)

    async def read(self) -> bytes:
        """Bytes as they came, from the end of the last message on. None are left once it gives b""."""
        while not len(self._frames) and not self._ended:
            await self._arrival()
        return self._frames.drain()

    def put_back(self, data: bytes) -> None:
        """Return the end of what `read` gave."""
        self._frames.feed(data + self._frames.drain())

    async def _arrival(self) -> None:
        arrived: asyncio.Future[None] = self._loop.create_future()

        def wake() -> None:
            self._reader = None
            if not arrived.done():
                arrived.set_result(None)

        self._await_bytes(wake)
        await arrived

    def _await_bytes(self, reader: Callable[[], None]) -> None:
        self._reader = reader
        if self._paused and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()

    def _loss(self) -> OSError:
        if isinstance(self._error, OSError):
            return copy.copy(self._error)  # its traceback would tie this channel into a cycle
        return ConnectionResetError("the other end closed the connection")

    # Closing.

    def close(self) -> None:
        self.flush()
        self.transport.close()

    def abort(self) -> None:
        """Close without waiting for a peer that may be frozen."""
        self._outgoing.clear()
        self.transport.abort()

    # The event loop's calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self._handler:
            self._serving = self._loop.create_task(self._handler(self))

    def data_received(self, data: bytes) -> None:
        self._frames.feed(data)
        if self._reader:
            self._reader()
        elif len(self._frames) > _UNREAD_BYTES and not self._paused and not self.transport.is_closing():
            self._paused = True
            self.transport.pause_reading()

    def eof_received(self) -> bool:
        self._end()
        # Answers may still go out, except over TLS, which cannot be half closed.
        return self.transport.get_extra_info("sslcontext") is None

    def connection_lost(self, exc: Exception | None) -> None:
        self._error = exc
        self._writable.set()
        self.closed.set()
        self._end()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def _end(self) -> None:
        self._ended = True
        if self._reader:
            self._reader()


def _decode(decoder: msgspec.msgpack.Decoder[T], body: bytearray) -> T:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"unreadable message: {error}") from None


async def over_unix(connected: socket.socket) -> Channel:
    return (await asyncio.get_running_loop().create_unix_connection(Channel, sock=connected))[1]


async def serve_unix(handler: Handler, listening: socket.socket, backlog: int) -> asyncio.Server:
    """Serve a socket of `sockets.listen`."""
    # The loop would look the socket up by its bound name, which for a long path is no longer valid.
    options: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}
    return await asyncio.get_running_loop().create_unix_server(
        lambda: Channel(handler), sock=listening, backlog=backlog, **options
    )
