"""TCP between nodes: mutual TLS 1.3, with one certificate that every node derives from the cluster key."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
from typing import Any

from .certificate import credentials
from .channel import Channel, Handler
from .errors import ProtocolError

CONNECT_TIMEOUT_S = 5.0
HANDSHAKE_TIMEOUT_S = 5.0
HANDSHAKES = 128
CONNECTIONS = 30_000

# With every place taken, a handshake this old makes room for the next connection. A crowd of real nodes
# therefore waits its turn in the kernel's queue, while idle connections cannot keep anybody out.
_HANDSHAKE_TURN_S = 1.0
_CLOSE_TIMEOUT_S = 30.0
_BACKLOG = 4096

_log = logging.getLogger(__name__)


class WrongKeyError(ConnectionError):
    """The other end speaks TLS, but not with this cluster's certificate."""


class Link:
    def __init__(self, key: bytes) -> None:
        certificate, private = credentials(key)
        self._client = _context(ssl.PROTOCOL_TLS_CLIENT, certificate, private)
        self._server = _context(ssl.PROTOCOL_TLS_SERVER, certificate, private)
        self._server.num_tickets = 0
        logging.getLogger("asyncio").addFilter(_is_news)

    async def connect(self, host: str, port: int, timeout: float = CONNECT_TIMEOUT_S) -> Channel:
        """`host` is an IP address. Raises OSError, such as TimeoutError or `WrongKeyError`."""
        try:
            async with asyncio.timeout(timeout):
                return await self._shake_hands(await _dial(host, port))
        except ssl.SSLCertVerificationError:
            raise WrongKeyError(f"{host} port {port} has another cluster key") from None
        except TimeoutError:
            raise TimeoutError(f"{host} port {port} did not answer within {timeout:g} s") from None

    async def _shake_hands(self, connected: socket.socket) -> Channel:
        """uvloop logs errors about a handshake that is cancelled, so this ends one by hanging up."""
        handshake = asyncio.create_task(
            asyncio.get_running_loop().create_connection(
                Channel,
                sock=connected,
                ssl=self._client,
                server_hostname="",
                ssl_shutdown_timeout=_CLOSE_TIMEOUT_S,
            )
        )
        try:
            return (await asyncio.shield(handshake))[1]
        except asyncio.CancelledError:
            _hang_up(connected)
            handshake.add_done_callback(_discard)
            raise

    async def listen(self, host: str, port: int, handler: Handler) -> "Listener":
        """Call `handler` for each peer that has the key. An empty host means all addresses."""
        return Listener(bind(host, port, socket.SOCK_STREAM), self._server, handler)


async def _dial(host: str, port: int) -> socket.socket:
    dialling = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        dialling.setblocking(False)
        dialling.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(dialling, (host, port))
    except BaseException:
        dialling.close()
        raise
    return dialling


def _hang_up(connected: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)


def _discard(handshake: asyncio.Task[tuple[asyncio.Transport, Channel]]) -> None:
    if not handshake.cancelled() and handshake.exception() is None:
        handshake.result()[1].abort()


def _is_news(record: logging.LogRecord) -> bool:
    """uvloop logs a traceback if a connection closes just as its handshake ends. That is no fault."""
    error = record.exc_info and record.exc_info[1]
    closed = isinstance(error, RuntimeError) and "the handler is closed" in str(error)
    return not (closed and str(record.msg).startswith("Fatal error on SSL protocol"))


def bind(host: str, port: int, kind: socket.SocketKind) -> socket.socket:
    """A non-blocking socket. With an empty host it serves IPv4 and, where the host has it, IPv6."""
    host = host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    family, _, _, _, address = socket.getaddrinfo(host, port, type=kind)[0]
    bound = socket.socket(family, kind)
    try:
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if kind == socket.SOCK_STREAM:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
        bound.bind(address)
        bound.setblocking(False)
    except OSError:
        bound.close()
        raise
    return bound


class Listener:
    """Accepts by hand, since asyncio's server cannot bound the connections that are still in handshake."""

    def __init__(self, listening: socket.socket, context: ssl.SSLContext, handler: Handler) -> None:
        self.sockets = (listening,)
        self._context = context
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self._connections: set[asyncio.Task[None]] = set()
        self._handshakes: dict[socket.socket, float] = {}  # when each began, oldest first
        self._rest: asyncio.TimerHandle | None = None
        self._closed = asyncio.Event()
        listening.listen(_BACKLOG)
        self._resume()

    @property
    def port(self) -> int:
        return self.sockets[0].getsockname()[1]

    def close(self) -> None:
        """Stop listening, and cancel the handlers."""
        if self._closed.is_set():
            return
        self._closed.set()
        if self._rest is not None:
            self._rest.cancel()
        self._loop.remove_reader(self.sockets[0].fileno())
        self.sockets[0].close()
        for task in self._connections:
            task.cancel()

    async def wait_closed(self) -> None:
        await self._closed.wait()
        if self._connections:
            await asyncio.wait(self._connections)

    async def serve_forever(self) -> None:
        async with self:
            await self._closed.wait()

    async def __aenter__(self) -> "Listener":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
        await self.wait_closed()

    def _resume(self) -> None:
        self._rest = None
        self._loop.add_reader(self.sockets[0].fileno(), self._accept)

    def _pause(self) -> None:
        self._loop.remove_reader(self.sockets[0].fileno())
        self._rest = self._loop.call_later(0.02, self._resume)

    def _accept(self) -> None:
        for _ in range(16):
            crowded = len(self._handshakes) >= HANDSHAKES
            waiting = (
                crowded and self._loop.time() < next(iter(self._handshakes.values())) + _HANDSHAKE_TURN_S
            )
            if waiting or len(self._connections) >= CONNECTIONS:
                self._pause()
                return
            try:
                accepted, _ = self.sockets[0].accept()
            except BlockingIOError:
                return
            except OSError:  # out of descriptors, most likely
                self._pause()
                return
            if crowded:
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                _hang_up(oldest)
            task = self._loop.create_task(self._serve(accepted))
            self._handshakes[accepted] = self._loop.time()
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

    async def _serve(self, accepted: socket.socket) -> None:
        channel = Channel()  # uvloop would give back its TLS layer in its place
        try:
            await self._loop.connect_accepted_socket(
                lambda: channel,
                accepted,
                ssl=self._context,
                ssl_handshake_timeout=HANDSHAKE_TIMEOUT_S,
                ssl_shutdown_timeout=_CLOSE_TIMEOUT_S,
            )
        except OSError:
            return
        finally:
            self._handshakes.pop(accepted, None)
        try:
            with contextlib.suppress(OSError, ProtocolError):
                await self._handler(channel)
        except Exception:
            _log.exception("serving a connection from another node failed")
        finally:
            channel.close()


def _context(side: Any, certificate: bytes, private: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    # `ssl` loads a private key only from a path. This file exists in memory alone.
    with open(os.memfd_create("covey-link"), "wb", buffering=0) as memory:
        memory.write(certificate + private)
        context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}")
    return context
