"""Common knowledge, found without every member hearing from every other.

Members with equal cloud hashes have equal rings. Each counts how many of its successors, without a gap, are
known to have its hash, and reports that count. Asking the first successor that is not covered adds that
one's count to one's own. So the count doubles at each step, and covers the ring after log N steps.
"""

import math

from .messages import Datagram, Kind
from .outbox import Letter, Outbox
from .table import Table

_PAUSE_S = 0.02
_PAUSE_S_MAX = 1.0


class Agreement:
    def __init__(self, table: Table, outbox: Outbox) -> None:
        self._table = table
        self._outbox = outbox
        self._cloud = table.cloud
        self._agreed = 0
        self._pause = _PAUSE_S
        self._due = -math.inf

    @property
    def agreed(self) -> int:
        return self._agreed if self._cloud == self._table.cloud else 0

    @property
    def common(self) -> bool:
        return self.agreed >= len(self._table.ring) - 1

    def deadline(self) -> float:
        return math.inf if self.common else self._due

    def tick(self, now: float) -> None:
        self._follow_table(now)
        if self.deadline() <= now:
            self._outbox.send(Letter(self._table.ahead(self._agreed + 1), Kind.PING, echo=now))
            self._pause = min(self._pause * 1.5, _PAUSE_S_MAX)
            self._due = now + self._pause

    def receive(self, datagram: Datagram, now: float) -> None:
        """The sender must be a live member."""
        self._follow_table(now)
        others = len(self._table.ring) - 1
        if datagram.cloud != self._cloud:
            if self.common:
                self._hurry(now)
            self._agreed = min(self._agreed, self._table.distance(datagram.sender) - 1)
        elif not self.common:
            distance = self._table.distance(datagram.sender)
            reach = min(distance + datagram.agreed, others)
            if distance <= self._agreed + 1 <= reach:
                self._agreed = reach
                self._hurry(now)

    def _follow_table(self, now: float) -> None:
        if self._cloud != self._table.cloud:
            self._cloud, self._agreed = self._table.cloud, 0
            self._hurry(now)

    def _hurry(self, now: float) -> None:
        self._pause = _PAUSE_S
        self._due = now + _PAUSE_S
