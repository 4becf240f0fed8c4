"""Indexes that answer for all hosts at once. A set of hosts is an int with one bit a host, so that
filtering 10,000 of them takes a few machine-speed ANDs instead of a loop."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .room import Room

EVERY = -1


class Column:
    """A number for each host, stored as one set of hosts for each binary digit."""

    __slots__ = ("_digits",)

    def __init__(self) -> None:
        self._digits: list[int] = []

    def change(self, host: int, old: int, new: int) -> int:
        digits, flipped = self._digits, old ^ new
        if flipped.bit_length() > len(digits):
            digits += [0] * (flipped.bit_length() - len(digits))
        while flipped:
            digit = flipped.bit_length() - 1
            digits[digit] ^= host
            flipped ^= 1 << digit
        return new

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


@dataclass(slots=True)
class _Amounts:
    roomy: bool = False
    cpus: int = 0
    cores: int = 0
    share: int = 0
    idle: int = 0
    memory: int = 0
    gpus: int = 0
    resources: dict[str, int] = field(default_factory=dict[str, int])


class RoomIndex:
    """A room of each host, by what it holds."""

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

    def enter(self, slot: int, host: int, room: Room | None) -> None:
        """Bring one host up to date. None takes it out."""
        known = self._entered.get(slot)
        if known is None:
            known = self._entered[slot] = _Amounts()
        roomy = room is not None and room.millicpus > 0
        if roomy != known.roomy:
            self.roomy ^= host
            known.roomy = roomy
        if room is None or not roomy:
            return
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
