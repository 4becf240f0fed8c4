"""The hosts, their bookings, and the indexes over both."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from ...protocol.job import ALL_CPUS
from .cores import positions
from .host_filters import HOST_FILTERS, traits_of
from .hostsets import EVERY, Column, RoomIndex, Trait, Traits
from .model import Host
from .room import Booking, Room
from .room_filters import CORE_BINDING, candidates
from .shape import CPU, Shape

if TYPE_CHECKING:
    from .plans import Step
    from .reservations import Claim

_LOAD_STEPS = 10  # coarse, so that the noise of idle hosts does not scatter small tasks


@dataclass(slots=True, eq=False)
class Node:
    host: Host
    slot: int
    bit: int  # this host, as a set
    capacity: Room
    room: Room
    bookings: dict[int, Booking]
    overdue_asked_at: float = -inf
    exact: bool = True  # False while it holds bookings that its present offer does not cover
    anchors: tuple[Trait | None, ...] = ()  # under which jobs that may run here are filed
    claims: list["Claim"] = field(default_factory=list["Claim"])
    # What each combination of those claims leaves to others, as far as that has been worked out.
    steps: "dict[tuple[Claim, ...], list[Step]]" = field(
        default_factory=dict["tuple[Claim, ...]", "list[Step]"]
    )


class Fleet:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.traits = Traits()
        self.capacity = RoomIndex()
        self.free = RoomIndex()
        self.load = Column()
        self.opened = 0  # hosts that may have room for a job that was found to fit nowhere
        self._slots: dict[int, Node] = {}
        self._vacant: list[int] = []
        self._bookings: dict[str, dict[int, Booking]] = {}  # also of hosts that are not known now

    def at(self, slot: int) -> Node:
        return self._slots[slot]

    def every(self) -> int:
        return sum(self.traits.values("admitted").values())

    def each(self, hosts: int) -> Iterator[Node]:
        return map(self._slots.__getitem__, positions(hosts))

    def set(self, host: Host) -> None:
        node = self.nodes.get(host.info.id)
        old = node.host if node else None
        if node is None:
            slot = self._vacant.pop() if self._vacant else len(self._slots)
            room, bookings = Room.empty(host.info.offer), self._bookings.setdefault(host.info.id, {})
            node = self.nodes[host.info.id] = self._slots[slot] = Node(
                host, slot, 1 << slot, room, room, bookings
            )
        node.host = host
        self.load.change(node.bit, _load_step(old), _load_step(host))
        if old is not None and same_terms(old, host):
            return
        traits = traits_of(host)
        self.traits.replace(node.bit, traits_of(old) if old else (), traits)
        node.anchors = (None, *[trait for trait in traits if trait[0] in ("name", "label")])
        if old is None or old.info.offer != host.info.offer:
            node.capacity = Room.empty(host.info.offer)
            self.capacity.enter(node.slot, node.bit, node.capacity)
            self._recount(node)
        self.opened |= node.bit

    def remove(self, node: Node) -> None:
        del self.nodes[node.host.info.id], self._slots[node.slot]
        if not node.bookings:
            del self._bookings[node.host.info.id]
        self._vacant.append(node.slot)
        self.traits.replace(node.bit, traits_of(node.host), ())
        self.load.change(node.bit, _load_step(node.host), 0)
        self.capacity.enter(node.slot, node.bit, None)
        self.free.enter(node.slot, node.bit, None)
        self.opened &= ~node.bit

    def book(self, grant: int, booking: Booking) -> Node | None:
        node = self.nodes.get(booking.node)
        if node is None:
            self._bookings.setdefault(booking.node, {})[grant] = booking
        else:
            node.bookings[grant] = booking
            self._take(node, booking)
            self.free.enter(node.slot, node.bit, node.room)
        return node

    def release(self, grant: int, booking: Booking) -> Node | None:
        node = self.nodes.get(booking.node)
        if node is None:
            del self._bookings[booking.node][grant]
            if not self._bookings[booking.node]:
                del self._bookings[booking.node]
            return None
        del node.bookings[grant]
        if node.exact:
            node.room.give(booking)
            self.free.enter(node.slot, node.bit, node.room)
        else:
            self._recount(node)
        self.opened |= node.bit
        return node

    def _take(self, node: Node, booking: Booking) -> None:
        booking.cpus = node.room.layout.offered_among(booking.allocation.cpus)
        if not node.room.take(booking):
            node.exact = False

    def _recount(self, node: Node) -> None:
        node.room, node.exact = node.capacity.copy(), True
        for booking in node.bookings.values():
            self._take(node, booking)
        self.free.enter(node.slot, node.bit, node.room)

    def scope(self, shape: Shape) -> int:
        """The hosts that pass every host filter."""
        if shape.scope_version != self.traits.version:
            shape.scope, shape.scope_version = self._passing(shape, lasting_only=False), self.traits.version
        return shape.scope

    def _passing(self, shape: Shape, lasting_only: bool) -> int:
        hosts = EVERY
        for each in HOST_FILTERS:
            if each.lasting or not lasting_only:
                hosts &= each.passing(self.traits, shape.terms)
        return hosts

    def able(self, shape: Shape, memory: int) -> int:
        """The hosts that could start such a task now, if they were empty."""
        return self._large_enough(self.scope(shape), shape, memory)

    def eligible(self, shape: Shape, memory: int) -> int:
        """The hosts that could ever run such a task."""
        return self._large_enough(self._passing(shape, lasting_only=True), shape, memory)

    def _large_enough(self, hosts: int, shape: Shape, memory: int) -> int:
        hosts = candidates(self.capacity, hosts, shape, memory)
        if shape.binding:
            for alike in self.traits.values("layout").values():
                if alike & hosts:
                    sample = self.at(alike.bit_length() - 1)
                    if not CORE_BINDING.passes(sample.capacity, shape, memory):
                        hosts &= ~alike
        return hosts

    def slots(self, shape: Shape, memory: int) -> int:
        able = self.able(shape, memory)
        return sum(
            hosts.bit_count() * _tasks_held(self.at(hosts.bit_length() - 1).capacity, shape, memory)
            for alike in self.traits.values("model").values()
            if (hosts := alike & able)
        )


def same_terms(old: Host, new: Host) -> bool:
    """Whether the two differ in nothing but load."""
    return (old.info, old.down, old.unfit, old.refused) == (new.info, new.down, new.unfit, new.refused)


def _load_step(host: Host | None) -> int:
    return int(min(host.outside_load, 1.0) * _LOAD_STEPS) if host and host.outside_load > 0 else 0


def _tasks_held(room: Room, shape: Shape, memory: int) -> int:
    """How many tasks an empty host holds, given that it holds one."""
    if shape.binding:
        fixed = shape.binding.start is not None or shape.binding.cores
        count = 1 if fixed else room.layout.bindable // shape.cores(room.layout)
    elif shape.millicpus == ALL_CPUS:
        count = 1
    elif shape.millicpus < CPU:
        count = room.cpus.bit_count() * (CPU // shape.millicpus)
    else:
        count = room.millicpus // shape.millicpus
    counted = [(room.memory, memory), (len(room.gpus), shape.terms.gpus)]
    counted += [(room.resources.get(name, 0), needs) for name, needs in shape.terms.resources]
    return min([count, *(has // needs for has, needs in counted if needs)])
