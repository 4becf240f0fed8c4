"""Thousands of agents in one process. Each has a TLS session with a real leader, and runs no task."""

import asyncio
import contextlib
import random
import time

import msgspec

from covey.agent.vigil import Vigil
from covey.protocol import cluster, grants
from covey.protocol.channel import Channel
from covey.protocol.job import Ending, Outcome
from covey.protocol.link import Link
from covey.protocol.node import NodeInfo, Offer, Usage, Utilization
from covey.protocol.topology import Topology

CPUS = tuple(range(4))
_OFFER = Offer(
    Topology((tuple((cpu,) for cpu in CPUS),), ((0, CPUS),)),
    *(CPUS, 32 << 30, "haswell", tuple(f"flag{n}" for n in range(40))),
)
_DIALS_AT_ONCE = 64
_from_leader = msgspec.msgpack.Decoder(cluster.FromLeader)


class Swarm:
    def __init__(self, key: bytes, cluster_id: str, jar_digest: str, size: int) -> None:
        self.link, self.cluster_id = Link(key), cluster_id
        self.leader = "", 0
        self.task_s = 1.0  # the mean
        self.connected = self.dropped = self.grants = self.recorded = 0
        self.dials = asyncio.Semaphore(_DIALS_AT_ONCE)
        self.agents = [
            Agent(
                self, NodeInfo(f"{number:032x}", f"sim{number}", "worker", jar_digest, _OFFER, may_vote=False)
            )
            for number in range(size)
        ]

    async def run(self) -> None:
        await asyncio.gather(*(agent.run() for agent in self.agents))


class Agent:
    def __init__(self, swarm: Swarm, info: NodeInfo) -> None:
        self._swarm, self._info = swarm, info
        self._loop = asyncio.get_running_loop()
        self._channel: Channel | None = None
        self._held: dict[int, grants.Report] = {}
        self._last_grant = 0
        self._vigil, self._crowded = Vigil(), False
        self._loop.call_later(random.uniform(0, cluster.PULSE_S), self._pulse)

    async def run(self) -> None:
        swarm = self._swarm
        while True:
            with contextlib.suppress(OSError):
                async with swarm.dials:
                    channel = await self._open()
                self._channel = channel
                swarm.connected += 1
                try:
                    await channel.follow(_from_leader, self._hear)
                finally:
                    channel.abort()
                    self._channel = None
                    swarm.connected -= 1
                    swarm.dropped += 1
            await asyncio.sleep(0.1)

    async def _open(self) -> Channel:
        channel = await self._swarm.link.connect(*self._swarm.leader)
        channel.send(cluster.Greeting("uplink", self._swarm.cluster_id, self._info.id))
        channel.send(cluster.Hello(self._info, "boot", 0))
        if not isinstance(answer := await channel.receive(_from_leader), cluster.View):
            channel.abort()
            raise ConnectionError(answer)
        self._vigil, self._crowded = Vigil(), answer.crowded
        channel.send(grants.Inventory("keeper", self._last_grant, list(self._held.values())))
        return channel

    def _hear(self, message: cluster.FromLeader) -> None:
        self._vigil.heard = True
        if isinstance(message, cluster.View):
            self._crowded = message.crowded
        elif isinstance(message, grants.Grant):
            self._swarm.grants += 1
            self._last_grant, self._held[message.id] = message.id, grants.Report(message.id, 0, [])
            count = sum(len(run.indexes) for run in message.runs)
            each_s = self._swarm.task_s * random.uniform(0.5, 1.5)
            self._loop.call_later(count * each_s, self._finish, message.id, count, each_s)
        elif isinstance(message, grants.Recorded) and (report := self._held.pop(message.grant, None)):
            self._swarm.recorded += len(report.outcomes)

    def _finish(self, grant: int, count: int, each_s: float) -> None:
        outcome = Outcome(Ending.EXITED, 0, None, (now := time.time()) - each_s, now, each_s, 1 << 20)
        self._held[grant] = report = grants.Report(grant, 0, [outcome] * count, closed=True)
        self._vigil.reported = True
        self._send(report)

    def _pulse(self) -> None:
        self._loop.call_later(cluster.PULSE_S, self._pulse)
        if not self._channel or not self._vigil.beat(self._crowded):
            return
        if self._vigil.expired:
            self._channel.abort()
        tasks = Usage(1 << 30, 2 << 30, len(self._held))
        node = Usage(tasks.physical_bytes + (1 << 29), 4 << 30, tasks.cpus + random.uniform(0, 0.1))
        self._send(cluster.Pulse(utilization=Utilization(node, tasks)))

    def _send(self, message: cluster.ToLeader) -> None:
        if self._channel:
            self._channel.queue(message)
            self._channel.flush()
