"""Indexes that answer for all hosts at once. A set of hosts is an int with one bit a host, so that
filtering 10,000 of them takes a few machine-speed ANDs instead of a loop."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from .room import Room

EVERY = -1


class Column:
    """A number for each host, stored as one set of hosts for each binary digit."""

    __slots__ = ("_digits",)

    def __init__(self) -> None:
        self._digits: list[int] = []

    def change(self, host: int, old: int, new: int) -> None:
        digits, flipped = self._digits, old ^ new
        if flipped.bit_length() > len(digits):
            digits += [0] * (flipped.bit_length() - len(digits))
        while flipped:
            digit = flipped.bit_length() - 1
            digits[digit] ^= host
            flipped ^= 1 << digit

    def at_least(self, hosts: int, amount: int) -> int:
        if amount <= 0:
            return hosts
        if amount.bit_length() > len(self._digits):
            return 0
        # Digit by digit from the lowest 1 of `amount`: a higher digit overrules all below it.
        first = (amount & -amount).bit_length() - 1
        enough = self._digits[first]
        amount >>= first
        for digit in self._digits[first + 1 :]:
            amount >>= 1
            enough = enough & digit if amount & 1 else enough | digit
        return hosts & enough

    def smallest(self, hosts: int) -> int:
        """Those of `hosts` whose number is lowest."""
        for digit in reversed(self._digits):
            hosts = hosts ^ (hosts & digit) or hosts
        return hosts


class RoomIndex:
    """A room of each host, by what it holds."""

    def __init__(self) -> None:
        self.cpus = Column()
        self.cores = Column()
        self.share = Column()  # the most that is left of a shared CPU
        self.idle = Column()  # 1 if all offered CPUs are free
        self.memory = Column()
        self.gpus = Column()
        self.resources: dict[str, Column] = {}
        self._fixed = (self.cpus, self.cores, self.share, self.idle, self.memory, self.gpus)
        self._nothing: tuple[tuple[int, ...], dict[str, int]] = (0,) * len(self._fixed), {}
        self._entered: dict[int, tuple[tuple[int, ...], dict[str, int]]] = {}

    def enter(self, slot: int, host: int, room: Room | None) -> None:
        """Bring one host up to date. None takes it out."""
        amounts, resources = self._nothing
        if room is not None:
            amounts = (
                room.cpus.bit_count(),
                room.layout.count_whole(room.cpus),
                max(0, *room.shares.values()) if room.shares else 0,
                0 < room.cpus == room.layout.offered,
                max(room.memory, 0),
                len(room.gpus),
            )
            if room.resources:
                resources = {name: count for name, count in room.resources.items() if count > 0}
        old_amounts, old_resources = self._entered.get(slot, self._nothing)
        self._entered[slot] = amounts, resources
        for column, old, new in zip(self._fixed, old_amounts, amounts, strict=True):
            if old != new:
                column.change(host, old, new)
        if old_resources != resources:
            for name in old_resources | resources:
                column = self.resources.setdefault(name, Column())
                column.change(host, old_resources.get(name, 0), resources.get(name, 0))


Trait = tuple[str, Hashable]  # such as ("label", ("rack", "7"))


class Traits:
    """The hosts that have each fact, for facts that do not depend on bookings."""

    def __init__(self) -> None:
        self.version = 0
        self._hosts: defaultdict[str, dict[Any, int]] = defaultdict(dict)
        self._last_ids: tuple[frozenset[str], int] = frozenset(), 0

    def replace(self, host: int, old: Iterable[Trait], new: Iterable[Trait]) -> None:
        before, after = dict.fromkeys(old), dict.fromkeys(new)
        for kind, value in [trait for trait in before | after if (trait in before) != (trait in after)]:
            values = self._hosts[kind]
            if hosts := values.pop(value, 0) ^ host:
                values[value] = hosts
            self.version += 1
            if kind == "id":
                self._last_ids = frozenset(), 0

    def having(self, kind: str, value: Hashable) -> int:
        return self._hosts[kind].get(value, 0)

    def having_any(self, kind: str, values: Iterable[Hashable]) -> int:
        hosts = 0
        for value in values:
            hosts |= self.having(kind, value)
        return hosts

    def values(self, kind: str) -> dict[Any, int]:
        return self._hosts[kind]

    def with_ids(self, ids: frozenset[str]) -> int:
        """As `having_any`, but quick for a large set that differs little from the one before."""
        last, hosts = self._last_ids
        changed = last ^ ids
        if len(changed) > len(ids):
            changed, hosts = ids, 0
        self._last_ids = ids, hosts ^ self.having_any("id", changed)
        return self._last_ids[1]
