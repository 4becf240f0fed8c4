"""Leads a client to a keeper: this node's, or through its agent another node's."""

import asyncio
import functools
import socket

import msgspec

from ..protocol import limits
from ..protocol.channel import Channel
from ..protocol.errors import UnavailableError
from ..protocol.local import Caller
from ..protocol.streams import Broken
from .gateway import Splice
from .gossip.shell import Gossip
from .keeper.handle import KeeperHandle
from .splice import splice

_CALLER_PATIENCE_S = 10.0
_callers = msgspec.msgpack.Decoder(Caller)


class Streams:
    def __init__(self, node: str, gossip: Gossip, keeper: KeeperHandle | None) -> None:
        self._node = node
        self._gossip = gossip
        self._keeper = keeper
        self._remote: dict[Channel, str] = {}

    async def open(self, caller: Caller, node: str) -> Splice:
        if node == self._node:
            return functools.partial(self._to_keeper, caller)
        if not (member := self._gossip.member(node)):
            raise UnavailableError("the node that has this output is no longer a member of the cluster")
        if member.liveness in ("dead", "left"):
            state = "is dead" if member.liveness == "dead" else "has left"
            raise UnavailableError(f"{member.name}, which has this output, {state}; start coveyd there")
        try:
            remote = await self._gossip.dial(node, "stream")
        except OSError as error:
            raise UnavailableError(f"cannot reach {member.name} at {member.address}: {error}") from None
        remote.send(caller)
        remote.flush()
        return functools.partial(self._to_agent, node, remote)

    async def serve(self, channel: Channel) -> None:
        """Take a stream from another node's agent."""
        _keep_alive(channel)
        async with asyncio.timeout(_CALLER_PATIENCE_S):
            caller = await channel.receive(_callers, limits.GREETING_BYTES)
        await self._to_keeper(caller, channel)

    def cut(self, node: str) -> None:
        """That node is dead, and a silent connection would never say so. Clients resume where they were."""
        for remote in [remote for remote, other in self._remote.items() if other == node]:
            remote.abort()

    async def _to_keeper(self, caller: Caller, client: Channel) -> None:
        if self._keeper:
            await self._keeper.serve_stream(caller, client)
        else:
            client.send(Broken("not_found", "that node is now a client, and serves no output"))
            client.close()

    async def _to_agent(self, node: str, remote: Channel, client: Channel) -> None:
        self._remote[remote] = node
        try:
            await splice(client, remote)
        finally:
            del self._remote[remote]


def _keep_alive(channel: Channel) -> None:
    """Notice a client's host that has vanished, within 40 s. Its job's tasks wait for it until then."""
    connection: socket.socket = channel.transport.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
