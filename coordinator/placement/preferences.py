"""Soft affinity's wait: a job holds out for its best host until its deadline, and then takes any."""

from math import inf

from sortedcontainers import SortedList

from .fleet import Fleet
from .model import Demand
from .shape import Shape, Shapes


class Preferences:
    def __init__(self, fleet: Fleet, shapes: Shapes) -> None:
        self.deadline = inf
        self._fleet = fleet
        self._shapes = shapes
        self._deadlines: SortedList[tuple[float, int]] = SortedList()
        self._watched: dict[int, Demand] = {}
        self._jobs_by_host: dict[str, dict[int, None]] = {}

    def shape(self, demand: Demand, now: float) -> Shape:
        """The job's shape, narrowed to its heaviest preferred hosts that could run it, while it holds out."""
        shape = self._shapes.of(demand)
        if not holds_out(demand, now):
            return shape
        able = self._fleet.able(shape, demand.needs.memory)
        if demand.avoid:
            able &= ~self._fleet.traits.having_any("id", demand.avoid)
        worth = [
            (name, weight)
            for name, weight in demand.needs.prefer
            if able & self._fleet.traits.having("name", name)
        ]
        awaited = tuple(name for name, weight in worth if weight == worth[0][1])
        return self._shapes.of(demand, awaited) if awaited else shape

    def watch(self, demand: Demand) -> None:
        self._watched[demand.job] = demand
        self._deadlines.add((until(demand), demand.job))
        self.deadline = self._deadlines[0][0]
        for name, _ in demand.needs.prefer:
            self._jobs_by_host.setdefault(name, {})[demand.job] = None

    def forget(self, job: int) -> None:
        if (demand := self._watched.pop(job, None)) is None:
            return
        self._deadlines.remove((until(demand), job))
        self.deadline = self._deadlines[0][0] if self._deadlines else inf
        for name in dict(demand.needs.prefer):
            del self._jobs_by_host[name][job]
            if not self._jobs_by_host[name]:
                del self._jobs_by_host[name]

    def first_due(self) -> Demand:
        return self._watched[self._deadlines[0][1]]

    def preferring(self, name: str) -> list[Demand]:
        return [self._watched[job] for job in self._jobs_by_host.get(name.casefold(), ())]


def until(demand: Demand) -> float:
    return demand.since + demand.needs.prefer_wait


def holds_out(demand: Demand, now: float) -> bool:
    return (
        bool(demand.needs.prefer) and demand.needs.prefer_wait > 0 and demand.gang < 2 and now < until(demand)
    )
