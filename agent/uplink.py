"""The agent's session with the leader: see `protocol/cluster.py`."""

import asyncio
import contextlib
import logging
import random
import secrets
import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import msgspec

from ..protocol.channel import Channel
from ..protocol.cluster import (
    PULSE_S,
    SESSION_TIMEOUT_S,
    Echo,
    FromLeader,
    Greeting,
    Hello,
    Pulse,
    Redirect,
    Refusal,
    View,
)
from ..protocol.errors import ProtocolError
from ..protocol.grants import FromKeeper, Renew, Renewed, ToKeeper
from ..protocol.link import Link
from ..protocol.local import LeaderRequest, Reply
from ..protocol.node import NodeInfo
from ..protocol.vitals import WorkQueue
from .finder import Finder
from .relay import Asker, Relay
from .vigil import Vigil

log = logging.getLogger(__name__)

_FENCE = -1.0  # No keeper's clock shows this, so the answer is the agent's own.
_REFUSED_PAUSE_S = 2.0
_ECHO_S_MAX = 0.5  # A slower echo says little about the leader's clock.
_Turning = View | Redirect | Refusal
_decoder: msgspec.msgpack.Decoder[FromLeader] = msgspec.msgpack.Decoder(FromLeader)


class Owner(Protocol):
    """What the session needs from the rest of the agent."""

    @property
    def view(self) -> View | None:
        """The latest that was accepted, in this run or an earlier one."""

    @property
    def cluster_id(self) -> str | None:
        """None while this node may not talk to any leader."""

    def possible_voters(self) -> Sequence[str]: ...

    def coordinator_address(self, node: str) -> tuple[str, int] | None: ...

    def pulse(self) -> Pulse: ...

    def why_no_leader(self) -> str: ...

    async def accept_view(self, view: View) -> None:
        """Once this returns, its term is remembered."""

    def session_opened(self) -> None: ...

    def session_closed(self, leader: str) -> None: ...

    def to_keeper(self, message: ToKeeper) -> None: ...

    def clock_offset(self, seconds: float) -> None: ...


class Uplink:
    def __init__(self, link: Link, node: NodeInfo, owner: Owner) -> None:
        self.relay = Relay()
        self.refusal: str | None = None  # why the leader last turned this node away
        self.trouble: str | None = None  # why the last try of the known leader failed
        self.opened = asyncio.Event()
        self._fenced = asyncio.Event()
        self._link = link
        self._node = node
        self._owner = owner
        self._boot = secrets.token_hex(8)
        self._loop = asyncio.get_running_loop()
        self._finder = Finder(random.Random())
        self._news = asyncio.Event()
        self._target: str | None = None
        self._attempt: asyncio.Task[None] | None = None
        self._channel: Channel | None = None  # from a leader's first View on
        self._term, self._leader = 0, ""  # of that session
        self._pulses: deque[tuple[float, asyncio.Event | None]] = deque()  # not yet echoed
        self._vigil = Vigil()
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def connected(self) -> bool:
        return self._channel is not None

    def queues(self) -> tuple[WorkQueue, ...]:
        return (WorkQueue("awaiting_leader", 1, self.relay.held),)

    def hear(self, term: int, leader: str | None) -> None:
        """Go to the leader of a higher term at once, since the old one may be frozen."""
        if self._finder.hear(term, leader):
            self._news.set()
            if term > self._term if self._channel else leader != self._target:
                self.reset()

    def wake(self) -> None:
        """Something has changed that may let the next try succeed."""
        self._news.set()

    def reset(self) -> None:
        """End this session, and open a new one."""
        if self._attempt:
            self._attempt.cancel()
        if self._channel:
            self._close(self._channel)  # Now, so that nothing more passes between it and the keeper.

    def ask(self, asker: Asker, request: LeaderRequest, size: int) -> None:
        self.relay.ask(asker, request, size, self._loop.time())
        self._watch_held()

    def from_keeper(self, message: FromKeeper) -> None:
        if self._channel:
            self._channel.send(message)
            self._vigil.reported = True

    def send_pulse(self, echoed: asyncio.Event | None = None) -> None:
        if self._channel:
            self._pulses.append((time.time(), echoed))
            self._channel.send(self._owner.pulse())

    async def settle(self) -> None:
        """Send a pulse, and wait until the leader has read it or the session has ended."""
        if self._channel:
            echoed = asyncio.Event()
            self.send_pulse(echoed)
            await echoed.wait()

    async def fence(self) -> None:
        """Wait until what the keeper sent is in the ledger, or the session has ended."""
        if self._channel:
            self._fenced.clear()
            self._channel.send(Renew(_FENCE))
            await self._fenced.wait()

    async def run(self) -> None:
        if view := self._owner.view:
            self._finder.hear(view.term, view.leader)
        while True:
            others = self._owner.possible_voters()
            if pause := _REFUSED_PAUSE_S if self.refusal else self._finder.pause(len(others)):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._news.wait()
            self._news.clear()
            view, cluster_id = self._owner.view, self._owner.cluster_id
            self._target = self._finder.pick(view.voters if view else (), others)
            address = self._target and self._owner.coordinator_address(self._target)
            if not cluster_id or not address:
                continue
            self._attempt = attempt = asyncio.create_task(self._try(address, cluster_id))
            try:
                await asyncio.wait([attempt])
            finally:
                attempt.cancel()
                self._attempt = self._target = None
            if not attempt.cancelled():
                attempt.result()

    async def _try(self, address: tuple[str, int], cluster_id: str) -> None:
        try:
            channel = await self._link.connect(*address)
            try:
                await self._converse(channel, cluster_id)
            finally:
                self._close(channel)
        except (OSError, ProtocolError) as error:
            if self._target == self._finder.leader:
                self.trouble = f"{address[0]} port {address[1]}: {str(error) or 'no answer'}"

    async def _converse(self, channel: Channel, cluster_id: str) -> None:
        known = self._owner.view.term if self._owner.view else 0
        channel.send(Greeting("uplink", cluster_id, self._node.id))
        channel.send(Hello(self._node, self._boot, known, self._owner.pulse().unhealthy))
        async with asyncio.timeout(SESSION_TIMEOUT_S):
            message = await channel.receive(_decoder)
        self._vigil = Vigil()
        watcher = asyncio.create_task(self._keep_alive(channel))
        try:
            if not isinstance(message, _Turning):
                raise ProtocolError("the coordinator sent work before a view")
            while isinstance(message, View) and await self._take_view(channel, message):
                message = await channel.follow(_decoder, self._take)
            self._take_parting(message)
        finally:
            watcher.cancel()

    def _take(self, message: FromLeader) -> bool:
        """Gives True for a message that is about the session itself."""
        self._vigil.heard = True
        if isinstance(message, Reply):
            self.relay.reply(message)
        elif isinstance(message, Echo):
            self._take_echo(message)
        elif isinstance(message, _Turning):
            return True
        elif isinstance(message, Renewed) and message.sent == _FENCE:
            self._fenced.set()
        else:
            self._owner.to_keeper(message)
        return False

    def _take_parting(self, message: FromLeader) -> None:
        if isinstance(message, Redirect) and self._finder.hear(message.term, message.leader):
            self._news.set()
        elif isinstance(message, Refusal):
            if message.reason != self.refusal:
                log.warning("the coordinator refuses this node: %s", message.reason)
            self.refusal = message.reason

    async def _take_view(self, channel: Channel, view: View) -> bool:
        if (known := self._owner.view) and view.term < known.term:
            return False
        self._finder.hear(view.term, view.leader)
        await self._owner.accept_view(view)
        self._term, self._leader = view.term, view.leader
        if not self._channel:
            self._channel, self.refusal, self.trouble = channel, None, None
            self._finder.succeeded()
            self.opened.set()
            self._owner.session_opened()
            self.send_pulse()
        self.relay.open(channel.send, view.ready, self._loop.time())
        return True

    def _take_echo(self, echo: Echo) -> None:
        if self._pulses:
            (sent, echoed), now = self._pulses.popleft(), time.time()
            if echoed:
                echoed.set()
            if 0 <= now - sent < _ECHO_S_MAX:
                self._owner.clock_offset((sent + now) / 2 - echo.time)

    async def _keep_alive(self, channel: Channel) -> None:
        vigil, backlog = self._vigil, 0
        while not vigil.expired:
            await asyncio.sleep(PULSE_S)
            vigil.heard |= channel.backlog < backlog  # It is taking a large request.
            backlog, view = channel.backlog, self._owner.view
            if vigil.beat(crowded=view is not None and view.crowded):
                self.send_pulse()
        channel.abort()

    def _close(self, channel: Channel) -> None:
        channel.abort()
        if self._channel:
            log.info("the session with the coordinator has ended")
            self._channel = None
            self.opened.clear()
            self._fenced.set()
            while self._pulses:
                if echoed := self._pulses.popleft()[1]:
                    echoed.set()
            self.relay.close(self._loop.time())
            self._watch_held()
            self._owner.session_closed(self._leader)

    def _watch_held(self) -> None:
        if not self._expiry and (deadline := self.relay.deadline()) is not None:
            self._expiry = self._loop.call_at(deadline + 0.01, self._expire)

    def _expire(self) -> None:
        self._expiry = None
        self.relay.expire(self._loop.time(), self._owner.why_no_leader())
        self._watch_held()
