"""The waiting jobs: in lines, each user's lines in sieves, and the users in their fair turn."""

from collections import Counter, OrderedDict

from sortedcontainers import SortedList

from .fleet import Fleet
from .hostsets import EVERY, Trait
from .line import Line, rank_of
from .model import Demand
from .shape import Shape, Terms
from .shares import Shares
from .sieve import Sieve

_ANCHORS = 16


def _anchors(terms: Terms) -> list[Trait | None]:
    """Traits of which a host must have one. A host then never looks at jobs that are tied to others."""
    if 0 < len(names := terms.awaited or terms.hosts) <= _ANCHORS:
        return [("name", name) for name in dict.fromkeys(names)]
    return [("label", terms.labels[0]) if terms.labels else None]


def _key(demand: Demand, shape: Shape) -> object:
    needs = demand.needs
    return shape.terms, needs.memory, demand.priority, demand.time_limit, needs.prefer, demand.avoid


class Queue:
    def __init__(self, fleet: Fleet, shares: Shares) -> None:
        self.jobs: dict[int, tuple[Demand, Line]] = {}
        self.untried: OrderedDict[Line, None] = (
            OrderedDict()
        )  # lines that may fit on a host that is not opened
        self._fleet = fleet
        self._shares = shares
        self._lines: dict[object, Line] = {}
        self._named: Counter[object] = Counter()  # how many users wait for each host by name
        self._named_hosts = 0
        self._named_version = -1

    def line_for(self, demand: Demand, shape: Shape) -> Line | None:
        return self._lines.get(_key(demand, shape))

    def add(self, demand: Demand, shape: Shape) -> Line:
        """Put the job in its line. If it stands in another, that must be left with `remove` first."""
        key = _key(demand, shape)
        line = self._lines.get(key)
        if line is None:
            line = self._lines[key] = Line.of(demand, shape, self._shares.account(demand.user))
            line.key = key
            self._file(line)
        elif old := self.jobs.get(demand.job):
            line.tasks -= old[0].tasks
        else:
            if line.behind is None:
                line.behind = SortedList()
            first = line.first
            line.behind.add(max(first, demand.job))
            if demand.job < first:
                self._rerank(line, demand.job)
                line.unseen, self.untried[line] = EVERY, None  # it may now be ahead of a reservation
        line.tasks += demand.tasks
        self.jobs[demand.job] = demand, line
        return line

    def remove(self, job: int) -> None:
        demand, line = self.jobs.pop(job)
        line.tasks -= demand.tasks
        if not line.behind:
            del self._lines[line.key]
            self._unfile(line)
        elif job == line.first:
            self._rerank(line, line.behind.pop(0))
        else:
            line.behind.remove(job)

    def _rerank(self, line: Line, first: int) -> None:
        line.rank = rank_of(line.priority, first)
        for sieve, entry in line.entries:
            sieve.rerank(entry, line.rank)

    def _file(self, line: Line) -> None:
        account = line.account
        if not account.sieves:
            self._shares.join(account)
        for anchor in _anchors(line.shape.terms):
            sieve = account.sieves.get(anchor)
            if sieve is None:
                sieve = account.sieves[anchor] = Sieve(anchor)
                self._count_named(anchor, +1)
            line.entries += ((sieve, sieve.add(line)),)
        self.untried[line] = None

    def _unfile(self, line: Line) -> None:
        account = line.account
        for sieve, entry in line.entries:
            sieve.remove(entry)
            if not sieve:
                del account.sieves[sieve.anchor]
                self._count_named(sieve.anchor, -1)
        line.entries = ()
        if not account.sieves:
            self._shares.leave(account)
        self.untried.pop(line, None)

    def _count_named(self, anchor: Trait | None, change: int) -> None:
        if anchor is not None and anchor[0] == "name":
            hosts = self._fleet.traits.having(*anchor)
            self._named[anchor[1]] += change
            self._named_hosts |= hosts
            if not self._named[anchor[1]]:
                del self._named[anchor[1]]
                self._named_hosts ^= hosts

    def named_hosts(self) -> int:
        """The hosts that some job waits for by name."""
        traits = self._fleet.traits
        if self._named_version != traits.version:
            self._named_hosts, self._named_version = traits.having_any("name", self._named), traits.version
        return self._named_hosts
