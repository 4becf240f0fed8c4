"""The waiting jobs: in lines, each user's lines in sieves, and the users in their fair turn."""

from collections import OrderedDict

from sortedcontainers import SortedList

from .fleet import Fleet, Node
from .hostsets import EVERY, Trait
from .kinds import Tally
from .line import Line, rank_of
from .model import Demand
from .shape import Shape, Terms
from .shares import Account, Shares
from .sieve import Sieve

_ANCHORS = 16


class Shelf(Tally):
    """Each user's lines with one anchor."""

    __slots__ = ("sieves",)

    def __init__(self) -> None:
        super().__init__()
        self.sieves: dict[Account, Sieve] = {}


def _anchors(terms: Terms) -> list[Trait | None]:
    """Traits of which a host must have one. A host then never looks at jobs that are tied to others."""
    if (names := terms.awaited or terms.hosts) and len(names) <= _ANCHORS:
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
        self._shelves: dict[Trait | None, Shelf] = {}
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
            line.behind.add(first if demand.job < first else demand.job)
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
        line.first, line.rank = first, rank_of(line.priority, first)
        for sieve, entry in line.entries:
            sieve.rerank(entry, line.rank)

    def _file(self, line: Line) -> None:
        account = line.account
        if not account.lines:
            self._shares.join(account)
        account.lines += 1
        for anchor in _anchors(line.shape.terms):
            shelf = self._shelves.get(anchor)
            if shelf is None:
                shelf = self._shelves[anchor] = Shelf()
                self._toggle_named(anchor)
            shelf.count(line.shape.kind)
            sieve = shelf.sieves.get(account)
            if sieve is None:
                sieve = shelf.sieves[account] = Sieve(anchor)
            line.entries += ((sieve, sieve.add(line)),)
        self.untried[line] = None

    def _unfile(self, line: Line) -> None:
        account = line.account
        for sieve, entry in line.entries:
            sieve.remove(entry)
            shelf = self._shelves[sieve.anchor]
            shelf.discount(line.shape.kind)
            if not sieve.kinds:
                del shelf.sieves[account]
                if not shelf.kinds:
                    del self._shelves[sieve.anchor]
                    self._toggle_named(sieve.anchor)
        line.entries = ()
        account.lines -= 1
        if not account.lines:
            self._shares.leave(account)
        self.untried.pop(line, None)

    def shelves(self, node: Node) -> list[Shelf]:
        """Where all the lines that could run on the host are."""
        return [*filter(None, map(self._shelves.get, node.anchors))]

    def reserved(self, node: Node) -> list[Line]:
        """Those of these lines that have a reservation."""
        sieves = [sieve for shelf in self.shelves(node) for sieve in shelf.sieves.values()]
        return [line for sieve in sieves for line in sieve.reserved]

    def _toggle_named(self, anchor: Trait | None) -> None:
        if anchor is not None and anchor[0] == "name":
            self._named_hosts ^= self._fleet.traits.having(*anchor)

    def named_hosts(self) -> int:
        """The hosts that some job waits for by name."""
        if self._named_version != self._fleet.traits.version:
            self._named_hosts, self._named_version = 0, self._fleet.traits.version
            for anchor in self._shelves:
                self._toggle_named(anchor)
        return self._named_hosts
