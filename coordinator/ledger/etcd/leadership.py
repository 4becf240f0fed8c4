"""One term as leader: write batches, hold the lease, choose the voters, and keep etcd's size level."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ..files import remove_soon
from ..interface import Machine
from ..log import ENTRY_OVERHEAD_BYTES, split
from ..records import Entry, Kind, Voter
from ..voters import Health, Policy
from .follower import Follower, own_disk
from .gateway import EtcdError
from .keyspace import BATCH_BYTES, LEASE_S, Keyspace, State
from .records import PAST_TERMS, Batch, Head, Snapshot, Tip

SNAPSHOT_AFTER_BYTES = 4 << 20  # of log, or the last snapshot's size if that is more
SHARED_HISTORY_S = 300.0
_REVIEW_S = 1.0
_POLICY_STEPS = 16
_SNAPSHOT_RETRY_S = 5.0
_logger = logging.getLogger(__name__)


async def stand(keyspace: Keyspace, state: State, node: str, lease: int) -> State | None:
    """Take the lead from a state that this node has applied, with an entry that opens the term."""
    last = state.tip
    tip = Tip(last.term + 1, secrets.randbits(63), last.index + 1, last.written + ENTRY_OVERHEAD_BYTES)
    head = msgspec.structs.replace(state.head, past=(*state.head.past, last)[-PAST_TERMS:])
    batch = Batch(tip.index, tip.written, [Entry(tip.term, Kind.OPENING)])
    return await keyspace.change(state, head=head, append=(tip, batch), leader=(node, lease))


class Leadership:
    def __init__(
        self,
        node: str,
        state: State,
        keyspace: Keyspace,
        follower: Follower,
        machine: Machine,
        health: Callable[[str], Health],
    ) -> None:
        self.state = state
        self.policy = Policy(node, needs_majority=False)
        self._keyspace = keyspace
        self._follower = follower
        self._machine = machine
        self._health = health
        self._pending: deque[Entry] = deque()
        self._work = asyncio.Event()
        self._review_at = 0.0
        self._snapshot_due = asyncio.Event()
        self._uploaded: Snapshot | None = None
        self._stored = asyncio.Event()

    def append(self, entry: bytes) -> None:
        self._pending.extend(Entry(self.state.tip.term, *part) for part in split(entry, BATCH_BYTES // 2))
        self._work.set()

    def review(self) -> None:
        self._review_at = 0.0
        self._work.set()

    def checkpointed(self, index: int) -> None:
        snapshot = self.state.head.snapshot or Snapshot("", 0, 0, 0, 0)
        grown = self.state.tip.written - snapshot.written
        if index > snapshot.index and grown >= max(SNAPSHOT_AFTER_BYTES, snapshot.size):
            self._snapshot_due.set()

    async def run(self, lease: int, reviewed: Callable[[], None]) -> None:
        """Returns, or raises, once the lead is lost."""
        jobs = (self._write(reviewed), self._hold(lease), self._take_snapshots())
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        done.pop().result()

    async def _hold(self, lease: int) -> None:
        while await self._keyspace.renew_lease(lease):
            if time.monotonic() >= self._review_at:
                self._work.set()
            await asyncio.sleep(LEASE_S / 6)

    async def _write(self, reviewed: Callable[[], None]) -> None:
        """One transaction at a time, with all that has gathered. An empty one checks the lead."""
        while True:
            self._work.clear()
            reviewing = time.monotonic() >= self._review_at
            head = self._next_head() if reviewing else None
            append = self._next_batch() if self._pending else None
            began = time.monotonic()
            if (state := await self._keyspace.change(self.state, head=head, append=append)) is None:
                return
            self.state = state
            if append:
                with own_disk():
                    self._follower.witness.see(state.tip)
                self._machine.synced(time.monotonic() - began)
                self._follower.apply(append[1].first, append[1].written, append[1].entries)
            if reviewing:
                reviewed()
                if self._uploaded == state.head.snapshot:
                    self._stored.set()
            if not self._pending:
                await self._work.wait()

    def _next_batch(self) -> tuple[Tip, Batch]:
        entries, size = list[Entry](), ENTRY_OVERHEAD_BYTES
        while self._pending and size < BATCH_BYTES:
            entries.append(self._pending.popleft())
            size += len(entries[-1].data) + ENTRY_OVERHEAD_BYTES
        last = self.state.tip
        tip = Tip(last.term, last.token, last.index + len(entries), last.written + size)
        return tip, Batch(last.index + 1, tip.written, entries)

    def _next_head(self) -> Head | None:
        self._review_at = time.monotonic() + _REVIEW_S
        head, policy = self.state.head, self.policy
        voters = tuple(Voter(node, 0) for node in head.voters)
        for _ in range(_POLICY_STEPS):  # nobody has to catch up first, so take them all at once
            nodes = (*(voter.node for voter in voters), *policy.learners)
            before = (voters, policy.learners)
            voters = policy.step(voters, {node: self._health(node) for node in nodes})
            if before == (voters, policy.learners):
                break
        changed = msgspec.structs.replace(
            head, voters=tuple(voter.node for voter in voters), snapshot=self._uploaded or head.snapshot
        )
        return None if changed == head else changed

    async def _take_snapshots(self) -> None:
        history: deque[tuple[float, int]] = deque([(time.monotonic(), self.state.revision)])
        while True:
            await self._snapshot_due.wait()
            path = self._follower.scratch / secrets.token_hex(8)
            try:
                index = await self._machine.export_snapshot(path)
                self._uploaded = await self._keyspace.upload(path, index, self.state.tip, self.state)
            except (OSError, EtcdError) as error:
                _logger.warning("could not store a snapshot in etcd: %s", error)
                await asyncio.sleep(_SNAPSHOT_RETRY_S)
                continue
            finally:
                remove_soon(path)
            self._stored.clear()
            self.review()
            await self._stored.wait()
            self._snapshot_due.clear()
            history.append((time.monotonic(), self.state.revision))
            with suppress(EtcdError):
                await self._drop_history(history)

    async def _drop_history(self, history: deque[tuple[float, int]]) -> None:
        """Deleted values fill etcd until it is compacted. That affects all its users, so theirs get time."""
        age = SHARED_HISTORY_S if await self._keyspace.has_other_users() else 0
        revision = None
        while history and time.monotonic() - history[0][0] >= age:
            revision = history.popleft()[1]
        if revision:
            await self._keyspace.drop_history(revision)
