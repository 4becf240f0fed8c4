"""What is free on one host, and what is booked there."""

from dataclasses import dataclass

from msgspec import Struct

from ...protocol.job import ALL_CPUS, Allocation
from ...protocol.node import Offer
from .cores import Layout, layout_of, lowest, positions
from .kinds import kinds_within
from .shape import CPU, Shape


class Booking(Struct, eq=False, gc=False):
    node: str
    user: str
    allocation: Allocation
    started: float
    time_limit: float | None
    cpus: int = 0  # the allocation's, as bits of the host's present layout
    charge: int = 0  # what it counts for in its user's fair share, in millicpus


@dataclass(slots=True, eq=False)
class Room:
    offer: Offer
    layout: Layout
    cpus: int  # the wholly free ones, as bits
    shares: dict[int, int]  # the bit of each shared CPU, and the thousandths left of it
    memory: int
    gpus: tuple[str, ...]
    resources: dict[str, int]
    millicpus: int = 0  # the most that one task could get

    @classmethod
    def empty(cls, offer: Offer) -> "Room":
        layout = layout_of(offer.topology, offer.cpus)
        room = cls(offer, layout, layout.offered, {}, offer.memory, offer.gpus, dict(offer.resources))
        room._measure()
        return room

    def copy(self) -> "Room":
        shares, resources = self.shares.copy(), self.resources.copy()
        return Room(
            self.offer, self.layout, self.cpus, shares, self.memory, self.gpus, resources, self.millicpus
        )

    def common(self, other: "Room") -> "Room":
        """What is free in both of two views of the same host."""
        room = Room(
            self.offer,
            self.layout,
            self.cpus & other.cpus,
            {cpu: min(left, other.shares[cpu]) for cpu, left in self.shares.items() if cpu in other.shares},
            min(self.memory, other.memory),
            tuple(gpu for gpu in self.gpus if gpu in other.gpus),
            {name: min(count, other.resources[name]) for name, count in self.resources.items()},
        )
        room._measure()
        return room

    def _measure(self) -> None:
        """Must follow every change of `cpus` or `shares`."""
        if self.cpus:
            self.millicpus = self.cpus.bit_count() * CPU
        else:
            self.millicpus = max(self.shares.values()) if self.shares else 0

    def kinds(self, gangs: bool) -> int:
        """The kinds of task that may fit."""
        cores = self.layout.count_whole(self.cpus)
        resources = max(self.resources.values()) > 0 if self.resources else False
        return kinds_within(self.millicpus // CPU, cores, self.gpus != (), resources, gangs)

    def take(self, booking: Booking) -> bool:
        """False if some of its CPUs or GPUs were not free, in which case `give` cannot undo this."""
        allocation = booking.allocation
        exact = True
        if allocation.share == CPU:
            exact = self.cpus & booking.cpus == booking.cpus
            if not exact:
                self.shares = {cpu: left for cpu, left in self.shares.items() if not cpu & booking.cpus}
        else:
            for position in positions(booking.cpus):
                cpu = 1 << position
                if self.cpus & cpu or cpu in self.shares:
                    self.shares[cpu] = self.shares.get(cpu, CPU) - allocation.share
                else:
                    exact = False
        self.cpus &= ~booking.cpus
        self._measure()
        self.memory -= allocation.memory
        if allocation.gpus:
            left = tuple(gpu for gpu in self.gpus if gpu not in allocation.gpus)
            exact = exact and len(left) + len(allocation.gpus) == len(self.gpus)
            self.gpus = left
        for name, count in allocation.resources:
            if name in self.resources:
                self.resources[name] -= count
        return exact

    def give(self, booking: Booking) -> None:
        allocation = booking.allocation
        if allocation.share == CPU:
            self.cpus |= booking.cpus
        else:
            for position in positions(booking.cpus):
                cpu = 1 << position
                if (left := self.shares.pop(cpu, 0) + allocation.share) >= CPU:
                    self.cpus |= cpu
                else:
                    self.shares[cpu] = left
        self._measure()
        self.memory += allocation.memory
        if allocation.gpus:
            self.gpus = tuple(gpu for gpu in self.offer.gpus if gpu in self.gpus or gpu in allocation.gpus)
        for name, count in allocation.resources:
            if name in self.resources:
                self.resources[name] += count

    def choose_cpus(self, shape: Shape) -> int:
        """The CPUs for a task that has passed the filters."""
        if shape.binding:
            return self.layout.bind(self.cpus, shape.binding, shape.cores(self.layout))
        if shape.millicpus == ALL_CPUS:
            return self.cpus
        if shape.millicpus >= CPU:
            return self.layout.pick(self.cpus, shape.millicpus // CPU)
        fitting = [(left, cpu) for cpu, left in self.shares.items() if left >= shape.millicpus]
        return min(fitting)[1] if fitting else self.layout.pick(self.cpus, 1)

    def allocate(self, shape: Shape, memory: int) -> Allocation:
        cpus, cores = self.layout.names(self.choose_cpus(shape))
        share = shape.least_millicpus if shape.least_millicpus < CPU else CPU
        return Allocation(cpus, share, memory, self.gpus[: shape.terms.gpus], shape.terms.resources, cores)

    def hold_cpus(self, shape: Shape, later: "Room") -> None:
        """Set aside those free CPUs that a task will need once the host looks like `later`."""
        if shape.binding or shape.millicpus < CPU:
            held = later.choose_cpus(shape)
            self.shares.pop(held, None)
        else:
            coming = later.cpus.bit_count() - self.cpus.bit_count()
            held = lowest(self.cpus, shape.millicpus // CPU - coming)
        self.cpus &= ~held
        # A shared CPU becomes whole only if no further task joins it.
        self.shares = {cpu: left for cpu, left in self.shares.items() if not cpu & later.cpus}
        self._measure()
