"""What the machines want done, and the rumours that ride on their datagrams."""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from .messages import Datagram, Kind, Record, Request, Rumour
from .settings import Address
from .table import Table

RUMOURS_MAX = 512
URGENT_FANOUT = 5

_PUSH_PAUSE_S = 0.025
_PUSH_FANOUT = 3


@dataclass(slots=True)
class Actions:
    """The shell's work after an event. `Node.remembered` must be durable before a proposal or vote leaves."""

    datagrams: list[tuple[Address, Datagram]] = field(default_factory=list[tuple[Address, Datagram]])
    # The host of an announcement may be a name. None means by broadcast.
    announcements: list[tuple[Address | None, Datagram]] = field(
        default_factory=list[tuple[Address | None, Datagram]]
    )
    calls: list[tuple[Address, Request]] = field(default_factory=list[tuple[Address, Request]])
    knocks: list[Record] = field(default_factory=list[Record])  # open a TCP connection; report a refusal
    changed: list[str] = field(default_factory=list[str])  # members' ids


class Letter(NamedTuple):
    """A datagram that has yet to get its header and rumours."""

    to: Record
    kind: Kind
    about: str = ""
    echo: float = 0.0
    heartbeat: bool = False
    claim: Record | None = None  # a rumour that this receiver must get
    address: Address | None = None  # of the datagram that this answers


@dataclass(slots=True)
class _Queued:
    rumour: Rumour
    size: int
    sends: int


def size(message: object) -> int:
    return len(msgspec.msgpack.encode(message))


class Outbox:
    """News is pushed at once to a few members, and then repeated a number of times that grows with log N."""

    def __init__(self, table: Table, rng: random.Random) -> None:
        self.letters: list[Letter] = []
        self._table = table
        self._rng = rng
        self._rumours: dict[object, _Queued] = {}  # oldest first
        self._pushed = -math.inf

    def send(self, letter: Letter) -> None:
        self.letters.append(letter)

    def spread(self, rumour: Rumour) -> None:
        key = rumour.id if isinstance(rumour, Record) else (rumour.host, rumour.port)
        self._rumours.pop(key, None)
        self._rumours[key] = _Queued(rumour, size(rumour), 2 + len(self._table.ring).bit_length())
        if len(self._rumours) > RUMOURS_MAX:  # a state exchange makes up for it
            del self._rumours[next(iter(self._rumours))]

    def take(self, room: int) -> list[Rumour]:
        """The newest rumours that fit in so many bytes."""
        taken: list[Rumour] = []
        spent: list[object] = []
        for key, queued in reversed(self._rumours.items()):
            if queued.size > room:
                break
            room -= queued.size
            taken.append(queued.rumour)
            queued.sends -= 1
            if not queued.sends:
                spent.append(key)
        for key in spent:
            del self._rumours[key]
        return taken

    def silence(self) -> None:
        self._rumours.clear()

    def push(self, fanout: int = _PUSH_FANOUT) -> None:
        """The next member on the ring is always told, so that chance leaves nobody out."""
        size = len(self._table.ring)
        if size > 1:
            for steps in [1, *self._rng.sample(range(2, size), min(fanout - 1, size - 2))]:
                self.send(Letter(self._table.ahead(steps), Kind.NEWS))

    def deadline(self) -> float:
        return self._pushed + _PUSH_PAUSE_S if self._rumours else math.inf

    def tick(self, now: float) -> None:
        if self._table.alone:
            self.silence()
        elif self.deadline() <= now:
            self._pushed = now
            self.push()
