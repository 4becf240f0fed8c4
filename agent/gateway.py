"""The local socket: see `protocol/local.py`."""

import asyncio
import contextlib
import logging
import os
import pwd
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Protocol

import msgspec

from ..protocol import limits, options, sockets
from ..protocol.channel import Channel, serve_unix
from ..protocol.errors import CoveyError, DeniedError, RefusedError, UsageError
from ..protocol.framing import Frames, frame
from ..protocol.local import (
    Caller,
    ClientRequest,
    Enqueue,
    LeaderRequest,
    Nodes,
    OpenStream,
    Ping,
    Reply,
    Status,
    Submit,
)
from . import quota
from .relay import failure
from .uplink import Uplink

log = logging.getLogger(__name__)

Splice = Callable[[Channel], Awaitable[None]]  # takes over a client

_BACKLOG_BYTES = 256 << 10
_INLINE_BYTES = 1 << 20  # A larger request is read off the loop.
_HEADER_BYTES = len(frame(b""))
_NAME_LIFE_S = 60.0
_PARTING_S = 5.0


class _Numbered(msgspec.Struct):
    id: int = 0


_requests: msgspec.msgpack.Decoder[ClientRequest] = msgspec.msgpack.Decoder(ClientRequest)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Owner(Protocol):
    def status(self) -> object: ...

    async def nodes(self, name: str | None) -> object: ...

    async def open_stream(self, caller: Caller, node: str) -> Splice: ...


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class _User:
    def __init__(self, uid: int, now: float) -> None:
        self.quota = quota.Quota()
        self.slow: set[_Client] = set()  # connections with unread replies
        self._uid = uid
        self._look_up(now)

    def _look_up(self, now: float) -> None:
        self.named_at = now
        self._name = asyncio.get_running_loop().run_in_executor(None, user_name, self._uid)

    async def name(self, now: float) -> str:
        if self._name.done() and now > self.named_at + _NAME_LIFE_S:
            self._look_up(now)
        return self._name.result() if self._name.done() else await asyncio.shield(self._name)

    def shed(self) -> None:
        """Drop the slowest reader, if the user's unread replies are over the limit."""
        self.slow = {client for client in self.slow if client.channel.backlog}
        if sum(client.channel.backlog for client in self.slow) > quota.REPLY_BYTES:
            max(self.slow, key=lambda client: client.channel.backlog).channel.abort()


class _Client:
    def __init__(self, channel: Channel, user: _User, caller: Caller) -> None:
        self.channel = channel
        self.user = user
        self.caller = caller
        self.asked: set[int] = set()
        self.requests = 0
        self.bytes = 0

    def hold(self, requests: int, size: int) -> None:
        self.requests += requests
        self.bytes += size
        self.user.quota.requests += requests
        self.user.quota.request_bytes += size

    def answer(self, reply: Reply, size: int) -> None:
        self.hold(-1, -size)
        self.send(reply)

    def send(self, reply: Reply) -> None:
        self.channel.send(reply)
        if self.channel.backlog > _BACKLOG_BYTES:
            self.user.slow.add(self)
            self.user.shed()


class Gateway:
    def __init__(self, uplink: Uplink, owner: Owner) -> None:
        self.connections = 0
        self._uplink = uplink
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self._uid = os.geteuid()
        self._own_name = user_name(self._uid)
        self._users: dict[int, _User] = {}

    async def listen(self, path: Path) -> asyncio.Server:
        listening = sockets.listen(path, 0o666 if self._uid == 0 else 0o600)
        return await serve_unix(self._accept, listening, backlog=4096)

    async def _accept(self, channel: Channel) -> None:
        now = self._loop.time()
        uid = sockets.peer(channel.transport.get_extra_info("socket"))[1]
        user = self._users.get(uid) or self._add_user(uid, now)
        user.quota.connections += 1
        self.connections += 1
        try:
            try:
                user.quota.check_connections()
                caller = await self._identify(uid, user, now)
            except CoveyError as error:
                await self._refuse(channel, user, error)
            else:
                await self._serve(_Client(channel, user, caller))
        except (OSError, CoveyError):
            pass
        except Exception:
            log.exception("serving a local client failed")
        finally:
            user.quota.connections -= 1
            self.connections -= 1
            channel.close()
            if channel.transport.get_write_buffer_size():  # It may never read the rest.
                self._loop.call_later(_PARTING_S, channel.abort)

    def _add_user(self, uid: int, now: float) -> _User:
        self._users = {
            other: user
            for other, user in self._users.items()
            if user.quota.connections or now < user.named_at + _NAME_LIFE_S
        }
        return self._users.setdefault(uid, _User(uid, now))

    async def _identify(self, uid: int, user: _User, now: float) -> Caller:
        if uid == self._uid:
            return Caller(self._own_name, root=uid == 0, operator=True)
        if self._uid != 0:
            raise DeniedError(
                f"this node's daemon runs as {self._own_name}, without root, so it serves that user only; "
                f"run covey as {self._own_name}, or use a node whose daemon runs as root"
            )
        return Caller(await user.name(now), root=False, operator=False)

    async def _refuse(self, channel: Channel, user: _User, error: CoveyError) -> None:
        """Answer the first request with the reason, so that the client can show it."""
        if user.quota.connections > quota.CONNECTIONS + 64:
            return
        request_id = 0
        with contextlib.suppress(OSError, CoveyError):
            async with asyncio.timeout(_PARTING_S):
                request_id = (await channel.receive(msgspec.msgpack.Decoder(_Numbered), limits.JOB_BYTES)).id
        channel.send(failure(request_id, error))

    async def _serve(self, client: _Client) -> None:
        channel, frames = client.channel, Frames()
        try:
            while data := await channel.read():
                frames.feed(data)
                client.hold(0, len(data))
                try:
                    client.user.quota.check_bytes()
                    while (body := frames.pop()) is not None:
                        client.hold(0, -len(body) - _HEADER_BYTES)
                        if splice := await self._handle(client, body):
                            self._release(client)
                            channel.put_back(frames.drain())
                            await splice(channel)
                            await channel.closed.wait()
                            return
                except CoveyError as error:  # The stream cannot be followed past this point.
                    client.send(failure(0, error))
                    return
                if channel.backlog > _BACKLOG_BYTES:
                    await channel.drain()
        finally:
            self._release(client)

    def _release(self, client: _Client) -> None:
        self._uplink.relay.abandon(client)
        client.hold(-client.requests, -client.bytes)
        client.user.slow.discard(client)

    async def _handle(self, client: _Client, body: bytearray) -> Splice | None:
        try:
            client.user.quota.spend(self._loop.time())
            large = len(body) > _INLINE_BYTES
            request, size = await asyncio.to_thread(_read, body) if large else _read(body)
            match request:
                case Ping():
                    client.send(Reply(request.id))
                case Status() | Nodes():
                    owner = self._owner
                    result = await owner.nodes(request.name) if isinstance(request, Nodes) else owner.status()
                    client.send(Reply(request.id, msgspec.Raw(msgspec.msgpack.encode(result))))
                    await client.channel.drain()
                    await asyncio.sleep(0)  # A queue of these must not hold up the heartbeat.
                case OpenStream():
                    splice = await self._owner.open_stream(client.caller, request.node)
                    client.send(Reply(request.id))
                    client.channel.flush()
                    return splice
                case _:
                    client.user.quota.check_room(size)
                    client.hold(1, size)
                    self._uplink.ask(client, request, size)
        except CoveyError as error:
            client.send(failure(_request_id(body), error))
        return None


def _read(body: bytearray) -> tuple[Ping | Status | Nodes | OpenStream | LeaderRequest, int]:
    """A checked request, and about how many bytes it takes."""
    try:
        request = _requests.decode(body)
    except _UNREADABLE as error:
        raise UsageError(f"malformed request: {str(error)[:300]}") from None
    if not isinstance(request, Submit):
        return request, len(body)
    if not 0 < len(request.jobs) <= limits.JOBS_PER_REQUEST:
        raise UsageError(f"a request holds 1 to {limits.JOBS_PER_REQUEST} jobs, not {len(request.jobs)}")
    size = len(body) + len(request.environment) * (len(request.jobs) - 1)
    if size > limits.MESSAGE_BYTES:
        raise RefusedError(
            f"with an environment each, these jobs take {size >> 20} MiB, over the limit of "
            f"{limits.MESSAGE_BYTES >> 20} MiB; submit fewer at once"
        )
    return Enqueue([options.to_spec(job, request.environment) for job in request.jobs], id=request.id), size


def _request_id(body: bytearray) -> int:
    try:
        return msgspec.msgpack.decode(body, type=_Numbered).id
    except _UNREADABLE:
        return 0
