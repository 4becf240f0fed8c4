"""The etcd engine. Voters are only candidates: whichever holds the leased key leads."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from ....protocol.channel import Channel
from ....protocol.launch import EtcdSettings, Launch, Peer
from .. import voters
from ..interface import Machine, Standing
from ..records import Entry, Kind
from ..replica import disk_problem
from .follower import DiskError, Follower, own_disk
from .gateway import EtcdError
from .keyspace import Keyspace, State
from .leadership import Leadership, stand

# A follower hears at once of a new leader, but takes entries in lumps: being told of each one would cost
# etcd more than storing it. Looking also shows an etcd that is gone.
CHECK_S = 0.5
_REST_S = 0.02
_RETRY_S = 0.3
_GONE_REMEMBERED = 10_000


class EtcdLedger:
    def __init__(self, launch: Launch, settings: EtcdSettings, machine: Machine) -> None:
        self._node = launch.node
        self._machine = machine
        self._keyspace = Keyspace(launch, settings)
        self._follower = Follower(launch, machine, self._keyspace)
        self._leadership: Leadership | None = None
        self._lease: int | None = None
        self._standing = Standing()
        self._news = asyncio.Event()
        self._started_at = time.monotonic()
        self._live: set[str] = set()
        self._gone: dict[str, float] = {}  # since when
        self._dead: set[str] = set()  # those of them that did not say goodbye

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._lead(*await self._follow())
                except (EtcdError, DiskError) as error:
                    disk = isinstance(error, DiskError)
                    problem = disk_problem(str(error)) if disk else str(error)
                    self._publish(replace(self._standing, leader=None, problem=problem, disk_failed=disk))
                    await self._release()
                    await asyncio.sleep(_RETRY_S)
        finally:
            self._leadership = None
            await self._release()
            self._keyspace.close()
            self._follower.witness.close()

    def append(self, entry: bytes) -> None:
        if self._leadership:
            self._leadership.append(entry)

    def compact(self, index: int) -> None:
        if self._leadership:
            self._leadership.checkpointed(index)

    def set_peers(self, peers: Sequence[Peer]) -> None:
        for peer in peers:
            self._dead.discard(peer.id)
            if peer.state in ("dead", "left"):
                self._live.discard(peer.id)
                self._gone.setdefault(peer.id, time.monotonic())
                if peer.state == "dead":
                    self._dead.add(peer.id)
            else:
                self._live.add(peer.id)
                self._gone.pop(peer.id, None)
        while len(self._gone) > _GONE_REMEMBERED:
            del self._gone[oldest := next(iter(self._gone))]
            self._dead.discard(oldest)
        if self._standing.leader in self._gone:
            self._news.set()

    def set_candidates(self, nodes: Sequence[str]) -> None:
        if self._leadership:
            self._leadership.policy.set_candidates(nodes)
            self._leadership.review()

    def retire(self, node: str) -> None:
        if self._leadership:
            self._leadership.policy.retire(node)
            self._leadership.review()

    async def serve(self, node: str, channel: Channel) -> None:
        """Only a node that runs the embedded engine by mistake dials this one."""
        channel.close()

    async def _follow(self) -> tuple[State, int]:
        """Returns when this node has taken the lead, with its lease."""
        await self._release()
        watching = asyncio.create_task(self._watch())
        try:
            while True:
                self._news.clear()
                state = await self._follower.catch_up()
                if self._should_stand(state):
                    self._lease = lease = await self._keyspace.grant_lease()
                    if won := await stand(self._keyspace, state, self._node, lease):
                        return won, lease
                    await self._release()
                else:
                    self._report(state)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(CHECK_S):
                            await self._news.wait()
                await asyncio.sleep(_REST_S)
        finally:
            watching.cancel()

    async def _watch(self) -> None:
        while True:
            await self._keyspace.watch(self._news.set)
            await asyncio.sleep(_RETRY_S)

    def _should_stand(self, state: State) -> bool:
        if self._node not in state.head.voters:
            return False
        if state.leader in (None, self._node):
            return True
        # Writes are fenced, so there is no need to wait for the lease of a leader that most cannot reach.
        return state.leader in self._gone and len(self._live) > len(self._dead)

    async def _lead(self, state: State, lease: int) -> None:
        follower, tip = self._follower, state.tip
        with own_disk():
            follower.witness.see(tip)
        follower.apply(tip.index, tip.written, [Entry(tip.term, Kind.OPENING)])
        leadership = Leadership(self._node, state, self._keyspace, follower, self._machine, self._health)
        self._report(state)
        self._leadership = leadership
        self._machine.lead(tip.term)
        self._report(state)
        try:
            await leadership.run(lease, lambda: self._report(leadership.state))
        except (EtcdError, DiskError):
            self._depose()
            raise
        self._depose()

    def _depose(self) -> None:
        self._leadership = None
        self._machine.depose()
        self._publish(replace(self._standing, leader=None))

    async def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            await self._keyspace.revoke_lease(lease)

    def _health(self, node: str) -> voters.Health:
        """By gossip, since voters do not talk to each other."""
        if node in self._live or node == self._node:
            return voters.Health(0, level=True)
        away = time.monotonic() - self._gone.get(node, self._started_at)
        return voters.Health(0, stuck=away >= voters.REPLACE_AFTER_S)

    def _report(self, state: State) -> None:
        leader = None if state.leader == self._node and not self._leadership else state.leader
        problem = self._leadership.policy.problem if self._leadership else None
        self._publish(Standing(state.tip.term, leader, state.head.voters, state.head.voters, problem))

    def _publish(self, standing: Standing) -> None:
        if standing != self._standing:
            self._standing = standing
            self._machine.observe(standing)
