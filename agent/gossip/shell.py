"""Connects a gossip `Node` to sockets, the clock and the disk."""

import asyncio
import contextlib
import logging
import math
import os
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec
from msgspec.structs import replace

from ...protocol import limits
from ...protocol.channel import Channel
from ...protocol.cluster import View
from ...protocol.errors import CoveyError, ProtocolError, UsageError
from ...protocol.heartbeat import flatten
from ...protocol.link import Handler, Link, Listener, WrongKeyError
from ...protocol.vitals import Vitals
from . import network, report
from .envelope import Envelope, Unreadable
from .messages import Datagram, Failure, Hint, Opening, Proposal, Record, Reply, Request, Snapshot
from .node import Node
from .report import Member
from .settings import Address, Remembered, Settings

CALL_TIMEOUT_S = 10.0
CALL_BYTES = 32 << 20
_KNOCK_TIMEOUT_S = 0.5
_REFRESH_TIMEOUT_S = 0.25
_STORE_RETRY_S = 1.0
_LEAVE_S = 0.08

_OPENING = msgspec.msgpack.Decoder(Opening)
_REQUEST: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_REPLY: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)

_log = logging.getLogger(__name__)


class Gossip:
    """Call `start`, then keep `run` going.

    `on_members` gets the members that changed. `on_change` says that `cluster_id`, `must_found`, `leader`,
    `settled` or `refusal` did.
    """

    _node: Node
    _datagrams: network.Datagrams
    _listener: Listener

    def __init__(
        self,
        key: bytes,
        settings: Settings,
        remembered: Remembered,
        store: Callable[[Remembered], Awaitable[None]],
        vitals: Callable[[], Vitals],
        on_stream: Handler,
        on_members: Callable[[list[Member]], None],
        on_change: Callable[[], None],
    ) -> None:
        self.link = Link(key)
        self._envelope = Envelope(key, settings.cluster)
        self._settings = settings
        self._stored = remembered
        self._store = store
        self._vitals = vitals
        self._on_stream = on_stream
        self._on_members = on_members
        self._on_change = on_change
        self._storing = asyncio.Lock()
        self._store_wanted = asyncio.Event()
        self._store_error: str | None = None
        self._group: asyncio.TaskGroup | None = None
        self._timer: asyncio.Handle | None = None
        self._timer_due = math.inf
        self._crash: asyncio.Future[None] | None = None
        self._told: object = None
        self._resolving: set[Address] = set()
        self._awaited: list[asyncio.Event] = []
        self._node = self._new_node(broadcasts=False)

    def _new_node(self, broadcasts: bool) -> Node:
        now = time.monotonic()
        return Node(
            self._settings,
            self._stored,
            self._vitals,
            random.Random(),
            now,
            time.time() - now,
            broadcasts=broadcasts,
            pid=os.getpid(),
        )

    async def start(self) -> None:
        """Take the ports. Raises OSError if one is in use."""
        settings = self._settings
        host = "" if settings.host in network.ALL_ADDRESSES else await _address_of(settings.host, "--listen")
        advertise = settings.advertise and await _address_of(settings.advertise, "--advertise")
        self._settings = replace(settings, host=host, advertise=advertise)
        self._datagrams = network.Datagrams(host or settings.host, settings.port)
        unhealthy, self._node = self._node.table.me.unhealthy, self._new_node(self._datagrams.broadcasts)
        self.set_health(unhealthy)
        try:
            self._listener = await self.link.listen(host or settings.host, settings.port, self._serve)
        except OSError:
            self._datagrams.close()
            raise

    async def run(self) -> None:
        """Work until cancelled."""
        self._crash = asyncio.get_running_loop().create_future()
        try:
            async with self._listener, asyncio.TaskGroup() as self._group:
                self._spawn(self._datagrams.run(self._receive))
                self._spawn(self._keep_stored())
                self._wake()
                try:
                    await self._crash
                finally:
                    self._group = None
        finally:
            self._datagrams.close()

    async def leave(self) -> None:
        """Tell the others that this node is stopping on purpose."""
        self._node.leave(time.monotonic())
        self._wake()
        await asyncio.sleep(_LEAVE_S)  # for the rumour to be repeated

    # What the agent reads

    @property
    def cluster_id(self) -> str | None:
        return self._stored.cluster_id

    @property
    def must_found(self) -> bool:
        """This node must start the ledger. It stays so, across crashes, until `founded`."""
        return self.cluster_id is not None and self._stored.proposed == self.cluster_id

    @property
    def leader(self) -> Hint:
        return self._node.leader

    @property
    def settled(self) -> bool:
        """No live node that started earlier is known to have this one's id or name."""
        return self._node.identity.settled

    @property
    def refusal(self) -> str | None:
        return report.own_refusal(self._node)

    @property
    def cloud_hash(self) -> str:
        return f"{self._node.table.cloud:016x}"

    @property
    def common_knowledge(self) -> bool:
        return self.settled and self._node.agreement.common

    @property
    def refused(self) -> dict[str, int]:
        return dict(self._node.refused)

    def member(self, node: str) -> Member | None:
        record = self._node.table.records.get(node)
        return record and report.member(self._node, record)

    def members(self) -> list[Member]:
        return report.members(self._node)

    def heartbeat(self, node: str) -> dict[str, Any]:
        if node == self._settings.id:
            return flatten(self._node.heartbeat(time.monotonic()))
        return flatten(self._node.table.heartbeats.get(node))

    async def refresh(self, node: str) -> None:
        """Fetch a member's heartbeat now, if it answers quickly."""
        table = self._node.table
        if node == table.me.id or node not in table.records or node in table.gone or not self._node.active:
            return
        before, heard = table.heartbeats.get(node), asyncio.Event()
        self._node.swim.probe(node, time.monotonic(), heartbeat=True)
        self._wake()
        self._awaited.append(heard)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REFRESH_TIMEOUT_S):
                    while table.heartbeats.get(node) is before:
                        await heard.wait()
                        heard.clear()
        finally:
            self._awaited.remove(heard)

    def problems(self) -> list[str]:
        return report.problems(self._node) + ([self._store_error] if self._store_error else [])

    # What the agent says

    def set_health(self, reason: str | None) -> None:
        self._node.set_health(reason, time.monotonic())
        self._wake()

    def set_view(self, view: View) -> None:
        self._node.set_view(view)
        self._wake()

    def set_leader(self, term: int, leader: str | None) -> None:
        self._node.set_leader(Hint(term, leader))
        self._wake()

    def doubt(self, node: str) -> None:
        """A connection to that node has closed, so probe it now."""
        if self._node.active:
            self._node.swim.probe(node, time.monotonic())
            self._wake()

    async def founded(self) -> None:
        """The ledger has been started. If this cannot be stored now, it is tried again."""
        self._node.founding.ledger_started()
        with contextlib.suppress(OSError):
            await self._make_durable()
        self._wake()

    async def dial(self, node: str, purpose: str = "stream") -> Channel:
        """A connection that the other agent hands to its `on_stream`. Raises OSError."""
        member = self.member(node)
        if member is None or purpose != "stream":
            raise ConnectionError("that node is not a member of the cluster")
        try:
            channel = await self.link.connect(member.host, member.port)
        except OSError:
            self.doubt(node)
            raise
        channel.send(Opening("stream", self._node.cluster_id, node))
        channel.flush()
        return channel

    # Driving the node

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        if self._group is None:
            work.close()
        else:
            self._group.create_task(work)

    def _wake(self, due: float = -math.inf) -> None:
        """Have `_step` run by then. Events of one turn of the loop share a step."""
        if self._group is None or due >= self._timer_due:
            return
        if self._timer is not None:
            self._timer.cancel()
        loop, delay = asyncio.get_running_loop(), due - time.monotonic()
        self._timer_due = due
        # uvloop rounds to milliseconds, and waking early would be in vain.
        self._timer = loop.call_later(delay + 0.001, self._step) if delay > 0 else loop.call_soon(self._step)

    def _step(self) -> None:
        self._timer, self._timer_due = None, math.inf
        if self._group is None or self._crash is None or self._crash.done():
            return
        try:
            self._act(time.monotonic())
        except Exception as error:  # a node whose gossip has stopped must not look well
            self._crash.set_exception(error)

    def _act(self, now: float) -> None:
        node = self._node
        node.wall_offset = time.time() - now
        actions = node.step(now)
        for address, datagram in actions.datagrams:
            self._datagrams.send(self._envelope.pack(datagram), address)
        for address, datagram in actions.announcements:
            if address is None:
                self._datagrams.broadcast(self._envelope.pack(datagram, broadcast=True))
            elif address not in self._resolving:
                self._resolving.add(address)
                self._spawn(self._announce(address, datagram))
        for address, request in actions.calls:
            self._spawn(self._call(address, request))
        for target in actions.knocks:
            self._spawn(self._knock(target))
        if (actions.knocks or node.table.me.id in actions.changed) and not node.table.alone:
            self._locate(node.table.ahead(1).host)  # silence or an accusation may come of a changed address
        if node.remembered is not self._stored:
            self._store_wanted.set()
        self._wake(node.deadline())
        for event in self._awaited:
            event.set()
        if actions.changed:
            self._on_members([member for each in actions.changed if (member := self.member(each))])
        standing = self.cluster_id, self.must_found, self.leader, self.settled, self.refusal
        if standing != self._told:
            self._told = standing
            self._on_change()

    def _receive(self, data: bytes, address: Address) -> None:
        opened = self._envelope.unpack(data)
        if isinstance(opened, Unreadable):
            self._node.unreadable(opened, address, time.monotonic())
        else:
            self._node.receive(opened[0], address, opened[1], time.monotonic())
        self._wake()

    def _locate(self, peer: str) -> None:
        if not self._settings.host and not self._settings.advertise:
            before = self._node.table.me.host
            if (host := network.own_host(before, peer)) != before:
                self._node.set_host(host, time.monotonic())
                self._wake()

    async def _announce(self, address: Address, datagram: Datagram) -> None:
        try:
            with contextlib.suppress(OSError):
                for each in await network.resolve(*address, self._settings.host):
                    self._datagrams.send(self._envelope.pack(datagram), each)
        finally:
            self._resolving.discard(address)

    async def _knock(self, target: Record) -> None:
        if await network.port_refuses(target.address, _KNOCK_TIMEOUT_S):
            self._node.swim.port_closed(target)

    async def _call(self, address: Address, request: Request) -> None:
        failure: Failure = "unreachable"
        try:
            if isinstance(request, Proposal):
                await self._make_durable()
            async with asyncio.timeout(CALL_TIMEOUT_S):
                reply = await self._ask(address, request)
        except (OSError, ProtocolError) as error:
            if isinstance(error, WrongKeyError | ConnectionRefusedError):
                failure = "key" if isinstance(error, WrongKeyError) else "refused"
            self._node.call_failed(address, request, failure, time.monotonic())
        else:
            self._node.replied(address, reply, time.monotonic())
        self._wake()

    async def _ask(self, address: Address, request: Request) -> Reply:
        host, port = random.choice(await network.resolve(*address, self._settings.host))
        channel = await self.link.connect(host, port)
        try:
            self._locate(host)
            if isinstance(request, Snapshot) and request.sender.host != self._node.table.me.host:
                request = self._node.snapshot(time.monotonic())
            channel.send(Opening("gossip"))
            channel.send(request)
            return await channel.receive(_REPLY, CALL_BYTES)
        finally:
            channel.abort()

    async def _serve(self, channel: Channel) -> None:
        async with asyncio.timeout(CALL_TIMEOUT_S):
            opening = await channel.receive(_OPENING, limits.GREETING_BYTES)
            if opening.purpose == "gossip":
                request = await channel.receive(_REQUEST, CALL_BYTES)
                if peer := channel.transport.get_extra_info("peername"):
                    self._locate(network.plain(peer[0]))
                reply = self._node.serve(request, time.monotonic())
                self._wake()
                if isinstance(request, Proposal):
                    await self._make_durable()
                channel.send(reply)
                await channel.drain()
                return
        # The address may have passed to another node, or to another cluster with the same key.
        if (opening.node, opening.cluster_id) == (self._settings.id, self._node.cluster_id):
            await self._on_stream(channel)

    async def _make_durable(self) -> None:
        """Store what the node remembers now. Raises OSError."""
        async with self._storing:
            if (remembered := self._node.remembered) != self._stored:
                try:
                    await self._store(remembered)
                except (OSError, CoveyError) as error:
                    if self._store_error is None:
                        _log.error("cannot store this node's membership: %s", error)
                    self._store_error = f"this node cannot store its membership: {error}; check its disk"
                    raise OSError(self._store_error) from error
            self._stored, self._store_error = remembered, None
        self._wake()

    async def _keep_stored(self) -> None:
        while True:
            await self._store_wanted.wait()
            self._store_wanted.clear()
            try:
                await self._make_durable()
            except OSError:
                await asyncio.sleep(_STORE_RETRY_S)


async def _address_of(host: str, option: str) -> str:
    try:
        return (await network.resolve(host, 0))[0][0]
    except OSError as error:
        raise UsageError(f"{option}: cannot look up {host!r} ({error}); give an IP address") from None
