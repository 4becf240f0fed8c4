"""The agent's HTTP port: `/metrics`, `/healthz`, and `/targets` for Prometheus' service discovery.

Anybody who can reach the port may use it, so it names no user or command and costs the agent little.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from typing import NamedTuple

import msgspec

from ..protocol.connections import Connections
from ..protocol.launch import Figures
from ..protocol.link import bind
from ..protocol.node import Liveness
from ..protocol.vitals import Vitals

CONNECTIONS = 64
REQUEST_BYTES = 16 << 10
CONNECTION_S = 10.0
LOOP_SHARE = 0.2  # of the agent's time, however many scrapes arrive
SAVED_S = 0.5  # The unused share of so long may be spent at once, so that a few scrapers do not queue.

_TEXT = "text/plain; charset=utf-8"


class Member(NamedTuple):
    name: str
    state: Liveness
    metrics: str | None  # HOST:PORT


class Snapshot(NamedTuple):
    cluster: str
    name: str
    role: str
    jar_digest: str
    heartbeat_counter: int
    started: float  # epoch seconds
    pid: int
    cloud_size: int
    common_knowledge: bool
    vitals: Vitals
    members: Mapping[Liveness, int]
    refused: Mapping[str, int]  # datagrams, by reason
    unhealthy: str | None
    has_coordinator: bool
    leading: bool
    drained: bool = False
    voters: int = 0
    figures: Figures | None = None  # of this node's own coordinator


class _Answer(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = _TEXT

    def head(self) -> bytes:
        return (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\nContent-Type: {self.content_type}\r\n"
            f"Content-Length: {len(self.body)}\r\nAllow: GET, HEAD\r\nX-Content-Type-Options: nosniff\r\n"
            "Connection: close\r\n\r\n"
        ).encode()


class Ration:
    """Says when the next page may be made."""

    def __init__(self) -> None:
        self.ready_at = 0.0

    def spend(self, cpu_seconds: float, now: float) -> None:
        self.ready_at = max(self.ready_at, now - SAVED_S) + cpu_seconds / LOOP_SHARE


class MetricsServer:
    """Answers one request on each connection."""

    def __init__(self, snapshot: Callable[[], Snapshot], members: Callable[[], Iterable[Member]]) -> None:
        self.port = 0
        self._snapshot = snapshot
        self._members = members
        self._server: asyncio.Server | None = None
        self._connections = Connections(self._serve, CONNECTIONS)
        self._turn = asyncio.Lock()
        self._ration = Ration()
        self._pages = {b"/metrics": self._metrics, b"/healthz": self._health, b"/targets": self._targets}

    async def start(self, host: str, port: int) -> None:
        """An empty host means all addresses. Raises OSError."""
        listening = bind(host, port, socket.SOCK_STREAM)
        self.port = listening.getsockname()[1]
        self._server = await asyncio.start_server(
            self._connections.accept, sock=listening, limit=REQUEST_BYTES
        )

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._connections.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError):  # a time-out is an OSError
            async with asyncio.timeout(CONNECTION_S):
                request = await _request_line(reader)
                answer = await self._answer(request)
                if not writer.is_closing():
                    writer.write(answer.head() + (b"" if request and request[0] == b"HEAD" else answer.body))
                    writer.close()
                await writer.wait_closed()

    async def _answer(self, request: list[bytes] | None) -> _Answer:
        if request is None:
            return _Answer(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, b"The request is too large.\n")
        if len(request) != 3 or not request[2].startswith(b"HTTP/1."):
            return _Answer(HTTPStatus.BAD_REQUEST, b"This port speaks HTTP/1.\n")
        if request[0] not in (b"GET", b"HEAD"):
            return _Answer(HTTPStatus.METHOD_NOT_ALLOWED, b"Use GET.\n")
        if not (page := self._pages.get(request[1].partition(b"?")[0])):
            return _Answer(HTTPStatus.NOT_FOUND, b"This port serves /metrics, /healthz and /targets.\n")
        async with self._turn:
            await asyncio.sleep(self._ration.ready_at - time.monotonic())
            start = time.thread_time()
            answer = page()
            self._ration.spend(time.thread_time() - start, time.monotonic())
        return answer

    def _metrics(self) -> _Answer:
        from . import exposition  # prometheus_client takes 5 MiB, which a node that nobody scrapes is spared

        return _Answer(HTTPStatus.OK, exposition.render(self._snapshot()), exposition.CONTENT_TYPE)

    def _health(self) -> _Answer:
        # The reason stays out: it may quote a site's script.
        if self._snapshot().unhealthy:
            return _Answer(HTTPStatus.SERVICE_UNAVAILABLE, b"unhealthy; covey status says why\n")
        return _Answer(HTTPStatus.OK, b"ok\n")

    def _targets(self) -> _Answer:
        """A dead node stays listed, so that Prometheus sees it as down until it is forgotten."""
        cluster = self._snapshot().cluster
        groups = [
            {"targets": [member.metrics], "labels": {"cluster": cluster, "node": member.name}}
            for member in self._members()
            if member.metrics and member.state != "left"
        ]
        return _Answer(HTTPStatus.OK, msgspec.json.encode(groups), "application/json")


async def _request_line(reader: asyncio.StreamReader) -> list[bytes] | None:
    """Its words, once the headers have ended too. None if they are over the limit."""
    try:
        first = line = await reader.readuntil()
        size = len(first)
        while line.strip() and size <= REQUEST_BYTES:
            size += len(line := await reader.readuntil())
    except asyncio.LimitOverrunError:
        return None
    return first.split() if size <= REQUEST_BYTES else None
