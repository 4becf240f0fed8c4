"""Whom to announce this node to, and when to exchange member tables."""

import math
import random

from .admission import Identity
from .messages import Record
from .settings import Address, Settings
from .table import KEPT_S, Table

PEERS_REMEMBERED = 16

_SEARCH_S_MIN = 0.1
_SEARCH_S_MAX = 2.0
_BEACON_S = 2.0  # between two announcements of the whole cluster, whatever its size
_SEARCH_CALLS = 4  # at once; these may well go to hosts that are off
_CALL_TURN_S = 2.0
_CALL_PAUSE_S = 0.25  # between two calls to one address
_CALLS_PER_S = 10.0
_FIRST_ANSWER_S = 0.3  # for a cluster to answer the first broadcast
_FIRST_CALLS_S = 1.0  # for the first calls to succeed or fail
_RESPONDERS = 2


class Discovery:
    """A node that is alone, unsettled or without a cluster searches eagerly. A member announces rarely."""

    def __init__(
        self,
        settings: Settings,
        peers: tuple[Address, ...],
        table: Table,
        rng: random.Random,
        broadcasts: bool,
        now: float,
    ) -> None:
        self.announcements: list[Address | None] = []
        self.calls: list[Address] = []
        self._join = settings.join
        self._peers = peers  # from before the restart, until they turn up
        self._remembered = peers
        self._table = table
        self._rng = rng
        self._broadcasts = broadcasts and not settings.join
        self._began = now
        self._due = now
        self._pause = _SEARCH_S_MIN
        self._open_calls: dict[Address, float] = {}  # when each began
        self._searches: set[Address] = set()  # those of them that no datagram prompted
        self._again: Address | None = None  # whose open call is out of date
        self._called: dict[Address, float] = {}
        self._allowance = _CALLS_PER_S
        self._allowance_time = now
        self._differing_since = math.inf

    def deadline(self) -> float:
        return self._due

    def listened_until(self) -> float:
        """When a node that has met no member may conclude that there is none."""
        if self._open_calls:
            return self._began + _FIRST_CALLS_S
        return self._began + (_FIRST_ANSWER_S if self._broadcasts or self._peers else 0.0)

    def tick(self, identity: Identity, founded: bool, now: float) -> None:
        if self._due > now:
            return
        outside = self._table.alone or not identity.settled
        if outside:
            self._search(identity.rival, now)
        else:
            self._beacon(now)
        self._pause = min(self._pause * 2, _SEARCH_S_MAX) if outside or not founded else _BEACON_S / 2
        self._due = now + self._pause * self._rng.uniform(0.75, 1.25)

    def _search(self, rival: Record | None, now: float) -> None:
        table = self._table
        absent = self._absent() or [each for each in self._remembered if each != table.me.address]
        self.announcements += self._broadcast_or_join() + self._draw(absent, PEERS_REMEMBERED)
        # Only a call can tell a wrong key from silence.
        members = [table.records[node].address for node in table.ring if node != table.me.id]
        rivals = [rival.address] if rival else []
        for address in rivals + self._draw(members, 1) + self._draw(list(self._join) or absent, 2):
            if address not in self._open_calls and len(self._searches) < _SEARCH_CALLS:
                self.call(address, now, urgent=True)
                self._searches |= {address} & self._open_calls.keys()

    def _beacon(self, now: float) -> None:
        """Finds the other side of a partition, and lets hosts that are kept out learn why."""
        size = len(self._table.ring)
        if now > self._began + KEPT_S["dead"]:
            self._peers = ()
        if self._rng.random() < 0.5 / size:
            self.announcements += self._broadcast_or_join()
        if (self._peers or self._table.gone) and self._rng.random() * size < len(absent := self._absent()):
            self.announcements += self._draw(absent, 1)

    def _broadcast_or_join(self) -> list[Address | None]:
        return [None] if self._broadcasts else [*self._draw(list(self._join), 8)]

    def _absent(self) -> list[Address]:
        """Where dead members were, and the peers from before the restart that have not turned up."""
        records = self._table.records
        if self._peers:
            known = {record.address for record in records.values()}
            self._peers = tuple(address for address in self._peers if address not in known)
        dead = [records[node].address for node in self._table.gone if records[node].state == "dead"]
        return [*self._peers, *dead]

    def _draw(self, addresses: list[Address], count: int) -> list[Address]:
        return self._rng.sample(addresses, min(count, len(addresses)))

    def worth_remembering(self) -> tuple[Address, ...]:
        """With this node's own address, at which a copy of its folder will look for the original."""
        table = self._table
        live = [table.ahead(steps).address for steps in range(min(len(table.ring), PEERS_REMEMBERED))]
        addresses = [address for address in dict.fromkeys(live + self._absent()) if address[0]]
        self._remembered = tuple(sorted(addresses[:PEERS_REMEMBERED]))
        return self._remembered

    def meet(self, node: str, address: Address, broadcast: bool, now: float) -> None:
        """An unknown boot id was heard. Every member hears a broadcast, so only a few take it up."""
        if not broadcast or self._table.distance(node) <= _RESPONDERS:
            self.call(address, now)

    def compare(self, equal: bool, address: Address, now: float) -> None:
        """Tables differ while a rumour travels. They are exchanged if that lasts."""
        if equal:
            self._differing_since = math.inf
        elif now >= self._differing_since + _CALL_PAUSE_S + len(self._table.ring) / 1000:
            self._differing_since = math.inf
            self.call(address, now)
        else:
            self._differing_since = min(self._differing_since, now)

    def call(self, address: Address, now: float, urgent: bool = False) -> None:
        """Ask for an exchange. Datagrams can cause this, so its rate is bounded."""
        earned = (now - self._allowance_time) * _CALLS_PER_S
        self._allowance, self._allowance_time = min(self._allowance + earned, _CALLS_PER_S), now
        self._called = {called: at for called, at in self._called.items() if now < at + _CALL_PAUSE_S}
        # One at a time, or handshakes swamp hosts that are short of CPU and then all time out. A call that
        # hangs lets one more pass.
        began = [at for called, at in self._open_calls.items() if called not in self._searches]
        busy = len(began) > 1 or any(now < at + _CALL_TURN_S for at in began)
        if address in self._open_calls or address == self._table.me.address:
            if urgent:
                self._again = address
        elif urgent or not (busy or address in self._called or self._allowance < 1):
            self._allowance = max(self._allowance - 1, 0)
            self._called[address] = now
            self._open_calls[address] = now
            self.calls.append(address)

    def call_ended(self, address: Address, now: float) -> None:
        self._open_calls.pop(address, None)
        self._searches.discard(address)
        if address == self._again:
            self._again = None
            self.call(address, now, urgent=True)

    @property
    def calling(self) -> bool:
        return bool(self._open_calls)
