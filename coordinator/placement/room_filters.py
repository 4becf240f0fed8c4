"""Filters on what a host has. Given its free room they say whether a task fits now; given its whole offer,
whether it ever could. `passes` decides, and `candidates` looks up in an index the hosts that may pass."""

from typing import ClassVar, Protocol

from ...protocol.job import ALL_CPUS
from ...protocol.units import counted, format_size
from .hostsets import RoomIndex
from .room import Room
from .shape import CPU, Shape


class RoomFilter(Protocol):
    subject: ClassVar[str]

    def passes(self, room: Room, shape: Shape, memory: int) -> bool: ...

    def candidates(self, index: RoomIndex, hosts: int, shape: Shape, memory: int) -> int: ...

    def reason(self, room: Room, shape: Shape, memory: int, free: bool) -> str:
        """`free` tells whether the room is what is free now, or the whole offer."""
        ...


def _shortage(has: str, needs: object, free: bool) -> str:
    return (
        f"has {has} free, and the job needs {needs}" if free else f"offers {has}, and the job needs {needs}"
    )


class Cpus:
    subject: ClassVar[str] = "CPUs"

    def passes(self, room: Room, shape: Shape, memory: int) -> bool:
        if shape.millicpus == ALL_CPUS:
            return 0 < room.cpus == room.layout.offered
        return room.millicpus >= shape.millicpus

    def candidates(self, index: RoomIndex, hosts: int, shape: Shape, memory: int) -> int:
        if shape.millicpus == ALL_CPUS:
            return index.idle.at_least(hosts, 1)
        if shape.millicpus < CPU:
            return index.cpus.at_least(hosts, 1) | index.share.at_least(hosts, shape.millicpus)
        return index.cpus.at_least(hosts, shape.millicpus // CPU)

    def reason(self, room: Room, shape: Shape, memory: int, free: bool) -> str:
        needs = "all of them" if shape.millicpus == ALL_CPUS else f"{shape.millicpus / CPU:.12g}"
        return _shortage(counted(room.millicpus / CPU, "CPU"), needs, free)


class CoreBinding:
    subject: ClassVar[str] = "cores for the binding"

    def passes(self, room: Room, shape: Shape, memory: int) -> bool:
        return room.choose_cpus(shape) != 0

    def candidates(self, index: RoomIndex, hosts: int, shape: Shape, memory: int) -> int:
        return index.cores.at_least(hosts, shape.least_millicpus // CPU)

    def reason(self, room: Room, shape: Shape, memory: int, free: bool) -> str:
        has, needs = room.layout.count_whole(room.cpus), max(shape.cores(room.layout), 1)
        strategy = str(shape.binding).partition(" ")[2]
        binding = f"the binding {strategy if len(strategy) <= 60 else strategy[:57] + '...'}"
        if has < needs:
            return _shortage(counted(has, "whole core"), f"{needs} for {binding}", free)
        if free:
            return f"has busy cores among those that {binding} needs"
        sizes = " + ".join(str(len(socket)) for socket in room.offer.topology.sockets)
        return f"does not offer the cores that {binding} needs (its sockets have {sizes}, numbered from 0)"


class Memory:
    subject: ClassVar[str] = "memory"

    def passes(self, room: Room, shape: Shape, memory: int) -> bool:
        return memory <= room.memory or not memory

    def candidates(self, index: RoomIndex, hosts: int, shape: Shape, memory: int) -> int:
        return index.memory.at_least(hosts, memory)

    def reason(self, room: Room, shape: Shape, memory: int, free: bool) -> str:
        has, needs = format_size(max(room.memory, 0)), format_size(memory)
        if has == needs:
            needs = f"{format_size(memory - room.memory)} more"
        return _shortage(f"{has} of memory", needs, free)


class Gpus:
    subject: ClassVar[str] = "GPUs"

    def passes(self, room: Room, shape: Shape, memory: int) -> bool:
        return len(room.gpus) >= shape.terms.gpus

    def candidates(self, index: RoomIndex, hosts: int, shape: Shape, memory: int) -> int:
        return index.gpus.at_least(hosts, shape.terms.gpus)

    def reason(self, room: Room, shape: Shape, memory: int, free: bool) -> str:
        return _shortage(counted(len(room.gpus), "GPU"), shape.terms.gpus, free)


class Resources:
    subject: ClassVar[str] = "a named resource"

    def passes(self, room: Room, shape: Shape, memory: int) -> bool:
        return not self._short(room, shape)

    def candidates(self, index: RoomIndex, hosts: int, shape: Shape, memory: int) -> int:
        for name, count in shape.terms.resources:
            if count:
                hosts = index.resources[name].at_least(hosts, count) if name in index.resources else 0
        return hosts

    def reason(self, room: Room, shape: Shape, memory: int, free: bool) -> str:
        short = self._short(room, shape)
        return "; ".join(
            _shortage(f"{has} of the resource {name}", needs, free) for name, has, needs in short
        )

    def _short(self, room: Room, shape: Shape) -> list[tuple[str, int, int]]:
        wanted = shape.terms.resources
        return [(name, has, n) for name, n in wanted if (has := max(room.resources.get(name, 0), 0)) < n]


CPUS, CORE_BINDING, MEMORY, GPUS, RESOURCES = Cpus(), CoreBinding(), Memory(), Gpus(), Resources()


def applying(shape: Shape) -> tuple[RoomFilter, ...]:
    """The filters that can turn such a task down."""
    if shape.filters is None:
        shape.filters = (
            CORE_BINDING if shape.binding else CPUS,
            MEMORY,
            *([GPUS] if shape.terms.gpus else []),
            *([RESOURCES] if shape.terms.resources else []),
        )
    return shape.filters


def fits(room: Room, shape: Shape, memory: int) -> bool:
    for each in shape.filters or applying(shape):  # noqa: SIM110 (a generator would double the cost)
        if not each.passes(room, shape, memory):
            return False
    return True


def candidates(index: RoomIndex, hosts: int, shape: Shape, memory: int) -> int:
    """Exactly the hosts that pass, unless a binding needs particular cores."""
    if hosts := hosts & index.roomy:
        index.refresh()
        for each in shape.filters or applying(shape):
            hosts = hosts and each.candidates(index, hosts, shape, memory)
    return hosts
