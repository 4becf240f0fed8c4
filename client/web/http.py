"""HTTP/1.1 for one user's browser: h11 on asyncio streams, with every resource bounded."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qsl

import h11

from ...protocol.connections import Connections

CONNECTIONS = 128
REQUEST_BYTES = 64 << 10  # other programs on localhost share their cookies with every port
IDLE_S = 30.0

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    ("Content-Security-Policy", _POLICY),
    ("Cross-Origin-Opener-Policy", "same-origin"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "same-origin"),  # under no-referrer, the page's own posts would have a null Origin
    ("Cache-Control", "no-store"),
]


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]  # names in lower case


class Response(NamedTuple):
    body: bytes
    content_type: str
    status: int = 200


Handler = Callable[[Request], Awaitable[Response]]


def as_json(value: object, status: int = 200) -> Response:
    text = json.dumps(value, separators=(",", ":"), default=os.fsdecode)
    return Response(text.encode(), "application/json", status)


def refusal(status: int, message: str) -> Response:
    return as_json({"error": message}, status)


class Server:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._connections = Connections(self._converse, CONNECTIONS)

    async def serve(self, listening: socket.socket) -> None:
        """Until it is cancelled."""
        server = await asyncio.start_server(self._connections.accept, sock=listening)
        try:
            await asyncio.Event().wait()
        finally:
            server.close()
            self._connections.close()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        http = h11.Connection(h11.SERVER, REQUEST_BYTES)
        with contextlib.suppress(OSError):  # a time-out is one
            try:
                while request := await _receive(http, reader):
                    self._connections.note_use()
                    await _send(http, writer, await self._handler(request), request.method == "HEAD")
                    if http.our_state is not h11.DONE:
                        break
                    http.start_next_cycle()
            except h11.RemoteProtocolError as error:
                await _send(http, writer, refusal(error.error_status_hint, f"bad request: {error}"[:200]))
            writer.close()
            async with asyncio.timeout(IDLE_S):
                await writer.wait_closed()


async def _receive(http: h11.Connection, reader: asyncio.StreamReader) -> Request | None:
    request = None
    async with asyncio.timeout(IDLE_S):
        while not isinstance(event := http.next_event(), h11.EndOfMessage | h11.ConnectionClosed):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(16 << 10))
            elif isinstance(event, h11.Request):
                path, _, query = event.target.decode("latin-1").partition("?")
                headers = {name.decode(): value.decode("latin-1") for name, value in event.headers}
                request = Request(event.method.decode(), path, dict(parse_qsl(query)), headers)
            else:
                raise h11.RemoteProtocolError("no request here has a body", 413)
    return request


async def _send(
    http: h11.Connection, writer: asyncio.StreamWriter, response: Response, head_only: bool = False
) -> None:
    headers = [("Content-Type", response.content_type), ("Content-Length", str(len(response.body)))]
    reason = HTTPStatus(response.status).phrase
    head = h11.Response(status_code=response.status, headers=headers + _HEADERS, reason=reason)
    writer.write(http.send(head))
    if not head_only:
        writer.write(http.send(h11.Data(response.body)))
        http.send(h11.EndOfMessage())
    async with asyncio.timeout(IDLE_S):
        await writer.drain()
