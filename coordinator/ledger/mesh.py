"""Connections between coordinators.

A node sends its requests over connections that it dials, and answers over the one that the asker dialled.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Literal

import msgspec

from ...protocol.channel import Channel
from ...protocol.cluster import Greeting
from ...protocol.errors import ProtocolError
from ...protocol.launch import Launch, Peer
from ...protocol.link import Link
from .records import Message, Request
from .replication import MESSAGE_BYTES, WINDOW_BYTES

_ADDRESSES = 100_000  # the latest to change
_DIAL_S = 3.0
_REDIAL_S_MIN = 0.02
_REDIAL_S_MAX = 0.5
_UNANSWERED_S = 3.0  # then dial again, since TCP's own retries back off for minutes
_BACKLOG_BYTES = 2 * WINDOW_BYTES
_decoder = msgspec.msgpack.Decoder[Message](Message)


class Opening(msgspec.Struct):
    """Follows the greeting."""

    to: str  # an address may have passed to another node, whose answers must not count as this one's
    purpose: Literal["raft", "snapshot"]


@dataclass(slots=True)
class _Line:
    task: asyncio.Task[None] = field(init=False)
    channel: Channel | None = None
    asked_at: float | None = None  # of the oldest request since the last answer
    retry: asyncio.Event = field(default_factory=asyncio.Event)


class Mesh:
    def __init__(
        self,
        launch: Launch,
        receive: Callable[[str, Message], None],
        disconnected: Callable[[str], None],
    ) -> None:
        self._link = Link(launch.key)
        self._greeting = Greeting("ledger", launch.cluster_id, launch.node)
        self._receive = receive
        self._disconnected = disconnected
        self._addresses: dict[str, tuple[str, int]] = {}
        self._lines: dict[str, _Line] = {}
        self._served: dict[str, Channel] = {}

    def set_peers(self, peers: Sequence[Peer]) -> None:
        for peer in peers:
            moved = self._addresses.pop(peer.id, None) != (peer.host, peer.port)
            self._addresses[peer.id] = (peer.host, peer.port)
            if line := self._lines.get(peer.id):
                line.retry.set()
                if moved and line.channel:
                    line.channel.abort()
        for node in list(islice(self._addresses, max(len(self._addresses) - _ADDRESSES, 0))):
            if node not in self._lines:
                del self._addresses[node]

    def keep(self, nodes: Sequence[str], tasks: asyncio.TaskGroup) -> None:
        """Stay connected to these nodes only."""
        for node in self._lines.keys() - set(nodes):
            self._lines.pop(node).task.cancel()
        for node in nodes:
            if node not in self._lines:
                line = self._lines[node] = _Line()
                line.task = tasks.create_task(self._hold(node, line))

    def send(self, messages: Sequence[tuple[str, Message]], now: float) -> None:
        """Send what can be sent at once, and drop the rest."""
        used: list[Channel] = []
        for node, message in messages:
            if not isinstance(message, Request):
                channel = self._served.get(node)
            elif (line := self._lines.get(node)) and (channel := line.channel):
                if line.asked_at is None:
                    line.asked_at = now
                elif now - line.asked_at > _UNANSWERED_S:
                    channel.abort()
            else:
                continue
            if channel and channel.backlog < _BACKLOG_BYTES:
                channel.queue(message)
                used.append(channel)
        for channel in used:
            channel.flush()

    def excuse(self, seconds: float) -> None:
        """This node stood still for that long, so answers may be waiting unread."""
        for line in self._lines.values():
            if line.asked_at is not None:
                line.asked_at += seconds

    async def dial(self, node: str, purpose: Literal["raft", "snapshot"]) -> Channel:
        if node not in self._addresses:
            raise ConnectionError(f"the address of {node} is not known")
        async with asyncio.timeout(_DIAL_S):
            channel = await self._link.connect(*self._addresses[node])
        channel.send(self._greeting)
        channel.send(Opening(node, purpose))
        return channel

    async def serve(self, node: str, channel: Channel) -> None:
        if earlier := self._served.get(node):
            earlier.abort()
        self._served[node] = channel
        if line := self._lines.get(node):
            line.retry.set()
        try:
            await channel.follow(_decoder, partial(self._receive, node), 2 * MESSAGE_BYTES)
        finally:
            if self._served.get(node) is channel:
                del self._served[node]
                self._disconnected(node)

    async def _hold(self, node: str, line: _Line) -> None:
        pause = _REDIAL_S_MIN

        def hear(message: Message) -> None:
            nonlocal pause
            line.asked_at, pause = None, _REDIAL_S_MIN
            self._receive(node, message)

        while True:
            line.retry.clear()
            with suppress(OSError, ProtocolError):
                line.channel, line.asked_at = await self.dial(node, "raft"), None
                try:
                    await line.channel.follow(_decoder, hear, MESSAGE_BYTES)
                finally:
                    line.channel.abort()
                    line.channel = None
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await line.retry.wait()
            pause = min(pause * 1.2, _REDIAL_S_MAX)
