"""Indexes that answer for all hosts at once. A set of hosts is an int with one bit a host, so that
filtering 10,000 of them takes a few machine-speed ANDs instead of a loop."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from .cores import positions
from .room import Room

EVERY = -1


@lru_cache(1024)
def _ones(number: int) -> tuple[int, ...]:
    return tuple(positions(number))


class Column:
    """A number for each host, stored as one set of hosts for each binary digit."""

    __slots__ = ("_digits",)

    def __init__(self) -> None:
        self._digits: list[int] = []

    def change(self, host: int, old: int, new: int) -> int:
        digits, flipped = self._digits, old ^ new
        if flipped >> len(digits):
            digits += [0] * (flipped.bit_length() - len(digits))
        for digit in _ones(flipped):
            digits[digit] ^= host
        return new

    def at_least(self, hosts: int, amount: int) -> int:
        if amount <= 0:
            return hosts
        digits, place = self._digits, amount.bit_length() - 1
        if place >= len(digits):
            return 0
        # From the highest digit down, for as long as some host's number begins as `amount` does.
        more = 0
        for digit in digits[place + 1 :]:
            more |= digit
        more &= hosts
        level = (hosts ^ more) & digits[place]
        amount ^= 1 << place
        while level and amount:
            place -= 1
            if amount >> place:
                level &= digits[place]
                amount ^= 1 << place
            elif higher := level & digits[place]:
                more |= higher
                level ^= higher
        return more | level

    def smallest(self, hosts: int) -> int:
        """Those of `hosts` whose number is lowest."""
        for digit in reversed(self._digits):
            hosts = hosts ^ (hosts & digit) or hosts
        return hosts


@dataclass(slots=True, eq=False)
class _Amounts:
    host: int
    roomy: bool = False
    cpus: int = 0
    cores: int = 0
    share: int = 0
    idle: int = 0
    memory: int = 0
    gpus: int = 0
    resources: dict[str, int] = field(default_factory=dict[str, int])


class RoomIndex:
    """A room of each host, by what it holds. Call `refresh` before reading a column: they are brought up to
    date only then, as a short task's successor mostly undoes what its end changed."""

    def __init__(self) -> None:
        self.roomy = 0  # the hosts with any CPU to give. The columns are not kept up for the others
        self.cpus = Column()
        self.cores = Column()
        self.share = Column()  # the most that is left of a shared CPU
        self.idle = Column()  # 1 if all offered CPUs are free
        self.memory = Column()
        self.gpus = Column()
        self.resources: dict[str, Column] = {}
        self._entered: dict[int, _Amounts] = {}
        self._stale: dict[_Amounts, Room] = {}

    def enter(self, slot: int, host: int, room: Room | None) -> None:
        """The host has this room now. None takes it out."""
        known = self._entered.get(slot)
        if known is None:
            known = self._entered[slot] = _Amounts(host)
        if room is not None and room.millicpus:
            self._stale[known] = room
            if not known.roomy:
                self.roomy ^= host
                known.roomy = True
        elif known.roomy:
            self._stale.pop(known, None)
            self.roomy ^= host
            known.roomy = False

    def refresh(self) -> None:
        while self._stale:
            self._record(*self._stale.popitem())

    def _record(self, known: _Amounts, room: Room) -> None:
        host = known.host
        if (cpus := room.cpus.bit_count()) != known.cpus:
            known.cpus = self.cpus.change(host, known.cpus, cpus)
        if (cores := room.layout.count_whole(room.cpus)) != known.cores:
            known.cores = self.cores.change(host, known.cores, cores)
        if (share := max(0, *room.shares.values()) if room.shares else 0) != known.share:
            known.share = self.share.change(host, known.share, share)
        if (idle := room.cpus == room.layout.offered) != known.idle:
            known.idle = self.idle.change(host, known.idle, idle)
        if room.memory != known.memory:
            known.memory = self.memory.change(host, known.memory, max(room.memory, 0))
        if len(room.gpus) != known.gpus:
            known.gpus = self.gpus.change(host, known.gpus, len(room.gpus))
        if room.resources != known.resources:
            old, new = known.resources, {name: max(count, 0) for name, count in room.resources.items()}
            for name in old | new:
                self.resources.setdefault(name, Column()).change(host, old.get(name, 0), new.get(name, 0))
            known.resources = new


Trait = tuple[str, Hashable]  # such as ("label", ("rack", "7"))


class Traits:
    """The hosts that have each fact, for facts that do not depend on bookings."""

    def __init__(self) -> None:
        self.version = 0
        self._hosts: defaultdict[str, dict[Any, int]] = defaultdict(dict)
        self.ids_version = 0

    def replace(self, host: int, old: Iterable[Trait], new: Iterable[Trait]) -> None:
        before, after = dict.fromkeys(old), dict.fromkeys(new)
        for kind, value in [trait for trait in before | after if (trait in before) != (trait in after)]:
            values = self._hosts[kind]
            if hosts := values.pop(value, 0) ^ host:
                values[value] = hosts
            self.version += 1
            if kind == "id":
                self.ids_version += 1

    def having(self, kind: str, value: Hashable) -> int:
        return self._hosts[kind].get(value, 0)

    def having_any(self, kind: str, values: Iterable[Hashable]) -> int:
        hosts = 0
        for value in values:
            hosts |= self.having(kind, value)
        return hosts

    def values(self, kind: str) -> dict[Any, int]:
        return self._hosts[kind]


class Targets:
    """The nodes that have a queued task of an --each-node job. Taking one is quick at any size."""

    def __init__(self, positions: Iterable[tuple[str, int]]) -> None:
        self.positions = dict(positions)  # of each node's task
        self._taken: list[str] = []
        self._hosts, self._ids_version = 0, -1

    def take(self, node: str) -> int:
        self._taken.append(node)
        return self.positions.pop(node)

    def hosts(self, traits: Traits) -> int:
        if self._ids_version != traits.ids_version:
            self._hosts, self._ids_version = traits.having_any("id", self.positions), traits.ids_version
        self._hosts &= ~traits.having_any("id", self._taken)
        self._taken.clear()
        return self._hosts
