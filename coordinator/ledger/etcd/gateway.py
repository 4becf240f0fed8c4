"""Calls to etcd's JSON gateway, over kept-alive connections, moving on from an endpoint that fails."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

import h11
import msgspec

from ....protocol.launch import EtcdSettings

T = TypeVar("T")

ATTEMPT_S = 2.0
PATIENCE_S = 3.0  # enough for etcd to elect a leader of its own
_PAUSE_S = 0.1
_READ_BYTES = 256 << 10
_ANSWER_BYTES = 64 << 20
_FULL = "database space exceeded"
# gRPC's codes for cancelled, unknown, deadline exceeded, too many requests, internal and unavailable
_PASSING = (1, 2, 4, 8, 13, 14)


class EtcdError(Exception):
    """etcd cannot be used. The message is fit for `covey status`."""


class _Failure(msgspec.Struct):
    message: str
    code: int = 2


_failures = msgspec.json.Decoder(_Failure)


class _Connection:
    def __init__(self, endpoint: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.endpoint = endpoint
        self.status = 0
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.CLIENT)

    @property
    def reusable(self) -> bool:
        return self._http.our_state is h11.IDLE and not self._reader.at_eof()

    async def post(self, path: str, body: bytes) -> AsyncIterator[bytes]:
        http = self._http
        # With the last header, a member that is cut off from its leader refuses at once and does not hang.
        headers = [
            ("Host", self.endpoint),
            ("Content-Length", str(len(body))),
            ("Grpc-Metadata-hasleader", "true"),
        ]
        request = h11.Request(method="POST", target=path, headers=headers)
        self._writer.write(http.send(request) + http.send(h11.Data(body)) + http.send(h11.EndOfMessage()))
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                self.status = event.status_code
            elif isinstance(event, h11.Data):
                yield event.data
            elif data := await self._reader.read(_READ_BYTES):
                http.receive_data(data)
            else:
                raise ConnectionResetError
        if http.our_state is http.their_state is h11.DONE:
            http.start_next_cycle()

    def close(self) -> None:
        self._writer.transport.abort()


class Gateway:
    def __init__(self, settings: EtcdSettings) -> None:
        self._settings = settings
        self._turn = 0
        self._idle: list[_Connection] = []

    async def call(
        self, path: str, request: object, decoder: msgspec.json.Decoder[T], attempt_s: float = ATTEMPT_S
    ) -> T:
        """A request may take effect twice, or take effect and still raise `EtcdError`."""
        body, endpoints = msgspec.json.encode(request), self._settings.endpoints
        give_up_at = time.monotonic() + PATIENCE_S
        failures: dict[str, str] = {}
        while True:
            turn = self._turn
            endpoint = endpoints[turn]
            try:
                async with asyncio.timeout(attempt_s):
                    return await self._attempt(endpoint, path, body, decoder)
            except TimeoutError:
                failures[endpoint] = "no answer"
            except (msgspec.DecodeError, h11.ProtocolError):
                failures[endpoint] = "its answer is not etcd's; check the port, and etcd:// against etcds://"
            except ConnectionResetError:
                suspect = "--etcd-cert" if self._settings.tls else "whether it needs etcds://"
                failures[endpoint] = f"it closed the connection; check {suspect}"
            except ssl.SSLError as error:
                failures[endpoint] = f"{error}; check --etcd-ca and --etcd-cert"
            except OSError as error:
                failures[endpoint] = str(error)
            if self._turn == turn:
                self._turn = (turn + 1) % len(endpoints)
                self.close()
            if len(failures) == len(set(endpoints)):
                if time.monotonic() >= give_up_at:
                    reasons = "; ".join(f"{where}: {why}" for where, why in sorted(failures.items()))
                    raise EtcdError(f"etcd is out of reach or has no majority ({reasons})")
                await asyncio.sleep(_PAUSE_S)

    async def stream(self, path: str, request: object, heard: Callable[[], None], seconds: float) -> None:
        """Report each piece of an endless answer, until it breaks or the time is over."""
        with suppress(OSError, h11.ProtocolError, EtcdError):
            async with asyncio.timeout(seconds):
                connection = await self._connect(self._settings.endpoints[self._turn])
                try:
                    async for _ in connection.post(path, msgspec.json.encode(request)):
                        heard()
                finally:
                    connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _attempt(self, endpoint: str, path: str, body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
        while self._idle and not (self._idle[-1].reusable and self._idle[-1].endpoint == endpoint):
            self._idle.pop().close()
        connection = self._idle.pop() if self._idle else await self._connect(endpoint)
        answer = bytearray()
        try:
            async for data in connection.post(path, body):
                answer += data
                if len(answer) > _ANSWER_BYTES:
                    raise ConnectionError("its answer is too long")
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        if connection.status == 200:
            return decoder.decode(answer)
        try:
            failure = _failures.decode(answer)
        except msgspec.DecodeError:
            text = answer[:200].decode(errors="replace").strip()
            raise ConnectionError(f"HTTP {connection.status} {text!r}") from None
        if _FULL in failure.message:
            raise EtcdError(
                "etcd is full; compact and defragment it or raise its --quota-backend-bytes, "
                "then run `etcdctl alarm disarm`"
            )
        if failure.code in _PASSING:
            raise ConnectionError(failure.message)
        raise EtcdError(f"etcd refuses: {failure.message}")

    async def _connect(self, endpoint: str) -> _Connection:
        address = urlsplit(f"//{endpoint}")
        context = await asyncio.to_thread(self._context) if self._settings.tls else None
        return _Connection(
            endpoint, *await asyncio.open_connection(address.hostname, address.port, ssl=context)
        )

    def _context(self) -> ssl.SSLContext:
        """Read for each connection, so that renewed certificates need no restart."""
        settings = self._settings
        option = f"--etcd-ca {settings.ca_file}"
        try:
            context = ssl.create_default_context(cafile=settings.ca_file)
            if settings.cert_file:
                option = f"--etcd-cert {settings.cert_file} with its key"
                context.load_cert_chain(settings.cert_file, settings.key_file, password=b"")
        except OSError as error:
            raise EtcdError(f"cannot load {option} ({error}); give a PEM file with no password") from None
        return context
