"""A job's hard requirements, in the form that the filters read."""

from typing import TYPE_CHECKING

from msgspec import Struct

from ...protocol import binding
from ...protocol.job import ALL_CPUS
from .cores import Layout
from .kinds import kind_of
from .model import Demand

if TYPE_CHECKING:
    from .hostsets import Targets
    from .room_filters import RoomFilter

CPU = 1000  # in millicpus
_SHAPES_KEPT = 4096


class Terms(Struct, frozen=True, cache_hash=True, gc=False):
    """Every hard requirement but memory, which takes far more values than the others."""

    user: str
    millicpus: int
    gpus: int
    resources: tuple[tuple[str, int], ...]
    binding: str | None
    cpu_level: str | None
    labels: tuple[tuple[str, str], ...]
    hosts: tuple[str, ...]
    gang: int
    declined: tuple[tuple[str, str], ...]
    only: "tuple[Targets, int] | None"
    awaited: tuple[str, ...]  # the preferred hosts that the job still holds out for


class Shape:
    """Terms, with what has been worked out from them. Jobs with equal terms mostly share one."""

    __slots__ = (
        "binding",
        "filters",
        "gang",
        "kind",
        "least_millicpus",
        "millicpus",
        "scope",
        "scope_version",
        "terms",
    )

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.millicpus = terms.millicpus
        self.gang = terms.gang
        self.binding = binding.parse(terms.binding) if terms.binding else None
        self.least_millicpus = terms.millicpus or CPU
        if self.binding:
            self.least_millicpus = CPU * (self.binding.amount or -(-self.least_millicpus // CPU))
        size, resources = self.least_millicpus // CPU, any(count for _, count in terms.resources)
        self.kind = kind_of(size, self.binding is not None, terms.gpus > 0, resources, terms.gang > 1)
        self.filters: tuple[RoomFilter, ...] | None = None
        # The hosts that pass the host filters, as the fleet last found them.
        self.scope = 0
        self.scope_version = -1

    def cores(self, layout: Layout) -> int:
        """How many cores the binding takes on such a host."""
        if self.millicpus == ALL_CPUS and self.binding and self.binding.amount is None:
            return layout.bindable
        return self.least_millicpus // CPU


class Shapes:
    """Hands out one shape for equal terms, so that the hosts are filtered once for all such jobs."""

    def __init__(self) -> None:
        self._known: dict[Terms, Shape] = {}

    def of(self, demand: Demand, awaited: tuple[str, ...] = ()) -> Shape:
        needs = demand.needs
        terms = Terms(
            demand.user,
            needs.millicpus,
            needs.gpus,
            needs.resources,
            needs.binding,
            needs.cpu_level,
            needs.labels,
            needs.hosts,
            demand.gang,
            demand.declined,
            demand.only,
            awaited,
        )
        if demand.only is not None:  # different after every placement
            return Shape(terms)
        shape = self._known.get(terms)
        if shape is None:
            if len(self._known) >= _SHAPES_KEPT:
                self._known.clear()
            shape = self._known[terms] = Shape(terms)
        return shape
