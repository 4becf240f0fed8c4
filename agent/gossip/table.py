"""The member table, with everything that is derived from it kept up to date at each change."""

import bisect
import functools
import hashlib

from ...protocol.heartbeat import Heartbeat
from .messages import Record

MEMBERS_MAX = 20_000
GONE_MAX = 1_000
KEPT_S = {"dead": 24 * 3600.0, "left": 3600.0}

_HASH_MASK = (1 << 64) - 1


@functools.lru_cache(maxsize=4096)
def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


class Table:
    """Live members stand on a ring in the order of their ids. This node is always one of them.

    `cloud` and `digest` are sums of SHA-256 prefixes. Unlike a hash of the sorted list, a sum follows a
    change in constant time, and two sets of members collide no more often.
    """

    def __init__(self, me: Record) -> None:
        self.me = me
        self.records: dict[str, Record] = {}
        self.ring: list[str] = []
        self.cloud = 0
        self.digest = 0
        self.gone: dict[str, float] = {}  # since when each dead or departed member has been so
        self.heartbeats: dict[str, Heartbeat] = {}
        self.changed: dict[str, None] = {}  # ids, until somebody takes them
        self._holders: dict[str, tuple[str, ...]] = {}  # the live members of each name
        self.put(me, 0.0)

    def put(self, record: Record, now: float) -> None:
        old = self.records.get(record.id)
        if old is None and len(self.records) >= MEMBERS_MAX:
            return
        if old is not None:
            if old.id not in self.gone:
                self._count(old, -1)
            if old.boot != record.boot:
                self.heartbeats.pop(record.id, None)
        self.records[record.id] = record
        self.changed[record.id] = None
        if record.id == self.me.id:
            self.me = record
        if record.live or record.id == self.me.id:
            self.gone.pop(record.id, None)
            self._count(record, 1)
        else:
            self.gone.setdefault(record.id, now)
            if len(self.gone) > GONE_MAX:
                self.forget(next(iter(self.gone)))

    def forget(self, node: str) -> None:
        """Drop a member, unless it is live."""
        if self.gone.pop(node, None) is not None:
            del self.records[node]
            self.heartbeats.pop(node, None)
            self.changed.pop(node, None)

    def expire(self, now: float) -> None:
        for node, since in list(self.gone.items()):
            if now - since > KEPT_S[self.records[node].state]:
                self.forget(node)

    def _count(self, record: Record, sign: int) -> None:
        self.cloud = (self.cloud + sign * _hash(record.id)) & _HASH_MASK
        version = _hash(f"{record.id} {record.boot} {record.incarnation}")
        self.digest = (self.digest + sign * version) & _HASH_MASK
        name = record.name.casefold()
        holders = tuple(node for node in self._holders.pop(name, ()) if node != record.id)
        self.changed.update(dict.fromkeys(holders))
        if sign > 0:
            bisect.insort(self.ring, record.id)
            holders += (record.id,)
        else:
            del self.ring[bisect.bisect_left(self.ring, record.id)]
        if holders:
            self._holders[name] = holders

    @property
    def alone(self) -> bool:
        return len(self.ring) == 1

    def holder(self, name: str) -> Record | None:
        """The live member that has had this name for longest."""
        holders = [self.records[node] for node in self._holders.get(name.casefold(), ())]
        return min(holders, key=lambda record: record.age, default=None)

    def ahead(self, steps: int) -> Record:
        """The live member so many places after this node."""
        return self.records[self.ring[(bisect.bisect_left(self.ring, self.me.id) + steps) % len(self.ring)]]

    def distance(self, node: str) -> int:
        """How many places after this node that id stands, or would stand."""
        places = bisect.bisect_left(self.ring, node) - bisect.bisect_left(self.ring, self.me.id)
        return places % len(self.ring)
